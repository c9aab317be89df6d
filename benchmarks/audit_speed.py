"""How long `ringfence audit` takes, as a multiple of `ast.parse` on the same files.

Run: python benchmarks/audit_speed.py [PATH...]
With no PATH it reads ringfence's own dependencies, which come to over 100,000 lines.
"""

import ast
import sys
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


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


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
    print(f"ast.parse {parsing:.2f} s, audit {auditing:.2f} s: {auditing / parsing:.1f} times")
    return 0 if auditing / parsing < TARGET else f"The target is under {TARGET:g} times."


if __name__ == "__main__":
    sys.exit(main())
