"""Every run stays in a dict for the life of the process."""

import asyncio
import uuid

_runs = {}


def start(model, prompt):
    run_id = uuid.uuid4().hex
    _runs[run_id] = asyncio.create_task(model(prompt))
    return run_id


async def result(run_id):
    return await _runs[run_id]
