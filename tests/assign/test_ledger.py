import asyncio
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ringfence import RequestContext
from ringfence.assign import Assigner
from ringfence.errors import ToolError, UsageError


def ledger_of(*calls, error="No.", **options):
    async def backend(ctx, target, agent):
        if target.kind == "pr":
            raise ToolError(error)

    async def main():
        with RequestContext() as ctx:
            for call in calls:
                await assigner.assign(ctx, **call)
        return assigner.ledger(ctx)

    assigner = Assigner(backend, min_interval=0, **options)
    return asyncio.run(main())


def outputs_in(path):
    """Read as the Actions runner does: a value ends at the first line equal to its delimiter."""
    text = path.read_text(encoding="utf-8")
    return {name: value for name, _, value in re.findall(r"(\w+)<<(.+)\n((?s:.*?))\n\2\n", text)}


def test_outputs_and_summary_are_appended_to_the_files_that_actions_names(tmp_path, monkeypatch):
    output, summary = tmp_path / "output", tmp_path / "summary"
    output.write_text("earlier<<x\n1\nx\n")
    monkeypatch.setenv("GITHUB_OUTPUT", str(output))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    calls = [{"issue_number": 7}, {"pull_number": 8}, {"issue_number": 9}, {"issue_number": 10}]
    ledger = ledger_of(*calls, max_calls=3, error="É\nEOF\nassigned=x")
    ledger.write_outputs()
    ledger.write_summary()
    assert outputs_in(output) == {
        "earlier": "1",
        "assigned": "issue:7:copilot\nissue:9:copilot",
        "assignment_errors": "pr:8:copilot:É EOF assigned=x",
        "assignment_error_count": "1",
    }
    assert summary.read_text(encoding="utf-8").splitlines()[3:] == [
        "- **Assigned** `issue:7:copilot`",
        "- **Failed** `pr:8:copilot`: `É EOF assigned=x`",
        "- **Assigned** `issue:9:copilot`",
        "- **Skipped** `issue:10:copilot`: "
        "`The limit of 3 assignment(s) for this request is used up.`",
    ]


def test_an_empty_ledger(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_OUTPUT", raising=False)
    ledger = ledger_of()
    ledger.write_outputs(tmp_path / "out")
    assert list(outputs_in(tmp_path / "out").values()) == ["", "", "0"]
    assert ledger.summary().endswith("\nNone.\n")
    with pytest.raises(UsageError, match="GITHUB_OUTPUT is not set"):
        ledger.write_outputs()
    with pytest.raises(UsageError, match="Cannot write"):
        ledger.write_summary(tmp_path)


TEXT = st.text(st.sampled_from("`*_[]()<>#@|\\!\n\r a\x1b\u202e\ud800"), max_size=12)


@given(TEXT, TEXT)
@example("`[a](b)", "``\n# <b>@all</b> `")
def test_users_text_stays_text(agent, error):
    summary = ledger_of(
        {"pull_number": 1, "agent": agent}, {"pull_number": 2}, error=error
    ).summary()
    assert all(line.isprintable() for line in summary.split("\n"))
    for item in [t for t in MarkdownIt().parse(summary) if t.type == "inline"][1:]:
        outside = "".join(t.content or t.markup for t in item.children if t.type != "code_inline")
        assert outside in ("**Failed** : ", "**Skipped** : ")


def test_refused_calls_and_messages_are_bounded_but_counted():
    calls = [*[{}] * 1002, {"pull_number": 1}, {"issue_number": 2}]
    ledger = ledger_of(*calls, error="x" * 10**6)
    assert (len(ledger.results), ledger.error_count) == (1001, 1003)
    assert len(ledger.results[-1].error) == 1000
    assert ledger.summary().endswith("- 3 more skipped or invalid\n")
