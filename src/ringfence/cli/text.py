"""A file's bytes as plain text for the model, and an edited text as bytes in the same form."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass

from ringfence.cli.diffs import Matcher, lines, words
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
        guessed: Nothing in the file proves the encoding.
    """

    mark: bytes
    encoding: str
    exact: str
    guessed: bool = False

    @property
    def plain(self) -> str:
        """What the model reads: each line ends in LF, and a bad byte or a NUL is U+FFFD."""
        return _plain(self.exact)

    def settled(self, edited: str) -> str:
        """The model's text in plain form, ending as the file did unless that is the whole edit."""
        old, new = self.plain, _LINE_END.sub("\n", edited)
        if not old or not new or old.removesuffix("\n") == new.removesuffix("\n"):
            return new
        return new.removesuffix("\n") + "\n" if old.endswith("\n") else new.removesuffix("\n")

    def encode(self, new: str) -> bytes:
        """The file's bytes with a settled text in it. What was not edited is copied."""
        exact, after = lines(self.exact), lines(new)
        out = []
        for tag, i, j, k, m in Matcher(lines(self.plain), after).get_opcodes():
            if tag == "equal":
                out += exact[i:j]
            else:
                # A new line ends as its neighbour does: Excel ends rows in CRLF, but cells in LF.
                nearest = reversed(exact[max(j - 2, 0) : j or 1])
                end = next(
                    (found[0] for line in nearest if (found := _LINE_END.search(line))), "\n"
                )
                out += self._patched("".join(exact[i:j]), "".join(after[k:m]), end)
        for at in range(1, len(out)):
            if out[at][0] == "\n" and out[at - 1][-1] == "\r":  # The two would read as one end.
                out[at] = "\r" + out[at]
        return self.mark + "".join(out).encode(self.encoding, _lossless(self.encoding))

    def _patched(self, old: str, new: str, end: str) -> list[str]:
        """The same again, word by word, for the line ends and bad bytes inside changed lines."""
        exact, after = words(old), words(new)
        out = []
        for tag, i, j, k, m in Matcher(words(_plain(old)), after).get_opcodes():
            if tag == "equal":
                out += exact[i:j]
            elif added := "".join(after[k:m]):
                self._check(added)
                out.append(added.replace("\n", end))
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
    known = known or _unmarked_utf16(body) or ("utf-8" if _is_utf8(body) else encoding)
    if known is None and body.isascii():
        known = "utf-8"
    codec = known or ("latin-1" if _is_binary(body.decode("latin-1"), 0) else _guess(body))
    exact = _exactly(body, codec)
    if exact is None:
        raise UsageError(f"It is not valid {codec}. Save it as UTF-8, or check --encoding.")
    # Exports from fixed-width fields leave a NUL here and there.
    if _is_binary(exact, len(exact) // 20 if known else 0):
        raise NotTextError("It is a binary file. Export it as text, such as Markdown or CSV.")
    return Text(mark, codec, exact, guessed=not known)


def _is_binary(text: str, nuls: int) -> bool:
    """Whether it has more NULs than these, an archive's padding, or many other controls."""
    controls = len(text) - len(_CONTROLS.sub("", text))
    return text.count("\0") > nuls or "\0" * 256 in text or controls > len(text) // 10


def _plain(text: str) -> str:
    return _UNREADABLE.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


def _lossless(codec: str) -> str:
    return "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"


def _exactly(data: bytes, codec: str) -> str | None:
    with suppress(UnicodeError):
        text = data.decode(codec, _lossless(codec))
        if text.encode(codec, _lossless(codec)) == data:
            return text
    return None


def _is_utf8(data: bytes) -> bool:
    """Whether it has more UTF-8 sequences than stray bytes, as a paste or a cut can leave."""
    good = data.decode("utf-8", "ignore")
    stray = len(data) - len(good.encode())
    return len(good) - len(good.encode("ascii", "ignore")) > stray


def _unmarked_utf16(data: bytes) -> str | None:
    """Spaces, digits and line ends put zeros in every other byte, and binary data has controls."""
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data) // 40):
        codec = "utf-16-be" if even > odd else "utf-16-le"
        with suppress(UnicodeError):
            return None if _CONTROLS.search(data.decode(codec)) else codec
    return None


def _guess(data: bytes) -> str:
    """Western text has its accents here and there. Other scripts have whole words of high bytes."""
    sample = b"".join(re.findall(rb"[\x80-\xff][^\r\n]{0,200}\s?", data)[:200])
    high = len(re.findall(rb"[\x80-\xff]", sample))
    dense = re.findall(rb"[\x80-\xff]{4,}|(?:[\x81-\x83][@-\xfc]){2,}", sample)
    if 3 * sum(map(len, dense)) > high:
        from charset_normalizer import from_bytes

        for match in from_bytes(data, cp_isolation=list(_OTHER_SCRIPTS)):
            if _exactly(data, match.encoding) is not None:
                return codecs.lookup(match.encoding).name
    return "cp1252"
