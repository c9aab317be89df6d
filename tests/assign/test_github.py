import asyncio
import socket
import subprocess
import sys
import threading
import time
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import RequestContext
from ringfence.assign import Assigner, GitHub, Target, github
from ringfence.errors import ContextClosedError, ToolError, UsageError
from ringfence.models import failures
from ringfence.models.client import admission
from tests.assign.github_server import TOKEN, GitHubServer
from tests.clock import steady
from tests.support import in_threads

ISSUE = Target("issue", 7)


@pytest.fixture
def server(monkeypatch):
    with GitHubServer() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GH_TOKEN", TOKEN)
        monkeypatch.delenv("GITHUB_TOKEN", raising=False)
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The back end's waits, on a clock that only they move."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    clock = types.SimpleNamespace(monotonic=lambda: sum(waits), time=lambda: 1000)
    monkeypatch.setattr(github, "time", clock)
    loop = types.SimpleNamespace(sleep=sleep, timeout=asyncio.timeout)
    monkeypatch.setattr(github, "asyncio", loop)
    monkeypatch.setattr(admission, "time", clock)
    monkeypatch.setattr(failures, "FIRST_WAIT", 0)
    return waits


async def error_of(backend, target=ISSUE, agent="copilot"):
    with RequestContext() as ctx, pytest.raises(ToolError) as caught:
        await backend(ctx, target, agent)
    assert caught.value.__context__ is None
    return str(caught.value)


async def test_the_request_follows_the_api_description(server, request_context):
    async with GitHub("octo/app") as backend:
        result = await Assigner(backend).assign(request_context, pull_number=8)
    ((path, headers, body),) = server.requests
    assert result.success
    assert path == "/api/v3/repos/octo/app/issues/8/assignees"
    assert body == {"assignees": ["copilot-swe-agent[bot]"]}
    assert headers["accept"] == "application/vnd.github+json"
    assert headers["x-github-api-version"] == "2022-11-28"
    assert repr(backend) == "GitHub('octo/app')"


@pytest.mark.parametrize("agent", ["octo-bot", "helper-app[bot]", "copilot-swe-agent[bot]"])
async def test_another_name_is_a_login_however_it_is_listed(server, request_context, agent):
    await GitHub("octo/app")(request_context, ISSUE, agent)
    assert len(server.assignees[7]) == 1


@pytest.mark.parametrize("agent", ["Copilot", "copilot-swe-agent", "copilot-swe-agent[bot]"])
@pytest.mark.parametrize("listed", ["Copilot", "copilot-swe-agent"])
async def test_the_bot_has_several_logins(server, request_context, agent, listed):
    server.script.append((201, {}, {"assignees": [{"login": listed, "type": "Bot"}]}))
    await GitHub("octo/app")(request_context, ISSUE, agent)
    assert server.requests[0][2] == {"assignees": ["copilot-swe-agent[bot]"]}


async def test_a_number_of_the_other_kind_is_skipped(server, request_context):
    assigner = Assigner(GitHub("octo/app"), max_calls=2, min_interval=0)
    await assigner.assign(request_context, issue_number=8)
    await assigner.assign(request_context, pull_number=7)
    ledger = assigner.ledger(request_context)
    assert [(r.success, r.skipped, r.error) for r in ledger.results] == [
        (False, True, "Number 8 is a pull request, not an issue."),
        (False, True, "Number 7 is an issue, not a pull request."),
    ]
    assert (server.requests, ledger.assigned, ledger.errors) == ([], [], [])


async def test_an_agent_that_is_assigned_is_not_sent_again(server, request_context):
    assigner = Assigner(GitHub("octo/app"), max_calls=2, min_interval=0)
    for agent in ("copilot", "copilot-swe-agent"):
        assert (await assigner.assign(request_context, issue_number=7, agent=agent)).success
    assert len(server.requests) == 1


async def test_the_agent_is_told_how_to_work(server, request_context):
    options = {"base_branch": "next", "custom_instructions": "Add a test.", "model": "auto"}
    backend, sent = GitHub("octo/app", agent_assignment=options), dict(options)
    options.clear()
    await backend(request_context, ISSUE, "copilot")
    assert server.requests[0][2]["agent_assignment"] == sent


async def test_a_read_is_tried_again_and_its_failure_assigns_nothing(server, waits):
    server.reads += [(502, {}, {})] * 3 + [(200, {}, b"<html>"), *[lambda: None] * 2]
    for told in ("502 (3 attempts)", "not an issue", "broke off"):
        error = await error_of(GitHub("octo/app"))
        assert told in error
        assert "Nothing was assigned" in error
    assert server.requests == []


@pytest.mark.parametrize("status", [405, 501])
async def test_a_gateway_that_lets_only_the_assignment_through(server, request_context, status):
    server.reads.append((status, {}, b""))
    await GitHub("octo/app")(request_context, ISSUE, "copilot")
    assert list(server.assignees) == [7]


async def test_a_model_that_may_name_anyone_is_warned_of(server, request_context, caplog):
    for allowed, agent in ((["octo-bot"], "octo-bot"), (None, "copilot"), (None, "octo-bot")):
        assert not caplog.records
        tool = Assigner(GitHub("octo/app"), allowed=allowed).tool
        with request_context.fork() as ctx:
            await tool.invoke(ctx, {"issue_number": 7, "agent": agent})
    assert "'octo-bot'" in caplog.text
    assert "allowed=" in caplog.text


