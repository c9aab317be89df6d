import shutil
import sys
import uuid

import pytest
import redis

from ringfence.store import open_store
from tests.integrations.servers import ROOT, started, wait_for

EXAMPLE = ROOT / "examples/nightly"


@pytest.fixture(params=["apscheduler", "celery"])
def flags(request):
    """The flags for two sweeps. Each has a queue of its own, so that none is delivered again."""
    if request.param == "apscheduler":
        yield iter([(), ()])
        return
    url, queues = request.getfixturevalue("redis_url"), [uuid.uuid4().hex for _ in range(2)]
    yield (("--celery", url, "--queue", queue) for queue in queues)
    with redis.Redis.from_url(url) as client:
        client.delete(*queues, *(f"_kombu.binding.{queue}" for queue in queues))


def test_each_owners_files_are_summarized_once_until_they_change(flags, tmp_path):
    inbox, log = shutil.copytree(EXAMPLE / "inbox", tmp_path / "inbox"), tmp_path / "log"

    def sweep():
        command = (sys.executable, EXAMPLE / "nightly.py", "inbox", *next(flags))
        with (
            log.open("w") as out,
            started(*command, cwd=tmp_path, stdout=out, stderr=out) as process,
        ):
            wait_for(lambda: log.read_text().count(" tokens\n") >= 2 or process.poll() is not None)
        assert "ada/a-folder.txt failed: " in log.read_text()
        return sorted(line for line in log.read_text().splitlines() if ".txt: " in line)

    (inbox / "README").touch()
    (inbox / "ada/a-folder.txt").mkdir()  # It fails, and the others go on.
    assert sweep() == [
        "ada/backups.txt: 'Backups failed twice this week.'",
        "ada/release.txt: 'The release moves to Thursday.'",
        "bob/release.txt: 'The release notes are ready for review.'",
    ]
    (inbox / "bob/release.txt").write_text("They are published. Thanks.")
    assert sweep() == [
        "ada/backups.txt: unchanged",
        "ada/release.txt: unchanged",
        "bob/release.txt: 'They are published.'",
    ]
    assert "ada used 0 tokens" in log.read_text()
    with open_store(f"sqlite:///{tmp_path}/nightly.db") as store:
        kept = [
            store.get(owner, "summary", "release.txt").data["summary"] for owner in ("ada", "bob")
        ]
    assert kept == ["The release moves to Thursday.", "They are published."]
