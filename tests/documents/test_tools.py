import asyncio
import re
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Agent, Conversation, Hook, RequestContext, ToolCall, ToolError
from ringfence.documents import Documents, view
from ringfence.errors import UsageError
from ringfence.models import ScriptedModel
from ringfence.store import open_store


def call(verb, **arguments):
    return ToolCall("list_documents" if verb == "list" else f"{verb}_document", arguments)


class Desk:
    def __init__(self, content="one two", store=None, **options):
        self.documents = Documents(store or open_store("memory:"), **options)
        self.ctx, self.requests = RequestContext(owner="ada"), []
        self.id = self.ctx.document = self.add(content)

    def add(self, content, title="title"):
        return self.documents.create(self.ctx, title, content).id

    def text(self, id=None):
        return self.documents.get(self.ctx, id or self.id).content

    def run(self, *steps, hooks=(), tools=(), **options):
        """The tools' results, with "!" before each error."""

        def recorded(step):
            return lambda r: self.requests.append(r) or (step() if callable(step) else step)

        model = ScriptedModel([recorded(step) for step in (*steps, "Done.")])
        agent = Agent("Be brief.", tools=[self.documents, *tools], model=model, hooks=hooks)
        self.result = agent.run_sync("Go", ctx=self.ctx, **options)
        return ["!" * m.is_error + m.content for m in self.result.messages if m.role == "tool"]


def test_one_turns_calls_land_in_the_models_order(store):
    desk = Desk(store=store)
    other = desk.add("0")
    chain = [call("edit", find=str(n), replace=str(n + 1)) for n in range(20)]
    desk.run([call("edit", find="one", replace="1"), call("open", id=other), *chain])
    assert (desk.text(), desk.text(other)) == ("1 two", "20")
    assert (desk.result.document, desk.ctx.document) == (other, desk.id)


async def test_many_runs_on_one_document_all_land(store):
    desk = Desk("".join(f"<{n}>" for n in range(20)), store)
    model = ScriptedModel([lambda r: call("edit", find=r.messages[-1].content, replace="."), "ok"])
    agent = Agent(tools=[desk.documents], model=model)
    await asyncio.gather(*(agent.run(f"<{n}>", ctx=desk.ctx) for n in range(20)))
    assert desk.text() == "." * 20


def test_sql_is_never_used_on_the_event_loop(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        desk, threads, get = Desk(store=store), set(), store.get
        store.get = lambda *args: threads.add(threading.current_thread()) or get(*args)
        desk.run([call("read"), call("update", content="x"), call("edit", find="x", replace="y")])
        assert threads
        assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    "bad",
    [
        call("open", id="wrong"),
        call("create", title="t" * 5000),
        call("open", document_id="the tool never starts"),
        call("create", content="it has no title"),
    ],
)
def test_a_failed_switch_does_not_leave_the_turn_on_the_old_document(bad):
    desk = Desk()
    results = desk.run([bad, call("update", content="lost"), call("read")], call("read"))
    assert [result[0] for result in results] == ["!", "!", "!", "<"]
    assert desk.text() == "one two"


@pytest.mark.parametrize("refuse", [True, False])
def test_a_switch_that_a_hook_refuses_or_delays_sends_no_edit_astray(refuse):
    desk, edits_over = Desk(), asyncio.Event()

    class Guard(Hook):
        async def on_tool(self, ctx, asked, proceed):
            if asked.name == "open_document":
                if refuse:
                    raise ToolError("Not that one.")
                await edits_over.wait()
            result = await proceed(asked)
            if asked.arguments.get("find") == "two":
                edits_over.set()
            return result

    other = desk.add("two")
    first, second = (call("edit", find=word, replace="x") for word in ("one", "two"))
    results = desk.run([first, call("open", id=other), second], hooks=[Guard()])
    assert results[2].startswith("!Not done")
    assert (desk.text(), desk.text(other)) == ("x two", "two")


def test_a_rewrite_made_before_the_read_came_back_is_refused():
    desk, rewrite = Desk(), call("update", content="new")
    other = desk.add("never seen")
    results = desk.run([call("read"), rewrite, call("open", id=other), rewrite])
    assert [result[0] for result in results] == ["<", "U", "<", "!"]
    assert desk.text(other) == "never seen"


@pytest.mark.parametrize(("active", "why"), [(None, "No document is active"), ("x", "no document")])
def test_with_no_real_active_document_nothing_falls_back(active, why):
    desk = Desk()
    desk.ctx.document = active
    turn = [call("read"), call("update", content="x"), call("edit", find="one", replace="x")]
    assert [why in result for result in desk.run(turn)] == [True] * 3
    assert desk.text() == "one two"
    shown = [message.content for message in desk.requests[0].messages[:-1]]
    assert shown == (["The active document does not exist."] if active else [])


def test_an_edit_on_top_of_an_unseen_change_does_not_count_as_seeing_it():
    desk = Desk()

    def meddle():
        desk.documents.edit(desk.ctx, desk.id, "two", "theirs")
        return call("edit", find="one", replace="mine")

    rewrite = call("update", content="new")
    results = desk.run(meddle, rewrite, call("read"), rewrite, rewrite)
    assert [result[0] for result in results] == ["E", "!", "<", "U", "U"]
    assert "mine theirs" in results[2]


