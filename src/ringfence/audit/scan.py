"""One pass over a module's tree, noting what it defines and what its code does to each name."""

import ast
import re
from dataclasses import replace

from ringfence.audit.facts import (
    ITEM,
    READS,
    RESULT,
    Op,
    Ref,
    Symbol,
    Use,
    define,
    is_blank,
    is_container,
    ref_of,
    type_of,
)
from ringfence.audit.scopes import LOCK, Scopes

_GROW = frozenset({"add", "append", "appendleft", "extend", "insert", "setdefault", "update"})
_SHRINK = frozenset({"clear", "discard", "pop", "popitem", "popleft", "remove"})
_EDIT = frozenset({"difference_update", "move_to_end", "reverse", "rotate", "sort"})
# These resume a generator in the context that started it, so its token stays good.
_ONE_CONTEXT = re.compile(r"contextmanager|fixture|hookimpl")
_TAKE_TOKEN = re.compile(r"_?(set|attach)(_\w+)?")
_RETURN_TOKEN = re.compile(r"_?(reset|detach)(_\w+)?")
_OF_A_REQUEST = frozenset({"request", "uuid", "uuid4"})
_MISSES = frozenset({("KeyError",), ("NameError",)})


class Scanner(Scopes):
    """Notes each read and write, with the awaits before it and the lock around it."""

    def __init__(self, module: Symbol) -> None:
        super().__init__(module)
        self.held_tokens: list[tuple[Use, Use]] = []
        self.locks: set[str] = set()  # Names that were given a lock, whatever they are called.

    def read(self, node: ast.expr, op: Op | None = None) -> None:
        frame, ref = self.frame, ref_of(node)
        if not ref:
            self.generic_visit(node)
            return
        if ITEM in ref or RESULT in ref:
            self.walk(_keys(node))
        self.caller_reads += ref[0] in frame.from_caller or ref[0] in _OF_A_REQUEST
        self.note(ref, op or self.reading, node.lineno)
        if ref[-1] in _SHRINK and ref[1:]:  # Called here, or handed on as a callback.
            self.note((*ref[:-1], ITEM), "shrink", node.lineno).method = ref[-1]
        # After `n = len(runs)`, a test of `n` is a test of `runs`.
        if self.reading != "read" and len(ref) == 1:
            frame.uses += [replace(use, op=self.reading) for use in frame.made_from.get(ref[0], ())]

    def write(self, target: ast.expr, op: Op, value: ast.expr | None, from_caller: bool) -> None:
        frame, ref = self.frame, ref_of(target)
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self.write(part, op, None, from_caller)
                return
            case ast.Name(name):
                self.bind(name, value, target.lineno)
                if from_caller:
                    frame.from_caller.add(name)
            case ast.Subscript(_, ast.Constant()):
                op = op if op == "count" else "edit"
            case ast.Subscript(_, key):
                op = "shrink" if op == "shrink" or isinstance(key, ast.Slice) else "grow"
            case ast.Attribute(ast.Name(root), name) if self.instance and root == self.instance[0]:
                owner = self.instance[1]
                if op != "count" and (name not in owner.inner or frame.symbol.short == "__init__"):
                    owner.inner[name] = define(owner, name, value, target.lineno)
                    owner.inner[name].marks.add("instance")
        from_caller |= self.walk(_keys(target) if ref else ast.iter_child_nodes(target))
        op = "reset" if op == "rebind" and is_blank(value) else op
        use = self.note(ref, op, target.lineno, from_caller)
        use.builds_table = is_container(value)
        made = value.values[-1] if isinstance(value, ast.BoolOp) else value
        use.maker = type_of(made) if isinstance(made, ast.Call) else ()
        if use.maker and use.maker[-1] in ("Lock", "RLock", "Condition"):
            self.locks.update(ref[-1:])

    def assign(self, targets: list[ast.expr], value: ast.expr | None) -> None:
        frame, start = self.frame, len(self.frame.uses)
        if isinstance(value, ast.Name) and value.id in frame.imported:
            frame.bound.update(each.id for each in targets if isinstance(each, ast.Name))
            return  # A deferred import, which is the same for every request.
        from_caller = self.walk([value], "test" if isinstance(value, ast.BoolOp) else None)
        made_from = [use for use in frame.uses[start : start + 20] if use.op in READS]
        for target in targets:
            if isinstance(target, ast.Name):
                frame.made_from[target.id] = made_from
            op: Op = "rebind"
            match value.body if isinstance(value, ast.IfExp) else value:
                case ast.BinOp(left, _, ast.Constant(int())) if ref_of(left) == ref_of(target):
                    op = "count"
                case ast.Call(call, [_, *_]) if _TAKE_TOKEN.fullmatch("".join(ref_of(call)[-1:])):
                    var = ref_of(call)[:-1] or ref_of(call)
                    taken = Use(var, "edit", call.lineno, frame.symbol, 0, 0)
                    frame.tokens[ref_of(target)] = taken, frame.yields
            self.write(target, op, value, from_caller)

    def visit_Constant(self, node: ast.Constant) -> None:
        pass

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Load):
            self.read(node)
        else:
            self.write(node, "shrink" if isinstance(node.ctx, ast.Del) else "rebind", None, True)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, value in zip(targets, values, strict=True):
                    self.assign([target], value)
            case ast.Assign(targets, value):
                self.assign(targets, value)
            case ast.AnnAssign(ast.Name(name), hint) if self.frame.symbol.kind == "class":
                self.assign([node.target], node.value)
                if "ClassVar" not in ast.unparse(hint):
                    self.frame.symbol.members[name].marks.add("annotated")
            case _ if node.value or isinstance(node.target, ast.Name):
                self.assign([node.target], node.value)

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        from_caller = self.walk([node.value])
        if isinstance(node.value, ast.List | ast.ListComp):  # It extends the list in place.
            ref = (base := ref_of(node.target)) and (*base, ITEM)
            self.note(ref, "grow", node.lineno, from_caller).method = "extend"
        else:
            removes = isinstance(node.op, ast.Sub) and is_container(node.value)
            self.write(node.target, "shrink" if removes else "count", None, from_caller)

    def visit_Call(self, node: ast.Call) -> None:
        frame, ref = self.frame, ref_of(node.func)
        method = ref[-1] if ref[1:] else ""
        self.read(node.func, "test" if method == "get" and self.reading == "read" else None)
        from_caller = self.walk([*node.args, *node.keywords])
        if method in _GROW or method in _EDIT:
            op: Op = "grow" if method in _GROW else "edit"
            self.note((*ref[:-1], ITEM), op, node.lineno, from_caller).method = method
        self.note(ref, "call", node.lineno)
        match node:
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
                self.note((base := ref_of(owner)) and (*base, name), "rebind", node.lineno, True)
            case ast.Call(ast.Name("hasattr" | "getattr"), [owner, ast.Constant(str(name)), *_]):
                self.note((base := ref_of(owner)) and (*base, name), "test", node.lineno)
            case ast.Call(ast.Attribute(_, "acquire" | "release")) if self.is_lock(ref[:-1]):
                frame.lock = node.lineno if method == "acquire" else 0
            case ast.Call(_, [token]) if frame.tokens and ref_of(token) in frame.tokens:
                taken, yields = frame.tokens[ref_of(token)]
                if yields < frame.yields and _RETURN_TOKEN.fullmatch("".join(ref[-1:])):
                    frame.symbol.marks.add("holds-token")
                    if not _ONE_CONTEXT.search(frame.decorators):
                        self.held_tokens.append((taken, replace(taken, line=node.lineno)))

    def is_lock(self, ref: Ref) -> bool:
        return bool(LOCK.search(".".join(ref)) or self.locks.intersection(ref[-1:]))

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        if isinstance(node, ast.IfExp):
            self.walk([node.test], "test")
            self.walk([node.body, node.orelse])
        elif self.frame.symbol.kind == "module" and "__main__" in ast.dump(node.test):
            start = len(self.uses)
            self.generic_visit(node)
            for use in self.uses[start:]:  # What a script starts is not part of its import.
                use.op = "read"
        else:  # A test that only refuses is not the test of a cache.
            self.walk([node.test], "read" if isinstance(node.body[-1], ast.Raise) else "test")
            before = self.frame.awaits
            self.walk(node.body)
            if isinstance(node.body[-1], ast.Return | ast.Raise):  # What follows did not wait.
                self.frame.awaits = before
            self.walk(node.orelse)

    visit_IfExp = visit_If

    def visit_Compare(self, node: ast.Compare) -> None:
        ordered = isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        ordered |= "".join(ref_of(node.comparators[0])[-1:]).lower().startswith(("max", "limit"))
        self.walk([node.left, *node.comparators], "limit" if ordered else None)

    def visit_Try(self, node: ast.Try) -> None:
        on_miss = any(ref_of(each.type or node) in _MISSES for each in node.handlers)
        self.walk(node.body, "test" if on_miss else None)
        self.walk([*node.handlers, *node.orelse, *node.finalbody])

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        frame, outer = self.frame, self.frame.lock
        self.walk(node.items)
        frame.awaits += isinstance(node, ast.AsyncWith)
        entered, yields = [type_of(item.context_expr) for item in node.items], frame.yields
        if any(map(self.is_lock, entered)):
            frame.lock = outer or node.lineno
        self.walk(node.body)
        frame.lock = outer
        if yields < frame.yields and not _ONE_CONTEXT.search(frame.decorators):
            for ref in entered:
                self.note(ref, "suspend", node.lineno)

    visit_AsyncWith = visit_With

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.comprehension) -> None:
        self.frame.awaits += isinstance(node, ast.AsyncFor)
        self.write(node.target, "rebind", None, self.walk([node.iter]))
        self.walk(node.ifs if isinstance(node, ast.comprehension) else node.body + node.orelse)

    visit_AsyncFor = visit_comprehension = visit_For

    def visit_Await(self, node: ast.Await) -> None:
        self.visit(node.value)
        self.frame.awaits += 1
        # What is awaited for no caller in particular, such as a connection, is everyone's.
        self.caller_reads += bool(self.frame.from_caller)

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> None:
        self.generic_visit(node)
        self.frame.yields += 1

    visit_YieldFrom = visit_Yield


def _keys(node: ast.expr) -> list[ast.expr]:
    """The expressions that are run inside a name such as `a()[i].b.get(j)`."""
    match node:
        case ast.Attribute(value):
            return _keys(value)
        case ast.Subscript(value, key):
            return [*_keys(value), key]
        case ast.Call(ast.Attribute(value, "get"), args):
            return [*_keys(value), *args]
        case ast.Call(_, []):
            return [node]
    return []
