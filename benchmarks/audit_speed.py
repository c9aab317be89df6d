"""How long `ringfence audit` takes, against `ast.parse` and at ten times the size.

Run: python benchmarks/audit_speed.py [PATH...]
With no PATH it reads ringfence's own dependencies, which come to over 100,000 lines.
"""

import ast
import sys
import tempfile
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

from ringfence.audit.project import audit
from ringfence.audit.report import as_text
from ringfence.audit.sources import python_files

PACKAGES = ("aiohttp", "click", "pydantic", "rich")
TARGET = 5.0
ROUNDS = 5
LINEAR = 15.0  # Ten times the size, with room for the processor's caches.
# Module n of a project, where `last` is the one before it and `half` is half way back.
SHAPES = {
    "a chain of import *": """
from m{last} import *
items{n} = []
def add{n}(x):
    items{half}.append(x), missing{n}(x)
""",
    "a chain of calls and holders": """
from m{last} import Part{last}
class Part{n}:
    def __init__(self):
        self.inner = Part{last}()
    async def run(self, request, options):
        self.user = options["user"] = request.user
        await self.inner.run(request, options)
        return self.user
""",
    "one base class and one global": """
import m0
seen = {{}}
def note(key, value):
    seen[key] = value
class Base:
    def show(self):
        return self.user
class Tool{n}(m0.Base):
    async def run(self, user):
        self.user = m0.seen["last"] = user
        m0.note(user, await self.show())
tool = Tool{n}()
""",
}


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def seconds_for(shape, modules):
    with tempfile.TemporaryDirectory() as folder:
        for n in range(modules):
            Path(folder, f"m{n}.py").write_text(shape.format(n=n, last=n - 1, half=n // 2))
        return min(cpu_seconds(lambda: as_text(audit([Path(folder)]))) for _ in range(2))


def is_linear(name):
    small, large = (seconds_for(SHAPES[name], modules) for modules in (200, 2000))
    print(f"{name}: 200 modules {small:.2f} s, 2,000 {large:.2f} s: {large / small:.1f} times")
    return large / small < LINEAR


def main():
    paths = [Path(arg) for arg in sys.argv[1:]]
    paths = paths or [Path(find_spec(name).origin).parent for name in PACKAGES]
    sources = [file.read_bytes() for file in python_files(paths, print)]

    def parse_all():
        for source in sources:
            ast.parse(source)

    warnings.simplefilter("ignore", SyntaxWarning)
    # The audit's time includes finding and reading the files, and making the report.
    rounds = [
        (cpu_seconds(parse_all), cpu_seconds(lambda: as_text(audit(paths)))) for _ in range(ROUNDS)
    ]
    parsing, auditing = map(min, zip(*rounds, strict=True))
    lines = sum(source.count(b"\n") for source in sources)
    print(f"{lines:,} lines in {len(sources)} files; CPU time, best of {ROUNDS}")
    linear = [is_linear(name) for name in SHAPES if not sys.argv[1:]]
    print(f"ast.parse {parsing:.2f} s, audit {auditing:.2f} s: {auditing / parsing:.1f} times")
    if not all(linear):
        return f"The target at ten times the size is under {LINEAR:g} times."
    return 0 if auditing / parsing < TARGET else f"The target is under {TARGET:g} times."


if __name__ == "__main__":
    sys.exit(main())
