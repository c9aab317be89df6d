"""A worker that has lost its run, and has not been told, starts no tool and stores nothing."""

import pytest

from ringfence.durable import DurableRuns
from ringfence.durable.crew import MAX_CRASHES
from ringfence.durable.format import ATTEMPT, dump
from ringfence.errors import ConflictError
from ringfence.store import open_store
from ringfence.store.inner import Change, Key, journals
from tests.durable.kit import ada, refunder

KEY = Key("ada", "run", "r")


@pytest.mark.parametrize("loss", ["frozen", "taken over", "cancelled after a conflict"])
async def test_a_run_is_lost_as_its_call_is_stored(tmp_path, loss):
    agent, url = refunder(paid := [], needs_approval=False), f"sqlite:///{tmp_path}/db"
    with open_store(url) as here, open_store(url) as there:
        runs, log, commit = DurableRuns(here, [agent]), journals(there), journals(here).commit

        lost = []

        async def losing(change):
            if not any(entry.startswith('["call"') for entry in change.entries):
                return await commit(change)
            lost.append(change)
            if loss == "taken over":
                await log.commit(Change(key=KEY, lease=log.lease(KEY, 30), force=True))
                return await commit(change)
            if loss == "frozen":
                await commit(change)
                change.lease.until = 0
                return None
            await DurableRuns(there, []).cancel(ada(), "r")
            raise ConflictError("A decision came in.")

        await runs.start(ada(), agent, "go", id="r")
        journals(here).commit = losing
        run = await runs.resume(ada(), "r")
    assert len(lost) == 1
    assert (paid, "call: refund" in run.transcript()) == ([], loss == "frozen")


async def test_a_last_attempt_is_not_given_up_while_its_worker_lives():
    log = journals(store := open_store("memory:"))
    runs = DurableRuns(store, [agent := refunder([])])
    await runs.start(ada(), agent, "go", id="r")
    lease, attempts = log.lease(KEY, 30), [dump(ATTEMPT)] * MAX_CRASHES
    await log.commit(Change(key=KEY, lease=lease, take=True, state="running", entries=attempts))
    lease.drop()
    assert (await runs.resume(ada(), "r")).status == "running"
