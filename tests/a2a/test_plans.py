import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Agent, RequestContext, ToolCall
from ringfence.a2a import A2aLocalFacade, plan_service
from ringfence.documents import Documents
from ringfence.errors import UsageError
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store
from tests.a2a.wire import JSON, request

METHODS = ("execute", "apply", "cancel", "status", "diff")


class Office:
    def __init__(self, latency=0):
        store, self.ctx = open_store("memory:"), RequestContext(owner="ada")
        self.documents, self.facade = Documents(store), A2aLocalFacade()
        self.doc = self.documents.create(self.ctx, "note", "teh cat")
        edit = ToolCall("edit_document", {"find": "teh", "replace": "the"})
        agent = Agent(tools=[self.documents], model=ScriptedModel([edit, "Ok."], latency=latency))
        self.facade.register_service(
            "plan", plan_service(PlanLifecycle(store, self.documents, agent))
        )

    def __call__(self, method, ctx=None, /, **params):
        body = request(f"_cleveragents/plan/{method}") | {"params": params}
        answer = self.facade.dispatch(ctx or self.ctx, body)
        return answer["result"] if "result" in answer else answer["error"]["code"]

    def create(self):
        return self("create", goal="Fix it.", document_id=self.doc.id)["plan_id"]


def test_a_plan_goes_from_its_goal_to_the_document():
    office = Office()
    plan = {"plan_id": office.create()}
    assert office.ctx.document is None
    assert office("apply", **plan) == -32004
    assert office("execute", **plan) == plan | {"status": "apply"}
    assert "+the cat" in office("diff", **plan)["diff"]
    assert office("apply", **plan) == plan | {"status": "applied"}
    assert office("cancel", **plan) == -32004
    rest = {"goal": "Fix it.", "document_id": office.doc.id, "summary": "Ok.", "reason": ""}
    assert office("status", **plan) == plan | {"status": "applied", **rest}
    assert office.documents.get(office.ctx, office.doc.id).content == "the cat"


def test_the_document_is_the_contexts_unless_one_is_named():
    office = Office()
    assert office("create", goal="Fix it.") == -32602
    office.ctx.document = office.doc.id
    assert office("create", goal="Fix it.")["status"] == "strategize"
    assert office("create", goal="Fix it.", document_id="absent") == -32001
    assert office("create", goal="Fix it.", document="misspelt") == -32602


def test_a_changed_document_is_a_conflict():
    office = Office()
    office("execute", plan_id=(plan := office.create()))
    office.documents.update(office.ctx, office.doc.id, "dog", version=1)
    assert office("apply", plan_id=plan) == -31009


@pytest.mark.parametrize("method", METHODS)
def test_another_owner_finds_nothing(method):
    office, bob = Office(), RequestContext(owner="bob")
    assert office(method, bob, plan_id=office.create()) == -32001
    assert office("list", bob) == {"plans": [], "next": None}
    assert office(method) == office(method, plan_id=7) == -32602


def test_list_goes_page_by_page():
    office = Office()
    ids = sorted(office.create() for _ in range(4))
    first = office("list", limit=2)
    second = office("list", limit=2, after=first["next"])
    assert [plan["plan_id"] for plan in first["plans"] + second["plans"]] == ids
    assert second["next"] is None
    assert {office("list", limit=limit) for limit in (0, 101, True, "2")} == {-32602}


async def test_cancel_gets_through_while_many_calls_wait_for_their_agents():
    office = Office(latency=60)

    async def call(method, plan):
        body = request(f"_cleveragents/plan/{method}", plan_id=plan)
        return (await office.facade.adispatch(office.ctx, body))["result"]["status"]

    plans = [office.create() for _ in range(40)]
    waiting = asyncio.gather(*(call("execute", plan) for plan in plans))
    for plan in plans:
        while await call("status", plan) != "execute":
            pass
    assert [await call("cancel", plan) for plan in plans] == await waiting == ["cancelled"] * 40


NAMES = st.sampled_from(["goal", "document_id", "plan_id", "after", "limit", ""])


@settings(max_examples=40)
@given(st.sampled_from([*METHODS, "create", "list"]), st.dictionaries(NAMES, JSON, max_size=2))
def test_no_params_cause_an_internal_error(method, params):
    answer = Office()(method, **params)
    assert answer in (-32602, -32001, {"plans": [], "next": None})


def test_it_takes_a_lifecycle():
    with pytest.raises(UsageError):
        plan_service(Agent())
