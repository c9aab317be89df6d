"""OpenTelemetry spans and metrics for runs and their calls, by the GenAI conventions."""

from ringfence.errors import missing_extra

try:
    from opentelemetry import trace as _trace  # noqa: F401
except ImportError as error:
    raise missing_extra("otel") from error

from ringfence.integrations.otel.tracing import Tracing

__all__ = ["Tracing"]
