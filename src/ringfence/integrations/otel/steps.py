"""One step of a run, as a span and as measurements that agree with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from opentelemetry import metrics, trace
from opentelemetry.metrics import Histogram, MeterProvider
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from ringfence.agent.journal import conversation_id
from ringfence.context import RequestContext
from ringfence.integrations.logs import request_id
from ringfence.integrations.otel.attributes import Attributes

# A metric keeps a series for each combination of these, so none is an id or an owner.
_DIMENSIONS = frozenset(
    {"error.type", "server.address", "server.port"}
    | {f"gen_ai.{key}.name" for key in ("operation", "provider", "agent", "tool")}
    | {"gen_ai.request.model", "gen_ai.response.model", "gen_ai.tool.type"}
)


class Step:
    def __init__(self, span: Span, known: Attributes) -> None:
        self.span = span
        self.began = perf_counter()
        self.dimensions = {key: value for key, value in known.items() if key in _DIMENSIONS}

    def note(self, attributes: Attributes) -> None:
        known = _set(attributes)
        self.span.set_attributes(known)
        self.dimensions |= {key: value for key, value in known.items() if key in _DIMENSIONS}

    def fail(self, kind: str) -> None:
        self.note({"error.type": kind})
        self.span.set_status(StatusCode.ERROR)


class Instruments:
    """The tracer, and the histograms with the bucket bounds that the conventions advise."""

    def __init__(
        self, tracers: TracerProvider | None, meters: MeterProvider | None, *, content: bool
    ) -> None:
        self._tracer = trace.get_tracer("ringfence", tracer_provider=tracers)
        self._content = content
        meter = metrics.get_meter("ringfence", meter_provider=meters)

        def histogram(name: str, unit: str, what: str, bounds: list[float]) -> Histogram:
            return meter.create_histogram(
                f"gen_ai.{name}", unit, what, explicit_bucket_boundaries_advisory=bounds
            )

        short, long = [2**n / 100 for n in range(14)], [2**n / 10 for n in range(13)]
        sizes = [float(4**n) for n in range(14)]
        self.tokens = histogram("client.token.usage", "{token}", "Tokens in a model call", sizes)
        self.first_chunk = histogram(
            "client.operation.time_to_first_chunk", "s", "The wait for a reply to begin", short
        )
        self._durations = {
            "chat": histogram("client.operation.duration", "s", "A model call's time", short),
            "execute_tool": histogram("execute_tool.duration", "s", "A tool call's time", short),
            "invoke_agent": histogram("invoke_agent.duration", "s", "A run's time", long),
        }

    @contextmanager
    def step(
        self, ctx: RequestContext, operation: str, target: str, known: Attributes
    ) -> Iterator[Step]:
        common = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": conversation_id.get(),
            "ringfence.request_id": request_id(ctx),
        }
        known = _set(known | common)
        # An exception's message is content: it often quotes the prompt.
        with self._tracer.start_as_current_span(
            f"{operation} {target}",
            kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes=known,
            record_exception=self._content,
            set_status_on_exception=False,
        ) as span:
            step = Step(span, known)
            try:
                yield step
            except Exception as error:
                step.fail(type(error).__name__)
                raise
            finally:
                self._durations[operation].record(perf_counter() - step.began, step.dimensions)


def _set(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}
