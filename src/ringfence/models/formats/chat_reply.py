"""The Chat Completions format: reading a stream, as real servers send it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from ringfence._messages import Message
from ringfence.models.failures import Failure
from ringfence.models.formats.reader import Reader
from ringfence.models.formats.turn import Tokens, Turn
from ringfence.models.formats.wire import count, load, mend

_CUT = ("length", "max_tokens", "model_length")
_BROKEN = ("error", "abort", "insufficient_system_resource")
_DETAIL_TEXT = MappingProxyType({"reasoning.text": "text", "reasoning.summary": "summary"})


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    # Only a name came again. That starts a call if arguments follow, and otherwise means nothing.
    echo: bool = False

    def ends_before(self, id: str, name: str, text: str) -> bool:
        """Whether a fragment under this call's index starts another call."""
        if not (name and self.name):
            return False
        if name != self.name or (id and self.id and id != self.id):
            return True
        # Some servers repeat the name in every fragment, so only a second object is a sign.
        opens = text.startswith("{") or not (text or id or self.id)
        if not (opens and self.parts and self.parts[-1].rstrip().endswith("}")):
            return False
        try:
            json.loads("".join(self.parts))
        except ValueError:
            return False
        return True


class ChatReader(Reader):
    """Reads chunks."""

    name = "openai"

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._refusal: list[str] = []
        self._thought_field = ""
        self._calls: list[_Call] = []
        self._open: dict[object, _Call] = {}
        self._extra: dict[str, Any] = {}
        # OpenRouter's reasoning blocks, each with the pieces of its text.
        self._details: list[tuple[dict[str, Any], list[str]]] = []

    def feed(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = True
            return
        chunk = load(data)
        if error := chunk.get("error"):
            raise Failure.of_event(error)
        self.id = self.id or chunk.get("id")
        if usage := chunk.get("usage"):
            self.tokens = tokens_of(usage, "prompt", "completion", chunk.get("service_tier"))
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            if delta := choice.get("delta"):
                self._delta(delta)
            stop = choice.get("finish_reason")
            if stop in _BROKEN:
                raise Failure.of_event(choice.get("error") or f"the finish reason is {stop}")
            self.stop = self.stop or stop

    def _delta(self, delta: dict[str, Any]) -> None:
        text = delta.get("content")
        if len(delta) > 1 or not text:
            self._rest(delta)
        if isinstance(text, list):
            self._parts(text)
        elif text:
            self.say(text)

    def _parts(self, parts: list[dict[str, Any]]) -> None:
        """Mistral's form, which it also wants back."""
        for part in parts:
            if part["type"] == "text" and part["text"]:
                self.say(part["text"])
            elif part["type"] == "thinking":
                self._thought_field = "content"
                for thought in part["thinking"]:
                    self.think(thought.get("text") or "")
                if signature := part.get("signature"):
                    self._extra["content"] = signature

    def _rest(self, delta: dict[str, Any]) -> None:
        for name in ("reasoning_content", "reasoning"):
            if thought := delta.get(name):
                self._thought_field = name
                self.think(thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._detail(detail)
        if signed := delta.get("extra_content"):
            self._extra["extra_content"] = signed
        if refusal := delta.get("refusal"):
            self._refusal.append(self.unseen(refusal))
        for place, fragment in enumerate(delta.get("tool_calls") or ()):
            self._fragment(fragment, first=not place)

    def _detail(self, new: dict[str, Any]) -> None:
        """OpenRouter streams a reasoning block in pieces, and wants it back whole."""
        self.progress += 1
        last, pieces = self._details[-1] if self._details else ({}, [])
        name = _DETAIL_TEXT.get(new.get("type", ""))
        same = all(last.get(key) == new.get(key) for key in ("type", "index"))
        if name and same and not last.get("signature"):
            pieces.append(new.get(name) or "")
            last.update((key, value) for key, value in new.items() if value)
        else:
            self._details.append((new, [new.get(name) or ""] if name else []))

    def _fragment(self, fragment: dict[str, Any], *, first: bool) -> None:
        function = fragment.pop("function", None) or {}
        index, ref = fragment.pop("index", None), str(fragment.pop("id", None) or "")
        name, text = function.pop("name", None) or "", function.pop("arguments", None)
        if not isinstance(text, str):
            text = "" if text is None else json.dumps(text)
        call = self._open.get((index, ref)) or self._open.get(index)
        if call is None or call.ends_before(ref, name, text) or (name and call.name and not first):
            call = _Call(echo=bool(call and first and not ref and name == call.name))
            self._calls.append(call)
        call.id, call.name = call.id or ref, call.name or name
        self._open[index] = self._open[None] = call
        if ref:
            self._open[index, ref] = call
        if text:
            call.parts.append(self.unseen(text))
        fragment.pop("type", None)
        if fragment or function:  # What is left is the server's own, and must go back to it.
            call.extra.update((k, v) for k, v in fragment.items() if v is not None)
            if unknown := {k: v for k, v in function.items() if v is not None}:
                call.extra.setdefault("function", {}).update(unknown)

    def _message(self) -> Message:
        if self._refusal or self.stop == "content_filter":
            raise self.refusal("".join(self._refusal) or "a content filter stopped the reply")
        self.cut = self.stop in _CUT
        calls = tuple(
            self.call(call.name, "".join(call.parts), call.id, call.extra)
            for call in self._calls
            if call.parts or not call.echo
        )
        extra, thoughts = self._extra, self.thoughts()
        if self._thought_field == "content":
            signed = {"signature": extra["content"]} if "content" in extra else {}
            said = [{"type": "text", "text": thoughts}]
            extra["content"] = [{"type": "thinking", "thinking": said, **signed}]
        elif self._thought_field:
            extra[self._thought_field] = thoughts
        for detail, pieces in self._details:
            if len(pieces) > 1:
                detail[_DETAIL_TEXT[detail["type"]]] = mend("".join(pieces))
            extra.setdefault("reasoning_details", []).append(detail)
        return self.message(calls, extra)


def tokens_of(usage: dict[str, Any], sent: str, made: str, tier: object) -> Tokens:
    """OpenAI's two formats count alike, under different names."""
    prompt, total = count(usage.get(f"{sent}_tokens")), count(usage.get("total_tokens"))
    parts = usage.get(f"{sent}_tokens_details") or {}
    cost: Any = usage.get("cost")
    if usage.get("is_byok"):  # OpenRouter's figure is then only its fee.
        cost = (cost or 0) + ((usage.get("cost_details") or {}).get("upstream_inference_cost") or 0)
    return Tokens(
        prompt,
        # Gemini counts its thinking in the total alone.
        max(count(usage.get(f"{made}_tokens")), total - prompt),
        count(parts.get("cached_tokens") or usage.get("cache_read_input_tokens")),  # Databricks.
        count(parts.get("cache_write_tokens")),
        reasoning=count((usage.get(f"{made}_tokens_details") or {}).get("reasoning_tokens")),
        cost=float(cost) if type(cost) in (int, float) and 0 <= cost < 1e9 else None,
        service={"service_tier": tier} if isinstance(tier, str) else {},
    )
