"""Streamlit runs a script for each visitor, all in one process, so its top level is a request."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ringfence.audit.facts import Call, Ref, Source, Symbol, Use, Write, values_in
from ringfence.audit.finding import Finding, Step, finding, place
from ringfence.audit.flow.analysis import Analysis

_OF_A_VISITOR = re.compile(r"session_state|query_params|\w+_input|text_area|selectbox|radio")


def typed_in(analysis: Analysis) -> Iterator[Finding]:
    """What one visitor enters, put in the environment or in a library's settings."""
    for write in analysis.facts.uses:
        symbol, scope = write.symbol, write.scope
        if not (isinstance(write, Write) and symbol and "outside" in symbol.marks):
            continue
        inner = (each for value in values_in(write.inputs) for each in value.inputs)
        sources = filter(_is_a_visitors, (*write.inputs, *inner))
        source = min(sources, key=lambda each: each.line, default=None)
        if source and "test" not in scope.module.marks and not _is_a_visitors(write):
            rule = "shared-container" if write.ref else "global-rebound"
            flow = (
                Step("source", "comes from one visitor's Streamlit session", place(source)),
                Step("kept", f"kept in {symbol.name} by {scope.name}", place(write)),
            )
            yield replace(finding(rule, "high", symbol.name, symbol, [write], [], 6), flow=flow)


def _is_a_visitors(source: Source) -> bool:
    names: list[Ref] = []
    if isinstance(source, Call):
        names = [root.in_full(ref)[1:] for root, ref in source.same if isinstance(root, Symbol)]
    elif isinstance(source, Use) and (symbol := source.symbol):
        # A variable of the script stands for the call that made it.
        made = (symbol.module.in_full(ref)[1:] for ref in symbol.refs)
        names = [(*symbol.name.split("."), *source.ref), *made]
    elif isinstance(source, Use) and isinstance(source.root, Symbol):
        names = [source.root.in_full(source.ref)[1:]]
    return any(
        name[:1] == ("streamlit",) and any(map(_OF_A_VISITOR.fullmatch, name)) for name in names
    )
