"""Holding values to the JSON schemas that MCP's tools carry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from ringfence.errors import ToolError


def misfit(schema: Mapping[str, Any], value: Any) -> str | None:
    """Where the value breaks the schema, if it does."""
    try:
        kind = validator_for(schema, Draft202012Validator)
        # The empty registry keeps a `$ref` from being fetched.
        error = best_match(kind(schema, registry=Registry()).iter_errors(value))
    except Exception:  # A schema that Python cannot apply leaves the judgement to the other side.
        return None
    if error is None:
        return None
    return f"{'.'.join(map(str, error.path))[:100]}: {error.message[-300:]}".removeprefix(": ")


def check_arguments(name: str, schema: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    if why := misfit(schema, arguments):
        raise ToolError(f"Bad arguments for {name}: {why}. Correct the call.")
