import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from behave import given, then, when
from click.testing import CliRunner

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.cli import main
from ringfence.durable import DurableRuns
from ringfence.errors import NotFoundError
from ringfence.models import ScriptedModel
from ringfence.store import open_store


class Shop:
    """The application, as each of its processes builds it."""

    def __init__(self, folder, approval, doomed=False):
        self.folder, self.approval, self.url = folder, approval, f"sqlite:///{folder}/runs.db"
        self.bank = Path(folder, "bank")

        @tool(needs_approval=approval)
        def refund(ctx: RequestContext, order: str):
            with self.bank.open("a") as bank:
                bank.write(f"{order} for {ctx.owner}\n")
            if doomed:
                os.kill(os.getpid(), signal.SIGKILL)
            return "paid"

        steps = [ToolCall("refund", {"order": "7"}), lambda request: request.messages[-1].content]
        self.agent = Agent(tools=[refund], model=ScriptedModel(steps), name="support")
        self.store = open_store(self.url)
        self.runs = DurableRuns(self.store, [self.agent], lease=0.5 if doomed else 30).sync
        self.ada = RequestContext(owner="ada")


@given("refunds need a person's approval")
def need_approval(context):
    context.refunds_need_approval = True


@given("Ada has asked the support agent to refund order 7")
def ask(context):
    context.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
    context.shop = Shop(folder.name, "refunds_need_approval" in context)
    context.add_cleanup(context.shop.store.close)
    send_request(context)


@when("Ada's browser sends the same request again")
def send_request(context):
    shop = context.shop
    shop.runs.start(shop.ada, shop.agent, "Refund order 7", conversation="chat", id="request-1")


@when("a worker pays the refund, and is killed before it can say so")
@when("a worker gets as far as the approval, and is killed")
def doomed_worker(context):
    # -P keeps the other steps' files from hiding modules of the same names.
    command = [sys.executable, "-P", __file__, context.shop.folder, str(context.shop.approval)]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL


@when("another worker takes over")
def take_over(context):
    shop = context.shop
    with shop.runs:
        shop.answer = shop.runs.wait(shop.ada, "request-1").result.output


@then("the agent is told that the refund's outcome is unknown")
def told_unknown(context):
    assert "outcome unknown" in context.shop.answer


@then("the agent is told that the refund is paid")
def told_paid(context):
    assert context.shop.answer == "paid"


@then("order 7 was refunded once, for Ada")
def refunded_once(context):
    assert context.shop.bank.read_text() == "7 for ada\n"


@then("the run waits for the refund of order 7, which is not paid")
def waits(context):
    shop = context.shop
    (run,) = shop.runs.list(shop.ada, status="waiting")
    (shop.call,) = run.pending
    assert (shop.call.name, shop.call.arguments) == ("refund", {"order": "7"})
    assert not shop.bank.exists()


@then("Bo cannot approve it")
def not_bo(context):
    shop = context.shop
    with pytest.raises(NotFoundError):
        shop.runs.decide(RequestContext(owner="bo"), "request-1", shop.call.id, approve=True)


@when("Ada approves it with the ringfence command")
def approve(context):
    shop = context.shop
    arguments = ["approve", "request-1", shop.call.id, "--store", shop.url, "--owner", "ada"]
    assert CliRunner().invoke(main, ["runs", *arguments]).exit_code == 0


if __name__ == "__main__":
    shop = Shop(sys.argv[1], sys.argv[2] == "True", doomed=True)
    with shop.runs:
        shop.runs.wait(shop.ada, "request-1")
        os.kill(os.getpid(), signal.SIGKILL)
