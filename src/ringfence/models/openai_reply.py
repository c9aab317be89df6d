"""The Chat Completions format: reading a stream, as real servers send it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from ringfence._messages import Message, ModelReply, ToolSpec
from ringfence.models import text_calls
from ringfence.models.failures import Failure
from ringfence.models.wire import Reader, count, load, mend

_CUT = ("length", "max_tokens", "model_length")
_BROKEN = ("error", "abort", "insufficient_system_resource")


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
    """Reads chunks. Calls to any of `tools` that were written as text are recovered."""

    def __init__(self, key: str, tools: tuple[ToolSpec, ...]) -> None:
        super().__init__(key)
        self._tools = tools
        self._holding = bool(tools)
        self._opening = ""
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._refusal: list[str] = []
        self._thought_field = ""
        self._calls: list[_Call] = []
        self._open: dict[object, _Call] = {}
        self._extra: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}

    def feed(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = True
            return
        chunk = load(data)
        if error := chunk.get("error"):
            raise Failure.of_event(error)
        self._usage = chunk.get("usage") or self._usage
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
        if not text:
            return
        self._text.append(text)
        if self._holding:
            self._opening = (self._opening + "".join(text.split()))[:40]
            if text_calls.may_open(self._opening):
                return
            self._holding, text = False, "".join(self._text)
        self.show("text", text)

    def _rest(self, delta: dict[str, Any]) -> None:
        for name in ("reasoning_content", "reasoning"):
            if thought := delta.get(name):
                self._thought_field = name
                self._thoughts.append(thought)
                self.show("reasoning", thought)
                break
        for detail in delta.get("reasoning_details") or ():
            _add_detail(self._extra.setdefault("reasoning_details", []), detail)
        if signed := delta.get("extra_content"):
            self._extra["extra_content"] = signed
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        for place, fragment in enumerate(delta.get("tool_calls") or ()):
            self._fragment(fragment, first=not place)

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
            call.parts.append(text)
        fragment.pop("type", None)
        if fragment or function:  # What is left is the server's own, and must go back to it.
            call.extra.update((k, v) for k, v in fragment.items() if v is not None)
            if unknown := {k: v for k, v in function.items() if v is not None}:
                call.extra.setdefault("function", {}).update(unknown)

    def reply(self) -> ModelReply:
        if self._refusal or self.stop == "content_filter":
            raise self.refusal("".join(self._refusal) or "a content filter stopped the reply")
        cut = self.stop in _CUT
        text, thoughts = mend("".join(self._text)), mend("".join(self._thoughts))
        calls = tuple(
            self.call(call.name, "".join(call.parts), call.id, call.extra, cut)
            for call in self._calls
            if call.parts or not call.echo
        )
        if self._tools and not (calls or cut):
            text, calls = text_calls.recover(text, self._tools)
        if self._holding and text:
            self.show("text", text)
        if thoughts:
            self._extra[self._thought_field] = thoughts
        extra = {self.key: self._extra} if self._extra else None
        usage = self._usage
        return ModelReply(
            Message("assistant", text, calls, reasoning=thoughts, extra=extra),
            count(usage.get("prompt_tokens")),
            count(usage.get("completion_tokens")),
            count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
            cut,
        )


def _add_detail(details: list[dict[str, Any]], new: dict[str, Any]) -> None:
    """OpenRouter streams a reasoning block in pieces, and wants it back whole."""
    last = details[-1] if details else {}
    name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(new.get("type", ""))
    same = all(last.get(key) == new.get(key) for key in ("type", "index"))
    if name and same and not last.get("signature"):
        text = (last.get(name) or "") + (new.get(name) or "")
        last.update({key: value for key, value in new.items() if value}, **{name: text})
    else:
        details.append(new)
