from pathlib import Path

from tests.released.tree import python


def test_correct_code_on_common_libraries_passes_and_a_leak_through_them_does_not(tmp_path):
    said = python(Path(__file__).with_name("with_libraries.py"), cwd=tmp_path)
    paths = sorted(line.partition(", at __main__.")[2] for line in said.splitlines()[1:-1])
    holders = [path.split(".")[0].split("[")[0] for path in paths]
    assert holders == ["client", "rows", "session", "settings", "site", "store"]
    assert paths[-2] == "site.config['USER']"
