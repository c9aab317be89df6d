"""An audit as text, JSON or SARIF 2.1.0."""

import hashlib
import json
import os
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any
from urllib.parse import quote

from ringfence.audit.finding import RULES, SEVERITIES, Finding, Place
from ringfence.audit.project import Audit

_LEVELS = MappingProxyType({"high": "error", "medium": "warning", "low": "note"})
_SHOWN = 3


def relative(file: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(file, start)).as_posix()
    except ValueError:  # On another Windows drive.
        return file.as_posix()


def _path(file: Path) -> str:
    return (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file).as_posix()


def as_text(audit: Audit) -> list[str]:
    """The report's lines. They hold text from the audited code, so are not yet safe to print."""
    lines = []
    for finding in audit.findings:
        lines.append(f"{_path(finding.file)}:{finding.line}: {finding.severity} [{finding.rule}]")
        lines.append(f"  {finding.message}")
        for label, places in ("written by", finding.writers), ("read by", finding.readers):
            lines += [f"  {label} {p.function} ({_path(p.file)}:{p.line})" for p in places[:_SHOWN]]
            if places[_SHOWN:]:
                lines[-1] += f" and {len(places) - _SHOWN} more"
        lines += [f"  Fix: {RULES[finding.rule].fix}", ""]
    lines += [f"{_path(file)}:{line}: not read: {reason}" for file, line, reason in audit.unread]
    counts = Counter(finding.severity for finding in audit.findings)
    tally = ", ".join(f"{counts[name]} {name}" for name in SEVERITIES if counts[name])
    summary = f"Findings: {tally or 'none'}. Files read: {audit.files}."
    for label, count in ("Not read", len(audit.unread)), ("In the baseline", audit.in_baseline):
        summary += f" {label}: {count}." if count else ""
    return [*lines, summary]


def as_json(audit: Audit) -> str:
    def places(some: tuple[Place, ...]) -> list[dict[str, Any]]:
        return [{"path": _path(p.file), "line": p.line, "function": p.function} for p in some]

    findings = [
        {
            "rule": finding.rule,
            "severity": finding.severity,
            "name": finding.name,
            "path": _path(finding.file),
            "line": finding.line,
            "message": finding.message,
            "writers": places(finding.writers),
            "readers": places(finding.readers),
            "fix": RULES[finding.rule].fix,
        }
        for finding in audit.findings
    ]
    unread = [{"path": _path(u.file), "line": u.line, "reason": u.reason} for u in audit.unread]
    counts = {"files": audit.files, "in_baseline": audit.in_baseline}
    return json.dumps({"version": 1, **counts, "findings": findings, "unread": unread}, indent=2)


def as_sarif(audit: Audit) -> str:
    rules = [
        {
            "id": name,
            "shortDescription": {"text": f"State that {rule.problem}."},
            "help": {"text": rule.fix},
        }
        for name, rule in RULES.items()
    ]
    unread = [
        {"level": "error", "message": _message(reason), "locations": [_location(file, line)]}
        for file, line, reason in audit.unread
    ]
    run = {
        "tool": {"driver": {"name": "ringfence", "version": version("ringfence"), "rules": rules}},
        "invocations": [{"executionSuccessful": not unread, "toolExecutionNotifications": unread}],
        "results": [_result(finding) for finding in audit.findings],
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


def _result(finding: Finding) -> dict[str, Any]:
    identity = json.dumps([_path(finding.file), finding.name, finding.rule]).encode()
    return {
        "ruleId": finding.rule,
        "level": _LEVELS[finding.severity],
        "message": _message(f"{finding.message} {RULES[finding.rule].fix}"),
        "locations": [_location(finding.file, finding.line)],
        "relatedLocations": [
            {**_location(file, line), "message": _message(f"{label} {function}")}
            for label, places in (("written by", finding.writers), ("read by", finding.readers))
            for file, line, function in places
        ],
        "partialFingerprints": {"ringfence/v1": hashlib.sha256(identity).hexdigest()},
    }


def _message(text: str) -> dict[str, str]:
    # In SARIF, square brackets make links and braces make placeholders.
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": text.translate(str.maketrans(escapes))}


def _location(file: Path, line: int) -> dict[str, Any]:
    uri = quote(os.fsencode(_path(file))) if file.is_relative_to(Path.cwd()) else file.as_uri()
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}
