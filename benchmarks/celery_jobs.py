"""Jobs per second through Celery, on one worker and on two.

Run: python benchmarks/celery_jobs.py [--jobs N] [--broker redis://...]
A job restores its request and runs an agent for two turns and one tool call, on a scripted model.
Each worker is one process. The queue is filled first, so the time is the workers' alone: from the
end of the first job to the end of the last. With no broker named, it starts Redis or Valkey.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import redis
from celery import Celery, signals
from figures import in_turns

from ringfence import Agent, RequestContext, ToolCall
from ringfence.integrations.celery import install
from ringfence.models import ScriptedModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integrations.servers import key_prefix, started, throwaway_redis, wait_for

OWNERS = 50


async def whose(ctx: RequestContext) -> str:
    return ctx.owner


def make_app(url, prefix):
    app, client = Celery(broker=url), redis.Redis.from_url(url)
    app.conf.broker_transport_options = {"global_keyprefix": prefix}
    install(app)
    script = [ToolCall("whose"), lambda request: request.messages[-1].content]
    agent = Agent(tools=[whose], model=ScriptedModel(script))

    @app.task(name="job", shared=False)
    def job(owner):
        crossed = agent.run_sync("Whose request is this?").output != owner
        client.rpush(f"{prefix}done", json.dumps([time.time(), crossed, os.getpid()]))

    return app


def work(url, prefix):
    """Start up, and take no job until the queue is full and every worker is ready."""
    app = make_app(url, prefix)

    def hold(**_):
        print("ready", flush=True)
        sys.stdin.readline()

    signals.worker_init.connect(hold)
    app.conf.worker_enable_remote_control = False
    app.worker_main(["--quiet", "worker", "--pool=solo", f"--hostname={os.getpid()}@benchmark"])


def measure(url, workers, jobs):
    with key_prefix(url) as prefix, redis.Redis.from_url(url) as client, ExitStack() as stack:
        command = (sys.executable, Path(__file__).resolve(), "--broker", url, "--worker", prefix)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [stack.enter_context(started(*command, **pipes)) for _ in range(workers)]
        app = stack.enter_context(make_app(url, prefix))
        for number in range(jobs):
            with RequestContext(owner=f"owner{number % OWNERS}") as ctx:
                app.tasks["job"].delay(ctx.owner)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        wait_for(lambda: client.llen(f"{prefix}done") >= jobs, 600)
        done = map(json.loads, client.lrange(f"{prefix}done", 0, -1))
        times, crossed, pids = zip(*done, strict=True)
    if len(set(pids)) < workers:
        sys.exit("One worker took every job. Raise --jobs.")
    if any(crossed):
        sys.exit(f"{sum(crossed)} jobs saw another's state.")
    return round((jobs - 1) / (max(times) - min(times)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--broker", default=os.environ.get("RINGFENCE_TEST_REDIS"))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.broker, options.worker)
    with ExitStack() as stack:
        url = options.broker or stack.enter_context(throwaway_redis())
        rates = in_turns(5, {n: partial(measure, url, n, options.jobs) for n in (1, 2)})
    print(json.dumps({"one_worker_jobs_per_s": rates[1], "two_workers_jobs_per_s": rates[2]}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
