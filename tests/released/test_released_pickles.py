"""What the first release pickled, as a job store may hold it, opens with every field in place."""

import copy
import pickle
from dataclasses import dataclass, fields

import pytest

from ringfence import Message, PromptCache, RequestVar, RunResult, Usage
from ringfence.errors import UsageError
from ringfence.models import ModelReply
from tests.released.tree import python

VALUES = """
from ringfence import *
from ringfence.errors import *
from ringfence.models import *

call = ToolCall("find", {"a": 1}, "1")
message = Message("user", "Hi", (call,), images=(Image("https://example.com/a.png"),), extra={})
settings = ModelSettings(max_tokens=5, extra_body={"top_p": 1}, extra_headers={"x": "y"})
result = RunResult("done", "Hi", (message,), Usage(1, 2, 3, 4, 5), "note", "ollama:x", "Hi")
values = [
    *(call, message, settings, result, Budget(max_turns=1, timeout=2), result.usage),
    *(ModelReply(message, 1, 2), ModelRequest("Be brief", (message,), settings=settings)),
    Event(1, "done", result=result),
]
errors = [ModelError("down", status=503), IncompleteRunError("short"), ToolError("no")]
"""


def test_the_releases_pickles_open(tmp_path, released_env):
    script = tmp_path / "dump.py"
    script.write_text(f"{VALUES}\nimport pickle\nprint(pickle.dumps((values, errors)).hex())")
    values, errors = pickle.loads(bytes.fromhex(python(script, env=released_env)))
    exec(VALUES, today := {})
    for opened, made in zip(values, today["values"], strict=True):
        names = [field.name for field in fields(made)]
        assert [getattr(opened, name) for name in names] == [getattr(made, name) for name in names]
    assert repr(errors) == repr(today["errors"])
    assert (errors[0].status, errors[0].code, errors[1].result) == (503, None, None)


@dataclass(frozen=True)
class Tagged(Message):
    tag: str = ""


@dataclass(frozen=True)
class RawReply(ModelReply):
    tag: str = ""


@dataclass(frozen=True)
class Scored(RunResult):
    tag: str = ""


@dataclass(frozen=True)
class Billed(Usage):
    tag: str = ""


@pytest.mark.parametrize(
    "value",
    [
        Tagged("user", tag="x"),
        RawReply(Message("assistant"), tag="x"),
        Scored("done", "", (), Usage(), None, None, tag="x"),
        Billed(1, tag="x"),
    ],
)
def test_a_subclass_keeps_its_own_fields_in_a_copy(value):
    assert copy.copy(value) == copy.deepcopy(value) == value


@pytest.mark.parametrize("shared", [PromptCache(), RequestVar("x")])
def test_a_shared_objects_copy_is_itself_and_its_pickle_is_explained(shared):
    assert copy.copy(shared) is copy.deepcopy(shared) is shared
    with pytest.raises(UsageError, match="module level"):
        pickle.dumps(shared)
