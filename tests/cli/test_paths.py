import os
from pathlib import Path

import pytest

from ringfence.cli.files import targets as paths
from ringfence.errors import UsageError


def names(*arguments):
    return [target.name for target in paths.targets(arguments)]


def test_a_folder_leaves_out_what_is_hidden_ignored_or_linked(make):
    make("n/b.md", "n/a/é ü.csv", "n/.env", "n/~$b.docx", "n/node_modules/x.js", "out.md")
    make("n/build/x.md", "n/a/x.log", "n/env/pyvenv.cfg", ".git/config")
    make(".gitignore", data=b"build/\n*.log\n")
    os.symlink("../out.md", "n/link.md")
    os.symlink(".", "n/loop")
    assert names("n") == names("n/") == ["n/a/é ü.csv", "n/b.md"]
    assert names(".") == ["n/a/é ü.csv", "n/b.md", "out.md"]
    assert names("n/.env", "n/build", "n/link.md") == ["n/.env", "n/build/x.md", "n/link.md"]


def test_patterns_and_names_that_look_like_them(make, monkeypatch, tmp_path):
    make("b.md", "a.md", "d/e/c.md", "[ab].md", "x.csv")
    assert names("?.md") == ["a.md", "b.md"]
    assert names("**/c.md") == ["d/e/c.md"]
    assert names("[ab].md") == ["[ab].md"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert names("~/*.csv") == [str(tmp_path / "x.csv")]


def test_every_name_of_one_file_is_one_target(make, tmp_path):
    make("d/a.md")
    os.symlink("d/a.md", "soft.md")
    os.link("d/a.md", "hard.md")
    found = paths.targets(["d", "./d/a.md", "soft.md", "hard.md", str(tmp_path / "d/a.md")])
    assert found == [paths.Target("d/a.md", named=True)]


def test_a_name_that_leads_nowhere_says_why(make, monkeypatch):
    make("empty/.hidden")
    errors = [target.error for target in paths.targets(["*.md", "empty", "e*"])]
    assert [error[:15] for error in errors] == ["Nothing matches", "It has no files"]

    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", refuse)
        assert "Permission denied" in paths.targets(["empty"])[0].error


def test_the_limit_on_files(make, monkeypatch):
    make("a", "b", "c")
    monkeypatch.setattr(paths, "MAX_FILES", 2)
    assert names("a", "b") == ["a", "b"]
    with pytest.raises(UsageError, match="limit of 2 files"):
        names(".")
