"""Records the streams in this folder from a real server: python -m tests.models.recorded.record

Each file is a response's body, byte for byte, after one line that says where it came from.
"""

import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen

from ringfence.models import AnthropicModel, Message, ModelSettings, OllamaModel, OpenAIModel
from tests.models.asking import add, written
from tests.real_model import local

CASES = {
    "text": ("Repeat exactly, and say nothing else: Café 🙂", (), 30),
    "call": ("Add 17 and 25.", (add,), 60),
    "cut": ("Count from one to twenty in words.", (), 4),
}

if __name__ == "__main__":
    with local.serving() as host:
        with urlopen(f"http://{host}/api/version") as response:
            source = f"Ollama {json.load(response)['version']} serving {local.WEIGHTS}"
        models = {
            "openai": OpenAIModel(local.NAME, base_url=f"http://{host}/v1", api_key=""),
            "responses": OpenAIModel(local.NAME, base_url=f"http://{host}/v1", api="responses"),
            "anthropic": AnthropicModel(local.NAME, base_url=f"http://{host}", api_key=""),
            "ollama": OllamaModel(local.NAME, base_url=f"http://{host}"),
        }
        for wire in sys.argv[1:] or models:
            for case, (prompt, tools, most) in CASES.items():
                settings = ModelSettings(temperature=0, max_tokens=most)
                fields = {"instructions": "You are helpful.", "tools": tools, "settings": settings}
                post = written(models[wire], Message("user", prompt), **fields)
                with urlopen(Request(post.url, post.body, post.headers)) as response:
                    note = f"Recorded from {source}. Prompt: {prompt}"
                    note = json.dumps({"note": note}) if wire == "ollama" else f": {note}"
                    kind = "ndjson" if wire == "ollama" else "sse"
                    path = Path(__file__).with_name(f"{wire}-{case}.{kind}")
                    path.write_bytes(f"{note}\n".encode() + response.read())
