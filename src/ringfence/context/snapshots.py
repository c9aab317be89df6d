"""The snapshot format: a request as plain data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from ringfence._runtime.checks import check_limit
from ringfence.context.budget import CALLS, TOKENS, TURNS, Budget
from ringfence.errors import LimitError, UsageError

if TYPE_CHECKING:
    from ringfence.context.request import RequestContext

VERSION = 1
MAX_BYTES = 1 << 20
# Far below what any Python can parse, so that a worker opens whatever its sender made.
MAX_DEPTH = 100
_FIELDS = (
    *((name, str | None) for name in ("owner", "document", "model")),
    *((name, dict) for name in ("budget", "calls", "values", "shared")),
)


def dump(ctx: RequestContext) -> dict[str, Any]:
    if not isinstance(ctx.model, str | None):
        raise UsageError(
            "A snapshot cannot hold a Model object: its endpoint and key would be lost. Set "
            "ctx.model to a name such as 'openai:gpt-5-mini', or use ctx.child(model=None)."
        )
    meter = ctx._meter
    snapshot = {
        "version": VERSION,
        "owner": ctx.owner,
        "document": ctx.document,
        "model": ctx.model,
        "budget": {
            "max_turns": meter.left(TURNS),
            "max_tool_calls": meter.left(CALLS),
            "max_tokens": meter.left(TOKENS),
            "timeout": meter.deadline and max(meter.deadline - monotonic(), 0.0),
        },
        "calls": {name: n for name, n in meter.counts.copy().items() if isinstance(name, str)},
        **portable_values(ctx),
    }
    parse(snapshot)  # Fail in the sender, not later in a worker.
    return snapshot


def parse(snapshot: object) -> dict[str, Any]:
    """A checked copy of a snapshot, with its budget as a `Budget`."""
    fix = "Pass the dict that ctx.snapshot() returned."
    if not isinstance(snapshot, Mapping) or type(snapshot.get("version")) is not int:
        raise UsageError(f"This {type(snapshot).__name__} is not a snapshot. {fix}")
    if snapshot["version"] != VERSION:
        raise UsageError(
            f"The snapshot has format {snapshot['version']}, and this release reads format "
            f"{VERSION}. Upgrade ringfence here."
        )
    saved: dict[str, Any] = _copied("The snapshot", dict(snapshot))
    for name, kind in _FIELDS:
        if name not in saved or not isinstance(saved[name], kind):
            raise UsageError(f"The snapshot's {name} is missing or of the wrong type. {fix}")
    for name, count in saved["calls"].items():
        check_limit(f"The snapshot's count for {name!r:.40}", -1 if count is None else count)
    try:
        saved["budget"] = Budget(**saved["budget"])
    except TypeError:
        raise UsageError(f"The snapshot's budget has an unknown field. {fix}") from None
    return saved


def portable_values(ctx: RequestContext) -> dict[str, dict[str, Any]]:
    """Copies of the portable variables' values, as this task sees them."""
    with ctx._write_lock:
        shared = ctx._shared.copy()
        holder: Any = ctx
        while holder is not None:
            for var in holder._overridden:
                if var._shared and (override := var._overriding(ctx)):
                    shared[var._key] = override.value
            holder = holder._parent
        return {
            section: {k: _copied(k, v) for k, v in values.items() if isinstance(k, str)}
            for section, values in (("values", (ctx._made or {}) | ctx._seen()), ("shared", shared))
        }


def load_values(ctx: RequestContext, saved: Mapping[str, Any]) -> None:
    ctx._values.update(saved["values"])
    ctx._shared.update(saved["shared"])


def _copied(name: str, value: object) -> Any:
    try:
        text = json.dumps(value, allow_nan=False)
        if len(text) > MAX_BYTES:
            raise LimitError(f"{name} is over 1 MiB as JSON. Store the data, and carry its id.")
        copy = json.loads(text)
        if _too_deep(copy):
            raise RecursionError
        # JSON would turn a tuple into a list, or a number key into text, without a word.
        if copy == value:
            return copy
    except RecursionError:
        raise LimitError(f"{name} nests over {MAX_DEPTH} deep. Flatten it.") from None
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"{name} must travel as JSON, and would not arrive the same. Use only text, numbers, "
        "booleans, None, lists, and dicts with text keys."
    )


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nests:
            return False
        level = [item for nest in nests for item in nest]
    return True
