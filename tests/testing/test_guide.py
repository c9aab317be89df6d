"""An app is moved off its globals by the guide's own listings, one step at a time."""

import asyncio
import re
import shutil
import types
from pathlib import Path

import pytest

from ringfence import RequestContext
from ringfence.errors import NotFoundError

APP = Path(__file__).with_name("moving")
GUIDE = Path(__file__).parents[2] / "docs/from-globals.md"
_, *STEPS = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S)
CONFTEST = f"""
import importlib, pytest

@pytest.fixture(params=range({len(STEPS) + 1}))
def app(request):
    return importlib.import_module(f"step{{request.param}}")
"""


def source(steps):
    """Each listing defines anew the functions that it replaces."""
    return "\n".join([(APP / "app.py").read_text("utf-8"), *STEPS[:steps]])


def moved(steps):
    app = types.ModuleType("app")
    exec(source(steps), vars(app))
    return app


def test_the_apps_own_tests_pass_after_each_step(run, tmp_path):
    for steps in range(len(STEPS) + 1):
        (tmp_path / f"step{steps}.py").write_text(source(steps), "utf-8")
    shutil.copy(APP / "its_tests.py", tmp_path / "test_app.py")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    options = ("-p", "pytest_asyncio.plugin", "-o", "asyncio_mode=auto", "--ringfence-context")
    counts, _ = run("", *options, "-o", "asyncio_default_fixture_loop_scope=function")
    assert counts == {"passed": 9 * 7}


async def two_at_once(app, ids):
    both = asyncio.Barrier(2)
    app.think = both.wait

    async def read(*arguments):
        return "".join([piece async for piece in app.chat(*arguments)])

    return await asyncio.gather(
        read("token-a", ids[0], "ada.md small English"),
        read("token-b", ids[1], "bob.md large French"),
    )


async def test_at_the_start_two_loops_get_one_document():
    ada, bob = await two_at_once(moved(0), "12")
    assert ada.split()[-1] == bob.split()[-1]


async def test_at_the_end_two_loops_keep_their_own_state_even_under_one_id():
    app = moved(len(STEPS))
    async with app.registry:
        assert await two_at_once(app, "11") == [
            "Answer in English.small edited ada.md",
            "Answer in French.large edited bob.md",
        ]
        with RequestContext(owner="eve"), pytest.raises(NotFoundError):
            await anext(app.follow_run("1"))
    assert (app._active_document, app._active_model, app._base_prompt) == (None,) * 3
    app.manager.close()
