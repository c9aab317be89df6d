"""A document's change as a unified diff."""

import json
from collections.abc import Iterator

from ringfence._runtime.diff import hunks


def unified(id: str, title: str, old: str | None, new: str | None) -> Iterator[str]:
    """The lines of one document's diff. `None` is a document that does not exist."""
    name = f"{id}\t{json.dumps(title, ensure_ascii=False)}"
    yield f"--- {'/dev/null' if old is None else name}\n"
    yield f"+++ {'/dev/null' if new is None else name}\n"
    yield from hunks(old or "", new or "")
