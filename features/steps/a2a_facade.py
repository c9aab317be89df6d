import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall
from ringfence.a2a import A2aLocalFacade, plan_service
from ringfence.documents import Documents
from ringfence.errors import ModelError
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store
from tests.support import in_threads


def dispatch(facade, method, **params):
    with RequestContext(owner="ada") as ctx:
        return facade.dispatch(ctx, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def pong(ctx, params):
    return "pong"


@given('a facade with a service that answers "{method}"')
def facade(context, method):
    context.facade, context.replies = A2aLocalFacade(), []
    context.facade.register_service("main", {method: pong})


@when('{n:d} threads dispatch "{method}" while {m:d} threads register it again, and new services')
def race(context, n, method, m):
    facade, together = context.facade, threading.Barrier(n + m)

    def dispatcher():
        for _ in range(100):
            together.wait(30)
            context.replies.append(dispatch(facade, method))

    def registrar(number):
        for turn in range(100):
            together.wait(30)
            facade.register_service("main", {method: pong})
            facade.register_service(f"new-{number}", {f"new/{number}/{turn}": pong})
            context.replies.append(dispatch(facade, f"new/{number}/{turn}"))

    in_threads(*[dispatcher] * n, *(partial(registrar, number) for number in range(m)))


@when("a handler registers a service, and waits for another thread to dispatch to it")
def reenter(context):
    def slow(ctx, params):
        context.facade.register_service("late", {"late": pong})
        return in_threads(partial(dispatch, context.facade, "late"))[0]["result"]

    context.facade.register_service("slow", {"slow": slow})
    context.replies.append(dispatch(context.facade, "slow"))


@then("no dispatch found its method missing")
def all_found(context):
    assert {reply.get("result") for reply in context.replies} == {"pong"}


@given('a plan behind the facade whose status is "{status}"')
def plan_in(context, status):
    store, context.agent_runs = open_store("memory:"), []
    documents, working, finish = Documents(store), threading.Event(), threading.Event()

    def first_turn(request):
        context.agent_runs.append(request)
        working.set()
        if status == "execute":
            finish.wait(30)
        if status == "error":
            raise ModelError("The model is down.")
        return ToolCall("edit_document", {"find": "teh", "replace": "the"})

    model, turns = ScriptedModel([first_turn, "Done."]), 1 if status == "failed" else 2
    agent, facade = Agent(tools=[documents], model=model, max_turns=turns), A2aLocalFacade()
    facade.register_service("plan", plan_service(PlanLifecycle(store, documents, agent)))
    document = documents.create(RequestContext(owner="ada"), "note", "teh cat").id
    made = dispatch(facade, "_cleveragents/plan/create", goal="Fix it.", document_id=document)
    context.plan_id = plan = made["result"]["plan_id"]
    context.on_plan = call = lambda m: dispatch(facade, f"_cleveragents/plan/{m}", plan_id=plan)
    if status == "execute":
        pool = ThreadPoolExecutor(1)
        context.add_cleanup(lambda: (finish.set(), pool.shutdown()))
        pool.submit(call, "execute")
        assert working.wait(30)
    else:
        call("execute")
    if move := {"applied": "apply", "cancelled": "cancel"}.get(status):
        call(move)
    context.plan_before = call("status"), call("diff")
    assert context.plan_before[0]["result"]["status"] == status


@when("a caller dispatches execute for that plan")
def execute(context):
    context.execute_reply = context.on_plan("execute")


@then('the facade answers with just the plan\'s id and the status "{status}"')
def answered(context, status):
    result = {"plan_id": context.plan_id, "status": status}
    assert context.execute_reply == {"jsonrpc": "2.0", "id": 1, "result": result}


@then("the plan behind the facade is unchanged, and its agent has not run again")
def unchanged(context):
    assert (context.on_plan("status"), context.on_plan("diff")) == context.plan_before
    assert len(context.agent_runs) == 1
