"""Reading the server lists that MCP hosts and editors write."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pyjson5
from dotenv import dotenv_values
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from ringfence.errors import UsageError
from ringfence.tools.arguments import explain

MAX_FILE_BYTES = 1 << 20
_VARIABLE = re.compile(
    r"\$\{(?:(?P<editors>(?:input|config|command|workspaceFolder):[^-}][^}]*)"
    r"|(?:env:)?(?P<name>[\w()]+|/)(?::-(?P<default>[^${}]*))?)\}"
)


class ConfigFile(dict[str, Any]):
    """A file's contents, and the folder that its editor would have had open."""

    workspace = Path()
    starts_there = False


def _expand(text: str, info: ValidationInfo) -> str:
    workspace = Path(info.context or "").absolute()
    known = {
        **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(workspace)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": workspace.name,
        "userHome": os.path.expanduser("~"),
    }

    def value(match: re.Match[str]) -> str:
        if match["editors"]:
            raise ValueError(
                f"only an editor can fill in {match[0]!r:.80}; write ${{env:NAME}} there, and set "
                "that variable"
            )
        found = os.environ.get(match["name"], known.get(match["name"]))
        if match["default"] is not None:
            return found or match["default"]
        if found is None:
            raise ValueError(f"the environment variable {match['name']} is not set")
        return found

    return _VARIABLE.sub(value, text)


def _plain(value: object) -> object:
    if isinstance(value, int | float):
        return json.dumps(value)
    return str(value) if isinstance(value, Path) else value


Text = Annotated[str, BeforeValidator(_plain), AfterValidator(_expand)]


class ServerConfig(BaseModel):
    """One entry. Keys that only other hosts understand are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: Text = ""
    args: tuple[Text, ...] = ()
    env: Mapping[str, Text] = Field(default_factory=dict)
    env_file: Text = Field("", validation_alias="envFile")
    cwd: Text | None = None
    url: Text = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: Mapping[str, Text] = Field(default_factory=dict)
    per_request: bool = Field(False, validation_alias=AliasChoices("perRequest", "per_request"))

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("it needs either a command or a url")
        if self.url and not re.match(r"https?://[^/\s]", self.url):
            raise ValueError("the url must start with http:// or https://")
        check_headers(self.headers)
        if self.env_file and self.command:
            try:
                with Path(info.context or "", self.env_file).open(encoding="utf-8-sig") as file:
                    self.env = {**_without_nulls(dotenv_values(stream=file)), **self.env}
            except (OSError, UnicodeError) as error:
                raise ValueError(f"its envFile cannot be read as UTF-8: {error}") from None
        return self


class Parsed(NamedTuple):
    servers: dict[str, ServerConfig]
    failures: dict[str, str]


def check_headers(headers: Mapping[str, str]) -> None:
    """Refuse text that would end one header and start another. The value may be a secret."""
    for name, value in headers.items():
        if not (
            re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name)
            and isinstance(value, str)
            and re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value)
        ):
            raise UsageError(f"The header {name!r:.40} must be one trimmed line of ASCII text")


def parse(config: object) -> Parsed:
    """The servers that are switched on, and what is wrong with each entry that cannot be used.

    Raises:
        UsageError: There are bad entries, and no good one.
    """
    file = config if isinstance(config, ConfigFile) else ConfigFile()
    for key in ("mcpServers", "mcp", "servers"):
        if isinstance(config, Mapping) and key in config and not _is_entry(config[key]):
            config = config[key]
            if key != "mcp":
                break
    if not isinstance(config, Mapping):
        raise UsageError(
            'The MCP config must be like {"mcpServers": {"name": {"command": "..."}}}. '
            "For a path, use McpManager.from_file()."
        )
    servers, failures = parsed = Parsed({}, {})
    for name, entry in config.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            failures[ascii(name)] = f"{name!r:.40} cannot name an MCP server. Use printable text."
            continue
        if isinstance(entry, Mapping):
            if entry.get("disabled") is True or entry.get("enabled") is False:
                continue
            entry = {"cwd": file.workspace if file.starts_there else None, **_without_nulls(entry)}
        try:
            servers[name] = ServerConfig.model_validate(entry, context=file.workspace)
        except ValidationError as error:
            why = explain(error).replace("Value error, ", "")
            failures[name] = f"The MCP server {name!r:.80} is not valid: {why}. Fix it."
    if failures and not servers:
        raise UsageError(" ".join(list(failures.values())[:10]))
    return parsed


def read(path: str | os.PathLike[str]) -> ConfigFile:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is over 1 MiB")
        found = ConfigFile(_decode(data.decode(json.detect_encoding(data))))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the MCP config {path}: {error}. Name a JSON file.") from None
    folder = Path(path).absolute().parent
    found.workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    if found.workspace == Path(os.path.expanduser("~")):  # A user's own file serves every project.
        found.workspace = Path()
    found.starts_there = folder.name == ".vscode" and "mcpServers" not in found
    return found


def _decode(text: str) -> dict[str, Any]:
    def line(position: int) -> int:
        return text.count("\n", 0, position) + 1

    # JSON5 would drop such a backslash, and so change a Windows path without a word.
    tokens = r"""//[^\r\n]*|/\*.*?(?:\*/|$)|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
    for token in re.finditer(tokens, text, re.DOTALL):
        if token[0][0] != "/" and "\\" in re.sub(
            r"""\\[\\/"'bfnrt]|\\u[0-9a-fA-F]""", "", token[0]
        ):
            raise ValueError(f"line {line(token.start())} has a single backslash; double it")
    try:
        value = pyjson5.decode(text, maxdepth=100)
    except pyjson5.Json5Exception as error:
        # Only `message`: the rest quotes what was read so far, keys and all.
        why = re.sub(
            r"near (\d+)", lambda at: f"on line {line(int(at[1]) - 1)}", error.message or ""
        )
        why = re.sub(r"U\+([0-9a-fA-F]+)", lambda code: repr(chr(int(code[1], 16))), why)
        raise ValueError(why.replace("Expected b'", "Expected '")) from None
    if not isinstance(value, dict):
        raise ValueError("it does not hold an object")
    return value


def _is_entry(value: object) -> bool:
    """Whether this is a server that happens to have the name of an outer key."""
    keys = ("command", "url", "serverUrl", "httpUrl")
    return isinstance(value, Mapping) and any(isinstance(value.get(k), str | Path) for k in keys)


def _without_nulls(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if key == "env" and isinstance(value, Mapping) else value
        for key, value in entry.items()
        if value is not None
    }
