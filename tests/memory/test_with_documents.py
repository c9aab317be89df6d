"""Memory must not let a model rewrite a document that it cannot see."""

import pytest

from ringfence import Agent, RequestContext, ToolCall
from ringfence.documents import Documents
from ringfence.errors import UsageError
from ringfence.memory import TieredMemory
from ringfence.store import open_store
from tests.memory.test_window import Watched, echo, tokens

REWRITE = ToolCall("update_document", {"content": "new"})
EDIT = ToolCall("edit_document", {"find": "!", "replace": "?"})
CHATTER = [ToolCall("echo", {"text": "x", "times": 4000})] * 10


def read(page):
    return ToolCall("read_document", {"page": page})


def run(pages, *steps):
    """With the default sizes: the document's text afterwards, the last result, and the requests."""
    store, ctx, model = open_store("memory:"), RequestContext(owner="ada"), Watched([*steps, "."])
    documents = Documents(store)
    ctx.document = documents.create(ctx, "title", "!".ljust(12_000 * pages, "a")).id
    agent = Agent(tools=[documents, echo], model=model, memory=TieredMemory(store))
    result = agent.run_sync("Go.", ctx=ctx)
    return documents.get(ctx, ctx.document).content, result.messages[-2], model.requests


@pytest.mark.parametrize(
    ("pages", "steps"),
    [
        pytest.param(3, [[read(2), read(3)]], id="cut before it was seen"),
        pytest.param(3, [[read(2), read(3)], EDIT], id="cut, then edited"),
        pytest.param(5, [*map(read, range(2, 6))], id="too long for the prompt"),
        pytest.param(2, [read(2), *CHATTER], id="left the prompt"),
        pytest.param(1, [EDIT, *CHATTER], id="its own edit left"),
        pytest.param(1, [ToolCall("update_document", {"content": "b"}), *CHATTER], id="own text"),
    ],
)
def test_a_rewrite_is_refused_when_text_is_out_of_sight(pages, steps):
    text, result, _ = run(pages, *steps, REWRITE)
    assert text != "new"
    assert result.is_error
    assert "edit_document" in result.content


@pytest.mark.parametrize(
    ("pages", "steps"),
    [
        (1, CHATTER),
        (1, [EDIT, *CHATTER, read(1)]),
        (2, [read(2), EDIT, read(1)]),
        (2, [read(2), *CHATTER, read(2)]),
        (3, [read(2), read(3)]),
    ],
)
def test_a_rewrite_is_made_when_all_is_in_sight(pages, steps):
    assert run(pages, *steps, REWRITE)[0] == "new"


def test_the_first_page_stays_whole_and_comes_on_top_of_the_budget():
    *_, requests = run(2, *CHATTER * 3)
    (shown,) = {request.messages[0].content for request in requests}
    assert "!".ljust(12_000, "a") in shown
    assert 6000 < max(map(tokens, requests)) - len(shown) / 4 <= 8000


def test_a_memory_that_would_cut_behind_the_documents_back_is_refused():
    store = open_store("memory:")
    agent = Agent(tools=[Documents(store), TieredMemory(store)], model=Watched(["."]))
    with pytest.raises(UsageError, match="memory="):
        agent.run_sync("Go.", ctx=RequestContext(owner="ada"))
