"""The `opbench` command: arguments in, exit code out.

Each command imports what it needs when it runs, so `--help` is quick and `check` needs no Jupyter.
"""

import sys

import typer

from opbench.cli import batch, direct
from opbench.harness.errors import UsageError

EXIT_USAGE = 2

app = typer.Typer(
    help="Validate and time every backend of a PyTorch operator.\n\n"
    "Exit codes: 0 all well; 1 a finding, or nothing could be checked; 2 bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (direct.status, direct.check, direct.bench, batch.run, batch.report):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from opbench import __version__

        print(f"opbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # under cron the locale may be plain ASCII
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="opbench")
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USAGE)
