"""The snapshot format: a request as plain data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ringfence._runtime.checks import check_limit
from ringfence.context.amounts import Budget
from ringfence.context.state import ContextState
from ringfence.context.variables import active_document, active_model
from ringfence.errors import LimitError, UsageError

# Format 2 adds `max_cost` and `quota`. It is written only if one is in use, so that a worker that
# cannot keep such a limit refuses the request, and opens every other.
VERSIONS = (1, 2)
MAX_BYTES = 1 << 20
# Far below what any Python can parse, so that a worker opens whatever its sender made.
MAX_DEPTH = 100
_FIELDS = (
    *((name, str | None) for name in ("owner", "document", "model")),
    *((name, dict) for name in ("budget", "calls", "values", "shared")),
)


def dump(ctx: ContextState, *, strict: bool = True) -> dict[str, Any]:
    """Unless it is `strict`, it leaves a `Model` object out, and checks each value only alone."""
    seen = ctx._seen()
    named = isinstance(seen.get(active_model), str | None)
    if strict and not named:
        raise UsageError(
            "A snapshot cannot hold a Model object: its endpoint and key would be lost. Set "
            "ctx.model to a name such as 'ollama:qwen3', or use ctx.child(model=None)."
        )
    meter, left = ctx._meter, ctx._meter.remaining()
    snapshot: dict[str, Any] = {
        "version": 1,
        "owner": ctx._owner,
        "document": seen.get(active_document),
        "model": seen.get(active_model) if named else None,
        "budget": {field.name: getattr(left, field.name) for field in fields(left)},
        "calls": {name: n for name, n in meter.counts.copy().items() if isinstance(name, str)},
        **portable_values(ctx),
    }
    if meter.limits_cost() or ctx._quota is not None:
        snapshot |= {"version": 2, "quota": ctx._quota is not None}
    else:
        del snapshot["budget"]["max_cost"]
    if strict:
        parse(snapshot)  # Fail in the sender, not later in a worker.
    return snapshot


def parse(snapshot: object) -> dict[str, Any]:
    """A checked copy of a snapshot, with its budget as a `Budget`."""
    fix = "Pass the dict that ctx.snapshot() returned."
    if not isinstance(snapshot, Mapping) or type(snapshot.get("version")) is not int:
        raise UsageError(f"This {type(snapshot).__name__} is not a snapshot. {fix}")
    if snapshot["version"] not in VERSIONS:
        raise UsageError(
            f"The snapshot has format {snapshot['version']}, and this release reads formats "
            "1 and 2. Upgrade ringfence here."
        )
    saved: dict[str, Any] = _copied("The snapshot", dict(snapshot))
    for name, kind in _FIELDS:
        if name not in saved or not isinstance(saved[name], kind):
            raise UsageError(f"The snapshot's {name} is missing or of the wrong type. {fix}")
    made = saved.get("made", [])
    if not (isinstance(made, list) and all(name in list(saved["values"]) for name in made)):
        raise UsageError(f"The snapshot's list of made values is damaged. {fix}")
    if saved["version"] == 2 and not isinstance(saved.get("quota"), bool):
        raise UsageError(f"The snapshot's quota is missing or of the wrong type. {fix}")
    for name, count in saved["calls"].items():
        check_limit(f"The snapshot's count for {name!r:.40}", count, required=True)
    try:
        saved["budget"] = Budget(**saved["budget"])
    except TypeError:
        raise UsageError(f"The snapshot's budget has an unknown field. {fix}") from None
    return saved


def portable_values(ctx: ContextState) -> dict[str, Any]:
    """Copies of the portable variables' values, as this task sees them."""
    with ctx._write_lock:
        values, shared, made = _portable(ctx)
        saved: dict[str, Any] = {
            section: {name: _copied(name, value) for name, value in found.items()}
            for section, found in (("values", made | values), ("shared", shared))
        }
    # A child inherits what was set, but makes its own where a factory made the value. A reader that
    # does not know this key passes over it.
    if names := [name for name in made if name not in values]:
        saved["made"] = names
    return saved


def _portable(ctx: ContextState) -> list[dict[str, Any]]:
    shared = dict((ctx._root or ctx)._shared)
    holder: Any = ctx
    while holder is not None:
        for var in holder._overridden:
            if var._shared and (override := var._overriding(ctx)):
                shared[var._key] = override.value
        holder = holder._parent
    return [
        {key: value for key, value in found.items() if isinstance(key, str)}
        for found in (ctx._seen(), shared, ctx._made)
    ]


def load_values(ctx: ContextState, saved: Mapping[str, Any]) -> None:
    ctx._values.update(saved["values"])
    ctx._shared = {**ctx._shared, **saved["shared"]}
    ctx._made = {name: ctx._values.pop(name) for name in set(saved.get("made", ()))}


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
