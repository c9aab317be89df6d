"""Typed output: asking for JSON, and checking what comes back."""

from __future__ import annotations

import json
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ringfence._messages import copy_nested
from ringfence.errors import UsageError
from ringfence.tools.arguments import explain


class OutputType:
    """Asks in the instructions, which works with every provider and beside tool calls."""

    def __init__(self, kind: Any) -> None:
        try:
            self._adapter = TypeAdapter(kind)
            self._schema = self._adapter.json_schema()
        except PydanticUserError as error:
            raise UsageError(
                f"output={kind!r:.60} is not a type that pydantic can check. Use a BaseModel, a "
                "dataclass, a TypedDict or a built-in type."
            ) from error
        schema = json.dumps(self._schema, ensure_ascii=False)
        self.instructions = f"Give your final answer as JSON alone, to fit this schema:\n{schema}"

    def schema(self) -> Any:
        """A copy of the JSON schema, for one request."""
        return copy_nested(self._schema)

    def parse(self, text: str) -> tuple[Any, str | None]:
        """The value, or else the correction to send to the model."""
        try:
            try:
                return self._adapter.validate_json(text), None
            except ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid":
                    raise
                return self._adapter.validate_json(_unwrapped(text)), None
        except ValidationError as error:
            return (
                None,
                f"That answer is not valid: {explain(error)}. Send the corrected JSON alone.",
            )


def _unwrapped(text: str) -> str:
    """The JSON inside a code fence or a sentence, where models like to put it."""
    if text.count("```") >= 2:
        return text[text.index("```") + 3 : text.rindex("```")].removeprefix("json")
    start = min((text.index(mark) for mark in "{[" if mark in text), default=0)
    return text[start : max(text.rfind("}"), text.rfind("]")) + 1] or text
