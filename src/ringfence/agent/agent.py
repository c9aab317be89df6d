"""The agent: a fixed description of a loop, which any number of runs share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Executor
from itertools import takewhile
from types import MappingProxyType
from typing import Any, Generic, Self, TypeAlias, Unpack

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Frozen
from ringfence._runtime.loops import run_blocking
from ringfence.agent.conversation import Conversation
from ringfence.agent.hooks import Hook, Step, overridden
from ringfence.agent.loop import Run, add_tool
from ringfence.agent.output import OutputType
from ringfence.agent.results import RunResult, T_co
from ringfence.agent.stream import Stream
from ringfence.context import RequestContext
from ringfence.errors import ToolError, UsageError
from ringfence.models import Image, Message, Model, ModelSettings
from ringfence.models.names import ModelNames, check_name
from ringfence.tools import Tool, Toolset
from ringfence.tools.tool import Approve, ToolOptions

Prompt: TypeAlias = str | Sequence[str | Image]
Instruction: TypeAlias = str | Callable[[RequestContext], str | Awaitable[str | None] | None]
ChooseModel: TypeAlias = Callable[[RequestContext], Model | str | Awaitable[Model | str]]
ToolFilter: TypeAlias = Callable[[RequestContext, Tool], bool | Awaitable[bool]]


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
    _base: tuple[str, ...]
    _instructions: tuple[Instruction, ...]
    _sources: tuple[Tool | Toolset, ...]
    _tools: MappingProxyType[str, Tool]
    _offered: tuple[Tool, ...]
    _tools_vary: bool
    _tool_filter: ToolFilter | None
    _approve: Approve | None
    _executor: Executor | None
    _model: Model | str | None
    _choose_model: ChooseModel | None
    _names: ModelNames
    _settings: ModelSettings | None
    _output: OutputType | None
    _output_retries: int
    _max_turns: int
    _on_run: tuple[Step, ...]
    _on_model: tuple[Step, ...]
    _on_tool: tuple[Step, ...]

    def __init__(
        self,
        instructions: Instruction | Sequence[Instruction] = (),
        *,
        tools: Iterable[Tool | Toolset | Callable[..., Any]] = (),
        model: Model | str | ChooseModel | None = None,
        output: type[T_co] | None = None,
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
        check_limit("max_turns", 0 if max_turns is None else max_turns, least=1)
        check_limit("output_retries", -1 if output_retries is None else output_retries)
        if isinstance(model, str):
            check_name(model)
        if not isinstance(settings, ModelSettings | None):
            raise UsageError("settings must be a ringfence.models.ModelSettings(...).")
        if not (isinstance(tools, Iterable) and isinstance(hooks, Iterable)):
            raise UsageError("tools and hooks are lists. Write tools=[tool] and hooks=[hook].")
        parts = tuple(instructions) if isinstance(instructions, list | tuple) else (instructions,)
        if not all(isinstance(part, str) or callable(part) for part in parts):
            raise UsageError("instructions must be text, a function of the context, or a list.")
        typed = None if output in (None, str) else OutputType(output)
        parts += (typed.instructions,) if typed else ()
        base = tuple(takewhile(lambda part: isinstance(part, str), parts))
        sources = tuple(map(as_source, (*tools, memory) if memory is not None else tools))
        fixed: dict[str, Tool] = {}
        for source in sources:
            if isinstance(source, Tool):
                add_tool(fixed, source)
        # Memory goes before other toolsets, so that it trims the history and not what they add.
        inner = sorted((s for s in sources if isinstance(s, Hook)), key=lambda s: s is not memory)
        hooks = (*hooks, *inner)
        if not all(isinstance(hook, Hook) for hook in hooks):
            raise UsageError("Each hook must be an instance of a subclass of ringfence.Hook.")
        chooses = callable(model) and not hasattr(model, "respond")
        vars(self).update(
            name=name,
            _base=base,
            _instructions=parts[len(base) :],
            _sources=sources,
            _tools=MappingProxyType(fixed),
            _offered=tuple(fixed.values()),
            _tools_vary=tool_filter is not None or len(fixed) < len(sources),
            _tool_filter=tool_filter,
            _approve=approve,
            _executor=executor,
            _model=None if chooses else model,
            _choose_model=model if chooses else None,
            _names=ModelNames(),
            _settings=settings,
            _output=typed,
            _output_retries=output_retries,
            _max_turns=max_turns,
            _on_run=overridden(hooks, "on_run"),
            _on_model=overridden(hooks, "on_model"),
            _on_tool=overridden(hooks, "on_tool"),
        )

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"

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
            prompt: Text, or a list of text and images.
            ctx: The run gets a child of it. By default it is the current context, or a new request.
            conversation: Carries the history, document and model from run to run.

        Raises:
            ModelError: The model failed for good. The run so far is in its `result`.
        """
        return Run(self, ctx, conversation).play(_message(prompt))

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
        return Stream(Run(self, ctx, conversation), _message(prompt))

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool:
        """This agent as a tool for another. It takes the options of `@tool`.

        It runs in a child context, and spends the caller's budget and tool limits. If it names a
        model, it keeps that model.
        """

        async def delegate(ctx: RequestContext, prompt: str) -> Any:
            async with ctx.child(model=self._model or ctx.model) as child:
                result = await self.run(prompt, ctx=child)
            if result.stop_reason != "done":
                raise ToolError(f"{self.name} stopped short ({result.stop_reason}). {result.text}")
            return result.output

        options.setdefault("name", self.name)
        options.setdefault("description", f"Hand a task to {self.name}, and get its answer.")
        return Tool(delegate, **options)

    async def aclose(self) -> None:
        """Close the connections of models given by name. The end of their loop does so too."""
        await self._names.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _resolve(self, model: Model | str | None) -> Model:
        if isinstance(model, str):
            if model.startswith("marker:"):  # What `check_isolation` gives a request as its model.
                return self._resolve(self._model)
            return self._names.get(model)
        if model is None or not hasattr(model, "respond"):
            raise UsageError(
                f"The run has no model (got {type(model).__name__}). Give Agent(model=) or "
                "RequestContext(model=) a Model, or a name such as 'ollama:qwen3'."
            )
        return model


def as_source(item: Any) -> Tool | Toolset:
    return item if isinstance(item, Tool) or hasattr(item, "get_tools") else Tool(item)


def _message(prompt: Prompt) -> Message:
    if isinstance(prompt, str):
        return Message("user", prompt)
    if not isinstance(prompt, list | tuple) or not all(isinstance(p, str | Image) for p in prompt):
        raise UsageError(f"The prompt is {prompt!r:.40}. Use text, or a list of text and Images.")
    text = "\n\n".join(part for part in prompt if isinstance(part, str))
    return Message("user", text, images=tuple(part for part in prompt if isinstance(part, Image)))
