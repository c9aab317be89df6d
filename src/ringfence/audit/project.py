"""Audits some paths, from files to ranked findings."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from ringfence.audit.facts import Facts
from ringfence.audit.finding import Finding, Remark, ranked
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.names import Program
from ringfence.audit.ignores import Ignores
from ringfence.audit.rules.findings import findings
from ringfence.audit.scan.scanner import Scanner
from ringfence.audit.sources import parse, python_files

# What a module is for, by its name or that of a folder above it.
_ROLES = (
    ("test", re.compile(r"conftest|tests?|testing|testsuite|e2e|(py)?test_\w+|\w*_tests?")),
    ("command", re.compile(r"cli|__main__|scripts|migrations|management")),
    (
        "example",
        re.compile(r"examples?|samples?|(\w+_)?demos?(_\w+)?|docs|docs_src|cookbook|benchmarks?"),
    ),
    ("vendored", re.compile(r"_?vendor(ed)?|third_?party")),
)
# A `lib` folder that has one of these holds copies of other projects.
_BUNDLED = ("certifi", "six.py", "urllib3")


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    unread: list[Remark] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)
    read: set[Path] = field(default_factory=set)
    in_baseline: int = 0

    @property
    def files(self) -> int:
        return len(self.read)

    def could_not_read(self, file: Path, error: Exception) -> None:
        line, reason = 1, str(error)
        if isinstance(error, SyntaxError):
            line, reason = error.lineno or 1, error.msg
        elif isinstance(error, OSError):
            reason = error.strerror or reason
        elif isinstance(error, RecursionError):
            reason = "its code is nested too deeply"
        elif isinstance(error, MemoryError):
            reason = "there is not enough memory to parse it; allow more, or exclude the file"
        self.unread.append(Remark(file, line, reason))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Trees hold no cycles and the rest is kept, so collections would only add to the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def audit(paths: Iterable[Path], exclude: Callable[[Path], bool] = lambda path: False) -> Audit:
    result, program, scanner = Audit(), Program(), Scanner()
    facts, ignores, modules = Facts(), Ignores(), []
    tops = [Path(os.path.abspath(path)) for path in paths]
    folder_roles = cache(partial(_folder_roles, frozenset(tops)))
    for file in python_files(tops, result.could_not_read, exclude):
        try:
            tree, comments = parse(file)
            module = program.module(file)
            facts.extend(scanner.scan(module, tree))
        except (SyntaxError, ValueError, OSError, RecursionError, MemoryError) as error:
            result.could_not_read(file, error)
            continue
        module.marks.update(_roles(module.name.split(".")), folder_roles(file.parent))
        modules.append(module)
        result.read.add(file)
        ignores.add(file, comments)
    program.link_stars(modules)
    result.findings = ranked(filter(ignores.keeps, findings(Analysis(program, facts))))
    result.warnings = sorted(ignores.warnings())
    return result


def _roles(names: Sequence[str]) -> set[str]:
    return {role for role, form in _ROLES if any(map(form.fullmatch, names))}


def _folder_roles(tops: frozenset[Path], folder: Path) -> set[str]:
    """Folders above the one that was named say nothing: it may be anywhere."""
    top = next((each for each in (folder, *folder.parents) if each in tops), folder)
    inside = [folder, *folder.parents][: len(folder.parts) - len(top.parts)]
    libs = (each for each in inside if each.name in ("lib", "libs"))
    bundles = any((each / name).exists() for each in libs for name in _BUNDLED)
    return _roles([each.name for each in inside] + ["vendored"] * bundles)
