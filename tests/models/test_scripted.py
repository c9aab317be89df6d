import asyncio
import copy
import pickle
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from ringfence import Agent, Budget, Hook, RequestContext, ToolError
from ringfence.errors import ModelError, UsageError
from ringfence.models import Message, ModelReply, Price, ScriptedModel, ToolCall
from tests.models.asking import PROMPT, add, ask

SAID = Message("assistant", "Said")


async def test_the_step_is_the_number_of_turns_since_the_last_prompt():
    model, correction = ScriptedModel(["0", "1", "2"]), Message("user", is_error=True)
    histories = {
        (PROMPT,): "0",
        (PROMPT, SAID, Message("tool")): "1",
        (PROMPT, SAID, correction, SAID): "2",
        (PROMPT, SAID, SAID, PROMPT): "0",
    }
    for history, step in histories.items():
        assert (await ask(model, *history)).message.content == step
    with pytest.raises(ModelError, match="needs step 4"):
        await ask(model, PROMPT, SAID, SAID, SAID)
    assert repr(model) == "ScriptedModel(3 steps)"


async def test_every_kind_of_step():
    async def later(request):
        return request.instructions

    call, whole = ToolCall("add", "{}"), ModelReply(SAID, 5, 6)
    for step in (SAID, "Said", whole, later, lambda _: whole):
        assert (await ask(ScriptedModel([step]), instructions="Said")).message == SAID
    for step, calls in ((call, (call,)), ([call, call], (call, call))):
        assert (await ask(ScriptedModel([step]))).message.tool_calls == calls


async def test_no_two_runs_share_a_calls_arguments():
    arguments = {"a": [1]}
    model = ScriptedModel([ToolCall("add", arguments)])
    arguments["a"].append(2)
    assert (await ask(model)).message.tool_calls[0].arguments == '{"a": [1]}'


async def test_latency_holds_the_reply_back():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ask(ScriptedModel(["late"], latency=60)), 0.01)


@pytest.mark.parametrize(
    "steps",
    [
        "text",
        print,
        [7],
        [["text"]],
        [ToolCall("a", {"b": object()})],
        {"a": 1},
        [{"a": object()}],
        [[ToolCall("a"), {}]],
        [ModelError],
    ],
)
def test_a_bad_script_is_refused(steps):
    with pytest.raises(UsageError):
        ScriptedModel(steps)


class Triage(BaseModel):
    level: int = Field(alias="Level")


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("kind", "value"), [(Triage, Triage(Level=2)), (list[Point], [Point(1)]), (dict, {"a": "é"})]
)
def test_a_step_can_be_a_typed_answer(kind, value):
    model = ScriptedModel(["Not JSON.", value], strict=True)
    assert Agent(model=model, output=kind).run_sync("Hi").output == value


class Odd(Exception):
    def __init__(self, *, why):
        super().__init__(why, 2)
        self.why = [why]


@pytest.mark.parametrize("error", [ModelError("429", status=429), Odd(why="a"), OSError(2, "No")])
async def test_no_exception_object_is_raised_twice(error):
    for model in (ScriptedModel([error]), ScriptedModel([lambda _: error])):
        one, two = await asyncio.gather(ask(model), ask(model), return_exceptions=True)
        assert len({id(one), id(two), id(error)}) == 3
        assert (type(one), str(one), vars(one)) == (type(error), str(error), vars(error))
        assert getattr(one, "why", []) is not getattr(two, "why", None)
    assert error.__traceback__ is None


class Retry(Hook):
    def __init__(self, runs):
        self.everyone, self.errors = asyncio.Barrier(runs), []

    async def on_model(self, ctx, request, proceed):
        while True:
            try:
                return await proceed(request)
            except (ModelError, TimeoutError) as error:
                self.errors.append(type(error))
                await self.everyone.wait()


async def test_each_run_meets_each_error_once_and_a_retry_gets_the_next_step():
    steps = [ToolCall("add", {"a": 1}), ModelError("429"), TimeoutError, "Done."]
    agent = Agent(model=ScriptedModel(steps, strict=True), tools=[add], hooks=[retry := Retry(3)])
    results = await asyncio.gather(*(agent.run("Hi") for _ in range(3)))
    assert [result.output for result in results] == ["Done."] * 3
    assert retry.errors == [ModelError] * 3 + [TimeoutError] * 3


def test_an_owner_who_runs_the_prompt_again_gets_past_the_error_and_nobody_else_does():
    def outcome(owner, prompt="Hi"):
        try:
            return agent.run_sync(prompt, ctx=RequestContext(owner=owner)).output
        except ModelError:
            return "error"

    agent = Agent(model=ScriptedModel([ModelError("429"), "Done."]))
    assert [outcome("ada"), outcome("bob"), outcome("ada", "Other")] == ["error"] * 3
    assert [outcome("ada"), outcome("ada"), outcome("bob")] == ["Done.", "error", "Done."]


async def test_a_script_can_be_copied_and_pickled():
    model = ScriptedModel([ModelError("429"), "Done."], strict=True)
    assert copy.deepcopy(model) is model
    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ModelError):
            await ask(each)
        assert (await ask(each)).message.content == "Done."


def crash():
    raise KeyError("secret")


def decline():
    raise ToolError("Try another way.")


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ([ToolCall("ad"), "Done."], "calls 'ad', .* The tools are: add, crash"),
        ([ToolCall("add", {"a": "x"}), "Done."], "Bad arguments for add"),
        ([[ToolCall("crash"), ToolCall("add", {"a": 1})], "Done."], "crash failed with KeyError"),
        (["Done.", ToolCall("add")], "Step 2 .* not used: a call to add"),
        ([ToolCall("add", {"a": 1})], "needs step 2"),
    ],
)
def test_a_strict_script_fails_where_a_plain_one_goes_on(steps, why):
    with pytest.raises(AssertionError, match=why):
        Agent(model=ScriptedModel(steps, strict=True), tools=[add, crash]).run_sync("Hi")
    plain = Agent(model=ScriptedModel([*steps, "Done."]), tools=[add, crash])
    assert plain.run_sync("Hi").output == "Done."


def test_a_tool_may_turn_a_strict_script_down_on_purpose():
    model = ScriptedModel([ToolCall("decline"), "Sorry."], strict=True)
    assert Agent(model=model, tools=[decline]).run_sync("Hi").output == "Sorry."


async def test_a_price_gives_each_reply_a_cost_that_a_budget_counts():
    steps = [ModelReply(Message("assistant", "", (ToolCall("add", {"a": 1}),)), 10**6, 10**6), "Ok"]
    model = ScriptedModel(steps, price=Price(input=2, output=8))
    first, last = await ask(model), await ask(model, PROMPT, SAID)
    assert (first.cost, first.model, last.model) == (10, model, model)
    assert last.cost == pytest.approx((2 * last.input_tokens + 8 * last.output_tokens) / 1e6)
    ctx = RequestContext(budget=Budget(max_cost=5))
    result = await Agent(model=model, tools=[add]).run("Hi", ctx=ctx)
    assert (result.stop_reason, result.usage.cost) == ("budget", 10)
    assert (await ask(ScriptedModel(["Ok"]))).cost is None
    with pytest.raises(UsageError, match="Price"):
        ScriptedModel(["Ok"], price=2)


def test_a_limit_on_cost_is_no_free_pass_for_a_script_with_no_price():
    ctx = RequestContext(budget=Budget(max_cost=5))
    with pytest.raises(UsageError, match="price"):
        Agent(model=ScriptedModel(["Ok"])).run_sync("Hi", ctx=ctx)
