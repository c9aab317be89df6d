"""What a run was asked to do, and how each of its files fared."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from ringfence import Usage
from ringfence.cli.files.targets import Target

# "writing" is stored just before a file is replaced, so after a kill it may hold either text.
Status = Literal[
    "written", "changed", "undone", "unchanged", "skipped", "failed", "cancelled", "writing"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """The command's arguments. Keys and addresses come from the environment, and are never kept."""

    prompt: str
    folder: str
    model: str
    write: bool
    encoding: str | None
    mcp_config: str | None
    jobs: int
    max_cost: float | None
    timeout: float | None


class Edit(NamedTuple):
    """A file's bytes before and after."""

    old: bytes
    new: bytes


@dataclass(slots=True)
class Job:
    """One file's progress and outcome. It counts as cancelled until it has ended otherwise.

    Attributes:
        number: Its place in the run.
        path: The real path that was read.
        problem: The code of what stopped the loop, as in `result.problem`.
        advice: What to do about that, which the report gives once for all files.
    """

    number: int
    target: Target
    status: Status = "cancelled"
    path: str = ""
    doing: str | None = None
    error: str | None = None
    problem: str | None = None
    advice: str | None = None
    notes: list[str] = field(default_factory=list)
    encoding: str | None = None
    diff: str = ""
    answer: str = ""
    stop_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    def fail(self, error: str) -> None:
        """End it with this message."""
        self.status, self.error = "failed", error

    def restart(self) -> None:
        """Forget an earlier attempt, but not what it spent."""
        self.status, self.notes, self.diff, self.answer = "cancelled", [], "", ""
        self.error = self.problem = self.advice = self.encoding = self.stop_reason = None


def usage_json(usage: Usage) -> dict[str, Any]:
    """Its counts and its cost."""
    return asdict(usage) | {"cost": usage.cost}
