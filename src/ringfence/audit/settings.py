"""The audit's settings, from `[tool.ringfence]` in the nearest `pyproject.toml` that has it."""

import os
import re
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from ringfence.audit.finding import RULES, SEVERITIES
from ringfence.audit.ignores import no_such_rule
from ringfence.errors import UsageError

FORMATS = ("text", "json", "sarif")
_KEYS = ("paths", "exclude", "ignore", "min-severity", "baseline", "format")


@dataclass(frozen=True)
class Settings:
    folder: Path
    paths: tuple[Path, ...] = ()
    exclude: GitIgnoreSpec | None = None
    ignore: tuple[str, ...] = ()
    min_severity: str = "low"
    baseline: Path | None = None
    form: str = "text"

    def excludes(self, path: Path) -> bool:
        if not (self.exclude and path.is_relative_to(self.folder)):
            return False
        name = path.relative_to(self.folder).as_posix()
        return self.exclude.match_file(name + "/" * os.path.isdir(path))


def find(start: Path) -> Settings:
    """The settings for a file or folder. The search stops at the top of its repository."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        try:
            if os.path.isfile(file) and (table := _table(file)) is not None:
                return _settings(folder, table)
        except (OSError, ValueError, RecursionError, re.error) as error:
            raise UsageError(f"Cannot use the settings in {file}: {error}") from None
        if os.path.exists(folder / ".git"):
            break
    return Settings(start)


def _table(file: Path) -> dict[str, Any] | None:
    data = file.read_bytes()
    if b"ringfence" not in data.replace(b"\0", b""):  # Other tools' mistakes are not ours.
        return None
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    except UnicodeError:
        raise ValueError("it is not UTF-8. Save it as UTF-8.") from None
    table = tools.get("ringfence") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise ValueError("tool.ringfence is not a table. Write [tool.ringfence].")
    return table


def _settings(folder: Path, table: dict[str, Any]) -> Settings:
    for key in table:
        if key not in _KEYS and not key.startswith("pollution"):  # Those are the pytest plugin's.
            close = get_close_matches(key.lower(), _KEYS, 1)
            advice = f"Did you mean {close[0]}?" if close else f"They are {', '.join(_KEYS)}."
            raise ValueError(f"no setting is called {key}. {advice}")
    paths = tuple(folder / name for name in _texts(table, "paths"))
    for rule in (ignore := _texts(table, "ignore")):
        if rule not in RULES:
            raise ValueError(no_such_rule(rule))
    if not isinstance(baseline := table.get("baseline", ""), str):
        raise ValueError('baseline must be a file\'s name, such as "audit-baseline.json".')
    return Settings(
        folder,
        paths,
        GitIgnoreSpec.from_lines(_texts(table, "exclude")),
        ignore,
        _choice(table, "min-severity", SEVERITIES, "low"),
        folder / baseline if baseline else None,
        _choice(table, "format", FORMATS, "text"),
    )


def _texts(table: dict[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise ValueError(f'{key} must be a list of strings. Write {key} = ["..."].')
    return tuple(value)


def _choice(table: dict[str, Any], key: str, choices: tuple[str, ...], default: str) -> str:
    if (value := table.get(key, default)) not in choices:
        raise ValueError(f"{key} is {value!r}. Use one of {', '.join(choices)}.")
    return str(value)
