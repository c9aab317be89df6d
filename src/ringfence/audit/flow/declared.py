"""What a class declares once, and its framework hands to each instance with no copy."""

import re

from ringfence.audit.facts import SUPER, Call, Kind, Symbol, Value
from ringfence.audit.flow.calls import CallGraph

# Given a request, `get_NAME` returns the class's own NAME.
_GOT = re.compile(
    r"fieldsets|inlines|exclude|ordering|list_(display(_links)?|filter|select_related)"
    r"|((readonly|search|prepopulated|autocomplete)_)?fields|field_names"
)
_BUILT = ("actions", "form_list", "initial")  # Their getters make a new one.
_INHERITED = re.compile(
    r"_?(base|declared)_(fields|filters|columns)|_meta|Meta|extra_context|filter_backends"
    r"|(permission|authentication|throttle|renderer|parser)_classes|\w+_class"
)
# These are shared only under a base class of such a name.
_INHERITED_FROM = (
    ("groups", "Consumer"),
    ("initial", "View"),
    ("application", "Handler"),
    ("server", "RequestHandler"),
)
_KEPT_RESULTS = (("_meta", "get_field"), ("app", "openapi"))
_COPIES_DEFAULT = re.compile(r"(\w*_)?field|Field|PrivateAttr|Column|mapped_column|Dict|List|Set")


def by_getter(graph: CallGraph, call: Call) -> Symbol | None:
    """The shared object that a framework's own method gives, such as `get_fields`."""
    for root, ref in () if call.targets else call.same:
        name = call.name.removeprefix("get_")
        if ref[-2:] in _KEPT_RESULTS:
            return _guess(call.scope.module, ".".join(ref).lstrip("."), call.line, "object")
        if not (isinstance(root, Value) and root.kind == "self" and root.scope.parent):
            continue
        if ref[:1] == (SUPER,) and name not in _BUILT:
            found = graph.program.resolve(root, (name,))[0]
            if found and found.kind == "container" and "instance" not in found.marks:
                return found
            if found and found.kind == "value":
                return None  # It is a tuple.
        if ref[:-1] in ((), (SUPER,)) and name != call.name:
            if name.endswith("_class"):
                return _guess(root.scope.parent, name, call.line, "object")
            if call.arguments and _GOT.fullmatch(name):
                return _guess(root.scope.parent, name, call.line, "container")
    return None


def _guess(owner: Symbol, name: str, line: int, kind: Kind) -> Symbol:
    made = owner.add(name, kind, line)
    made.refs = [()]
    made.marks.update(["guessed", "bounded"])
    return owner.members.setdefault(f"<{name}>", made)


def by_attribute(graph: CallGraph, instance: Value, name: str) -> Symbol | None:
    """The field or descriptor whose mutable default an instance's attribute may be."""
    cls = graph.class_of((instance, ()))
    lineage = graph.program.lineage(cls) if cls else []
    field = next((each.members[name] for each in lineage if name in each.members), None)
    if not field or "mutable-default" not in field.marks or not field.refs:
        return None
    if _COPIES_DEFAULT.fullmatch("".join(field.refs[0][-1:])):
        return None
    replaced = (each.inner[name].uses[:50] for each in lineage if name in each.inner)
    if any(use.op in ("rebind", "reset") and not use.ref for uses in replaced for use in uses):
        return None
    field.marks.add("guessed")
    return field


def is_inherited(graph: CallGraph, symbol: Symbol) -> bool:
    """Whether an attribute that no class of the project sets is the same for all instances."""
    if symbol.short == "base_fields":  # A Django form copies only `fields`.
        return True
    if "inherited" not in symbol.marks or not symbol.parent:
        return False
    bases = list(graph.program.type_names(symbol.parent))
    return bool(_INHERITED.fullmatch(symbol.short)) or any(
        symbol.short == name and base.endswith(end)
        for name, end in _INHERITED_FROM
        for base in bases
    )
