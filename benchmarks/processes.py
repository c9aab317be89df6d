"""Each subject's own environment, cached outside the repository, and the processes run in it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("RINGFENCE_BENCH_CACHE") or Path.home() / ".cache/ringfence-bench")
PYDANTIC = f"pydantic=={metadata.version('pydantic')}"  # The same for the floor as for ringfence.
PACKAGES = {
    "floor": (PYDANTIC,),
    "ringfence": ("--editable", str(HERE.parent), PYDANTIC),
    "agno": ("agno", "openai"),
    "openai_agents": ("openai-agents",),
    "strands": ("strands-agents[openai]",),
    "pydantic_ai": ("pydantic-ai-slim[openai,dbos]",),
    "langchain": ("langchain", "langchain-openai", "langgraph-checkpoint-sqlite"),
}
PEERS = tuple(PACKAGES)[2:]
PACKAGES["wire_formats"] = (
    *("--editable", str(HERE.parent), "openai-agents", "pydantic-ai-slim[openai,anthropic]"),
)
ENVIRONMENT = os.environ | {
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


class Unavailable(Exception):
    """This machine lacks something that a measurement needs."""


def output(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options)
    return done.stdout.strip()


@cache
def python_of(subject, base=sys.executable):
    """The interpreter of this subject's environment, which is made at its first use."""
    if not shutil.which("uv"):
        raise Unavailable("uv is not installed")
    tag = output(base, "-c", "import sys; print('py%d.%d' % sys.version_info[:2] + sys.abiflags)")
    python = CACHE / tag / subject / "bin/python"
    if not python.exists():
        output("uv", "venv", "--quiet", "--python", base, python.parents[1])
    output("uv", "pip", "install", "--quiet", "--python", python, "psutil", *PACKAGES[subject])
    return python


def free_threaded():
    if named := os.environ.get("RINGFENCE_BENCH_FREE_THREADED") or shutil.which("python3.14t"):
        return named
    prefix = CACHE / "free-threaded"
    if not (prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            raise Unavailable("set RINGFENCE_BENCH_FREE_THREADED to a free-threaded Python")
        package = "python-freethreading=3.14"
        output("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package)
    return prefix / "bin/python"


@contextmanager
def started(python, script, *arguments):
    command, pipe = [python, HERE / script, *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def worker(subject, base=sys.executable):
    """Yield a function that runs one of worker.py's measurements in the subject's process."""

    def ask(*question):
        print(json.dumps(question), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"{subject} failed at {question}. Its error is above.")
        return json.loads(answer)

    with started(python_of(subject, base), "worker.py", subject) as process:
        yield ask


@contextmanager
def model_server(*arguments):
    with started(sys.executable, "model_server.py", *arguments) as process:
        yield process.stdout.readline().strip()
