"""The `assign_to_agent` tool: validate, reserve, wait, and only then call the back end."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from inspect import isawaitable
from typing import Any, TypeAlias

from pydantic import StrictInt

from ringfence._runtime.checks import check_limit
from ringfence.assign.ledger import Assignment, Ledger, Skipped, Target, one_line
from ringfence.context import RequestContext, RequestVar, inner
from ringfence.errors import ContextClosedError, ToolError, UsageError
from ringfence.tools import Tool
from ringfence.tools.queue import TurnQueue

log = logging.getLogger("ringfence")
Backend: TypeAlias = Callable[[RequestContext, Target, str], Awaitable[object]]
MAX_NAME = 100
MAX_NUMBER = 2**31 - 1
MAX_ERROR = 1000


class Assigner:
    """Hands issues and pull requests to coding agents. One serves any number of requests at once.

    Slots, the interval and results are per assigner and request.

    Args:
        backend: `GitHub("owner/repo")`, or any `async def backend(ctx, target, agent)` that raises
            on failure.
        max_calls: The most assignments in one request. Further calls are skipped at once.
        min_interval: Seconds between the starts of two assignments in one request.
        allowed: The agents that may be named. By default any, a person's login included.
        staged: Preview only. Calls are validated and take slots, but the back end is not called.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        max_calls: int = 1,
        min_interval: float = 10.0,
        allowed: Iterable[str] | None = None,
        staged: bool = False,
    ) -> None:
        if not callable(backend):
            raise UsageError(
                "The back end cannot be called. Pass GitHub('owner/repo'), or an "
                "`async def backend(ctx, target, agent)`."
            )
        if max_calls is None:
            raise UsageError("max_calls is None, but assignments need a limit. Pass a number.")
        check_limit("max_calls", max_calls)
        check_limit("min_interval", min_interval, whole=False)
        listed = isinstance(allowed, Iterable) and not isinstance(allowed, str)
        self._allowed = tuple(allowed or ()) if listed else None
        if allowed is not None and not (listed and all(map(_is_name, self._allowed or ()))):
            raise UsageError("allowed takes a list of names. Write allowed=['copilot'].")
        self._backend, self._staged = backend, staged
        self._max_calls, self._min_interval = max_calls, min_interval or 0.0
        self._ledgers = RequestVar("assignments", factory=Ledger, shared=True)
        agents = "" if self._allowed is None else f" The agents are: {', '.join(self._allowed)}."
        self._tool = Tool(
            self._call,
            name="assign_to_agent",
            description="Hand one issue or one pull request to a coding agent. At most "
            f"{max_calls} can be assigned; later calls are skipped.{agents}",
        )

    @property
    def tool(self) -> Tool:
        """The `assign_to_agent` tool. It spends the same slots as `assign`."""
        return self._tool

    def ledger(self, ctx: RequestContext) -> Ledger:
        """This request's results. The context may have closed."""
        _check(ctx)
        try:
            return self._ledgers.get(ctx=ctx)
        except ContextClosedError:
            return inner.last_value(ctx, self._ledgers) or Ledger()

    async def assign(
        self,
        ctx: RequestContext,
        *,
        issue_number: int | None = None,
        pull_number: int | None = None,
        agent: str = "copilot",
    ) -> Assignment:
        """Assign exactly one of an issue and a pull request. A failure is returned, not raised.

        An invalid call takes no slot. One that fails in the back end, or is cancelled, keeps it.
        """
        return (await self._assign(ctx, issue_number, pull_number, agent))[0]

    async def _call(
        self,
        ctx: RequestContext,
        issue_number: StrictInt | None = None,
        pull_number: StrictInt | None = None,
        agent: str = "copilot",
    ) -> dict[str, Any]:
        """The tool.

        Args:
            issue_number: The issue's number. Give this or pull_number, not both.
            pull_number: The pull request's number.
            agent: The coding agent's name.
        """
        result, told = await self._assign(ctx, issue_number, pull_number, agent)
        if self._allowed is None and result.success and agent != "copilot":
            log.warning(
                "A model chose the assignee %r in context %s, and may name a person. Pass "
                "Assigner(allowed=[...]) to list the agents.",
                result.agent,
                ctx.id,
            )
        return {
            "target": result.target and str(result.target),
            "agent": result.agent,
            "success": result.success,
            "skipped": result.skipped,
            "staged": result.staged,
            "error": told,
        }

    async def _assign(
        self, ctx: RequestContext, issue: int | None, pull: int | None, agent: str
    ) -> tuple[Assignment, str | None]:
        """The result, and as much of its error as a model or a remote client may read."""
        _check(ctx)
        ledger = self._ledgers.get(ctx=ctx)
        call = self._validated(issue, pull, agent)
        place = ledger._admit(lambda: call if call.error else self._reserve(ctx, call))
        if isinstance(place, Assignment):
            return place, place.error
        assert call.target is not None  # noqa: S101
        told = None
        result = replace(call, error="It was cancelled before it was sent.")
        try:
            if not self._staged:
                queue = TurnQueue.of(ctx, self)
                queue.leave(await queue.enter(self._min_interval))
                with ctx.bind():  # It raises if the request has ended during the wait.
                    result = replace(call, error="It was cancelled; outcome unknown.")
                    if failure := await self._send(ctx, call.target, agent):
                        error, told = (one_line(text, MAX_ERROR) for text in failure)
                        result = replace(call, error=error)
            if told is None:
                result = replace(call, success=True, staged=self._staged)
            return result, told
        except Skipped as skip:
            result = replace(call, skipped=True, error=str(skip))
            return result, result.error
        finally:
            ledger._settle(place, result)

    def _validated(self, issue: int | None, pull: int | None, agent: str) -> Assignment:
        number = pull if issue is None else issue
        target = error = None
        if (issue is None) == (pull is None):
            error = "Give exactly one of issue_number and pull_number."
        elif type(number) is not int or not 0 < number <= MAX_NUMBER:
            error = f"The number must be a whole number from 1 to {MAX_NUMBER}."
        else:
            target = Target("pr" if issue is None else "issue", number)
            if not _is_name(agent):
                error = f"Give the agent's name as one line of at most {MAX_NAME} characters."
            elif self._allowed is not None and agent not in self._allowed:
                error = f"That agent is not allowed. Allowed: {', '.join(self._allowed) or 'none'}."
        return Assignment(target, one_line(str(agent), MAX_NAME), error=error)

    def _reserve(self, ctx: RequestContext, call: Assignment) -> Assignment | None:
        # Taken before any await: a second caller must already see this slot as gone.
        if inner.meter(ctx).take_slot(self, self._max_calls):
            return None
        why = f"The limit of {self._max_calls} assignment(s) for this request is used up."
        return replace(call, skipped=True, error=why)

    async def _send(
        self, ctx: RequestContext, target: Target, agent: str
    ) -> tuple[str, str] | None:
        """If the back end fails, why: in full, and as the tool tells it."""
        try:
            if isawaitable(outcome := self._backend(ctx, target, agent)):
                await outcome
        except Skipped:
            raise
        except ToolError as error:
            why = one_line(str(error), MAX_ERROR) or "The back end failed."
            return why, why
        except Exception as error:
            log.exception("The assignment of %s failed in context %s", target, ctx.id)
            # The type alone for the model: the message may hold a secret, or someone else's data.
            why = f"The back end failed with {type(error).__name__}"
            return f"{why}: {error}", f"{why}."
        return None


def _is_name(agent: object) -> bool:
    return isinstance(agent, str) and agent != "" and one_line(agent, MAX_NAME) == agent


def _check(ctx: object) -> None:
    if not isinstance(ctx, RequestContext):
        raise UsageError(f"ctx is {ctx!r:.40}. Pass a RequestContext.")
