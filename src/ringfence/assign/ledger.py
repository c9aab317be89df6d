"""What one request has asked of one assigner, and how each call ended."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Literal

from ringfence.errors import ToolError, UsageError

MAX_REFUSALS = 1000


class Skipped(ToolError):
    """A back end found that the call should not be made, and changed nothing."""


@dataclass(frozen=True, slots=True)
class Target:
    """An issue or a pull request. As text it is `issue:7` or `pr:7`."""

    kind: Literal["issue", "pr"]
    number: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"


@dataclass(frozen=True, slots=True)
class Assignment:
    """How one call ended. As text it is like `issue:7:copilot`.

    Attributes:
        target: What was to be assigned, or `None` if the call did not say it properly.
        agent: To whom.
        success: The agent is assigned or, if `staged`, would have been.
        skipped: The call was over `max_calls`, or its number is not of the kind that it said.
        staged: It was only a preview.
        error: Why it failed or was skipped.
    """

    target: Target | None
    agent: str
    success: bool = False
    skipped: bool = False
    staged: bool = False
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.target or 'invalid'}:{self.agent}"


class Ledger:
    """One request's results, in the order in which the calls arrived. Get it from an `Assigner`.

    It follows the request as it goes on, and stays readable after it has closed. It lists up to
    1,000 skipped or invalid calls, and only counts any more.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._entries: list[Assignment | None] = []  # None holds the place of a call under way.
        self._refusals = self._unlisted_errors = 0

    @property
    def results(self) -> list[Assignment]:
        """Every call that has ended."""
        return [entry for entry in self._entries.copy() if entry is not None]

    @property
    def assigned(self) -> list[str]:
        """An entry such as `issue:7:copilot` for each assignment that was really made."""
        return [str(r) for r in self.results if r.success and not r.staged]

    @property
    def errors(self) -> list[str]:
        """An entry such as `issue:7:copilot:the reason` for each failure. A skip is not one."""
        return [f"{r}:{r.error}" for r in self.results if not (r.success or r.skipped)]

    @property
    def error_count(self) -> int:
        """How many calls failed."""
        return len(self.errors) + self._unlisted_errors

    def summary(self) -> str:
        """The results as Markdown. No name or message can add markup, a link or a mention."""
        lines = ["## Agent assignments", ""]
        for r in self.results:
            label = "Staged" if r.staged else "Assigned" if r.success else "Failed"
            why = f": {_literal(r.error)}" if r.error else ""
            lines.append(f"- **{'Skipped' if r.skipped else label}** {_literal(str(r))}{why}")
        if (more := self._refusals - MAX_REFUSALS) > 0:
            lines.append(f"- {more:,} more skipped or invalid")
        return "\n".join(lines if lines[2:] else [*lines, "None."]) + "\n"

    def write_outputs(self, path: str | os.PathLike[str] | None = None) -> None:
        """Append `assigned`, `assignment_errors` and `assignment_error_count` as step outputs.

        Args:
            path: The file. By default it is `$GITHUB_OUTPUT`, which GitHub Actions sets.
        """
        end = f"end_{os.urandom(16).hex()}"  # No value can guess it, and so end itself early.
        outputs = (
            ("assigned", "\n".join(self.assigned)),
            ("assignment_errors", "\n".join(self.errors)),
            ("assignment_error_count", self.error_count),
        )
        _append(path, "GITHUB_OUTPUT", "".join(f"{k}<<{end}\n{v}\n{end}\n" for k, v in outputs))

    def write_summary(self, path: str | os.PathLike[str] | None = None) -> None:
        """Append `summary()` to the step summary.

        Args:
            path: The file. By default it is `$GITHUB_STEP_SUMMARY`, which GitHub Actions sets.
        """
        _append(path, "GITHUB_STEP_SUMMARY", f"\n{self.summary()}")

    def _admit(self, decide: Callable[[], Assignment | None]) -> Assignment | int:
        """Note the refusal that `decide` returns. Without one, hold a place, and return it."""
        with self._lock:  # Around both, so that the order of the entries is that of the slots.
            refusal = decide()
            if refusal is None:
                self._entries.append(None)
                return len(self._entries) - 1
            self._refusals += 1
            if self._refusals <= MAX_REFUSALS:
                self._entries.append(refusal)
            elif not refusal.skipped:
                self._unlisted_errors += 1
            return refusal

    def _settle(self, place: int, result: Assignment) -> None:
        self._entries[place] = result  # The place is this call's alone.


def one_line(text: str, limit: int) -> str:
    """Other people's text, cut to a length, with nothing in it that starts a line or is obeyed."""
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _literal(text: str) -> str:
    # A code span, since escapes would not stop GitHub from linking a URL, an @name or a #number.
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _append(path: str | os.PathLike[str] | None, variable: str, text: str) -> None:
    if not (path := path or os.environ.get(variable)):
        raise UsageError(f"{variable} is not set. Run this in GitHub Actions, or pass a path.")
    try:
        with open(path, "ab") as file:
            file.write(text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error.strerror}. Check the path.") from error
