"""The chat example, as people use it: in Chromium, against a real server."""

import asyncio
import json
import os
import runpy
import shutil
import socket
import sys
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from ringfence import ToolCall
from ringfence.errors import ModelError
from ringfence.models import OpenAIModel, ScriptedModel
from tests.integrations.servers import ROOT, started, wait_for, wait_for_port
from tests.models.server import FakeServer, Raw, Turn
from tests.support import free_port, missing

APP = ROOT / "examples/chat/app.py"
ANSWER = "I added that to your notes. Reload the page while I write, and I carry on."
EDITED = "Used edit_document"
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")


class Gate(threading.Event):
    async def passed(self):
        while not self.is_set():
            await asyncio.sleep(0.01)


class Tab:
    def __init__(self, page):
        self.page = page
        self.prompt, self.text = page.get_by_label("Message"), page.get_by_label("Document")

    def button(self, name):
        self.page.bring_to_front()  # A tab at the back draws slowly, and a click waits for frames.
        return self.page.get_by_role("button", name=name, exact=True)

    def sign_in(self, name):
        self.page.get_by_label("Your name").fill(name)
        self.button("Sign in").click()
        expect(self.page.locator("#user")).to_have_text(name)
        return self

    def send(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def shows(self, *lines):
        expect(self.page.locator("#log p")).to_have_text(list(lines))

    def says(self, text):
        expect(self.page.get_by_text(text)).to_be_visible()

    def another(self):
        page = self.page.context.new_page()
        page.goto(self.page.url)
        return Tab(page)

    def api(self, method, path, **data):
        return self.page.request.fetch(
            f"{self.page.url}api/{path}", method=method, data=data or None
        )


def notebook(notes="", name="ada"):
    return f"# {name}'s notebook\n\n## Notes\n{notes}"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(APP))


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        missing("Chromium is not on PATH. Install it.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            args=[*QUIET, "--disable-quic", "--disable-gpu"],
        )
        yield browser
        browser.close()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def gate():
    """It holds the script's answers after their first word."""
    return Gate()


