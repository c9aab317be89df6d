"""Which runs a registry holds, and whose make room. Its caller holds the lock."""

from __future__ import annotations

from collections import Counter, OrderedDict
from time import monotonic
from typing import Generic, TypeAlias, TypeVar

from ringfence.errors import ConflictError, LimitError

R = TypeVar("R")
Owner: TypeAlias = str | None
Name: TypeAlias = tuple[Owner, str]
# While one owner crowds the table, those with only a few runs going on share this many more places.
RESERVE, FEW = 16, 4


class Table(Generic[R]):
    def __init__(self, max_runs: int, ttl: float) -> None:
        self.runs: dict[Name, R] = {}
        self._max_runs, self._ttl = max_runs, ttl
        self._expiry: OrderedDict[Name, float] = OrderedDict()  # Ended runs, the earliest first.
        self._ended: dict[Owner, OrderedDict[str, R]] = {}  # The same, by owner.
        self._held = Counter[Owner]()
        self._share = max(max_runs // 10, 1)
        self._crowding: set[Owner] = set()  # The few who hold more than a share.

    def get(self, name: Name) -> R | None:
        self._expire()
        return self.runs.get(name)

    def ended(self, owner: Owner) -> list[R]:
        """The owner's ended runs, the earliest first."""
        return list(self._ended.get(owner, {}).values())

    def add(self, name: Name, run: R) -> None:
        """Take a place for a run. One that has ended under its name gives way."""
        if self.get(name) is None:
            self._make_room(name[0])
        elif name in self._expiry:
            self.remove(name)
        else:
            raise ConflictError(
                f"The run {name[1]!r:.60} is still going on. Wait for it, cancel it and wait, or "
                "use another id."
            )
        self.runs[name] = run
        self._count(name[0], 1)

    def retire(self, name: Name) -> None:
        self._expiry[name] = monotonic() + self._ttl
        self._ended.setdefault(name[0], OrderedDict())[name[1]] = self.runs[name]

    def remove(self, name: Name) -> None:
        del self.runs[name]
        self._count(owner := name[0], -1)
        if self._expiry.pop(name, None) is not None:
            del self._ended[owner][name[1]]
            if not self._ended[owner]:
                del self._ended[owner]

    def _make_room(self, owner: Owner) -> None:
        if len(self.runs) < self._max_runs:
            return
        held, ended = self._held, self._ended
        crowding = sorted(self._crowding, key=lambda who: (-held[who], who not in ended))
        most = held[crowding[0]] if crowding else 0
        modest = held[owner] - len(ended.get(owner, ())) < FEW and held[owner] < most
        if modest and crowding[0] not in ended and len(self.runs) < self._max_runs + RESERVE:
            return
        # While one owner holds half, only the modest take a place from one who has fewer.
        if not modest and max(most, held[owner]) * 2 >= self._max_runs:
            givers = [*(who for who in crowding if held[who] > held[owner]), owner]
        else:
            givers = [*crowding, *([next(iter(self._expiry))[0]] if self._expiry else ())]
        for giver in givers:
            if giver in ended:
                self.remove((giver, next(iter(ended[giver]))))
                # What was lent from the reserve is paid back by the owner who crowded it.
                while len(self.runs) >= self._max_runs and giver in self._crowding & ended.keys():
                    self.remove((giver, next(iter(ended[giver]))))
                return
        raise LimitError(
            f"The registry is at its limit of {self._max_runs} runs. Try again when one has "
            "ended, or raise RunRegistry(max_runs=)."
        )

    def _count(self, owner: Owner, change: int) -> None:
        self._held[owner] += change
        if self._held[owner] > self._share:
            self._crowding.add(owner)
        else:
            self._crowding.discard(owner)
        if not self._held[owner]:
            del self._held[owner]

    def _expire(self) -> None:
        now = monotonic()
        while self._expiry and (first := next(iter(self._expiry.items())))[1] <= now:
            self.remove(first[0])
