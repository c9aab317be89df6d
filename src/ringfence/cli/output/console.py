"""What the commands' output has in common."""

import io
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from ringfence._runtime.escape import printable


def open_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, and spells out what its encoding cannot write."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show(console: Console, lines: Iterable[Text]) -> None:
    """Print each line whole. In a pipe it goes as it is, tabs included."""
    for line in lines:
        if console.is_terminal:
            console.print(line, soft_wrap=True)
        else:
            console.file.write(line.plain + "\n")
    console.file.flush()


def prose(console: Console, text: str, style: str = "", indent: str = "") -> list[Text]:
    """Sentences, which on a terminal break between words and keep their indent."""
    lines = [Text(line, style) for line in printable(text).split("\n")]
    if console.is_terminal:
        width = max(console.width - len(indent), 10)
        lines = [part for line in lines for part in line.wrap(console, width)]
    for line in lines:
        line.rstrip()
    return [Text.assemble((indent, "dim"), line) for line in lines]


def one_line(text: str) -> str:
    """A name that cannot pass for a line of the report."""
    return printable(text).replace("\n", "\\n")


def count(number: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
