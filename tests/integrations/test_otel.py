import asyncio
import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from ringfence import (
    Agent,
    Budget,
    ContextExecutor,
    Hook,
    Message,
    RequestContext,
    ToolCall,
    ToolError,
)
from ringfence._messages import keep_partial
from ringfence.agent import Conversation, RunRegistry
from ringfence.durable import DurableRuns
from ringfence.errors import ModelError
from ringfence.integrations.otel import Tracing
from ringfence.models import FallbackModel, ModelReply, ModelSettings, ScriptedModel
from ringfence.store import open_store
from tests.models.server import FakeServer, Turn

SCRIPT = (ToolCall("echo", {"text": "secret argument"}, "c1"), "secret answer")


class Rig:
    def __init__(self):
        self.provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.reader = InMemoryMetricReader()
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.spans = exporter.get_finished_spans
        self.span = self.provider.get_tracer("test").start_as_current_span

    def agent(self, *steps, content=False, **options):
        def echo(text: str):
            with self.span("in a thread"):
                if text == "fail":
                    raise ToolError("secret failure")
                return text

        hooks = [
            Tracing(tracer_provider=self.provider, content=content, meter_provider=self.meters)
        ]
        model = ScriptedModel(steps)
        return Agent("secret rules", **{"tools": [echo], "model": model, **options}, hooks=hooks)

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [p for m in scope.metrics if m.name == f"gen_ai.{name}" for p in m.data.data_points]

    def paths(self):
        """Each span as the names from its root down to it."""
        by_id = {span.context.span_id: span for span in self.spans()}

        def path(span):
            return (f"{path(by_id[span.parent.span_id])} > " if span.parent else "") + span.name

        return sorted(map(path, self.spans()))


@pytest.fixture
def rig():
    return Rig()


async def test_spans_follow_the_conventions_and_hold_no_content(rig):
    reply = ModelReply(Message("assistant", "secret answer"), 10, 3, 4)
    settings = ModelSettings(temperature=0.0, max_tokens=9)
    with RequestContext(owner="secret owner") as ctx:
        await rig.agent(SCRIPT[0], reply, name="clerk", settings=settings).run("secret prompt")
    first, _, call, last, run = rig.spans()
    assert (last.name, last.kind, run.kind) == ("chat scripted", SpanKind.CLIENT, SpanKind.INTERNAL)
    assert dict(last.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "ScriptedModel",
        "gen_ai.request.model": "scripted",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.model": "scripted",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "ringfence.request_id": ctx.id,
    }
    assert first.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert (call.name, call.attributes["gen_ai.tool.call.id"]) == ("execute_tool echo", "c1")
    assert (run.name, run.attributes["gen_ai.agent.name"]) == ("invoke_agent clerk", "clerk")
    assert run.attributes["gen_ai.provider.name"] == "ScriptedModel"
    assert run.attributes["gen_ai.usage.input_tokens"] == ctx.usage.input_tokens
    assert all(s.status.is_ok and "secret" not in s.to_json() for s in rig.spans())


async def test_content_is_recorded_on_request_under_the_conventions_names(rig):
    await rig.agent(*SCRIPT, content=True).run("secret prompt")
    _, _, call, last, _ = (dict(span.attributes) for span in rig.spans())
    assert call["gen_ai.tool.call.arguments"] == '{"text": "secret argument"}'
    assert call["gen_ai.tool.call.result"] == "secret argument"
    assert json.loads(last["gen_ai.system_instructions"])[0]["content"] == "secret rules"
    assert [(m["role"], *m["parts"]) for m in json.loads(last["gen_ai.input.messages"])] == [
        ("user", {"type": "text", "content": "secret prompt"}),
        (
            "assistant",
            {"type": "tool_call", "id": "c1", "name": "echo", "arguments": SCRIPT[0].arguments},
        ),
        ("tool", {"type": "tool_call_response", "id": "c1", "response": "secret argument"}),
    ]
    assert json.loads(last["gen_ai.output.messages"])[0]["finish_reason"] == "stop"
    used = {key for span in rig.spans() for key in span.attributes if key.startswith("gen_ai")}
    assert used <= {v for v in vars(gen_ai_attributes).values() if isinstance(v, str)}


