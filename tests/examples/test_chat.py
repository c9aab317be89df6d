import asyncio
import os
import runpy
import shutil
import socket
import sys
import threading

import httpx
import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from tests.integrations.servers import ROOT, started, wait_for_port
from tests.support import free_port, missing

APP = ROOT / "examples/chat/app.py"
ANSWER = "I added that to your notes. Reload the page while I write, and I carry on."
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")


@pytest.fixture
def site(tmp_path):
    """The app's URL, and a gate that holds each answer after its first word."""
    example, gate = runpy.run_path(str(APP)), threading.Event()

    async def pause():
        while not gate.is_set():
            await asyncio.sleep(0.01)

    app = example["create_app"](f"sqlite:///{tmp_path}/chat.db", example["note_taker"](pause))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=3))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", gate
        server.should_exit = True
        thread.join()


@pytest.fixture
async def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        missing("Chromium is not on PATH. Install it.")
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program,
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            args=[*QUIET, "--disable-quic", "--disable-gpu"],
        )
        yield browser
        await browser.close()


async def test_two_users_at_once_in_a_browser(site, browser, tmp_path):
    url, gate = site
    errors = []

    async def sign_in(name):
        page = await (await browser.new_context()).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(url)
        await page.get_by_label("Your name").fill(name)
        await page.get_by_role("button", name="Sign in").click()
        return page

    async def send(page, text):
        await page.get_by_label("Message").fill(text)
        await page.get_by_role("button", name="Send").click()

    async def shows(page, name, notes, lines):
        await expect(page.locator("#log p")).to_have_text(lines)
        text = f"# {name}'s notebook\n\n## Notes\n{notes}"
        await expect(page.get_by_label("Document")).to_have_value(text)

    ada, zoe = await sign_in("ada"), await sign_in("zoë")
    milk, markup = "Buy milk", "<b>Call</b> the bank"
    await asyncio.gather(send(ada, milk), send(zoe, markup))
    await shows(ada, "ada", f"- {milk}\n", [milk, "edit_document", "I"])
    await shows(zoe, "zoë", f"- {markup}\n", [markup, "edit_document", "I"])

    # Both runs are in mid-answer. Neither user can reach the other's, nor start a second.
    state = await (await ada.request.get(f"{url}/api/state")).json()
    run, document = f"{url}/api/runs/{state['run']['id']}", state["document"]["id"]
    refused = [
        await zoe.request.get(f"{run}/events"),
        await zoe.request.delete(run),
        await zoe.request.put(
            f"{url}/api/documents/{document}", data={"content": "", "version": 2}
        ),
        await ada.request.post(f"{url}/api/runs", data={"prompt": "Another"}),
    ]
    assert [response.status for response in refused] == [404, 404, 404, 409]

    await ada.reload()
    await shows(ada, "ada", f"- {milk}\n", [milk, "edit_document", "I"])
    await zoe.get_by_role("button", name="Stop").click()
    await expect(zoe.get_by_role("button", name="Send")).to_be_enabled()
    gate.set()
    await shows(ada, "ada", f"- {milk}\n", [milk, "edit_document", ANSWER])
    await shows(zoe, "zoë", f"- {markup}\n", [markup, "edit_document", "I"])
    await expect(ada.get_by_role("button", name="Send")).to_be_enabled()

    # The user's own edit is kept, and the agent builds on it.
    await ada.get_by_label("Document").fill("# ada's notebook\n\n## Notes\n- By hand\n")
    await ada.get_by_role("button", name="Save").click()
    await expect(ada.locator("#version")).to_have_text("version 3")
    await send(ada, "Bake bread")
    lines = [milk, "edit_document", ANSWER, "Bake bread", "edit_document", ANSWER]
    await shows(ada, "ada", "- Bake bread\n- By hand\n", lines)
    await ada.reload()
    await shows(ada, "ada", "- Bake bread\n- By hand\n", lines)
    await ada.screenshot(path=tmp_path / "chat.png")
    assert errors == []


def test_one_command_starts_it_and_a_restart_loses_nothing(tmp_path):
    port = free_port()
    command = (sys.executable, APP, "--port", port)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60) as http:
        with started(*command, cwd=tmp_path) as server:
            wait_for_port(port, server)
            assert http.get("/state").status_code == 401
            http.post("/sign-in", json={"name": "ada"})
            run = http.post("/runs", json={"prompt": "Buy milk"}).json()["id"]
            events = http.get(f"/runs/{run}/events", headers={"Last-Event-ID": "0"}).text
            assert '"stop_reason": "done"' in events
            rest = http.get(f"/runs/{run}/events", headers={"Last-Event-ID": "2"}).text
            assert rest == events[events.index("id: 3\n") :]
        with started(*command, cwd=tmp_path) as server:
            wait_for_port(port, server)
            state = http.get("/state").json()
    assert state["document"]["content"].endswith("- Buy milk\n")
    assert [message["text"] for message in state["messages"]] == ["Buy milk", "", ANSWER]
