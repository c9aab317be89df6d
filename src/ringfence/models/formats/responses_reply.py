"""OpenAI's Responses format: reading a stream."""

from __future__ import annotations

from typing import Any

from ringfence._messages import Message
from ringfence.models.failures import Failure
from ringfence.models.formats.chat_reply import tokens_of
from ringfence.models.formats.reader import Reader
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import load


class ResponsesReader(Reader):
    """Shows the deltas, and builds the calls and the reasoning from the finished items."""

    name = "responses"

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._items: dict[object, dict[str, Any]] = {}
        self._spoken = False

    def feed(self, data: bytes) -> None:
        if data == b"[DONE]":  # Some gateways add it.
            return
        event = load(data)
        match kind := event.get("type"):
            case "response.output_text.delta":
                if event["delta"]:
                    self._spoken = True
                    self.say(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.think(event["delta"])
            case "response.function_call_arguments.delta" | "response.refusal.delta":
                self.unseen(event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.think("\n\n")
            case "response.output_item.added":
                self.progress += 1
                self._items[event["output_index"]] = {**event["item"], "status": "in_progress"}
                if event["item"]["type"] == "message" and self._spoken:
                    self.say("\n\n")
            case "response.output_item.done":
                self._items[event["output_index"]] = event["item"]
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(kind, event["response"])
                self.id = event["response"].get("id")
            case "error" | None if kind or "error" in event:
                raise Failure.of_event(event.get("error") or event)

    def _end(self, kind: str, response: dict[str, Any]) -> None:
        if usage := response.get("usage"):
            self.tokens = tokens_of(usage, "input", "output", response.get("service_tier"))
        if kind == "response.failed":
            raise Failure.of_event(response.get("error") or "the response failed")
        if not self._items:
            self._items = dict(enumerate(response.get("output") or ()))
        self.cut = kind == "response.incomplete" or response.get("status") == "incomplete"
        # Ollama calls a reply completed even when the limit ended it.
        most = None if self.turn.on_openai else response.get("max_output_tokens")
        self.cut = self.cut or (bool(most) and self.tokens.output == most)
        self.stop = (response.get("incomplete_details") or {}).get("reason") or kind
        self.done = True
        for item in () if self._spoken else self._items.values():
            if item["type"] == "message" and (text := _joined(item, "text")):
                self.say(text)

    def _message(self) -> Message:
        if self.stop == "content_filter":
            raise self.refusal("a content filter stopped the reply")
        calls, layout = [], []
        for item in self._items.values():
            slot = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
            if item["type"] == "message":
                if refusal := _joined(item, "refusal"):
                    raise self.refusal(refusal)
                layout.append({**slot, "content": len(_joined(item, "text"))})
            elif item["type"] == "function_call":
                calls.append(self.call(item["name"], item["arguments"], item["call_id"], {}))
                layout.append(slot)
            # With nothing stored, the server cannot look up reasoning that does not carry itself.
            elif item.get("status") in (None, "completed") and (
                slot["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
            ):
                layout.append({key: value for key, value in item.items() if value is not None})
        plain = all(s["type"] in ("message", "function_call") and "phase" not in s for s in layout)
        return self.message(tuple(calls), {} if plain else {"layout": layout})


def _joined(item: dict[str, Any], field: str) -> str:
    return "".join(part.get(field) or "" for part in item.get("content") or ())
