"""Stand-ins that refuse what the vendors refuse, as steps for `FakeServer`.

The SDKs' types judge the shape of each request. The other rules are from the SDKs' documentation,
Ollama's source, and the notes in pydantic-ai's `profiles/`. They are kept apart from ringfence's
own tables, and list models by name, so that a mistake there is not repeated here.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from pydantic import TypeAdapter

from tests.models.server import Raw, Turn, error, message, sse

LEVELS = ("low", "medium", "high")
# For each model: the efforts that it takes, and whether it reasons unasked.
GPT = {
    "gpt-4.1": ((), False),
    "o3": (LEVELS, True),
    "gpt-5": (("minimal", *LEVELS), True),
    "gpt-5-pro": (("high",), True),
    "gpt-5.1-codex-max": (LEVELS, True),
    "gpt-5.2": (("none", *LEVELS), False),
    "gpt-5.4-mini": (("none", *LEVELS), False),
    "gpt-5.5": (("none", *LEVELS), True),
    "gpt-5.5-pro": (("medium", "high"), True),
    "gpt-5.6-sol": (("none", *LEVELS), True),
    "gpt-6-sol": (("none", *LEVELS), True),
    "gpt-6.1-terra": (("none", *LEVELS), True),
    "gpt-6.1-sol": (LEVELS, True),
    "gpt-6.3-astra": (LEVELS, True),
}
# The types of thinking that each takes, and whether it takes a temperature and a forced tool.
CLAUDE = {
    "claude-haiku-4-5-20251001": (("enabled", "disabled"), True, True),
    "claude-sonnet-4-6": (("enabled", "adaptive", "disabled"), True, True),
    "claude-opus-4-8": (("adaptive", "disabled"), False, True),
    "claude-opus-5": (("adaptive", "disabled"), False, True),
    "claude-fable-5": (("adaptive",), False, True),
    "claude-haiku-5-5": (("adaptive", "disabled"), False, True),
    "claude-sonnet-5-5": (("adaptive", "between_tools"), False, False),
    "claude-opus-5-5": (("adaptive",), False, False),
    "claude-fable-5-2": (("adaptive",), False, False),
}


class Refusal(Exception):
    pass


def refuse(wrong, text, status=400):
    if wrong:
        raise Refusal(status, text)


def strict(rules):
    """A step that answers as `reply` says, unless the rules refuse. It notes each refusal."""

    def make(reply, **options):
        def step(request):
            try:
                return rules(request, reply(request) if callable(reply) else reply, **options)
            except Refusal as refusal:
                step.refusals.append(refusal.args[1])
                if request.wire == "ollama":
                    return Raw(json.dumps({"error": refusal.args[1]}).encode(), refusal.args[0])
                return error(*refusal.args)

        step.refusals = []
        return step

    return make


@cache
def _adapter(wire):
    from anthropic.types import message_create_params as stable
    from anthropic.types.beta import message_create_params as beta
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    kinds = {"openai": CompletionCreateParamsStreaming, "responses": ResponseCreateParamsStreaming}
    kinds |= {"anthropic": stable.MessageCreateParamsStreaming}
    return TypeAdapter(beta.MessageCreateParamsStreaming if wire == "beta" else kinds[wire])


def _drained(value):  # The SDKs' lists are Iterables, which pydantic checks only as they are read.
    if isinstance(value, dict):
        return {key: _drained(item) for key, item in value.items()}
    return [*map(_drained, value)] if isinstance(value, list | Iterator) else value


def judged(wire, body):
    """The body, if the SDK's types read it whole, with no field that they would have dropped."""
    # Anthropic's SDK is for a newer version of the API than ours, which still takes a temperature.
    known = {k: v for k, v in body.items() if k != "temperature" or wire in ("openai", "responses")}
    refuse(_drained(_adapter(wire).validate_python(known)) != known, "Unknown parameter")
    return body


def nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from nodes(inner)


def _check_strict(schema):
    refuse(schema.get("type") != "object", "Invalid schema for response_format: not an object")
    for node in nodes(schema):
        refuse(node.keys() & {"minLength", "minimum", "default", "oneOf"}, "Invalid schema")
        if node.get("type") == "object":
            closed = node.get("additionalProperties") is False
            refuse(not closed or node["required"] != [*node["properties"]], "Invalid schema")


