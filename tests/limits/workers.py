"""A process that makes model calls until it is refused. Run it with `python -m`."""

import asyncio
import sys

from ringfence import Agent, RequestContext
from ringfence.limits import Quota, RateLimit
from ringfence.models import ModelSettings, OpenAIModel, Price
from ringfence.store import open_store

PRICE = Price(input=100, output=100)
MAX_COST = 0.5


async def spend(store, url):
    model = OpenAIModel("m", base_url=url, api_key="k", price=PRICE)
    agent = Agent(model=model, settings=ModelSettings(max_tokens=50))
    ctx = RequestContext(owner="ada", quota=Quota(store, "month", max_cost=MAX_COST))

    async def until_refused():
        while (result := await agent.run("Go.", ctx=ctx)).stop_reason == "done":
            pass
        assert result.problem.code == "quota"

    async with model:
        await asyncio.gather(until_refused(), until_refused())


async def hurry(store, url):
    limit = RateLimit(store, "key", requests_per_minute=1200)
    async with OpenAIModel("m", base_url=url, api_key="k", limit=limit, max_retries=0) as model:
        await asyncio.gather(*(Agent(model=model).run("Go.") for _ in range(10)))


if __name__ == "__main__":
    work, store_url, server_url = sys.argv[1:]
    with open_store(store_url) as store:
        import aiohttp  # noqa: F401  # Now, so that the first request leaves on time.

        print("ready", flush=True)
        sys.stdin.readline()
        asyncio.run({"spend": spend, "hurry": hurry}[work](store, server_url))
