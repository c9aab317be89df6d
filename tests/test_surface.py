"""Every public name, signature and flag. Programs rely on them, so they change only on purpose.

To record an addition, run `python -m tests.test_surface`. Nothing released may be removed.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path
from unittest.mock import Mock

import click

import pytest_ringfence
import ringfence
from ringfence.agent import Stream
from ringfence.cli import main
from ringfence.context import Batch

RECORD = Path(__file__).with_name("surface.txt")
PACKAGES = (
    *("", ".errors", ".context", ".tools", ".models", ".store", ".agent", ".documents", ".memory"),
    *(
        ".durable",
        ".limits",
        ".plans",
        ".assign",
        ".mcp",
        ".a2a",
        ".integrations",
        ".integrations.celery",
    ),
    *(".integrations.otel", ".testing", ".audit", ".cli"),
)


def signature(fn):
    """Names, kinds and defaults. Hints are left out, since each Python prints them differently."""

    def bare(p):
        plain = isinstance(p.default, int | float | str | tuple | None) or p.default is p.empty
        return p.replace(annotation=p.empty, default=p.default if plain else ...)

    given = inspect.signature(fn).parameters.values()
    parameters = [bare(p) for p in given if p.name != "self" and not p.name.startswith("_")]
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return text + " async" * inspect.iscoroutinefunction(fn)


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("ringfence")]
    made = any("__init__" in vars(b) for b in ours) and not getattr(value, "_is_protocol", False)
    made = made and value not in (Stream, Batch)  # Only `agent.stream` and `fan_out` make them.
    bases = [b.__name__ for b in value.__bases__] if issubclass(value, Exception) else []
    yield name + (signature(value.__init__) if made else "") + "".join(f" < {b}" for b in bases)
    fields = {f.name for f in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    members = {m for base in ours for m in (*vars(base), *inspect.get_annotations(base))}
    protocols = {"__enter__", "__aenter__", "__call__", "__aiter__", "__iter__"}
    for member in sorted(members.difference(fields)):
        if not member.startswith("_") or member in protocols:
            found = getattr(value, member, None)
            yield f"    .{member}" + (signature(found) if inspect.isroutine(found) else "")


def flag(p):
    default = f"={p.default}" if type(p.default) in (int, str) else ""
    choices = f"[{'|'.join(p.type.choices)}]" if isinstance(p.type, click.Choice) else ""
    return "/".join(p.opts + p.secondary_opts) + default + choices


def commands(path, command):
    yield " ".join([path, *map(flag, command.params)])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(f"{path} {name}", command.get_command(context, name))


def plugin():
    parser = Mock()
    pytest_ringfence.pytest_addoption(parser)
    yield " ".join(["$ pytest", *(c.args[0] for c in parser.getgroup().addoption.call_args_list)])
    yield from (f"@pytest.mark.{marker.partition(':')[0]}" for marker in pytest_ringfence._MARKERS)
    yield f"fixture {pytest_ringfence.request_context.name}"


def surface():
    seen = {}
    for package in PACKAGES:
        module = importlib.import_module(f"ringfence{package}")
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            first = seen.setdefault(id(value), path)
            yield from describe(path, value) if first == path else [f"{path} = {first}"]
    yield from commands("$ ringfence", main)
    yield from plugin()


def test_the_surface_is_as_recorded():
    assert list(surface()) == RECORD.read_text("utf-8").splitlines()


def test_every_package_is_listed_and_the_top_level_is_small():
    folders = {f".{p.parent.name}" for p in Path(ringfence.__path__[0]).glob("[a-z]*/__init__.py")}
    assert folders <= set(PACKAGES)
    assert len(ringfence.__all__) <= 26


def test_every_error_is_ours():
    errors = importlib.import_module("ringfence.errors")
    assert all(issubclass(getattr(errors, n), errors.RingfenceError) for n in errors.__all__)


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", "utf-8")