@strict
def openai(request, reply):
    body, chat = judged(request.wire, request.json), request.wire == "openai"
    name = body["model"]
    efforts, thinks = GPT[name]
    effort = body.get("reasoning_effort") if chat else body.get("reasoning", {}).get("effort")
    thinks = thinks if effort is None else effort != "none"
    only = "This model is only supported in v1/responses and not in v1/chat/completions."
    refuse(chat and re.search("pro|codex", name), only, 404)
    both = chat and "tools" in body and thinks and name.startswith(("gpt-5.4", "gpt-5.6", "gpt-6"))
    refuse(both, "Function tools with reasoning_effort are not supported. Use /v1/responses.")
    refuse(effort not in (None, *efforts), f"Unsupported value: 'reasoning_effort' is {effort}")
    refuse(thinks and "temperature" in body, "Unsupported parameter: 'temperature'")
    refuse(efforts and "max_tokens" in body, "Use 'max_completion_tokens' instead.")
    refuse(not efforts and "include" in body, "Encrypted content is not supported with this model.")
    refuse(body.get("max_output_tokens", 16) < 16, "Invalid 'max_output_tokens'")
    for node in nodes(body.get("tools", [])):
        refuse(node.get("type") == "array" and "items" not in node, "array schema missing items")
    form = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format")
    if form:
        _check_strict(form["schema"])
    for item, following in pairwise([*body.get("input", ()), {}]):
        if item.get("type") == "reasoning":
            refuse(not item.get("encrypted_content"), "Item with id 'rs_1' not found.", 404)
            refuse("id" not in following, "reasoning was provided without its following item.")
    return reply


def _seal(body, end):
    prefix = [body.get("system"), body.get("tools"), body["messages"][:end]]
    for node in nodes(prefix := json.loads(json.dumps(prefix))):
        node.pop("cache_control", None)
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()


@strict
def anthropic(request, reply, binds=True):
    beta = "thinking-binding-controls-2026-08-01" in request.headers.get("anthropic-beta", "")
    body = judged("beta" if beta else "anthropic", request.json)
    kinds, sampling, forcing = CLAUDE[body["model"]]
    thinking = body.get("thinking", {})
    kind, forced = thinking.get("type"), body.get("tool_choice", {}).get("type") in ("any", "tool")
    refuse(kind not in (None, *kinds), f"thinking.type.{kind} is not supported for this model")
    refuse(forced and (kind == "enabled" or not forcing), "tool_choice may not force tool use")
    thinks = kind in ("enabled", "adaptive")
    refuse("temperature" in body and (thinks or not sampling), "`temperature` may only be 1")
    refuse(
        not 1024 <= thinking.get("budget_tokens", 1024) < max(body["max_tokens"], 1025), "budget"
    )
    config = body.get("output_config", {})
    refuse("effort" in config and "adaptive" not in kinds, "This model has no effort parameter")
    if "format" in config:
        _check_strict(config["format"]["schema"])
    messages = body["messages"]
    if kind == "enabled" and messages[-1]["content"][0]["type"] == "tool_result":
        refuse(messages[-2]["content"][0]["type"] != "thinking", "Expected `thinking`")
    drops = thinking.get("block_binding") == {"prefix_mismatch_behavior": "drop_block"}
    for place, said in enumerate(messages):
        for block in said["content"]:
            stale = block["type"] == "thinking" and block["signature"] != _seal(body, place)
            refuse(stale and binds and not drops, "The block is bound to a different conversation")
    events = reply.events("anthropic") if isinstance(reply, Turn) else message(*reply)
    for node in nodes(events):
        if node.get("type") == "signature_delta":
            node["signature"] = _seal(body, len(messages))
    return Raw(sse(events))


def _calling(body):
    return [said for said in body["messages"] if said.get("tool_calls")]


@strict
def gemini(request, reply):
    for said in _calling(request.json):
        signed = said["tool_calls"][0].get("extra_content", {}).get("google", {})
        refuse(not signed.get("thought_signature"), "Function call is missing a thought_signature")
    refuse(any(n.get("type") == "file" for n in nodes(request.json)), "Invalid content part type")
    refuse(request.json.get("reasoning_effort") == "none", "Thinking can't be disabled")
    return reply


@strict
def deepseek(request, reply):
    body = request.json
    for said in _calling(body):
        missing = "reasoning_content" not in said
        refuse(missing, "The `reasoning_content` in the thinking mode must be passed back")
    refuse("response_format" in body, "This response_format type is unavailable now")
    forced = body.get("tool_choice", "auto") != "auto" and "thinking" not in body
    refuse(forced, "Thinking mode does not support this tool_choice")
    return reply


@strict
def mistral(request, reply):
    body = request.json
    refuse("stream_options" in body, "body.stream_options: Extra inputs are not permitted", 422)
    refuse(body.get("reasoning_effort") not in (None, "none", "high"), "reasoning_effort is wrong")
    for ref in (call["id"] for said in _calling(body) for call in said["tool_calls"]):
        text = f"Tool call id was {ref} but must be a-z, A-Z, 0-9, with a length of 9."
        refuse(not re.fullmatch("[a-zA-Z0-9]{9}", ref), text)
    refuse(any(n.get("type") == "file" for n in nodes(body)), "Input tag 'file' is unknown", 422)
    return reply


@strict
def ollama(request, reply, default=4096, trained=32768, characters=4):
    """`characters` make a token. It fails a test that would let it cut a prompt."""
    from ollama._types import ChatRequest

    body = request.json
    ChatRequest.model_validate(body)
    assert body["truncate"] is body["shift"] is False
    refuse(body.get("think") and "think" not in body["model"], '"m" does not support thinking')
    size = sum(len(said["content"]) for said in body["messages"]) // characters
    context = min(body["options"].get("num_ctx", default), trained)
    refuse(size >= context, "the input length exceeds the context length")
    return reply
