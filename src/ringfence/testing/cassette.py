"""`Cassette`: a real model's replies, recorded once and replayed from a file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from hashlib import sha256
from itertools import islice
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from ringfence._messages.saved import dump_message, load_message
from ringfence._runtime.diff import hunks
from ringfence.errors import UsageError
from ringfence.models import Message, Model, ModelReply, ModelRequest
from ringfence.models.names import ModelNames, check_name
from ringfence.models.watch import fail, watching

FORMAT = 1
MAX_DIFF_LINES = 40
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "truncated", "cost")
_PROCESS = os.urandom(16).hex()


class Cassette:
    """A model that records another's replies while its file is new, and replays them after that.

    A reply is found by its request, so order does not matter, and runs and tests can share a file.
    The file holds no key and no header. To record again, delete it.

    Args:
        path: The JSON file.
        model: The model to record, or its name. A replay does not use it, and needs no key.
    """

    def __init__(self, path: str | os.PathLike[str], model: Model | str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError("A Cassette's first argument is its file: Cassette(path, model).")
        if isinstance(model, str):
            check_name(model)
        elif model is not None and not hasattr(model, "respond"):
            raise UsageError(f"The model is {model!r:.40}. Pass a Model, or a name.")
        self.name: str = model if isinstance(model, str) else getattr(model, "name", "cassette")
        self._path, self._model, self._names = Path(path).resolve(), model, ModelNames()
        self._watches = watching.get()
        self._run = os.environ.get("PYTEST_XDIST_TESTRUNUID", _PROCESS)
        self._test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        tape = self._read()
        # The other tests of the run that began a file, on whichever worker, may add to it.
        self._recording = tape["run"] == self._run and self._test not in tape["tests"]

    def __repr__(self) -> str:
        return f"Cassette({str(self._path)!r})"

    async def aclose(self) -> None:
        """Close the connections of a model that was given by name."""
        await self._names.aclose()

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Replay the reply to this request, or record it.

        Raises:
            AssertionError: The request was not recorded. The message shows what differs.
        """
        asked = _asked(request)
        if (saved := self._replies.get(_key(asked))) is None:
            if not self._recording or self._model is None:
                raise fail(self._missing(asked), *self._watches)
            model = self._names.get(self._model) if isinstance(self._model, str) else self._model
            reply = await model.respond(replace(request, model=model))
            counts = {name: getattr(reply, name) for name in _COUNTS}
            saved = self._add(asked, {"message": dump_message(reply.message), **counts})
        return self._reply(json.loads(saved))

    def _reply(self, saved: dict[str, Any]) -> ModelReply:
        counts = {name: saved[name] for name in _COUNTS}
        # Unlike a call in a history, one in a reply may have no id.
        calls = [{"id": "", **call} for call in dict(saved["message"]).get("tool_calls", ())]
        message = load_message({**saved["message"], "tool_calls": calls})
        return ModelReply(message, model=self, **counts)

    def _read(self) -> dict[str, Any]:
        tape: dict[str, Any] = {"version": FORMAT, "run": self._run, "tests": [], "turns": []}
        try:
            if self._path.exists():
                tape = json.loads(self._path.read_bytes())
            if (version := tape["version"]) == FORMAT:
                tape["run"], tape["tests"] = str(tape["run"]), list(tape["tests"])
                self._index(tape["turns"])
        except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise UsageError(
                f"{self._path} cannot be read as a cassette ({type(error).__name__}: {error}). "
                "Check the path, or delete the file to record it again."
            ) from error
        if version != FORMAT:
            raise UsageError(
                f"{self._path} has format {version!r:.20}, and this release reads format {FORMAT}. "
                "Upgrade ringfence."
            )
        return tape

    def _index(self, turns: list[Any]) -> None:
        for turn in turns:
            self._reply(turn["reply"])  # So that a damaged file fails at once.
        # As text, so that no two runs share a reply's dicts.
        self._replies = {_key(turn["request"]): _key(turn["reply"]) for turn in turns}

    def _add(self, asked: dict[str, Any], reply: dict[str, Any]) -> str:
        """Store a reply, unless another run was first: then every run goes on from that one."""
        with _locked(self._path):
            tape, key = self._read(), _key(asked)
            if key not in self._replies:
                tape["turns"].append({"request": asked, "reply": reply})
                self._replies[key] = _key(reply)
            tape["tests"] = sorted({*tape["tests"], self._test})
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(f".{self._path.name}.part")
            text = json.dumps(tape, indent=1, ensure_ascii=False, default=str)
            draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
            draft.replace(self._path)
            return self._replies[key]

    def _missing(self, asked: dict[str, Any]) -> str:
        fix = "Give it a model to record." if self._recording else "Delete it to record it again."
        text = f"{self._path} has no reply to this request. {fix}"
        new = _lines(asked)
        if recorded := [_lines(json.loads(key)) for key in self._replies]:
            old = min(recorded, key=lambda lines: len(set(lines) ^ set(new)))
            diff = islice(hunks("".join(old), "".join(new)), MAX_DIFF_LINES)
            text = "".join((text, "\n--- the nearest recorded\n+++ this request\n", *diff))
        return text


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """SQLite's lock holds between threads and processes on every system, and ends with a kill."""
    import sqlite3

    lock = Path(gettempdir(), f"ringfence-{sha256(bytes(path)).hexdigest()[:24]}.lock")
    with closing(sqlite3.connect(lock, timeout=60)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


def _asked(request: ModelRequest) -> dict[str, Any]:
    """What decides a reply. Headers are left out; `extra_body` may hold a key, so it is hashed."""
    names = ("temperature", "max_tokens", "tool_choice", "reasoning")
    settings = {name: getattr(request.settings, name, None) for name in names}
    if request.settings and request.settings.extra_body:
        settings["extra_body"] = _digest(request.settings.extra_body)
    asked = {
        "instructions": request.instructions,
        "messages": [_said(message) for message in request.messages],
        "tools": {
            tool.name: {"description": tool.description, "parameters": dict(tool.parameters)}
            for tool in request.tools
        },
        "settings": {name: value for name, value in settings.items() if value is not None},
    }
    return json.loads(_key(asked))  # type: ignore[no-any-return]


def _said(message: Message) -> dict[str, Any]:
    said = dump_message(message)
    said.pop("extra", None)
    return said | {name: _digest(said[name]) for name in ("images", "files") if name in said}


def _key(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _digest(value: object) -> str:
    return f"sha256:{sha256(_key(value).encode()).hexdigest()}"


def _lines(value: object, path: str = "") -> list[str]:
    """A line for each line of text in a request, with its place."""
    if isinstance(value, dict) and value:
        places = [(f"{path}.{key}".lstrip("."), item) for key, item in value.items()]
    elif isinstance(value, list) and value:
        places = [(f"{path}[{number}]", item) for number, item in enumerate(value)]
    else:
        pieces = value.splitlines(keepends=True) if isinstance(value, str) and value else [value]
        return [f"{path}: {piece!r}\n" for piece in pieces]
    return [line for place, item in places for line in _lines(item, place)]
