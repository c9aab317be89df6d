"""Reading a function: its schema for the model, and a validator for what the model sends."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import NoneType, SimpleNamespace
from typing import Annotated, Any, NotRequired, cast, get_args, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, NoDefault
from typing_extensions import TypedDict

from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.tools.arguments import Arguments, CallKey
from ringfence.tools.arguments import explain as explain

_PLAIN = (NoneType, bool, int, float, str, list, dict, set, tuple, Enum)


@dataclass(frozen=True, slots=True)
class Signature:
    description: str
    parameters: dict[str, Any]
    arguments: Arguments


class _NoTitles(GenerateJsonSchema):
    # A title only repeats the name, and costs tokens on every turn.
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def get_default_value(self, schema: Any) -> Any:
        default = super().get_default_value(schema)
        try:  # Infinity is not JSON, so a provider would refuse the whole request.
            json.dumps(default, allow_nan=False, default=str, skipkeys=True)
        except ValueError:
            return NoDefault
        return default


def unwrapped(fn: Callable[..., Any]) -> Any:
    """The function that carries the name, docstring and annotations."""
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.unwrap(fn)


def read_signature(fn: Callable[..., Any], name: str) -> Signature:
    description, notes = read_docstring(fn)
    fields: dict[str, Any] = {}
    context_names, key_names = [], []
    try:
        for parameter, hint in _parameters(fn, name):
            if _names(hint, RequestContext):
                context_names.append(parameter.name)
            elif _names(hint, CallKey):
                key_names.append(parameter.name)
            else:
                fields[parameter.name] = _field(hint, parameter.default)
        arguments = cast("Any", TypedDict)(name, fields)
        arguments.__pydantic_config__ = ConfigDict(extra="forbid")
        adapter = TypeAdapter(arguments)
        schema = adapter.json_schema(schema_generator=_NoTitles)
    except (NameError, PydanticUserError) as error:
        raise UsageError(
            f"The type hints of the tool {name} cannot be read: {str(error).splitlines()[0]} "
            "Use types that pydantic knows, defined or imported at the top of the module."
        ) from error
    schema.pop("title", None)
    for key, spec in schema["properties"].items():
        if note := notes.get(key):
            spec.setdefault("description", note)
    returns = Any
    with suppress(Exception):
        returns = get_type_hints(unwrapped(fn), include_extras=True).get("return", Any)
    takes = Arguments(adapter, tuple(context_names), tuple(key_names), returns)
    return Signature(description, schema, takes)


def _parameters(fn: Callable[..., Any], name: str) -> list[tuple[inspect.Parameter, Any]]:
    source = unwrapped(fn)
    scope = getattr(source if inspect.isroutine(source) else source.__call__, "__globals__", {})
    # What a partial has bound is the application's choice, so the model cannot replace it.
    bound = fn.keywords if isinstance(fn, partial) else ()
    parameters = [p for p in _signature(fn).parameters.values() if p.name not in bound]
    if parameters and parameters[0].name == "self":
        del parameters[0]  # A method; Tool.__get__ binds it.
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise UsageError(f"The tool {name} is called by keyword. Make `{p}` a named parameter.")
        if p.name in ("ctx", "context") and p.annotation is p.empty:
            raise UsageError(
                f"The tool {name} has `{p.name}` with no type, so the model would supply it. "
                f"Write `{p.name}: RequestContext`."
            )
    written = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    holder = SimpleNamespace(__annotations__=written)
    hints = get_type_hints(holder, {"RequestContext": RequestContext, **scope}, include_extras=True)
    return [(p, hints[p.name]) for p in parameters]


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # An annotation may name what is imported only for type checkers.
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def _names(hint: Any, kind: type) -> bool:
    return hint is kind or any(_names(part, kind) for part in get_args(hint))


def _field(hint: Any, default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return hint
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    if isinstance(default, _PLAIN):
        # pydantic copies a list or dict default, so calls do not share it.
        return NotRequired[Annotated[hint, Field(default=default)]]
    return NotRequired[hint]


def read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    """The description, and the note on each parameter."""
    text = inspect.getdoc(unwrapped(fn)) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser  # Here, since it is slow to import and one line needs no parsing.

    parsed = docstring_parser.parse(text)
    return (parsed.description or "").strip(), {p.arg_name: p.description for p in parsed.params}
