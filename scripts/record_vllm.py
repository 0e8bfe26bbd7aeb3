"""Record the signatures of vLLM releases, for the stand-in that tests the adapters.

    python scripts/record_vllm.py FOLDER...

Each folder is an unpacked source distribution. It is only read: nothing is imported, built or fetched.
"""

import argparse
import ast
import json
import re
from pathlib import Path

from packaging.version import Version

from opbench.ops.quantised.vllm_kernels import CALLS

RECORD = Path(__file__).parents[1] / "tests/helpers/vllm_stand_in/vllm/releases.json"
OPERATORS = "torch.ops._C."


def read_release(root: Path) -> tuple[str, dict[str, str]]:
    """Its version, and its facts by name."""
    version = re.search(r"^Version: (\S+)", (root / "PKG-INFO").read_text(), re.MULTILINE)[1]
    facts, schemas = {}, read_schemas(root)
    for module in {call.module for call in CALLS.values()}:
        path = root / f"{module.replace('.', '/')}.py"
        for node in ast.parse(path.read_text()).body if path.exists() else ():
            if isinstance(node, ast.FunctionDef) and node.name in CALLS and CALLS[node.name].module == module:
                facts[f"{module}.{node.name}"] = f"({ast.unparse(node.args)})"
                for operator, arguments in operator_calls(node):
                    facts[f"{node.name} passes {operator}"] = arguments
                    if operator in schemas:
                        facts[OPERATORS + operator] = schemas[operator]
    types = re.findall(r"^ +(uint4\w*) = ", (root / "vllm/scalar_type.py").read_text(), re.MULTILINE)
    return version, facts | {"scalar_types": " ".join(types)}


def operator_calls(function: ast.FunctionDef) -> list[tuple[str, str]]:
    """Each operator that a wrapper calls, and what it passes."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    return [
        (name.removeprefix(OPERATORS), ", ".join(map(ast.unparse, [*call.args, *call.keywords])))
        for call in calls
        if (name := ast.unparse(call.func)).startswith(OPERATORS)
    ]


def read_schemas(root: Path) -> dict[str, str]:
    """The schemas of the CUDA build's operators. C++ joins adjacent string literals."""
    paths = [root / "csrc/torch_bindings.cpp", root / "csrc/libtorch_stable/torch_bindings.cpp"]
    source = re.sub(r"//.*", "", "".join(path.read_text() for path in paths if path.exists()))
    literals = re.findall(r'\bops\.def\(((?:\s*"[^"]*")+)', source)
    schemas = (" ".join("".join(re.findall(r'"([^"]*)"', text)).split()) for text in literals)
    found = {name: f"({rest.strip()}" for name, _, rest in (schema.partition("(") for schema in schemas)}
    if not found:
        raise ValueError(f"no operator is defined in {' or '.join(map(str, paths))}")
    return found


def whole(changes: dict[str, dict]) -> dict[str, dict[str, str]]:
    """Each release's facts. The record holds what changed since the one before, with null for what went."""
    releases, facts = {}, {}
    for version, changed in changes.items():
        releases[version] = facts = {
            name: fact for name, fact in (facts | changed).items() if fact is not None
        }
    return releases


def as_changes(releases: dict[str, dict[str, str]]) -> dict[str, dict]:
    changes, before = {}, {}
    for version in sorted(releases, key=Version):
        now = releases[version]
        changes[version] = {
            name: now.get(name) for name in sorted(now | before) if now.get(name) != before.get(name)
        }
        before = now
    return changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--record", type=Path, default=RECORD, help="the file to add them to")
    given = parser.parse_args()
    releases = whole(json.loads(given.record.read_text())) if given.record.exists() else {}
    try:
        releases |= dict(map(read_release, given.folders))
    except (OSError, ValueError) as error:
        parser.error(f"not an unpacked source distribution of vLLM: {error}")
    given.record.write_text(json.dumps(as_changes(releases), indent=1) + "\n")


if __name__ == "__main__":
    main()
