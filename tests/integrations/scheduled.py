"""Jobs that a persistent job store can find again. Run as a program, it runs the stored ones."""

import json
import sys
import threading
from datetime import datetime
from pathlib import Path

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from ringfence import RequestVar
from ringfence.integrations import job

tenant = RequestVar("scheduled_tenant", default="none", portable=True)


@job
def report(ctx, path):
    Path(path).write_text(json.dumps([ctx.owner, ctx.document, tenant.get()]))


def stored_scheduler(url):
    return BackgroundScheduler(jobstores={"default": SQLAlchemyJobStore(url)})


if __name__ == "__main__":
    scheduler, ran = stored_scheduler(sys.argv[1]), threading.Event()
    scheduler.add_listener(lambda _: ran.set(), EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    scheduler.start()
    scheduler.modify_job("report", next_run_time=datetime.now())
    ran.wait(60)
    scheduler.shutdown()
