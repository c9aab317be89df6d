import inspect
import re
from dataclasses import dataclass
from typing import Annotated, NotRequired

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from typing_extensions import Doc, TypeAliasType, TypedDict

from ringfence import RequestContext, tool
from ringfence.tools.docstrings import split

AFTER = "Prices are in euros.\n\nReturns:\n    The weather.\n\nWarning:\n    city: no guess."


def described(docstring, **options):
    def weather(ctx: RequestContext, city: str, days: int = 1): ...

    weather.__doc__ = docstring
    made = tool(weather, **options)
    properties = made.parameters.get("properties", {})
    return made.description, {
        k: v["description"] for k, v in properties.items() if "description" in v
    }


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    ctx: It.\n    city: Its name,\n        in English.\n    days (int): How far.",
        "Arguments:\n  - `city`: Its name,\n    in English.\n\n  - `days` - How far.",
        "Args:\ncity: Its name,\n  in English.\ndays: How far.",
        "Parameters\n----------\ncity : str\n    Its name,\n    in English.\ndays\n    How far.",
        ":param str city: Its name,\n    in English.\n:param days: How far.\n:type days: int",
        "@param city: Its name,\n  in English.\n@param days: How far.",
    ],
)
def test_notes_move_to_the_schema_and_all_that_follows_them_stays(section):
    after = AFTER.replace("Returns:\n    ", "Returns\n-------\n") if "----" in section else AFTER
    assert described(f"Forecast.\n\n{section}\n\n{after}") == (
        f"Forecast.\n\n{after}",
        {"city": "Its name,\nin English.", "days": "How far."},
    )


def test_a_note_on_no_parameter_stays_under_its_heading():
    text = "Forecast.\n\nArgs:\n    town: Misspelt.\n    days: How far.\n    Both are needed."
    assert described(text) == (text.replace("    days: How far.\n", ""), {"days": "How far."})


def test_choices_and_shared_notes_are_kept():
    text = "Parameters\n---\ncity, days : {'a', 'b'}\n    Either.\n\nReturns\n---\ncity : str"
    both = "Either. ({'a', 'b'})"
    assert described(text) == ("Returns\n---\ncity : str", {"city": both, "days": both})


def test_a_tool_with_its_own_schema_keeps_its_whole_docstring():
    text = "Forecast.\n\nArgs:\n    city: Its name."
    assert described(text, parameters={"type": "object"})[0] == text


class Place(BaseModel):
    zip: Annotated[str, "Five digits"]


@dataclass
class Street:
    name: Annotated[str, "As signed"]


class House(TypedDict):
    number: NotRequired[Annotated[int, "On the door"]]
    street: Street


City = TypeAliasType("City", Annotated[str, "A city"])


def test_annotated_text_describes_wherever_it_stands():
    def find(
        a: Annotated[str, "Name of the city"],
        b: Annotated[int, Doc("A count")] | None,
        c: list[City],
        d: Annotated[Place | House, "Where."],
    ):
        """Find.

        Args:
            d: Not abroad.
        """

    schema = tool(find).parameters
    texts = [spec["description"] for spec in schema["properties"].values()]
    assert texts == ["Name of the city", "A count", "A city", "Where. Not abroad."]
    fields = {"Place": "zip", "House": "number", "Street": "name"}
    nested = [schema["$defs"][kind]["properties"][f]["description"] for kind, f in fields.items()]
    assert nested == ["Five digits", "On the door", "As signed"]


STARTS = [
    "",
    "Args:",
    "Parameters",
    "---",
    "Returns:",
    "a: W",
    "b (int): W",
    "x: W",
    ":param a: W",
    "W",
    "a",
]


@given(st.lists(st.tuples(st.sampled_from([0, 2, 4]), st.sampled_from(STARTS)), max_size=12))
def test_no_word_is_lost_or_repeated(rows):
    lines = [" " * depth + text.replace("W", f"w{n}.") for n, (depth, text) in enumerate(rows)]
    docstring = inspect.cleandoc("\n".join(lines))
    description, notes = split(docstring, {"a", "b"})
    found = re.findall(r"w\d+", " ".join([description, *notes.values()]))
    assert sorted(found) == sorted(re.findall(r"w\d+", docstring))