async def test_another_assignee_does_not_hide_a_dropped_one(server, request_context):
    backend = GitHub("octo/app")
    await backend(request_context, ISSUE, "copilot")
    assert "201, but did not assign other[bot]" in await error_of(backend, agent="other[bot]")


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ((201, {}, {"assignees": None}), "did not assign copilot"),
        ((200, {}, b"<html>Sign in</html>"), "is not an issue"),
        ((201, {}, b'{"assignees": [{"login": "Copilot"}]' + b" " * (5 << 20) + b"}"), "not an"),
        ((307, {"location": "/elsewhere"}, {"message": "Moved"}), "has moved"),
        ((403, {}, {"message": "Resource not accessible"}), "actions, contents, issues and pull"),
        ((410, {}, {"message": "Gone"}), "deleted"),
        ((422, {}, {"message": "Validation Failed"}), "422: Validation Failed"),
        ((502, {}, b"<html><title>Unicorn</title>"), "(Unicorn). The outcome is unknown"),
        (lambda: None, "The outcome is unknown"),
    ],
    ids=range(9),
)
async def test_a_failure_is_explained_and_never_sent_again(server, answer, told):
    server.script.append(answer)
    assert told in await error_of(GitHub("octo/app"))
    assert len(server.requests) == 1


async def test_a_wrong_token_is_not_repeated_in_the_error(server):
    error = await error_of(GitHub("octo/app", token="secret-word\n"))
    assert error == "GitHub answered 401: Bad credentials: Bearer [hidden]. Check the token."
    assert "404: Not Found. Check" in await error_of(GitHub("octo/app"), Target("issue", 100))


@steady
async def test_a_silent_server_and_an_absent_one(server):
    release = threading.Event()
    server.script.append(release.wait)
    assert "outcome is unknown" in await error_of(GitHub("octo/app", timeout=0.2))
    release.set()
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{never_listens.getsockname()[1]}"
        assert "cannot be reached" in await error_of(GitHub("octo/app", token="t", base_url=url))


@pytest.mark.parametrize(
    ("status", "headers", "message", "wait"),
    [
        (403, {"retry-after": 5}, "", 5),
        (429, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1020}, "", 20),
        (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 900}, "", 1),
        (403, {"x-ratelimit-remaining": 0}, "", 60),
        (403, {"x-ratelimit-remaining": 9}, "You have exceeded a secondary rate limit", 60),
        (429, {"retry-after": "soon"}, "", 60),
    ],
)
async def test_a_rate_limit_is_waited_out(
    server, waits, request_context, status, headers, message, wait
):
    server.script.append((status, headers, {"message": message}))
    await GitHub("octo/app", max_wait=60)(request_context, ISSUE, "copilot")
    assert (waits, list(server.assignees)) == ([wait], [7])


async def test_a_long_rate_limit_fails_at_once_and_holds_for_every_request(server, waits):
    server.script.append((429, {"retry-after": 10**400}, {}))
    backend = GitHub("octo/app")
    for _ in range(2):
        assert "Try again in 3600 s" in await error_of(backend)
    assert (waits, len(server.requests)) == ([], 1)


async def test_attempts_are_bounded(server, waits):
    server.script += [(429, {"retry-after": 1}, {})] * 9
    assert "3 attempts" in await error_of(GitHub("octo/app"))
    assert len(server.requests) == 3


async def test_nothing_is_sent_for_a_request_that_has_ended(server):
    with RequestContext() as ctx:
        pass
    async with GitHub("octo/app") as backend:
        with pytest.raises(ContextClosedError):
            await backend(ctx, ISSUE, "copilot")
    assert server.requests == []


def test_one_back_end_serves_many_loops_with_one_set_of_pools(server, monkeypatch):
    from ringfence.models.client import pool

    made, build = [], pool.Pools
    monkeypatch.setattr(pool, "Pools", lambda *a: made.append(time.sleep(0.05)) or build(*a))
    backend = GitHub("octo/app")

    def assign(number):
        with RequestContext() as ctx:
            asyncio.run(backend(ctx, Target("issue", number), "copilot"))

    in_threads(*(lambda n=n: assign(n) for n in range(1, 5)))
    assign(5)
    assert (sorted(server.assignees), len(server.requests), len(made)) == ([1, 2, 3, 4, 5], 5, 1)


def test_the_environments_token_goes_only_to_the_environments_address(server, monkeypatch):
    with pytest.raises(UsageError, match="needs a token"):
        GitHub("octo/app", base_url=f"{server.url}/tenant")
    monkeypatch.delenv("GH_TOKEN")
    monkeypatch.setenv("GITHUB_TOKEN", "other")
    assert GitHub("octo/app", base_url=f"{server.url}/")._token == "other"


@pytest.mark.parametrize("repository", ["app", "a/b/c", "a/..", "../b", "a/b?x", "a/b\n", None])
def test_a_bad_repository_is_refused(server, repository):
    with pytest.raises(UsageError, match="owner/name"):
        GitHub(repository)


@pytest.mark.parametrize(
    "options",
    [
        *({"token": "a\nb"}, {"token": ""}, {"timeout": 0}, {"max_wait": -1}, {"base_url": "x"}),
        *({"agent_assignment": bad} for bad in ("main", {"branch": "main"}, {"model": None})),
    ],
)
def test_bad_options_are_refused(server, options):
    with pytest.raises(UsageError):
        GitHub("octo/app", **options)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["assignees", "login", "html_url", "message"]), inner)
    ),
)


@given(st.sampled_from([200, 201, 301, 404, 500]), JSON.map(github.json.dumps) | st.text())
def test_any_other_answer_is_our_error(status, body):
    backend = GitHub("octo/app", token="t", base_url="http://127.0.0.1")
    with pytest.raises(ToolError):
        backend._judge(status, body.encode(), "copilot-swe-agent[bot]")


def test_aiohttp_is_not_loaded_before_the_first_call(server):
    code = "import sys, ringfence.assign as a; a.GitHub('a/b'); sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
