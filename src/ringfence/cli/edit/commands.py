"""`ringfence run`, `apply`, `resume`, `undo` and `history`. Each imports its work late."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from ringfence._runtime.escape import printable
from ringfence.cli.output.streams import side_channel
from ringfence.errors import ConflictError, RingfenceError, StoreError


def _positive(ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:  # click.FloatRange lets "nan" through.
        raise click.BadParameter("Give a number above 0.")
    return value


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those of both `run` and `resume`."""
    number: dict[str, Any] = {"type": float, "callback": _positive}
    for option in (
        click.option("--quiet", is_flag=True, help="Show no progress."),
        click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON."),
        click.option("--timeout", metavar="S", help="The most seconds for one file.", **number),
        click.option(
            "--max-cost", metavar="N", help="The most US dollars for all files together.", **number
        ),
    ):
        command = option(command)
    return command


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        with side_channel():
            yield
    except (ConflictError, StoreError) as error:
        raise click.ClickException(printable(str(error))) from None
    except RingfenceError as error:
        raise click.UsageError(printable(str(error))) from None


@click.command(short_help="Run one agent loop for each file, all at once.")
@click.argument("prompt")
@click.argument("names", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--model",
    metavar="NAME",
    envvar="RINGFENCE_MODEL",
    show_envvar=True,
    help="Such as ollama:NAME, openai:NAME, anthropic:NAME or openrouter:NAME.",
)
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    default=200,
    show_default=True,
    help="The most loops at once.",
)
@click.option("--write", is_flag=True, help="Save the edits at once, without `ringfence apply`.")
@_shared_options
@click.option("--no-record", is_flag=True, help="Keep nothing for apply, resume or undo.")
@click.option(
    "--mcp-config",
    type=click.Path(exists=True, dir_okay=False),
    help="Give the loops the tools of the servers in this mcpServers JSON file.",
)
@click.option(
    "--encoding",
    metavar="NAME",
    help="The encoding of files that are not Unicode, such as cp1250. By default it is guessed.",
)
def run(
    names: tuple[str, ...], as_json: bool, quiet: bool, no_record: bool, **options: Any
) -> None:
    """Run one agent loop for each file, all at once, and show what each would change.

    Each loop gets PROMPT, and can read and edit only its own file. FILE may also be a folder or a
    quoted pattern. Exits with 1 if any file failed.

    \b
    Example:
      ringfence run "Fix the spelling" notes/*.md --model ollama:qwen3
      ringfence apply
    """
    from ringfence.cli.edit.session import Session

    with _reporting(), Session(as_json=as_json, quiet=quiet) as session:
        sys.exit(0 if session.run(names, keep=not no_record, **options) else 1)


@click.command(short_help="Finish a run that was interrupted or partly failed.")
@click.argument("id", required=False)
@click.option("--model", metavar="NAME", help="Another model for the files that are left.")
@click.option("--jobs", metavar="N", type=click.IntRange(min=1), help="The most loops at once.")
@_shared_options
def resume(id: str | None, as_json: bool, quiet: bool, **changes: Any) -> None:
    """Finish a run, asking the model only about the files that are not done.

    With no ID, it is the last run started in this folder. The run's own options hold unless you
    give others, and --max-cost counts from zero again.
    """
    from ringfence.cli.edit.session import Session

    with _reporting(), Session(as_json=as_json, quiet=quiet) as session:
        sys.exit(0 if session.resume(id, **changes) else 1)


@click.command(short_help="Write the edits that a run showed.")
@click.argument("id", required=False)
@click.option("--review", is_flag=True, help="Show each edit, and ask before writing it.")
def apply(id: str | None, review: bool) -> None:
    """Write the edits that a run showed, with no model call.

    With no ID, it is the last run started in this folder. A file that has changed since is left
    alone, and the exit status is then 1.
    """
    _replay(id, undo=False, review=review)


@click.command(short_help="Give files back the bytes that they had before a run.")
@click.argument("id", required=False)
def undo(id: str | None) -> None:
    """Give the files that a run wrote the very bytes that they had before.

    With no ID, it is the last run started in this folder. A file that has changed since is left
    alone, and the exit status is then 1.
    """
    _replay(id, undo=True, review=False)


@click.command()
def history() -> None:
    """List the kept runs, newest first."""
    from ringfence.cli.edit.history import lines
    from ringfence.cli.output.console import open_console, show

    with _reporting():
        show(open_console(), lines())


def _replay(id: str | None, *, undo: bool, review: bool) -> None:
    from ringfence.cli.edit.replay import Replay
    from ringfence.cli.record import home

    with _reporting():
        with home.take(id) as record:
            replay = Replay(record, undo=undo, review=review)
            replay.run()
        sys.exit(0 if replay.report() else 1)
