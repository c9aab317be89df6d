"""The list of kept runs."""

import time
from collections.abc import Iterator

from rich.text import Text

from ringfence.cli.edit import report
from ringfence.cli.output.console import one_line
from ringfence.cli.record import database, home
from ringfence.errors import StoreError


def lines() -> Iterator[Text]:
    """Each run, newest first: its id, time and prompt, and then its files and folder."""
    runs = home.runs()
    for run in runs:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started / 1e9))
        try:
            order, tally = database.summary(run.path, run.id)
            first = report.gist(order.prompt)
            second = f"{report.tallied(tally)}, in {order.folder}"
        except StoreError as error:
            first, second = "", str(error)
        yield Text.assemble((run.id, "bold"), f"  {when}  {first}".rstrip())
        yield Text(f"  {one_line(second)}", "dim")
    if not runs:
        yield Text('No runs are kept. Start one with: ringfence run "Fix the spelling" FILE...')
