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
# What Western words do not look like, and those of other code pages do when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[à-ÿ]{3}|([^\0-\x7f])(?!\1)[^\0-\x7f]{3}|[\ufffdƒ]"  # Other scripts.
    r"|[þýšžÿ]|[ìù][a-z]|õ[^e]|ø[áí]|ñ\b|[a-z]{3}³|[³¹][a-z]|[a-z]¿",  # Other Latin alphabets.
    re.IGNORECASE,
)


def identify(data: bytes, named: str | None) -> tuple[bytes, str, bool]:
    """A file's byte-order mark, the codec for the rest, and whether that is only a guess."""
    for mark, codec in _MARKS:
        if data.startswith(mark):
            return mark, codec, False
    # Before UTF-8, since UTF-16 often is valid UTF-8 too.
    if b"\0" in data and (wide := _unmarked_wide(data)):
        return b"", wide, False
    known = _utf8_or(named, data)
    return b"", known or _legacy(data.replace(b"\0", b"")), not known


def _detect(data: bytes) -> str:
    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data),
        prefer_superset=True,
        compat_names=False,
        # One reads a backslash as a yen sign, and the other is often chosen for Western text.
        exclude_encodings=["shift_jis_2004", "cp1258"],
    )
    return codecs.lookup(found["encoding"] or "cp1252").name


def _unmarked_wide(data: bytes) -> str | None:
    if not (found := _detect(data)).startswith(_WIDE):
        return None
    # chardet may swap the byte order, or take one NUL in each fixed-width row for UTF-16.
    # Either way the separators would vanish.
    orders = (found, f"{found[:6]}-le", f"{found[:6]}-be")
    left = {each: sum(map(data.decode(each, "replace").count, " ,")) for each in orders}
    found = max(left, key=left.__getitem__)
    kept = 2 * left[found] >= sum(map(data.count, b" ,"))
    return found if kept or data.count(0) > len(data) // 4 else None


def _utf8_or(named: str | None, data: bytes) -> str | None:
    """UTF-8 if it is that. Unless another is named, a paste or a cut may have left stray bytes."""
    good = data.decode("utf-8", "ignore")
    stray = len(data) - len(good.encode())
    sequences = len(good) - len(good.encode("ascii", "ignore"))
    if named and (stray or not sequences):
        return named.removesuffix("-sig")
    return "utf-8" if sequences > stray or not stray else None


def _legacy(data: bytes) -> str:
    # chardet has no option to prefer it, and takes "Perché è così" or a list of names for Slavic.
    if not _NOT_WESTERN.search(data.decode("cp1252", "replace")):
        return "cp1252"
    # Rows of ASCII drown the few accents among them, and a leading "BMI" passes for a bitmap.
    rows = data.splitlines()
    plain = b"\n".join(row for row in rows if row.isascii())
    return _detect(b"\n".join([b"", *filterfalse(bytes.isascii, rows), plain[:60]]))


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
