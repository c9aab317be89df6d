"""The `ringfence` command."""

import click

from ringfence.cli.audit import audit
from ringfence.cli.serve import serve

__all__ = ["main"]


@click.group()
@click.version_option(package_name="ringfence")
def main() -> None:
    """Run many AI agent loops at once, each with its own state."""


main.add_command(audit)
main.add_command(serve)
