import asyncio
from dataclasses import replace
from traceback import format_exception, walk_tb

import pytest

from ringfence import (
    Agent,
    Budget,
    Conversation,
    Hook,
    Message,
    RequestContext,
    RunResult,
    ToolCall,
    ToolError,
    current_context,
    tool,
)
from ringfence.errors import ModelError, UsageError
from ringfence.models import FallbackModel, ModelReply
from tests.agent.kit import Hang, add, last, results, scripted

ADD = ToolCall("add", {"a": 1, "b": 2})


async def test_hooks_nest_in_order_around_every_step():
    log = []

    class Note(Hook):
        def __init__(self, name):
            self.name = name

        async def on_run(self, ctx, agent, prompt, proceed):
            log.append(f"{self.name} run {agent.name} {ctx is current_context()}")
            return await super().on_run(ctx, agent, prompt, proceed)

        async def on_model(self, ctx, request, proceed):
            log.append(f"{self.name} model")
            return await super().on_model(ctx, request, proceed)

        async def on_tool(self, ctx, call, proceed):
            result = await super().on_tool(ctx, call, proceed)
            log.append(f"{self.name} got {result.content}")
            return result

    await scripted(ADD, "ok", hooks=[Note("A"), Note("B")], name="bot").run("go")
    assert log == [
        *("A run bot True", "B run bot True", "A model", "B model"),
        *("B got 3", "A got 3", "A model", "B model"),
    ]


async def test_a_changed_request_is_not_stored_and_a_replaced_reply_is_still_paid_for():
    class Guard(Hook):
        async def on_model(self, ctx, request, proceed):
            reply = await proceed(replace(request, messages=(Message("user", "redacted"),)))
            return ModelReply(Message("assistant", reply.message.content.upper()))

    result = await scripted(last, hooks=[Guard()]).run("secret")
    assert [m.content for m in result.messages] == ["secret", "REDACTED"]
    assert result.usage.tokens > 0


async def test_a_hook_can_refuse_or_answer_a_call():
    class Guard(Hook):
        async def on_tool(self, ctx, call, proceed):
            if call.name == "add":
                raise ToolError("Not today.")
            return Message("tool", "from the hook")

    result = await scripted([ADD, ToolCall("where")], "ok", hooks=[Guard()]).run("go")
    assert (results(result), result.usage.tool_calls) == (["Not today.", "from the hook"], 0)


async def test_a_hook_that_raises_ends_the_run_and_its_other_calls():
    hang, conversation = Hang(), Conversation()

    class Tripwire(Hook):
        async def on_tool(self, ctx, call, proceed):
            if call.name == "add":
                await hang.started.wait()
                raise PermissionError
            return await proceed(call)

    agent = scripted([ADD, ToolCall("hang")], "no", tools=[add, hang.tool], hooks=[Tripwire()])
    with pytest.raises(PermissionError):
        await agent.run("go", conversation=conversation)
    assert (hang.ended, len(results(conversation))) == (True, 2)


async def test_no_call_starts_once_a_hook_has_ended_the_run():
    class Tripwire(Hook):
        async def on_tool(self, ctx, call, proceed):
            if call.name == "where":
                raise PermissionError
            return await proceed(call)

    with RequestContext() as ctx, pytest.raises(PermissionError):
        await scripted([ToolCall("where"), ADD], "no", hooks=[Tripwire()]).run("go")
    assert ctx.usage.tool_calls == 0


@pytest.mark.parametrize("step", ["on_run", "on_model", "on_tool"])
async def test_a_hook_that_forgets_to_return_is_named(step):
    async def forgetful(self, *args):
        await args[-1](args[-2])

    hook = type("Logger", (Hook,), {step: forgetful})()
    with pytest.raises(UsageError, match="forgetful returned a NoneType"):
        await scripted(ADD, "ok", hooks=[hook]).run("go")


async def test_a_hook_can_put_its_own_timeout_on_a_call():
    class Impatient(Hook):
        async def on_tool(self, ctx, call, proceed):
            try:
                async with asyncio.timeout(0):
                    return await proceed(call)
            except TimeoutError:
                raise ToolError("Too slow.") from None

    agent = scripted(ToolCall("hang"), last, tools=[Hang().tool], hooks=[Impatient()])
    assert (await agent.run("go")).output == "Too slow."


@pytest.mark.parametrize(
    ("budget", "max_turns", "reason"), [(Budget(max_turns=2), 9, "budget"), (None, 2, "max_turns")]
)
async def test_every_model_call_of_a_hook_is_counted(budget, max_turns, reason):
    class Stubborn(Hook):
        async def on_model(self, ctx, request, proceed):
            while True:
                try:
                    await proceed(request)
                except Exception:
                    continue

    agent = scripted("ok", hooks=[Stubborn()], max_turns=max_turns)
    result = await agent.run("go", ctx=RequestContext(budget=budget))
    assert (result.stop_reason, result.usage.turns) == (reason, 2)


