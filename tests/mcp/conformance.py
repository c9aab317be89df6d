"""Runs the official conformance suite against our server and our client: `nox -s conformance`.

The tools below are the ones that its server scenarios call, by the names that they expect.
"""

import base64
import io
import shlex
import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

from mcp import types

from ringfence import Tool, ToolError
from ringfence.models import Image
from tests.mcp.support import HERE, http_command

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
# The one that is left out needs a form to be filled in.
CLIENT_SCENARIOS = (
    "initialize",
    "tools_call",
    "sse-retry",
    *(f"auth/metadata-{kind}" for kind in ("default", "var1", "var2", "var3")),
    "auth/basic-cimd",
    "auth/scope-from-www-authenticate",
    "auth/scope-from-scopes-supported",
    "auth/scope-omitted-when-undefined",
    "auth/scope-step-up",
    "auth/scope-retry-limit",
    *(f"auth/token-endpoint-auth-{kind}" for kind in ("basic", "post", "none")),
    "auth/pre-registration",
    "auth/2025-03-26-oauth-metadata-backcompat",
    "auth/2025-03-26-oauth-endpoint-fallback",
    "auth/resource-mismatch",
    "auth/offline-access-scope",
    "auth/offline-access-not-supported",
    "auth/client-credentials-jwt",
    "auth/client-credentials-basic",
    "auth/cross-app-access-complete-flow",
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
        suite = Path(home, "node_modules/.bin/conformance")
        client = shlex.join([sys.executable, "-P", str(HERE / "conformance_client.py")])
        sides = dict.fromkeys(SCENARIOS, ("server", "--url", url))
        sides |= dict.fromkeys(CLIENT_SCENARIOS, ("client", "--command", client))
        names = sys.argv[1:] or list(sides)
        failed = [
            n for n in names if subprocess.call([suite, *sides[n], "--scenario", n], cwd=home)
        ]
    print(f"{len(names) - len(failed)} of {len(names)} scenarios passed.")
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
