"""Follows names across imports and base classes, so that each use reaches the thing it means."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ringfence.audit.facts import GLOBAL, ITEM, READS, RESULT, SELF, Ref, Symbol, Use

# Subclasses of these, or of anything else that we cannot see, may copy annotated defaults for
# each instance, as pydantic does.
_PLAIN_BASES = re.compile(r"object|ABC|Generic|Protocol|\w*(Exception|Error|View|Handler)")


class Program:
    """Every module that was read, laid out as their files are."""

    def __init__(self) -> None:
        self._folders: dict[Path, Symbol] = {}
        self._top_level: dict[str, Symbol] = {}
        self._found: dict[tuple[Symbol, Ref, bool], tuple[Symbol | None, Ref]] = {}

    def module(self, file: Path) -> Symbol:
        """The symbol for a source file."""
        folder = self._folder(file.parent)
        module = folder if file.stem == "__init__" else self._place(folder, file.stem)
        module.file = file
        return module

    def _folder(self, path: Path) -> Symbol:
        if path not in self._folders:
            above = self._folder(path.parent) if path.name else Symbol("", "module")
            folder = self._folders[path] = self._place(above, path.name)
            if os.path.exists(path / "__init__.py"):
                folder.marks.add("package")
        return self._folders[path]

    def _place(self, folder: Symbol, name: str) -> Symbol:
        module = Symbol(name, "module", folder)
        folder.inner.setdefault(name, module)
        if "package" in folder.marks:
            module.name = f"{folder.name}.{name}"
        elif name not in sys.stdlib_module_names:
            self._top_level.setdefault(name, module)
        return module

    def variables(self) -> Iterator[Symbol]:
        """Everything that is defined in a module, in a class, or on an instance."""
        pending = [folder for path, folder in self._folders.items() if not path.name]
        for symbol in pending:
            pending += [*symbol.members.values(), *symbol.inner.values()]
        return iter(pending)

    def link(self, uses: list[Use]) -> list[tuple[Use, Symbol]]:
        """Hand each use to its symbol, with `ref` cut down to the steps that go inside it."""
        # A first pass finds which classes have only shared instances, what getters return, and
        # the names that only a write defines.
        stored = [use for use in uses if use.maker and use.op == "rebind" and RESULT not in use.ref]
        kept = {(use.scope, use.maker) for use in stored if use.ref[0] == GLOBAL}
        for use in uses:
            if use.op not in READS:
                self._target(use)
            elif use.op == "return":
                use.scope.members[RESULT] = replace(use.scope.add(RESULT, "alias"), refs=[use.ref])
            elif use.op == "call" and (made := self.find(use.scope, use.ref)):
                late = "singleton" if (use.scope, use.ref) in kept else "called-late"
                made.marks.add("called-early" if use.scope.kind == "module" else late)
        self._found.clear()
        linked = []
        for use in uses:
            symbol, rest = self._target(use)
            if symbol and RESULT not in rest:
                use.ref = rest
                symbol.uses.append(use)
                linked.append((use, symbol))
        return linked

    def find(self, scope: Symbol, ref: Ref) -> Symbol | None:
        """What a name means in the module of `scope`, if that was read."""
        symbol, rest = self._resolve(scope.module, ref, False)
        return None if rest else symbol

    def lineage(self, symbol: Symbol) -> list[Symbol]:
        """A class, or an object's class, and then its bases, as far as they were read."""
        found = [symbol]
        for each in found:
            bases = (self.find(each, ref) for ref in each.refs)
            found += [base for base in bases if base and base.kind == "class" and base not in found]
        return [each for each in found if each.kind == "class"]

    def type_names(self, symbol: Symbol) -> Iterator[str]:
        """The names of an object's class and bases, as they were before any `import ... as`."""
        for each in (symbol, *self.lineage(symbol)):
            for ref in filter(None, each.refs):
                first = each.module.members.get(ref[0])
                imported = first and first.kind == "alias" and len(ref) == 1
                yield first.refs[0][-1] if first and imported else ref[-1]

    def _target(self, use: Use) -> tuple[Symbol | None, Ref]:
        rebinds = use.op in ("rebind", "reset", "count")
        owner, rest = self._resolve(use.scope.module, use.ref, rebinds)
        if not owner or not rest or use.op in READS or RESULT in rest:
            return owner, rest
        # A write can make a name that nothing defines, such as `cls.instance`.
        if owner.kind == "external":
            module, name = use.scope.module, ".".join((owner.name, rest[0]))
            if rest[0] == ITEM or (rest[1:] and name != "os.environ"):
                return None, ()
            made = Symbol(name, "container" if rest[1:] else "value", module, use.line, module.file)
            made.marks.add("bounded")
            return module.members.setdefault(name, made), rest[1:]
        if owner.kind in ("module", "class", "function") and rest[0] != ITEM and not rest[1:]:
            made = owner.add(rest[0], "value", use.line)
            made.file = use.scope.file
            return owner.members.setdefault(rest[0], made), ()
        return owner, rest

    def _resolve(self, module: Symbol, ref: Ref, rebinds: bool) -> tuple[Symbol | None, Ref]:
        key = module, ref, rebinds
        if key not in self._found:
            self._found[key] = None, ()  # The answer for an import cycle, or an endless chain.
            with suppress(RecursionError):
                self._found[key] = self._follow(module, ref, rebinds) if ref else (None, ())
        return self._found[key]

    def _follow(self, module: Symbol, ref: Ref, rebinds: bool) -> tuple[Symbol | None, Ref]:
        at, steps, on_instance = module, ref, ref[0] == SELF
        if ref[0] in (GLOBAL, SELF):
            steps = ref[1:]
        elif not ref[0]:
            at, steps = self._import(module, ref[1]), ref[2:]
        elif ref[0][0] == ".":
            steps = ref[1:]
            for _ in range(len(ref[0]) - ("package" in module.marks)):
                at = at.parent or at
        for index, step in enumerate(steps):
            last = index == len(steps) - 1
            if step == "__class__" and on_instance:
                on_instance = False
                continue
            member = self._member(at, step, on_instance, rebinds and last)
            if member and member.kind == "alias" and not (rebinds and last):
                target, rest = self._resolve(member.module, member.refs[0], False)
                # In a package, `from . import tools` means the file, not itself.
                member = None if rest else target or at.inner.get(step)
                if rest:
                    rest += steps[index + 1 :]
                    # `from flask import g` gives an object; only a module's own names are known.
                    known = target and (target.kind != "external" or rest[0] == "environ")
                    return (target, rest) if known else (None, ())
            if member is None:
                return (None, ()) if on_instance and at.kind == "class" else (at, steps[index:])
            if "instance" in member.marks:
                return member, steps[index + 1 :]
            at = member
        return (None if on_instance and at.kind == "class" else at), ()

    def _import(self, module: Symbol, name: str) -> Symbol:
        folder = module.parent
        while folder and name not in sys.stdlib_module_names:  # Of two `app`s, the nearer one.
            if "package" not in folder.marks and name in folder.inner:
                return folder.inner[name]
            folder = folder.parent
        return self._top_level.get(name) or Symbol(name, "external")

    def _member(self, at: Symbol, name: str, on_instance: bool, rebinds: bool) -> Symbol | None:
        if at.kind == "module":
            if found := at.members.get(name) or at.inner.get(name):
                return found
            return next(filter(None, (self.find(at, (*star, name)) for star in at.refs)), None)
        if at.kind not in ("class", "object"):
            return at.members.get(name)
        classes = self.lineage(at)
        found = next((each.members[name] for each in classes if name in each.members), None)
        if at.kind == "class" and not on_instance:
            return found
        own = next((each.inner[name] for each in classes if name in each.inner), None)
        if not own and found and found.parent:
            if not (rebinds or found.kind == "value" or self._is_field(found, classes)):
                return found
            own = found.parent.inner[name] = replace(found, uses=[], marks={"instance"})
        if at.kind == "class" or not own or is_shared(own):
            return own
        # This one instance is shared. Its own methods may empty it, unseen from here.
        return at.members.setdefault(
            name, replace(at.add(name, own.kind, at.line), marks={"bounded"})
        )

    def _is_field(self, symbol: Symbol, classes: list[Symbol]) -> bool:
        if symbol.kind == "object":  # Such as `field(default_factory=list)`, or a descriptor.
            return symbol.refs[0][-1:] != ("ContextVar",)
        return "annotated" in symbol.marks and any(
            not self.find(each, ref) and not _PLAIN_BASES.fullmatch("".join(ref[-1:]))
            for each in classes
            for ref in each.refs
        )


def is_shared(symbol: Symbol) -> bool:
    """Whether a process has one of these, and not one for each call or instance."""
    owner = symbol.parent or symbol
    if "instance" in symbol.marks:
        made = owner.marks & {"called-early", "singleton"}
        return bool(made) and "called-late" not in owner.marks
    return not (owner.kind == "class" and owner.parent and owner.parent.kind == "function")
