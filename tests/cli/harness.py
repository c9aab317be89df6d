"""The real command, against a model server on loopback that does as each test says."""

import json
import os
import re
import subprocess
import sys

from click.testing import CliRunner

from ringfence.cli import main
from tests.models.server import Raw, Turn

COMMAND = (sys.executable, "-c", "from ringfence.cli import main; main(prog_name='ringfence')")


def shown(request):
    """The title and the first page of the document that the model was given."""
    text = "\n".join(m["content"] for m in request.json["messages"] if m["role"] == "user")
    found = re.search(r'<(document\S*) [^\n]*title=(".*") version[^\n]*\n((?s:.*))\n</\1>', text)
    return json.loads(found[2]), found[3]


def has_acted(request):
    return request.json["messages"][-1]["role"] == "tool"


def calling(*calls, answer="Done."):
    """A model that makes these calls, and then answers."""
    return lambda request: Turn(answer) if has_acted(request) else Turn(calls=calls)


def editing(find="teh", replace="the", **options):
    return calling(("edit_document", {"find": find, "replace": replace}), **options)


def rewriting(change):
    """A model that sends the whole text back, changed by this function."""

    def step(request):
        return calling(("update_document", {"content": change(shown(request)[1])}))(request)

    return step


def costing(dollars, step=None, tokens=lambda request: 30):
    """A model whose server reports what each reply cost, and the tokens that it read."""

    def priced(request):
        *chunks, last, _ = (step or editing())(request).events("openai")
        last["usage"] |= {"cost": dollars, "prompt_tokens": tokens(request)}
        events = [*map(json.dumps, [*chunks, last]), "[DONE]"]
        body = "".join(f"data: {event}\n\n" for event in events).encode()
        return Raw(body, headers={"Content-Type": "text/event-stream"})

    return priced


def asked_about(server):
    """The file of each loop that has started."""
    return [shown(request)[0] for request in server.requests if not has_acted(request)]


def environment(server):
    return {"RINGFENCE_MODEL": "openai:m", "OPENAI_BASE_URL": f"{server.url}/v1"} | dict.fromkeys(
        ("OPENAI_API_KEY", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES")
    )


def command(server, *args, typed=None, **env):
    """Any of the commands, in this process."""
    env = environment(server) | env
    return CliRunner().invoke(main, [*map(str, args)], typed, env, catch_exceptions=False)


def invoke(server, *args, prompt="Fix the spelling", **env):
    """`ringfence run` in this process."""
    return command(server, "run", prompt, *args, **env)


def outcomes(server, *args, **options):
    """Each file's entry in the JSON report, by its path."""
    report = json.loads(invoke(server, *args, "--json", **options).stdout)
    return {entry["path"]: entry for entry in report["files"]}


def start(server, *args, env=(), verb=("run", "Fix it"), program=COMMAND, **options):
    """`ringfence run` in a process of its own."""
    env = {k: v for k, v in (os.environ | environment(server) | dict(env)).items() if v is not None}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*program, *verb, *args], env=env, **(pipes | options))
