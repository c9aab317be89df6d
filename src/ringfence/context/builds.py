"""One run of a prompt's builder, and those who wait for it."""

from __future__ import annotations

from concurrent.futures import Future
from contextvars import Context
from threading import get_ident

from ringfence._runtime.data import copy_error
from ringfence._runtime.loops import blocked_threads
from ringfence.context.current import building
from ringfence.context.keys import Key

# The text, or an error to copy, or `None` if a waiter must take over.
Outcome = Future[str | Exception | None]


class Build:
    """One run of a builder, and afterwards its entry in the cache."""

    __slots__ = ("cache", "done", "key", "outer", "size", "sources", "text", "thread", "uses")
    text: str
    size: int

    def __init__(self, cache: object, key: Key, outer: Build | None) -> None:
        self.cache = cache  # None once it has ended.
        self.key = key
        self.outer = outer
        self.thread = get_ident()
        self.uses: tuple[Build, ...] = ()  # The cached prompts that its builder has asked for.
        self.sources = frozenset([key.loose])
        self.done: Outcome | None = None  # Made by the first waiter.

    def reach(self) -> set[Build]:
        """This build, and all that it has used or is waiting for."""
        found, queue = {self}, [self]
        for build in queue:
            queue += set(build.uses) - found
            found.update(build.uses)
        return found

    def made_from(self, loose: int) -> bool:
        return any(loose in build.sources for build in self.reach())

    def end(self) -> None:
        """Let go of the prompts that it used, which would outlast their eviction through it."""
        self.sources = self.sources.union(*(build.sources for build in self.reach()))
        self.cache, self.outer, self.uses = None, None, ()

    def apart(self) -> Context:
        """A context for the builder, with no request in it."""
        context = Context()
        context.run(building.set, self)
        if blocked := blocked_threads.get():
            context.run(blocked_threads.set, blocked)
        return context

    def would_deadlock(self, callers: set[Build], blocking: bool) -> bool:
        stuck = {*blocked_threads.get(), get_ident() if blocking else None}
        return any(b.cache and (b in callers or b.thread in stuck) for b in self.reach())

    def wait(self) -> Outcome:
        if self.done is None:
            self.done = Future()
            self.done.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        return self.done

    def tell(self, outcome: str | BaseException) -> None:
        # Dropped, since it refers to its waiters, and so to their event loops.
        done, self.done = self.done, None
        if done is not None:
            # Copied now, before the first caller's run attaches its history to the error.
            failed = copy_error(outcome) if isinstance(outcome, Exception) else None
            done.set_result(outcome if isinstance(outcome, str) else failed)


def received(outcome: str | Exception | None) -> str | None:
    """A waiter's text, or `None` if it must try again. It raises an error of its own."""
    if not isinstance(outcome, Exception):
        return outcome
    if (own := copy_error(outcome)) is not None:
        raise own
    return None
