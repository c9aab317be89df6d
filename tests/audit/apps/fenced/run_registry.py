"""Runs are bounded in number and in age, and only their owner can read them."""

from ringfence import Agent, RunRegistry

agent = Agent()
runs = RunRegistry(max_runs=100, ttl=3600)


def start(ctx, prompt):
    return runs.start(agent, prompt, ctx=ctx).id


async def result(ctx, run_id):
    return await runs.get(ctx, run_id).result()
