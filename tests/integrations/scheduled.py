"""Jobs that a persistent job store can find again. Run as a program, it runs the stored ones."""

import json
import sys
import threading
import time
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from ringfence import Agent, RequestContext, RequestVar, ToolCall, current_context
from ringfence.integrations import job
from ringfence.models import ScriptedModel

tenant = RequestVar("scheduled_tenant", default="none", portable=True)
litter = ContextVar("litter", default=None)


@job
def report(ctx, path):
    Path(path).write_text(json.dumps([ctx.owner, ctx.document, tenant.get()]))


@job
def nightly(ctx: RequestContext, folder: str):
    found = litter.get()
    litter.set("what the last job left")
    model = ScriptedModel([lambda _: f"{current_context().owner} reviews {folder}"])
    return f"{Agent(model=model).run_sync('Review.').output}, and finds {found}"


@job(sync=True)
async def spin(ctx):
    async def compute():
        time.sleep(20)

    await Agent(tools=[compute], model=ScriptedModel([ToolCall("compute"), "Done."])).run("Go.")


def stored_scheduler(url):
    return BackgroundScheduler(jobstores={"default": SQLAlchemyJobStore(url)})


if __name__ == "__main__":
    scheduler, ran = stored_scheduler(sys.argv[1]), threading.Event()
    scheduler.add_listener(lambda _: ran.set(), EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    scheduler.start()
    scheduler.modify_job("report", next_run_time=datetime.now())
    ran.wait(60)
    scheduler.shutdown()
