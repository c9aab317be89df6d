"""What the audit knows about source code: the names it defines, and what is done to them."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

# A dotted name, as its module would spell it. An import starts with its dots: "" if absolute.
Ref = tuple[str, ...]
ITEM = "[]"  # The step in a Ref for `x[key]` and `x.get(key)`.
RESULT = "()"  # The step for a call with no arguments, which may be a getter.
GLOBAL, SELF = "<global>", "<self>"  # First steps: the module; an instance of the class named next.

Kind = Literal["module", "external", "class", "function", "alias", "object", "container", "value"]
# "suspend" is a `with` that has a `yield` in it.
_Read = Literal["read", "test", "limit", "call", "return", "suspend"]
Op = Literal[_Read, "rebind", "reset", "count", "grow", "shrink", "edit"]
READS = frozenset(get_args(_Read))

_CONTAINER = re.compile(
    r"list|set|sorted|deque|bytearray|Counter|ChainMap|fromkeys|copy|split"
    r"|(default|Default|Ordered)?[dD]ict|Weak\w*(Set|Dictionary)|(LRU|LFU|TTL|TLRU|FIFO|RR)Cache"
)
_DISPLAYS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)


@dataclass(slots=True, eq=False)
class Symbol:
    """A module, or a name defined in one, in a class, or on a class's instances."""

    name: str
    kind: Kind
    parent: Symbol | None = None
    line: int = 0
    file: Path | None = None
    refs: list[Ref] = field(default_factory=list)  # Target, maker, bases or `import *` sources.
    members: dict[str, Symbol] = field(default_factory=dict)
    inner: dict[str, Symbol] = field(default_factory=dict)  # Submodules, or instance attributes.
    uses: list[Use] = field(default_factory=list)
    # Variables: annotated, bounded, instance, mutable-default, object-default, weak.
    # Functions: app-factory, async, decorator, handler, holds-token. Folders: package.
    # Classes: called-early (at module level), called-late, singleton (kept in a global).
    marks: set[str] = field(default_factory=set)

    def add(self, name: str, kind: Kind, line: int = 0) -> Symbol:
        """A new symbol under this one, not yet listed in it."""
        return Symbol(f"{self.name}.{name}".lstrip("."), kind, self, line, self.file)

    @property
    def short(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def path(self) -> Ref:
        """The steps from its module to it."""
        return tuple(self.name[len(self.module.name) :].lstrip(".").split("."))

    @property
    def module(self) -> Symbol:
        return self if self.kind == "module" or self.parent is None else self.parent.module


@dataclass(slots=True, eq=False)
class Use:
    """One thing that code does to a name."""

    ref: Ref
    op: Op
    line: int
    scope: Symbol
    awaits: int  # How many awaits come before it in its function.
    lock: int  # The line of the `with` that holds a lock here, or 0.
    from_caller: bool = False  # What it writes comes from an argument or an await.
    builds_table: bool = False  # What it writes is a new container.
    maker: Ref = ()  # What it writes is the result of calling this.
    method: str = ""  # Such as "add", which changes only what is known to be a container.


def ref_of(node: ast.AST) -> Ref:
    """The name that an expression starts from, with its steps; empty if there is none."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(value, name):
            return (base := ref_of(value)) and (*base, name)
        case ast.Subscript(value) | ast.Call(ast.Attribute(value, "get")):
            return (base := ref_of(value)) and (*base, ITEM)
        case ast.Call(ast.Name("type"), [ast.Name(name)]):
            return (name, "__class__")
        case ast.Call(function, [], []):
            return (base := ref_of(function)) and (*base, RESULT)
    return ()


def type_of(node: ast.expr) -> Ref:
    """The name that is called or subclassed, less any type arguments."""
    ref = ref_of(node.func if isinstance(node, ast.Call) else node)
    return ref[:-1] if ref[-1:] == (ITEM,) else ref


def is_container(node: ast.expr | None) -> bool:
    if isinstance(node, ast.BinOp):
        return is_container(node.left) or is_container(node.right)
    if isinstance(node, ast.Call):
        return bool(_CONTAINER.fullmatch("".join(type_of(node)[-1:])))
    return isinstance(node, _DISPLAYS)


def is_blank(node: ast.expr | None) -> bool:
    """Whether assigning this wipes a variable: a constant, or an empty container."""
    match node:
        case ast.Constant() | ast.List([]) | ast.Tuple([]) | ast.Dict([]):
            return True
        case ast.Call(args=[], keywords=[]):
            return is_container(node)
    return False


def define(owner: Symbol, name: str, value: ast.expr | None, line: int) -> Symbol:
    """The symbol that `name = value` makes."""
    symbol = owner.add(name, "container" if is_container(value) else "value", line)
    if isinstance(value, ast.Call):
        maker, options = type_of(value), {word.arg: word.value for word in value.keywords}
        if symbol.kind == "value":
            symbol.kind, symbol.refs = "object", [maker]
        elif "maxlen" in options or value.args[1:] or re.search("Weak|Cache", maker[-1]):
            symbol.marks.add("weak" if "Weak" in maker[-1] else "bounded")
        if is_container(default := options.get("default")):
            symbol.marks.add("mutable-default")
        elif isinstance(default, ast.Call | ast.Name):
            symbol.marks.add("object-default")
    return symbol
