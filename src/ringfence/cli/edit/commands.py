"""`ringfence run`."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

from ringfence.cli.output.escape import printable
from ringfence.errors import RingfenceError, UsageError

if TYPE_CHECKING:
    from ringfence.mcp import McpManager
    from ringfence.models import Model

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


@click.command(short_help="Run one agent loop for each file, all at once.")
@click.argument("prompt")
@click.argument("names", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--model",
    metavar="NAME",
    envvar="RINGFENCE_MODEL",
    show_envvar=True,
    help="ollama:NAME, openai:NAME, anthropic:NAME or openrouter:NAME.",
)
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    default=200,
    show_default=True,
    help="The most loops at once.",
)
@click.option("--write", is_flag=True, help="Save the edits. Without it, they are only shown.")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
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
    prompt: str,
    names: tuple[str, ...],
    model: str | None,
    jobs: int,
    write: bool,
    as_json: bool,
    mcp_config: str | None,
    encoding: str | None,
) -> None:
    """Run one agent loop for each file, all at once, and show what each changed.

    Each loop gets PROMPT, and can read and edit only its own file. FILE may also be a folder or a
    quoted pattern. Exits with 1 if any file failed.

    \b
    Example:
      ringfence run "Fix the spelling" notes/*.md --model ollama:qwen3 --write
    """
    import asyncio
    import time

    from ringfence.cli.edit import report
    from ringfence.cli.edit.batch import Batch, Job
    from ringfence.cli.edit.progress import Progress
    from ringfence.cli.files.targets import targets
    from ringfence.cli.output import console
    from ringfence.models import ModelSettings

    out, err = console.open_console(), console.open_console(stderr=True)
    started = time.monotonic()
    with _warnings_as_lines(), ExitStack() as stack:
        try:
            if not model:
                raise UsageError(f"No model was given. {_HOW_TO_GET_A_MODEL}")
            _check(prompt, encoding)
            work = [Job(target) for target in targets(names)]
            batch = Batch(
                prompt,
                _model(model),
                # Small local models edit better without sampling. Hosted ones may refuse this.
                settings=ModelSettings(temperature=0) if model.startswith("ollama:") else None,
                toolsets=[stack.enter_context(_servers(mcp_config, jobs))] if mcp_config else [],
                write=write,
                encoding=encoding and codecs.lookup(encoding).name,
            )
        except RingfenceError as error:
            raise click.UsageError(printable(str(error))) from None

        async def main() -> None:
            # A live display would garble a pager that reads the other stream.
            live = err.is_interactive and out.is_terminal
            loop = asyncio.get_running_loop()
            with (
                _on_interrupt(lambda: loop.call_soon_threadsafe(batch.stop)),
                Progress(err, work, model, live=live) as progress,
            ):
                await batch.run(work, jobs, progress.ended)

        asyncio.run(main())
        seconds = time.monotonic() - started
        if as_json:
            click.echo(report.as_json(work, model, write, seconds))
        else:
            console.show(out, report.as_text(out, work, model, seconds))
    sys.exit(int(any(job.status in ("failed", "cancelled") for job in work)))


def _check(prompt: str, encoding: str | None) -> None:
    if not prompt.strip() or os.path.isfile(prompt):
        raise UsageError('The prompt comes first, as in: ringfence run "Fix the spelling" FILE...')
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(f"{encoding!r} is not an encoding. Use a name such as cp1252.") from None


def _model(name: str) -> Model:
    """Made before any loop starts, so that a missing key is reported once."""
    from ringfence.models.names import ModelNames, check_name

    try:
        check_name(name)
    except UsageError:
        raise UsageError(f"{name!r:.80} is not a model name. {_HOW_TO_GET_A_MODEL}") from None
    try:
        return ModelNames().get(name)
    except UsageError as error:
        raise UsageError(str(error).replace(", or pass api_key=", "")) from None


def _servers(path: str, jobs: int) -> McpManager:
    from ringfence.mcp import McpManager

    return McpManager.from_file(path, max_connections=jobs)


@contextmanager
def _on_interrupt(stop: Callable[[], object]) -> Iterator[None]:
    """Turn Ctrl-C and its kin into an orderly stop, which can never break into a write."""
    import signal
    import threading

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop()))
        yield


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Show what any library logs as one safe line, without its traceback."""
    import logging

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            cause = f": {record.exc_info[1]}" if record.exc_info else ""
            text = " ".join(f"{record.getMessage()}{cause}".split())
            print(f"Warning: {printable(text)}", file=sys.stderr)

    handler = Lines(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
