"""Finds the Python files under some paths, and reads each as Python itself would."""

import ast
import codecs
import io
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from pathspec import GitIgnoreSpec

MAX_BYTES = 10 << 20
_SKIPPED = frozenset({".git", ".hg", "__pycache__", "node_modules", "site-packages"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_IGNORE = re.compile(r"#\s*ringfence:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]))")

_Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


def python_files(
    paths: Iterable[Path], on_error: Callable[[Path, Exception], None]
) -> Iterator[Path]:
    """Each file once, as an absolute path. A path that is named outright is never skipped."""
    seen = set()
    for path in paths:
        path = Path(os.path.abspath(path))
        for file in _walk(path, on_error) if os.path.isdir(path) else [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _walk(top: Path, on_error: Callable[[Path, Exception], None]) -> Iterator[Path]:
    pending = [(top, _inherited(top))]
    while pending:
        folder, ignores = pending.pop()
        ignores += _ignores_in(folder)
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            on_error(folder, error)
            continue
        for entry in entries:
            if not os.path.isdir(entry):
                if entry.suffix == ".py" and not _ignored(entry, "", ignores):
                    yield entry
            elif not _passed_over(entry, ignores):
                pending.append((entry, ignores))


def _passed_over(folder: Path, ignores: _Ignores) -> bool:
    return (
        folder.name in _SKIPPED
        or folder.is_symlink()
        or any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
        or _ignored(folder, "/", ignores)
    )


def _inherited(folder: Path) -> _Ignores:
    ignores: _Ignores = ()
    for above in (folder, *folder.parents):
        if above != folder:
            ignores = _ignores_in(above) + ignores
        if os.path.exists(above / ".git"):
            # Whoever names an ignored folder, such as an installed package, wants it read.
            return () if _ignored(folder, "/", ignores) else ignores
    return ()


def _ignores_in(folder: Path) -> _Ignores:
    patterns = []
    for name in (".git/info/exclude", ".gitignore"):
        with suppress(OSError):
            for line in (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines():
                with suppress(ValueError, re.error):  # Git, too, passes over a bad pattern.
                    GitIgnoreSpec.from_lines([line])
                    patterns.append(line)
    return ((folder, GitIgnoreSpec.from_lines(patterns)),) if patterns else ()


def _ignored(path: Path, suffix: str, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + suffix).include
        if verdict is not None:
            return verdict
    return False


def parse(path: Path) -> tuple[ast.Module, dict[int, list[str]]]:
    """A file's tree, and the rules that its comments ignore, by line. No rules means all."""
    if not path.is_file():
        raise OSError("it is a broken link, or not a regular file")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; split it, or have git ignore it")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is UTF-16, which Python cannot run; save it as UTF-8")
    try:
        text = decode_source(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise ValueError(f"{error}; save it as UTF-8, or declare its encoding") from None
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
    ignores = {}
    if _IGNORE.search(text):  # Tokenizing is slow, and only tells comments from strings.
        with suppress(tokenize.TokenError):
            for token in tokenize.generate_tokens(io.StringIO(text).readline):
                if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string)):
                    ignores[token.start[0]] = (match[1] or "").replace(",", " ").split()
    return tree, ignores
