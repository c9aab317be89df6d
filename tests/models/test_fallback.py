import pytest

from ringfence.errors import ModelError, UsageError
from ringfence.models import FallbackModel, ScriptedModel
from tests.models.asking import Watcher, ask
from tests.models.server import KEY, Raw, Turn, chunk, error, sse

HALF = Raw(sse([chunk({"content": "Half"})]))


async def test_each_turn_takes_the_first_model_that_answers(server):
    server.play(error(401), Turn("Spare"), Turn("Main"))
    watcher = Watcher()
    async with FallbackModel(server.model(), server.model("anthropic"), ScriptedModel([])) as model:
        await ask(model, emit=watcher)
        await ask(model, emit=watcher)
    assert watcher.shown() == "SpareMain"
    assert ["/messages" in request.path for request in server.requests] == [False, True, False]
    assert (model.provider, model.name) == ("openai", "m")
    assert KEY not in repr(model)
    assert server.all_closed()


@pytest.mark.parametrize("step", [HALF, Raw(sse([chunk({"reasoning": "Hm"})]))])
async def test_it_switches_only_while_nothing_was_shown(server, step):
    server.play(step)
    model = FallbackModel(server.model(), ScriptedModel(["Spare"]))
    assert (await ask(model)).message.content == "Spare"
    with pytest.raises(ModelError, match="before the reply was finished"):
        await ask(model, emit=Watcher())


async def test_when_all_fail_each_cause_is_given(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    server.play(error(404, "No model"), error(401, "No key"))
    async with FallbackModel("ollama:a:7b", server.model()) as model:
        with pytest.raises(ModelError, match=r"\(1\).*No model.*\(2\).*No key") as caught:
            await ask(model)
    assert (caught.value.status, model.provider, model.name) == (401, "ollama", "a:7b")
    assert server.all_closed()


async def test_a_model_is_told_that_it_is_the_one_asked():
    spare = ScriptedModel([lambda request: str(request.model is spare and request.emit is None)])
    assert (await ask(FallbackModel(ScriptedModel([]), spare))).message.content == "True"


async def test_a_bug_or_a_missing_key_is_not_covered_up():
    with pytest.raises(ZeroDivisionError):
        await ask(FallbackModel(ScriptedModel([lambda _: 1 / 0]), ScriptedModel(["Spare"])))
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        await ask(FallbackModel(ScriptedModel(["Main"]), "anthropic:m"))


@pytest.mark.parametrize("models", [(), (["ollama:a"],), ("ollama:a", "b")])
def test_bad_models_are_refused(models):
    with pytest.raises(UsageError):
        FallbackModel(*models)
