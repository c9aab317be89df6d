"""A cassette that a release recorded must replay in every later one. Never change its file."""

from pathlib import Path

from ringfence import Agent, Tool
from ringfence.testing import Cassette

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
LOOKUP = Tool(
    lambda ctx, arguments: "shipped", name="lookup", description="Find.", parameters=SCHEMA
)


def play(cassette):
    return Agent("Be brief.", tools=[LOOKUP], model=cassette).run_sync("Where is order 7?")


def test_a_cassette_of_format_1():
    result = play(Cassette(Path(__file__).with_name("cassette-1.json")))
    assert result.messages[1].tool_calls[0].arguments == {"order": 7}
    assert (result.output, result.usage.input_tokens) == ("Déjà shipped.", 70)
