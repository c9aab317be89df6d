"""Counts that belong to one run, such as its retries, on an object that many runs use."""

from collections.abc import Callable, Iterator

from ringfence.audit.facts import Symbol
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules.notes import is_working
from ringfence.audit.rules.shapes import State


def per_run(analysis: Analysis, state_of: Callable[[Symbol], State]) -> Iterator[Finding]:
    """A total only grows. A count that a piece of work sets back is that work's own."""
    counted = (use.symbol for use in analysis.facts.uses if use.op == "count" and not use.ref)
    for symbol in dict.fromkeys(counted):
        if not symbol or "instance" not in symbol.marks or is_single(symbol):
            continue
        life = analysis.lifetimes.of_variable(symbol)
        if life + analysis.lifetimes.is_a_service(symbol.parent or symbol) < Life.LIKELY:
            continue
        state = state_of(symbol)
        writes = [use for use in state.writes if use.scope in analysis.phases.serving]
        resets = [use for use in writes if use.op == "reset" and is_working(use.scope)]
        readers = analysis.readers.of(symbol, ())
        if resets and readers and not all(map(state.is_locked, writes)):
            weight = 3 + 2 * any("async" in use.scope.marks for use in resets)
            yield finding("shared-instance", "medium", symbol.name, symbol, writes, readers, weight)
