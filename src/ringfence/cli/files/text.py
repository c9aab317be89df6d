"""A file's bytes as plain text for the model, and an edited text as bytes in the same form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ringfence._runtime.diff import Matcher, hunks
from ringfence.cli.files.encoding import encoded, exactly, identify, is_binary
from ringfence.errors import UsageError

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
        return self.mark + encoded("".join(out), self.encoding, self.spellings)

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
    mark, codec, guessed = identify(data, encoding)
    body = data[len(mark) :]
    found = exactly(body, codec)
    if is_binary(found[0] if found else body.decode(codec, "replace")):
        raise NotTextError("It is a binary file. Export it as text, such as Markdown or CSV.")
    if found is None:
        raise UsageError(f"It is not valid {codec}. Save it as UTF-8, or check --encoding.")
    return Text(mark, codec, *found, plain=_plain(found[0]), guessed=guessed)


def _plain(text: str) -> str:
    return _UNREADABLE.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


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
