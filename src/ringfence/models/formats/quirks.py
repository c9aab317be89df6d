"""How servers depart from their formats: what a name foretells, and what a refusal teaches."""

from __future__ import annotations

import re

from ringfence.models.failures import NO_PICTURES, Failure

# A quirk, and the words with which a server asks for it. The first that changes the request wins.
_SIGNS = (
    ("responses", r"/responses|responses api|not a chat model|chatcompletion operation does not"),
    ("signature", r"thought.signature"),
    ("reasoning_field", r"reasoning_content.*(passed back|missing)|missing.*reasoning_content"),
    ("short_ids", r"tool.call.id.*(length of 9|length 9|9 char)"),
    ("reply_after_tools", r"unexpected role .user. after role .tool"),
    ("drop_block", r"bound to a different conversation"),
    ("no_past_thought", r"different conversation|block_binding|invalid .?signature|encrypted.c"),
    ("no_stream_options", r"stream_options"),
    ("completion_tokens", r"use .?max_completion_tokens"),
    ("older_tokens", r"^(?=.*max_completion_tokens).*(extra.(forbid|inputs)|unrecognized)"),
    ("no_summary", r"reasoning.summar"),
    ("no_schema", r"response_format|json_schema|text\.format|output_config\.format|grammar|schema"),
    ("no_temperature", r"temperature.*(support|deprecated)|(support|deprecated).*temperature"),
    ("forcing_stops_thought", r"thinking mode does not support this tool_choice"),
    ("think_flag", r"think value"),
    ("no_reasoning", r"reasoning.effort|does not support thinking"),
)
ROOMIER = ("more_context", "most_context")
# These are about one conversation, and say nothing of the next request.
PASSING = frozenset({"no_past_thought", "no_pictures", *ROOMIER})
_MISTRAL = re.compile(r"\b(mi[sx]tral|magistral|ministral|codestral|devstral|pixtral|voxtral)")


def foretold(vendor: str, model: str) -> frozenset[str]:
    """The quirks that are known before the first request."""
    name, quirks = model.lower(), set()
    if vendor == "gemini" or name.startswith("gemini-"):
        quirks.add("signature")
    if vendor == "deepseek" or (name.startswith("deepseek-") and not vendor):
        quirks.add("reasoning_field")
    if vendor == "mistral" or (_MISTRAL.search(name) and not vendor):
        quirks |= {"short_ids", "reply_after_tools"}
    if vendor == "mistral":
        quirks.add("no_stream_options")
    return frozenset(quirks)


def taught(failure: Failure) -> list[str]:
    """The quirks that might get a refused request through."""
    if failure.code == "too_long":
        return [*ROOMIER]
    said = str(failure.said)[:2000].lower()
    if failure.code == "refused":
        return ["no_pictures"] if failure.status and re.search(NO_PICTURES, said) else []
    if failure.status not in (400, 404, 405, 422, 501):
        return []
    quirks = [quirk for quirk, sign in _SIGNS if re.search(sign, said)]
    no_route = failure.status in (404, 405, 501) and "model" not in said
    return [*quirks, "chat"] if no_route else quirks
