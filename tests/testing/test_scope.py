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
