"""What `ringfence run` did: for people, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from itertools import groupby
from types import MappingProxyType

from rich.console import Console
from rich.text import Text

from ringfence import Usage
from ringfence._runtime.diff import Matcher
from ringfence.cli.edit.batch import Job
from ringfence.cli.files.text import words
from ringfence.cli.output.console import count, one_line, prose
from ringfence.cli.output.escape import printable

JSON_VERSION = 1
_LONG_LINE = 1000
_COLOURS = MappingProxyType(
    {
        "written": "green",
        "changed": "green",
        "unchanged": "dim",
        "skipped": "dim",
        "failed": "red",
        "cancelled": "yellow",
    }
)
_SIGNS = MappingProxyType({"-": "red", "+": "green", "@": "cyan", "\\": "dim", " ": ""})


def as_json(jobs: Sequence[Job], model: str, write: bool, seconds: float) -> str:
    """One object, in ASCII. Every key is always there."""
    files = [
        {
            "path": job.target.name,
            "status": job.status,
            "error": job.error,
            "notes": job.notes,
            "encoding": job.encoding,
            "diff": job.diff,
            "answer": job.answer,
            "stop_reason": job.stop_reason,
            "usage": asdict(job.usage),
            "seconds": round(job.seconds, 3),
        }
        for job in jobs
    ]
    head = {"version": JSON_VERSION, "model": model, "write": write, "files": files}
    return json.dumps(
        head | {"usage": asdict(_total(jobs)), "seconds": round(seconds, 3)}, indent=2
    )


def as_text(console: Console, jobs: Sequence[Job], model: str, seconds: float) -> Iterator[Text]:
    """Each file's diff and usage, then the totals and what to do next."""
    told: set[str] = set()
    for job in jobs:
        if job.status == "cancelled" and not job.stop_reason:
            continue  # It never started, and the totals say how many did not.
        yield Text.assemble(
            (one_line(job.target.name), "bold"), "  ", (job.status, _COLOURS[job.status])
        )
        yield from _diff(job.diff, console.is_terminal)
        if job.answer:
            yield from prose(console, job.answer, indent="  > ")
        for note in job.notes:
            yield from prose(console, note, "yellow", "  ")
        if job.error:
            # A server that is down fails every file with the same long message.
            repeated = job.model_error and job.error in told
            told.add(job.error)
            error = "The model failed, as above." if repeated else job.error
            yield from prose(console, error, _COLOURS[job.status], "  ")
        if job.usage.tokens or job.answer or job.diff:
            yield from prose(console, _spent(job.usage, job.seconds), "dim", "  ")
        yield Text()
    tally = Counter[str](job.status for job in jobs)
    parts = ", ".join(f"{tally[status]:,} {status}" for status in _COLOURS if tally[status])
    yield from prose(console, f"{count(len(jobs), 'file')}: {parts}", "bold")
    if len(jobs) > 1 and (total := _total(jobs)).tokens:
        yield from prose(console, _spent(total, seconds), "dim")
    if tally["changed"]:
        yield from prose(console, "Nothing was written. To save edits, run again with --write.")
    for advice in dict.fromkeys(filter(None, (_advice(job, model) for job in jobs))):
        yield from prose(console, advice)


def _advice(job: Job, model: str) -> str | None:
    """A model's error names the library's options. This names the command's."""
    if job.model_error is None:
        return None
    provider, _, name = model.partition(":")
    status = job.model_error.status
    if status == 429:
        return "To send fewer requests at once, lower --jobs."
    if provider == "ollama" and status == 404:
        return f"To get the model, run: ollama pull {name}"
    if provider == "ollama" and status is None:
        return "Start Ollama with `ollama serve`, or set OLLAMA_HOST. If it is slow, lower --jobs."
    if provider != "ollama" and status in (None, 401, 403, 404):
        prefix = provider.upper()
        return f"The key comes from {prefix}_API_KEY, and the address from {prefix}_BASE_URL."
    return None


def _total(jobs: Sequence[Job]) -> Usage:
    return Usage(*map(sum, zip(*(astuple(job.usage) for job in jobs), strict=True)))


def _spent(usage: Usage, seconds: float) -> str:
    return (
        f"{count(usage.turns, 'turn')}, {count(usage.tool_calls, 'tool call')}, "
        f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {seconds:.1f} s"
    )


def _diff(diff: str, terminal: bool) -> Iterator[Text]:
    lines = printable(diff).split("\n")[:-1]
    if not terminal:
        yield from map(Text, lines)
        return
    # The heading has named the file already.
    runs = [list(run) for _, run in groupby(lines[2:], key=lambda line: line[0])]
    for at, run in enumerate(runs):
        sign = run[0][0]
        facing = runs[at + 1 : at + 2] if sign == "-" else runs[at - 1 : at] if sign == "+" else []
        paired = facing and facing[0][0][0] in "+-" and len(facing[0]) == len(run)
        for line, other in zip(run, facing[0] if paired else run, strict=True):
            yield _marked(line, other, _SIGNS[sign])


def _marked(line: str, other: str, colour: str) -> Text:
    """A line, with the words that differ from `other` picked out and long dull parts left out."""
    text, mine = Text(line[0], colour), words(line[1:])
    changes = Matcher(mine, words(other[1:])).get_opcodes()
    for tag, start, stop, _, _ in changes:
        part = "".join(mine[start:stop])
        if tag == "equal" and len(part) > _LONG_LINE and (line != other or line[0] == " "):
            text.append(part[:80]).append(f"[{len(part) - 160:,} characters]", "dim")
            part = part[-80:]
        text.append(part, "" if tag == "equal" else "reverse")
    return text
