"""The manual's recipe, on a real Temporal server. It runs only with `-m temporal`."""

import asyncio
import os
import re
import shutil
import subprocess
import sys

import pytest

from ringfence.store import open_store
from tests.durable import fleet
from tests.durable.kit import ada
from tests.integrations.servers import ROOT, started, wait_for, wait_for_port
from tests.support import free_port

pytestmark = pytest.mark.temporal
WORKER = """
import asyncio, sys
from ringfence import RequestContext
from ringfence.store import open_store
from temporalio.client import Client
from temporalio.worker import Worker
from tests.durable.fleet import application

runs = application(open_store(sys.argv[2]), sys.argv[3], 1.0)[0]
{recipe}

async def main():
    client = await Client.connect(sys.argv[1])
    await Worker(client, task_queue="runs", workflows=[Resume], activities=[resume]).run()

asyncio.run(main())
"""


@pytest.fixture
def address(request):
    if "temporal" not in request.config.option.markexpr:
        pytest.skip("It needs a Temporal server. Run: nox -s temporal")
    assert shutil.which("temporal"), "Install the Temporal CLI, or micromamba for nox to do so."
    serve = "temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1"
    with started(*serve, "--port", port := free_port(), stdout=subprocess.DEVNULL) as server:
        wait_for_port(port, server)
        health = "temporal", "operator", "namespace", "describe", "-n", "default", "--address"
        address = f"127.0.0.1:{port}"
        wait_for(lambda: not subprocess.run([*health, address], capture_output=True).returncode)
        yield address


async def test_an_activity_drives_a_run_through_a_kill_and_an_approval(address, tmp_path):
    from temporalio.client import Client, WorkflowFailureError

    page = (ROOT / "docs/durable.md").read_text("utf-8")
    recipe = re.search(r"needs: Temporal -->\n```python\n(.*?)```", page, re.S)[1]
    url, ledger = f"sqlite:///{tmp_path}/runs.db", tmp_path / "ledger"
    (script := tmp_path / "worker.py").write_text(WORKER.format(recipe=recipe))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    client = await Client.connect(address)

    def worker():
        return started(sys.executable, script, address, url, ledger, env={"PYTHONPATH": path})

    async def drive(name, owner="ada"):
        return await client.start_workflow("Resume", args=[owner, "r"], id=name, task_queue="runs")

    with open_store(url) as store:
        runs, agent, _ = fleet.application(store, ledger, 1.0)
        await runs.start(ada(values={fleet.trail: "go"}), agent, "go", id="r")
        first = await drive("after start")
        with worker():
            await asyncio.to_thread(wait_for, lambda: "pay" in [e[1] for e in fleet.read(ledger)])
        with worker():
            assert await first.result() == "waiting"
            await runs.decide(ada(), "r", (await runs.get(ada(), "r")).pending[0].id, approve=True)
            assert await (await drive("after decide")).result() == "ended"
            with pytest.raises(WorkflowFailureError):
                await (await drive("another owner", "bo")).result()
        assert (await runs.get(ada(), "r")).result.output == "Done with go."
    acts = [entry for entry in fleet.read(ledger) if entry[1] != "look"]
    assert [name for _, name, *_ in acts] == ["pay", "tip", "refund"]
    assert acts[0][0] != acts[-1][0]
