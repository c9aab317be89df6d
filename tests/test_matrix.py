"""Each way to cross, against each kind of state: the right owner, or an error."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.crossings import KINDS, OWNERS, WAYS, request_of
from tests.models.server import FakeServer, Turn

SPECIFICATION = Path(__file__).parent.parent / "docs" / "specification.md"


def echo_the_key(request):
    return Turn(request.headers["authorization"].removeprefix("Bearer "))


@pytest.mark.parametrize("name", WAYS)
def test_each_owner_finds_its_own_state_or_an_error(name):
    way, refused = WAYS[name]
    with FakeServer(echo_the_key) as server:
        found = way(partial(request_of, server.url))
    assert [json.loads(text) for text in found] == [
        {kind: "error" if kind in refused else owner for kind in KINDS} for owner in OWNERS
    ]


def test_the_specification_shows_the_same_table():
    rows = [["Across", *KINDS]]
    for name, (_, refused) in WAYS.items():
        rows.append([name, *("✗" if kind in refused else "✓" for kind in KINDS)])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = head + "|---" * len(rows[0]) + "|\n" + "".join(body)
    assert f"\n{table}\n" in SPECIFICATION.read_text("utf-8"), table
