import base64
import io

import pytest

from ringfence._messages import media
from ringfence.errors import UsageError
from ringfence.models import Image, Message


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
