"""A file's bytes as plain text for the model, and an edited text as bytes in the same form."""

import codecs
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ringfence._runtime.diff import Matcher, hunks
from ringfence.errors import UsageError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_SCRIPTS = (
    *("cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jp", "gb18030", "cp950", "cp949"),
)
_BINARY = "It is a binary file. Export it as text, such as Markdown or CSV."
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x19]")
_UNREADABLE = re.compile(r"[\0\ud800-\udfff]")
_LINE_END = re.compile(r"\r\n|\r|\n")


class NotTextError(UsageError):
    """The file holds something other than text."""


@dataclass(frozen=True, slots=True)
class Text:
    """A decoded file.

    Attributes:
        mark: Its byte-order mark, if it has one.
        encoding: The codec for the rest.
        exact: The rest, which encodes to the same bytes again. A bad byte is a lone surrogate.
        spellings: The file's own bytes for each character, if the codec would write others.
        plain: What the model reads: each line ends in LF, and a bad byte or a NUL is U+FFFD.
        guessed: Nothing in the file proves the encoding.
    """

    mark: bytes
    encoding: str
    exact: str
    spellings: Mapping[str, bytes]
    plain: str
    guessed: bool

    def settled(self, edited: str, *, rewritten: bool = False) -> str:
        """The model's text in plain form, ending as the file did unless that is the whole edit."""
        old, new = self.plain, _LINE_END.sub("\n", edited)
        if not old or not new or old.removesuffix("\n") == new.removesuffix("\n"):
            return new
        if rewritten and (body := old.rstrip("\n")) != new.rstrip("\n"):
            # The model cannot tell the text's last line ends from the one before the marker.
            return new.rstrip("\n") + old[len(body) :]
        return new.removesuffix("\n") + "\n" if old.endswith("\n") else new.removesuffix("\n")

    def encode(self, new: str) -> bytes:
        """The file's bytes with a settled text in it. What was not edited is copied."""
        exact, after = lines(self.exact), lines(new)
        rows = self._as_rows(new)
        out = []
        for tag, i, j, k, m in Matcher(lines(self.plain), after).get_opcodes():
            if tag == "equal":
                out += exact[i:j]
            elif rows:
                out += self._patched(exact[i:j], rows[k:m], None)
            else:
                nearest = map(_LINE_END.search, reversed(exact[max(j - 2, 0) : j or 1]))
                end = next((found[0] for found in nearest if found), "\n")
                out += self._patched(exact[i:j], after[k:m], end)
        for at in range(1, len(out)):
            if out[at][0] == "\n" and out[at - 1][-1] == "\r":  # The two would read as one end.
                out[at] = "\r" + out[at]
        return self.mark + _encoded("".join(out), self.encoding, self.spellings)

    def _as_rows(self, new: str) -> list[str] | None:
        """Its lines with Excel's ends, if the file has those: CRLF, but LF inside quotes."""

        def ended(text: str) -> str:
            parts = text.split('"')
            parts[::2] = [part.replace("\n", "\r\n") for part in parts[::2]]
            return '"'.join(parts)

        old = _UNREADABLE.sub("\ufffd", self.exact)
        if not 0 < old.count("\r\n") < old.count("\n") or old.count('"') % 2 or new.count('"') % 2:
            return None
        return lines(ended(new)) if ended(self.plain) == old else None

    def _patched(self, old: list[str], new: list[str], end: str | None) -> list[str]:
        """The same again, word by word, for the line ends and bad bytes inside changed lines.

        An added line gets `end`. Without one, the new lines have their real ends already.
        """
        text = "".join(old)
        exact, after = words(text), words("".join(new))
        seen = _plain(text) if end else _UNREADABLE.sub("\ufffd", text)
        out = []
        for tag, i, j, k, m in Matcher(words(seen), after).get_opcodes():
            if tag == "equal":
                out += exact[i:j]
            elif added := "".join(after[k:m]):
                self._check(added)
                out.append(added.replace("\n", end or "\n"))
        return out

    def _check(self, added: str) -> None:
        if "\ufffd" in added and _UNREADABLE.search(self.exact):
            raise UsageError(
                f"The edit moves bytes that are not {self.encoding} text, which would lose them. "
                "Repair the file, or name its encoding with --encoding."
            )
        for character in dict.fromkeys(added):
            # Some codecs quietly write a look-alike, so it is read back.
            back = character.encode(self.encoding, "ignore").decode(self.encoding, "ignore")
            if back != character or character == "\0":
                raise UsageError(
                    f"The edit has {character!r} (U+{ord(character):04X}), which a text file in "
                    f"{self.encoding} cannot hold. Save the file as UTF-8, or ask for another edit."
                )


