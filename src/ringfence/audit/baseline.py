"""The findings that a project has accepted for now. It holds no line numbers, so code can move."""

import json
from pathlib import Path

from ringfence.audit.finding import Finding
from ringfence.audit.report import relative
from ringfence.errors import UsageError

VERSION = 1
_FIELDS = ("path", "name", "rule")


def _key(finding: Finding, baseline: Path) -> tuple[str, ...]:
    return relative(finding.file, baseline.parent), finding.name, finding.rule


def write(baseline: Path, findings: list[Finding]) -> None:
    keys = sorted({_key(finding, baseline) for finding in findings})
    entries = [dict(zip(_FIELDS, key, strict=True)) for key in keys]
    try:
        if baseline.is_file() and (old := baseline.read_bytes()) and b'"findings": [' not in old:
            raise UsageError(f"{baseline} is not a baseline. Delete it, or name another file.")
        baseline.write_text(json.dumps({"version": VERSION, "findings": entries}, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {baseline}: {error.strerror}. Name another file.") from None


def read(baseline: Path) -> frozenset[tuple[str, ...]]:
    try:
        data = json.loads(baseline.read_bytes())
        if data["version"] == VERSION:
            return frozenset(tuple(entry[name] for name in _FIELDS) for entry in data["findings"])
        problem = f"has version {data['version']!r}, and this ringfence reads version {VERSION}"
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"cannot be read as a baseline ({type(error).__name__}: {error})"
    raise UsageError(f"{baseline} {problem}. Make it again with --write-baseline.")


def new(
    findings: list[Finding], baseline: Path, known: frozenset[tuple[str, ...]]
) -> list[Finding]:
    return [finding for finding in findings if _key(finding, baseline) not in known]
