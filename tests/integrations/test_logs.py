import logging

import pytest

from ringfence import Agent, RequestContext, ToolCall, carry
from ringfence.integrations import RequestLogFilter
from ringfence.models import ScriptedModel

log = logging.getLogger(__name__)


@pytest.fixture
def lines(caplog):
    log.addFilter(added := RequestLogFilter())
    yield lambda: [(record.request_id, record.owner) for record in caplog.records]
    log.removeFilter(added)


def test_a_tools_line_has_the_id_of_the_whole_request(lines):
    def speak():
        log.warning("on a thread, in a run's child context")

    with RequestContext(owner="ada") as ctx:
        Agent(tools=[speak], model=ScriptedModel([ToolCall("speak"), "ok"])).run_sync("Go.")
        late = carry(speak)
    late()
    log.warning("outside")
    assert lines() == [(ctx.id, "ada"), (ctx.id, "ada"), ("-", "-")]


@pytest.mark.parametrize(("owner", "shown"), [(None, "-"), ("a\nERROR\x1b", r"'a\nERROR\x1b'")])
def test_an_owner_is_one_printable_piece(lines, owner, shown):
    with RequestContext(owner=owner) as ctx:
        log.warning("line")
    assert lines() == [(ctx.id, shown)]


def test_fields_that_a_record_has_are_kept(lines):
    log.warning("as from a queue", extra={"owner": "bob", "request_id": "7"})
    assert lines() == [("7", "bob")]
