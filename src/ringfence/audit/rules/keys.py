"""Whether a cache's key, or its value, is computed from who the caller is."""

import re
from collections.abc import Sequence

from ringfence.audit.facts import (
    ASKED,
    CONSTRUCTORS,
    PREFIX,
    Call,
    Source,
    Use,
    Value,
    Write,
    parameters_in,
    values_in,
)
from ringfence.audit.flow.ambient import ambient
from ringfence.audit.flow.calls import filling
from ringfence.audit.flow.phases import IDENTITY, PERSON, says_who

_QUERY = ASKED | {"GET", "args", "query_params"}
# These prove who a caller is, or say what it may see.
_SECRET = re.compile(
    r"(\w+_)?(secret|password|auth|headers|cookies|jwt|apikey|(access|secret)_key(_id)?|claims)"
    r"|(client|workspace|team)_id|org|organi[sz]ation|account|viewer|roles?|permissions"
)
_UNIQUE = re.compile(r"(key|id|hash|code|state)$")
# These change what an answer holds.
_NARROWS = re.compile(
    r"(\w+_)?(filters?|params|scopes?|schema|namespace|collection|model|context|history|prompt|id)"
)


def is_someone(parameter: Value) -> bool:
    name = parameter.name.lstrip("_")
    return says_who(parameter) or bool(IDENTITY.fullmatch(name) or _SECRET.fullmatch(name))


def omits_the_locale(write: Write) -> bool:
    left = parameters_in(write.inputs) - parameters_in(write.keys)
    return any(each.name in ("lang", "language", "locale", "timezone") for each in left)


def is_lossy(write: Write, is_a_cache: bool) -> bool:
    """Whether different callers, or those who ask for different things, can have the same key."""
    values = values_in(write.keys)
    if is_a_cache and any(each.name == PREFIX or _is_an_address(each) for each in values):
        return True
    used = {each for each in values if each.kind == "parameter"}
    if not used or any(_UNIQUE.search(each.name) for each in used) or says_whose(write.keys):
        return False
    left = (each for each in parameters_in(write.inputs) - used if each.scope is write.scope)
    if is_a_cache and any(type(root) is Call for root, _ in write.same):
        return any(map(_narrows, left))
    return any(PERSON.fullmatch(each.name) for each in left)


def _narrows(parameter: Value) -> bool:
    return (
        parameter.hint == ("*",)
        or bool(_NARROWS.fullmatch(parameter.name))
        or is_someone(parameter)
    )


def _is_an_address(value: Value) -> bool:
    """Python gives a dead request's `id()` to a later one."""
    return (
        value.kind == "call" and value.name == "id" and any(map(says_who, parameters_in([value])))
    )


def says_whose(sources: Sequence[Source], by_secret: bool = True) -> bool:
    """Whether they are computed from a caller's identity, and not only from what was asked for."""
    pending = list(sources)
    seen: set[Source] = set()
    for each in pending:
        if each in seen or len(seen) > 200:
            continue
        seen.add(each)
        if isinstance(each, Use):
            own = [each.symbol.short] if each.symbol and "instance" in each.symbol.marks else []
            names = (name.strip("_") for name in (*own, *each.ref[:3]))
            mine = isinstance(each.root, Value) or ambient(each)
            if mine and any(map(PERSON.fullmatch, names)):
                return True
        elif each.kind in ("parameter", "injected"):
            if is_someone(each) if by_secret else says_who(each):
                return True
        elif each.kind == "self":  # An object that is being built has all that it was given.
            pending += each.scope.parameters[1:] if each.scope.short in CONSTRUCTORS else ()
        elif not _is_a_query(each):
            pending += _through(each) if isinstance(each, Call) else each.inputs
    return False


def _through(call: Call) -> Sequence[Source]:
    """What a result is computed from. A helper that makes a key may drop or add the caller."""
    if len(call.targets) != 1 or not (helper := call.targets[0]).results or "key" not in call.name:
        return call.inputs
    used = (each for each in parameters_in(helper.results) if each.scope is helper)
    given = [source for each in used for one in filling(call, each) for source in one.inputs]
    found: list[Source] = list(helper.results)
    for each in found:
        found += each.inputs if isinstance(each, Value) and len(found) < 200 else ()
    return [*given, *(each for each in found if isinstance(each, Use))]


def _is_a_query(value: Value) -> bool:
    """Whether it is read from a request's address, under a name that is no one's identity."""
    asked = (ref[0] in _QUERY for root, ref in value.same[:1] if ref and root.kind == "parameter")
    # A client chooses its own idempotency key, so two may choose the same.
    return "idempoten" in value.name or (not IDENTITY.fullmatch(value.name) and any(asked))
