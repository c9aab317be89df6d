"""Summarize each new or changed file in a folder, now and then every night, each as its owner.

Run: python examples/nightly/nightly.py [FOLDER] [--celery redis://localhost] [--model ollama:qwen3]
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from ringfence import Agent, Budget, RequestContext, current_context, fan_out
from ringfence.integrations import job
from ringfence.models import ModelRequest, ScriptedModel
from ringfence.store import Store, Write, open_store

BUDGET = Budget(max_turns=5, timeout=120)  # For each file.
MAX_CHARS = 100_000
Summarize = Callable[[RequestContext, str], None]


def first_sentence(request: ModelRequest) -> str:
    """Stands in for a model."""
    return " ".join(request.messages[-1].content.split()).partition(". ")[0].rstrip(".") + "."


def summarizer(store: Store, agent: Agent) -> Summarize:
    def one_file(ctx: RequestContext, path: Path) -> str:
        owner = ctx.require_owner()
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARS)
        digest, known = sha256(text.encode()).hexdigest(), store.get(owner, "summary", path.name)
        # This also makes a task safe to deliver twice.
        if known and known.data["digest"] == digest:
            return "unchanged"
        summary = agent.run_sync(text).output  # It raises if the run stopped short.
        store.write(owner, Write("summary", path.name, {"digest": digest, "summary": summary}))
        return repr(summary)

    def summarize(ctx: RequestContext, folder: str) -> None:
        with fan_out(one_file, Path(folder).glob("*.txt"), budget=BUDGET) as batch:
            for done in batch:
                name = f"{ctx.owner}/{done.item.name}"
                if done.error is None:
                    print(f"{name}: {done.value}\n", end="", flush=True)
                else:
                    print(f"{name} failed: {done.error}\n", end="", file=sys.stderr, flush=True)
        print(f"{ctx.owner} used {ctx.usage.tokens} tokens\n", end="", flush=True)

    return summarize


def sweep(folder: Path, model: str | None, submit: Summarize) -> None:
    """Submit each subfolder from a request of the owner whom it names."""
    for path in sorted(folder.resolve().iterdir()):
        if not path.is_dir():
            continue
        with RequestContext(owner=path.name, model=model) as ctx:
            submit(ctx, str(path))


def on_apscheduler(summarize: Summarize, options: argparse.Namespace) -> None:
    from apscheduler.schedulers.blocking import BlockingScheduler

    # By default, a job that waits over a second for a thread is dropped.
    scheduler = BlockingScheduler(job_defaults={"misfire_grace_time": None})

    def submit(ctx: RequestContext, path: str) -> None:
        scheduler.add_job(job(summarize), args=[ctx.snapshot(), path])

    args = [options.folder, options.model, submit]
    scheduler.add_job(sweep, "cron", args, hour=options.hour, next_run_time=datetime.now())
    with suppress(KeyboardInterrupt):
        scheduler.start()


def on_celery(summarize: Summarize, options: argparse.Namespace) -> None:
    from celery import Celery
    from celery.schedules import crontab

    from ringfence.integrations.celery import install

    app = Celery("nightly", broker=options.celery)
    app.conf.update(task_default_queue=options.queue, task_acks_late=True, enable_utc=False)
    app.conf.update(worker_enable_remote_control=False, worker_redirect_stdouts=False)
    install(app)

    @app.task
    def summarize_task(path: str) -> None:
        summarize(current_context(), path)

    @app.task
    def sweep_task() -> None:
        sweep(options.folder, options.model, lambda _, path: summarize_task.delay(path))

    app.add_periodic_task(crontab(hour=options.hour, minute=0), sweep_task.s())
    sweep_task.delay()
    app.worker_main(["--quiet", "worker", "--beat", "--pool=threads", "--concurrency=8"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Summarize FOLDER/OWNER/*.txt, now and nightly.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("inbox"))
    parser.add_argument("--model", help="such as ollama:qwen3 (default: a script)")
    parser.add_argument("--database", default="sqlite:///nightly.db")
    parser.add_argument("--hour", type=int, choices=range(24), metavar="0-23", default=3)
    parser.add_argument("--celery", metavar="BROKER", help="run on Celery, with this broker URL")
    parser.add_argument("--queue", default="nightly", help="Celery's queue")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    agent = Agent("Summarize the text in one sentence.", model=ScriptedModel([first_sentence]))
    print(f"Sweeping now, and each day at {options.hour}:00. Ctrl-C stops.", flush=True)
    with open_store(options.database) as store:
        (on_celery if options.celery else on_apscheduler)(summarizer(store, agent), options)
