"""What a benchmark run has found, and how a figure is taken and written."""

import json
from dataclasses import dataclass, field
from statistics import median


def in_turns(rounds, measurements):
    """Take each measurement once a round, so that a slow spell hits them all. Give the medians."""
    taken = [{name: measure() for name, measure in measurements.items()} for _ in range(rounds)]
    return {name: median(each[name] for each in taken) for name in measurements}


def digits(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{digits(seconds / size)} {unit}"
    return f"{digits(seconds * 1e9)} ns"


def size(count):
    return f"{digits(count / 1024)} KiB"


COLUMNS = {
    "cpu": ("CPU per run", duration),
    "http": ("CPU per run, streamed over HTTP", duration),
    "at_once": ("1,000 runs at once", duration),
    "memory": ("Memory per waiting run", size),
    "imports": ("Import and one tool", duration),
}


@dataclass
class Figures:
    columns: dict = field(default_factory=dict)  # A key of COLUMNS -> subject -> figure.
    versions: dict = field(default_factory=dict)
    targets: list = field(default_factory=list)
    others: list = field(default_factory=list)

    def target(self, measure, goal, figure, met):
        self.targets.append((measure, goal, figure, "met" if met else "**missed**"))
        print(f"{'met' if met else 'MISSED':7}{measure}: {figure}; target: {goal}", flush=True)

    def ratio(self, measure, ours, theirs, limit, base, *, show=None):
        """A target that ours is at most `limit` times theirs."""
        figure = f"{ours / theirs:#.3g}×"
        if show:
            figure += f" ({show(ours)} against {show(theirs)})"
        self.target(measure, f"at most {limit:g}× {base}", figure, ours / theirs <= limit)

    def other(self, measure, figure):
        self.others.append((measure, figure))
        print(f"{'':7}{measure}: {figure}", flush=True)


def emit(measure, goal, figure, met):
    """How a benchmark that runs in a process of its own reports one target."""
    print(json.dumps({"measure": measure, "goal": goal, "figure": figure, "met": met}), flush=True)