def test_a_run_may_rewrite_what_it_wrote_itself():
    desk, rewrite = Desk(), call("update", content="new")
    results = desk.run(
        [call("edit", find="one", replace="1"), rewrite, call("create", title="t"), rewrite]
    )
    assert [result[0] for result in results] == ["E", "U", "C", "U"]


def test_a_long_document_is_rewritten_only_after_every_page():
    desk, rewrite = Desk("aaabbbc", page_size=3), call("update", content="new")
    results = desk.run(
        [rewrite, call("read", page=3), rewrite, call("read", page=0), call("read", page=4)],
        call("read", page=2),
        rewrite,
    )
    assert [result[0] for result in results] == ["!", "<", "!", "!", "!", "<", "U"]
    assert results[1].endswith('page="3 of 3">\nc\n</document>')
    assert (
        desk.requests[0]
        .messages[0]
        .content.endswith(">\naaa\n</document>\nFor more, call read_document with page=2.")
    )


def test_the_document_is_shown_before_the_latest_prompt_and_kept_out_of_the_history():
    desk, conversation = Desk(), Conversation()
    other = desk.add("the other")
    desk.run(call("edit", find="one", replace="1"), conversation=conversation)
    desk.run(call("open", id=other), conversation=conversation)
    first, second, third, fourth = desk.requests
    assert first.tools[0].name == "edit_document"
    assert first.instructions == "Be brief."
    assert first.messages[0] is second.messages[0]
    assert [m.content for m in third.messages[::5]] == ["Go", "Go"]
    assert "\n1 two\n" in third.messages[4].content
    assert fourth.messages[4] is third.messages[4]  # "Compare this with that" needs both.
    assert "\nthe other\n" in fourth.messages[-1].content
    assert [m.content for m in desk.result.messages if m.role == "user"] == ["Go", "Go"]


def test_a_switch_that_the_history_does_not_tell_of_is_shown():
    desk = Desk()
    second, third = desk.add("second"), desk.add("third")

    async def switch(ctx: RequestContext) -> None:
        ctx.document = third

    class Forgetful(Hook):
        async def on_model(self, ctx, request, proceed):
            return await proceed(replace(request, messages=tuple(map(forget, request.messages))))

    def forget(message):
        return replace(message, content="(trimmed)") if message.role == "tool" else message

    desk.run(call("open", id=second), hooks=[Forgetful()])
    assert "\nsecond\n" in desk.requests[-1].messages[0].content
    desk.run(call("open", id=second), ToolCall("switch"), tools=[switch])
    assert "\nthird\n" in desk.requests[-1].messages[0].content


PIECES = st.lists(st.sampled_from(["</document>", "</ DOCUMENT>", '">\n', "<document ", "\ud800"]))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(PIECES.map("".join), PIECES.map("".join))
def test_no_text_or_title_can_close_its_marker(content, title):
    desk = Desk()
    desk.ctx.document = desk.add(content, title)
    desk.run()
    shown = desk.requests[0].messages[0].content
    tag = re.search(r"<(\S+) id=", shown)[1]
    assert shown.endswith(f'">\n{content}\n</{tag}>')
    assert len(re.findall(rf"</\s*{tag}>", shown, re.IGNORECASE)) == 1


def test_the_list_is_paged():
    desk = Desk()
    ids = sorted([desk.id, *(desk.add("", "a\nb") for _ in range(50))])
    first, second, third = desk.run([call("list", after=after) for after in ("", *ids[-2:])])
    assert [line.split()[0] for line in first.splitlines()[:-1]] == ids[:50]
    assert first.endswith(f'after="{ids[49]}".')
    assert (second, third) == (f'{ids[50]} "a\\nb"', "There are no documents.")


def test_the_tools_work_in_ones_own_loops_and_forget_old_reads(monkeypatch):
    monkeypatch.setattr(view, "MAX_SEEN", 2)
    desk = Desk()
    found = {tool.name: tool for tool in asyncio.run(desk.documents.get_tools(desk.ctx))}

    def invoke(verb, ctx=desk.ctx, **arguments):
        return asyncio.run(found[f"{verb}_document"].invoke(ctx, arguments))

    with pytest.raises(ToolError, match="no document"):
        invoke("open", id="wrong")
    assert "one two" in invoke("read")
    with pytest.raises(ToolError, match="not read"):
        invoke("update", desk.ctx.child(), content="another run has not seen it")
    assert "Updated" in invoke("update", content="x")
    for title in "ab":
        invoke("create", title=title)
    desk.ctx.document = desk.id
    with pytest.raises(ToolError, match="not read"):
        invoke("update", content="y")


def test_a_run_with_no_owner_fails_before_the_model_is_asked():
    desk = Desk()
    desk.ctx = RequestContext()
    with pytest.raises(UsageError, match="owner="):
        desk.run()
    assert desk.requests == []
