"""An A2A task that waits for approval, as it was first stored."""

import shutil
from pathlib import Path

from a2a.types import ListTasksRequest

from ringfence.store import open_store
from tests.a2a.test_durable import WAITING, clients
from tests.a2a.test_http import text
from tests.a2a.wire import send
from tests.durable.kit import refunder


async def test_a_waiting_task_is_listed_and_completed(tmp_path):
    path = shutil.copy(Path(__file__).parent / "a2a-task-1.sqlite", tmp_path)
    with open_store(f"sqlite:///{path}") as store:
        async with clients(refunder([]), store) as (ada, _):
            (task,) = (await ada.list_tasks(ListTasksRequest(status=WAITING, context_id="c"))).tasks
            assert [said.parts[0].text for said in task.history[::2]] == ["Café", "Which order?"]
            assert text(await send(ada, "yes", task_id=task.id)) == "Café|paid 7"
