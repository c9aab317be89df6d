"""Carries marks along a graph that is only built as far as it matters."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)
Mark = TypeVar("Mark", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Trail(Generic[Node, Mark]):
    """How a mark came to a node."""

    mark: Mark
    node: Node
    before: "Trail[Node, Mark] | None" = None

    def nodes(self) -> Iterator[Node]:
        """From this node back to the one that had the mark first."""
        trail: Trail[Node, Mark] | None = self
        while trail:
            yield trail.node
            trail = trail.before


def spread(
    wanted: Iterable[Node],
    expand: Callable[[Node], tuple[Mark | None, Iterable[Node]]],
    strength: Callable[[Mark], int],
    most: int = 1,
) -> dict[Node, list[Trail[Node, Mark]]]:
    """The strongest marks that reach each node, by the shortest way. The time is linear.

    Args:
        wanted: The nodes to ask about. Only what leads to them is looked at.
        expand: Gives a node's own mark, and the nodes that lead straight to it.
        strength: Ranks the marks.
        most: How many marks a node keeps.
    """
    pending = list(dict.fromkeys(wanted))
    known, onward = set(pending), defaultdict(list)
    starts: dict[int, deque[Trail[Node, Mark]]] = defaultdict(deque)
    for node in pending:
        mark, inputs = expand(node)
        if mark is not None:
            starts[strength(mark)].append(Trail(mark, node))
        for each in inputs:
            onward[each].append(node)
            if each not in known:
                known.add(each)
                pending.append(each)
    found: dict[Node, list[Trail[Node, Mark]]] = {}
    for _, queue in sorted(starts.items(), reverse=True):
        while queue:
            trail = queue.popleft()
            kept = found.setdefault(trail.node, [])
            if len(kept) < most and all(each.mark != trail.mark for each in kept):
                kept.append(trail)
                queue.extend(Trail(trail.mark, each, trail) for each in onward.get(trail.node, ()))
    return found