@pytest.mark.parametrize("content", [False, True])
async def test_failures_are_marked_by_type(rig, content):
    def broken(request):
        raise ModelError("secret failure")

    with pytest.raises(ModelError):
        await rig.agent(ToolCall("echo", {"text": "fail"}), broken, content=content).run("Go.")
    await rig.agent(ModelReply(Message("assistant"), truncated=True)).run("Go.")
    ours = [span for span in rig.spans() if span.name != "in a thread"]
    failed = [s.attributes["error.type"] for s in ours if s.status.status_code is StatusCode.ERROR]
    assert failed == ["tool_error", "ModelError", "ModelError", "length"]
    assert ours[-2].attributes["gen_ai.response.finish_reasons"] == ("length",)
    assert any("secret failure" in span.to_json() for span in ours) is content


async def test_overlapping_runs_keep_their_parents_across_threads_and_streams(rig):
    agent = rig.agent(*SCRIPT)

    async def streamed():
        with rig.span("a"):
            async for _ in agent.stream("Go."):
                with rig.span("reader"):
                    await asyncio.sleep(0)

    async def threaded():
        with rig.span("b"), ContextExecutor(1) as pool:
            await asyncio.wrap_future(pool.submit(agent.run_sync, "Go."))

    await asyncio.gather(streamed(), threaded())
    tails = ("", " > chat scripted", " > execute_tool echo", " > execute_tool echo > in a thread")
    under = {f"{root} > invoke_agent agent{tail}" for root in "ab" for tail in tails}
    assert set(rig.paths()) == {"a", "b", "a > reader", *under}


async def test_a_registrys_run_is_under_the_span_that_started_it(rig):
    inner = rig.agent("Hi.", name="inner").as_tool()
    outer = rig.agent(ToolCall("inner", {"prompt": "Go."}), "Done.", tools=[inner], name="outer")
    registry = RunRegistry()
    with rig.span("loop"):
        runs = [registry.start(outer, "Go.")]
    with rig.span("thread"):
        runs.append(await asyncio.to_thread(registry.start, outer, "Go."))
    for run in (*runs, registry.start(outer, "Go.")):
        await run.result()
    tail = "invoke_agent outer > execute_tool inner > invoke_agent inner"
    assert {f"loop > {tail}", f"thread > {tail}", tail} <= set(rig.paths())


async def test_a_cancelled_run_ends_its_spans_and_is_no_failure(rig):
    async def cancel(request):
        ctx.close()
        await asyncio.Event().wait()

    ctx = RequestContext()
    await rig.agent(cancel).run("Go.", ctx=ctx)
    assert [span.status.is_ok for span in rig.spans()] == [True, True]
    assert rig.spans()[1].attributes["ringfence.stop_reason"] == "cancelled"


async def test_a_request_that_closes_just_before_a_span_still_ends_as_cancelled():
    class Closer(Hook):
        async def on_model(self, run_ctx, request, proceed):
            ctx.close()
            return await proceed(request)

    ctx = RequestContext()
    agent = Agent(model=ScriptedModel(["Hi."], latency=60), hooks=[Closer(), Tracing()])
    assert (await agent.run("Go.", ctx=ctx)).stop_reason == "cancelled"


async def test_with_no_sdk_the_run_is_unchanged():
    agent = Agent(model=ScriptedModel(["Hi."]), hooks=[Tracing(content=True)])
    assert (await agent.run("Go.")).output == "Hi."


class Vendor:
    def __init__(self, provider, name, outcome):
        self.provider, self.name, self.outcome = provider, name, outcome

    async def respond(self, request):
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


