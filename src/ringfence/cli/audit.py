"""`ringfence audit`."""

import os
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from ringfence._runtime.escape import printable
from ringfence.audit.finding import SEVERITIES
from ringfence.errors import UsageError


@click.command()
@click.argument(
    "paths",
    metavar="[PATH]...",
    nargs=-1,
    type=click.Path(exists=True, readable=False, path_type=Path),
)
@click.option(
    "--format",
    "form",
    type=click.Choice(("text", "json", "sarif")),
    default="text",
    show_default=True,
    help="How to print the findings.",
)
@click.option(
    "--min-severity",
    type=click.Choice(SEVERITIES),
    default="low",
    show_default=True,
    help="Leave out less serious findings.",
)
@click.option(
    "--baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Leave out the findings that this file lists.",
)
@click.option(
    "--write-baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Accept today's findings, by listing them in this file.",
)
def audit(
    paths: tuple[Path, ...],
    form: str,
    min_severity: str,
    baseline: Path | None,
    write_baseline: Path | None,
) -> None:
    """Find state that concurrent requests would share.

    Reads the Python source under each PATH, without importing it. To accept a finding, put
    `# ringfence: ignore[RULE]` on its line. Exits with 1 if there are findings, or if a file
    could not be read. Defaults come from [tool.ringfence] in pyproject.toml.
    """
    from ringfence.audit import baseline as baselines
    from ringfence.audit import project, report, sarif, settings

    if baseline and write_baseline:
        raise click.UsageError("Give --baseline or --write-baseline, not both.")
    try:
        chosen = settings.find(paths[0] if paths else Path())
        source = click.get_current_context().get_parameter_source
        form = chosen.form if source("form") is ParameterSource.DEFAULT else form
        if source("min_severity") is ParameterSource.DEFAULT:
            min_severity = chosen.min_severity
        baseline = None if write_baseline else baseline or chosen.baseline
        known = baselines.read(baseline) if baseline else frozenset()
        paths = paths or chosen.paths or (Path(),)
        for path in paths:
            if not os.path.lexists(path):
                raise UsageError(f"{path} does not exist. Correct paths in [tool.ringfence].")
        result = project.audit(paths, chosen.excludes)
        if not result.files and not result.unread:
            raise UsageError("No Python files were found. Name a file, or a folder that has some.")
        result.warnings += baselines.stale(result, baseline, known) if baseline else []
        wanted = SEVERITIES[: SEVERITIES.index(min_severity) + 1]
        found = [f for f in result.findings if f.severity in wanted and f.rule not in chosen.ignore]
        if write_baseline:
            baselines.write(write_baseline, found)
            result.findings = []
        else:
            result.findings = baselines.new(found, baseline, known) if baseline else found
    except UsageError as error:
        raise click.UsageError(printable(str(error))) from None
    result.in_baseline = len(found) - len(result.findings)

    if form == "text":
        # A newline in a file's name must not pass for a line of the report.
        text = "\n".join(printable(line).replace("\n", "\\n") for line in report.as_text(result))
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    else:
        click.echo(report.as_json(result) if form == "json" else sarif.as_sarif(result))
    sys.exit(1 if result.findings or result.unread else 0)
