"""What the soak's loops do, and how each outcome is checked.

Every request has a token such as `#17#`, which is its owner, document, variable and prompt. No
other token may appear in anything that it gets back.
"""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress

from soak_servers import reply

from ringfence import (
    Agent,
    Budget,
    Conversation,
    Hook,
    Message,
    PromptCache,
    RequestContext,
    RequestVar,
    ToolCall,
    ToolError,
    active_document,
    cached_prompt,
    current_context,
    tool,
)
from ringfence.errors import ModelError, NotFoundError
from ringfence.models import ModelReply

tenant = RequestVar[str]("tenant", portable=True)
ended = RequestVar[asyncio.Event]("ended")
marks = RequestVar[list[str]]("marks", factory=list)


class Planned(Exception):
    """A tool's fault that the soak meant to happen."""


@cached_prompt
def greeting(owner):
    return f"for {owner}"


def seen():
    owner = current_context().owner
    return f"{owner} {active_document.get()} {tenant.get()} {marks.get()} {greeting(owner)}"


async def mark(token: str) -> str:
    marks.get().append(token)
    active_document.set(f"moved{token}")
    return "marked"


async def probe(token: str) -> str:
    await asyncio.sleep(0)
    return seen()


def sync_probe(token: str) -> str:
    return seen()


async def refuse(token: str) -> str:
    raise ToolError(f"No, {token}.")


async def crash(token: str) -> str:
    await asyncio.sleep(0)
    raise Planned(token)


def sync_crash(token: str) -> str:
    raise Planned(token)


async def hang(token: str) -> str:
    await asyncio.Event().wait()


def sync_hang(token: str) -> str:
    time.sleep(0.2)
    return token


def toolbox():
    once = tool(mark, max_calls=1)  # Were limits shared between requests, it would be skipped.
    slow = [tool(fn, name=f"timed_{fn.__name__}", timeout=0.05) for fn in (hang, sync_hang)]
    return [once, probe, sync_probe, refuse, crash, sync_crash, hang, *slow]


# What the model should read from each tool, as a pattern.
FAULTS = {
    "refuse": "No, {0}",
    "crash": "Planned",
    "sync_crash": "Planned",
    "timed_hang": "outcome unknown",
    "timed_sync_hang": "outcome unknown|^{0}$",  # On a busy loop, the thread may beat the timer.
    "no_such_tool": "no_such_tool",
}
ECHO = "mcp__soak__echo"
ANSWERS = FAULTS | {
    "probe": "^{0} moved{0} ",
    ECHO: r"^{0} {0} pid=\d+$|went away|cannot be reached",
}


class Scripted:
    async def respond(self, request):
        step = await reply([(m.role, m.content) for m in request.messages])
        if isinstance(step, str):
            return ModelReply(Message("assistant", step))
        calls = tuple(ToolCall(name, arguments, call_id) for call_id, name, arguments in step)
        return ModelReply(Message("assistant", "", calls))


class TellsItsEnd(Hook):
    async def on_run(self, ctx, agent, prompt, proceed):
        ctx.on_close(ended.get().set)
        return await proceed(prompt)


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


def only_own(token, thing):
    text = str(thing)
    require(set(re.findall(r"#\d+#", text)) <= {token}, f"CROSSED: {token} got {text:.900}")


def check_history(token, messages):
    only_own(token, messages)
    calls = [call.id for message in messages for call in message.tool_calls]
    answers = [message.tool_call_id for message in messages if message.role == "tool"]
    require(calls == answers, f"A call has no result: {messages}")


def check(token, result, name="probe", *, may_end=("done",)):
    check_history(token, result.messages)
    only_own(token, (result.text, result.document))
    require(result.stop_reason in may_end, f"It ended with {result.stop_reason}: {result}")
    if result.stop_reason != "done":
        return
    own = f"{token} moved{token} {token} {[token]} for {token}"
    first, marked, answer, *probes = result.output.split("|")
    require([first, marked, *probes] == [token, "marked", own, own], f"WRONG: {result.output}")
    require(re.search(ANSWERS[name].format(token), answer), f"{name} gave {answer}")
    require(result.document == f"moved{token}", f"It ended on {result.document}")


