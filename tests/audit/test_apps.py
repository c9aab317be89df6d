"""Five faults that agent applications have, and the same applications on ringfence."""

import asyncio
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import ringfence
from ringfence import RequestContext
from ringfence.errors import NotFoundError
from ringfence.models import ScriptedModel, ToolCall
from tests.audit.support import summary

APPS = Path(__file__).parent / "apps"
SOURCE = Path(ringfence.__file__).parent
FAULTS = {
    "active_document": ["high global-rebound active_document._active_document_id"],
    "prompt_cache": [
        "high global-rebound prompt_cache._cached_prompt",
        "high unlocked-cache prompt_cache._cached_key",
    ],
    "run_registry": ["medium unbounded-registry run_registry._runs"],
    "handler_map": [
        "medium unlocked-cache handler_map.Facade._handler_map",
        "medium unbounded-registry handler_map.Facade._services",
    ],
    "result_list": [
        "high shared-container result_list._results",
        "high check-then-await result_list._results in result_list.assign",
    ],
}


@pytest.mark.parametrize("app", FAULTS)
def test_the_fault_is_caught_and_its_ringfence_version_is_clean(app):
    assert summary(APPS / "faulty" / f"{app}.py") == FAULTS[app]
    assert summary(APPS / "fenced" / f"{app}.py") == []


def test_ringfence_itself_has_no_findings():
    assert summary(SOURCE) == []


def load(kind, app):
    """A new copy of an app, so that no test sees another's state."""
    return SimpleNamespace(**runpy.run_path(str(APPS / kind / f"{app}.py")))


async def test_overlapping_requests_read_their_own_document_only_when_fenced():
    both = asyncio.Barrier(2)

    async def read_once_both_have_started(_):
        await both.wait()
        return ToolCall("read_document")

    async def answers(kind, model):
        handle = load(kind, "active_document").handle
        return await asyncio.gather(handle(model, "notes"), handle(model, "contract"))

    model = ScriptedModel([read_once_both_have_started, lambda asked: asked.messages[-1].content])
    assert await answers("faulty", read_once_both_have_started) == ["Pay by June."] * 2
    assert await answers("fenced", model) == ["Buy milk.", "Pay by June."]


def test_a_prompt_asked_for_during_its_build_is_right_only_when_fenced():
    def asked_during_a_build(prompt):
        building, asked = threading.Event(), threading.Event()

        class SlowLanguage(str):
            def __format__(self, spec):
                building.set()
                assert asked.wait(60)
                return str(self)

        prompt("German", ("private",))
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(prompt, SlowLanguage("French"), ("search",))
            try:
                assert building.wait(60)
                # The fenced cache may wait for the build, and so must be let go first.
                if prompt is fenced.handle:
                    asked.set()
                second = prompt("French", ("search",))
            finally:
                asked.set()
        assert first.result() == "Answer in French. Tools: search."
        return second

    faulty, fenced = load("faulty", "prompt_cache"), load("fenced", "prompt_cache")
    assert asked_during_a_build(faulty.base_prompt) == "Answer in German. Tools: private."
    assert asked_during_a_build(fenced.handle) == "Answer in French. Tools: search."


async def test_runs_are_bounded_and_private_only_when_fenced():
    faulty, fenced = load("faulty", "run_registry"), load("fenced", "run_registry")
    for _ in range(101):
        await faulty.result(faulty.start(asyncio.sleep, 0))
    assert len(faulty._runs) == 101

    ids = []
    async with fenced.runs, RequestContext(owner="ada", model=ScriptedModel(["done"])) as ctx:
        for _ in range(101):
            ids.append(fenced.start(ctx, "Go."))
            assert (await fenced.result(ctx, ids[-1])).output == "done"
        with pytest.raises(NotFoundError):
            await fenced.result(ctx, ids[0])
        with RequestContext(owner="bob") as other, pytest.raises(NotFoundError):
            await fenced.result(other, ids[-1])


def test_a_service_registered_during_a_dispatch_is_kept_only_when_fenced():
    faulty, fenced = load("faulty", "handler_map").facade, load("fenced", "handler_map")

    class RegistersDuringTheRebuild(dict):
        def items(self):
            faulty._services = dict(faulty._services)  # The rebuild has already read the old ones.
            faulty.register_service("late", {"late": str})
            return super().items()

    faulty.register_service("early", RegistersDuringTheRebuild(early=str))
    faulty.dispatch("early", {})
    with pytest.raises(KeyError):
        faulty.dispatch("late", {})

    def early(ctx, params):
        fenced.register_service("late", {"late": lambda ctx, params: ctx.owner})

    fenced.register_service("early", {"early": early})
    with RequestContext(owner="ada") as ctx:
        fenced.dispatch(ctx, "early", {})
        assert fenced.dispatch(ctx, "late", {})["result"] == "ada"


async def test_the_limit_holds_for_each_request_only_when_fenced():
    faulty, fenced = load("faulty", "result_list"), load("fenced", "result_list")
    calls = [faulty.assign(lambda _: asyncio.sleep(0), number) for number in (1, 2)]
    assert await asyncio.gather(*calls) == ["assigned", "assigned"]

    for number in (1, 3):
        async with RequestContext() as ctx:
            calls = fenced.assign(ctx, number), fenced.assign(ctx, number + 1)
            assert await asyncio.gather(*calls) == ["assigned", "skipped"]
            assert fenced.assigned(ctx) == [f"issue:{number}:copilot"]
