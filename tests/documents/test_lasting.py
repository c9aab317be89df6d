"""Documents over a long read, a restart and an erase."""

import pytest

from ringfence import Agent, Hook, RequestContext, ToolCall, tool
from ringfence.agent.journal import Paused
from ringfence.documents import Documents
from ringfence.durable import DurableRuns
from ringfence.errors import NotFoundError
from ringfence.memory import TieredMemory
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.documents.test_tools import Desk, call
from tests.durable.kit import ada

REWRITE = call("update", content="new")
WAIT = ToolCall("wait")


def test_reading_page_by_page_loads_each_version_once(store, monkeypatch):
    desk, kinds, get = Desk("x" * 400, store, page_size=1), [], store.get
    monkeypatch.setattr(store, "get", lambda *key: kinds.append(key[1]) or get(*key))

    def meddle():
        desk.documents.update(desk.ctx, desk.id, "yy", version=1)
        return call("read", page=2)

    results = desk.run([call("read", page=n) for n in range(2, 401)], meddle)
    assert kinds.count("document-text") == 2
    assert "\ny\n" in results[-1]


def test_a_long_text_that_was_read_is_gone_after_another_workers_erase(sql_url):
    with open_store(sql_url) as here, open_store(sql_url) as there:
        desk = Desk("secret", here, page_size=1)
        assert desk.text() == "secret"
        there.erase("ada")
        with pytest.raises(NotFoundError):
            desk.text()


def test_a_sub_agent_does_not_inherit_what_its_caller_has_read():
    desk = Desk("ab", page_size=1)
    helper = Agent(tools=[desk.documents], model=ScriptedModel([REWRITE, "ok"]), name="helper")
    ask = helper.as_tool(description="Helps.")
    desk.run(call("read", page=2), ToolCall(ask.name, {"prompt": "go"}), tools=[ask])
    assert desk.text() == "ab"


class Restarts:
    """A durable run that goes on in new objects, as in another process, after each `wait`."""

    def __init__(self, tmp_path, content, steps, *, memory=False, held="", **options):
        self.url, self.requests = f"sqlite:///{tmp_path}/db", []
        self.steps, self.memory, self.held, self.options = steps, memory, held, options
        with open_store(self.url) as store:
            self.id = Documents(store).create(ada(), "title", content).id

    def worker(self, store):
        outer = self

        @tool(needs_approval=True)
        async def wait() -> str:
            return "ok"

        class Hold(Hook):
            async def on_tool(self, ctx, call, proceed):
                if call.name == outer.held and outer.first:
                    raise Paused  # As when the worker stops before this call has started.
                return await proceed(call)

        steps = [lambda r, step=step: self.requests.append(r) or step for step in self.steps]
        documents = Documents(store, **self.options)
        agent = Agent(
            tools=[documents, wait],
            model=ScriptedModel([*steps, "Done."]),
            hooks=[Hold()],
            memory=TieredMemory(store, hot_tokens=self.memory) if self.memory else None,
        )
        return documents, agent, DurableRuns(store, [agent])

    async def run(self, between=lambda documents: None):
        """The document's text at the end."""
        with open_store(self.url) as store:
            self.first, (_, agent, runs) = True, self.worker(store)
            await runs.start(RequestContext(owner="ada", document=self.id), agent, "Go", id="r")
            (pending,) = (await runs.resume(ada(), "r")).pending
        with open_store(self.url) as store:
            self.first, (documents, _, runs) = False, self.worker(store)
            between(documents)
            await runs.decide(ada(), "r", pending.id, approve=True)
            self.result = (await runs.resume(ada(), "r")).result
            assert self.result.output == "Done."
            return documents.get(ada(), self.id).content


PAGE_2, EDIT = call("read", page=2), call("edit", find="!", replace="?")


@pytest.mark.parametrize("memory", [0, 8000])
@pytest.mark.parametrize(
    ("steps", "held", "rewritten"),
    [
        ([PAGE_2, WAIT, REWRITE], "", True),
        ([PAGE_2, EDIT, WAIT, REWRITE], "", True),
        ([PAGE_2, [WAIT, REWRITE]], "update_document", True),
        ([WAIT, REWRITE], "", False),
        ([[PAGE_2, WAIT, REWRITE]], "update_document", False),
        ([PAGE_2, [call("open", id="wrong"), WAIT, REWRITE]], "update_document", False),
    ],
)
async def test_a_resumed_run_knows_what_the_model_has_read(
    tmp_path, steps, held, rewritten, memory
):
    run = Restarts(tmp_path, "!bcd", steps, held=held, memory=memory, page_size=2)
    assert await run.run() == ("new" if rewritten else "!bcd")


async def test_a_page_that_memory_cut_does_not_count_after_a_restart(tmp_path):
    text = "x" * 4000
    steps = [PAGE_2, [WAIT, REWRITE]]
    run = Restarts(tmp_path, text, steps, held="update_document", memory=400, page_size=2000)
    assert await run.run() == text


@pytest.mark.parametrize("kept", [20, 0])
async def test_a_resumed_run_shows_the_same_first_page_while_it_is_kept(tmp_path, kept):
    run = Restarts(tmp_path, "!", [EDIT, WAIT, REWRITE], max_versions=kept)
    assert await run.run() == "new"
    assert (run.requests[0].messages[0] == run.requests[-1].messages[0]) == bool(kept)


async def test_a_change_during_the_wait_is_not_overwritten(tmp_path):
    run = Restarts(tmp_path, "mine", [WAIT, REWRITE])
    assert await run.run(lambda d: d.update(ada(), run.id, "theirs", version=1)) == "theirs"
