"""Pictures and files, for a prompt or a tool's result."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from pathlib import Path

from ringfence.errors import UsageError

MAX_BYTES = 20 << 20
_SIGNATURES = ((b"\x89PNG", "png"), (b"\xff\xd8\xff", "jpeg"), (b"GIF8", "gif"), (b"RIFF", "webp"))


@dataclass(frozen=True, slots=True)
class Image:
    """A picture in a prompt or a tool's result.

    Attributes:
        url: An `http(s):` address, which the provider fetches, or a base64 `data:` URL.
    """

    url: str

    def __post_init__(self) -> None:
        if not str(self.url).startswith(("https://", "http://", "data:image/")):
            raise UsageError(
                "An Image takes an http(s) or data: URL. For bytes or a file, use Image.load()."
            )

    def __repr__(self) -> str:
        return f"Image({self.url[:60]!r})"

    @classmethod
    def load(cls, source: bytes | str | Path) -> Image:
        """Embed a PNG, JPEG, GIF or WebP image of up to 20 MiB, from bytes or a file's path."""
        data = _read(source, "image", "Scale it down.")
        if kind := _picture(data):
            return cls(_embed(kind, data))
        raise UsageError("The image is not a PNG, JPEG, GIF or WebP. Convert it to one of these.")


@dataclass(frozen=True, slots=True)
class File:
    """A document, such as a PDF, in a prompt or a tool's result.

    Attributes:
        url: The `http(s):` address of a PDF, which the provider fetches, or a base64 `data:` URL.
        name: What the model is told that the file is called.
    """

    url: str
    name: str = ""

    def __post_init__(self) -> None:
        url = self.url if isinstance(self.url, str) else ""
        embedded = url.startswith("data:") and ";base64," in url[:256]
        if not (embedded or url.startswith(("https://", "http://"))):
            raise UsageError(
                "A File takes an http(s) or base64 data: URL. For bytes or a path, use File.load()."
            )
        if not isinstance(self.name, str):
            raise UsageError(f"A File's name is {self.name!r:.40}. Use text.")

    def __repr__(self) -> str:
        return f"File({self.url[:40]!r}, {self.name!r})"

    @property
    def media_type(self) -> str:
        """Such as `application/pdf`."""
        if self.url.startswith("data:"):
            return self.url[5:256].partition(";")[0]
        return "application/pdf"

    @classmethod
    def load(cls, source: bytes | str | Path, name: str | None = None) -> File:
        """Embed a file of up to 20 MiB, from bytes or a path. Text is sent to any model as text."""
        import mimetypes

        data = _read(source, "file", "Split it, or send the part that matters.")
        if name is None:
            name = "" if isinstance(source, bytes) else Path(source).name
        if not data:
            raise UsageError(f"The file {name!r} is empty. Check that it was saved.")
        if data.lstrip(b"\xef\xbb\xbf\0\r\n\t ").startswith(b"%PDF-"):
            return cls(_embed("application/pdf", data), name)
        if kind := _picture(data):
            return cls(_embed(kind, data), name)
        kind = mimetypes.guess_type(str(name))[0] or "application/octet-stream"
        if kind == "application/pdf":
            raise UsageError(f"The file {name!r} is not a PDF, despite its name. Save it again.")
        if (text := _text(data, name)) is not None:
            return cls(_embed("text/plain", text.encode()), name)
        return cls(_embed("application/octet-stream" if "text/" in kind else kind, data), name)


def _text(data: bytes, name: str) -> str | None:
    """The text of a file, or `None` if it is not text."""
    import chardet

    if (encoding := chardet.detect(data)["encoding"]) is None:
        return None
    try:
        # Which older encoding it is would be a guess, and a wrong one garbles it unseen.
        return data.decode(encoding if encoding.lower().startswith("utf") else "utf-8")
    except UnicodeError:
        raise UsageError(f"The file {name!r} is text, but not Unicode. Save it as UTF-8.") from None


def _read(source: bytes | str | Path, what: str, fix: str) -> bytes:
    if not isinstance(source, bytes):
        try:
            with Path(source).open("rb") as file:
                source = file.read(MAX_BYTES + 1)
        except (OSError, TypeError, ValueError) as error:
            message = f"Cannot read the {what}: {error}. Give its path, or its bytes."
            raise UsageError(message) from error
    if len(source) > MAX_BYTES:
        raise UsageError(f"The {what} is over the limit of 20 MiB. {fix}")
    return source


def _picture(data: bytes) -> str | None:
    for signature, kind in _SIGNATURES:
        if data.startswith(signature) and (kind != "webp" or data[8:12] == b"WEBP"):
            return f"image/{kind}"
    return None


def _embed(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