class Cases:
    """The services that all loops share, and a method for each thing that a loop may do."""

    NAMES = (
        *("run", "stream", "dropped_stream", "registry_run", "conversation", "cancel"),
        *("timeout", "tool_fault", "mcp_call"),
    )

    def __init__(self, model, manager, registry, store, executor):
        tools = toolbox()
        # A tool's own pool takes minutes to reach its bound. So only one agent uses those.
        self.agent = Agent("Follow the script.", tools=tools, model=Scripted(), executor=executor)
        self.watched = Agent(
            tools=tools, model=Scripted(), executor=executor, hooks=[TellsItsEnd()]
        )
        self.mcp_agent = Agent(tools=[*tools, manager], model=Scripted())
        self.model, self.registry, self.store = model, registry, store
        self.cache = PromptCache()
        self.counts = Counter()
        self.mcp_processes = set()
        self.recoveries = set()  # The model server's restarts after which a new run succeeded.

    def request(self, token, **options):
        model = self.model if random.random() < 0.3 else None
        shared = {"prompt_cache": self.cache, "values": {tenant: token}}
        return RequestContext(owner=token, document=token, model=model, **shared, **options)

    async def play(self, name, token):
        try:
            await getattr(self, name)(token)
        except ModelError as error:
            require(error.result.model is self.model, f"The scripted model failed: {error}")
            only_own(token, error)
            check(token, error.result, may_end=["error"])
            self.counts["model server failures"] += 1
        else:
            self.counts[name] += 1

    async def run(self, token, name="probe"):
        restarts = self.counts["model server restarts"]
        async with self.request(token) as ctx:
            check(token, await self.agent.run(f"{token} {name}"), name)
            require(ctx.document == token and not marks.get(), "A run changed its caller's state.")
            require((ctx.usage.turns, len(ctx.calls)) in ((3, 3), (3, 4)), f"Spent {ctx.usage}")
            if ctx.model is not None:
                self.counts["runs over HTTP"] += 1
                self.recoveries.add(restarts)

    async def tool_fault(self, token):
        await self.run(token, random.choice(list(FAULTS)))

    async def stream(self, token):
        with self.request(token):
            events = [event async for event in self.agent.stream(f"{token} probe")]
        only_own(token, events)
        check(token, events[-1].result)
        shown = "".join(event.text for event in events if event.type == "text")
        require(shown == events[-1].result.output, f"The stream showed {shown}")

    async def dropped_stream(self, token):
        last = random.randint(1, 7)
        with self.request(token):
            ended.set(asyncio.Event())
            async for event in self.watched.stream(f"{token} hang"):
                only_own(token, event)
                if event.seq == last:
                    break
            await ended.get().wait()  # With the request still open, only the drop can end the run.

    async def registry_run(self, token):
        fate = random.choice(["followed", "cancelled", "abandoned"])
        with self.request(token):
            run = self.registry.start(self.agent, f"{token} probe")
        with RequestContext(owner="stranger") as ctx, suppress(NotFoundError):
            self.registry.get(ctx, run.id)
            raise AssertionError(f"CROSSED: a stranger got the run of {token}")
        with RequestContext(owner=token) as ctx:
            async for event in self.registry.events(ctx, run.id):
                only_own(token, event)
                if fate == "cancelled":
                    with suppress(NotFoundError):  # It may have ended, and made room.
                        self.registry.cancel(ctx, run.id)
                elif fate == "abandoned":
                    break
        ends = ("done", "cancelled") if fate == "cancelled" else ("done",)
        check(token, await run.result(), may_end=ends)

    async def conversation(self, token):
        """A run that is cut short, then another on the same history. All owners use one id."""
        chat = Conversation(self.store, "chat")
        try:
            with self.request(token), suppress(TimeoutError):
                async with asyncio.timeout(random.uniform(0, 2)):
                    await self.agent.run(f"{token} hang", conversation=chat)
            with self.request(token) as ctx:
                check(token, await self.agent.run(f"{token} probe", conversation=chat))
                saved = await self.store.call(Conversation.load, ctx, self.store, "chat")
                require(saved.messages == chat.messages, f"The store holds {saved.messages}")
                check_history(token, saved.messages)
        finally:
            with RequestContext(owner=token) as ctx:
                await self.store.call(chat.delete, ctx)

    async def cancel(self, token):
        """Cancel the run's task, or close its request."""
        with self.request(token) as ctx:
            task = asyncio.create_task(self.agent.run(f"{token} hang"))
            await asyncio.sleep(random.uniform(0.001, 2))
            random.choice([task.cancel, ctx.close])()
            await asyncio.wait([task])
        if not task.cancelled():
            check(token, task.result(), may_end=["cancelled"])

    async def timeout(self, token):
        with self.request(token, budget=Budget(timeout=random.uniform(0.001, 2))):
            check(token, await self.agent.run(f"{token} hang"), may_end=["timeout"])

    async def mcp_call(self, token):
        with self.request(token):
            result = await self.mcp_agent.run(f"{token} {ECHO}")
        check(token, result, ECHO)
        pids = re.findall(r"pid=(\d+)", result.output)
        self.mcp_processes.update(map(int, pids))
        self.counts["MCP calls that met a restart"] += not pids
