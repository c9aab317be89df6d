"""A worker's time limit, which a signal handler raises wherever the program happens to be.

In an event loop that may be a tool, whose errors go to the model, or a callback, whose errors are
only logged. Either way the work would go on, so the limit is made to leave the loop as Ctrl-C does.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import current_thread, main_thread
from traceback import walk_tb
from typing import Any

from ringfence._runtime.loops import running_loop

# Celery's soft limit comes as the first, and RQ's timeout as the second.
_SIGNALS = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGALRM") if hasattr(signal, name))


class _Interrupt(KeyboardInterrupt):
    """Mixed into the limit's own class, so that the application's `except` still catches it."""

    original: Exception

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.original.__reduce__()


@contextmanager
def time_limits() -> Iterator[None]:
    """Let a limit that a signal raises in this block out of any event loop that it lands in."""
    on_main = current_thread() is main_thread()
    theirs = {n: found for n in _SIGNALS if on_main and callable(found := signal.getsignal(n))}
    ours = {n: partial(_handle, handler) for n, handler in theirs.items()}
    try:
        for number, handler in ours.items():
            signal.signal(number, handler)
        yield
    except _Interrupt as error:
        raise error.original.with_traceback(error.__traceback__) from None
    finally:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, theirs[number])


def _handle(handler: Callable[..., object], *args: object) -> None:
    try:
        handler(*args)
    except Exception as error:
        if (loop := running_loop()) is None or isinstance(error, _Interrupt):
            raise
        kind: Any = type(type(error).__name__, (_Interrupt, type(error)), {})
        interrupt = kind.__new__(kind)
        interrupt.args, interrupt.original = error.args, error
        loop.call_soon_threadsafe(_insist, interrupt)
        raise interrupt from None


def _insist(interrupt: _Interrupt) -> None:
    """Raise it again, if it was caught inside the loop."""
    passed = {frame.f_code.co_name for frame, _ in walk_tb(interrupt.__traceback__)}
    if not any(name.endswith(("run_forever", "run_until_complete")) for name in passed):
        raise interrupt
