"""The part of the scanner that reads statements: assignments, branches, loops and locks."""

import ast
import re

from ringfence.audit.facts import KEY, Call, Handles, Op, Ref, Symbol, Value, Write, either, item_of
from ringfence.audit.scan.calls import Calls
from ringfence.audit.scan.syntax import (
    dotted,
    falls_back_on_a_container,
    hinted,
    is_container,
    last_name,
    remembers,
)

_TAKE_TOKEN = re.compile(r"_?(set|attach)(_\w+)?")
_ENTERS = ("enter_context", "enter_async_context")
_VALUES = (ast.Constant, ast.JoinedStr, ast.Tuple)
_A_LIST = re.compile(
    r"(\w+_)?(tools|messages|scopes|fields|headers|params|args|stop|callbacks|tags|filters|columns"
    r"|permissions|choices|options|handlers|hooks|recipients)"
)
_A_TEXT = re.compile(r"(\w+_)?(text|prompt|message|content|query|question|instructions?|reply)")
_MISSES = frozenset({"KeyError", "NameError"})
_A_CONTEXT = re.compile(r"(?i)ctx|context|parent|current")


class Statements(Calls):
    def assign(self, targets: list[ast.expr], node: ast.expr, hint: ast.expr | None) -> Handles:
        frame = self.frame
        source = self.variable(node.id) if isinstance(node, ast.Name) else None
        if source and source.kind == "import" and all(type(each) is ast.Name for each in targets):
            for each in targets:  # A deferred import, which is the same for every request.
                self.bind(last_name(each), source)
            return source.same
        if source and source.kind == "self" and type(name := targets[0]) is ast.Name:
            fresh = name.id not in frame.names and name.id not in frame.declared
            if fresh and len(targets) == 1:
                frame.names[name.id] = source
                return source.same
        value = self.evaluate(node, "test" if isinstance(node, ast.BoolOp) else None)
        value.hint = hinted(hint) or (source.hint if source else ())
        for target in targets:
            op: Op = "rebind"
            match node.body if isinstance(node, ast.IfExp) else node:
                case ast.BinOp(left, _, ast.Constant(int())) if dotted(left) == dotted(target):
                    op = "count"
                case ast.Call(call, [_, *_]) if _TAKE_TOKEN.fullmatch(last_name(call)):
                    owner = ".".join(dotted(call)[:-1] or dotted(call))
                    frame.tokens[dotted(target)] = owner, self.here(call.lineno), frame.yields
            self.store(target, op, value, node)
        return value.same

    def on_Assign(self, node: ast.Assign) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = [(self.evaluate(each), each) for each in values]
                for target, (value, each) in zip(targets, pairs, strict=True):
                    self.store(target, "rebind", value, each)
            case _:
                self.assign(node.targets, node.value, None)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        owner, target = self.frame.symbol, node.target
        if node.value:
            self.assign([target], node.value, node.annotation)
        elif isinstance(target, ast.Name):
            hint = hinted(node.annotation)
            self.bind(target.id, Value("variable", "", owner, node.lineno, hint=hint))
        if owner.kind == "class" and (member := owner.members.get(last_name(target))):
            quoted = getattr(node.annotation, "value", "")
            if last_name(node.annotation) != "ClassVar" and "ClassVar" not in str(quoted):
                member.marks.add("annotated")

    def on_NamedExpr(self, node: ast.NamedExpr) -> Handles:
        return self.assign([node.target], node.value, None)

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        value, target = self.evaluate(node.value), node.target
        local = self.frame.names.get(target.id) if isinstance(target, ast.Name) else None
        sure = isinstance(node.value, ast.List | ast.ListComp | ast.Dict)
        if type(node.op) in (ast.Add, ast.BitOr) and (local or type(node.value) not in _VALUES):
            self._add_in_place(node, value, sure)
        if not (sure or local):
            removes = isinstance(node.op, ast.Sub) and is_container(node.value)
            op: Op = "rebind" if isinstance(node.value, ast.Tuple) else "count"
            self.store(target, "shrink" if removes else op, value)
            if (
                self.facts.uses
                and type(last := self.facts.uses[-1]) is Write
                and last.inputs is value.inputs
                and self._is_text(node.value)
            ):
                last.method = "concat"
        if local:
            value.inputs, value.same = (local, *value.inputs), local.same
            value.given |= local.given
            self.bind(local.name, value)

    def _is_text(self, node: ast.expr) -> bool:
        """Whether adding it makes a text longer, and is no count."""
        if isinstance(node, ast.BinOp):
            return self._is_text(node.left) or self._is_text(node.right)
        local = self.frame.names.get(node.id) if isinstance(node, ast.Name) else None
        named = _A_TEXT.fullmatch(last_name(node)) or (local and local.hint == ("str",))
        return bool(named) or type(node) is ast.JoinedStr or type(getattr(node, "value", 0)) is str

    def _add_in_place(self, node: ast.AugAssign, value: Value, sure: bool) -> None:
        """`+=` and `|=` change a container itself, where they would replace a number or a text."""
        method, items = "extend" if type(node.op) is ast.Add else "update", self.holder(node.target)
        first = self.frame.assigned.get
        added = first(node.value.id) if type(node.value) is ast.Name else node.value
        old = first(node.target.id) if type(node.target) is ast.Name else None
        likely = is_container(added) or (type(added) is ast.Tuple and added is not node.value)
        likely |= falls_back_on_a_container(old)
        likely |= bool(_A_LIST.fullmatch(last_name(node.target)) and dotted(node.value))
        likely &= type(node.target) is not ast.Attribute
        for write in self.write(item_of(items, KEY), "grow", node.lineno, value, method):
            write.in_place, write.guessed = not (sure or likely), likely and not sure

    def on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.store(target, "shrink", Value("variable", "", self.frame.symbol, node.lineno))

    def on_Expr(self, node: ast.Expr) -> None:
        for root, _ in self.visit(node.value):
            if type(root) is Call:
                root.dropped = True

    def on_Return(self, node: ast.Return) -> None:
        if node.value:
            function, value = self.frame.symbol, self.evaluate(node.value)
            function.results = [*function.results[:8], value]
            if not (self.frame.failing and any(to.kind == "parameter" for to, _ in value.same)):
                function.returns = either(function.returns, value.same)  # Not a last resort.
            self.escape(value.same)
            if type(node.value) is ast.Tuple and not any(function.positions):
                function.positions = self.elements
            if "cached" in function.marks and remembers(self.only_value(node.value), function):
                function.marks.add("remembers")
            if any(self._is_request_context(*each) for each in value.same):
                function.marks.add("holds-context")

    def on_If(self, node: ast.If) -> None:
        frame, calls = self.frame, len(self.facts.calls)
        # A test that only refuses is not the test of a cache.
        test = self.evaluate(node.test, "read" if isinstance(node.body[-1], ast.Raise) else "test")
        before, outer = frame.awaits, frame.conditions
        frame.conditions = (*outer[-4:], test) if test.given else outer
        frame.branches += 1
        self.block(node.body)
        if isinstance(node.body[-1], ast.Return | ast.Raise):  # What follows did not wait.
            frame.awaits = before
        if frame.symbol.kind == "module" and "__main__" in ast.dump(node.test):
            script = frame.symbol.add("<main>", "function", node.lineno)
            script.marks.add("start-up")  # What a script starts is not part of its import.
            self.facts.functions.append(script)
            for call in self.facts.calls[calls:]:
                call.scope = script if call.scope is frame.symbol else call.scope
        if node.orelse:
            self.block(node.orelse)
        frame.conditions, frame.branches = outer, frame.branches - 1

    def on_Try(self, node: ast.Try | ast.TryStar) -> None:
        on_miss = any(last_name(each.type) in _MISSES for each in node.handlers)
        if node.finalbody:
            self.frame.symbol.marks.add("finally")
        self.walk(node.body, "test" if on_miss else None)
        self.walk([*node.handlers, *node.orelse, *node.finalbody])

    on_TryStar = on_Try

    def on_For(self, node: ast.For | ast.AsyncFor) -> None:
        item = self.each_of(node.iter)
        self.frame.awaits += isinstance(node, ast.AsyncFor)
        self.store(node.target, "rebind", item)
        self.block(node.body + node.orelse)

    on_AsyncFor = on_For

    def on_While(self, node: ast.While) -> None:
        self.frame.symbol.marks.add("loops")
        self.children(node)

    def on_With(self, node: ast.With | ast.AsyncWith) -> None:
        frame, outer, entered = self.frame, self.frame.lock, []
        for item in node.items:
            entered.append(value := self.evaluate(item.context_expr))
            if item.optional_vars:
                self.store(item.optional_vars, "rebind", value)
            if self.is_lock(dotted(item.context_expr)):
                frame.lock = outer or node.lineno
        frame.awaits += isinstance(node, ast.AsyncWith)
        yields, calls = frame.yields, len(self.facts.calls)
        self.walk(node.body)
        frame.lock = outer
        if yields < frame.yields:
            for item, value in zip(node.items, entered, strict=True):
                self._suspend(".".join(dotted(item.context_expr)), value.same, node.lineno)
            stacks = {root for value in entered for root, _ in value.same}
            for call in self.facts.calls[calls:]:
                held = call.name in _ENTERS and call.line < frame.last_yield and call.arguments
                if held and any(root in stacks for root, _ in call.same):
                    self._suspend(call.name, call.arguments[0].same, call.line)

    on_AsyncWith = on_With

    def entered_by_hand(self, calls: list[Call]) -> None:
        """Note each `__enter__()` of a generator that is not left before its last `yield`."""
        entered: dict[Handles, Call] = {}
        for call in calls:
            if call.scope is self.frame.symbol and call.line < self.frame.last_yield:
                owners = tuple((root, ref[:-1]) for root, ref in call.same)
                if call.name in ("__enter__", "__aenter__"):
                    entered[owners] = call
                elif call.name in ("__exit__", "__aexit__"):
                    entered.pop(owners, None)
        for owners, call in entered.items():
            self._suspend(call.name, owners, call.line)

    def _suspend(self, name: str, entered: Handles, line: int) -> None:
        """Note a `with` that stays open while the generator's consumer runs."""
        function = self.frame.symbol
        for root, ref in entered:
            if self._is_request_context(root, ref):
                function.marks.add("holds-context")
                self.facts.contexts.append((name.lstrip("?."), self.here(line, "suspend")))
            else:
                called = root.same if isinstance(root, Call) and not ref else ((root, ref),)
                self.note(called, "suspend", line)

    def _is_request_context(self, value: Symbol | Value, ref: Ref) -> bool:
        if ref or isinstance(value, Symbol):
            return False
        if not isinstance(value, Call):
            return value.hint[-1:] == ("RequestContext",)
        name = self.module.in_full((value.name,))[-1]
        if name in ("child", "fork"):
            owners = [ref[-2] if ref[1:] else root.name for root, ref in value.same]
            hints = [root.hint[-1] for root, _ in value.same if root.hint]
            return any(map(_A_CONTEXT.search, owners + hints)) or any(
                "ringfence" in each.refs[0]
                for each in self.module.members.values()
                if each.kind == "alias"
            )
        return name in ("RequestContext", "override")
