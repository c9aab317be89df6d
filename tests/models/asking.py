"""Small things that the tests of the providers share."""

from ringfence.models import Message, ModelRequest
from ringfence.tools import tool

PROMPT = Message("user", "Hi")


@tool
def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


@tool
def note(text: str = "", tags: list[str] | None = None) -> str:
    """Take a note."""
    return text


def ask(model, *messages, **fields):
    return model.respond(ModelRequest(messages=messages or (PROMPT,), **fields))


def written(model, *messages, **fields):
    """The request that would be sent, for a vendor's address, which no test may reach."""
    request = ModelRequest(messages=messages or (PROMPT,), **fields)
    return model._post(model._turn(request), model._headers)


class Watcher(list):
    async def __call__(self, kind, text):
        self.append((kind, text))

    def __bool__(self):
        return True

    def shown(self, kind="text"):
        return "".join(text for which, text in self if which == kind)
