"""Sets up a new or resumed run, carries it out, and reports it."""

import asyncio
import codecs
import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from dataclasses import replace
from typing import Any

import click

from ringfence.cli.edit import limits, problems, report
from ringfence.cli.edit.batch import Batch
from ringfence.cli.edit.loop import Editor
from ringfence.cli.edit.progress import Progress
from ringfence.cli.edit.signals import on_interrupt
from ringfence.cli.files import disk
from ringfence.cli.files.targets import targets
from ringfence.cli.output.console import open_console, show
from ringfence.cli.record import home
from ringfence.cli.record.database import Record
from ringfence.cli.record.values import Job, Order
from ringfence.errors import RingfenceError, UsageError
from ringfence.models import Model
from ringfence.models.names import ModelNames, check_name
from ringfence.models.prices import require_price

_HOW_TO_GET_A_MODEL = """Pass --model NAME, or set RINGFENCE_MODEL.

On this machine, with no key: install Ollama (https://ollama.com), then
  ollama pull qwen3
  ringfence run ... --model ollama:qwen3

With a key:
  --model openai:NAME      and OPENAI_API_KEY
  --model anthropic:NAME   and ANTHROPIC_API_KEY
  --model openrouter:NAME  and OPENROUTER_API_KEY

For llama.cpp, vLLM and the like: --model openai:NAME and OPENAI_BASE_URL.
To see ringfence work with no model: ringfence demo"""
_NO_PRICE = (
    "--max-cost needs the model's price, which is not known. "
    "Install ringfence[prices], which knows those of hosted models, or leave out --max-cost."
)


class Session(ExitStack):
    """One `run` or `resume`. Both return whether every file ended well."""

    def __init__(self, *, as_json: bool, quiet: bool) -> None:
        super().__init__()
        self._as_json, self._quiet, self._started = as_json, quiet, time.monotonic()

    def run(self, names: Sequence[str], *, keep: bool, **options: Any) -> bool:
        """Start on these files."""
        order = _checked(Order(folder=home.current_folder(), **options))
        jobs = [Job(*each) for each in enumerate(targets(names, home.root()))]
        editor, at_once = self._equip(order)
        record = None
        try:
            record = self.enter_context(home.begin(order, jobs)) if keep else None
        except RingfenceError as error:
            logging.getLogger("ringfence.cli").warning(
                f"{error} This run goes on, but cannot be applied, resumed or undone. "
                "Set RINGFENCE_HOME to another folder, or pass --no-record."
            )
        self._work(order, editor, at_once, record, jobs)
        return self._report(order, record, jobs, jobs)

    def resume(self, id: str | None, **changes: Any) -> bool:
        """Go on with the files that a run did not finish."""
        record = self.enter_context(home.take(id))
        order = replace(record.order, **{k: v for k, v in changes.items() if v is not None})
        jobs = record.jobs()
        if due := [job for job in jobs if job.status in ("failed", "cancelled", "writing")]:
            try:
                self.enter_context(chdir(order.folder))  # Names and MCP servers depend on it.
            except OSError as error:
                problem = f"Cannot enter {order.folder}: {error.strerror}. Start a new run."
                raise UsageError(problem) from None
            self._work(order, *self._equip(order), record, due)
        return self._report(order, record, jobs, due)

    def _equip(self, order: Order) -> tuple[Editor, int]:
        """Before any loop starts, so that a missing key is reported once."""
        model = _model(order.model)
        if order.max_cost is not None:
            try:
                require_price(model)
            except UsageError:
                raise UsageError(_NO_PRICE) from None
        if order.mcp_config is None:
            return Editor(order, model, []), limits.fitted(order.jobs, shared=0, each=0)
        from ringfence.mcp import McpManager
        from ringfence.mcp.client import config

        servers = config.read(order.mcp_config)
        entries = config.parse(servers).servers.values()
        each = sum(entry.per_request for entry in entries)
        at_once = limits.fitted(order.jobs, shared=len(entries) - each, each=each)
        manager = self.enter_context(McpManager(servers, max_connections=at_once))
        return Editor(order, model, [manager]), at_once

    def _work(
        self, order: Order, editor: Editor, at_once: int, record: Record | None, jobs: list[Job]
    ) -> None:
        for folder in {os.path.dirname(os.path.realpath(job.target.name)) for job in jobs}:
            disk.clear_spares(folder)
        err = open_console(stderr=True)
        # A live display would garble a pager that reads the other stream.
        live = err.is_interactive and open_console().is_terminal and not self._quiet

        async def main() -> None:
            loop = asyncio.get_running_loop()
            with (
                on_interrupt(lambda: loop.call_soon_threadsafe(editor.stop)),
                Progress(err, jobs, order.model, live=live) as progress,
            ):
                ended = (lambda _: None) if self._quiet else progress.ended
                await Batch(order, editor, record).run(jobs, at_once, ended)

        asyncio.run(main())

    def _report(self, order: Order, record: Record | None, jobs: list[Job], due: list[Job]) -> bool:
        run, seconds = record.id if record else None, time.monotonic() - self._started
        self.close()  # A pager may keep the report waiting, and must not keep the run locked.
        for job in jobs:
            job.status = "cancelled" if job.status == "writing" else job.status
        if self._as_json:
            click.echo(report.as_json(run, order, jobs, seconds))
        else:
            out = open_console()
            show(out, report.as_text(out, run, jobs, due, seconds))
        return not any(job.status in ("failed", "cancelled") for job in jobs)


def _checked(order: Order) -> Order:
    if not order.model:
        raise UsageError(f"No model was given. {_HOW_TO_GET_A_MODEL}")
    if not order.prompt.strip() or os.path.isfile(order.prompt):
        raise UsageError('The prompt comes first, as in: ringfence run "Fix the spelling" FILE...')
    try:
        "a".encode(order.encoding or "utf-8")
    except (LookupError, ValueError):
        problem = f"{order.encoding!r} is not an encoding. Use a name such as cp1252."
        raise UsageError(problem) from None
    return replace(order, encoding=order.encoding and codecs.lookup(order.encoding).name)


def _model(name: str) -> Model:
    try:
        check_name(name)
    except UsageError:
        raise UsageError(f"{name!r:.80} is not a model name. {_HOW_TO_GET_A_MODEL}") from None
    try:
        return ModelNames().get(name)
    except UsageError as error:
        raise UsageError(problems.without_arguments(str(error))) from None
