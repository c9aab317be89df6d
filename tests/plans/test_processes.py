"""Real processes on one database."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from ringfence import Agent, RequestContext
from ringfence.documents import Documents
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store
from tests.services import until


@pytest.fixture
def site(sql_url):
    with ExitStack() as stack:
        store = stack.enter_context(open_store(sql_url))
        ctx, documents = RequestContext(owner="ada"), Documents(store)
        ctx.document = documents.create(ctx, "log", "end").id

        def start(count, mode, lease=60, env=None):
            command = [sys.executable, Path(__file__).with_name("racer.py"), sql_url, mode]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
            workers = [subprocess.Popen([*command, str(lease)], **pipes) for _ in range(count)]
            for worker in workers:
                stack.enter_context(worker)
                stack.callback(worker.kill)
            assert [heard(worker) for worker in workers] == ["ready"] * count
            return workers

        yield SimpleNamespace(
            ctx=ctx,
            store=store,
            plans=PlanLifecycle(store, documents, Agent()),
            start=start,
            document=lambda: documents.get(ctx, ctx.document),
        )


def tell(worker, *plans):
    print(*plans, sep="\n", file=worker.stdin, flush=True)


def heard(worker):
    return worker.stdout.readline().strip()


def test_eight_processes_make_one_run_and_one_new_version(site):
    workers = site.start(8, "apply")
    for number in range(1, 6):
        plan = site.plans.create(site.ctx, "Add a mark").id
        for worker in workers:
            tell(worker, plan)
        said = [heard(worker) for worker in workers]
        assert sorted(said) == ["applied"] * 7 + ["ran"]
        assert heard(workers[said.index("ran")]) == "applied"
        document = site.document()
        assert (document.content, document.version) == ("+" * number + "end", number + 1)


def test_a_worker_is_cancelled_from_here_and_then_killed(site):
    [worker] = site.start(1, "hang", lease=4)
    cancelled, orphan = (site.plans.create(site.ctx, "Add a mark").id for _ in range(2))
    tell(worker, cancelled, orphan)
    assert [heard(worker), heard(worker)] == ["ran", "hanging"]
    site.plans.cancel(site.ctx, cancelled)
    assert [heard(worker) for _ in range(3)] == ["cancelled", "ran", "hanging"]
    worker.kill()
    while (plan := site.plans.execute(site.ctx, orphan)).status == "execute":
        time.sleep(0.02)
    assert (plan.status, site.document().version) == ("error", 1)


def test_sigkill_never_parts_a_plan_from_its_document(site):
    for number, worker in enumerate(site.start(3, "apply")):
        plans = [site.plans.create(site.ctx, "Add a mark").id for _ in range(20)]
        tell(worker, *plans)
        said = [heard(worker) for _ in range(3 + number)]
        time.sleep(0.003 * number)  # to die at a different point each time
        worker.kill()
        said += worker.stdout.read().split()
        for plan in plans[: said.count("applied")]:
            assert site.plans.get(site.ctx, plan).status == "applied"
        applied = sum(plan.status == "applied" for plan in site.plans.list(site.ctx))
        assert site.document().content == "+" * applied + "end"


def test_workers_of_the_first_release_and_this_one_make_one_run(site, released_env):
    workers = site.start(1, "apply", env=released_env) + site.start(1, "apply")
    for number in range(1, 6):
        plan = site.plans.create(site.ctx, "Add a mark").id
        for worker in workers[:: (-1) ** number]:
            tell(worker, plan)
        said = [heard(worker) for worker in workers]
        assert sorted(said) == ["applied", "ran"]
        assert heard(workers[said.index("ran")]) == "applied"
        assert site.document().content == "+" * number + "end"


@pytest.mark.parametrize("first", ["released", "present"])
def test_each_release_sees_the_others_worker_live_and_die(site, released_env, first):
    envs = [released_env, None][:: 1 if first == "released" else -1]
    [watcher], [worker] = site.start(1, "apply", env=envs[1]), site.start(1, "hang", 1.5, envs[0])
    plan = site.plans.create(site.ctx, "Add a mark").id
    tell(worker, plan)
    assert [heard(worker), heard(worker)] == ["ran", "hanging"]
    tell(watcher, plan)  # It reads the plan until that has ended.
    lapse = time.time() + 1.7
    until(lambda: time.time() > lapse)
    assert site.store.get("ada", "plan", plan).data["status"] == "execute"
    worker.kill()
    assert heard(watcher) == "error"
