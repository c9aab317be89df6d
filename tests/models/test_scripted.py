import asyncio

import pytest

from ringfence.errors import ModelError, UsageError
from ringfence.models import Message, ModelReply, ScriptedModel, ToolCall
from tests.models.asking import PROMPT, ask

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
    "steps", ["text", print, [7], [["text"]], [ToolCall("a", {"b": object()})]]
)
def test_a_bad_script_is_refused(steps):
    with pytest.raises(UsageError):
        ScriptedModel(steps)
