"""Mutable defaults, which are made once and given to everyone who brings no value."""

import re
from collections.abc import Iterator

from ringfence.audit.facts import EACH, ITEMS, WRAP, Symbol, Write
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.rules.shapes import State

_OF_A_CALLER = re.compile(r"(^|_)(id|uuid|nonce|state)$")


def of_a_context(analysis: Analysis, state: State, handed: list[Write]) -> Iterator[Finding]:
    symbol = state.symbol
    writes = [use for use in state.writes if ITEMS.intersection(use.ref)] + handed
    if "ContextVar" in analysis.program.type_names(symbol) and (
        writes or "mutable-default" in symbol.marks
    ):
        severity = "high" if writes else "low"
        yield finding(
            "contextvar-default", severity, symbol.name, symbol, writes, state.reads, weight=4
        )


def handed_out(analysis: Analysis) -> Iterator[Finding]:
    """An empty default argument that is stored where others will fill it."""
    for use in analysis.facts.uses:
        if isinstance(use, Write) and use.symbol and use.scope in analysis.phases.serving:
            for root, ref in use.same:
                if (
                    isinstance(root, Symbol)
                    and ref in ((), (WRAP,))
                    and root.marks >= {"default", "blank"}
                ):
                    private = not use.ref and use.symbol.short[0] == "_"
                    if not private and not analysis.aliases.is_unused_default(root):
                        yield finding(
                            "shared-container", "medium", root.name, root, [use], [], weight=1
                        )


def copied(analysis: Analysis) -> Iterator[Finding]:
    """A template's empty containers are there to be filled, and its shallow copies share them."""
    writes = (use for use in analysis.facts.uses if type(use) is Write and use.symbol)
    for use in writes:
        for root, ref in use.same if use.scope in analysis.phases.serving else ():
            if ref[-2:] == (EACH, WRAP) or (type(root) is Symbol and use.keys):
                table, rest = analysis.program.resolve(root, ref)
                shared = table and "template" in table.marks and "instance" not in table.marks
                if table and shared and rest in ((), (EACH, WRAP)) and table is not use.symbol:
                    yield finding("shared-container", "medium", table.name, table, [use], [], 3)


def made_once(analysis: Analysis) -> Iterator[Finding]:
    """A new id as a default is computed once, so all who bring none have the same one."""
    for owner in (*analysis.facts.classes, *analysis.facts.functions):
        for each in owner.members.values():
            default = "new-id" in each.marks and each.marks & {"annotated", "default"}
            if default and "test" not in owner.module.marks and _OF_A_CALLER.search(each.short):
                yield finding("shared-container", "medium", each.name, each, [], [], weight=3)
