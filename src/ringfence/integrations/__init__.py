"""Request contexts for schedulers, workers and web frameworks.

These names need no extra. Celery is in `ringfence.integrations.celery`, and OpenTelemetry is in
`ringfence.integrations.otel`.
"""

from ringfence.integrations.jobs import job
from ringfence.integrations.logs import RequestLogFilter
from ringfence.integrations.sse import server_sent_events
from ringfence.integrations.web import ASGIMiddleware, WSGIMiddleware

__all__ = ["ASGIMiddleware", "RequestLogFilter", "WSGIMiddleware", "job", "server_sent_events"]
