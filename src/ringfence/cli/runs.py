"""`ringfence runs`: an owner's durable runs, for the person who looks after them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ringfence.cli.output.streams import side_channel
from ringfence.errors import RingfenceError, UsageError

if TYPE_CHECKING:
    from ringfence.context import RequestContext
    from ringfence.durable import DurableRun
    from ringfence.durable.sync import SyncRuns

F = TypeVar("F", bound=Callable[..., None])
PROMPT_CHARS = 60


def _where(command: F) -> F:
    owner = click.option("--owner", required=True, metavar="NAME", help="Whose runs they are.")
    store = click.option(
        "--store",
        required=True,
        metavar="URL",
        envvar="RINGFENCE_STORE",
        show_envvar=True,
        help="The application's store, as in sqlite:///runs.db.",
    )
    return store(owner(command))


@click.group()
def runs() -> None:
    """Read, approve, deny and cancel durable runs."""


@runs.command("list")
@_where
@click.option(
    "--status",
    type=click.Choice(("queued", "running", "waiting", "ended")),
    help="List only the runs with this status.",
)
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, 10**6),
    default=100,
    show_default=True,
    help="The most to list.",
)
def list_runs(store: str, owner: str, status: Any, limit: int) -> None:
    """List the owner's runs, newest first."""
    with _opened(store, owner) as (calls, ctx):
        found = calls.list(ctx, status=status, limit=limit)
    rows = [[_safe(text) for text in (r.id, _status(r), r.agent, _short(r.prompt))] for r in found]
    if not rows:
        click.echo(f"This owner has no {status + ' ' if status else ''}runs.", err=True)
        return
    rows.insert(0, ["RUN", "STATUS", "AGENT", "PROMPT"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _print("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if len(found) == limit:
        click.echo(f"These are the newest {limit:,}. To see any others, raise --limit.", err=True)


@runs.command()
@click.argument("run")
@_where
def show(run: str, store: str, owner: str) -> None:
    """Print a run's transcript, and the calls that wait for a decision."""
    with _opened(store, owner) as (calls, ctx):
        found = calls.get(ctx, run)
    pending = (
        _safe(f"pending {call.id}: {call.name} {json.dumps(call.arguments, ensure_ascii=False)}")
        for call in found.pending
    )
    _print([*found.transcript().split("\n"), *pending])


@runs.command()
@click.argument("run")
@click.argument("call")
@_where
def approve(run: str, call: str, store: str, owner: str) -> None:
    """Approve a pending call. `show` prints its id."""
    with _opened(store, owner) as (calls, ctx):
        _report("Approved. ", calls.decide(ctx, run, call, approve=True))


@runs.command()
@click.argument("run")
@click.argument("call")
@_where
@click.option("--reason", default="", help="Why. The model reads it.")
def deny(run: str, call: str, store: str, owner: str, reason: str) -> None:
    """Deny a pending call. `show` prints its id."""
    with _opened(store, owner) as (calls, ctx):
        _report("Denied. ", calls.decide(ctx, run, call, approve=False, reason=reason))


@runs.command()
@click.argument("run")
@_where
def cancel(run: str, store: str, owner: str) -> None:
    """End a run, wherever it is. One that has ended stays as it is."""
    with _opened(store, owner) as (calls, ctx):
        _report("", calls.cancel(ctx, run))


@contextmanager
def _opened(url: str, owner: str) -> Iterator[tuple[SyncRuns, RequestContext]]:
    from ringfence.context import RequestContext
    from ringfence.durable import DurableRuns
    from ringfence.store import open_store

    try:
        _check_exists(url)
        with side_channel(), RequestContext(owner=owner) as ctx, open_store(url) as store:
            yield DurableRuns(store, []).sync, ctx
    except RingfenceError as error:
        text = str(error).replace("Use run.pending[0].id", "`ringfence runs show` prints its calls")
        raise click.ClickException(_safe(" ".join(text.split()))) from None


def _check_exists(url: str) -> None:
    """Opening a store would make a database, or add tables to another program's."""
    import sqlite3

    if url == "memory:":
        raise UsageError("A store in memory has no runs here. Give the application's database.")
    if url.startswith("sqlite:///"):
        path = Path(os.path.expanduser(url.removeprefix("sqlite:///"))).absolute()
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
                database.execute("SELECT 1 FROM ringfence_schema")
        except sqlite3.Error as error:
            raise UsageError(
                f"{str(path)!r} is not a ringfence database ({error}). Check the path; an "
                "absolute one has four slashes, as in sqlite:////var/lib/runs.db."
            ) from None


def _status(run: DurableRun) -> str:
    return f"ended ({run.result.stop_reason})" if run.result else run.status


def _short(prompt: str) -> str:
    text = " ".join(prompt.split())
    return text if len(text) <= PROMPT_CHARS else f"{text[: PROMPT_CHARS - 3]}..."


def _report(done: str, run: DurableRun) -> None:
    _print([_safe(f"{done}{run.id}: {_status(run)}")])


def _safe(text: str) -> str:
    from ringfence.cli.output.console import one_line

    return one_line(text)


def _print(lines: Iterable[str]) -> None:
    from ringfence.cli.output.console import open_console

    stream = open_console().file
    stream.writelines(f"{line}\n" for line in lines)
    stream.flush()
