import json
from pathlib import Path
from types import SimpleNamespace

from ringfence import RequestContext, RequestVar


def test_a_snapshot_of_format_2():
    saved = json.loads(Path(__file__).with_name("snapshot-2.json").read_text())
    notes = RequestVar("notes", factory=list, portable=True)
    with RequestContext.restore(saved, quota=SimpleNamespace(spent=None)) as ctx:
        assert (ctx.owner, ctx.remaining.max_cost) == ("ada", 0.25)
        assert (notes.get(), notes.get(ctx=ctx.child())) == (["start"], [])
        assert ctx.snapshot() == saved
