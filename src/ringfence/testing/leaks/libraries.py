"""Where well-known libraries keep traces of a request that they never hand to another.

What an application puts into such a library, as in `client.headers` or `app.state`, is searched.
"""

from __future__ import annotations

import re

from ringfence.testing.objects import module_of, of_class

PACKAGES = frozenset(
    (
        *(
            "aiohttp",
            "celery",
            "django",
            "fastapi",
            "flask",
            "httpx",
            "jinja2",
            "kombu",
            "pydantic",
        ),
        *("requests", "sqlalchemy", "starlette", "werkzeug", "yarl"),
    )
)
# In those packages: a private memo, Django's list of the latest queries, or the options that an
# ORM object has from a cached statement.
_RECORD = re.compile(r"_\w*(cache|memo)\w*|queries_log|load_options", re.IGNORECASE)
_KEEPERS = (
    # Idle connections, which hold their last exchange.
    *("aiohttp.connector.", "asyncpg.", "httpcore.", "psycopg.", "psycopg2.", "psycopg_pool."),
    *("redis.asyncio.connection.", "redis.connection.", "sqlalchemy.pool."),
    *("urllib3.connection.", "urllib3.connectionpool."),
    # Compiled statements, which hold the parameters of their first use.
    *("sqlalchemy.sql.compiler.", "sqlalchemy.sql.lambdas.", "sqlalchemy.util._collections.LRU"),
    # Logs, traces and metrics on their way out.
    *("loguru.", "opentelemetry.sdk.", "prometheus_client.", "sentry_sdk."),
)


def keeps_records(cls: type) -> bool:
    name = _name(cls)
    # A Redis pool holds the client's settings, such as its user and database.
    return name.startswith(_KEEPERS) and not (name.startswith("redis.") and name.endswith("Pool"))


def is_row(cls: type) -> bool:
    """Beside its values, a row has the columns of the statement's first use."""
    return _name(cls) == "sqlalchemy.engine.row.Row"


def _name(cls: type) -> str:
    return f"{module_of(cls)}.{of_class(cls, '__name__')}"


def is_record(name: object) -> bool:
    return type(name) is str and _RECORD.fullmatch(name) is not None
