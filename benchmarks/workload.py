"""Workload W: five typed tools, and three turns: read_doc(), two add(a, b) at once, the final text.

Every subject's model is a thin wrapper around `reply`. The final text repeats the prompt and the
tools' results, so a run that saw another's state gives a wrong output.
"""

import asyncio
from types import SimpleNamespace

TURNS = {
    0: (("read_doc", "{}"),),
    1: (("add", '{"a":1,"b":2}'), ("add", '{"a":3,"b":4}')),
}
# Set by the measurement: seconds for each turn, and a place to wait before the final text.
pace = SimpleNamespace(latency=0.0, hold=None)


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def search(query: str, limit: int = 5) -> str:
    """Search the documents."""
    return query


async def write_note(title: str, body: str) -> str:
    """Write a note."""
    return title


async def lookup(ids: list[int]) -> str:
    """Look up records."""
    return str(ids)


TOOLS = (add, search, write_note, lookup)  # Each subject adds its own read_doc.


async def reply(history):
    """From [(role, text)] to the final text, or to [(call id, tool name, arguments as JSON)]."""
    if pace.latency:
        await asyncio.sleep(pace.latency)
    said = [text for role, text in history if role in ("user", "tool")]
    results = len(said) - 1
    if calls := TURNS.get(results):
        return [(f"call_{results}_{n}", name, text) for n, (name, text) in enumerate(calls)]
    if pace.hold:
        await pace.hold()
    return "|".join(said)


async def checked(run, number):
    """One run of W, which must see its own prompt, its own document, both sums and nothing else."""
    prompt, document = f"ask-{number}", f"doc-{number}"
    output = await run(prompt, document)
    if output not in (f"{prompt}|{document}|3|7", f"{prompt}|{document}|7|3"):
        raise AssertionError(f"Run {number} gave {output!r}.")
