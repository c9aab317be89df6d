"""Each request has its own results, and takes its slot before it waits."""

import asyncio

from ringfence.assign import Assigner


async def backend(ctx, target, agent):
    await asyncio.sleep(0)  # Where the application would wait for its issue tracker.


assigner = Assigner(backend, max_calls=1)


async def assign(ctx, issue_number):
    outcome = await assigner.assign(ctx, issue_number=issue_number, agent="copilot")
    return "skipped" if outcome.skipped else "assigned"


def assigned(ctx):
    return assigner.ledger(ctx).assigned
