"""Finds each write that lands in something that may outlive the request."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ringfence.audit.facts import CONSTRUCTORS, ITEMS, KEY, Handle, Ref, Symbol, Value, Write
from ringfence.audit.flow import aliases
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life

# On an object of another package, such a call keeps its argument for later calls.
_SETTER = re.compile(
    r"set_?(?i:(\w+_)?(auth\w*|token|api_key|credentials?|headers?|user(_id)?|tenant(_id)?))"
    r"|add_(user|ai)_message|save_context"
)
# These functions of other packages set something for the whole process.
_PROCESS_SETTER = re.compile(r"chdir|putenv|setlocale|configure|set_(default|global)_\w+")
_STORES = ("rebind", "edit", "grow")
_VARIABLES = ("value", "container", "object", "alias")


@dataclass(slots=True, eq=False)
class Store:
    write: Write
    symbol: Symbol
    ref: Ref  # The steps from the variable to what is written.
    life: Life
    way: aliases.Way | None = None  # How the writer came by the object, if not by its name.
    of_class: bool = False  # It is reached through `self`, but belongs to the class.


def stores(analysis: Analysis) -> Iterator[Store]:
    writes = [use for use in analysis.facts.uses if isinstance(use, Write)]
    writes = [
        use
        for use in (*writes, *_setters(analysis))
        if use.scope.kind == "function" and "test" not in use.scope.module.marks
        if use.op in _STORES or use.method == "concat" or (use.conditions and use.op == "reset")
        if not use.symbol or use.symbol.kind in _VARIABLES
        if not (use.ref and use.ref[-1].startswith("__")) and not _calls_a_setter(use)
        if not (use.symbol and use.aliased and use.ref and aliases.is_constant(use.symbol))
    ]
    life_of = analysis.lifetimes.of_variable
    unsure = {
        use: _owners(use) for use in writes if not use.symbol or life_of(use.symbol) < Life.LONG
    }
    analysis.aliases.trace(handle for handles in unsure.values() for handle in handles)
    for use in writes:
        symbol, borrowed = use.symbol, False
        building = use.scope.short in CONSTRUCTORS and isinstance(use.root, Value)
        building = building and "one-instance" not in (use.scope.parent or use.scope).marks
        for handle in unsure.get(use, ()):
            for way in analysis.aliases.of(handle):
                held, life = way.mark.symbol, life_of(way.mark.symbol)
                if symbol and handle[0] is use.root:  # The method is called on a shared instance.
                    if not (building or borrowed or KEY in way.mark.ref) and life == Life.LONG:
                        borrowed = True
                        yield Store(use, symbol, use.ref, life)
                else:
                    ref = aliases.steps_of(way) + (use.ref if symbol else use.ref[-1:])
                    if held.kind != "container" or ref[0] in ITEMS or "cached" in held.marks:
                        yield Store(use, held, ref, life, way)
        if not symbol or borrowed:
            continue
        if _changes_the_class(use, symbol):
            yield Store(use, symbol, use.ref, Life.LONG, of_class=True)
        elif not (building and "instance" in symbol.marks and not use.ref[1:]):
            yield Store(use, symbol, use.ref, life_of(symbol))


def _calls_a_setter(use: Write) -> bool:
    """Whether it assigns to a property, whose setter is judged for what it does."""
    if use.ref or not (use.symbol and use.symbol.parent and "instance" in use.symbol.marks):
        return False
    setter = use.symbol.parent.members.get(use.symbol.short)
    return bool(setter and "property" in setter.marks)


def _owners(use: Write) -> list[Handle]:
    """The objects that the write changes, if they turn out to be shared."""
    if not use.symbol:
        return [(use.root, use.ref[:-1])] if use.ref and isinstance(use.root, Value) else []
    own: list[Handle] = [(use.root, ())] if isinstance(use.root, Value) else []
    return [*own, (use.symbol, ())] if use.ref else own


def _changes_the_class(use: Write, symbol: Symbol) -> bool:
    """Whether it changes, in place, a class's default that no instance ever replaces."""
    if symbol.short == "base_fields" and use.ref:  # A Django form copies only `fields`.
        return True
    return (
        "class-default" in symbol.marks
        and "annotated" not in symbol.marks
        and symbol.kind == "value"
        and len(use.ref) == 1
        and use.ref[0] in ITEMS
        and not any(isinstance(each, Write) and not each.ref for each in symbol.uses[:50])
    )


def _setters(analysis: Analysis) -> Iterator[Write]:
    """The writes to what another package keeps."""
    for use in analysis.facts.uses:
        if isinstance(use, Write) and use.op == "rebind" and not use.symbol and len(use.ref) == 2:
            owner = use.ref[0]
            if owner[:1].isupper() and not owner.isupper() and _imported(use.root, owner):
                yield _foreign(replace(use, ref=()), ".".join(use.ref))
    for call in analysis.facts.calls:
        name = call.name
        if call.targets or not (
            name in ("set", "dict", "write")
            or _SETTER.fullmatch(name)
            or _PROCESS_SETTER.fullmatch(name)
        ):
            continue
        for root, ref in call.same:
            write = Write(root, ref, "edit", call.line, call.scope, call.awaits, call.lock)
            write.inputs = [source for each in call.arguments for source in each.inputs]
            symbol, rest = analysis.program.resolve(root, ref)
            keeps = _SETTER.fullmatch(name) or ref[-2:] == ("cookies", "set")
            if name == "write" and symbol:
                keeps = not {"StringIO", "BytesIO"}.isdisjoint(analysis.program.type_names(symbol))
            if name == "chdir":
                yield _foreign(replace(write, ref=(), op="rebind"), "os.getcwd()", sure=True)
            elif _PROCESS_SETTER.fullmatch(name) or ref[-2:] == ("patch", "dict"):
                if _imported(root, ref[0]) and (not symbol or symbol.kind == "external"):
                    yield _foreign(replace(write, ref=(), op="rebind"), ".".join(ref) + "()")
            elif keeps and ref[1:] and (rest or not symbol):
                yield replace(write, symbol=symbol, ref=rest if symbol else ref)


def _imported(root: Symbol | Value, name: str) -> bool:
    found = root.members.get(name) if isinstance(root, Symbol) else None
    return bool(found and found.kind == "alias")


def _foreign(write: Write, name: str, sure: bool = False) -> Write:
    module = write.scope.module
    made = Symbol(name, "value", module, write.line, module.file)
    made.marks.update([] if sure else ["foreign"])
    write.symbol = module.members.setdefault(name, made)
    return write
