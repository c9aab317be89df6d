"""An audit as SARIF 2.1.0, with all that GitHub's code scanning needs to show it."""

import hashlib
import json
import os
import tokenize
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any
from urllib.parse import quote

from ringfence.audit.finding import RULES, Finding, Place, Remark
from ringfence.audit.project import Audit
from ringfence.audit.report import shown

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LEVELS = MappingProxyType({"high": "error", "medium": "warning", "low": "note"})
_LINKED = 3  # The writers, and the readers, that a message links to.
_RELATED = 50  # GitHub shows 100 locations of a result, and refuses a file with over 1,000.
_Json = dict[str, Any]
_Lines = Callable[[Path], list[str]]


def as_sarif(audit: Audit) -> str:
    # A file that was not read may be a pipe, or too large.
    lines = cache(lambda file: _lines(file) if file in audit.read else [])

    def notices(level: str, remarks: list[Remark]) -> list[_Json]:
        return [
            {"level": level, "message": _text(why), "locations": [_location(file, line, lines)]}
            for file, line, why in remarks
        ]

    invocation = {
        "executionSuccessful": not audit.unread,
        "toolExecutionNotifications": notices("error", audit.unread)
        + notices("warning", audit.warnings),
    }
    rules = [_rule(name) for name in RULES]
    run = {
        "tool": {"driver": {"name": "ringfence", "version": version("ringfence"), "rules": rules}},
        "invocations": [invocation],
        "columnKind": "utf16CodeUnits",
        "results": [_result(finding, lines) for finding in audit.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(name: str) -> _Json:
    problem, fix = RULES[name]
    accept = f"# ringfence: ignore[{name}]"
    return {
        "id": name,
        "name": name.title().replace("-", ""),
        "shortDescription": {"text": name.capitalize().replace("-", " ")},
        "fullDescription": {"text": f"State that {problem}."},
        "defaultConfiguration": {"level": "warning"},
        "help": {
            "text": f"{fix} To accept a finding, put {accept} on its line.",
            "markdown": f"{fix}\n\nTo accept a finding, put `{accept}` on its line.",
        },
        "properties": {"tags": ["concurrency"]},
    }


def _result(finding: Finding, lines: _Lines) -> _Json:
    def at(place: Place, text: str) -> _Json:
        return {**_location(place.file, place.line, lines), "message": _text(text)}

    related: list[_Json] = []
    message = _text(finding.message)["text"]
    for label, places in ("written by", finding.writers), ("read by", finding.readers):
        links = []
        for place in places[:_RELATED]:
            related.append({"id": len(related) + 1, **at(place, f"{label} {place.function}")})
            # GitHub shows a related location only where the message links to it.
            links.append(f"[{_text(place.function)['text']}]({len(related)})")
        if links:
            more = f" and {len(places) - _LINKED} more" if places[_LINKED:] else ""
            message += f" It is {label} {', '.join(links[:_LINKED])}{more}."
    identity = json.dumps([shown(finding.file), finding.name, finding.rule]).encode()
    result = {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": _LEVELS[finding.severity],
        "message": {"text": f"{message} {_text(RULES[finding.rule].fix)['text']}"},
        "locations": [_location(finding.file, finding.line, lines)],
        "relatedLocations": related,
        "partialFingerprints": {"ringfence/v1": hashlib.sha256(identity).hexdigest()},
    }
    if finding.flow:
        steps = [{"location": at(step.place, step.text)} for step in finding.flow]
        result["codeFlows"] = [{"threadFlows": [{"locations": steps}]}]
    return result


def _text(text: str) -> dict[str, str]:
    # In SARIF, square brackets make links and braces make placeholders.
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": text.translate(str.maketrans(escapes))}


def _lines(file: Path) -> list[str]:
    try:
        with tokenize.open(file) as source:
            return source.read().split("\n")
    except (OSError, SyntaxError, UnicodeError, LookupError):
        return []


def _location(file: Path, line: int, lines: _Lines) -> _Json:
    uri = quote(os.fsencode(shown(file))) if file.is_relative_to(Path.cwd()) else file.as_uri()
    text = "".join(lines(file)[line - 1 : line]).rstrip()
    region = {
        "startLine": max(line, 1),
        "startColumn": len(text) - len(text.lstrip()) + 1,
        "endLine": max(line, 1),
        "endColumn": len(text.encode("utf-16-le", "replace")) // 2 + 1,
    }
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
