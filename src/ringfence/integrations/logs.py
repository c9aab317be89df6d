"""Whose request a log line comes from."""

from __future__ import annotations

import logging

from ringfence.context import RequestContext, inner


class RequestLogFilter(logging.Filter):
    """Gives each record `request_id` and `owner`, or `-` where there is none. It drops nothing.

    Add it to a handler: a logger's filters do not see the records of the loggers under it.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Fill in the two fields, unless the record has them already."""
        # Read directly, since a line from work that outlived its request is the one to trace.
        ctx = inner.get_current()
        owner = (ctx and ctx.owner) or "-"
        # A line break in a user's name must not start a forged line.
        vars(record).setdefault("owner", owner if owner.isprintable() else repr(owner))
        vars(record).setdefault("request_id", request_id(ctx) if ctx else "-")
        return True


def request_id(ctx: RequestContext) -> str:
    """The id of the whole request. Each run in it has a child context, with another id."""
    return inner.root(ctx).id
