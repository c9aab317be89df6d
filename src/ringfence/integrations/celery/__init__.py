"""Celery tasks that run in the request they were sent from."""

from ringfence.errors import missing_extra

try:
    import celery  # noqa: F401
except ImportError as error:
    raise missing_extra("celery") from error

from ringfence.integrations.celery.app import install

__all__ = ["install"]
