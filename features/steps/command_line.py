import asyncio
import os
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from behave import given, then, when
from click.testing import CliRunner

from ringfence.cli import main
from tests.cli.harness import asked_about, command, editing, has_acted, invoke, shown, start
from tests.models.server import FakeServer, Raw


def new_folder(context):
    scratch = TemporaryDirectory()
    context.add_cleanup(scratch.cleanup)
    context.folder = Path(scratch.name)
    home = TemporaryDirectory()
    context.add_cleanup(home.cleanup)
    context.env = {"RINGFENCE_HOME": home.name}
    return context.folder


def run(context, *args):
    with FakeServer(context.model_step) as server:
        context.outcome = invoke(server, *args, **context.env)


@given("{count:d} notes on disk, each with its own number")
def numbered_notes(context, count):
    folder = new_folder(context)
    context.notes = [folder / f"résumé {number}.md" for number in range(count)]
    for number, note in enumerate(context.notes):
        note.write_text(f"{number}\nunsigned\n")


@given("a model server that waits for every loop, then signs the number that it was shown")
def signing_model(context):
    everyone = asyncio.Barrier(len(context.notes))

    async def step(request):
        await asyncio.wait_for(everyone.wait(), 30)
        return editing("unsigned", f"signed {shown(request)[1].split()[0]}")(request)

    context.model_step = step


@given("a note with a spelling mistake, saved as {encoding} with {ends} line ends")
def misspelt_note(context, encoding, ends):
    text = "# Café\n\nWe recieve 5 €.".replace("\n", ends.replace("CR", "\r").replace("LF", "\n"))
    context.note = new_folder(context) / "note.md"
    context.saved = text.encode(encoding)
    context.corrected = text.replace("recieve", "receive").encode(encoding)
    context.note.write_bytes(context.saved)
    context.model_step = editing("\n\nWe recieve", "\n\nWe receive")


@given("I save the note again while the model is working")
def saved_meanwhile(context):
    edit, context.saved = context.model_step, b"My own words."

    def step(request):
        context.note.write_bytes(context.saved)
        return edit(request)

    context.model_step = step


@when("I run ringfence on the folder")
def run_dry(context):
    run(context, context.folder)


@when("I run ringfence on the folder with --write")
def run_and_write(context):
    run(context, context.folder, "--write")


@when("I run ringfence on a missing file, a picture, a huge file and the note")
def run_on_bad_files(context):
    missing, picture, huge = (context.folder / name for name in ("no.md", "a.png", "huge.csv"))
    picture.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    huge.touch()
    os.truncate(huge, 17 << 20)
    run(context, missing, picture, huge, context.note, "--write")


@given("a run with --write that was killed when {done:d} of them were saved")
def killed_run(context, done):
    def sign(request):
        return editing("unsigned", f"signed {shown(request)[1].split()[0]}")(request)

    def step(request):
        if len(asked_about(server)) > done and has_acted(request):
            stuck.set()
            return Raw(end="hang")
        return sign(request)

    stuck, context.model_step = threading.Event(), sign
    args = (context.folder, "--write", "--jobs", "1")
    with FakeServer(step) as server, start(server, *args, env=context.env) as process:
        reached = stuck.wait(60)
        process.kill()
    assert reached
    assert sum("unsigned" not in note.read_text() for note in context.notes) == done


@when("I type `ringfence {words}`")
def later_command(context, words):
    with FakeServer(context.model_step) as server:
        context.outcome = command(server, *words.split(), **context.env)
    context.asked = asked_about(server)


@when("I save other words in the note")
def saved_later(context):
    context.saved = b"My own words."
    context.note.write_bytes(context.saved)


@then("the model was asked about {count:d} files")
def asked(context, count):
    assert len(context.asked) == count, context.asked


@when("I run the ringfence demo")
def run_demo(context):
    context.outcome = CliRunner().invoke(main, ["demo"])


@then("each note on disk is signed with its own number")
def each_signed(context):
    for number, note in enumerate(context.notes):
        assert note.read_text() == f"{number}\nsigned {number}\n"


@then("ringfence shows the correction as a diff, with the tokens that it took")
def shows_diff(context):
    assert "\n-We recieve 5 €.\n" in context.outcome.stdout
    assert "\n+We receive 5 €.\n" in context.outcome.stdout
    assert "60 tokens in, 14 out" in context.outcome.stdout


@then("the note on disk is as it was")
def note_unchanged(context):
    assert context.note.read_bytes() == context.saved


@then("only the mistake's bytes have changed on disk")
def note_corrected(context):
    assert context.note.read_bytes() == context.corrected


@then('ringfence says "{words}"')
def says(context, words):
    assert words in context.outcome.stdout, context.outcome.output


@then("ringfence exits with {status:d}")
def exits_with(context, status):
    assert context.outcome.exit_code == status, context.outcome.output
