"""Memory and documents against what real models refuse."""

from itertools import count

import pytest

from ringfence import Agent, Conversation, Message, RequestContext, ToolCall
from ringfence.documents import Documents
from ringfence.errors import ModelError
from ringfence.memory import TieredMemory
from ringfence.models import File, Image, ModelReply, ModelSettings
from ringfence.store import open_store
from tests.memory.test_window import chat, echo, shown, tokens
from tests.models import vendors
from tests.models.server import FakeServer, Turn

PICTURE = Image("https://example.com/a.png")


@pytest.fixture
def ada():
    return RequestContext(owner="ada")


class Small:
    """It takes 1,000 tokens, calls a tool once for each prompt, and then answers."""

    def __init__(self, code="too_long"):
        self.code, self.sizes = code, []

    async def respond(self, request):
        self.sizes.append(tokens(request))
        if tokens(request) > 1000:
            raise ModelError("Too long.", code=self.code)
        calls = (ToolCall("echo", {"text": "x"}),) * request.messages[-1].is_prompt
        return ModelReply(Message("assistant", "Done.", calls))


async def long_chat(agent, ada, prompts=12):
    conversation = Conversation()
    for n in range(prompts):
        result = await agent.run(f"fact{n}x " + "word " * 200, ctx=ada, conversation=conversation)
        assert result.output == "Done."
    return conversation


async def test_a_history_that_outgrows_the_window_is_trimmed_and_tried_again(ada):
    memory, model = TieredMemory(open_store("memory:")), Small()
    agent = Agent(tools=[echo], model=model, memory=memory)
    conversation = await long_chat(agent, ada)
    assert memory.search(ada, "fact0x")
    model.sizes.clear()
    await agent.run("More.", ctx=ada, conversation=conversation)
    fits = [size <= 1000 for size in model.sizes]
    assert (fits[0], fits[-2:]) == (False, [True, True])  # The second turn fits at once.


async def test_a_prompt_that_can_never_fit_fails_soon_and_costs_no_history(ada):
    model = Small()
    agent = Agent(tools=[echo], model=model, memory=TieredMemory(open_store("memory:")))
    conversation = await long_chat(agent, ada, 2)
    model.sizes.clear()
    with pytest.raises(ModelError) as caught:
        await agent.run("word " * 2000, ctx=ada, conversation=conversation)
    assert (caught.value.result.problem.code, len(model.sizes)) == ("too_long", 2)
    await agent.run("Short.", ctx=ada, conversation=conversation)
    assert model.sizes[-1] > 500


async def test_another_failure_is_not_tried_again(ada):
    model = Small("rate_limited")
    agent = Agent(tools=[echo], model=model, memory=TieredMemory(open_store("memory:")))
    with pytest.raises(ModelError):
        await long_chat(agent, ada)
    assert sum(size > 1000 for size in model.sizes) == 1


async def test_images_and_files_stay_with_their_messages_and_a_files_text_is_archived(ada):
    memory = TieredMemory(open_store("memory:"), hot_tokens=5000)
    notes, pdf = File.load(b"the needle " * 2000, "notes.txt"), File.load(b"%PDF-1.4", "a.pdf")
    odd = File("data:text/plain;base64,A", "odd.txt")
    call = ToolCall("echo", {}, "c")
    history = [
        Message("user", "Old.", files=(notes, pdf, odd)),
        Message("assistant", "Read."),
        *chat(1),
        Message("user", "New.", images=(PICTURE,), files=(pdf,)),
        Message("assistant", "", (call,)),
        Message("tool", "long " * 9000, (), "c", images=(PICTURE,), files=(pdf,)),
    ]
    sent = (await shown(memory, ada, history)).messages
    assert history[0] not in sent
    assert (sent[-3], sent[-1].images, sent[-1].files) == (history[-3], (PICTURE,), (pdf,))
    assert "Cut from" in sent[-1].content
    assert "'a.pdf', not kept" in memory.search(ada, "needle")[0][1]


@pytest.mark.parametrize("name", ["claude-opus-5-5", "claude-haiku-4-5-20251001"])
@pytest.mark.parametrize("uses", ["documents", "memory", "both"])
async def test_claude_is_never_sent_thinking_whose_prefix_we_changed(ada, uses, name):
    store, turns, binds = open_store("memory:"), count(), "opus" in name
    documents = Documents(store)
    ada.document = documents.create(ada, "title", "text").id

    def answer(request):
        calls = (("echo", {"text": "word ", "times": 30}),) * (next(turns) % 4 < 3)
        return vendors.anthropic(Turn("Done.", calls, "Hm."), binds=binds)(request)

    with FakeServer(answer) as server:
        async with server.model("anthropic", name, max_retries=0) as model:
            agent = Agent(
                tools=[echo] if uses == "memory" else [echo, documents],
                memory=None if uses == "documents" else TieredMemory(store, hot_tokens=900),
                model=model,
                settings=ModelSettings(reasoning="low"),
            )
            await long_chat(agent, ada, 3)
    bodies = [request.body for request in server.requests]
    assert len(bodies) == 12  # None was refused.
    assert sum(b'"signature"' in body for body in bodies) >= 6
