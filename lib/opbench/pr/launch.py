"""Start the measuring in a process of its own, which never holds a credential."""

import contextlib
import ctypes
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import opbench
from opbench.errors import UsageError
from opbench.params import bundled
from opbench.pr import git
from opbench.process import child
from opbench.process.signals import Interrupted, signals_raise
from opbench.report.github.hosts import ENTERPRISE_TOKEN_VARIABLES, TOKEN_VARIABLES

_USUAL_PARAMS = ("params/pr.yaml", "pr.yaml", "params.yaml")
_SECRETS = (
    *TOKEN_VARIABLES,
    *ENTERPRISE_TOKEN_VARIABLES,
    "ACTIONS_RUNTIME_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
)
_SHORTEST_SECRET = 8  # a shorter one, such as a placeholder, would match unrelated variables
_PR_SET_DUMPABLE = 4
_GRACE_SECONDS = 30  # for the measuring process to write its summary, should this one be killed


@dataclass(frozen=True)
class Request:
    """What the measuring process is to compare. It travels as JSON."""

    params: str
    repository: str
    results: str
    base_name: str
    base_commit: str
    threshold: float
    build: str | None
    notes: list[str]
    strict: bool = False
    unchanged: list[str] = field(default_factory=list)  # files and folders that both sides may share


@dataclass(frozen=True)
class Ending:
    folder: Path | None  # the run folder, or None if the process ended before it made one
    code: int


def find_params(given: str | None) -> Path:
    if given is not None:
        path, shipped = Path(given).expanduser(), bundled.folder("params") / f"{given.lower()}.yaml"
        if not (found := next((file for file in (path, shipped) if file.is_file()), None)):
            raise UsageError(f"no such params file: {given}")
        return found.resolve()
    for folder in (Path.cwd(), Path(git.ask(Path.cwd(), "rev-parse", "--show-toplevel") or ".")):
        usual = [folder / name for name in _USUAL_PARAMS if (folder / name).is_file()]
        others = [file for file in folder.glob("params/*") if file.suffix in (".yaml", ".yml", ".json")]
        if usual or len(others) == 1:
            return (usual or others)[0].resolve()
    raise UsageError(f"name a params file, as in `opbench pr FILE`: there is no {' or '.join(_USUAL_PARAMS)}")


def measure(request: Request) -> Ending:
    """Run `opbench.pr.driver` to its end, passing signals on to it."""
    _hide_secrets()
    env = _environment(Path(request.repository))
    with signals_raise(), tempfile.TemporaryDirectory(prefix="opbench-pr-") as name:
        scratch = Path(name).resolve()
        (scratch / "request.json").write_text(json.dumps(asdict(request)))
        command = [sys.executable, "-P", "-m", "opbench.pr.driver", str(scratch)]
        code = _wait(
            child.spawn(command, grace=_GRACE_SECONDS, scratch=name, env=env, stdout=None, stderr=None)
        )
        told = scratch / "folder"
        return Ending(Path(os.fsdecode(told.read_bytes())) if told.exists() else None, code)


def _wait(driver: child.Child) -> int:
    """Wait for the process, pass a signal on to it, and return its exit code as a shell gives it."""
    try:
        driver.wait()
    except Interrupted as interruption:
        driver.send(interruption.number)
        driver.wait()
        return 128 + interruption.number
    finally:
        code = driver.end()
    return code if code >= 0 else 128 - code


def _environment(repository: Path) -> dict[str, str]:
    variables = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    package = Path(opbench.__file__).resolve()
    if package.is_relative_to(repository) and "site-packages" not in package.parts:
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
    return os.environ | variables


def _hide_secrets() -> None:
    """Remove tokens from the environment, also where one stands under another name or inside a URL."""
    values = [os.environ.pop(name, "").strip() for name in _SECRETS]
    secrets = [value for value in values if len(value) >= _SHORTEST_SECRET]
    for name in [name for name, value in os.environ.items() if any(secret in value for secret in secrets)]:
        del os.environ[name]
    if sys.platform == "linux":  # only root can then read this process's environment and memory in /proc
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
