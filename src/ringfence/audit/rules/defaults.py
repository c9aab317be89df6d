"""Mutable defaults, which are made once and given to everyone who brings no value."""

import re
from collections.abc import Iterator

from ringfence.audit.facts import EACH, ITEMS, WRAP, Ref, Symbol, Write
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules.shapes import State

_OF_A_CALLER = re.compile(r"(^|_)(id|uuid|nonce|state)$")


def of_a_context(analysis: Analysis, state: State, handed: list[Write]) -> Iterator[Finding]:
    symbol = state.symbol
    writes = [use for use in state.writes if ITEMS.intersection(use.ref)] + handed
    if "ContextVar" not in analysis.program.type_names(symbol):
        return
    made = analysis.program.find(symbol, symbol.default)
    classes = analysis.program.lineage(made) if made else []
    changes = any(map(analysis.lifetimes.changing, classes))  # Its own methods change it.
    holds = any(each.kind == "container" for cls in classes for each in cls.inner.values())
    if writes or changes or holds or "mutable-default" in symbol.marks:
        rule, severity = "contextvar-default", "high" if writes else "medium" if changes else "low"
        yield finding(rule, severity, symbol.name, symbol, writes, state.reads, weight=4)


def handed_out(analysis: Analysis) -> Iterator[Finding]:
    """A shared container that goes, with no full copy, to code that will take it for its own."""
    serving, resolve = analysis.phases.serving, analysis.program.resolve
    for use in analysis.facts.uses:
        if type(use) is Write and use.symbol and use.scope in serving:
            for table, rest in (resolve(*each) for each in use.same):
                if (
                    table
                    and table is not use.symbol
                    and _is_to_be_filled(analysis, use, table, rest)
                ):
                    yield finding("shared-container", "medium", table.name, table, [use], [], 3)
    for call in analysis.facts.calls:
        # A function that is only known at run time, such as a user's hook, may change it.
        hook = any(to.kind != "call" and ref[-1:] == (EACH,) for to, ref in call.same)
        given = (same for each in call.arguments for same in each.same) if hook else ()
        for table, rest in (resolve(*each) for each in given if call.scope in serving):
            if table and not rest and table.kind == "container" and is_single(table):
                yield finding("shared-container", "medium", table.name, table, [call], [], 3)


def _is_to_be_filled(analysis: Analysis, use: Write, table: Symbol, rest: Ref) -> bool:
    """Whether it is an empty default argument, or a template that has empty containers in it."""
    if table.marks >= {"default", "blank"} and rest in ((), (WRAP,)):
        private = not use.ref and use.symbol and use.symbol.short[0] == "_"
        return not (private or analysis.aliases.is_unused_default(table))
    kept = rest == (EACH, WRAP) or (not rest and bool(use.keys))
    return kept and "template" in table.marks and "instance" not in table.marks


def made_once(analysis: Analysis) -> Iterator[Finding]:
    """A new id as a default is computed once, so all who bring none have the same one."""
    for owner in (*analysis.facts.classes, *analysis.facts.functions):
        for each in owner.members.values():
            default = "new-id" in each.marks and each.marks & {"annotated", "default"}
            if default and "test" not in owner.module.marks and _OF_A_CALLER.search(each.short):
                yield finding("shared-container", "medium", each.name, each, [], [], weight=3)
