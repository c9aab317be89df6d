"""What a run hands back."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Self, cast

from typing_extensions import TypeVar

from ringfence._messages import Message, Model
from ringfence._runtime.frozen import opens_pickles, quick_init, reduced
from ringfence.agent.problems import Problem, problem
from ringfence.agent.state import StopReason
from ringfence.agent.transcript import transcript
from ringfence.context import Usage
from ringfence.errors import IncompleteRunError

T_co = TypeVar("T_co", default=str, covariant=True)
_FIXES = MappingProxyType(
    {
        "budget": "Raise the request's Budget or Quota",
        "max_turns": "Raise Agent(max_turns=)",
        "timeout": "Raise Budget(timeout=)",
        "length": "Raise ModelSettings(max_tokens=)",
        "cancelled": "Keep its context open until it ends",
        "error": "See what failed in this error's .result.problem and .result.transcript()",
    }
)


@opens_pickles("stop_reason", "text", "messages", "usage", "document", "model", "_output")
@quick_init
@dataclass(frozen=True, slots=True)
class RunResult(Generic[T_co]):
    """How a run ended. It can be copied and pickled; a pickle leaves a `Model` object out.

    Attributes:
        stop_reason: `done`, or what stopped it short.
        text: The model's latest text.
        messages: The whole history, a conversation's earlier messages included.
        usage: What this run and its sub-agents spent.
        document: The active document at the end.
        model: The active model at the end, or else the agent's.
    """

    stop_reason: StopReason
    text: str
    messages: tuple[Message, ...] = field(repr=False)
    usage: Usage
    document: str | None
    model: Model | str | None
    _output: Any = field(default=None, repr=False)
    _problem: Problem | None = field(default=None, repr=False, compare=False)

    @property
    def output(self) -> T_co:
        """The final answer: text, or the agent's `output` type.

        Raises:
            IncompleteRunError: The run stopped short, so there is no answer to trust.
        """
        if self.stop_reason != "done":
            error = IncompleteRunError(
                f"The run stopped short ({self.stop_reason}), so it has no output. "
                f"{_FIXES[self.stop_reason]}, or check .stop_reason first and read .text."
            )
            error.result = self
            raise error
        return self._output  # type: ignore[no-any-return]

    @property
    def problem(self) -> Problem | None:
        """`None` if the run is `done`. Otherwise its `code`, and a `message` for an end user."""
        return None if self.stop_reason == "done" else self._problem or problem(self.stop_reason)

    def transcript(self) -> str:
        """Each message and call, and how the run ended: for a terminal or a failed assertion."""
        return transcript(self.messages, self.stop_reason, self.usage, self.problem)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.model if isinstance(self.model, str) else None  # An object holds its key.
        return reduced(self, model=name)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        *_, state = self.__reduce__()
        copy: Any = object.__new__(type(self))
        copy.__setstate__(deepcopy(state, memo))
        object.__setattr__(copy, "model", self.model)
        return cast("Self", copy)


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name != "Event":  # Pickles find it under this module's name, though it is built on this.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("ringfence.agent").Event
