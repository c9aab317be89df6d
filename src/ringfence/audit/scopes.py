"""The half of the scanner that knows Python's scopes: which names are a function's own."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ringfence.audit.facts import (
    GLOBAL,
    SELF,
    Op,
    Ref,
    Symbol,
    Use,
    define,
    is_container,
    ref_of,
    type_of,
)

LOCK = re.compile(r"(?<![bBcC])lock|Lock|LOCK(?<![BC]LOCK)|(?i:mutex|cond(ition)?$|synchroniz)")
_ROUTE = re.compile(r"\.(route|get|post|put|websocket)\b")
_HANDLER = re.compile(rf"{_ROUTE.pattern}|\b(api_view|on_message|tool|\w*task)\b")
_FUNCTION_NAMES = frozenset({"f", "fn", "func", "function", "cls", "klass", "handler"})


@dataclass(slots=True)
class _Frame:
    """The module, class or function being read."""

    symbol: Symbol
    from_caller: set[str] = field(default_factory=set)
    decorators: str = ""
    uses: list[Use] = field(default_factory=list)
    bound: Counter[str] = field(default_factory=Counter)
    declared: dict[str, bool] = field(default_factory=dict)  # True: global. False: nonlocal.
    aliases: dict[str, Ref] = field(default_factory=dict)
    assigned: dict[str, ast.expr] = field(default_factory=dict)  # Each variable's first value.
    imported: set[str] = field(default_factory=set)
    made_from: dict[str, list[Use]] = field(default_factory=dict)
    tokens: dict[Ref, tuple[Use, int]] = field(default_factory=dict)
    awaits: int = 0
    yields: int = 0
    lock: int = 0


class Scopes(ast.NodeVisitor):
    """Fills a module's symbol with its members, and keeps the `uses` that reach beyond a call."""

    def __init__(self, module: Symbol) -> None:
        self.frame = _Frame(module)
        self.uses = self.frame.uses
        self.reading: Op = "read"
        self.caller_reads = 0
        self.instance: tuple[str, Symbol] | None = None  # In a method: `self`, and its class.

    def note(self, ref: Ref, op: Op, line: int, from_caller: bool = False) -> Use:
        frame = self.frame
        use = Use(ref, op, line, frame.symbol, frame.awaits, frame.lock, from_caller)
        if ref:
            frame.uses.append(use)
        return use

    def walk(self, nodes: Iterable[ast.AST | None], reading: Op | None = None) -> bool:
        """Visit the nodes, and tell whether they read anything that came from the caller."""
        before, outer = self.caller_reads, self.reading
        self.reading = reading or outer
        for node in filter(None, nodes):
            self.visit(node)
        self.reading = outer
        return self.caller_reads > before

    def bind(self, name: str, value: ast.expr | None, line: int, ref: Ref = ()) -> None:
        frame, owner = self.frame, self.frame.symbol
        if owner.kind == "function":
            frame.bound[name] += 1
            frame.imported.update([name] if ref else [])
            if value:
                frame.assigned.setdefault(name, value)
            if ref := ref or (ref_of(value) if value else ()):
                frame.aliases[name] = ref
        elif name not in owner.members or owner.members[name].kind == "value":
            symbol = owner.members[name] = define(owner, name, value, line)
            if ref:
                symbol.kind, symbol.refs = "alias", [ref]

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.frame.declared.update(dict.fromkeys(node.names, isinstance(node, ast.Global)))

    visit_Nonlocal = visit_Global

    def visit_ExceptHandler(self, node: ast.ExceptHandler | ast.MatchAs | ast.MatchStar) -> None:
        if node.name:
            self.frame.bound[node.name] += 1
            self.frame.from_caller.add(node.name)
        self.generic_visit(node)

    visit_MatchAs = visit_MatchStar = visit_ExceptHandler

    def visit_Import(self, node: ast.Import) -> None:
        for each in node.names:
            parts = each.name.split(".")[: None if each.asname else 1]
            self.bind(each.asname or parts[0], None, node.lineno, ("", *parts))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        source = ("." * node.level, *(node.module or "").replace(".", " ").split())
        for each in node.names:
            if each.name == "*":
                self.frame.symbol.refs.append(source)
            else:
                self.bind(each.asname or each.name, None, node.lineno, (*source, each.name))

    def enter(self, node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> _Frame:
        outer, owner = self.frame, self.frame.symbol
        symbol = owner.add(node.name, "function", node.lineno)
        owner.members[node.name] = symbol
        outer.bound[node.name] += 1
        names = [type_of(each) for each in node.decorator_list]
        for name in names:
            self.note(name, "call", node.lineno)
        self.frame = _Frame(symbol, set(outer.from_caller), " ".join(map(".".join, names)))
        return outer

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer = self.enter(node)
        self.frame.symbol.kind, self.frame.symbol.refs = "class", list(map(type_of, node.bases))
        self.frame.uses = outer.uses
        self.walk(node.body)
        self.frame = outer

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        outer, instance = self.enter(node), self.instance
        frame, symbol, owner = self.frame, self.frame.symbol, outer.symbol
        names = [each.arg for each in _parameters(node.args)]
        frame.bound.update(names)
        frame.from_caller.update(name for name in names if name != "cls")
        frame.lock = node.lineno if _held(node.name, frame.decorators) else 0
        if owner.kind == "class" and names and "staticmethod" not in frame.decorators:
            on_class = "classmethod" in frame.decorators or names[0] == "cls"
            frame.aliases[names[0]] = (GLOBAL if on_class else SELF, *owner.path)
            self.instance = None if on_class else (names[0], owner)
        for parameter, default in _defaults(node.args):
            if is_container(default):
                symbol.members[parameter.arg] = define(symbol, parameter.arg, default, node.lineno)
                frame.aliases[parameter.arg] = (GLOBAL, *symbol.path, parameter.arg)
        if isinstance(node, ast.AsyncFunctionDef):
            symbol.marks.add("async")
        if _HANDLER.search(frame.decorators):
            symbol.marks.add("handler")
        if _ROUTE.search(frame.decorators):
            owner.marks.add("app-factory")
        self.walk(node.body, "read")
        match node.body[-1]:
            case ast.Return(ast.Name(name)) if name in names and name != "self":
                if name in _FUNCTION_NAMES or (owner.kind == "function" and names == [name]):
                    symbol.marks.add("decorator")
            case ast.Return(ast.Name(name)) if name in symbol.members:  # It returns a wrapper.
                if len(names) == 1 and names[0] in _FUNCTION_NAMES:
                    symbol.marks.add("decorator")
            case ast.Return(ast.Name() | ast.Attribute() as value):
                self.note(ref_of(value), "return", value.lineno)
        self.leave(outer)
        self.instance = instance

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        outer = self.frame
        self.frame = _Frame(outer.symbol.add("<lambda>", "function", node.lineno), lock=outer.lock)
        self.frame.bound.update(each.arg for each in _parameters(node.args))
        self.frame.from_caller = {*outer.from_caller, *self.frame.bound}
        self.walk([node.body], "read")
        self.leave(outer)

    def leave(self, outer: _Frame) -> None:
        """Drop the uses of the function's own variables, which are known only at its end."""
        frame, self.frame, symbol = self.frame, outer, self.frame.symbol
        if "app-factory" in symbol.marks:  # Its routes share its variables, as they would globals.
            for name, value in frame.assigned.items():
                if name not in frame.declared and not isinstance(value, ast.Name | ast.Attribute):
                    symbol.members.setdefault(name, define(symbol, name, value, value.lineno))
                    for use in frame.uses:
                        if use.ref[0] == name and use.scope is not symbol:
                            use.ref = (GLOBAL, *symbol.path, *use.ref)
        for use in frame.uses:
            for _ in range(3):  # An alias may be made from an alias.
                root = use.ref[0]
                if root in frame.declared or root not in frame.bound:
                    if frame.declared.get(root):
                        use.ref = (GLOBAL, *use.ref)
                    outer.uses.append(use)
                    break
                rebinds = len(use.ref) == 1 and use.op in ("rebind", "reset", "count", "shrink")
                if rebinds or frame.bound[root] > 1 or root not in frame.aliases:
                    break
                use.ref = (*frame.aliases[root], *use.ref[1:])


def _held(name: str, decorators: str) -> bool:
    return bool(re.search("_(locked|unlocked|nolock)$", name) or LOCK.search(decorators))


def _parameters(args: ast.arguments) -> list[ast.arg]:
    rest = filter(None, [args.vararg, args.kwarg])
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *rest]


def _defaults(args: ast.arguments) -> Iterator[tuple[ast.arg, ast.expr | None]]:
    yield from zip([*args.posonlyargs, *args.args][::-1], args.defaults[::-1], strict=False)
    yield from zip(args.kwonlyargs, args.kw_defaults, strict=True)
