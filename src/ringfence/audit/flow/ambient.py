"""Reads of the current request, which a framework gives through a name and not an argument."""

import re

from ringfence.audit.facts import Symbol, Use

_NAMES = frozenset({"request", "g", "current_user", "session", "websocket", "local", "form_dict"})
_FRAMEWORKS = re.compile(r"flask\w*|quart\w*|bottle|cherrypy|frappe")


def ambient(use: Use) -> str:
    """The name by which this reads the current request, if it does."""
    symbol, name = use.symbol, "".join(use.ref[:1])
    if symbol and symbol.kind == "external":
        return (
            f"{symbol.name}.{name}" if name in _NAMES and _FRAMEWORKS.fullmatch(symbol.name) else ""
        )
    if symbol and symbol.kind != "module":
        return ""
    *package, imported = use.root.in_full((name,)) if isinstance(use.root, Symbol) else ("",)
    known = imported in _NAMES and any(map(_FRAMEWORKS.fullmatch, package))
    if imported == "connection" and use.ref[1:2] in (("tenant",), ("schema_name",)):
        return ".".join(use.ref[:2])
    return name if known or name in ("request", "current_user") else ""
