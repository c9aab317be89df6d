"""What `ringfence run` did: for people, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from types import MappingProxyType

from rich.console import Console
from rich.text import Text

from ringfence import Usage
from ringfence._runtime.diff import Matcher
from ringfence._runtime.escape import printable
from ringfence.cli.files.text import words
from ringfence.cli.output.console import count, one_line, prose
from ringfence.cli.record.values import Job, Order, usage_json

JSON_VERSION = 1
_LONG_LINE = 1000
_COLOURS = MappingProxyType(
    {
        "written": "green",
        "changed": "green",
        "undone": "green",
        "unchanged": "dim",
        "declined": "dim",
        "skipped": "dim",
        "failed": "red",
        "cancelled": "yellow",
        "writing": "yellow",
    }
)
_SIGNS = MappingProxyType({"-": "red", "+": "green", "@": "cyan", "\\": "dim", " ": ""})


def as_json(id: str | None, order: Order, jobs: Sequence[Job], seconds: float) -> str:
    """One object, in ASCII. Every key is always there."""
    files = [
        {
            "path": job.target.name,
            "status": job.status,
            "error": job.error,
            "problem": job.problem,
            "notes": job.notes,
            "encoding": job.encoding,
            "diff": job.diff,
            "answer": job.answer,
            "stop_reason": job.stop_reason,
            "usage": usage_json(job.usage),
            "seconds": round(job.seconds, 3),
        }
        for job in jobs
    ]
    head = {"version": JSON_VERSION, "id": id, "model": order.model, "write": order.write}
    tail = {"files": files, "usage": usage_json(_total(jobs)), "seconds": round(seconds, 3)}
    return json.dumps(head | tail, indent=2)


def as_text(
    console: Console, id: str | None, jobs: Sequence[Job], due: Sequence[Job], seconds: float
) -> Iterator[Text]:
    """The diff and usage of each file that was `due`, then the run's totals and what to do next."""
    told: set[str] = set()
    for job in due:
        if job.status == "cancelled" and not job.stop_reason:
            continue  # It never started, and the totals say how many did not.
        yield heading(job.target.name, job.status)
        yield from details(console, job)
        if job.error:
            # A server that is down fails every file with the same long message.
            repeated = job.stop_reason == "error" and job.error in told
            told.add(job.error)
            error = "The model failed, as above." if repeated else job.error
            yield from prose(console, error, _COLOURS[job.status], "  ")
        if job.usage.tokens or job.answer or job.diff:
            yield from prose(console, _spent(job.usage, job.seconds), "dim", "  ")
        yield Text()
    if not due:
        yield from prose(console, f"Run {id} has nothing left to finish.")
    tally = Counter[str](job.status for job in jobs)
    yield from prose(console, tallied(tally), "bold")
    if len(jobs) > 1 and due and (total := _total(jobs)).tokens:
        yield from prose(console, _spent(total, seconds), "dim")
    for advice in (*dict.fromkeys(job.advice for job in due if job.advice), *_next(id, tally)):
        yield from prose(console, advice)


def heading(name: str, status: str) -> Text:
    """The line that starts a file's part of a report."""
    return Text.assemble((one_line(name), "bold"), "  ", (status, _COLOURS[status]))


def details(console: Console, job: Job) -> Iterator[Text]:
    """A file's diff, the model's answer, and the notes."""
    yield from _diff(job.diff, console.is_terminal)
    if job.answer:
        yield from prose(console, job.answer, indent="  > ")
    for note in job.notes:
        yield from prose(console, note, "yellow", "  ")


def tallied(tally: Counter[str]) -> str:
    """As in "3 files: 2 written, 1 failed"."""
    parts = ", ".join(f"{tally[status]:,} {status}" for status in _COLOURS if tally[status])
    return f"{count(tally.total(), 'file')}: {parts}"


def gist(prompt: str) -> str:
    """The start of a prompt, on one line."""
    line = one_line(" ".join(prompt.split()))
    return line if len(line) <= 50 else f"{line[:47]}..."


def _next(id: str | None, tally: Counter[str]) -> Iterator[str]:
    if tally["changed"] and id is None:
        yield "Nothing was written. To save edits, run again with --write."
    if tally["changed"] and id:
        nothing = "" if tally["written"] else "Nothing was written. "
        yield f"{nothing}To save these edits: ringfence apply {id}"
    if tally["written"] and id:
        yield f"To take the edits back: ringfence undo {id}"
    if (tally["failed"] or tally["cancelled"]) and id:
        yield f"To try the unfinished files again: ringfence resume {id}"


def _total(jobs: Sequence[Job]) -> Usage:
    return sum((job.usage for job in jobs), Usage())


def _spent(usage: Usage, seconds: float) -> str:
    cost = "" if usage.cost is None else f"${usage.cost:,.{2 if usage.cost >= 1 else 4}f}, "
    return (
        f"{count(usage.turns, 'turn')}, {count(usage.tool_calls, 'tool call')}, "
        f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {cost}{seconds:.1f} s"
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
