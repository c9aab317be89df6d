"""Durable runs on real workers that are killed and frozen, on SQLite and on a restarted PostgreSQL.

It fails if a run is lost, a tool that is not idempotent runs twice, or any state crosses.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from time import monotonic

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.durable import fleet
from tests.services import own_postgres


def soak(name, url, ledger, options, down=None):
    began, at_once = monotonic(), max(options.runs // 10, 5)
    size = {"count": options.runs, "owners": options.owners, "faults": options.faults}
    work = fleet.soak(url, ledger, **size, at_once=at_once, lease=2.0, down=down)
    found = asyncio.run(asyncio.wait_for(work, 120 + options.runs))
    figures = ", ".join(f"{what}: {number:,}" for what, number in sorted(found.items()))
    print(f"met    {name}, in {monotonic() - began:.0f} s: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--runs", 1000), ("--owners", 50), ("--faults", 12)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak("SQLite", f"sqlite:///{folder}/runs.db", Path(folder, "sqlite"), options)
        with own_postgres() as server:
            soak("PostgreSQL", server.url, Path(folder, "postgres"), options, server.down)
