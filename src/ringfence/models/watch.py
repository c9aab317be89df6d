"""What a test's models have to tell it, kept so that the application cannot swallow it."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from traceback import walk_tb

from ringfence.errors import UsageError

MAX_FAILURES = 100
_EXPECTING = frozenset(("raises", "assertRaises", "assertRaisesRegex"))


class ModelCheckError(UsageError, AssertionError):
    """A test's model was not used as the test said that it would be."""


class Watch:
    """Collects for one test, scenario or `override_model`, which calls `verify` at its end."""

    def __init__(self) -> None:
        # Each step on these is atomic, so the threads of a test need no lock.
        self._failures: list[ModelCheckError] = []
        self._unplayed: dict[object, dict[int, str]] = {}
        self.expects_new = True

    def expect(self, script: object, steps: dict[int, str]) -> dict[int, str]:
        """The steps of a script that are still to be played here, by number."""
        return self._unplayed.setdefault(script, dict(steps))

    def note(self, failure: ModelCheckError) -> None:
        if len(self._failures) < MAX_FAILURES:
            self._failures.append(failure)

    def clear(self) -> None:
        self._failures.clear()
        self._unplayed.clear()

    def verify(self) -> None:
        """Raise the first thing that went wrong, and start afresh."""
        __tracebackhide__ = True
        failures, unplayed = self._failures.copy(), self._unplayed.copy()
        self.clear()
        for failure in failures:
            if not _expected(failure):
                raise ModelCheckError(str(failure)) from failure
        for steps in () if failures else unplayed.values():
            if steps:
                raise fail(unused(steps))


watching: ContextVar[tuple[Watch, ...]] = ContextVar("ringfence.watching", default=())


def watches(*also: Watch) -> Iterator[Watch]:
    return iter(dict.fromkeys((*watching.get(), *also)))


def fail(text: str, *also: Watch) -> ModelCheckError:
    """The error to raise. Every watch hears of it first."""
    failure = ModelCheckError(text)
    for watch in watches(*also):
        watch.note(failure)
    return failure


def unused(steps: dict[int, str]) -> str:
    number, step = min(steps.items())
    return f"Step {number + 1} of a strict script was not used: {step}. Remove it, or fix the run."


def _expected(failure: BaseException) -> bool:
    """Whether it reached a test that asks for errors, as with `pytest.raises`."""
    frames = walk_tb(failure.__traceback__)
    return any(_EXPECTING.intersection(frame.f_code.co_names) for frame, _ in frames)
