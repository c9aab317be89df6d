"""From the names on the command line to the files that they mean, each once."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ringfence.audit.walk import files_under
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


def targets(arguments: Iterable[str], private: Path | None = None) -> list[Target]:
    """The files in the order given. Links to one file count as that file.

    No walk enters the folder `private`.
    """
    found: dict[object, Target] = {}
    for argument in arguments:
        for target in _expand(argument, private):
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


def _expand(argument: str, private: Path | None) -> Iterator[Target]:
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
        for target in _walk(name, private):
            empty = False
            yield target
        if empty and name == argument:
            yield Target(name, error="It has no files that are not hidden or ignored. Name them.")


def _walk(folder: str, private: Path | None) -> Iterator[Target]:
    """Leaves out what nobody means to send to a model, and links, which may lead anywhere."""
    top, unread = Path(folder).resolve(), list[Target]()

    def named(path: Path) -> str:
        inside = "" if path == top else str(path.relative_to(top))
        return inside if inside and folder == "." else os.path.join(folder, inside)

    def on_error(path: Path, error: OSError) -> None:
        problem = f"{error.strerror}. Check the folder's permissions."
        unread.append(Target(named(path).rstrip(os.sep) or os.sep, error=problem))

    def leave_out(path: Path) -> bool:
        # "~$" starts the lock file of a document that is open in Word or Excel.
        return path.name.startswith((".", "~$")) or os.path.islink(path) or path == private

    yield from (Target(named(path), named=False) for path in files_under(top, on_error, leave_out))
    yield from unread
