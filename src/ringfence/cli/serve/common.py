"""`ringfence serve`, and what its subcommands share."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import reduce
from importlib import import_module
from typing import Any

import click

from ringfence._runtime.escape import printable
from ringfence.errors import UsageError


@click.group()
def serve() -> None:
    """Offer tools or an agent to other programs."""


def load(spec: str) -> Any:
    """The object that `MODULE:NAME` names. The current directory is searched first."""
    module_name, _, name = spec.partition(":")
    if module_name.endswith(".py"):
        module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or module_name.startswith(".") or not name:
        raise wrong_call(f"{spec!r} is not MODULE:NAME. For `tools` in app.py, write app:tools.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with _output_to_stderr():
            module = import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise wrong_call(
                f"There is no module {module_name!r}. Run this in its folder, or install it."
            ) from None
        sys.excepthook(type(error), error, error.__traceback__)
        raise wrong_call(f"Importing {module_name} failed, as shown above. Fix that.") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        names = ", ".join([each for each in vars(module) if not each.startswith("_")][-20:])
        raise wrong_call(f"{module_name} has no {name!r}. It has: {names or 'nothing'}.") from None


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output may be about to carry a protocol. Native code writes to the descriptor."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def wrong_call(problem: object) -> click.UsageError:
    """The error that ends the command with status 2."""
    return click.UsageError(printable(str(problem)))


def _load_auth(ctx: click.Context, option: click.Parameter, spec: str | None) -> Any:
    if spec is None:
        return None
    if not callable(authenticate := load(spec)):
        raise wrong_call(f"{spec} is not a function. --auth needs one that takes the headers.")
    return authenticate


auth_option = click.option(
    "--auth",
    "authenticate",
    metavar="MODULE:FUNCTION",
    callback=_load_auth,
    help="Takes a request's headers, and returns its owner, or None to refuse it.",
)
origin_option = click.option(
    "--origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="Accept requests with this Origin, besides loopback ones. It can be repeated.",
)


def listen(host: str, port: int, authenticate: Any) -> tuple[socket.socket, str]:
    """A listening socket and its URL. Port 0 picks a free port."""
    from ringfence.integrations.guard import check_address

    try:
        check_address(host, authenticate)
    except UsageError as error:
        raise wrong_call(error) from None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        problem = f"Cannot listen on {host}:{port}: {error}. Choose another address."
        raise click.ClickException(printable(problem)) from None
    # Accepted sockets inherit it. Without it, each small reply waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def run_app(app: Any, listener: socket.socket, url: str) -> None:
    """Say where an ASGI app is, and serve it until Ctrl-C or SIGTERM."""
    import uvicorn

    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    click.echo(f"Serving on {url}", err=True)
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
