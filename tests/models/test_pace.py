"""The gate's policy against simulated servers, on a clock of the test's own."""

import heapq
import math
import random
from collections import deque
from itertools import count

import pytest

from ringfence.models.client.pace import MEMORY, OUTAGE, Pace


def bucket(rate, burst):
    state = [burst, 0.0]

    def wait(now, busy):
        state[:] = min(burst, state[0] + (now - state[1]) * rate), now
        if state[0] < 1:
            return (1 - state[0]) / rate
        state[0] -= 1
        return None

    return wait


def window(rate, seconds):
    taken = deque()

    def wait(now, busy):
        while taken and taken[0] <= now - seconds:
            taken.popleft()
        if len(taken) >= rate * seconds:
            return taken[0] + seconds - now
        taken.append(now)
        return None

    return wait


def at_once(most):
    return lambda now, busy: 0.01 if busy >= most else None


def simulate(limit, latency, told, calls, workers):
    """The seconds until the last answer, and the number of refusals."""
    pace, chance, order, events = Pace(), random.Random(1), count(), []
    waiting, left, busy, refusals, last, alarm = workers, calls - workers, 0, 0, 0.0, math.inf

    def at(time, kind, detail=None):
        heapq.heappush(events, (time, next(order), kind, detail))

    at(0, "alarm")
    while events:
        now, _, kind, start = heapq.heappop(events)
        if kind == "arrive" and (wait := limit(now, busy)) is None:
            busy += 1
            at(now + latency * chance.uniform(0.7, 1.3), "answer", start)
        elif kind == "arrive":
            refusals, after = refusals + 1, math.ceil(wait) * told
            pace.refused(start, now, after)
            pace.end(start)
            at(now + after, "again")
        elif kind == "answer":
            pace.accepted(start, now)
            pace.end(start)
            busy, last, waiting, left = busy - 1, now, waiting + (left > 0), left - 1
        waiting += kind == "again"
        while waiting and pace.delay(now) <= 1e-9:
            waiting -= 1
            at(now + chance.uniform(0.001, 0.004), "arrive", pace.start(now))
        if waiting and (alarm <= now or now + pace.delay(now) < alarm):
            at(alarm := now + pace.delay(now), "alarm")
    return last, refusals


@pytest.mark.parametrize("told", [False, True], ids=["silent", "retry-after"])
@pytest.mark.parametrize("workers", [16, 200])
@pytest.mark.parametrize(
    ("make", "sizes", "latency", "calls", "ideal"),
    [
        (bucket, (30, 30), 0.005, 400, 13.3),
        (bucket, (30, 30), 0.3, 400, 13.3),
        (bucket, (30, 1), 0.05, 400, 13.3),
        (bucket, (1, 5), 0.5, 400, 400),
        (window, (30, 1), 0.05, 400, 13.3),
        (window, (8, 60), 1.0, 2000, 250),
        (at_once, (5,), 0.2, 400, 16),
        (at_once, (5,), 5.0, 400, 400),
    ],
)
def test_a_batch_ends_near_the_limits_own_time(make, sizes, latency, calls, ideal, workers, told):
    seconds, refusals = simulate(make(*sizes), latency, told, calls, workers)
    assert seconds < 1.5 * ideal
    assert refusals < calls


def refuse(pace, now, after=0.0):
    pace.refused(start := pace.start(now), now, after)
    pace.end(start)


def test_a_server_that_is_down_holds_nobody_up():
    pace = Pace()
    for now in range(20):
        refuse(pace, now)
    assert pace.delay(20) <= 0


@pytest.mark.parametrize(("memory", "freed"), [(OUTAGE, True), (MEMORY, False)])
def test_an_outage_frees_those_who_waited_but_a_spent_minute_does_not(memory, freed):
    pace, now = Pace(), OUTAGE + 1
    pace.accepted(start := pace.start(0), 0)
    pace.end(start)
    pace.refused(pace.start(now), now, 20, memory)
    assert (pace.delay(now, since=now - 1) <= 0, pace.delay(now, since=now)) == (freed, 20)


def test_a_long_retry_after_holds_everyone():
    refuse(pace := Pace(), 0, after=20)
    assert pace.delay(5) == 15


def test_it_opens_again_after_a_quiet_minute():
    pace = Pace()
    pace.start(0)
    refuse(pace, 1)
    assert pace.width == 1
    pace.start(2 + MEMORY)
    assert pace.width == math.inf
