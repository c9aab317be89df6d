"""A call's arguments: from the model's JSON to the function's values, and back to JSON."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json


class CallKey(str):
    """Names one call: the same on each attempt of a durable run, and unique otherwise.

    A tool gets it through a parameter of this type. Pass it on as an idempotency key.
    """

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Arguments:
    """How one function takes its arguments.

    Attributes:
        adapter: Checks them. A tool with a schema of its own has none, and takes any object.
        contexts: The parameters that get the context.
        keys: The parameters that get the `CallKey`.
        returns: The type hint of the result.
    """

    adapter: TypeAdapter[dict[str, Any]] | None = None
    contexts: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    returns: Any = Any

    def read(self, sent: Mapping[str, Any] | str) -> dict[str, Any]:
        # Always through JSON: one set of rules, and the tool gets objects of its own.
        text = (sent.strip() or "{}") if isinstance(sent, str) else to_json(sent, fallback=_as_dict)
        if self.adapter is None:
            return _any_object(text)
        values: dict[str, Any] = self.adapter.validator.validate_json(text)
        return values

    def shown(self, values: dict[str, Any], sent: Mapping[str, Any] | str) -> dict[str, Any]:
        """The values in JSON form, sharing nothing with those that the function gets."""
        if self.adapter is None:
            return deepcopy(values)
        with suppress(ValueError):
            shown: dict[str, Any] = self.adapter.dump_python(
                values, mode="json", by_alias=True, round_trip=True, warnings=False
            )
            return shown
        return Arguments().read(sent)  # A validator made something that has no JSON form.


def explain(error: ValidationError) -> str:
    """The first few problems, short enough to send to a model."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)[:10]
    return "; ".join(
        f"{'.'.join(map(str, p['loc']))[:100]}: {p['msg']}".removeprefix(": ") for p in problems
    )


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a {type(value).__name__} is not a JSON value")
    return dict(value)


def _any_object(text: bytes | str) -> dict[str, Any]:
    arguments = from_json(text.encode() if isinstance(text, str) else text)
    if not isinstance(arguments, dict):
        raise ValueError("they must be a JSON object")
    return arguments
