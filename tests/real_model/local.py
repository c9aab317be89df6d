"""A real model on this machine's CPU: SmolLM2 1.7B, served by Ollama on loopback.

The first start downloads about 4 GB, and keeps 12 GB in RINGFENCE_REAL_MODEL_CACHE (by default
~/.cache/ringfence). Ollama is the one on PATH, or else conda-forge's, installed with micromamba.
"""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import free_port, missing

NAME = "smollm2"
WEIGHTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECIPE = Path(__file__).with_name("Modelfile")


@contextmanager
def serving():
    """Run the server for the length of a block, and give its address."""
    default = Path.home() / ".cache" / "ringfence"
    cache = Path(os.environ.get("RINGFENCE_REAL_MODEL_CACHE", default)).absolute()
    cache.mkdir(parents=True, exist_ok=True)
    program, host = _program(cache), f"127.0.0.1:{free_port()}"
    env = os.environ | {
        "HOME": str(cache),
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": str(cache / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": "4",
    }

    def ollama(*args):
        return subprocess.run([program, *args], env=env, capture_output=True, text=True)

    log = cache / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen([program, "serve"], env=env, stdout=output, stderr=output)
    try:
        give_up = time.monotonic() + 60
        while ollama("list").returncode:
            assert server.poll() is None, f"Ollama ended. See {log}."
            assert time.monotonic() < give_up, f"Ollama does not answer. See {log}."
            time.sleep(0.2)
        _build(cache, ollama)
        yield host
    finally:
        server.terminate()
        server.wait()


def _program(cache):
    prefix = cache / "ollama"
    if found := shutil.which("ollama") or shutil.which("ollama", path=prefix / "bin"):
        return found
    if not shutil.which("micromamba"):
        missing("Install Ollama or micromamba, or set RINGFENCE_REAL_MODEL and OLLAMA_HOST.")
    install = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
    subprocess.run([*install, "ollama=0.24.*=cpu*"], check=True)
    return prefix / "bin" / "ollama"


def _build(cache, ollama):
    """Import the weights, unless the model was already made from today's recipe."""
    built = cache / "Modelfile.built"
    if built.exists() and built.read_bytes() == RECIPE.read_bytes():
        return
    from huggingface_hub import hf_hub_download

    configs = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config")
    for name in (*(f"{config}.json" for config in configs), "model.safetensors"):
        hf_hub_download(WEIGHTS, name, local_dir=cache / "weights")
    recipe = Path(shutil.copyfile(RECIPE, cache / "Modelfile"))
    made = ollama("create", NAME, "--quantize", "q8_0", "--file", recipe)
    assert made.returncode == 0, made.stderr[-1000:]
    recipe.replace(built)
