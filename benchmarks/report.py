"""Writing a run's figures into docs/performance.md and the README, and drawing its chart."""

import os
import platform
import re
from pathlib import Path

import psutil
from figures import COLUMNS
from processes import PEERS

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
TITLE = "The cost of workload W on ringfence, a bare loop and five frameworks"
# The chart has its own background: a page's theme need not be the one that the browser prefers.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title, text.ringfence { font-weight: 700 } .title { font-size: 14px } .note { fill: #59636e }
rect { fill: #9aa5b1 } rect[class$=floor] { fill: #4b5563 } rect.ringfence { fill: #0b7bd6 }
rect.card { fill: #fff; stroke: #d1d9e0 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 } rect.card { fill: #151b23; stroke: #3d444d }
  rect { fill: #636e7b } rect[class$=floor] { fill: #c5ccd3 } rect.ringfence { fill: #4cb2ff }
}
"""


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}; load average {os.getloadavg()[0]:.1f} at the start"
    )


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def comparison(figures):
    keys = [key for key in COLUMNS if key in figures.columns]
    rows = []
    for name in dict.fromkeys(name for key in keys for name in figures.columns[key]):
        label = f"{name.replace('_', '-')} {figures.versions.get(name, '')}".strip()
        values = ((COLUMNS[key][1], figures.columns[key].get(name)) for key in keys)
        rows.append([label, *("" if value is None else show(value) for show, value in values)])
    return table(["", *(COLUMNS[key][0] for key in keys)], rows)


def panel(key, column, left, top):
    title, show = COLUMNS[key]
    yield f'<text class="title" x="{left}" y="{top}">{title}</text>'
    for row, name in enumerate(sorted(column, key=column.get), 1):
        x, y = left + 104, top + 4 + 20 * row
        width = max(220 * column[name] / max(column.values()), 1)
        label, kind = name.replace("_", "-"), f'class="{name}"'
        yield f'<text {kind} x="{x - 8}" y="{y}" text-anchor="end">{label}</text>'
        yield f'<rect {kind} x="{x}" y="{y - 12}" width="{width:.1f}" height="15"/>'
        yield f'<text {kind} x="{x + width + 6:.1f}" y="{y}">{show(column[name])}</text>'


def chart(figures):
    shapes = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 450" width="860" role="img">',
        f"<title>{TITLE}</title>",
        f"<style>{STYLE}</style>",
        '<rect class="card" x="0.5" y="0.5" width="859" height="449" rx="8"/>',
    ]
    for n, key in enumerate(("cpu", "http", "at_once", "memory")):
        shapes += panel(key, figures.columns[key], 24 + 420 * (n % 2), 34 + 200 * (n // 2))
    note = "Shorter is better; the scales are linear. The floor is a bare asyncio loop."
    return "\n".join([*shapes, f'<text class="note" x="24" y="430">{note}</text>', "</svg>\n"])


def headline(figures):
    keys = ("cpu", "at_once", "memory")
    rows = {"A bare asyncio loop": ["floor"], "The same, with eager tasks": ["eager_floor"]}
    rows["**ringfence**"] = ["ringfence"]
    rows["The best of five other frameworks"] = PEERS

    def best(key, names):
        found = [figures.columns[key][name] for name in names if name in figures.columns[key]]
        return COLUMNS[key][1](min(found)) if found else ""

    cells = [[label, *(best(key, names) for key in keys)] for label, names in rows.items()]
    version = platform.python_version().rpartition(".")[0]
    return table([f"On Python {version}", *(COLUMNS[key][0] for key in keys)], cells)


def rewrite(page=PAGE, **blocks):
    """Put each block between its markers on the page."""
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, rest = text.split(start)
        text = f"{before}{start}\n\n{block}\n\n{end}{rest.split(end)[1]}"
    page.write_text(text, encoding="utf-8")


def publish(figures, machine):
    PAGE.with_suffix(".svg").write_text(chart(figures), encoding="utf-8")
    rewrite(PAGE.parents[1] / "README.md", speed=headline(figures))
    rewrite(
        hardware=f"![{TITLE}](performance.svg)\n\nMeasured by `nox -s bench` on: {machine}.",
        comparison=comparison(figures),
        targets=table(["Measure", "Target", "Figure", "Outcome"], figures.targets),
        others=table(["Measure", "Figure"], figures.others),
    )
