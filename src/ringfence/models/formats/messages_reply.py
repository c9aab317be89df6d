"""Anthropic's Messages format: reading a stream."""

from __future__ import annotations

import json
from typing import Any

from ringfence._messages import Message
from ringfence.models.failures import Failure
from ringfence.models.formats.reader import Reader
from ringfence.models.formats.turn import Tokens, Turn
from ringfence.models.formats.wire import count, load, mend

_CUT = ("max_tokens", "model_context_window_exceeded", "pause_turn")


class MessagesReader(Reader):
    """Reads events, and skips the kinds that it does not know, as the API asks."""

    name = "anthropic"

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        # For each index: the block as it started, and the pieces of each field since.
        self._open: dict[int, dict[str, list[str]]] = {}
        self._blocks: list[tuple[dict[str, Any], dict[str, list[str]]]] = []
        self._usage: dict[str, Any] = {}
        self._details: dict[str, Any] = {}

    def feed(self, data: bytes) -> None:
        if data == b"[DONE]":  # Some gateways add it.
            return
        event = load(data)
        match event.get("type"):
            case "content_block_delta":
                self._add(self._open[event["index"]], event["delta"])
            case "content_block_start":
                block = event["content_block"]
                parts = self._open[event["index"]] = {}
                self._blocks.append((block, parts))
                self.progress += 1
                self._add(parts, block)
            case "message_start":
                self._count(event["message"])
                self.id = event["message"].get("id")
            case "message_delta":
                self.stop = event["delta"].get("stop_reason") or self.stop
                self._details = event["delta"].get("stop_details") or self._details
                self._count(event)
            case "message_stop":
                self.done = True
            case "error" | None if "error" in event:
                raise Failure.of_event(event["error"])

    def _add(self, parts: dict[str, list[str]], fields: dict[str, Any]) -> None:
        for name in ("text", "thinking", "partial_json", "signature"):
            if piece := fields.get(name):
                parts.setdefault(name, []).append(piece)
                if name == "text":
                    self.say(piece)
                elif name == "thinking":
                    self.think(piece)
                else:
                    self.unseen(piece)

    def _count(self, holder: dict[str, Any]) -> None:
        # The counts are running totals, and Ollama's first one is only a guess.
        self._usage.update((k, v) for k, v in (holder.get("usage") or {}).items() if v)
        used = self._usage.get
        cached = count(used("cache_read_input_tokens"))
        written = count(used("cache_creation_input_tokens"))
        self.tokens = Tokens(
            count(used("input_tokens")) + written + cached,
            count(used("output_tokens")),
            cached,
            written,
            count(used("cache_creation", {}).get("ephemeral_1h_input_tokens")),
            service={k: str(used(k)) for k in ("speed", "inference_geo") if used(k)},
        )

    def _message(self) -> Message:
        if self.stop == "refusal":
            raise self.refusal(self._details.get("explanation"))
        if self.stop == "schema_enforcement_failed":
            fix = "Try again, or simplify the schema."
            raise Failure("could not keep to the output's schema", fix, retry=True)
        self.cut = self.stop in _CUT
        calls = []
        # The order of the blocks: a length for text, "call" for a call, and any other block whole.
        layout: list[int | str | dict[str, Any]] = []
        for block, parts in self._blocks:
            block.update((name, mend("".join(pieces))) for name, pieces in parts.items())
            given = block.pop("partial_json", "")
            if block["type"] == "text":
                layout.append(len(block["text"]))
            elif block["type"] == "tool_use":
                given = given or (json.dumps(block["input"]) if block.get("input") else "")
                known = ("type", "id", "name", "input")
                unknown = {k: v for k, v in block.items() if k not in known and v is not None}
                calls.append(self.call(block["name"], given, block.get("id") or "", unknown))
                layout.append("call")
            else:
                # The API would refuse a block that the limit cut short, in every later request.
                if not self.cut or block.get("signature") or block["type"] == "redacted_thinking":
                    layout.append({**block, "input": json.loads(given)} if given else block)
        plain = not any(isinstance(slot, dict) for slot in layout)
        return self.message(tuple(calls), {} if plain else {"layout": layout})
