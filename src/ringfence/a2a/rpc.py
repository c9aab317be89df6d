"""JSON-RPC 2.0: what a request must look like, and what each error becomes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ringfence.errors import (
    A2aOperationNotFoundError,
    BusinessRuleViolation,
    ConflictError,
    LimitError,
    NotFoundError,
    UsageError,
)

log = logging.getLogger("ringfence")
PARSE_ERROR, NO_METHOD, INTERNAL_ERROR = -32700, -32601, -32603
INTERNAL_MESSAGE = "Internal error. The server's log has the cause."


class InvalidRequest(UsageError):
    """The envelope is wrong, as opposed to the params."""


# The last two are outside -32768 to -32000, which JSON-RPC and A2A keep for themselves.
_CODES = (
    (InvalidRequest, -32600),
    (A2aOperationNotFoundError, NO_METHOD),
    (UsageError, -32602),
    (NotFoundError, -32001),
    (BusinessRuleViolation, -32004),
    (ConflictError, -31009),
    (LimitError, -31029),
)


def method_of(request: object) -> str:
    if not isinstance(request, Mapping) or request.get("jsonrpc") != "2.0":
        raise InvalidRequest('Send one JSON object with "jsonrpc": "2.0". Batches are refused.')
    if request.get("id") is not id_of(request):
        raise InvalidRequest("The id must be text, a whole number or null.")
    if not isinstance(method := request.get("method"), str):
        raise InvalidRequest('The request has no method. Give "method" as text.')
    return method


def params_of(request: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(params := request.get("params"), Mapping | None):
        raise UsageError('"params" must be an object. Give each one by name.')
    return dict(params or {})


def id_of(request: object) -> str | int | None:
    found = request.get("id") if isinstance(request, Mapping) else None
    return found if isinstance(found, str | int) and not isinstance(found, bool) else None


def response(request: object, **outcome: object) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": id_of(request), **outcome}


def error_response(request: object, code: int, message: str) -> dict[str, Any]:
    return response(request, error={"code": code, "message": message})


def failure(request: object, error: BaseException) -> dict[str, Any]:
    for kind, code in _CODES:
        if isinstance(error, kind):
            return error_response(request, code, str(error))
    log.error("An A2A call failed", exc_info=error)
    return error_response(request, INTERNAL_ERROR, INTERNAL_MESSAGE)
