"""Audits some paths, from files to ranked findings."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ringfence.audit.finding import Finding
from ringfence.audit.link import Program
from ringfence.audit.rules import findings
from ringfence.audit.scan import Scanner
from ringfence.audit.sources import parse, python_files


class Unread(NamedTuple):
    file: Path
    line: int
    reason: str


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    files: int = 0
    in_baseline: int = 0

    def could_not_read(self, file: Path, error: Exception) -> None:
        line, reason = 1, str(error)
        if isinstance(error, SyntaxError):
            line, reason = error.lineno or 1, error.msg
        elif isinstance(error, OSError):
            reason = error.strerror or reason
        elif isinstance(error, RecursionError | MemoryError):  # The parser raises either.
            reason = "its code is nested too deeply"
        self.unread.append(Unread(file, line, reason))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Trees hold no cycles and the rest is kept, so collections only add a fifth to the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def audit(paths: Iterable[Path]) -> Audit:
    result, program = Audit(), Program()
    uses, tokens, ignores = [], [], {}
    for file in python_files(paths, result.could_not_read):
        try:
            tree, ignores[file] = parse(file)
            scanner = Scanner(program.module(file))
            scanner.visit(tree)
        except (SyntaxError, ValueError, OSError, RecursionError, MemoryError) as error:
            result.could_not_read(file, error)
            continue
        result.files += 1
        uses += scanner.uses
        tokens += scanner.held_tokens

    def ignored(rule: str, file: Path, line: int) -> bool:
        rules = ignores[file].get(line)
        return rules is not None and (not rules or rule in rules)

    for each in set(findings(program, uses, tokens)):
        writers = [ignored(each.rule, place.file, place.line) for place in each.writers]
        if not (ignored(each.rule, each.file, each.line) or (writers and all(writers))):
            result.findings.append(each)
    result.findings.sort(key=lambda finding: finding.rank)
    return result
