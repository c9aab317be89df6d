import json

import pytest
from click.testing import CliRunner

from ringfence.cli import main
from ringfence.documents import Documents


def demo(*args, **env):
    return CliRunner().invoke(main, ["demo", *args], env=env, catch_exceptions=False)


@pytest.mark.parametrize("loops", [1, 7])
def test_json_has_both_counts(loops):
    report = json.loads(demo("--loops", str(loops), "--json").stdout)
    assert all(report[way].pop("seconds") > 0 for way in ("ringfence", "shared_variable"))
    assert report == {
        "version": 1,
        "model": "scripted",
        "loops": loops,
        "ringfence": {"right": loops, "wrong": 0},
        "shared_variable": {"right": 1, "wrong": loops - 1},
    }


def test_the_counts_come_from_the_documents(monkeypatch):
    edit = Documents.edit

    def stray(self, ctx, id, *change):
        return edit(self, ctx, self.list(ctx)[0].id, *change)

    monkeypatch.setattr(Documents, "edit", stray)
    result = demo("--loops", "5")
    assert (result.exit_code, result.stdout.count("4 of 5 edits")) == (1, 2)
    assert result.stdout.count("  X....\n") == 2


def test_many_loops_get_no_grid():
    assert "++" not in demo("--loops", "401").stdout


@pytest.mark.parametrize("loops", ["0", "10001", "many"])
def test_a_wrong_number_of_loops(loops):
    assert demo("--loops", loops).exit_code == 2
