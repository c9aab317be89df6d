"""Each name, argument, default, flag and marker of the first release. Never change the record."""

from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from ringfence.cli import main
from tests.released.calls import argument_breaks, flag_breaks, name_breaks

RECORD = Path(__file__).with_name("surface.txt")
LINES = RECORD.read_text("utf-8").splitlines()


def starting(*prefixes):
    return [line for line in LINES if line.startswith(prefixes)]


def test_the_record_is_that_of_the_release(released_tree):
    assert (released_tree / "tests/surface.txt").read_text("utf-8").splitlines() == LINES


def test_every_name_can_be_called_as_it_was():
    assert list(name_breaks(starting("ringfence.", " "))) == []


@pytest.mark.parametrize("line", starting("$ ringfence"), ids=lambda line: line.split(" -")[0])
def test_every_command_takes_what_it_took(line):
    assert list(flag_breaks(line, main)) == []


def test_the_plugin_has_its_options_markers_and_fixture(request):
    [options], [fixture] = starting("$ pytest"), starting("fixture")
    for option in options.split()[2:]:
        assert request.config.getoption(option) in (True, False)
    markers = {f"@pytest.mark.{m.partition(':')[0]}" for m in request.config.getini("markers")}
    assert markers >= set(starting("@"))
    assert not request.getfixturevalue(fixture.split()[1]).closed


@pytest.mark.parametrize(
    ("today", "why"),
    [
        (lambda x, /, b, c=1, *rest, d=None, e=object, **more: 0, None),
        (lambda a, b=0, c=1, *rest, new=0, e=2, d=None, **more: 0, None),
        (lambda a, /, b, *rest, d=None, e=2, **more: 0, "c cannot be passed"),
        (lambda a, /, renamed=0, c=1, *rest, d=None, e=2, **more: 0, "b cannot be passed"),
        (lambda a, b, /, c=1, *rest, d=None, e=2, **more: 0, "b cannot be passed"),
        (lambda a, /, b, *rest, c=1, d=None, e=2, **more: 0, "c cannot be passed"),
        (lambda a, /, c=1, b=0, *rest, d=None, e=2, **more: 0, "b has moved"),
        (lambda a, /, b, c=1, new=0, *rest, d=None, e=2, **more: 0, "rest has moved"),
        (lambda a, /, b, c=True, *rest, d=None, e=2, **more: 0, "the default of c"),
        (lambda a, /, b, c=1, *rest, d=None, e, **more: 0, "the default of e"),
        (lambda a, /, b, c=1, *rest, d=None, e=2: 0, "more cannot be passed"),
        (lambda a, /, b, c=1, *rest, d=None, e=2, new, **more: 0, "new is new"),
        (7, "it cannot be called"),
    ],
)
def test_the_check_of_arguments_tells_an_addition_from_a_break(today, why):
    found = list(argument_breaks("(a, /, b, c=1, *rest, d=None, e=..., **more)", today))
    assert found[0].startswith(why) if why else not found


def test_the_check_of_names_finds_each_kind_of_break():
    class Error(Exception):
        def run(self): ...

    app = SimpleNamespace(Error=Error, Other=KeyError, __all__=["Error"])
    lines = ["app.Gone", "    .x", "app.Error < KeyError", "    .run() async", "    .__call__()"]
    found = name_breaks([*lines, "app.Other = app.Error"], lambda _: app)
    assert list(found) == [
        "app.Gone is gone",
        "app.Error is not a KeyError",
        "app.Error.run has changed between sync and async",
        "app.Error.__call__ is gone",
        "app.Other has left __all__",
        "app.Other is not app.Error",
    ]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("go first second --key --mode=a[a]", None),
        ("went", "the command is gone"),
        ("go second first --key", "second is gone, or has moved"),
        ("go first second --key --kind", "--kind is gone"),
        ("go first second --key --mode=b", "the default of --mode"),
        ("go first second --key --mode=a[a|c]", "--mode has lost a choice"),
        ("go first second", "key is new"),
    ],
)
def test_the_check_of_flags_tells_an_addition_from_a_break(line, why):
    mode = click.Option(["--mode"], default="a", type=click.Choice(["a", "b"]))
    key = click.Option(["--key"], required=True)
    go = click.Command("go", params=[*map(click.Argument, (["first"], ["second"])), mode, key])
    found = list(flag_breaks(f"$ app {line}", click.Group(commands=[go])))
    assert found[0].startswith(why) if why else not found
