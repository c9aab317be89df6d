"""Why a file's loop failed, and what to do, in the terms of the command and not the library."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ringfence import RunResult
from ringfence.cli.record.values import Job, Order
from ringfence.errors import ModelError

TOO_LONG = "Split the file, or choose a --model or a server with a longer context."
# A Python argument, as in "pass api_key=." or "ModelSettings(max_tokens=...)".
_ARGUMENT = re.compile(
    r"\b[a-z_]+=(?:[\s.,]|$|\w+\()|\b[A-Z]\w+\(\w+="
    r"|\b(?:\w+_timeout|max_retries|max_concurrency|extra_body)\b|(?:Set|[Rr]aise) max_tokens"
)


def without_arguments(message: str) -> str:
    """A message of the library, less the advice that only a program could follow."""
    cause, *rest = re.split(r"(?<=[^.]\.) ", message.replace("base_url", "the base URL"))
    kept = [cause]
    for sentence in rest:
        choices = sentence.removesuffix(".").split(", or ")
        if usable := list(takewhile(lambda choice: not _ARGUMENT.search(choice), choices)):
            kept.append(", or ".join(usable) + "." * sentence.endswith("."))
    return " ".join(kept)


def stopped(job: Job, order: Order, result: RunResult[Any], error: ModelError | None) -> None:
    """Fail a job whose loop stopped short."""
    assert result.problem  # noqa: S101
    job.stop_reason, job.problem = result.stop_reason, result.problem.code
    if error:  # This user runs the model, so the server's own words are theirs to see.
        text = re.sub(r"^\w+\(.*? at (\S+)\) ", r"The model at \1 ", str(error))
        job.fail(without_arguments(re.sub(r": Cannot connect to host \S+ ssl:.*\]", "", text)))
    else:
        why = {
            "max_turns": f"The model was still at work after {result.usage.turns} turns",
            "length": "The model's reply was cut off by its token limit",
            "timeout": f"It took over {order.timeout or 0:g} s",
        }.get(result.stop_reason, result.problem.message.rstrip("."))
        job.fail(f"{why}, so no edit was kept.")
    job.advice = _advice(job.problem, error.status if error else None, order.model)


def _advice(code: str, status: int | None, model: str) -> str | None:
    provider, _, name = model.partition(":")
    if code in ("rate_limited", "busy"):
        return "To send fewer requests at once, lower --jobs."
    if code in ("max_turns", "length"):
        return "Ask for less at once."
    if code == "timeout":
        return "To give each file more time, raise --timeout, or lower --jobs."
    if code == "too_long":
        return TOO_LONG
    if provider == "ollama" and status == 404:
        return f"To get the model, run: ollama pull {name}"
    if provider == "ollama" and code == "model_unavailable":
        return "Start Ollama with `ollama serve`, or set OLLAMA_HOST. If it is slow, lower --jobs."
    if provider != "ollama" and (code in ("model_auth", "model_unavailable") or status == 404):
        prefix, url = (provider.upper(), "BASE_URL")
        if provider == "azure":
            prefix, url = "AZURE_OPENAI", "ENDPOINT"
        return f"The key comes from {prefix}_API_KEY, and the address from {prefix}_{url}."
    return None


def doubts(result: RunResult[Any], pages: int) -> Iterator[str]:
    """What a model's own account of its work may leave out."""
    failed = {m.tool_call_id: m.content for m in result.messages if m.is_error}
    if failed:
        last = [*failed.values()][-1]
        yield f"Failed tool calls: {len(failed)}. The last: {last[:200]}"
    seen = {"1"} | {
        str(call.arguments.get("page", 1))
        for message in result.messages
        for call in message.tool_calls
        if call.name == "read_document" and call.id not in failed
        if not isinstance(call.arguments, str)
    }
    if len(seen) < pages:
        yield f"The model read only {len(seen):,} of the file's {pages:,} pages."
