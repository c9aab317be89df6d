"""A call's arguments: from the model's JSON to the function's values, and back to JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

MAX_DECODINGS = 4


class CallKey(str):
    """Names one call: the same on each attempt of a durable run, and unique otherwise.

    A tool gets it through a parameter of this type. Pass it on as an idempotency key.
    """

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Arguments:
    """How one function takes its arguments.

    Attributes:
        adapter: Checks them. A tool with a schema of its own has none, and takes any object.
        contexts: The parameters that get the context.
        keys: The parameters that get the `CallKey`.
        defaults: Makes each default that neither pydantic nor Python can be left to supply.
        returns: The type hint of the result.
        containers: What a schema of the tool's own says is a list or an object.
    """

    adapter: TypeAdapter[dict[str, Any]] | None = None
    contexts: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Callable[[], Any]], ...] = ()
    returns: Any = Any
    containers: tuple[str, ...] = ()

    def read(self, sent: Mapping[str, Any] | str) -> dict[str, Any]:
        # Always through JSON: one set of rules, and the tool gets objects of its own.
        text = (sent.strip() or "{}") if isinstance(sent, str) else to_json(sent, fallback=_as_dict)
        if self.adapter is None:
            values = _any_object(text)
            for name in self.containers:
                _decode(values, (name,))
            return values
        try:
            values = self.adapter.validator.validate_json(text)
        except ValidationError as error:
            values = _read_decoded(self.adapter, text, error)
        return values

    def shown(self, values: dict[str, Any], sent: Mapping[str, Any] | str) -> dict[str, Any]:
        """The values in JSON form, sharing nothing with those that the function gets."""
        if self.adapter is None:
            return deepcopy(values)
        shown: dict[str, Any] = {}
        for name, value in values.items():
            try:
                shown |= self.adapter.dump_python(
                    {name: value}, mode="json", by_alias=True, round_trip=True, warnings=False
                )
            except (ValueError, TypeError):
                # A validator's object may have no JSON form.
                shown |= {key: raw for key, raw in Arguments().read(sent).items() if key == name}
        return shown


def containers_in(schema: Mapping[str, Any]) -> tuple[str, ...]:
    """The properties that a JSON schema allows to be only a list or an object."""
    properties = schema.get("properties")
    return tuple(
        name
        for name, spec in (properties.items() if isinstance(properties, Mapping) else ())
        if isinstance(spec, Mapping) and spec.get("type") in ("array", "object")
    )


def explain(error: ValidationError) -> str:
    """The first few problems, short enough to send to a model."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)[:10]
    return "; ".join(
        f"{'.'.join(map(str, p['loc']))[:100]}: {p['msg']}".removeprefix(": ") for p in problems
    )


def _read_decoded(
    adapter: TypeAdapter[dict[str, Any]], text: bytes | str, error: ValidationError
) -> dict[str, Any]:
    """Models often send a list or an object as JSON text. Decode it where text is refused."""
    for _ in range(MAX_DECODINGS):
        places = [
            problem["loc"]
            for problem in error.errors(include_url=False, include_context=False)
            if isinstance(problem["input"], str) and problem["type"].endswith(("_type", "_parsing"))
        ]
        whole = [from_json(text) if places else None]
        if not sum(_decode(whole, (0, *place)) for place in places):
            break
        try:
            return adapter.validate_json(text := to_json(whole[0]))
        except ValidationError as again:
            error = again
    raise error


def _decode(holder: Any, place: tuple[int | str, ...]) -> bool:
    for step in place:
        try:
            value = holder[step]
        except (LookupError, TypeError):
            continue  # The name of a union's member, which is no step in the data.
        if isinstance(value, str):
            with suppress(ValueError):
                if isinstance(decoded := from_json(value), list | dict | None):
                    holder[step] = decoded
                    return True
            return False
        holder = value
    return False


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a {type(value).__name__} is not a JSON value")
    return dict(value)


def _any_object(text: bytes | str) -> dict[str, Any]:
    arguments = from_json(text.encode() if isinstance(text, str) else text)
    if not isinstance(arguments, dict):
        raise ValueError("they must be a JSON object")
    return arguments
