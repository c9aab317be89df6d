"""Runs the official conformance suite against `ringfence serve mcp`: `nox -s conformance`.

The tools below are the ones that its scenarios call, by the names that they expect.
"""

import base64
import io
import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

from mcp import types

from ringfence import Tool, ToolError
from ringfence.models import Image
from tests.mcp.support import http_command

SUITE = "@modelcontextprotocol/conformance@0.1.16"
# The rest test what a tool server does not offer, such as resources, prompts and sampling.
SCENARIOS = (
    "server-initialize",
    "ping",
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-audio",
    "tools-call-embedded-resource",
    "tools-call-mixed-content",
    "tools-call-error",
    "json-schema-2020-12",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
)
PIXEL = Image(
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+k"
    "cQAAAABJRU5ErkJggg=="
)
NOTE = types.EmbeddedResource(
    resource=types.TextResourceContents(uri="test://note", mime_type="text/plain", text="A note.")
)
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "additionalProperties": False,
}


def silence():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16))
    return types.AudioContent(
        data=base64.b64encode(file.getvalue()).decode(), mime_type="audio/wav"
    )


def fail():
    raise ToolError("This tool always fails.")


tools = [
    Tool(lambda: "Some text.", name="test_simple_text", description="Text."),
    Tool(lambda: PIXEL, name="test_image_content", description="An image."),
    Tool(silence, name="test_audio_content", description="A sound."),
    Tool(lambda: NOTE, name="test_embedded_resource", description="A resource."),
    Tool(lambda: ["Text.", PIXEL, NOTE], name="test_multiple_content_types", description="All."),
    Tool(fail, name="test_error_handling", description="A failure."),
    Tool(
        lambda ctx, sent: sent,
        name="json_schema_2020_12_tool",
        description="Echo.",
        parameters=SCHEMA,
    ),
]


def main():
    version = shutil.which("node") and subprocess.check_output(["node", "--version"], text=True)
    if not version or int(version[1:].split(".")[0]) < 22:
        return "The suite needs Node 22 or later on PATH."
    with tempfile.TemporaryDirectory() as home, http_command("tests.mcp.conformance:tools") as url:
        install = ["npm", "install", "--prefix", home, "--ignore-scripts", "--no-audit", SUITE]
        subprocess.run(install, check=True)
        run = [Path(home, "node_modules/.bin/conformance"), "server", "--url", url, "--scenario"]
        failed = [name for name in SCENARIOS if subprocess.call([*run, name], cwd=home)]
    print(f"{len(SCENARIOS) - len(failed)} of {len(SCENARIOS)} scenarios passed.")
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
