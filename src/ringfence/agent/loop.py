"""The loop: ask the model, run the tools that it calls, and go round again.

Each pass looks at the state and does what comes next. So a run whose state was folded from a
journal goes on by the same code as one that has just begun.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from ringfence._messages import Message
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

log = logging.getLogger("ringfence")


class Loop(Asking):
    """One run, from its prompt to its result."""

    __slots__ = ("_output",)
    _output: Any

    async def play(self, prompt: Message) -> RunResult[Any]:
        """Carry out the run in its own context."""
        if self.caller is not None:
            inner.adopt(self.caller, self.ctx)
        self.chosen = self._output = None
        self.retries = 0
        async with self.ctx:
            result = await (self._through_hooks if self.spec.on_run else self._converse)(prompt)
        if result.stop_reason != "done":
            self._warn(result)
        return result

    def _warn(self, result: RunResult[Any]) -> None:
        # Without a handler, Python would print it for a user who has set up no logging.
        if result.problem and log.hasHandlers():
            where = self.spec.name, self.ctx.id, result.stop_reason, result.problem.code
            log.warning("%s in context %s stopped short: %s (%s).", *where)

    async def _converse(self, prompt: Message) -> RunResult[Any]:
        journal, interrupt, ended = self.journal, Interrupt(self.ctx), None
        self.cut = ""
        try:
            with interrupt:
                if journal is not None:
                    self.state = await journal.open(self.ctx, interrupt.stop)
                if self.state.ended or len(self.state.history) == self.state.earlier:
                    self.retries = 0
                    self.note(Started(prompt))
                ending = self._end(await self._turns(interrupt))
                if journal is not None:
                    await journal.save()
                ended = ending
            return self._result(ended or self._end(Ended(interrupt.reason or "cancelled")))
        except ModelError as error:
            own = taken_over(error)
            own.result = result = self._result(self._end(self._failure(error)))
            self._warn(result)
            raise own from own.__cause__
        except BaseException as error:
            # A cancelled durable run is not over: another attempt goes on from this state.
            if isinstance(error, Exception) or journal is None or not journal.durable:
                self._end(Ended("cancelled"))
            raise
        finally:
            if journal is not None:
                await journal.close()

    async def _turns(self, interrupt: Interrupt) -> Ended:
        spec, state, journal = self.spec, self.state, self.journal
        base = self.ctx.prompt_cache.get_or_build(joined, *spec.base) if spec.base else ""
        tools = spec.tools
        try:
            while not inner.closing(self.ctx):
                if state.steps:
                    tools = await self.find_tools() if tools is None else tools
                    if journal is not None and journal.durable:
                        await DurableCalls(self, tools, journal).finish()
                    else:
                        await Calls(self, tools).finish()
                elif state.reply is not None:
                    if ended := self._judge(state.reply):
                        return ended
                elif state.spent:
                    return Ended("budget")
                else:
                    if self.audience is not None and state.turns:
                        await self.audience.drained()
                    if journal is not None:
                        await journal.save()
                        if journal.leaving:
                            raise Paused
                    if refusal := interrupt.reason or self.take_turn():
                        return Ended(refusal)
                    if spec.varies:
                        tools = await self.find_tools() if spec.tools is None else spec.tools
                        request = await self.prepare(base, tools)
                    else:
                        request = self.request(base, spec.offered)
                    reply = await (self.through_hooks if spec.on_model else self.respond)(request)
                    self.note(self.replied(reply))
                    del reply  # Or a run that waits would hold the model's copy of its last turn.
        except OutOfTurns as stop:
            return Ended(stop.reason)
        except QuotaSpent as error:
            return Ended("budget", problem_of(error))
        except Refused as error:
            return self._failure(error)
        return Ended("cancelled")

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

    def _failure(self, error: Exception) -> Ended:
        asking = not self.state.steps
        return Ended("error", problem_of(error), spoiled=asking and blames_input(error))

    def _end(self, ended: Ended) -> Ended:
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
            tuple(self.state.history),
            self.meter.usage(),
            inner.last_value(ctx, active_document),
            self.chosen or inner.last_value(ctx, active_model) or self.spec.model,
            self._output if ended.reason == "done" else None,
            ended.problem,
        )
