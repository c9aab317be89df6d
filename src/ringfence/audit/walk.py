"""The files under a folder, less those that git ignores and those of installed packages."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

_SKIPPED = frozenset({".git", ".hg", "__pycache__", "node_modules", "site-packages"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

_Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


def files_under(
    top: Path, on_error: Callable[[Path, OSError], None], leave_out: Callable[[Path], bool]
) -> Iterator[Path]:
    """Each file, depth first and by name. Linked folders are not entered.

    Args:
        top: An absolute path. It is read even if git ignores it.
        on_error: Is given each folder that cannot be listed.
        leave_out: Says whether to pass over a file, or a folder with all that it holds.
    """
    pending = [(top, _inherited(top))]
    while pending:
        path, ignores = pending.pop()
        if path is not top and (path.name in _SKIPPED or leave_out(path)):
            continue
        if not os.path.isdir(path):
            if not _ignored(path, "", ignores):
                yield path
        elif path is top or not _passed_over(path, ignores):
            ignores += _ignores_in(path)
            try:
                pending += [(entry, ignores) for entry in sorted(path.iterdir(), reverse=True)]
            except OSError as error:
                on_error(path, error)


def _passed_over(folder: Path, ignores: _Ignores) -> bool:
    return (
        folder.is_symlink()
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
