"""`opbench virtual`: run another command with the virtual GPU."""

import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from opbench.errors import UsageError, os_error_means


def virtual_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--on-demand",
        action="store_true",
        help="only where there is no card, and only from the first line that would fail without one",
    )
    parser.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="a program or a .py file")


def virtual(given: Namespace) -> int:
    """Run a command, such as a script, pytest or JupyterLab, with the virtual GPU as cuda:0."""
    from opbench.virtual import startup

    command = given.command[given.command[:1] == ["--"] :]
    if not command:
        raise UsageError("name a command, as in `opbench virtual python train.py`")
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    environment = startup.environment(os.environ, None if given.on_demand else _library())
    # As if this environment were activated: `python` and `pytest` must have the torch that was built for.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # the command would inherit that Python ignores these
        signal.signal(number, signal.SIG_DFL)
    with os_error_means(f"cannot run {command[0]}"):
        os.execvpe(command[0], command, environment)


def _library() -> Path:
    from opbench.virtual import activation
    from opbench.virtual.card import CARD

    if why := activation.why_unavailable():
        raise UsageError(f"the virtual GPU is unavailable: {why}")
    print(f"cuda:0 is the {CARD.name}: kernels are emulated, and times mean nothing.", file=sys.stderr)
    return activation.library()
