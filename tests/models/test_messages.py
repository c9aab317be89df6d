import base64
import copy
import io
import pickle
from dataclasses import replace

import pytest

from ringfence._messages import compose, media, own_copy
from ringfence._messages.saved import check_history, dump_message, load_message, saved_format
from ringfence.errors import UsageError
from ringfence.models import File, Image, Message, ModelSettings, ToolCall

PNG, PDF = Image.load(b"\x89PNG"), File.load(b"%PDF-1.7", "a.pdf")


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"\x89PNG.", "png"),
        (b"\xff\xd8\xff.", "jpeg"),
        (b"GIF89a", "gif"),
        (b"RIFF....WEBP", "webp"),
    ],
)
def test_an_image_is_known_by_its_bytes(tmp_path, data, kind):
    (path := tmp_path / "picture.txt").write_bytes(data)
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    assert Image.load(data) == Image.load(path) == Image.load(str(path)) == Image(url)


def test_what_is_not_an_image_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(media, "MAX_BYTES", 20)
    (large := tmp_path / "large.png").write_bytes(b"\x89PNG" * 6)
    for source, said in ((b"RIFF....WAVE", "Convert"), (tmp_path, "its path"), (large, "limit")):
        with pytest.raises(UsageError, match=said):
            Image.load(source)
    for source in (io.BytesIO(b"GIF89a"), "a\0", None):
        with pytest.raises(UsageError, match="or its bytes"):
            Image.load(source)
    with pytest.raises(UsageError, match=r"Image\.load"):
        Image("cat.png")


def test_an_images_repr_is_short():
    assert len(repr(Image.load(b"\x89PNG" * 1000))) < 100


def test_only_the_users_own_message_is_a_prompt():
    said = Message("user"), Message("user", is_error=True), Message("assistant"), Message("tool")
    assert [message.is_prompt for message in said] == [True, False, False, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "a,b\n" * 60_000 + "Le café est déjà prêt, à côté de la fenêtre.\n"
    (path := tmp_path / "menu.csv").write_bytes(text.encode(encoding))
    assert File.load(path) == File(media._embed("text/plain", text.encode()), "menu.csv")


def test_what_is_not_a_file_is_refused():
    for data, name, said in ((b"", "a", "empty"), (b"<html>", "a.pdf", "not a PDF")):
        with pytest.raises(UsageError, match=said):
            File.load(data, name)
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        File.load("Le café est prêt.".encode("cp1252"))
    for given, said in ((("a.pdf",), "File.load"), ((PDF.url, 1), "name")):
        with pytest.raises(UsageError, match=said):
            File(*given)
    assert len(repr(File.load(b"%PDF-" * 1000))) < 100


def test_parts_keep_their_order_through_a_change_a_copy_and_a_save():
    message = compose("user", [PDF, "Ada's", "bill\n\nis", PNG, "due"])
    assert message.content == "Ada's\n\nbill\n\nis\n\ndue"
    for same in (pickle.loads(pickle.dumps(message)), load_message(dump_message(message))):
        assert same.parts == copy.deepcopy(message).parts == (PDF, message.content[:-5], PNG, "due")
    redacted = replace(message, content=message.content.replace("Ada's", "A") + "\n\nP.S.")
    assert redacted.parts == (PDF, "A\n\nbill\n\nis", PNG, "due\n\nP.S.")
    assert replace(message, content="x", files=(), images=(PNG, PNG)).parts == ("x", PNG, PNG)


def test_only_a_file_or_a_tools_picture_needs_the_second_format():
    said = compose("user", ["a", PNG]), compose("user", [PDF]), compose("tool", [PNG], "call")
    assert [*map(saved_format, said)] == [1, 2, 2]


def test_a_system_message_is_refused_but_a_stored_one_opens():
    with pytest.raises(UsageError, match="instructions="):
        check_history([Message("system", "Be")])
    assert check_history([load_message({"role": "system", "content": "Be"})])[0].content == "Be"
    with pytest.raises(UsageError, match="`order`"):
        load_message({"role": "user", "order": [-1]})


def test_an_own_copy_shares_nothing_that_can_change():
    message = Message("assistant", "", (ToolCall("add", {"a": [1]}),), extra={"host": {"b": 1}})
    settings = ModelSettings(extra_body={"a": {"b": [1]}}, extra_headers={})
    before = copy.deepcopy((message, settings))
    own_copy(message).tool_calls[0].arguments["a"].clear()
    own_copy(message).extra["host"].clear()
    own_copy(settings).extra_body["a"]["b"].clear()
    own_copy(settings).extra_headers["Authorization"] = "ada"
    assert (message, settings) == before
    for plain in (Message("user", "Hi"), ModelSettings(max_tokens=1)):
        assert own_copy(plain) is plain
