"""`ringfence serve a2a`."""

from contextlib import ExitStack
from typing import Any

import click

from ringfence._runtime.escape import printable
from ringfence.cli.serve.common import auth_option, listen, load, origin_option, run_app, wrong_call
from ringfence.errors import RingfenceError, StoreError


@click.command("a2a")
@click.argument("agent", metavar="MODULE:AGENT")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs --auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@auth_option
@origin_option
@click.option("--facade", metavar="MODULE:NAME", help="An A2aLocalFacade to serve too.")
@click.option("--store", "store_url", metavar="URL", help="Keep conversations in this store.")
@click.option("--durable", is_flag=True, help="Keep tasks in --store too, through restarts.")
@click.option("--url", help="The address for the agent card, when it is behind a proxy.")
def serve_a2a(
    agent: str,
    host: str,
    port: int,
    authenticate: Any,
    origins: tuple[str, ...],
    facade: str | None,
    store_url: str | None,
    durable: bool,
    url: str | None,
) -> None:
    """Serve an agent over A2A: its card, messages, streaming and tasks."""
    from ringfence.a2a import A2aApp
    from ringfence.agent import Agent
    from ringfence.durable import DurableRuns
    from ringfence.store import open_store

    if durable and not store_url:
        raise wrong_call("--durable needs a store. Add --store sqlite:///tasks.db.")
    with ExitStack() as stack:
        try:
            served, methods = load(agent), load(facade) if facade else None
            store = stack.enter_context(open_store(store_url)) if store_url else None
            kept = durable and isinstance(served, Agent)  # Or else A2aApp says what is wrong.
            app = A2aApp(
                served,
                facade=methods,
                authenticate=authenticate,
                store=store,
                runs=DurableRuns(store, [served]) if store and kept else None,
                url=url,
                origins=origins,
            )
        except StoreError as error:
            raise click.ClickException(printable(str(error))) from None
        except RingfenceError as error:
            raise wrong_call(error) from None
        run_app(app, *listen(host, port, authenticate))
