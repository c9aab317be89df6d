import asyncio
from contextlib import suppress

from ringfence._runtime.gate import FairGate
from ringfence._runtime.loops import run_blocking
from tests.context.kit import waits_for


async def queued(gate, owners, order):
    async def visit(owner):
        ours = await gate.enter(owner)
        order.append(owner)
        gate.leave(ours)

    tasks = [asyncio.create_task(visit(owner)) for owner in owners]
    await asyncio.sleep(0)
    return tasks


async def test_owners_take_turns_once_it_widens():
    gate, order = FairGate(0), []
    tasks = await queued(gate, ["ada"] * 3 + ["bo"], order)
    assert (gate.inside, gate.waiting) == (0, 4)
    gate.capacity += 1.5
    assert gate.inside == 1
    await asyncio.gather(*tasks)
    assert order == ["ada", "bo", "ada", "ada"]


async def test_a_cancelled_waiter_takes_no_room_even_if_its_turn_had_come():
    gate, order = FairGate(1), []
    first = await gate.enter("ada")
    tasks = await queued(gate, ["bo", "cy", "di"], order)
    gate.leave(first)
    tasks[0].cancel()
    tasks[1].cancel()
    await asyncio.wait(tasks, timeout=10)
    assert (order, gate.inside, gate.waiting) == (["di"], 0, 0)


async def test_a_waiter_on_another_loop():
    gate = FairGate(1)
    first = await gate.enter("ada")
    other = asyncio.ensure_future(asyncio.to_thread(asyncio.run, gate.enter("bo")))
    while not gate.waiting:
        await asyncio.sleep(0.001)
    gate.leave(first)
    gate.leave(await other)
    assert gate.inside == 0


def test_a_waiter_whose_loop_closed_is_passed_over():
    gate, loop = FairGate(0), asyncio.new_event_loop()
    waiter = gate.enter("ada")
    loop.call_soon(waiter.send, None)
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    gate.capacity = 1
    assert (gate.inside, gate.waiting) == (0, 0)


async def test_a_sync_call_never_waits_for_the_loop_that_it_blocks():
    gate = FairGate(1)
    await gate.enter("ada")
    run_blocking(asyncio.wait_for(gate.enter("ada"), 10))
    assert gate.inside == 2


def test_each_step_takes_the_lock():
    gate = FairGate()
    assert waits_for(gate._lock, lambda: asyncio.run(gate.enter("ada")))
    assert waits_for(gate._lock, lambda: gate.leave(None))
    assert waits_for(gate._lock, lambda: setattr(gate, "capacity", 1))


async def test_giving_up_a_place_takes_the_lock():
    gate = FairGate(0)
    gate.leave = lambda _: None  # It takes the lock too.
    (entering := gate.enter("ada")).send(None)

    def give_up():
        with suppress(asyncio.CancelledError):
            entering.throw(asyncio.CancelledError)

    assert (waits_for(gate._lock, give_up), gate.waiting) == (True, 0)