@pytest.fixture
def serve(example, gate, tmp_path, cleanup):
    def serve(model=None, **options):
        model = model or example["note_taker"](gate.passed)
        app = example["create_app"](f"sqlite:///{tmp_path}/chat.db", model, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        cleanup.callback(thread.join)
        cleanup.callback(setattr, server, "should_exit", True)
        cleanup.callback(gate.set)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    return serve


@pytest.fixture
def visit(browser, cleanup):
    errors = []

    def visit(url, **options):
        context = cleanup.enter_context(browser.new_context(**options))
        context.on("weberror", lambda event: errors.append(event.error))
        page = context.new_page()
        page.goto(url)
        return Tab(page)

    yield visit
    assert errors == []


def test_two_users_at_once(serve, visit, gate):
    url = serve()
    ada, zoe = visit(url).sign_in("ada"), visit(url).sign_in("Zoë O'Neil")
    milk, markup = "Buy milk", "<img src=x><b>Call</b> the bank"
    ada.send(milk)
    zoe.send(markup)
    ada.shows(milk, EDITED, "I")
    zoe.shows(markup, EDITED, "I")
    expect(ada.text).to_have_value(notebook(f"- {milk}\n"))
    expect(zoe.text).to_have_value(notebook(f"- {markup}\n", "Zoë O'Neil"))
    assert zoe.page.locator("img, b").count() == 0

    # Neither user can reach the other's run or document, and a chat takes one run at a time.
    state = ada.api("GET", "state").json()
    run, document = f"runs/{state['run']['id']}", state["document"]["id"]
    refused = [
        zoe.api("GET", f"{run}/events"),
        zoe.api("DELETE", run),
        zoe.api("POST", f"{run}/decisions", call="1", approve=True),
        zoe.api("PUT", f"documents/{document}", content="", version=2),
        ada.api("POST", "runs", prompt="Another"),
    ]
    assert [response.status for response in refused] == [404, 404, 404, 404, 409]

    zoe.button("Stop").click()
    zoe.says("The answer was stopped.")
    zoe.page.reload()
    zoe.shows(markup, EDITED, "I", "The answer was stopped.")
    ada.page.reload()
    ada.shows(milk, EDITED, "I")
    gate.set()
    ada.shows(milk, EDITED, ANSWER)
    zoe.send("More")
    zoe.shows(markup, EDITED, "I", "This answer was cut short.", "More", EDITED, ANSWER)
    expect(ada.page.locator("#cost")).to_contain_text("$0.000")
    assert ada.page.locator("#cost").inner_text() != "$0.0000"


def test_a_stale_tab_is_refused_and_says_so(serve, visit):
    ada = visit(serve()).sign_in("ada")
    ada.text.fill("Private")
    ada.prompt.fill("From the old tab")
    ada.page.route("**/api/state*", lambda route: route.abort())  # It has not noticed yet.
    ada.api("POST", "sign-in", name="bob")
    bob = ada.another()
    expect(bob.text).to_have_value(notebook(name="bob"))
    with ada.page.expect_response("**/api/documents/*") as saved:
        ada.button("Save").click()
    sent = ada.api("POST", "runs?user=ada", prompt="From the old tab")
    assert (saved.value.status, sent.status) == (401, 401)
    ada.page.unroute("**/api/state*")
    ada.says("ada is no longer signed in")
    expect(ada.text).to_be_hidden()
    assert "bob" not in ada.page.content()
    assert bob.api("GET", "state").json()["chats"] == []

    bob.button("Sign out").click()
    expect(bob.button("Sign in")).to_be_visible()
    ada.button("Reload").click()
    ada.sign_in("ada")
    expect(ada.text).to_have_value("Private")
    expect(ada.prompt).to_have_value("From the old tab")


def test_typing_during_the_agents_edit_is_kept(serve, visit, gate):
    async def edit(request):
        await gate.passed()
        gate.clear()
        return ToolCall("edit_document", json.loads(request.messages[-1].content))

    def while_it_edits(find, replace, typed):
        ada.send(json.dumps({"find": find, "replace": replace}))
        expect(ada.button("Stop")).to_be_visible()
        ada.text.press("Control+End")
        ada.page.keyboard.type(typed)
        gate.set()

    ada = visit(serve(ScriptedModel([edit, "Done."]))).sign_in("ada")
    while_it_edits("## Notes\n", "## Notes\n- Theirs\n", "- Mi")
    expect(ada.text).to_have_value(notebook("- Theirs\n- Mi"))
    ada.page.keyboard.type("ne")  # The caret is where it was.
    ada.page.reload()
    expect(ada.text).to_have_value(notebook("- Theirs\n- Mine"))
    ada.button("Save").dblclick()
    ada.says("version 3")

    while_it_edits("- Mine", "- Ours", " alone")
    expect(ada.page.locator("#theirs")).to_have_text("- Ours")
    expect(ada.text).to_have_value(notebook("- Theirs\n- Mine alone"))
    ada.button("Keep both").click()
    ada.says("version 5")
    stored = ada.api("GET", "state").json()["document"]["content"]
    assert stored == notebook("- Theirs\n- Ours\n- Mine alone")

    # A save that is the first to hear of another's edit merges it too.
    state = ada.api("GET", "state").json()["document"]
    ada.page.route("**/api/state?chat*", lambda route: route.abort())
    ada.text.fill(f"{stored}!")
    ada.api("PUT", f"documents/{state['id']}", content=f"Top\n{stored}", version=5)
    ada.button("Save").click()
    ada.says("version 7")
    expect(ada.text).to_have_value(f"Top\n{stored}!")

    merges = [
        ("a\nb\nc\n", "A\nb\nC\n", "a\nB\nc\n", "mine", "A\nB\nC\n", []),
        ("a\nb\n", "a\nB\n", "a\nB\n", "mine", "a\nB\n", []),
        ("a\nb\nc\n", "a\nB\nc\n", "a\nc\n", "mine", "a\nB\nc\n", [""]),
        ("a\nb\nc\n", "a\nB\nc\nd\n", "a\nX\nc\n", "theirs", "a\nX\nc\nd\n", ["X\n"]),
        ("a\nb\nc\n", "a\nnew\nb\nc\n", "", "mine", "a\nnew\nb\nc\n", [""]),
        ("a\nb\n", "a\nnew\nb\n", "a\nB\n", "mine", "a\nnew\nB\n", []),
        ("", "mine", "theirs", "mine", "theirs\nmine", []),
    ]
    for *given, text, clashes in merges:
        merged = ada.page.evaluate("async (a) => (await import('/merge.js')).merge(...a)", given)
        assert merged == {"text": text, "clashes": clashes}, given


def test_each_failure_gives_its_reason(serve, visit):
    steps = (
        Raw(json.dumps({"error": {"message": "Bad key"}}).encode(), 401),
        Turn(calls=[("edit_document", {"find": "absent", "replace": ""})]),
        Turn("I could not."),
    )
    with FakeServer(*steps) as server:
        ada = visit(serve(server.model("openai"), max_tokens=74)).sign_in("ada")
        ada.send("Hello")
        ada.says("did not accept the key")
        ada.page.reload()
        ada.says("did not accept the key")
        ada.button("Try again").click()
        ada.says("I could not.")
    ada.says("74 of 74 tokens")
    ada.send("Again")
    ada.says("Your quota is used up.")
    ada.page.reload()
    expect(ada.page.locator("#log .failed")).to_contain_text(
        ["No answer was given.", "edit_document failed: `find` is not in", "Your quota is used up."]
    )


def test_a_missing_key_is_named(serve, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    url = serve(ScriptedModel([lambda request: OpenAIModel("gpt-6-luna")]))  # Built, never called.
    with httpx.Client(base_url=f"{url}/api", trust_env=False, timeout=60) as http:
        http.post("/sign-in", json={"name": "ada"})
        http.post("/runs", json={"prompt": "Hello"})
        assert "needs a key" in wait_for(lambda: http.get("/state").json()["failed"])["message"]


def test_a_hang_and_a_broken_answer_are_explained(serve, visit):
    async def answer(request):
        await request.emit("text", "Half")
        if request.messages[-1].content == "Break":
            raise ModelError("The secret host is down.", status=503)
        await asyncio.Event().wait()

    ada = visit(serve(ScriptedModel([answer]))).sign_in("ada")
    ada.send("Break")
    ada.shows("Break", "Half", "The model is not answering. Try again in a moment.")
    ada = visit(serve(ScriptedModel([answer]), timeout=0.2)).sign_in("ada")
    ada.send("Hang")
    ada.says("The answer took too long.")


def test_a_long_answer_survives_a_reload_and_leaves_the_scroll_alone(serve, visit, gate):
    async def answer(request):
        for n in range(12_000):
            await request.emit("text", f"{n} ")
        await gate.passed()
        await request.emit("text", "\nThe end")
        return "".join(f"{n} " for n in range(12_000)) + "\nThe end"

    ada = visit(serve(ScriptedModel([answer]))).sign_in("ada")
    ada.send("Count")
    ada.says("11999")
    ada.page.reload()
    ada.says("11999")
    scroll = ada.page.get_by_label("Conversation")
    below = "(box) => box.scrollHeight - box.scrollTop - box.clientHeight"
    assert scroll.evaluate(below) < 2
    scroll.evaluate("(box) => box.scrollTop = 100")
    gate.set()
    expect(ada.button("Send")).to_be_enabled()
    ada.shows("Count", " ".join(map(str, range(12_000))) + " The end")
    assert scroll.evaluate("(box) => box.scrollTop") == 100
    ada.button("Jump to the latest").click()
    assert scroll.evaluate(below) < 2


def test_more_chats_documents_and_tabs(serve, visit, gate):
    gate.set()
    ada = visit(serve()).sign_in("ada")
    other = ada.another()
    ada.send("First")
    other.shows("First", EDITED, ANSWER)
    expect(other.text).to_have_value(notebook("- First\n"))

    ada.button("New chat").click()
    ada.shows()
    ada.page.get_by_label("New title").fill("Trip")
    ada.button("Add").dblclick()
    expect(ada.text).to_have_value("# Trip\n\n## Notes\n")
    ada.send("Second")
    expect(ada.text).to_have_value("# Trip\n\n## Notes\n- Second\n")
    expect(other.page.locator("nav li")).to_have_text(["Second", "First", "Notebook", "Trip"])
    other.button("Second").click()
    other.shows("Second", EDITED, ANSWER)
    expect(other.text).to_have_value("# Trip\n\n## Notes\n- Second\n")

    ada.send("Delete Trip")
    ada.button("Deny").click()
    ada.says("I deleted nothing.")
    other.text.fill("Not saved yet")
    ada.send("Delete Trip")
    ada.button("Approve").dblclick()
    ada.says("I deleted it.")
    expect(ada.page.locator("#documents li")).to_have_text(["Notebook", "Trip (your typing)"])
    expect(other.text).to_have_value("Not saved yet")


def test_the_agent_works_on_the_document_that_is_shown(serve, visit):
    def act(request):
        if request.messages[-1].content == "New":
            return ToolCall("create_document", {"title": "Second", "content": "## Notes\n"})
        return ToolCall("edit_document", {"find": "## Notes\n", "replace": "## Notes\nHere\n"})

    ada = visit(serve(ScriptedModel([act, "Done."]))).sign_in("ada")
    ada.send("New")
    expect(ada.page.locator("#title")).to_have_text("Second")
    ada.button("Notebook").click()
    expect(ada.text).to_have_value(notebook())
    ada.send("Edit")
    expect(ada.text).to_have_value(notebook("Here\n"))


def test_on_a_phone_with_a_slow_network(serve, visit, gate):
    gate.set()
    ada = visit(serve(), viewport={"width": 320, "height": 600})
    ada.page.get_by_label("Your name").fill("W" * 41)
    ada.button("Sign in").click()
    ada.says("Give a name of 1 to 40")
    ada.sign_in("W" * 40)

    held, long = [], "x" * 300
    ada.page.route("**/api/runs?*", lambda route: held.append(route))
    ada.prompt.fill(long)
    ada.button("Send").dblclick()
    ada.prompt.press_sequentially("Next")
    wait_for(lambda: ada.page.wait_for_timeout(1) or held)
    held.pop().continue_()
    ada.shows(long, EDITED, ANSWER)
    expect(ada.prompt).to_have_value("Next")
    expect(ada.page.locator("#problem")).to_be_empty()
    assert held == []

    # The message arrives, but its reply is lost. Sending it again starts no second run.
    ada.page.route("**/api/runs?*", lambda route: (route.fetch(), route.abort()), times=1)
    ada.button("Send").click()
    ada.says("The server is not answering.")
    expect(ada.prompt).to_have_value("Next")
    ada.page.unroute("**/api/runs?*")
    ada.shows(long, EDITED, ANSWER, "Next", EDITED, ANSWER)
    with ada.page.expect_response("**/api/runs?*"):
        ada.button("Send").click()
    assert len(ada.api("GET", "state").json()["messages"]) == 6
    ada.shows(long, EDITED, ANSWER, "Next", EDITED, ANSWER)

    for pane in ("Browse", "Document", "Chat"):
        ada.button(pane).click()
        assert ada.page.evaluate("document.documentElement.scrollWidth") == 320
        expect(ada.button("Sign out")).to_be_in_viewport(ratio=1)


def test_one_command_starts_it_and_a_kill_loses_nothing(visit, tmp_path):
    port = free_port()
    command = (sys.executable, APP, "--port", port)
    with started(*command, cwd=tmp_path) as server:
        wait_for_port(port, server)
        ada = visit(f"http://127.0.0.1:{port}").sign_in("ada")
        waiting = ada.another()
        waiting.button("New chat").click()
        waiting.send("Delete Notebook")
        waiting.says("Allow delete_document?")
        ada.send("Buy milk")
        ada.page.wait_for_function("() => document.querySelector('.assistant')")
    assert "carry on" not in ada.page.locator(".assistant").inner_text()
    ada.says("The server is not answering.")
    with started(*command, cwd=tmp_path) as server:
        ada.page.wait_for_function("() => log.textContent.includes('carry on')")
        assert ada.page.locator("#log p").all_inner_texts() == ["Buy milk", EDITED, ANSWER]
        expect(ada.text).to_have_value(notebook("- Buy milk\n"))
        expect(ada.page.locator("#offline")).to_be_empty()
        waiting.button("Approve").click()
        waiting.shows("Delete Notebook", "Used delete_document", "I deleted it.")


def test_a_wrong_option_is_explained_with_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["app.py", "--database", "chat.db"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(APP), run_name="__main__")
    assert "error: That is not a store URL." in capsys.readouterr().err


def test_the_routes_need_no_page(serve, gate):
    gate.set()
    with httpx.Client(base_url=f"{serve()}/api", trust_env=False, timeout=60) as http:
        assert http.get("/state").status_code == 401
        http.post("/sign-in", json={"name": "ada"})
        for prompt in (" ", "x" * 10_001):
            assert "1 to 10,000" in http.post("/runs", json={"prompt": prompt}).text
        run = http.post("/runs", json={"prompt": "Buy milk"}).json()["id"]
        events = http.get(f"/runs/{run}/events", headers={"Last-Event-ID": "0"}).text
        assert '"stop_reason": "done"' in events
        rest = http.get(f"/runs/{run}/events", headers={"Last-Event-ID": "2"}).text
        assert rest == events[events.index("id: 3\n") :]
        state = http.get("/state").json()
    assert state["document"]["content"].endswith("- Buy milk\n")
    assert [message["text"] for message in state["messages"]] == ["Buy milk", "", ANSWER]
