"""A stream's events, from bytes that may be cut anywhere."""

from __future__ import annotations

from ringfence.errors import LimitError

MAX_EVENT_BYTES = 16 << 20
MAX_STREAM_BYTES = 128 << 20


class LineParser:
    """Gives each line that is not blank."""

    __slots__ = ("_after_cr", "_line", "_total")

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_cr = False
        self._total = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """Take the next bytes, or `b""` at the end, and return the events that they complete."""
        return [line for line in self._lines(chunk) if line.strip()]

    def _lines(self, chunk: bytes) -> list[bytes]:
        self._total += len(chunk)
        chunk = chunk or b"\r\r"  # Some servers leave out the last blank line.
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        self._check(0)
        return lines

    def _check(self, held: int) -> None:
        if held + len(self._line) > MAX_EVENT_BYTES or self._total > MAX_STREAM_BYTES:
            raise LimitError("sent more than 16 MiB in one event, or 128 MiB in one reply")


class EventParser(LineParser):
    """Gives the data of each server-sent event. The formats repeat an event's name in its data."""

    __slots__ = ("_data",)

    def __init__(self) -> None:
        super().__init__()
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        events, data = [], self._data
        for line in self._lines(chunk):
            if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                data += line.partition(b":")[2]
                data += b"\n"
            elif not line and data:
                if event := bytes(data).strip():
                    events.append(event)
                data.clear()
        self._check(len(data))
        return events
