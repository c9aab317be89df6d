"""`[tool.ringfence]`, the pre-commit hook, and warnings about what accepts nothing."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringfence.cli import main
from tests.audit.support import write

APP = """\
user = None
ready = False
def login(name):
    global user, ready
    user, ready = name, True
"""
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {"src/app.py": APP, "src/old/legacy.py": APP, "extra.py": APP, ".git/HEAD": ""}
    monkeypatch.chdir(write(tmp_path, files))


def run(*args):
    return CliRunner().invoke(main, ["audit", *args], catch_exceptions=False)


def configure(text):
    Path("pyproject.toml").write_text(f"[tool.ringfence]\n{text}\n")


def report(*args):
    return json.loads(run(*args, "--format", "json").output)


def names(*args):
    return sorted(each["name"] for each in report(*args)["findings"])


def warnings(*args):
    return [f"{each['line']}: {each['reason']}" for each in report(*args)["warnings"]]


def test_settings_apply_from_any_folder_and_flags_win(monkeypatch):
    configure('paths = ["src"]\nexclude = ["old/"]\nmin-severity = "high"\npollution-allow = []')
    monkeypatch.chdir("src/old")
    assert names() == ["app.user"]
    assert names("--min-severity", "low") == ["app.ready", "app.user"]
    assert names("legacy.py") == ["legacy.user"]
    assert names("../..") == ["app.user", "extra.user"]


def test_the_format_the_rules_to_ignore_and_the_baseline():
    configure('format = "json"\nignore = ["global-rebound"]')
    assert json.loads(run().output)["findings"] == []
    configure('baseline = "known.json"')
    assert "--write-baseline" in run().output
    assert run("--write-baseline", "known.json").exit_code == 0
    assert run().output == "Findings: none. Files read: 3. In the baseline: 6.\n"


def test_a_path_brings_the_settings_of_its_own_repository(tmp_path):
    configure('min-severity = "high"')
    write(tmp_path, {"src/pyproject.toml": 'name = "ringfence-user"', "other/.git/HEAD": ""})
    write(tmp_path, {"other/app.py": APP, "other/pyproject.toml": "not [ toml"})
    assert names("src/app.py") == ["app.user"]
    assert names("other") == ["app.ready", "app.user"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('min_severity = "high"', "Did you mean min-severity?"),
        ("zzz = 1", "They are paths, exclude"),
        ('min-severity = "HIGH"', "Use one of high, medium, low"),
        ('exclude = "old"', 'Write exclude = ["..."]'),
        ('ignore = ["global-rebund"]', "Did you mean global-rebound?"),
        ("baseline = 1", "baseline must be"),
        ('paths = ["nowhere"]', "nowhere does not exist"),
        ("paths = [", "pyproject.toml"),
    ],
)
def test_a_bad_setting_names_its_fix(text, message):
    configure(text)
    result = run()
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'\xef\xbb\xbf[tool.ringfence]\r\nmin-severity = "high"\r\n', "Findings: 3 high. Files"),
        ("[tool.ringfence]".encode("utf-16"), "Save it as UTF-8"),
        (b"[tool]\nringfence = 1", "Write [tool.ringfence]"),
    ],
)
def test_the_file_as_people_save_it(data, message):
    Path("pyproject.toml").write_bytes(data)
    assert message in run().output


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    key=st.sampled_from(["paths", "exclude", "ignore", "min-severity", "format", "baseline"]),
    value=st.recursive(st.booleans() | st.text("![]*\\-az\0", max_size=5), st.lists, max_leaves=3),
)
def test_any_value_is_used_or_refused(key, value):
    configure(f"{key} = {json.dumps(value)}")
    result = run()
    assert "Findings:" in result.output or result.exit_code == 2


def test_the_hook_reads_the_whole_project_with_no_settings():
    hook = dict(re.findall(r"(\w+): (.+)", (ROOT / ".pre-commit-hooks.yaml").read_text()))
    assert hook["pass_filenames"] == "false"
    result = CliRunner().invoke(main, shlex.split(hook["entry"])[1:])
    assert result.exit_code == 1
    assert "Files read: 3." in result.output


def test_a_comment_that_does_nothing_is_a_warning():
    Path("extra.py").write_text(
        "a = []  # ringfence: ignore[shared-container, unlocked-cache]\n"
        "b = []  # ringfence: ignore[shared-contianer]\n"
        "c = []  # ringfence: ignore\n"
        "d = []  # ringfence: ignore[shared-container\n"
        "e = []  # Ringfence: ingore\n"
        "f = []  # ringfence: ignore[zzz]\n"
        "# ringfence: a toolkit\n"
        "def add(x): a.append(x)\n"
    )
    *first, last = warnings("extra.py")
    assert first == [
        "1: this ignore[unlocked-cache] is unused. Remove it",
        "2: no rule is called shared-contianer. Did you mean shared-container?",
        "3: this ignore is unused. Remove it",
        "4: this comment is mistyped. Write # ringfence: ignore[RULE]",
        "5: this comment is mistyped. Write # ringfence: ignore[RULE]",
    ]
    assert "The rules are global-rebound, " in last
    result = run("extra.py")
    assert result.exit_code == 0
    assert "extra.py:3: warning: this ignore is unused" in result.output
    assert result.output.endswith("Warnings: 6.\n")


def test_a_baseline_entry_is_stale_only_if_its_file_was_read_or_is_gone():
    run("--write-baseline", "known.json")
    assert warnings("--baseline", "known.json", "--min-severity", "high") == []
    Path("src/app.py").write_text(APP.replace("True", "True  # ringfence: ignore"))
    assert warnings("extra.py", "--baseline", "known.json") == []
    Path("src/old/legacy.py").unlink()
    stale = warnings("--baseline", "known.json")
    assert [each.split()[4] for each in stale] == [
        "app.ready",
        "app.user",
        "legacy.ready",
        "legacy.user",
    ]


def test_an_entry_under_another_rule_accepts_all_but_a_high_finding():
    entries = [
        {"path": "extra.py", "name": f"extra.{name}", "rule": "unlocked-cache"}
        for name in ("user", "ready")
    ]
    Path("known.json").write_text(json.dumps({"version": 1, "findings": entries}))
    assert names("extra.py", "--baseline", "known.json") == ["extra.user"]


def test_a_baseline_of_the_first_release_accepts_what_it_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "apps")
    result = run("faulty", "--baseline", "baseline-1.json")
    assert result.output == "Findings: none. Files read: 5. In the baseline: 8.\n"
