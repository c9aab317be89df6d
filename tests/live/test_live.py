"""A short check against the vendors' own servers, for whoever has a key: `nox -s live`.

Each vendor whose key is set gets four small runs, and is billed for them. RINGFENCE_LIVE_MODELS
replaces the models with others, such as `azure:my-deployment,anthropic:claude-opus-5-5`.
"""

import io
import os
import struct
import zlib
from itertools import count

import pytest
from pydantic import BaseModel

from ringfence import Agent, Conversation
from ringfence.models import File, Image, ModelSettings

pytestmark = pytest.mark.live

USUAL = {
    "openai:gpt-6-luna": "OPENAI_API_KEY",
    "anthropic:claude-haiku-5-5": "ANTHROPIC_API_KEY",
    "gemini:gemini-flash-latest": "GEMINI_API_KEY",
    "mistral:mistral-small-latest": "MISTRAL_API_KEY",
    "openrouter:openai/gpt-6-luna": "OPENROUTER_API_KEY",
}
CHOSEN = os.environ.get("RINGFENCE_LIVE_MODELS", "").replace(",", " ").split()


@pytest.fixture(params=CHOSEN or USUAL)
def model(request):
    if "live" not in request.config.option.markexpr.replace("not live", ""):
        pytest.skip("It spends money. Run: nox -s live")
    if not (CHOSEN or os.environ.get(USUAL[request.param])):
        pytest.skip(f"Set {USUAL[request.param]}.")
    return request.param


class Bill(BaseModel):
    total: int
    colour: str


def red_square():
    def block(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    head = block(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0))
    pixels = block(b"IDAT", zlib.compress((b"\0" + b"\xff\0\0" * 64) * 64))
    return Image.load(b"\x89PNG\r\n\x1a\n" + head + pixels + block(b"IEND", b""))


def pdf(text):
    page = b"BT /F1 24 Tf 20 50 Td (%b) Tj ET" % text.encode()
    font = b"<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = (
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 100]/Contents 4 0 R/Resources%b>>" % font,
        b"<</Length %d>>stream\n%b\nendstream" % (len(page), page),
    )
    file, table = io.BytesIO(), b"xref\n0 5\n0000000000 65535 f \n"
    file.write(b"%PDF-1.4\n")
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % file.tell()
        file.write(b"%d 0 obj\n%b\nendobj\n" % (number, body))
    file.write(table + b"trailer<</Size 5/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % file.tell())
    return File.load(file.getvalue(), "bill.pdf")


async def test_tools_and_reasoning_carry_over_while_the_instructions_change(model):
    async def price(rows: tuple[int, int]) -> str:
        """The price of a range of rows."""
        return "4711"

    clock, chat = count(), Conversation()
    agent = Agent(
        lambda ctx: f"Be brief. It is 9:{next(clock):02}.",
        tools=[price],
        model=model,
        settings=ModelSettings(reasoning="low"),
    )
    events = [event async for event in agent.stream("What do rows 1 to 3 cost?", conversation=chat)]
    again = await agent.run("Add 1 to that. Give only digits.", conversation=chat)
    assert {"tool_call", "text"} <= {event.type for event in events}
    assert "4712" in again.output
    assert again.usage.input_tokens > 0 < again.usage.output_tokens


async def test_a_pdf_and_a_picture_give_typed_output(model):
    prompt = ["Give the total in", pdf("Total: 815"), "and the colour of", red_square()]
    bill = (await Agent(model=model, output=Bill).run(prompt)).output
    assert (bill.total, bill.colour.lower()) == (815, "red")


async def test_a_tools_picture_is_seen(model):
    async def screenshot() -> Image:
        """Show the screen."""
        return red_square()

    result = await Agent(model=model, tools=[screenshot]).run("What colour is the screen?")
    assert "red" in result.output.lower()
