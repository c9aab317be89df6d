"""How many calls a server takes at once, and how often, as learned from its answers."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

MEMORY = 65.0  # Seconds for which an answer counts. Vendors' limits are by the minute.
OUTAGE = 15.0  # The same after a 503 or 529, which no new minute will end.
# The factors were chosen on the simulated servers of tests/models/test_pace.py.
_LEAST_GAP, _LONGEST_PAUSE = 0.005, 4.0
_FIRST_PROBE, _LONGEST_PROBE = 0.02, 8.0


@dataclass(frozen=True, slots=True, eq=False)
class Start:
    """When a call was sent, and how many were then under way, itself included."""

    time: float
    level: int


class Pace:
    """A policy, with no clock, lock or I/O of its own.

    A refusal does not say which limit was met. If it comes with more calls under way than the
    server has been seen to take, it narrows `width`; an extra call now and then probes for more.
    Any other refusal is about the rate, and widens the gap between calls; answers close it again.
    """

    def __init__(self) -> None:
        self.width = inf
        self.answered = -inf
        self._flying: dict[Start, None] = {}
        self._gap = self._pause = self._probe = 0.0
        self._next = self._next_probe = self._slowed = self._narrowed = self._refused = -inf
        self._down = -inf
        self._proven = self._streak = self._fruitless = 0

    def delay(self, now: float, since: float = inf) -> float:
        """Seconds until a call that has waited `since` may start, unless one ends first."""
        if since < self._down:  # One by one, each would wait out the refusals of all the others.
            return 0.0
        full = len(self._flying) >= self.width
        return (max(self._next, self._next_probe) if full else self._next) - now

    def start(self, now: float) -> Start:
        if now - self._refused > MEMORY:
            self.width, self._gap, self._probe, self._proven = inf, 0.0, 0.0, 0
        start = Start(now, len(self._flying) + 1)
        self._flying[start] = None
        if start.level > self.width:
            self.width, self._next_probe = start.level, now + self._probe
            self._probe *= 0.7
        self.hold(now + self._gap)
        return start

    def end(self, start: Start) -> None:
        del self._flying[start]

    def hold(self, until: float) -> None:
        """Start nothing before then."""
        self._next = max(self._next, until)

    def held(self, now: float) -> float:
        """Seconds for which no call may start, whatever happens."""
        return max(self._next - now, 0.0)

    def accepted(self, start: Start, now: float) -> None:
        """Speed up: slowly just after a refusal, when the limit is near, and then ever faster."""
        self._proven = max(self._proven, start.level)
        self.answered, self._pause, self._fruitless = now, 0.0, 0
        self._down = -inf
        self._streak += 1
        self._gap *= max(0.5, 1 - self._streak * 0.004)

    def refused(self, start: Start, now: float, after: float, memory: float = MEMORY) -> bool:
        """Slow down. True if the server is plainly at work on an earlier call."""
        self._refused, others = now, len(self._flying) - 1
        if others and start.level > self._proven:
            self.width = min(self.width, others)
            if start.time >= self._narrowed:  # Or else it went out before the last lesson.
                self._narrowed = now
                self._probe = min(max(self._probe * 2, _FIRST_PROBE), _LONGEST_PROBE)
                self._next_probe = now + self._probe
        elif start.time >= self._slowed:
            # With none under way, silence is not the sign of a slow answer.
            down = now - self.answered > (MEMORY if others else memory)
            self._slow(now, down)
            if down and not others:
                self._down = now
            if after > 1:  # A 1 is the least that the header can say, and may mean far less.
                self.hold(now + after)
        return start.time - next(iter(self._flying)).time > max(2 * (now - start.time), 0.1)

    def _slow(self, now: float, down: bool) -> None:
        self._slowed, self._streak = now, 0
        self._fruitless += 1
        if down:  # Each call should soon find that out.
            self._gap = 0.0
            return
        if self._fruitless <= 3:
            self._gap = min(max(self._gap * 1.3, _LEAST_GAP), MEMORY / 2)
        self._pause = min(max(self._pause * 2, self._gap), _LONGEST_PAUSE)
        self.hold(now + self._pause)