def decode(data: bytes, encoding: str | None = None) -> Text:
    """Read a file's bytes. `encoding` is for a file that does not show itself to be Unicode."""
    mark, known = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", None))
    body = data[len(mark) :]
    known = known or _unmarked_utf16(body) or _utf8_or(encoding, body)
    if body.startswith(b"%PDF-") or (not known and _is_binary(body.decode("latin-1"))):
        raise NotTextError(_BINARY)
    codec = known or _guess(body)
    found = _exactly(body, codec)
    if found is None:
        raise UsageError(f"It is not valid {codec}. Save it as UTF-8, or check --encoding.")
    if _is_binary(found[0]):
        raise NotTextError(_BINARY)
    return Text(mark, codec, *found, plain=_plain(found[0]), guessed=not known)


def _is_binary(text: str) -> bool:
    """Exports from fixed-width fields leave a NUL here and there, but not among other controls."""
    nuls, controls = text.count("\0"), len(text) - len(_CONTROLS.sub("", text))
    if nuls > len(text) // 20 or "\0" * 256 in text:
        return True
    return controls - nuls > len(text) // (100 if nuls else 10)


def _plain(text: str) -> str:
    return _UNREADABLE.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


def _lossless(codec: str) -> str:
    return "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"


def _encoded(text: str, codec: str, spellings: Mapping[str, bytes]) -> bytes:
    if spellings:
        return b"".join(spellings.get(character) or character.encode(codec) for character in text)
    return text.encode(codec, _lossless(codec))


def _exactly(data: bytes, codec: str) -> tuple[str, dict[str, bytes]] | None:
    """The text, and the spellings with which it encodes to these very bytes."""
    with suppress(UnicodeError):
        text, spellings = data.decode(codec, _lossless(codec)), dict[str, bytes]()
        if (usual := _encoded(text, codec, {})) != data:
            if len(usual) != len(data):
                return None
            # Shift JIS and Big5 have two codes for some characters, and Windows picks the other.
            source = io.BytesIO(data)
            for character in text:
                size = len(spellings.get(character) or _encoded(character, codec, {}))
                spellings[character] = source.read(size)
            if _encoded(text, codec, spellings) != data:
                return None
        return text, spellings
    return None


def _utf8_or(named: str | None, data: bytes) -> str | None:
    """UTF-8 if it is that. Unless another is named, a paste or a cut may have left stray bytes."""
    good = data.decode("utf-8", "ignore")
    stray = len(data) - len(good.encode())
    sequences = len(good) - len(good.encode("ascii", "ignore"))
    if named and (stray or not sequences):
        return named.removesuffix("-sig")
    return "utf-8" if sequences > stray or not stray else None


def _unmarked_utf16(data: bytes) -> str | None:
    """Spaces, digits and line ends put zeros in every other byte, and binary data has controls."""
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data) // 40):
        codec = "utf-16-be" if even > odd else "utf-16-le"
        with suppress(UnicodeError):
            text = data.decode(codec)
            # One NUL in each fixed-width row looks the same, but its separators would vanish.
            left = 2 * sum(map(text.count, " ,")) >= sum(map(data.count, b" ,"))
            if (left or max(even, odd) > len(data) // 4) and not _CONTROLS.search(text):
                return codec
    return None


def _guess(data: bytes) -> str:
    """Western text has its accents here and there. Other scripts have whole words of high bytes."""
    sample = b"".join(re.findall(rb"[\x80-\xff][^\r\n]{0,200}\s?", data)[:200])
    high = re.findall(rb"[\x80-\xff]", sample)
    dense = re.findall(rb"[\x80-\xff]{4,}|(?:[\x81-\x83][@-\xfc]){2,}", sample)
    # A row of dashes, bullets or hard spaces is not a word.
    if 3 * sum(len(run) for run in dense if len(set(run)) > 2) > len(high):
        from charset_normalizer import from_bytes

        # Any Shift JIS is valid cp949 too, but as syllables that Korean hardly uses.
        rare = 4 * sum(byte < b"\xa1" for byte in high) > len(high)
        names = [name for name in _OTHER_SCRIPTS if not (rare and name == "cp949")]
        for match in from_bytes(data, cp_isolation=names):
            if _exactly(data, match.encoding):
                return codecs.lookup(match.encoding).name
    return "cp1252"


def lines(text: str) -> list[str]:
    """Lines with their ends. `str.splitlines` would also break at form feeds and the like."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def words(text: str) -> list[str]:
    """Words, line ends and single other characters, which join up to the text again."""
    return re.findall(r"\r\n|\w+|.", text, re.DOTALL)


def unified(name: str, old: str, new: str) -> str:
    """The change as a unified diff, or nothing if there is none."""
    body, name = "".join(hunks(old, new)), name.replace("\n", "\\n")
    return body and f"--- {name}\n+++ {name}\n{body}"
