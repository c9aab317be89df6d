import re
import subprocess
import sys

FEATURE = """
Feature: Sample
  Scenario Outline: Each has its own request
    Given a fresh request
    When an async step opens a document
    Then the next step sees it
    Examples:
      | n |
      | 1 |
      | 2 |
"""
STEPS = """
import asyncio
from behave import given, then, when
from ringfence import active_document, current_context
earlier, closed = [], []

@given("a fresh request")
def _(context):
    ctx = context.request_context
    assert current_context() is ctx and ctx.document is None
    assert all(other.closed and other.owner != ctx.owner for other in earlier)
    assert closed == [True] * len(earlier)
    earlier.append(ctx)
    ctx.on_close(list)

@when("an async step opens a document")
async def _(context):
    loop = asyncio.get_running_loop()
    async def note(): closed.append(asyncio.get_running_loop() is loop)
    current_context().on_close(note)
    active_document.set("a")

@then("the next step sees it")
def _(context):
    assert active_document.get() == "a"
"""


def test_one_line_gives_each_behave_scenario_its_own_context(tmp_path):
    (tmp_path / "steps").mkdir()
    (tmp_path / "environment.py").write_text("from ringfence.testing import before_scenario\n")
    (tmp_path / "sample.feature").write_text(FEATURE)
    (tmp_path / "steps" / "steps.py").write_text(STEPS)
    done = subprocess.run(
        [sys.executable, "-m", "behave", "."], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 scenarios passed" in done.stdout


GUARDED = """
Feature: Guards
  Scenario: refused
    When the app calls a model server, and swallows the error
  @allow_model_calls
  Scenario: allowed
    When the app calls a model server, and swallows the error
    Then it was tried
  Scenario: unused
    When a strict script is left unused
  Scenario: failed
    When a strict script is left unused
    Then it was tried
"""
GUARDED_STEPS = """
import socket
from behave import then, when
from ringfence import Agent
from ringfence.models import OpenAIModel, ScriptedModel

@when("the app calls a model server, and swallows the error")
def _(context):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{never_listens.getsockname()[1]}"
        try: Agent(model=OpenAIModel("m", base_url=url, max_retries=0)).run_sync("Hi")
        except Exception as error: context.error = str(error)

@then("it was tried")
def _(context): assert "cannot be reached" in getattr(context, "error", "")

@when("a strict script is left unused")
def _(context): ScriptedModel(["Never."], strict=True)
"""


def test_a_scenario_fails_on_a_refused_model_call_or_an_unused_step(tmp_path):
    (tmp_path / "steps").mkdir()
    (tmp_path / "environment.py").write_text("from ringfence.testing import before_scenario\n")
    (tmp_path / "sample.feature").write_text(GUARDED)
    (tmp_path / "steps" / "steps.py").write_text(GUARDED_STEPS)
    command = [sys.executable, "-m", "behave", "-D", "ringfence-no-model-calls", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 1
    listed = re.findall(r"^  sample.feature:\d+  (\w+)", done.stdout, re.M)
    assert sorted(listed) == ["failed", "refused", "unused"]
    assert "was refused by ringfence-no-model-calls" in done.stdout
