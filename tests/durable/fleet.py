"""Real workers under real faults, for `test_processes.py` and `benchmarks/soak_durable.py`.

Tools write what they do to a ledger file, which no fault of the store can undo.
"""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from ringfence import Agent, Conversation, RequestContext, RequestVar, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.errors import StoreError
from ringfence.limits import Quota
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from ringfence.tools import CallKey

ROOT = Path(__file__).parents[2]
trail = RequestVar("fleet_trail", portable=True)


def write(ledger, *fields):
    with open(ledger, "a") as file:
        file.write(json.dumps([os.getpid(), *fields]) + "\n")


def read(ledger):
    lines = Path(ledger).read_text().split("\n")[:-1] if os.path.exists(ledger) else []
    return [json.loads(line) for line in lines]


def hold(ledger):
    """While this file exists, no call ends."""
    return Path(f"{ledger}.hold")


def clerk(ledger):
    """It looks and pays at once, has a sub-agent pay too, and then asks leave to refund."""

    def act(name, **options):
        async def act(ctx: RequestContext, key: CallKey, order: str):
            write(ledger, name, order, key, ctx.owner, ctx.document, trail.get())
            await asyncio.sleep(0.1)
            while hold(ledger).exists():
                await asyncio.sleep(0.02)
            if name == "look":
                trail.set(f"{trail.get().rstrip('+')}+")
            return f"{name} {order}"

        return tool(act, name=name, **options)

    def order(request):
        return next(m.content for m in reversed(request.messages) if m.is_prompt)

    def call(*names):
        return lambda request: [ToolCall(name, {"order": order(request)}) for name in names]

    def answer(request):
        return f"Done with {order(request)}."

    helper = Agent(tools=[act("tip")], model=ScriptedModel([call("tip"), answer]), name="helper")
    tools = [act("look", idempotent=True), act("pay"), act("refund", needs_approval=True)]
    steps = [call("look", "pay"), lambda r: ToolCall("helper", {"prompt": order(r)})]
    model = ScriptedModel([*steps, call("refund"), answer])
    return Agent(tools=[*tools, helper.as_tool(description="Tips.")], model=model, name="clerk")


def application(store, ledger, lease):
    quota, agent = Quota(store, per="month", max_tokens=10**9), clerk(ledger)

    def context(snapshot):
        return RequestContext.restore(snapshot, quota=quota)

    return DurableRuns(store, [agent], lease=lease, context=context), agent, quota


@contextmanager
def worker(url, ledger, lease):
    command = [sys.executable, "-m", "tests.durable.fleet", url, str(ledger), str(lease)]
    with open(f"{ledger}.log", "a") as log, subprocess.Popen(command, cwd=ROOT, stderr=log) as one:
        try:
            yield one
        finally:
            one.kill()


async def persistently(call, *args, **options):
    """What a client does while the database is away: the same call again."""
    while True:
        with suppress(StoreError):
            return await call(*args, **options)
        await asyncio.sleep(0.1)


