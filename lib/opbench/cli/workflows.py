"""What `init` puts in .github/: workflows that fit beside those there, and the opbench that they install."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
from pathlib import Path

import jinja2

from opbench.cli import wheel
from opbench.cli.pull_request import remote_url
from opbench.report.github import hosts

_TEMPLATES = Path(__file__).parent / "starter/workflows"
_WORKFLOWS, _OWN, _REQUIREMENT = ".github/workflows", ".github/opbench", ".github/opbench.txt"
_REQUIREMENT_HEADER = """\
# Where the workflows get opbench, as one line for pip: a wheel in this repository, or a pinned address
# such as opbench @ git+https://HOST/OWNER/opbench@COMMIT. The bare name on PyPI is not this project.
"""
# The workflows that are written together, by the command that shows that a repository has them already.
_GROUPS = {"opbench pr": ("pr", "comment"), "opbench run": ("nightly",)}
_CLOUD = {"checkout": "v7", "setup_python": "v7", "upload": "v7", "download": "v8", "runner": "ubuntu-latest"}
# A server has no hosted runners, only the older protocol for artifacts, and the actions that it came with.
_SERVER = {"checkout": "v5", "setup_python": "v6", "upload": "v3", "download": "v3", "runner": "self-hosted"}


def plan(folder: Path, requirement: str | None, host: str | None) -> tuple[dict[str, bytes], list[str]]:
    """The files to write, by their paths in `folder`, and what to tell the user."""
    host = _host(folder, host)
    files, advice, lines = _source_of_opbench(folder, requirement)
    existing = {path.name: text_of(path) for path in sorted((folder / _WORKFLOWS).glob("*.y*ml"))}
    names = {role: _free_name(f"opbench-{role}", existing) for roles in _GROUPS.values() for role in roles}
    is_server = not hosts.is_cloud(host)
    values = (_SERVER if is_server else _CLOUD) | {
        "names": names,
        "is_server": is_server,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "pinned": "\n".join(_with_hash(line, folder, files) for line in lines),
    }
    for command, roles in _GROUPS.items():
        if found := next((name for name, text in existing.items() if _runs(text, command)), None):
            advice.append(
                f"{_WORKFLOWS}/{found} runs `{command}` already, so no workflow was added for that."
            )
            continue
        files[f"{_OWN}/install.py"] = (_TEMPLATES / "install.py").read_bytes()
        files |= {f"{_WORKFLOWS}/{names[role]}.yml": _render(role, values) for role in roles}
    if is_server and f"{_OWN}/install.py" in files:
        advice.append(f"The workflows take {host} for a GitHub Enterprise Server. --host names another host.")
    return files, advice


def _host(folder: Path, given: str | None) -> str:
    if given:
        return hosts.host_of(hosts.read_address("--host", given))
    if remote := hosts.Remote.parse(remote_url(folder)):
        return remote.real_host()
    return hosts.host_of(hosts.read_address("GH_HOST", os.environ.get("GH_HOST") or hosts.GITHUB))


def _source_of_opbench(folder: Path, given: str | None) -> tuple[dict[str, bytes], list[str], list[str]]:
    """The files that say where opbench comes from, advice on them, and the lines that pip will read.

    By default that is a wheel of this copy, since an address may be private, and a clone may have edits.
    """
    files, advice = {}, []
    kept = [line.strip() for line in text_of(folder / _REQUIREMENT).splitlines()]
    kept = [line for line in kept if line and not line.startswith("#")]
    if given:
        wanted = given
        if not re.search(r"[@/]|\.whl\b", given):
            advice.append(f"pip will look {given} up in its index. On PyPI, that name is not this project.")
    else:
        name, data = wheel.pack()
        wanted = f"./{_OWN}/{name}"
        if not kept or wanted in kept:
            files[f"{_OWN}/{name}"] = data
            files[f"{_OWN}/.gitattributes"] = b"*.whl binary -filter\n"  # a checkout skips Git LFS
            advice.append(
                f"Commit {_OWN}/ too. Its wheel is this opbench, for all who can read the repository."
            )
    files[_REQUIREMENT] = f"{_REQUIREMENT_HEADER}{wanted}\n".encode()
    if kept and wanted not in kept:
        advice.append(f"{_REQUIREMENT} names another opbench. To change that, delete it and run this again.")
    elif not kept and os.path.lexists(folder / _REQUIREMENT):
        advice.append(f"Before the workflows can run, add this line to {_REQUIREMENT}: {wanted}")
    return files, advice, kept or [wanted]


def _with_hash(line: str, folder: Path, files: dict[str, bytes]) -> str:
    """A line for pip. If it names a wheel in the repository, no other file can take that one's place."""
    data = files.get(line.removeprefix("./"))
    if line.endswith(".whl"):
        with contextlib.suppress(OSError):
            data = (folder / line).read_bytes()
    return f"{line} --hash=sha256:{hashlib.sha256(data).hexdigest()}" if data else line


def _runs(workflow: str, command: str) -> bool:
    """Whether this is a workflow that some release's `init` wrote for the command."""
    code = re.sub(r"(?m)^\s*#.*", "", workflow)
    return f"{command} " in code and (_REQUIREMENT in code or f"{_OWN}/install.py" in code)


def _free_name(wanted: str, existing: dict[str, str]) -> str:
    """A name that no workflow has, nor its file: `workflow_run` knows a workflow by its name alone."""
    taken = {Path(file).stem for file in existing}
    taken |= {name for text in existing.values() for name in re.findall(r"""(?m)^name:\W*([\w-]+)""", text)}
    candidates = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _render(role: str, values: dict[str, object]) -> bytes:
    # Jinja's usual braces are those of Actions' expressions.
    environment = jinja2.Environment(
        variable_start_string="<=",
        variable_end_string="=>",
        line_statement_prefix="#%",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string((_TEMPLATES / f"{role}.yml").read_text("utf-8")).render(values).encode()


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
