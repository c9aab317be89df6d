"""Reads of the current request, which a framework gives through a name and not an argument."""

import re

from ringfence.audit.facts import Call, Symbol, Use

_NAMES = frozenset({"request", "g", "current_user", "session", "websocket", "local", "form_dict"})
_FRAMEWORKS = re.compile(r"flask\w*|quart\w*|bottle|cherrypy|frappe")
_ASKS = re.compile(
    r"get_(http_(headers|request)|access_token|current_(user|request|tenant|org\w*|account))"
    r"|get_(jwt(_identity)?|language|locale)|Ask(User|File)Message|chat_input|file_uploader"
)
_OF_A_VISITOR = re.compile(r"session_state|query_params|\w+_input|text_area|selectbox|radio")


def asks(call: Call) -> bool:
    """Whether another package's function gives a part of the current request."""
    if call.targets or _ASKS.fullmatch(call.name):
        return not call.targets
    named = (root.in_full(ref) for root, ref in call.same if isinstance(root, Symbol))
    return bool(_OF_A_VISITOR.fullmatch(call.name)) and any("streamlit" in each for each in named)


def ambient(use: Use) -> str:
    """The name by which this reads the current request, if it does."""
    symbol, name = use.symbol, "".join(use.ref[:1])
    if symbol and symbol.kind == "external":
        visitors = symbol.name == "streamlit" and _OF_A_VISITOR.fullmatch(name)
        given = visitors or (name in _NAMES and _FRAMEWORKS.fullmatch(symbol.name))
        return f"{symbol.name}.{name}" if given else ""
    if symbol and symbol.kind != "module":
        return ""
    *package, imported = use.root.in_full((name,)) if isinstance(use.root, Symbol) else ("",)
    known = imported in _NAMES and any(map(_FRAMEWORKS.fullmatch, package))
    if imported == "connection" and use.ref[1:2] in (("tenant",), ("schema_name",)):
        return ".".join(use.ref[:2])
    return name if known or name in ("request", "current_user") else ""
