"""Records the streams in this folder from a real server: python -m tests.models.recorded.record

Each file is a response's body, byte for byte, after one comment line that says where it came from.
"""

import json
from pathlib import Path
from urllib.request import Request, urlopen

from ringfence.models import AnthropicModel, Message, ModelRequest, ModelSettings, OpenAIModel
from tests.models.asking import add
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
        for kind in (OpenAIModel, AnthropicModel):
            model = kind(local.NAME, base_url=f"http://{host}/v1", api_key="")
            for case, (prompt, tools, most) in CASES.items():
                asked = ModelRequest("You are helpful.", (Message("user", prompt),), tools)
                body = model._body(asked, ModelSettings(temperature=0, max_tokens=most))
                with urlopen(Request(model._url.geturl(), body, model._headers)) as response:
                    note = f": Recorded from {source}. Prompt: {prompt}\n"
                    path = Path(__file__).with_name(f"{model.provider}-{case}.sse")
                    path.write_bytes(note.encode() + response.read())
