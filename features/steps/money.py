from tempfile import TemporaryDirectory

from behave import given, then, when

from ringfence import Agent, Message, RequestContext
from ringfence.limits import Quota
from ringfence.models import ModelReply, Price, ScriptedModel
from ringfence.store import open_store

REPLY = ModelReply(Message("assistant", "Yes."), input_tokens=100)


def ask_each(context, owner):
    return [
        context.agent.run_sync("Well?", ctx=RequestContext(owner=owner, quota=quota))
        for quota in context.quotas
    ]


@given("two workers that allow each owner {dollars:d} dollars a day")
def workers(context, dollars):
    folder = TemporaryDirectory()
    context.add_cleanup(folder.cleanup)
    stores = [open_store(f"sqlite:///{folder.name}/app.db") for _ in range(2)]
    for store in stores:
        context.add_cleanup(store.close)
    context.quotas = [Quota(store, per="day", max_cost=dollars) for store in stores]


@when('"{owner}" asks each worker a question that costs 1 dollar')
def spend(context, owner):
    context.agent = Agent(model=ScriptedModel([REPLY], price=Price(input=10_000, output=0)))
    assert [result.usage.cost for result in ask_each(context, owner)] == [1, 1]


@then('both workers refuse "{owner}" with the problem "{code}"')
def refused(context, owner, code):
    assert [result.problem.code for result in ask_each(context, owner)] == [code, code]


@then('both workers still answer "{owner}"')
def answered(context, owner):
    assert [result.output for result in ask_each(context, owner)] == ["Yes.", "Yes."]
