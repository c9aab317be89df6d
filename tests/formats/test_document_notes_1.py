import json
from contextlib import suppress
from pathlib import Path

import pytest

from ringfence import RequestContext
from ringfence.documents import Documents
from ringfence.errors import ToolError
from ringfence.store import Write, open_store


@pytest.mark.parametrize(("format", "text"), [(1, "new"), (2, "old")])
async def test_what_the_model_had_read_counts_unless_the_notes_are_newer(format, text):
    saved = json.loads(Path(__file__).with_name("document-notes-1.json").read_text())
    saved["snapshot"]["values"]["ringfence.documents"]["format"] = format
    store, ctx = open_store("memory:"), RequestContext.restore(saved["snapshot"])
    store.write("ada", *(Write(*record) for record in saved["records"]))
    documents = Documents(store)
    with suppress(ToolError):
        await documents._tools.update_document(ctx, "new")
    assert documents.get(ctx, ctx.document).content == text
