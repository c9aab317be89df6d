import json
import time
from pathlib import Path

import pytest

from ringfence import RequestContext, Usage
from ringfence.errors import ModelError
from ringfence.limits import Quota, RateLimit
from ringfence.store import Write, open_store


async def test_a_stored_quota_and_rate_still_count(monkeypatch):
    store = open_store("memory:")
    for owner, *write in json.loads(Path(__file__).with_name("limits-1.json").read_text()):
        store.write(owner, Write(*write))
    monkeypatch.setattr(time, "time", lambda: 1798219650.0)
    usage = await Quota(store).spent(RequestContext(owner="ada"))
    assert (usage, usage.cost) == (Usage(1, 0, 30, 7, 12), 0.000116)
    with pytest.raises(ModelError, match="no room"):
        await RateLimit(store, "k", tokens_per_minute=40)._acquire(4, time.monotonic())
