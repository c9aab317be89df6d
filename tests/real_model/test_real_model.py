import json
import os
import subprocess
from functools import partial

import pytest

from ringfence import Agent
from ringfence.errors import ModelError
from ringfence.models import AnthropicModel, File, ModelSettings, OllamaModel, OpenAIModel
from tests.cli.harness import COMMAND

# The first test may have to download the model.
pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

WIRES = {
    "ollama": OllamaModel,
    "chat": OpenAIModel,
    "responses": partial(OpenAIModel, api="responses"),
    "messages": AnthropicModel,
}
NOTES = {
    "budget.md": b"# Budget\n\nThe review is on Monday.\nBring the figures.\n",
    "café menu.md": "# Café\r\n\r\nWe are closed on Monday.\r\nSoup is 4 €.\r\n".encode("cp1252"),
    "garden.md": "# Garden\n\nPlant the beans on Monday.".encode("utf-16"),
    "trip.md": "# Trip\r\n\r\nOur train leaves on Monday.\r\nPack light.\r\n".encode("utf-8-sig"),
}
# One page of the editor, and about 4,700 tokens.
ROWS = "".join(f"Row {number} of the list is fine.\n" for number in range(390))
LONG = f"# List\n\n{ROWS}\nThe review is on Monday.\n".encode()


def replace_monday(name, host, folder, *files):
    args = ["run", "Replace Monday with Friday", *files, "--model", f"ollama:{name}"]
    done = subprocess.run(
        [*COMMAND, *args, "--write", "--json"],
        cwd=folder,
        env=os.environ | {"OLLAMA_HOST": host},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout)
    return done


def test_four_files_at_once_each_get_their_own_edit(real_model, tmp_path):
    name, host = real_model
    for file, data in NOTES.items():
        (tmp_path / file).write_bytes(data)
    done = replace_monday(name, host, tmp_path, *NOTES)
    # The files are the judge, since a small model may claim an edit that it did not make.
    for entry in json.loads(done.stdout)["files"]:
        old, new = (word.encode(entry["encoding"]) for word in ("Monday", "Friday"))
        assert (tmp_path / entry["path"]).read_bytes() == NOTES[entry["path"]].replace(old, new)
    assert done.returncode == 0


def address(host):
    return f"{host if '://' in host else f'http://{host}'}".rstrip("/")


def test_a_file_longer_than_the_default_context_is_edited_and_never_cut(real_model, tmp_path):
    (tmp_path / "list.md").write_bytes(LONG)
    done = replace_monday(*real_model, tmp_path, "list.md")
    [entry] = json.loads(done.stdout)["files"]
    saved = (tmp_path / "list.md").read_bytes()
    if done.returncode:  # A small model may lose its way, which must be said and cost nothing.
        assert saved == LONG
    else:
        assert saved == LONG.replace(b"Monday", b"Friday")
    assert entry["usage"]["input_tokens"] > 4096 * entry["usage"]["turns"] > 0


async def test_a_prompt_that_cannot_fit_is_refused(real_model):
    name, host = real_model
    prompt = ["Name the first row's number.", File.load(LONG, "list.md")]
    options = {"base_url": address(host), "settings": ModelSettings(max_tokens=1)}
    async with OllamaModel(name, context=4096, **options) as model:
        with pytest.raises(ModelError, match="context") as caught:
            await Agent(model=model).run(prompt)
    assert caught.value.result.problem.code == "too_long"


@pytest.mark.parametrize("wire", WIRES)
async def test_a_tool_using_run_streams(real_model, wire):
    name, host = real_model
    asked = []

    async def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        asked.append(city)
        return f"It is 17 degrees in {city}."

    url = address(host) + ("" if wire == "ollama" else "/v1")
    settings = ModelSettings(temperature=0, max_tokens=1000)
    async with WIRES[wire](name, base_url=url, api_key="", settings=settings) as model:
        tools = [get_temperature]
        agent = Agent("You are a helpful assistant.", tools=tools, model=model, max_turns=3)
        events = [event async for event in agent.stream("What is the temperature in Oslo?")]

    result, kinds = events[-1].result, [event.type for event in events]
    print(kinds, result)
    pieces = [e.text for e in events[kinds.index("tool_result") :] if e.type == "text"]
    assert asked == ["Oslo"]
    assert kinds.index("tool_call") < kinds.index("tool_result")
    assert len(pieces) > 1
    assert "".join(pieces) == result.output
    assert "Oslo" in result.output
    assert result.usage.input_tokens > result.usage.output_tokens > 0
