"""JSON schemas, in the forms that servers take. None of these changes what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from ringfence.models.formats.wire import dump

Schema = dict[str, Any]
_MOST_NODES, _MOST_DEPTH, _MOST_UNIONS = 5000, 10, 16
_STRICT_KEYS = frozenset(
    ("type", "properties", "items", "anyOf", "enum", "const", "title", "description")
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


class _Unfit(Exception):
    pass


def for_tool(parameters: Mapping[str, Any], *, inline: bool) -> Schema:
    """A tool's schema. Ollama, and the templates of many open models, cannot follow a `$ref`."""
    schema = {"type": "object", "properties": {}, **parameters}
    text = dump(schema)  # A tenth of the cost of a walk, which most schemas do not need.
    if inline and b'"$ref"' in text:
        schema = _inlined(schema)
    return _with_items(schema) if b'"array"' in text else schema


def for_ollama(schema: Any) -> Schema:
    """Ollama keeps only a few keywords of a property, so others are said with those."""
    if not isinstance(schema, Mapping):
        return {}
    node = _each(schema, for_ollama)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    for branch in _listed(node.pop("allOf", ())):
        node = {**branch, **node}
    return node


def for_output(schema: Mapping[str, Any] | None) -> Schema | None:
    """The form that a vendor can hold a model to, or `None` if this schema has none.

    It is looser about lengths and ranges, which the loop checks, and requires every field.
    """
    with suppress(_Unfit, RecursionError):
        if schema is not None:
            strict = _strict(_inlined(schema), 0)
            if strict.get("type") == "object" and dump(strict).count(b'"anyOf"') <= _MOST_UNIONS:
                return strict
    return None


def _each(schema: Mapping[str, Any], change: Callable[[Any], Any]) -> Schema:
    """A copy, with `change` applied to each schema directly inside it."""
    node = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            node[key] = {name: change(inner) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list | tuple):
            node[key] = [*map(change, value)]
        elif key in ("items", "additionalProperties") and isinstance(value, Mapping):
            node[key] = change(value)
    return node


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _with_items(schema: Any) -> Any:
    """OpenAI refuses an array with no `items`, which is how pydantic writes a tuple."""
    if not isinstance(schema, Mapping):
        return schema
    node = _each(schema, _with_items)
    kind = node.get("type")
    if "array" in (kind if isinstance(kind, list) else [kind]) and not node.get("items"):
        kinds = list({dump(item): item for item in _listed(node.get("prefixItems"))}.values())
        node["items"] = {"anyOf": kinds} if len(kinds) > 1 else kinds[0] if kinds else {}
    return node


def _inlined(root: Mapping[str, Any]) -> Schema:
    """Each definition where it is used. One that holds itself, or is too large, stays a `$ref`."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    kept: list[str] = []
    nodes: Iterator[int] = count()

    def expand(node: Any, trail: tuple[str, ...]) -> Any:
        if not isinstance(node, Mapping):
            return node
        number = next(nodes)
        if isinstance(ref := node.get("$ref"), str):
            group, _, name = ref.removeprefix("#/").partition("/")
            known = definitions.get(group)
            found = known.get(name) if isinstance(known, Mapping) else None
            if isinstance(found, Mapping) and ref not in trail and number < _MOST_NODES:
                rest = {key: value for key, value in node.items() if key != "$ref"}
                return expand({**found, **rest}, (*trail, ref))
            kept.append(ref)
        return _each(node, lambda inner: expand(inner, trail))

    whole: Schema = expand({k: v for k, v in root.items() if k not in definitions}, ())
    return whole | definitions if kept else whole


def _strict(schema: Any, depth: int) -> Schema:
    if not isinstance(schema, Mapping) or depth > _MOST_DEPTH:
        raise _Unfit
    kept = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
    kind = kept.get("type")
    fields = kept.get("properties") if isinstance(kept.get("properties"), Mapping) else None
    if (
        kept.keys() & {"$ref", "allOf", "prefixItems"}
        or not kept.keys() & {"type", "anyOf", "enum", "const"}
        or (kind == "array" and "items" not in kept)
        or (kind == "object" and (kept.get("additionalProperties") or not fields))
    ):
        raise _Unfit
    kept = {k: v for k, v in kept.items() if k in _STRICT_KEYS or (k == "format" and v in _FORMATS)}
    node = _each(kept, lambda inner: _strict(inner, depth + (kind in ("object", "array"))))
    if kind == "object":
        node |= {"required": list(node["properties"]), "additionalProperties": False}
    return node
