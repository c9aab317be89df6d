"""A model that follows a script, for tests and demos."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable
from inspect import isawaitable
from itertools import takewhile
from threading import Lock
from typing import Any, NamedTuple
from weakref import ref

from ringfence._messages import Message, ModelReply, ModelRequest, ToolCall
from ringfence._runtime.data import fresh
from ringfence.context import RequestContext
from ringfence.context.inner import get_current
from ringfence.errors import ModelError, UsageError
from ringfence.models.formats.turn import Tokens
from ringfence.models.prices import priced
from ringfence.models.steps import Step, described, is_function, played, sealed
from ringfence.models.tariff import Price, at_price
from ringfence.models.watch import Watch, fail, unused, watches, watching

MAX_RETRYING = 10_000
# How the loop tells a model of arguments that do not fit, and of a tool's own exception.
_BROKEN = re.compile(r"Bad arguments for [\w-]+:|[\w-]+ failed with \w+\.")


class ScriptedModel:
    """Plays one step for each turn.

    It finds its step by counting the model's turns since the user's last prompt, so one instance
    serves concurrent runs. It reports about one token for four characters.

    Args:
        steps: Each is a final text, a `ToolCall`, a list of calls, an assistant `Message`, a whole
            `ModelReply`, a typed answer (a pydantic model, a dataclass or a dict), an exception,
            or a function (sync or async) from the `ModelRequest` to one of these. After an
            exception, a retry of the turn, or of the owner's prompt, gets the next step.
        latency: Seconds to wait before each reply.
        price: What those tokens cost. Without it, a reply's cost is not known.
        strict: Fail the test on an unknown tool, bad arguments, a tool's crash or an unused step.
    """

    name = "scripted"

    def __init__(
        self,
        steps: Iterable[Step],
        *,
        latency: float = 0.0,
        price: Price | None = None,
        strict: bool = False,
    ) -> None:
        if not isinstance(steps, Iterable) or isinstance(steps, str | ToolCall | dict):
            raise UsageError("ScriptedModel takes a list of steps. Write ScriptedModel([step]).")
        if not isinstance(price, Price | None):
            raise UsageError(f"price is {price!r:.40}. Pass Price(input=, output=).")
        self.price = price
        self._steps: tuple[Any, ...] = tuple(s if is_function(s) else sealed(s) for s in steps)
        self._latency = latency
        # The steps of each turn: the errors that its first attempts meet, then its reply.
        ends = [n + 1 for n, s in enumerate(self._steps[:-1]) if not isinstance(s, BaseException)]
        self._turns = tuple(map(range, (0, *ends), (*ends, len(self._steps))))
        self._attempts = _Attempts() if len(self._turns) < len(self._steps) else None
        self._wanted = dict(enumerate(map(described, self._steps))) if strict else None
        # Kept, since a run may start in an empty Context.
        self._watches = watching.get() if strict else ()
        for watch in self._watches:
            if watch.expects_new:
                expect(self, watch)

    def __repr__(self) -> str:
        return f"ScriptedModel({len(self._steps)} steps)"

    def __deepcopy__(self, memo: object) -> ScriptedModel:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watches": ()}  # Another process cannot report to this one's test.

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Play the step for this turn. Running out of steps is a `ModelError`."""
        turn, size, prompt = 0, len(request.instructions), ""
        for message in request.messages:
            size += len(message.content)
            if message.role == "assistant":
                turn += 1
            elif message.role == "user" and not message.is_error:
                turn, prompt = 0, message.content
        if self._wanted is not None:
            self._check_results(request)
        if turn >= len(self._turns) or not self._steps:
            count = len(self._steps)
            text = (
                f"The script has {count} steps, but the run needs step {max(turn, count) + 1}. "
                "End the script with a text step."
            )
            raise ModelError(text) if self._wanted is None else fail(text, *self._watches)
        numbers = self._turns[turn]
        number = numbers[0]
        if self._attempts is not None and len(numbers) > 1:
            number = numbers[self._attempts.next(prompt, turn, len(numbers))]
        if self._latency:
            await asyncio.sleep(self._latency)
        step = self._steps[number]
        if callable(step):
            made = step(request)
            step = played(await made if isawaitable(made) else made)
        if self._wanted is not None:
            self._check_step(number, step, request, self._wanted)
        if isinstance(step, BaseException):
            raise fresh(step)
        if isinstance(step, ModelReply):
            return priced(step, self)
        read, written = size // 4 + 1, len(step.content) // 4 + len(step.tool_calls) + 1
        cost = None if self.price is None else at_price(self.price, Tokens(read, written))
        return ModelReply(step, read, written, 0, False, self, cost)

    def _check_results(self, request: ModelRequest) -> None:
        for result in takewhile(lambda m: m.role != "assistant", reversed(request.messages)):
            if result.role == "tool" and result.is_error and _BROKEN.match(result.content):
                raise fail(
                    f"A call of a strict script went wrong: {result.content} Fix the step or the "
                    "tool. A tool's traceback is in the `ringfence` log.",
                    *self._watches,
                )

    def _check_step(
        self, number: int, step: object, request: ModelRequest, wanted: dict[int, str]
    ) -> None:
        for watch in watches(*self._watches):
            watch.expect(self, wanted).pop(number, None)
        message = step.message if isinstance(step, ModelReply) else step
        if not isinstance(message, Message):
            return
        names = [tool.name for tool in request.tools]
        for call in message.tool_calls:
            if call.name not in names:
                raise fail(
                    f"Step {number + 1} of a strict script calls {call.name!r}, which this turn "
                    f"does not offer. The tools are: {', '.join(names) or 'none'}.",
                    *self._watches,
                )
        # A typed answer may be sent back for correction, and a function may answer otherwise.
        final = not (message.tool_calls or request.output_schema or callable(self._steps[number]))
        if final and number + 1 in wanted:
            why = f"Step {number + 1} ends the run, and each prompt starts the script again."
            raise fail(f"{unused({number + 1: wanted[number + 1]})} {why}", *self._watches)


def expect(model: object, watch: Watch) -> None:
    """If this is a strict script, have the watch insist on all of its steps."""
    if isinstance(model, ScriptedModel) and (steps := model._wanted) is not None:  # noqa: SLF001
        watch.expect(model, steps)


class _Failed(NamedTuple):
    key: int
    run: Callable[[], RequestContext | None]
    attempts: int


class _Attempts:
    """The runs that have met an error step, and have not yet got past it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._failed: list[_Failed] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attempts, ()

    def next(self, prompt: str, turn: int, steps: int) -> int:
        """Which of a turn's steps is due: after this run's own errors, or else an ended run's."""
        ctx = get_current()
        key = hash((ctx and ctx.owner, prompt, turn))  # A hash, so that no request's text is kept.
        with self._lock:
            runs = [(failed, failed.run()) for failed in self._failed if failed.key == key]
            earlier = [failed for failed, run in runs if run is ctx]
            earlier += (failed for failed, run in runs if run is None or run.closed)
            attempt = 0
            if earlier:
                attempt = earlier[0].attempts
                self._failed.remove(earlier[0])
            if attempt + 1 < steps:
                self._failed.append(_Failed(key, ref(ctx) if ctx else lambda: None, attempt + 1))
                del self._failed[:-MAX_RETRYING]
            return attempt