async def soak(url, ledger, *, count, owners, faults, at_once, lease, down=None):
    """Take the runs to their ends through the faults, check them, and say what happened."""
    with open_store(url) as store, ExitStack() as stack:
        runs, agent, quota = application(store, ledger, lease)
        hold(ledger).touch()  # So that the first fault is sure to meet a call.
        workers = [stack.enter_context(worker(url, ledger, lease)) for _ in range(2)]
        places, ended, met = asyncio.Semaphore(at_once), {}, Counter()
        spares = asyncio.Semaphore(0)  # A run waits for each fault, lest all end before it.

        async def client(number):
            owner, order = f"owner-{number % owners}", f"order-{number}"
            given = {"owner": owner, "document": f"{owner}/{order}", "values": {trail: order}}
            chat = f"chat-{number // owners // 6}" if number // owners % 3 == 0 else None
            if number >= count - faults:
                await spares.acquire()
            async with places, RequestContext(**given, quota=quota) as ctx:
                await persistently(runs.start, ctx, agent, order, id=order, conversation=chat)
                while (run := await persistently(runs.wait, ctx, order)).status == "waiting":
                    assert run.pending[0].arguments == {"order": order}
                    call = run.pending[0].id
                    await persistently(runs.decide, ctx, order, call, approve=number % 4 > 0)
                ended[number] = owner, chat, run

        async def in_mid_call():
            seen = 0 if hold(ledger).exists() else len(read(ledger))
            spares.release()
            while True:
                for pid, *_ in read(ledger)[seen:]:
                    if busy := [one for one in workers if one.pid == pid]:
                        return busy[0]
                await asyncio.sleep(0.02)

        async def chaos():
            kinds, chance = (
                cycle(["kill", "freeze", *(["restart"] if down else [])]),
                random.Random(1),
            )
            for number in range(faults):
                while len(ended) < (count - max(at_once, faults)) * number // faults:
                    await asyncio.sleep(0.02)
                victim = await in_mid_call()
                await asyncio.sleep(chance.random() * 0.2 * (number > 2))
                if (kind := next(kinds)) == "kill":
                    victim.kill()
                    workers[workers.index(victim)] = stack.enter_context(worker(url, ledger, lease))
                elif kind == "freeze":
                    victim.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(lease * 1.5)
                    victim.send_signal(signal.SIGCONT)
                else:
                    await asyncio.to_thread(down()(lambda: None))
                hold(ledger).unlink(missing_ok=True)
                met[kind] += 1

        await asyncio.gather(chaos(), *map(client, range(count)))
        return met + await asyncio.to_thread(check, runs, store, quota, ended, read(ledger))


def check(runs, store, quota, ended, ledger):
    done, keys, found = Counter(), {}, Counter(runs=len(ended))
    owners = {run.id: owner for owner, _, run in ended.values()}
    for _, name, order, key, owner, document, seen in ledger:
        done[name, order] += 1
        assert keys.setdefault(key, (name, order)) == (name, order), "Two calls had one key."
        assert (owner, document) == (owners[order], f"{owner}/{order}"), "A request crossed."
        assert seen in ([order, f"{order}+"] if name in ("look", "pay") else [f"{order}+"]), seen
    assert len(keys) == len(done), "A call had two keys."
    assert not [call for call, times in done.items() if times > 1 and call[0] != "look"]
    found["repeated looks"] = sum(times > 1 for times in done.values())
    for number, (owner, chat, run) in ended.items():
        ctx, order, messages = RequestContext(owner=owner), run.id, run.result.messages
        assert run.result.output == f"Done with {order}.", run.transcript()
        results = [message.content for message in messages[-8:] if message.role == "tool"]
        for name, result in zip(("look", "pay", "helper", "refund"), results, strict=True):
            if name == "refund" and number % 4 == 0:
                assert not done[name, order], "A denied call ran."
            elif "outcome unknown" in result and name in ("pay", "refund"):
                found["outcomes unknown"] += 1
            elif name == "helper":
                assert result == run.result.output, run.transcript()
            else:
                assert (result, done[name, order] > 0) == (f"{name} {order}", True), result
        events = list(runs.sync.events(ctx, order))
        assert "".join(e.text for e in events if e.type == "text") == run.result.output
        assert [event.seq for event in events] == [*range(1, len(events) + 1)]
        if chat:
            assert Conversation.load(ctx, store, chat).messages[: len(messages)] == messages
    for owner in set(owners.values()):
        ctx = RequestContext(owner=owner, quota=quota)
        own = [run for whose, _, run in ended.values() if whose == owner]
        assert {run.id for run in runs.sync.list(ctx, limit=10**6)} == {run.id for run in own}
        spent = asyncio.run(quota.spent(ctx)).tokens
        assert spent >= sum(run.result.usage.tokens for run in own) > 0, "Usage was not charged."
    return found


async def work(url, ledger, lease):
    async with application(open_store(url), ledger, float(lease))[0]:
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
