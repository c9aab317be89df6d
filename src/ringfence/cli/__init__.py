"""The `ringfence` command."""

import click

from ringfence.cli.audit import audit
from ringfence.cli.demo import demo
from ringfence.cli.run import run
from ringfence.cli.serve import serve
from ringfence.cli.serve_a2a import serve_a2a
from ringfence.cli.serve_mcp import serve_mcp

__all__ = ["main"]


@click.group()
@click.version_option(package_name="ringfence")
def main() -> None:
    """Run many AI agent loops at once, each with its own state."""


main.add_command(audit)
main.add_command(demo)
main.add_command(run)
main.add_command(serve)
serve.add_command(serve_a2a)
serve.add_command(serve_mcp)
