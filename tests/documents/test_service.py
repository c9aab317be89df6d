import pytest

from ringfence import RequestContext
from ringfence.documents import Document, DocumentInfo, Documents
from ringfence.errors import (
    BusinessRuleViolation,
    ConflictError,
    ContextClosedError,
    LimitError,
    NotFoundError,
    StoreError,
    UsageError,
)
from ringfence.store import Write, open_store


@pytest.fixture
def ctx():
    return RequestContext(owner="ada")


@pytest.fixture
def memory():
    return open_store("memory:")


def test_history_is_bounded_in_count_and_bytes(store, ctx):
    documents = Documents(store, max_versions=2, max_history_bytes=10)
    doc = documents.create(ctx, "t", "1")
    for content, kept in [
        ("2", (1, 2)),
        ("3", (1, 2, 3)),
        ("é" * 5, (2, 3, 4)),
        ("far over the bound", (4, 5)),
        ("6", (6,)),
    ]:
        doc = documents.update(ctx, doc.id, content, version=doc.version)
        assert documents.get(ctx, doc.id) == doc == Document(doc.id, "t", content, kept[-1])
        assert documents.list(ctx) == [DocumentInfo(doc.id, "t", kept)]
        assert len(store.list("ada", "document-text")) == len(kept)
        assert documents.get(ctx, doc.id, version=kept[0]).version == kept[0]
    with pytest.raises(NotFoundError, match="no version 5"):
        documents.get(ctx, doc.id, version=5)
    documents.update(ctx, doc.id, "7", version=6)
    assert documents.get(ctx, doc.id, version=6).content == "6"
    with pytest.raises(ConflictError, match="at version 7, not 6"):
        documents.delete(ctx, doc.id, version=6)
    documents.delete(ctx, doc.id, version=7)
    assert documents.list(ctx) == store.list("ada", "document-text") == []


def test_the_largest_document_round_trips(store, ctx):
    documents, text = Documents(store), "\0\ud800é\r\n".ljust(16 << 20, "x")
    doc = documents.create(ctx, "big", text)
    with pytest.raises(LimitError, match="16,777,216"):
        documents.edit(ctx, doc.id, "é", "éé")
    assert documents.get(ctx, doc.id) == doc


def test_another_owners_id_looks_like_no_id(store, ctx):
    documents, bob = Documents(store), RequestContext(owner="bob")
    doc = documents.create(ctx, "t", "text")

    def errors():
        for call in [
            lambda: documents.get(bob, doc.id),
            lambda: documents.get(bob, doc.id, version=1),
            lambda: documents.update(bob, doc.id, "x", version=1),
            lambda: documents.edit(bob, doc.id, "text", "x"),
            lambda: documents.delete(bob, doc.id, version=1),
        ]:
            with pytest.raises(NotFoundError) as caught:
                call()
            yield str(caught.value)

    while_it_exists = list(errors())
    assert documents.list(bob) == []
    documents.delete(ctx, doc.id, version=1)
    assert list(errors()) == while_it_exists


@pytest.mark.parametrize("how", ["edit", "update", "delete"])
def test_a_write_that_slips_in_is_never_lost(memory, ctx, how):
    documents = Documents(memory)
    doc = documents.create(ctx, "t", "a b")

    def write(*args):
        del memory.write
        documents.edit(ctx, doc.id, "a", "A")
        memory.write(*args)

    memory.write = write
    if how == "edit":
        assert documents.edit(ctx, doc.id, "b", "B").content == "A B"
    else:
        with pytest.raises(ConflictError):
            getattr(documents, how)(ctx, doc.id, *["new"] * (how == "update"), version=1)
        assert documents.get(ctx, doc.id).content == "A b"


def test_a_reader_follows_a_writer_who_drops_its_version(memory, ctx):
    documents, get = Documents(memory, max_versions=0), memory.get
    doc = documents.create(ctx, "t", "old")

    def overtaken(*args):
        del memory.get
        head = get(*args)
        documents.update(ctx, doc.id, "new", version=1)
        return head

    memory.get = overtaken
    assert documents.get(ctx, doc.id).content == "new"


@pytest.mark.parametrize(("find", "why"), [("b", "not in"), ("aa", "ambiguous"), ("", "ambiguous")])
def test_an_edit_needs_exactly_one_match(memory, ctx, find, why):
    documents = Documents(memory)
    doc = documents.create(ctx, "t", "aaa")
    with pytest.raises(BusinessRuleViolation, match=why):
        documents.edit(ctx, doc.id, find, "x")
    assert documents.get(ctx, doc.id) == doc
    assert documents.edit(ctx, documents.create(ctx, "empty").id, "", r"\1").content == r"\1"


def test_damage_and_newer_formats_are_store_errors(memory, ctx):
    documents = Documents(memory)
    doc = documents.create(ctx, "t")
    memory.write("ada", Write("document-text", f"{doc.id}/1", None))
    with pytest.raises(StoreError, match="missing"):
        documents.get(ctx, doc.id)
    memory.write("ada", Write("document", doc.id, {"format": 2}))
    with pytest.raises(StoreError, match="Upgrade"):
        documents.update(ctx, doc.id, "x", version=2)


def test_bad_calls(memory, ctx):
    documents = Documents(memory)
    doc = documents.create(ctx, "t")
    for call in [
        lambda: Documents("memory:"),
        lambda: Documents(memory, page_size=0),
        lambda: Documents(memory, page_size=90_001),
        lambda: Documents(memory, max_versions=None),
        lambda: Documents(memory, max_history_bytes=-1),
        lambda: documents.create("title", "content"),
        lambda: documents.create(RequestContext(), "t"),
        lambda: documents.create(ctx, "t", b"bytes"),
        lambda: documents.create(ctx, None),
        lambda: documents.get(ctx, None),
        lambda: documents.get(ctx, doc.id, version="1"),
        lambda: documents.update(ctx, doc.id, None, version=1),
        lambda: documents.update(ctx, "made-up", "x", version=0),
        lambda: documents.delete(ctx, doc.id, version=None),
        lambda: documents.edit(ctx, doc.id, "", None),
    ]:
        with pytest.raises(UsageError):
            call()
    ctx.close()
    with pytest.raises(ContextClosedError):
        documents.get(ctx, doc.id)
