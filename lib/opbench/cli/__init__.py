"""The `opbench` command: arguments in, exit code out.

Each command imports what it needs when it runs, so `--help` is quick and `check` needs no Jupyter.
It is argparse because Typer needs pydantic, which `check` and `bench` must do without.
"""

import inspect
import signal
import sys
from argparse import ArgumentParser
from typing import NoReturn

from opbench import __version__
from opbench.cli import batch, direct, init, model, pull_request, virtual
from opbench.errors import UsageError, find_name

EXIT_USAGE = 2

# A command takes the parsed options and returns its exit code. Its docstring is its help.
COMMANDS = {
    name: command
    for module in (direct, batch, model, pull_request, init, virtual)
    for name, command in module.COMMANDS.items()
}


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # under cron the locale may be plain ASCII
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(_call(sys.argv[1:]))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USAGE)
    except KeyboardInterrupt as interruption:
        sys.exit(128 + getattr(interruption, "number", signal.SIGINT))


def _call(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        overview = _overview()
        overview.parse_args(words)
        overview.print_help()
        return EXIT_USAGE
    name = find_name("command", words[0], COMMANDS)
    command, add_options = COMMANDS[name]
    parser = ArgumentParser(f"opbench {name}", description=inspect.getdoc(command), allow_abbrev=False)
    add_options(parser)
    parse = parser.parse_args if name in virtual.COMMANDS else parser.parse_intermixed_args
    return command(parse(words[1:]))


def _overview() -> ArgumentParser:
    parser = ArgumentParser(
        "opbench",
        description="Validate and time every backend of a PyTorch operator.",
        epilog="Exit codes: 0 all well; 1 a finding, or nothing could be checked; 2 bad usage or input.",
    )
    parser.add_argument("--version", action="version", version=f"opbench {__version__}")
    listing = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (command, _) in COMMANDS.items():
        listing.add_parser(name, help=(command.__doc__ or "").partition("\n")[0])
    return parser
