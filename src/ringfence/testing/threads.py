"""Taking a test's substitute into the threads that it starts, which inherit no `Context`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from threading import Thread
from typing import Any

from ringfence._runtime.substitute import Substitute, substitute


class Layer:
    """A substitute that lies over the one that was in force when it was made."""

    def __init__(self) -> None:
        self.under = substitute.get()
        self.ended = False
        _follow_threads()

    def __call__(self, agent: Any, chosen: Any) -> Any:
        return chosen if self.under is None else self.under(agent, chosen)


def _while_open(swap: Substitute | None, agent: Any, chosen: Any) -> Any:
    """A thread may go on to serve other tests, so there a layer holds only until it ends."""
    while isinstance(swap, Layer) and swap.ended:
        swap = swap.under
    return chosen if swap is None else swap(agent, chosen)


def _under(swap: Substitute | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = substitute.set(swap)
    try:
        return fn(*args, **kwargs)
    finally:
        substitute.reset(token)


def _follow_threads() -> None:
    """Wrap both ways to another thread, once. Outside a layer, the wrappers change nothing."""
    start = Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    if hasattr(start, "follows_substitute"):
        return

    @wraps(start)
    def following_start(thread: Thread) -> None:
        if (swap := substitute.get()) is not None:
            vars(thread)["run"] = partial(_under, partial(_while_open, swap), thread.run)
        start(thread)

    @wraps(submit)
    def following_submit(pool: ThreadPoolExecutor, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (swap := substitute.get()) is None:
            return submit(pool, fn, *args, **kwargs)
        # The job gets it, and a thread that the pool starts for the job does not.
        job = partial(_under, swap, fn, *args, **kwargs)
        return _under(None, submit, pool, job)

    vars(following_start)["follows_substitute"] = True
    Thread.start = following_start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = following_submit  # type: ignore[method-assign, assignment]
