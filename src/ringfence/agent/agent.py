"""The agent: a fixed description of a loop, which any number of runs share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from types import MappingProxyType
from typing import Any, Generic, NoReturn, Self, TypeAlias, Unpack, overload

from typing_extensions import TypeForm

from ringfence._messages import File, Image, Message, Model, ModelSettings, compose
from ringfence._runtime.frozen import Frozen
from ringfence._runtime.loops import run_blocking
from ringfence.agent.conversations.conversation import Conversation
from ringfence.agent.conversations.lock import Hold
from ringfence.agent.hooks import Hook
from ringfence.agent.loop import Loop
from ringfence.agent.results import RunResult, T_co
from ringfence.agent.spec import ChooseModel, Instruction, Options, Spec, ToolFilter, build
from ringfence.agent.stream import Stream
from ringfence.agent.sub_agent import SubAgent
from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.tools import Tool, Toolset
from ringfence.tools.call import Approve
from ringfence.tools.tool import ToolOptions

Prompt: TypeAlias = str | Sequence[str | Image | File]


class Agent(Frozen, Generic[T_co]):
    """Instructions, tools and a model. It is immutable, and serves any number of runs at once.

    Each function that it takes may be sync or async. A sync one runs on the event loop.

    Args:
        instructions: Text, a function of the context, or a list of these.
        tools: Tools, plain functions and toolsets. A toolset that is a `Hook` acts as one too.
        model: A model or a name, for runs whose context has none. A function always decides.
        output: A type for the final answer, which pydantic checks.
        output_retries: How often the model may correct an answer that does not fit `output`.
        max_turns: The most model calls in one run.
        settings: Temperature, token limit and the like.
        tool_filter: Says before each turn whether a tool is on for this request.
        approve: Returns `True` to let a `needs_approval` call run.
        hooks: Wrap each run, model call and tool call. The first is outermost.
        memory: A `TieredMemory`, which keeps the prompt within a budget.
        executor: Where sync tools run. By default each tool has threads of its own.
        name: For traces, and for `as_tool`.
    """

    name: str
    _spec: Spec
    _given: Mapping[str, Any]

    # Two forms, since under `TypeForm | None` mypy refuses `A | B`, and pyright infers no `str`.
    @overload
    def __init__(
        self: Agent[str],
        instructions: Instruction | Sequence[Instruction] = (),
        *,
        output: None = None,
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(
        self,
        instructions: Instruction | Sequence[Instruction] = (),
        *,
        output: TypeForm[T_co],
        **options: Unpack[Options],
    ) -> None: ...
    def __init__(
        self,
        instructions: Instruction | Sequence[Instruction] = (),
        *,
        tools: Iterable[Tool | Toolset | Callable[..., Any]] = (),
        model: Model | str | ChooseModel | None = None,
        output: TypeForm[Any] | None = None,
        output_retries: int = 2,
        max_turns: int = 50,
        settings: ModelSettings | None = None,
        tool_filter: ToolFilter | None = None,
        approve: Approve | None = None,
        hooks: Iterable[Hook] = (),
        memory: Toolset | None = None,
        executor: Executor | None = None,
        name: str = "agent",
    ) -> None:
        if not (isinstance(tools, Iterable) and isinstance(hooks, Iterable)):
            raise UsageError("tools and hooks are lists. Write tools=[tool] and hooks=[hook].")
        given: dict[str, Any] = {
            "instructions": tuple(instructions) if isinstance(instructions, list) else instructions,
            "tools": tuple(tools),
            "model": model,
            "output": output,
            "output_retries": output_retries,
            "max_turns": max_turns,
            "settings": settings,
            "tool_filter": tool_filter,
            "approve": approve,
            "hooks": tuple(hooks),
            "memory": memory,
            "executor": executor,
            "name": name,
        }
        vars(self).update(name=name, _spec=build(**given), _given=MappingProxyType(given))

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "An Agent cannot be pickled: it holds functions, connections and keys. Build it at "
            "module level, and import it in the other process."
        )

    def replace(self, **changes: Any) -> Self:
        """Another agent, with these arguments changed and the rest the same."""
        if unknown := changes.keys() - self._given.keys():
            known = ", ".join(self._given)
            raise UsageError(f"Agent has no argument {min(unknown)!r}. Use one of: {known}.")
        other = object.__new__(type(self))
        vars(other).update(vars(self))  # What a subclass added, whatever its constructor takes.
        Agent.__init__(other, **{**self._given, **changes})
        return other

    # Not `async def`: the run belongs to the context that is current at the call, not at the await.
    def run(
        self,
        prompt: Prompt,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
    ) -> Coroutine[Any, Any, RunResult[T_co]]:
        """Run the loop to its end. Await the outcome.

        Args:
            prompt: Text, or a list of text, images and files.
            ctx: The run gets a child of it. By default it is the current context, or a new request.
            conversation: Carries the history, document and model from run to run.

        Raises:
            ModelError: The model failed for good. The run so far is in its `result`.
        """
        return self._loop(ctx, conversation).play(as_message(prompt))

    def run_sync(
        self,
        prompt: Prompt,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
    ) -> RunResult[T_co]:
        """`run` for sync code. Under a running event loop it works, but blocks that loop."""
        return run_blocking(self.run(prompt, ctx=ctx, conversation=conversation))

    def stream(
        self,
        prompt: Prompt,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
    ) -> Stream[T_co]:
        """`run` as events, for `async for`. Use `async with` to stop the run as you leave."""
        return Stream(self._loop(ctx, conversation), as_message(prompt))

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool:
        """This agent as a tool for another. It takes the options of `@tool`.

        It runs in a child context, and spends the caller's budget and tool limits. If it names a
        model, it keeps that model.
        """

        if options.get("parameters") is not None:
            raise UsageError(
                "A sub-agent takes one argument, its prompt, so as_tool has no parameters=. "
                "For other arguments, write a tool that calls agent.run."
            )
        options.setdefault("name", self.name)
        options.setdefault("description", f"Hand a task to {self.name}, and get its answer.")
        return Tool(SubAgent(self, self._spec), **options)

    async def aclose(self) -> None:
        """Close the connections of models given by name. The end of their loop does so too."""
        await self._spec.names.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _loop(self, ctx: RequestContext | None, conversation: Conversation | None) -> Loop:
        if conversation is None:
            return Loop(self, self._spec, ctx, None)
        if not isinstance(conversation, Conversation):
            raise UsageError(f"conversation is {conversation!r:.40}. Pass Conversation(store, id).")
        hold = Hold(conversation._kept, self._spec.choose_model is not None)
        return Loop(self, self._spec, ctx, hold)


def as_message(prompt: Prompt) -> Message:
    if isinstance(prompt, str):
        return Message("user", prompt)
    listed = isinstance(prompt, list | tuple)
    if not (listed and all(isinstance(part, str | Image | File) for part in prompt)):
        raise UsageError(
            f"The prompt is {prompt!r:.40}. Use text, or a list of text, Images and Files."
        )
    return compose("user", prompt)
