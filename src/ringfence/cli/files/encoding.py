"""Which encoding a file is in, and how its text goes back to the very same bytes."""

import codecs
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse

import chardet

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WIDE = ("utf-16", "utf-32")


def identify(data: bytes, named: str | None) -> tuple[bytes, str, bool]:
    """A file's byte-order mark, the codec for the rest, and whether that is only a guess."""
    for mark, codec in _MARKS:
        if data.startswith(mark):
            return mark, codec, False
    known = _utf8_or(named, data)
    if known and b"\0" not in data:  # With NULs it may be UTF-16, which often is valid UTF-8 too.
        return b"", known, False
    found = _detect(data)
    if found.startswith(_WIDE):
        # chardet may swap the byte order, or take one NUL in each fixed-width row for UTF-16.
        # Either way the separators would vanish.
        orders = (found, f"{found[:6]}-le", f"{found[:6]}-be")
        left = {each: sum(map(data.decode(each, "replace").count, " ,")) for each in orders}
        found = max(left, key=left.__getitem__)
        if 2 * left[found] >= sum(map(data.count, b" ,")) or data.count(0) > len(data) // 4:
            return b"", found, False
        found = "cp1252"
    return b"", known or found, not known


def _utf8_or(named: str | None, data: bytes) -> str | None:
    """UTF-8 if it is that. Unless another is named, a paste or a cut may have left stray bytes."""
    good = data.decode("utf-8", "ignore")
    stray = len(data) - len(good.encode())
    sequences = len(good) - len(good.encode("ascii", "ignore"))
    if named and (stray or not sequences):
        return named.removesuffix("-sig")
    return "utf-8" if sequences > stray or not stray else None


def _detect(data: bytes) -> str:
    if b"\0" not in data:
        if sum(byte > 127 for byte in set(data)) <= 2:
            return "cp1252"  # Too little to go by: chardet takes "£5" and "mañana" for Polish.
        # Rows of ASCII drown the few accents among them, and a leading "BMI" passes for a bitmap.
        rows = data.splitlines()
        plain = b"\n".join(row for row in rows if row.isascii())
        data = b"\n".join([b"", *filterfalse(bytes.isascii, rows), plain[:60]])
    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data),
        prefer_superset=True,
        compat_names=False,
        # One reads a backslash as a yen sign, and the other is often chosen for Western text.
        exclude_encodings=["shift_jis_2004", "cp1258"],
    )
    codec = codecs.lookup(found["encoding"] or "cp1252").name
    # Where both read the same, the commoner one is likelier to hold what an edit adds.
    return "cp1252" if data.decode(codec, "replace") == data.decode("cp1252", "ignore") else codec


def is_binary(text: str) -> bool:
    """Exports from fixed-width fields leave a NUL here and there, but not among other controls.

    chardet's own test would refuse those exports, and short logs with colour escapes.
    """
    nuls, controls = text.count("\0"), len(text) - len(re.sub(r"[\0-\x06\x0e-\x19]", "", text))
    if text.startswith("%PDF-") or nuls > len(text) // 20 or "\0" * 256 in text:
        return True
    return controls - nuls > len(text) // (100 if nuls else 10)


def encoded(text: str, codec: str, spellings: Mapping[str, bytes]) -> bytes:
    """The text's bytes, with each bad byte restored."""
    if spellings:
        return b"".join(spellings.get(character) or character.encode(codec) for character in text)
    return text.encode(codec, _lossless(codec))


def exactly(data: bytes, codec: str) -> tuple[str, dict[str, bytes]] | None:
    """The text, and the spellings with which it encodes to these very bytes."""
    with suppress(UnicodeError):
        text, spellings = data.decode(codec, _lossless(codec)), dict[str, bytes]()
        if (usual := encoded(text, codec, {})) != data:
            if len(usual) != len(data):
                return None
            # Shift JIS and Big5 have two codes for some characters, and Windows picks the other.
            source = io.BytesIO(data)
            for character in text:
                size = len(spellings.get(character) or encoded(character, codec, {}))
                spellings[character] = source.read(size)
            if encoded(text, codec, spellings) != data:
                return None
        return text, spellings
    return None


def _lossless(codec: str) -> str:
    return "surrogatepass" if codec.startswith(_WIDE) else "surrogateescape"
