"""Reading a function: its schema for the model, and a validator for what the model sends."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Union, cast, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, NoDefault
from pydantic_core import PydanticUndefinedType, to_jsonable_python
from typing_extensions import Doc, TypedDict

from ringfence._runtime.data import copier
from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.tools import callables, docstrings
from ringfence.tools.arguments import Arguments, CallKey

_SCALARS = (NoneType, bool, int, float, str, Enum)
_FIELD_OPTIONS = (
    *("alias", "validation_alias", "serialization_alias", "title", "description", "examples"),
    *("json_schema_extra", "discriminator", "deprecated"),
)


class _ForModels(GenerateJsonSchema):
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

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            spec = made.get("properties", {}).get(field.alias or name, {})
            _describe(spec, _texts(Annotated[field.annotation, None, *field.metadata]))
        return made

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _described(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        made, kind = super().typed_dict_schema(schema), schema.get("cls")
        return made if kind is None or kind.__module__ == __name__ else _described(made, kind)


def read_function(
    fn: Callable[..., Any], name: str, parameters: list[Parameter]
) -> tuple[str, dict[str, Any], Arguments]:
    """The description, the schema, and how the function takes its arguments."""
    hints: dict[str, Any] = {}
    given: dict[type, list[str]] = {RequestContext: [], CallKey: []}
    fields, defaults = {}, {}
    try:
        for p in parameters:
            _check_parameter(name, p)
            hint = callables.hint_of(fn, p.annotation)
            if kind := next((kind for kind in given if _is(hint, kind)), None):
                given[kind].append(p.name)
                continue
            hints[p.name] = hint
            fields[p.name], default = _field(hint, p.default)
            if default is not Parameter.empty:
                defaults[p.name] = default
        typed = cast("Any", TypedDict)(name, fields)
        typed.__pydantic_config__ = ConfigDict(extra="forbid")
        adapter = TypeAdapter(typed)
        schema = adapter.json_schema(schema_generator=_ForModels)
    except (NameError, AttributeError, SyntaxError, TypeError, PydanticUserError) as error:
        raise UsageError(
            f"The type hints of the tool {name} cannot be read: {str(error).splitlines()[0]} "
            "Use types that pydantic knows, defined or imported at the top of the module."
        ) from error
    schema.pop("title", None)
    # A note on a parameter that the model never sees is dropped with it.
    shown = schema["properties"].keys()
    hidden = {*given[RequestContext], *given[CallKey], *callables.bound_names(fn)}
    description, notes = docstrings.split(callables.docstring_of(fn), shown | hidden)
    for key, spec in schema["properties"].items():
        _describe(spec, [*_texts(hints.get(key)), notes.get(key)])
        if isinstance(default := defaults.get(key), list | dict | set | tuple):
            with suppress(ValueError):
                spec["default"] = json.loads(
                    json.dumps(to_jsonable_python(default), allow_nan=False)
                )
    returns = Any
    with suppress(NameError, AttributeError, SyntaxError, TypeError):
        returns = callables.hint_of(fn, callables.signature_of(fn).return_annotation)
    makers = tuple((key, _maker(default)) for key, default in defaults.items())
    contexts, keys = (tuple(names) for names in given.values())
    return description, schema, Arguments(adapter, contexts, keys, makers, returns)


def _check_parameter(tool: str, p: Parameter) -> None:
    if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
        raise UsageError(f"The tool {tool} is called by keyword. Make `{p}` a named parameter.")
    if p.name in ("ctx", "context") and p.annotation is p.empty:
        raise UsageError(
            f"The tool {tool} has `{p.name}` with no type, so the model would supply it. "
            f"Write `{p.name}: RequestContext`."
        )


def _field(hint: Any, default: Any) -> tuple[Any, Any]:
    """The hint as pydantic checks it, and the default if pydantic is not to supply it."""
    if get_origin(hint) is Iterable:  # pydantic would check its items only as the tool reads them.
        hint = list[get_args(hint)[0]]  # type: ignore[misc]
    if default is Parameter.empty:
        notes = getattr(hint, "__metadata__", ())
        default = next((n for n in notes if _has_data_default(n)), default)
        if default is Parameter.empty:
            return hint, default
        hint = Annotated[hint.__origin__, None, *(note for note in notes if note is not default)]
    if isinstance(default, _SCALARS):
        return NotRequired[Annotated[hint, Field(default=default)]], Parameter.empty
    if not isinstance(default, FieldInfo):
        return NotRequired[hint], default
    if default.validate_default or isinstance(default.default, (PydanticUndefinedType, *_SCALARS)):
        return Annotated[hint, default], Parameter.empty
    # pydantic's own copy is deep or none, by whether the value can be hashed.
    rest = Field(**{name: getattr(default, name) for name in _FIELD_OPTIONS})
    return NotRequired[Annotated[hint, rest, *default.metadata]], default.default


def _has_data_default(note: object) -> bool:
    return isinstance(note, FieldInfo) and not note.is_required() and bool(copier(note.default))


def _maker(default: object) -> Callable[[], object]:
    return copier(default) or (lambda: default)


def _is(hint: Any, kind: type) -> bool:
    hint = getattr(hint, "__value__", hint)  # From `type X = ...`.
    through = get_origin(hint) in (Annotated, Union, UnionType)
    return hint is kind or (through and any(_is(part, kind) for part in get_args(hint)))


def _texts(hint: Any, seen: tuple[Any, ...] = ()) -> Iterator[str]:
    """What `Annotated` says in words, anywhere in a hint."""
    for note in getattr(hint, "__metadata__", ()):
        if isinstance(note, str | Doc):
            yield note if isinstance(note, str) else note.documentation
    if hasattr(hint, "__value__") and hint not in seen:
        yield from _texts(hint.__value__, (*seen, hint))
    for part in get_args(hint):
        yield from _texts(part, seen)


def _described(schema: dict[str, Any], kind: type) -> dict[str, Any]:
    with suppress(NameError):  # pydantic knows of more scopes than `typing` does.
        for name, hint in get_type_hints(kind, include_extras=True).items():
            _describe(schema.get("properties", {}).get(name, {}), _texts(hint))
    return schema


def _describe(spec: dict[str, Any], texts: Iterable[str | None]) -> None:
    if text := " ".join(dict.fromkeys(filter(None, texts))):
        spec.setdefault("description", text)
