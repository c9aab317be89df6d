import pytest
from pydantic import BaseModel

from ringfence.errors import IncompleteRunError
from tests.agent.kit import scripted


class Report(BaseModel):
    title: str


@pytest.mark.parametrize(
    "text",
    [
        '{"title": "```"}',
        'Here:\n```json\n{"title": "```"}\n```\nDone.',
        'It is {"title": "```"}, I think.',
    ],
)
async def test_the_answer_is_found_and_validated(text):
    assert (await scripted(text, output=Report).run("go")).output == Report(title="```")


async def test_the_model_sees_the_schema_and_may_correct_itself():
    def corrected(request):
        assert '"title"' in request.instructions
        assert "title: Field required" in request.messages[-1].content
        return '{"title": "ok"}'

    events = [e async for e in scripted("{}", corrected, output=Report).stream("go")]
    assert events[-1].to_dict()["result"]["output"] == {"title": "ok"}


async def test_corrections_are_bounded():
    result = await scripted(*["no"] * 9, output=list[int], output_retries=1).run("go")
    assert (result.stop_reason, result.usage.turns, result.text) == ("error", 2, "no")
    with pytest.raises(IncompleteRunError):
        _ = result.output
