"""Which module a name comes from, through any chain or cycle of `import *`."""

from collections import defaultdict

from ringfence.audit.facts import Symbol


class Stars:
    """Sets of modules are the bits of an integer, so a look-up is one `&` and walks no chain."""

    def __init__(self, imports: dict[Symbol, list[Symbol]]) -> None:
        self._order = _sources_first(imports)
        bits = {module: 1 << at for at, module in enumerate(self._order)}
        self._reach = dict.fromkeys(self._order, 0)
        order, changed = list(self._order), True
        while changed:  # One pass settles all but cycles.
            changed = False
            for module in order:
                before = reach = self._reach[module]
                for source in imports.get(module, ()):
                    reach |= bits[source] | self._reach[source]
                self._reach[module], changed = reach, changed or reach != before
            order.reverse()
        self._holders: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for at, module in enumerate(self._order):
            for name, member in (module.inner | module.members).items():
                self._holders[name, member.kind == "alias"].append(at)
        self._masks: dict[tuple[str, bool], int] = {}

    def find(self, module: Symbol, name: str) -> Symbol | None:
        # A definition comes before an import of it, which could lead back here.
        for key in (name, False), (name, True):
            if key in self._holders:
                if key not in self._masks:
                    self._masks[key] = sum(1 << at for at in self._holders[key])
                if both := self._masks[key] & self._reach.get(module, 0):
                    source = self._order[both.bit_length() - 1]
                    return source.members.get(name) or source.inner[name]
        return None


def _sources_first(imports: dict[Symbol, list[Symbol]]) -> list[Symbol]:
    order, seen = [], set()
    pending = [(module, False) for module in imports]
    while pending:
        module, done = pending.pop()
        if done:
            order.append(module)
        elif module not in seen:
            seen.add(module)
            pending.append((module, True))
            pending += [(source, False) for source in reversed(imports.get(module, []))]
    return order
