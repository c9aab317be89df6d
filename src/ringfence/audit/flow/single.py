"""Which variables a process has only one of, by how they are defined."""

from ringfence.audit.facts import READS, Symbol


def is_single(symbol: Symbol) -> bool:
    """Whether the way that it is defined shows that a process has only one of these."""
    owner = symbol.parent or symbol
    if "instance" in symbol.marks:
        made = owner.marks & {"called-early", "singleton"}
        return bool(made) and "called-late" not in owner.marks and "inherited" not in symbol.marks
    if "closure" in symbol.marks:
        return "app-factory" in owner.marks
    return (
        not is_local(owner)
        or "default" in symbol.marks
        or ("returned" in owner.marks and _keeps_on_itself(symbol))
    )


def _keeps_on_itself(symbol: Symbol) -> bool:
    """Whether it is an attribute of a decorator's wrapper, which the wrapper itself sets."""
    return any(use.scope is symbol.parent and use.op not in READS for use in symbol.uses[:20])


def is_local(symbol: Symbol) -> bool:
    """Whether it is a class or function that is made anew by each call of another."""
    inside = symbol.parent and symbol.parent.kind == "function"
    return bool(inside) and symbol.kind in ("class", "function")
