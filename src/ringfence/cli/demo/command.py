"""`ringfence demo`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from ringfence.cli.demo.signing import Outcome

_MAX_CELLS = 400


@click.command(short_help="Watch many loops keep to their own documents.")
@click.option(
    "--loops",
    metavar="N",
    type=click.IntRange(1, 10_000),
    default=200,
    show_default=True,
    help="How many loops run at once.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the counts as JSON.")
def demo(loops: int, as_json: bool) -> None:
    """Watch many loops keep to their own documents. It needs no key and no network.

    The same work runs twice on a scripted model: with a request context for each loop, and with
    the active document in a plain shared variable.
    """
    import asyncio
    import json

    from ringfence.cli.demo import signing
    from ringfence.cli.output.console import open_console, show

    fenced, shared = (asyncio.run(signing.play(loops, shared=way)) for way in (False, True))
    if as_json:
        ways = {
            name: {"right": way.right, "wrong": way.wrong, "seconds": round(way.seconds, 3)}
            for name, way in (("ringfence", fenced), ("shared_variable", shared))
        }
        click.echo(json.dumps({"version": 1, "model": "scripted", "loops": loops} | ways, indent=2))
    else:
        console = open_console()
        show(console, _story(console, loops, fenced, shared))
    sys.exit(int(fenced.wrong > 0 or fenced.right != loops))


def _story(console: Console, loops: int, fenced: Outcome, shared: Outcome) -> Iterator[Text]:
    from rich.text import Text

    from ringfence.cli.demo.signing import LATENCY
    from ringfence.cli.output.console import count, prose

    yield from prose(
        console, f"{count(loops, 'agent loop')} at once, each to sign its own note", "bold"
    )
    about = "The agent, tools and store are real. The model is scripted"
    yield from prose(console, f"{about}: {LATENCY * 1000:.0f} ms a turn.", "dim")
    for title, way in (("a shared variable", shared), ("a ringfence RequestContext", fenced)):
        yield Text()
        yield from prose(console, f"With the active document in {title}", "bold")
        yield from _grid(console, way)
        verdict = f"{way.wrong:,} of {count(loops, 'edit')} went to the wrong document"
        colour = "bold red" if way.wrong else "bold green"
        yield from prose(console, f"{verdict} ({way.seconds:.2f} s)", colour, "  ")
    yield Text()
    key = "Read from the notes afterwards:  + signed by its own loop  . never signed  X by others"
    yield from prose(console, key.replace(":  ", ":\n"), "dim")
    yield Text()
    yield from prose(console, "Next, with a real model and your own files:")
    yield Text('  ringfence run "Fix the spelling mistakes" notes/ --model ollama:qwen3', "cyan")


def _grid(console: Console, way: Outcome) -> Iterator[Text]:
    """One cell for each note."""
    from rich.text import Text

    cells = [
        ("+", "green") if found == [note] else ("X", "bold reverse red") if found else (".", "red")
        for note, found in enumerate(way.signatures, 1)
    ]
    width = 50 if console.width >= 52 or not console.is_terminal else 20
    if len(cells) <= _MAX_CELLS:
        for start in range(0, len(cells), width):
            yield Text.assemble("  ", *cells[start : start + width])
