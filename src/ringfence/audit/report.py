"""An audit as text or JSON."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ringfence.audit.finding import RULES, SEVERITIES, Finding, Place, Remark
from ringfence.audit.project import Audit

_SHOWN = 3


def relative(file: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(file, start)).as_posix()
    except ValueError:  # On another Windows drive.
        return file.as_posix()


def shown(file: Path) -> str:
    return (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file).as_posix()


def as_text(audit: Audit) -> list[str]:
    """The report's lines. They hold text from the audited code, so are not yet safe to print."""
    lines = []
    for finding in audit.findings:
        lines.append(f"{shown(finding.file)}:{finding.line}: {finding.severity} [{finding.rule}]")
        lines.append(f"  {finding.message}")
        lines += _evidence(finding)
        lines += [f"  Fix: {RULES[finding.rule].fix}", ""]
    lines += [f"{shown(file)}:{line}: not read: {reason}" for file, line, reason in audit.unread]
    lines += [f"{shown(file)}:{line}: warning: {reason}" for file, line, reason in audit.warnings]
    counts = Counter(finding.severity for finding in audit.findings)
    tally = ", ".join(f"{counts[name]} {name}" for name in SEVERITIES if counts[name])
    summary = f"Findings: {tally or 'none'}. Files read: {audit.files}."
    others = len(audit.unread), audit.in_baseline, len(audit.warnings)
    for label, count in zip(("Not read", "In the baseline", "Warnings"), others, strict=True):
        summary += f" {label}: {count}." if count else ""
    return [*lines, summary]


def _evidence(finding: Finding) -> list[str]:
    """The value's path, then the writers and the readers. Those on the path come first."""

    def line(text: str, at: Place) -> str:
        return f"  {text} ({shown(at.file)}:{at.line})"

    lines = [line(s.text, s.place) for s in finding.flow if s.role in ("source", "through")]
    on_path = {step.place for step in finding.flow}
    for label, places in ("written by", finding.writers), ("read by", finding.readers):
        first = sorted(places, key=lambda place: place not in on_path)[:_SHOWN]
        lines += [line(f"{label} {place.function}", place) for place in first]
        if places[_SHOWN:]:
            lines[-1] += f" and {len(places) - _SHOWN} more"
    return lines


def as_json(audit: Audit) -> str:
    def place(at: Place) -> dict[str, Any]:
        return {"path": shown(at.file), "line": at.line, "function": at.function}

    def remarks(some: list[Remark]) -> list[dict[str, Any]]:
        return [{"path": shown(file), "line": line, "reason": why} for file, line, why in some]

    findings = [
        {
            "rule": finding.rule,
            "severity": finding.severity,
            "name": finding.name,
            "path": shown(finding.file),
            "line": finding.line,
            "message": finding.message,
            "flow": [{"role": s.role, "text": s.text, **place(s.place)} for s in finding.flow],
            "writers": list(map(place, finding.writers)),
            "readers": list(map(place, finding.readers)),
            "fix": RULES[finding.rule].fix,
        }
        for finding in audit.findings
    ]
    counts = {"version": 1, "files": audit.files, "in_baseline": audit.in_baseline}
    rest = {"unread": remarks(audit.unread), "warnings": remarks(audit.warnings)}
    return json.dumps({**counts, "findings": findings, **rest}, indent=2)
