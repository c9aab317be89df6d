"""The `ringfence` command."""

import click

from ringfence.cli import audit, runs
from ringfence.cli.demo import command as demo_command
from ringfence.cli.edit import commands
from ringfence.cli.output.streams import Commands
from ringfence.cli.serve import a2a, common, mcp

__all__ = ["main"]


@click.group(cls=Commands)
@click.version_option(package_name="ringfence")
def main() -> None:
    """Run many AI agent loops at once, each with its own state."""


main.add_command(audit.audit)
main.add_command(demo_command.demo)
main.add_command(commands.run)
main.add_command(commands.apply)
main.add_command(commands.resume)
main.add_command(commands.undo)
main.add_command(commands.history)
main.add_command(runs.runs)
main.add_command(common.serve)
common.serve.add_command(a2a.serve_a2a)
common.serve.add_command(mcp.serve_mcp)
