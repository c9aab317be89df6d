"""Keeps a closed or full output stream from stopping the work."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any, TextIO, cast

import click

from ringfence._runtime.escape import printable

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EAGAIN)


class Commands(click.Group):
    """A group that reports output that it cannot write in one line. Click handles a closed pipe."""

    def main(self, *args: Any, **options: Any) -> Any:
        try:
            return super().main(*args, **options)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE or error.filename:
                raise
            _discard(sys.stdout)
            with side_channel():
                print(f"Error: Cannot write the output: {error.strerror}.", file=sys.stderr)
            sys.exit(1)


class _Forgiving:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _discard(self._stream)
        return len(text)

    def flush(self) -> None:
        self.write("")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "stopped short" in str(record.msg):  # The report says so, with the file's name.
            return
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        text = " ".join(f"{record.getMessage()}{cause}".split())
        print(f"Warning: {printable(text)}", file=sys.stderr)


@contextmanager
def side_channel() -> Iterator[None]:
    """Standard error cannot fail here, and shows what any library logs as one safe line."""
    with ExitStack() as stack:
        stream = sys.stderr or stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        stack.enter_context(redirect_stderr(cast(TextIO, _Forgiving(stream))))
        logging.root.addHandler(handler := _Lines(logging.WARNING))
        stack.callback(logging.root.removeHandler, handler)
        yield


def _discard(stream: TextIO) -> None:
    """What is left in its buffer would fail again as Python exits, and change the exit status."""
    with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