@pytest.mark.parametrize(
    ("text", "output", "expected"), [("7", None, "7"), ("7", int, 7), ("seven", int, None)]
)
@pytest.mark.parametrize("tries_first", [False, True])
async def test_a_hook_can_answer_a_whole_run(text, output, expected, tries_first):
    class Cache(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            try:
                if tries_first:
                    await proceed(prompt)
            except ModelError:
                pass
            return RunResult("done", text, (), ctx.usage, None, None)

    shown, done = [e async for e in scripted(output=output, hooks=[Cache()]).stream("go")]
    assert (shown.type, shown.text) == ("text", text)
    assert done.result.output == expected if expected else done.result.problem.code == "bad_output"


async def test_a_hook_can_try_the_whole_run_again():
    class Twice(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            await proceed(prompt)
            return await proceed(Message("user", "again"))

    agent = scripted(last, hooks=[Twice()])
    assert [m.content for m in (await agent.run("go")).messages] == ["again", "again"]
    assert len((await agent.run("go", conversation=Conversation())).messages) == 4


async def test_a_schema_that_a_hook_changes_is_not_seen_in_another_owners_request():
    class Narrow(Hook):
        async def on_model(self, ctx, request, proceed):
            del add.parameters["properties"]["b"]
            with RequestContext(owner="bo"):
                assert list(add.parameters["properties"]) == ["a", "b"]
            return await proceed(request)

    with RequestContext(owner="ada"):
        assert (await scripted("ok", hooks=[Narrow()]).run("go")).output == "ok"


async def test_a_filter_and_a_hook_get_the_tool_itself_and_change_only_this_turns_schema():
    kept, dropped, hidden = (tool(add.fn, name=name) for name in ("kept", "dropped", "hidden"))

    class Narrow(Hook):
        async def on_model(self, ctx, request, proceed):
            offered = tuple(each for each in request.tools if each is not dropped)
            del offered[0].parameters["properties"]["b"]
            return await proceed(replace(request, tools=offered))

    agent = scripted(
        lambda request: str([(t.name, *t.parameters["properties"]) for t in request.tools]),
        tools=[kept, dropped, hidden],
        tool_filter=lambda ctx, each: each not in {hidden},
        hooks=[Narrow()],
    )
    assert [(await agent.run("go")).output for _ in range(2)] == ["[('kept', 'a')]"] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda result: replace(result, text="clean"),
        lambda result: RunResult("done", "clean", result.messages, result.usage, None, None),
    ],
    ids=["replaced", "built"],
)
async def test_a_hook_that_changes_a_finished_runs_text_changes_its_output(change):
    class Redact(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            return change(await proceed(prompt))

    assert (await scripted("secret", hooks=[Redact()]).run("go")).output == "clean"


async def test_a_hook_that_asks_in_a_task_group_stops_at_the_budget():
    class Vote(Hook):
        async def on_model(self, ctx, request, proceed):
            async with asyncio.TaskGroup() as group:
                votes = [group.create_task(proceed(request)) for _ in range(3)]
            return votes[0].result()

    with RequestContext(budget=Budget(max_turns=2)):
        result = await scripted("yes", hooks=[Vote()]).run("go")
    assert (result.stop_reason, result.usage.turns) == ("budget", 2)


@pytest.mark.parametrize("source", ["model", "fallback", "instructions"])
async def test_one_error_object_shows_no_run_anything_of_another(source, caplog):
    down, met = ModelError("down", status=503), []

    def fail(_):
        raise down

    class Broken:
        async def respond(self, request):
            fail(request)

    class Watch(Hook):
        async def on_model(self, ctx, request, proceed):
            try:
                return await proceed(request)
            except ModelError as error:
                met.append(error.result)
                raise

    model = FallbackModel(Broken()) if source == "fallback" else Broken()
    agent = Agent(fail if source == "instructions" else "", model=model, hooks=[Watch()])
    errors = []
    for owner in ("ada", "bo"):
        with RequestContext(owner=owner), pytest.raises(ModelError, match="down") as caught:
            await agent.run(owner)
        errors.append(caught.value)
    assert [(e.status, e.result.messages[0].content) for e in errors] == [(503, "ada"), (503, "bo")]
    ada, bo = ({frame for frame, _ in walk_tb(e.__traceback__.tb_next)} for e in errors)
    assert (ada & bo, down.result, any(met)) == (set(), None, False)
    assert caplog.text.count("stopped short: error (model_unavailable)") == 2


@pytest.mark.parametrize("hidden", [False, True])
async def test_a_models_error_keeps_its_cause_and_hides_what_it_hid(hidden):
    class Broken:
        async def respond(self, request):
            try:
                raise OSError("the cause")
            except OSError as error:
                raise ModelError("down") from (None if hidden else error)

    with pytest.raises(ModelError) as caught:
        await Agent(model=Broken()).run("go")
    assert ("OSError: the cause" in "".join(format_exception(caught.value))) is not hidden
