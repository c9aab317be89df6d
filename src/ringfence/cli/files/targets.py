"""From the names on the command line to the files that they mean, each once."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ringfence.audit import walk as sources
from ringfence.errors import UsageError

MAX_FILES = 10_000


@dataclass(frozen=True, slots=True)
class Target:
    """A file to work on.

    Attributes:
        name: As the user would write it.
        named: It was asked for, and not only found in a folder.
        error: Why the name leads to no file.
    """

    name: str
    named: bool = True
    error: str | None = None


def targets(arguments: Iterable[str]) -> list[Target]:
    """The files in the order given. Links to one file count as that file."""
    found: dict[object, Target] = {}
    for argument in arguments:
        for target in _expand(argument):
            key = _identity(target.name)
            first = found.setdefault(key, target)
            if target.named:
                found[key] = replace(first, named=True)
            if len(found) > MAX_FILES:
                raise UsageError(f"That is over the limit of {MAX_FILES:,} files. Name fewer.")
    return list(found.values())


def _identity(name: str) -> object:
    try:
        info = os.stat(name)
    except OSError:
        return name
    # Some network drives number every file 0.
    return (info.st_dev, info.st_ino) if info.st_ino else os.path.realpath(name)


def _expand(argument: str) -> Iterator[Target]:
    # A name such as "notes [draft].md" is a file before it is a pattern.
    if os.path.lexists(argument) or glob.escape(argument) == argument:
        names = [argument]
    else:
        names = sorted(glob.glob(os.path.expanduser(argument), recursive=True))
    if not names:
        yield Target(argument, error="Nothing matches. Check the name or the pattern.")
    for name in names:
        if not os.path.isdir(name):
            yield Target(name)
            continue
        empty = True
        for target in _walk(name, sources._inherited(Path(name).resolve())):
            empty = False
            yield target
        if empty and name == argument:
            yield Target(name, error="It has no files that are not hidden or ignored. Name them.")


def _walk(folder: str, ignores: sources._Ignores) -> Iterator[Target]:
    """Leaves out what nobody means to send to a model, and links, which may lead anywhere."""
    real = Path(folder).resolve()
    ignores += sources._ignores_in(real)
    try:
        entries = sorted(os.listdir(folder))
    except OSError as error:
        yield Target(folder, error=f"{error.strerror}. Check the folder's permissions.")
        return
    for entry in entries:
        path, name = real / entry, entry if folder == "." else os.path.join(folder, entry)
        # "~$" starts the lock file of a document that is open in Word or Excel.
        if entry.startswith((".", "~$")) or entry in sources._SKIPPED or os.path.islink(path):
            continue
        if not os.path.isdir(path):
            if not sources._ignored(path, "", ignores):
                yield Target(name, named=False)
        elif not sources._passed_over(path, ignores):
            yield from _walk(name, ignores)
