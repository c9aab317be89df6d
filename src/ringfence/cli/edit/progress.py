"""Shows the loops at work: live on a terminal, and as one line for each file elsewhere."""

import time
from collections.abc import Sequence
from typing import Self

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ringfence.cli.output.console import one_line, show
from ringfence.cli.record.values import Job


class Progress:
    """A context manager. It writes to `console`, and leaves nothing on a live screen."""

    def __init__(self, console: Console, jobs: Sequence[Job], model: str, *, live: bool) -> None:
        self._console, self._jobs, self._model = console, jobs, model
        self._ended, self._started = 0, time.monotonic()
        self._spinner = Spinner("line" if console.options.ascii_only else "dots", style="cyan")
        self._live = None
        if live:
            self._live = Live(console=console, get_renderable=self._frame, transient=True)
            self._live.refresh_per_second = 10

    def __enter__(self) -> Self:
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live:
            self._live.stop()

    def ended(self, job: Job) -> None:
        """Count one more file as finished."""
        self._ended += 1
        if not self._live:
            line = f"[{self._ended}/{len(self._jobs)}] {one_line(job.target.name)}: {job.status}"
            show(self._console, [Text(line)])

    def _frame(self) -> Group:
        # The drawing thread calls this, so each job's state is read only once.
        busy = [(job.target.name, doing) for job in self._jobs if (doing := job.doing)]
        width, height = self._console.size
        shown = busy[: max(min(height - 3, 12), 0)]
        rows = Table.grid(padding=(0, 1))
        mark = self._spinner.render(time.monotonic())
        for name, doing in shown:
            name, most = one_line(name), max(width // 2, 8)
            if cell_len(name) > most:  # The end of a path says the most.
                name = "..." + set_cell_size(name[::-1], most - 3)[::-1]
            state = set_cell_size(one_line(doing), max(width - most - 3, 1)).rstrip()
            rows.add_row(mark, Text(name, no_wrap=True), Text(state, "dim", no_wrap=True))
        head = f"{self._ended:,}/{len(self._jobs):,} done, {len(busy):,} running"
        more = f"  {time.monotonic() - self._started:.0f} s  {self._model}"
        title = Text.assemble((head, "bold"), (more, "dim"), no_wrap=True, overflow="crop")
        hidden = len(busy) - len(shown)
        return Group(title, rows, *([Text(f"  and {hidden:,} more", "dim")] if hidden else []))
