"""The findings that a project has accepted for now. It holds no line numbers, so code can move."""

import json
import os
from pathlib import Path

from ringfence.audit.finding import RULES, Finding, Remark
from ringfence.audit.project import Audit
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
            return frozenset(_entry(each) for each in data["findings"])
        problem = f"has version {data['version']!r}, and this ringfence reads version {VERSION}"
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"cannot be read as a baseline ({type(error).__name__}: {error})"
    raise UsageError(f"{baseline} {problem}. Make it again with --write-baseline.")


def _entry(entry: dict[str, object]) -> tuple[str, ...]:
    if not all(isinstance(entry[name], str) for name in _FIELDS):
        raise TypeError("an entry's path, name and rule must be strings")
    return tuple(str(entry[name]) for name in _FIELDS)


def _keys(finding: Finding, baseline: Path) -> set[tuple[str, ...]]:
    """The entries that accept a finding. One that is high needs an entry with its own rule."""
    rules = (finding.rule, finding.also) if finding.severity == "high" else RULES
    # A name that only writes define has no one file: it is placed at the first that is read.
    files = {finding.file, *(place.file for place in finding.writers)}
    paths = [relative(file, baseline.parent) for file in files]
    return {(path, finding.name, rule) for path in paths for rule in rules}


def new(
    findings: list[Finding], baseline: Path, known: frozenset[tuple[str, ...]]
) -> list[Finding]:
    return [finding for finding in findings if known.isdisjoint(_keys(finding, baseline))]


def stale(audit: Audit, baseline: Path, known: frozenset[tuple[str, ...]]) -> list[Remark]:
    """The entries that match no finding, in files that were read or are gone."""
    found = {key for finding in audit.findings for key in _keys(finding, baseline)}
    baseline, remarks = Path(os.path.abspath(baseline)), []
    for path, name, rule in sorted(known - found):
        file = Path(os.path.abspath(baseline.parent / path))
        if file in audit.read or not os.path.lexists(file):
            reason = f"the entry for {name} [{rule}] in {path} is stale. Run --write-baseline again"
            remarks.append(Remark(baseline, 1, reason))
    return remarks
