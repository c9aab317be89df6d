import json
import os
import subprocess

import pytest

from ringfence import Agent
from ringfence.models import AnthropicModel, ModelSettings, OpenAIModel
from tests.cli.harness import COMMAND

# The first test may have to download the model.
pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

NOTES = {
    "budget.md": b"# Budget\n\nThe review is on Monday.\nBring the figures.\n",
    "café menu.md": "# Café\r\n\r\nWe are closed on Monday.\r\nSoup is 4 €.\r\n".encode("cp1252"),
    "garden.md": "# Garden\n\nPlant the beans on Monday.".encode("utf-16"),
    "trip.md": "# Trip\r\n\r\nOur train leaves on Monday.\r\nPack light.\r\n".encode("utf-8-sig"),
}


def test_four_files_at_once_each_get_their_own_edit(real_model, tmp_path):
    name, host = real_model
    for file, data in NOTES.items():
        (tmp_path / file).write_bytes(data)
    args = ["run", "Replace Monday with Friday", *NOTES, "--model", f"ollama:{name}"]
    done = subprocess.run(
        [*COMMAND, *args, "--write", "--json"],
        cwd=tmp_path,
        env=os.environ | {"OLLAMA_HOST": host},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout)
    # The files are the judge, since a small model may claim an edit that it did not make.
    for entry in json.loads(done.stdout)["files"]:
        old, new = (word.encode(entry["encoding"]) for word in ("Monday", "Friday"))
        assert (tmp_path / entry["path"]).read_bytes() == NOTES[entry["path"]].replace(old, new)
    assert done.returncode == 0


@pytest.mark.parametrize("wire", [OpenAIModel, AnthropicModel])
async def test_a_tool_using_run_streams(real_model, wire):
    name, host = real_model
    asked = []

    async def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        asked.append(city)
        return f"It is 17 degrees in {city}."

    url = f"{host if '://' in host else f'http://{host}'}".rstrip("/")
    settings = ModelSettings(temperature=0, max_tokens=1000)
    async with wire(name, base_url=f"{url}/v1", api_key="", settings=settings) as model:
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
