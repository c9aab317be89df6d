"""Measure ringfence against its targets. Run: nox -s bench -- [SECTION...] [--write]"""

import argparse
import json
import subprocess
import sys
import traceback
from time import perf_counter

import compare
import parts
import report
from figures import Figures
from processes import HERE, Unavailable, python_of


def script(name, python=sys.executable):
    """What one of the stand-alone benchmarks prints, and whether it met its own target."""
    done = subprocess.run([python, HERE / name], stdout=subprocess.PIPE, text=True)
    if not done.stdout:
        raise RuntimeError(f"{name} failed. Its error is above.")
    return done.stdout.splitlines(), done.returncode == 0


def reported(name, figures, python=sys.executable):
    for line in script(name, python)[0]:
        figures.target(**json.loads(line))


def formats(figures):
    """W streamed in each wire format, against the peers that speak it."""
    reported("wire_formats.py", figures, python_of("wire_formats"))


def admission(figures):
    """200 files through `ringfence run`, on servers with limits."""
    reported("admission.py", figures)


def batches(figures):
    """100,000 items through `fan_out`."""
    reported("fan_out.py", figures)


def floods(figures):
    """A quiet owner's turn beside another's flood, and what a quota costs."""
    reported("floods.py", figures)


def celery(figures):
    """Jobs per second on one Celery worker and on two."""
    lines, _ = script("celery_jobs.py")
    rates = json.loads(lines[-1])
    figures.other("Celery jobs, one worker", f"{rates['one_worker_jobs_per_s']:,} a second")
    figures.other("Celery jobs, two workers", f"{rates['two_workers_jobs_per_s']:,} a second")


def registry(figures):
    """The memory of a RunRegistry over 100,000 runs."""
    reported("registry_memory.py", figures)


def audit(figures):
    """The time of `ringfence audit`, against parsing alone."""
    lines, met = script("audit_speed.py")
    measure = f"`ringfence audit` on {lines[0].partition(';')[0]}"
    figures.target(measure, "under 5× `ast.parse`", lines[-1], met)


SECTIONS = {
    section.__name__: section
    for section in (
        *(compare.core, compare.peers, compare.http, parts.variables, parts.cache, compare.scale),
        *(formats, compare.durable, admission, batches, floods, parts.stores, parts.history),
        *(compare.threads, celery, registry, audit),
    )
}


def main():
    listing = "\n".join(f"  {name:11}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections (by default, all):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--write", action="store_true", help="update the docs and the README")
    options = parser.parse_args()
    if sys.version_info < (3, 12):
        parser.error("The targets are for Python 3.12 or later. Run it on one of those.")
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"There is no section {min(unknown)}. Choose from {', '.join(SECTIONS)}.")
    if options.write and options.sections:
        parser.error("--write publishes one whole run. Name no sections.")
    chosen = [name for name in SECTIONS if name in (options.sections or SECTIONS)]
    if "peers" in chosen and "core" in chosen:
        chosen.remove("core")

    figures, failed, machine, began = Figures(), [], report.machine(), perf_counter()
    print(machine)
    for name in chosen:
        print(f"\n{name} (at {perf_counter() - began:.0f} s)", flush=True)
        try:
            SECTIONS[name](figures)
        except Unavailable as error:
            figures.other(SECTIONS[name].__doc__.rstrip("."), f"not measured: {error}")
        except Exception:  # The other sections' figures are still worth having.
            traceback.print_exc()
            failed.append(name)
    if figures.columns:
        print(f"\n{report.comparison(figures)}")
    met = sum(row[-1] == "met" for row in figures.targets)
    print(f"\n{met} of {len(figures.targets)} targets met, in {perf_counter() - began:.0f} s")
    if failed:
        return f"These sections failed, and nothing was written: {', '.join(failed)}."
    if options.write:
        report.publish(figures, machine)
    return 0


if __name__ == "__main__":
    sys.exit(main())
