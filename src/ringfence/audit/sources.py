"""Finds the Python files under some paths, and reads each as Python itself would."""

import ast
import codecs
import io
import mmap
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from ringfence.audit.walk import files_under

MAX_BYTES = 10 << 20
_PARSER_BYTES = 800  # What the parser takes for each character of dense source, with room to spare.
# It also takes in near misses, so that they can be reported.
_IGNORE = re.compile(
    r"#\s*(?:(?P<well_formed>ringfence:\s*ignore(?:\s*\[(?P<rules>[^\]]*)\]|(?![\w-]|\s*[\[(])))"
    r"|(?i:ringfence\s*:\s*(ig|ingo|no|dis|skip)|ring-?fence[\s-]+ignore\b))"
)


def python_files(
    paths: Iterable[Path],
    on_error: Callable[[Path, Exception], None],
    exclude: Callable[[Path], bool] = lambda path: False,
) -> Iterator[Path]:
    """Each file once, as an absolute path. A path that is named outright is never skipped."""

    def leave_out(path: Path) -> bool:
        return (path.suffix != ".py" and not os.path.isdir(path)) or exclude(path)

    seen = set()
    for path in paths:
        path = Path(os.path.abspath(path))
        for file in files_under(path, on_error, leave_out) if os.path.isdir(path) else [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def parse(path: Path) -> tuple[ast.Module, dict[int, list[str] | None]]:
    """A file's tree, and the rules that its comments ignore, by line.

    No rules means all of them, and None means a comment that is mistyped.
    """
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
    tree = _tree(text)
    ignores = {}
    if _IGNORE.search(text):  # Tokenizing is slow, and only tells comments from strings.
        with suppress(tokenize.TokenError):
            for token in tokenize.generate_tokens(io.StringIO(text).readline):
                if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string)):
                    rules = (match["rules"] or "").replace(",", " ").split()
                    ignores[token.start[0]] = rules if match["well_formed"] else None
    return tree, ignores


def _tree(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (MemoryError, SystemError):
        pass
    # The parser raises the same error when its stack is full. With memory to spare, it was that.
    try:
        mmap.mmap(-1, _PARSER_BYTES * len(text) + 1).close()
    except (OSError, MemoryError):
        raise MemoryError from None
    raise RecursionError
