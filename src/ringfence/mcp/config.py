"""Reading the `mcpServers` JSON that MCP hosts have in common."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from ringfence.errors import UsageError
from ringfence.tools.arguments import explain

MAX_FILE_BYTES = 1 << 20


def _expand(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1])
        if match[2] is not None:
            return found or match[2]
        if found is None:
            raise ValueError(f"the environment variable {match[1]} is not set")
        return found

    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^${}]*))?\}", value, text)


def _plain(value: object) -> object:
    return str(value) if isinstance(value, Path) or type(value) is int else value


Text = Annotated[str, BeforeValidator(_plain), AfterValidator(_expand)]


class ServerConfig(BaseModel, frozen=True):
    """One entry. Keys that only other hosts understand are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: Text = ""
    args: tuple[Text, ...] = ()
    env: Mapping[str, Text] = Field(default_factory=dict)
    cwd: Text | None = None
    url: Text = ""
    headers: Mapping[str, Text] = Field(default_factory=dict)
    per_request: bool = Field(False, validation_alias=AliasChoices("perRequest", "per_request"))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("it needs either a command or a url")
        if self.url and not re.match(r"https?://[^/\s]", self.url):
            raise ValueError("the url must start with http:// or https://")
        check_headers(self.headers)
        return self


def check_headers(headers: Mapping[str, str]) -> None:
    """Refuse text that would end one header and start another. The value may be a secret."""
    for name, value in headers.items():
        if not (
            re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name)
            and isinstance(value, str)
            and re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value)
        ):
            raise UsageError(f"The header {name!r:.40} must be one trimmed line of ASCII text")


def parse(config: object) -> dict[str, ServerConfig]:
    """The servers that are switched on, from a whole config or from its `mcpServers` part."""
    if isinstance(config, Mapping):
        config = config.get("mcpServers", config)
    if not isinstance(config, Mapping):
        raise UsageError(
            'The MCP config must be like {"mcpServers": {"name": {"command": "..."}}}. '
            "For a path, use McpManager.from_file()."
        )
    servers = {}
    for name, entry in config.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise UsageError(f"{name!r:.40} cannot name an MCP server. Use printable text.")
        if isinstance(entry, Mapping) and entry.get("disabled") is True:
            continue
        try:
            servers[name] = ServerConfig.model_validate(entry)
        except ValidationError as error:
            why = explain(error).replace("Value error, ", "")
            raise UsageError(f"The MCP server {name!r:.80} is not valid: {why}. Fix it.") from None
    return servers


def read(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is over 1 MiB")
        return json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the MCP config {path}: {error}. Name a JSON file.") from None
