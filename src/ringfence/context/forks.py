"""What a forked child keeps of the request that forked it."""

from __future__ import annotations

import sys
from traceback import walk_stack

from ringfence._runtime.kept import forget_loop
from ringfence.context.current import current, get_current

_FAMILY = ("multiprocessing", "multiprocess", "billiard")
_STARTERS = frozenset(f"{f}.{m}" for f in _FAMILY for m in ("popen_fork", "context", "process"))
_POOLS = frozenset({"concurrent.futures.process", *(f"{family}.pool" for family in _FAMILY)})


def after_fork() -> None:
    """Run in each forked child. A pool's worker serves many requests, so it starts in none."""
    forget_loop()
    if (ctx := get_current()) is None:
        return
    # Only the nearest caller counts: a pool's job may itself start a single process.
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    if next((name for name in modules if name not in _STARTERS and name != __name__), "") in _POOLS:
        current.set(None)
        return
    for lock in filter(None, (ctx._lock, ctx._meter.lock, (ctx._root or ctx)._writers)):
        if lock.acquire(blocking=False):
            lock.release()
        else:  # The thread that holds it did not come along.
            lock._at_fork_reinit()
