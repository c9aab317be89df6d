import asyncio

from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.models import ScriptedModel


@given("one agent that waits in mid-run until both loops have started")
def waiting_agent(context):
    both = asyncio.Barrier(2)

    async def read(ctx: RequestContext):
        await both.wait()
        return ctx.document

    context.agent = Agent(tools=[read])


@when('Ada runs it on "{doc_a}" with "{model_a}" while Bo runs it on "{doc_b}" with "{model_b}"')
def run_both(context, doc_a, model_a, doc_b, model_b):
    async def one(owner, document, name):
        steps = [ToolCall("read"), lambda request: f"{name} read {request.messages[-1].content}"]
        with RequestContext(owner=owner, document=document, model=ScriptedModel(steps)):
            return owner, (await context.agent.run("Read it.")).output

    async def both():
        return await asyncio.gather(one("Ada", doc_a, model_a), one("Bo", doc_b, model_b))

    context.answers = dict(asyncio.run(both()))


@then('the loop of "{owner}" answers "{answer}"')
def loop_answers(context, owner, answer):
    assert context.answers[owner] == answer


@given("a tool that sends a message and may be called once in a request")
def limited_tool(context):
    context.sent = sent = []

    @tool(max_calls=1)
    async def send():
        await asyncio.sleep(0)
        sent.append("message")

    context.send = send


@when("the model calls that tool {count:d} times in one turn")
def call_many(context, count):
    model = ScriptedModel([[ToolCall("send")] * count, "Done."])
    context.result = Agent(tools=[context.send], model=model).run_sync("Send them.")


@then("{count:d} message has been sent")
def messages_sent(context, count):
    assert len(context.sent) == count


@then("the model hears that {count:d} calls were skipped because of the limit")
def hears_skipped(context, count):
    told = [m.content for m in context.result.messages if m.is_error]
    assert len(told) == count
    assert all("skipped" in text and "limit of 1" in text for text in told)
