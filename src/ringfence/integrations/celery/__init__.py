"""Celery tasks that run in the request they were sent from, and durable runs on its workers."""

from ringfence.errors import missing_extra

try:
    import celery  # noqa: F401
except ImportError as error:
    raise missing_extra("celery") from error

from ringfence.integrations.celery.app import install
from ringfence.integrations.celery.engine import CeleryEngine
from ringfence.integrations.celery.header import HEADER as HEADER
from ringfence.integrations.celery.header import MAX_HEADER_CHARS as MAX_HEADER_CHARS

__all__ = ["CeleryEngine", "install"]
