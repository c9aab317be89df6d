"""Where a stored value is read again."""

from collections import defaultdict

from ringfence.audit.facts import CONSTRUCTORS, ITEMS, READS, Call, Facts, Ref, Symbol, Use, Value
from ringfence.audit.flow.calls import CallGraph

_CHANGES = frozenset({"append", "add", "extend", "insert", "update", "clear"})


class Readers:
    def __init__(self, graph: CallGraph, facts: Facts) -> None:
        self._graph = graph
        # A base class may read an attribute that only a subclass sets, and the other way round.
        self._on_self: dict[tuple[Symbol | None, str], list[Use]] = defaultdict(list)
        self._on_others: dict[str, list[Use]] = defaultdict(list)
        for use in facts.uses:
            if use.symbol and use.ref and use.op in READS and use.symbol.kind == "object":
                self._on_others[use.ref[0]].append(use)
            if isinstance(use.root, Value) and use.root.kind == "self" and use.op in READS:
                name = use.symbol.short if use.symbol else use.ref[0]
                self._on_self[use.root.scope.parent, name].append(use)

    def of(self, symbol: Symbol, ref: Ref) -> list[Use]:
        """The reads that may see what is written `ref` inside a variable."""
        found = list(symbol.uses)
        if "instance" in symbol.marks and symbol.parent:
            found += self._in_family(symbol.parent, symbol.short)
            held = self._on_others.get(symbol.short, [])[:20]
            found += [
                u for u in held if u.symbol and self._graph.class_in(u.symbol) is symbol.parent
            ]
        first = ref[0] if ref and ref[0] not in ITEMS and ref[0] != "__dict__" else ""
        if first and (cls := self._graph.class_in(symbol)):
            found = [use for use in found if use.ref[:1] == (first,)] + self._in_family(cls, first)
        return [
            use
            for use in dict.fromkeys(found)
            if use.op in READS and use.scope.kind == "function"
            if "test" not in use.scope.module.marks and not _CHANGES.intersection(use.ref[-1:])
            if use.scope.short not in CONSTRUCTORS or isinstance(use.root, Symbol)
        ]

    def after(
        self, write: Use, readers: list[Use], passers: list[Symbol]
    ) -> tuple[list[Use], bool]:
        """The reads that the writing request goes on to make, and whether it waits before any.

        Args:
            write: Where the value is stored.
            readers: All its reads.
            passers: The functions that the value came through.
        """
        own = [
            u for u in readers if u.scope is write.scope and u.line > write.line and not u.aliased
        ]
        waited = [use for use in own if use.awaits > write.awaits]
        # With no await between them, a coroutine's write and read cannot be parted.
        parted = [] if "async" in write.scope.marks else own
        by_scope = {use.scope: use for use in reversed(readers) if use.scope is not write.scope}
        scopes = {write.scope: None} | dict.fromkeys(passers)
        for scope in scopes if by_scope else ():
            calls = self._graph.made_in.get(scope, [])[:200]
            onward = (c for c in calls if any(t in scopes and t is not scope for t in c.targets))
            start = write if scope is write.scope else next(onward, None)
            back = by_scope.get(scope)
            if start and back and back.awaits > start.awaits + ("async" in write.scope.marks):
                waited.append(back)
            for call in calls:
                if start and call.line > start.line and (use := self._read_in(call, by_scope)):
                    if call.awaits > start.awaits or use.awaits:
                        waited.append(use)
                    elif "async" not in scope.marks:
                        parted.append(use)
        return waited or parted, bool(waited)

    def _read_in(self, call: Call, by_scope: dict[Symbol, Use]) -> Use | None:
        inner = (self._graph.made_in.get(each, [])[:20] for each in call.targets)
        targets = (*call.targets, *(t for calls in inner for each in calls for t in each.targets))
        return next((by_scope[each] for each in targets if each in by_scope), None)

    def _in_family(self, cls: Symbol, name: str) -> list[Use]:
        family = [*self._graph.program.lineage(cls), *self._graph.subclasses.get(cls, [])[:50]]
        return [use for each in family for use in self._on_self.get((each, name), ())]
