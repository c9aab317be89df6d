"""The loop: ask the model, run the tools that it calls, and go round again.

Each step looks at the state and does what comes next. So a run whose state was folded from a
journal goes on by the same code as one that has just begun.
"""

from __future__ import annotations

import logging
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from typing import Any

from ringfence._messages import Message, ModelRequest
from ringfence._runtime.data import taken_over
from ringfence.agent.asking import Asking, OutOfTurns, joined
from ringfence.agent.calls import Calls
from ringfence.agent.durable_calls import DurableCalls
from ringfence.agent.hooks import wrapped
from ringfence.agent.interrupt import Interrupt
from ringfence.agent.journal import Paused, conversation_id
from ringfence.agent.problems import blames_input, problem, problem_of
from ringfence.agent.results import RunResult
from ringfence.agent.state import Corrected, Ended, Replied, Started, State
from ringfence.context import active_document, active_model, inner
from ringfence.errors import ModelError, QuotaSpent, Refused
from ringfence.tools import Tool

log = logging.getLogger("ringfence")


class Loop(Asking):
    """One run, from its prompt to its result."""

    __slots__ = ("_base", "_output", "_tools")
    _base: str  # The fixed text with which the instructions begin.
    _output: Any
    _tools: Mapping[str, Tool] | None  # Those that the model was last offered.

    def play(self, prompt: Message) -> Coroutine[Any, Any, RunResult[Any]]:
        """Carry out the run. Its context opens once: around the `on_run` hooks, if any."""
        self.chosen = self.unpaid = self._output = None
        self.retries = 0
        return self._through_hooks(prompt) if self.spec.on_run else self._converse(prompt)

    async def _converse(self, prompt: Message) -> RunResult[Any]:
        # Thousands of runs may wait for their models, so each does that in this frame alone.
        if not self.spec.on_run:
            inner.begin_run(self.ctx)
        ended, self.cut = None, ""
        try:
            with Interrupt(self.ctx) as interrupt:
                if self.journal is not None:
                    self.state = await self.journal.open(self.ctx, interrupt)
                self._begin(prompt)
                try:
                    while isinstance(move := await self._advance(interrupt), ModelRequest):
                        self.hear(await self.ask(move))
                except BaseException as error:
                    self.break_off(error)
                    if not isinstance(error, OutOfTurns | QuotaSpent | Refused):
                        raise
                    move = self._ending(error)
                self._end(move)
                if self.journal is not None:
                    await self.journal.save()
                ended = move
            if ended is None:  # The deadline, or the context's closing, cut the block short.
                ended = self._end(Ended(interrupt.reason or "cancelled"))
            result = self._result(ended)
            return result if self.spec.on_run else self._logged(result)
        except ModelError as error:
            own = taken_over(error)
            own.result = self._logged(self._result(self._end(self._ending(error))))
            raise own from own.__cause__
        except BaseException as error:
            # A cancelled durable run is not over: another attempt goes on from this state.
            if isinstance(error, Exception) or not (self.journal and self.journal.durable):
                self._end(Ended("cancelled"))
            raise
        finally:
            await self._close()

    def _begin(self, prompt: Message) -> None:
        """Take the prompt, unless the state came from a journal in mid-run."""
        spec = self.spec
        if self.state.ended or len(self.state.history) == self.state.earlier:
            self.retries = 0
            self.note(Started(prompt))
        self._base = self.ctx.prompt_cache.get_or_build(joined, *spec.base) if spec.base else ""
        self._tools = spec.tools

    async def _close(self) -> None:
        try:
            if self.journal is not None:
                await self.journal.close()
        finally:
            if not self.spec.on_run:
                await inner.end_run(self.ctx)

    async def _advance(self, interrupt: Interrupt) -> ModelRequest | Ended:
        """Do all that comes before the next model call, and give that call, or the run's end."""
        spec, state, journal = self.spec, self.state, self.journal
        if state.steps and not inner.closing(self.ctx):
            tools = await self.find_tools() if self._tools is None else self._tools
            if journal is not None and journal.durable:
                await DurableCalls(self, tools, journal).finish()
            else:
                await Calls(self, tools).finish()
        if inner.closing(self.ctx):
            return Ended("cancelled")
        if state.reply is not None and (ended := self._judge(state.reply)):
            return ended
        if state.spent:
            return Ended("budget")
        if self.audience is not None and state.turns:
            await self.audience.drained()
        if journal is not None:
            await journal.save()
            if journal.leaving:
                raise Paused
        if refusal := interrupt.reason or self.take_turn():
            return Ended(refusal)
        if not spec.varies:
            return self.request(self._base, spec.offered)
        self._tools = await self.find_tools() if spec.tools is None else spec.tools
        return await self.prepare(self._base, self._tools)

    def _judge(self, reply: Replied) -> Ended | None:
        """End the run on a reply with no calls, or have the model correct it."""
        state, typed = self.state, self.spec.output
        if reply.truncated:
            return Ended("length")
        # The text may be from an earlier turn: some models answer beside their last call.
        if typed is None:
            self._output = state.text
            idle = not state.text and state.turns == 1
            return Ended("error", problem("empty")) if idle else Ended("done")
        self._output, correction = typed.parse(state.text)
        if correction is None:
            return Ended("done")
        if state.corrections >= self.spec.output_retries:
            return Ended("error", problem("bad_output" if state.text else "empty"))
        self.note(Corrected(Message("user", correction, is_error=True)))
        return None

    async def _through_hooks(self, prompt: Message) -> RunResult[Any]:
        inner.begin_run(self.ctx)
        try:
            return self._logged(await self._hooked(prompt))
        finally:
            await inner.end_run(self.ctx)

    async def _hooked(self, prompt: Message) -> RunResult[Any]:
        """Run inside the hooks, and make the output agree with the text that they leave."""
        step = wrapped(self._converse, self.spec.on_run, RunResult, self.ctx, self.agent)
        token = conversation_id.set(self.journal.conversation if self.journal else None)
        try:
            result: RunResult[Any] = await step(prompt)
        except Refused as error:
            self.state = State()  # What the hook would not let out stays out of the result.
            return self._result(Ended("error", problem_of(error)))
        finally:
            conversation_id.reset(token)
        if result.stop_reason != "done":
            return result
        if (self.state.ended or Ended("error")).reason == "done":
            # A hook that changes the text alone must not leave the old text as the output.
            if self.spec.output is None and result._output is self._output:
                result = replace(result, _output=None)
        elif self.audience is not None:  # A hook gave an answer of its own.
            self.audience.ask_again()
            await self.audience.emit("text", result.text)
        if result._output is not None:
            return result
        typed = self.spec.output
        output, fault = typed.parse(result.text) if typed else (result.text, None)
        if fault is not None:
            return replace(result, stop_reason="error", _problem=problem("bad_output"))
        return replace(result, _output=output, _problem=None)

    def _logged(self, result: RunResult[Any]) -> RunResult[Any]:
        # Without a handler, Python would print it for a user who has set up no logging.
        if (why := result.problem) and log.hasHandlers():
            where = self.spec.name, self.ctx.id, result.stop_reason, why.code
            log.warning("%s in context %s stopped short: %s (%s).", *where)
        return result

    def _ending(self, error: BaseException) -> Ended:
        """The end that this error means."""
        if isinstance(error, OutOfTurns):
            return Ended(error.reason)
        if isinstance(error, QuotaSpent):
            return Ended("budget", problem_of(error))
        asking = not self.state.steps
        return Ended("error", problem_of(error), spoiled=asking and blames_input(error))

    def _end(self, ended: Ended) -> Ended:
        """Note the run's end, unless it has one, with what was seen of an unfinished reply."""
        if self.state.ended is None:
            shown = self.audience.take_shown() if self.audience is not None else ""
            ended.cut = "" if ended.spoiled else shown or self.cut
            self.note(ended)
        return ended

    def _result(self, ended: Ended) -> RunResult[Any]:
        ctx = self.ctx  # A cancelled run's context is closed by now.
        return RunResult(
            ended.reason,
            self.state.text,
            self.state.history,
            self.meter.usage(),
            inner.last_value(ctx, active_document),
            self.chosen or inner.last_value(ctx, active_model) or self.spec.model,
            self._output if ended.reason == "done" else None,
            ended.problem,
        )
