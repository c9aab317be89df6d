"""The tables for journals, and a lease on a user's store, as they were first written."""

import json
import shutil
from pathlib import Path

from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Head, Key, erased_at, journals

HERE = Path(__file__).parent
KEY = Key("ada", "job", "1")


async def test_a_database_with_journals(tmp_path):
    with open_store(f"sqlite:///{shutil.copy(HERE / 'journals-1.sqlite', tmp_path)}") as store:
        log = journals(store)
        head, entries = await log.read(KEY)
        assert head == Head(KEY, 2, "running", "support", "chat", {"n": 1}, head.held, head.due)
        assert entries == ['{"text":"Café"}', "2"]
        assert store.get("ada", "note", "a").data == {"text": "mine"}
        assert (bool(erased_at(store, "bob")), erased_at(store, "ada")) == (True, 0)
        await log.commit(Change(key=KEY, force=True, at=2, entries=["3"], queue=""))
        assert (await log.first_in_queue("ada", "job", "chat")).key.id == "2"


def test_a_lease_in_a_record(own_store):
    saved = json.loads((HERE / "lease-1.json").read_text())
    own_store.write("ada", Write("ringfence.lease", saved["id"], saved["data"]))
    assert journals(own_store).read_sync(KEY)[0].state == "running"
