"""An agent's arguments, checked and arranged once for the loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import takewhile
from types import MappingProxyType
from typing import Any, TypeAlias, TypedDict

from ringfence._messages import Model, ModelSettings, own_copy
from ringfence._runtime.checks import check_limit
from ringfence.agent.hooks import Hook, Step, overridden
from ringfence.agent.output import OutputType
from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.models.names import ModelNames, check_name
from ringfence.tools import Tool, Toolset
from ringfence.tools.call import Approve
from ringfence.tools.inner import require_bound

Instruction: TypeAlias = str | Callable[[RequestContext], str | Awaitable[str | None] | None]
ChooseModel: TypeAlias = Callable[[RequestContext], Model | str | Awaitable[Model | str]]
ToolFilter: TypeAlias = Callable[[RequestContext, Tool], bool | Awaitable[bool]]


class Options(TypedDict, total=False):
    """`Agent`'s keywords but `output`, for type checkers."""

    tools: Iterable[Tool | Toolset | Callable[..., Any]]
    model: Model | str | ChooseModel | None
    output_retries: int
    max_turns: int
    settings: ModelSettings | None
    tool_filter: ToolFilter | None
    approve: Approve | None
    hooks: Iterable[Hook]
    memory: Toolset | None
    executor: Executor | None
    name: str


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class Spec:
    """What every run of one agent shares.

    Attributes:
        varies: Whether anything must be asked for before each turn.
        base: The fixed text with which the instructions begin.
        tools: The tools by name, or `None` if they may differ from turn to turn.
    """

    name: str
    varies: bool
    base: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    sources: tuple[Tool | Toolset, ...]
    tools: Mapping[str, Tool] | None
    offered: tuple[Tool, ...]
    tool_filter: ToolFilter | None
    approve: Approve | None
    executor: Executor | None
    model: Model | str | None
    choose_model: ChooseModel | None
    settings: ModelSettings | None
    output: OutputType | None
    output_retries: int
    max_turns: int
    on_run: tuple[Step, ...]
    on_model: tuple[Step, ...]
    on_tool: tuple[Step, ...]
    names: ModelNames = field(default_factory=ModelNames)


def build(
    *,
    instructions: Instruction | Sequence[Instruction],
    tools: Iterable[Tool | Toolset | Callable[..., Any]],
    model: Any,
    output: Any,
    output_retries: int,
    max_turns: int,
    settings: ModelSettings | None,
    tool_filter: ToolFilter | None,
    approve: Approve | None,
    hooks: Iterable[Hook],
    memory: Toolset | None,
    executor: Executor | None,
    name: str,
) -> Spec:
    check_limit("max_turns", max_turns, least=1, required=True)
    check_limit("output_retries", output_retries, required=True)
    if isinstance(model, str):
        check_name(model)
    if not isinstance(settings, ModelSettings | None):
        raise UsageError("settings must be a ringfence.models.ModelSettings(...).")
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
    varies = tool_filter is not None or len(fixed) < len(sources)
    return Spec(
        name=name,
        varies=varies or chooses or len(base) < len(parts),
        base=base,
        instructions=parts[len(base) :],
        sources=sources,
        tools=None if varies else MappingProxyType(fixed),
        offered=tuple(fixed.values()),
        tool_filter=tool_filter,
        approve=approve,
        executor=executor,
        model=None if chooses else model,
        choose_model=model if chooses else None,
        settings=own_copy(settings),
        output=typed,
        output_retries=output_retries,
        max_turns=max_turns,
        on_run=overridden(hooks, "on_run"),
        on_model=overridden(hooks, "on_model"),
        on_tool=overridden(hooks, "on_tool"),
    )


def as_source(item: Any) -> Tool | Toolset:
    source = item if isinstance(item, Tool) or hasattr(item, "get_tools") else Tool(item)
    if isinstance(source, Tool):
        require_bound(source)
    return source


def add_tool(tools: dict[str, Tool], tool: Tool) -> None:
    if tools.setdefault(tool.name, tool) is not tool:
        raise UsageError(f"Two tools are named {tool.name}. Rename one with tool(fn, name=...).")