async def test_a_call_is_booked_to_the_model_that_answered(rig):
    down = Vendor("openai", "a", ModelError("Down."))
    spare = Vendor("gemini", "b", ModelReply(Message("assistant", "1"), 10, 3))
    settings = ModelSettings(extra_body={"seed": 7, "top_p": "secret"})
    await rig.agent(model=FallbackModel(down, spare), output=int, settings=settings).run("Go.")
    chat, run = rig.spans()
    booked = {"gen_ai.provider.name": "gcp.gemini", "gen_ai.request.model": "b"}
    assert booked.items() <= dict(run.attributes).items()
    booked |= {"gen_ai.response.model": "b", "gen_ai.operation.name": "chat"}
    asked = {"gen_ai.output.type": "json", "gen_ai.request.seed": 7}
    assert (booked | asked).items() <= dict(chat.attributes).items()
    assert (chat.name, "secret" in chat.to_json()) == ("chat b", False)
    assert [(dict(p.attributes), p.sum) for p in rig.points("client.token.usage")] == [
        (booked | {"gen_ai.token.type": "input"}, 10),
        (booked | {"gen_ai.token.type": "output"}, 3),
    ]
    (duration,) = rig.points("client.operation.duration")
    assert (dict(duration.attributes), duration.explicit_bounds[-1]) == (booked, 81.92)


async def test_a_failed_call_is_measured_and_what_it_spent_is_counted(rig):
    error = ModelError("Cut off.")
    keep_partial(error, ModelReply(Message("assistant", "Hal"), 10, 1))
    with pytest.raises(ModelError):
        await rig.agent(model=Vendor("openai", "a", error)).run("Go.")
    await rig.agent(model=Vendor("openai", "b", ModelReply(Message("assistant", "Hi")))).run("Go.")
    assert [point.sum for point in rig.points("client.token.usage")] == [10, 1]
    for name in ("client.operation.duration", "invoke_agent.duration"):
        assert [p.attributes.get("error.type") for p in rig.points(name)] == ["ModelError", None]


async def test_metrics_have_no_series_for_each_owner_or_invented_tool(rig):
    for owner in ("ada", "bo"):
        calls = [ToolCall("echo", {"text": "fail"}), ToolCall(f"tool_of_{owner}")]
        agent, ctx = rig.agent(calls, "Done."), RequestContext(owner=owner)
        await agent.run("Go.", ctx=ctx, conversation=Conversation())
    tools = {p.attributes["gen_ai.tool.name"]: p.count for p in rig.points("execute_tool.duration")}
    assert tools == {"echo": 2, "_OTHER": 2}
    assert [point.count for point in rig.points("invoke_agent.duration")] == [2]


@pytest.mark.parametrize(
    ("wire", "response_id"),
    [("openai", "chatcmpl-1"), ("responses", "resp_1"), ("anthropic", "msg_1"), ("ollama", None)],
)
async def test_a_streamed_call_to_a_server_has_its_id_address_and_first_chunk(
    rig, wire, response_id
):
    with FakeServer(Turn("Hello there.")) as server:
        async with server.model(wire) as model:
            events = [event async for event in rig.agent(model=model).stream("Go.")]
    assert "".join(event.text for event in events if event.type == "text") == "Hello there."
    chat = rig.spans()[0].attributes
    assert (chat.get("gen_ai.response.id"), chat["server.address"]) == (response_id, "127.0.0.1")
    (first,) = rig.points("client.operation.time_to_first_chunk")
    assert (first.count, first.sum) == (1, chat["gen_ai.response.time_to_first_chunk"])
    assert chat["gen_ai.request.stream"] is True


async def test_a_run_names_its_provider_from_the_start_and_its_conversation(rig):
    agent, ctx = rig.agent(*SCRIPT), RequestContext(owner="ada")
    with open_store("memory:") as store:
        await agent.run("Go.", ctx=ctx, conversation=Conversation(store, "plain"))
        async with DurableRuns(store, [agent]) as runs:
            await runs.wait(ctx, (await runs.start(ctx, agent, "Go.", conversation="durable")).id)
    await agent.run("Go.")
    ids = [s.attributes.get("gen_ai.conversation.id") for s in rig.spans() if s.attributes]
    assert ids == ["plain"] * 4 + ["durable"] * 4 + [None] * 4
    await rig.agent(model="mistral:small").run(
        "Go.", ctx=RequestContext(budget=Budget(max_turns=0))
    )
    assert rig.spans()[-1].attributes["gen_ai.provider.name"] == "mistral_ai"
