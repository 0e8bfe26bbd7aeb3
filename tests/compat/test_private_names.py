"""Private names of torch and Triton are spelled in `opbench._compat` and nowhere else."""

import ast
import re
from pathlib import Path

import pytest

import opbench

PACKAGE = Path(opbench.__file__).parent
PRIVATE = re.compile(r"_(?!_)\w+")
DOTTED = re.compile(r"(torch|triton)(\.\w+)+")
PRIVATE_PATH = re.compile(
    r"(?!torch\.ops\._C\b).*\._[^_]"  # that one is vLLM's namespace of operators
    r"|triton\.(runtime|compiler|backends|knobs|language\.(core|semantic))\b"
)
PUBLIC_PATH = re.compile(r"triton\.runtime\.driver(\.active\b.*)?")  # as Triton's tutorials use it
OF_OTHER_LIBRARIES = {"_asdict", "_exit", "_fields", "_filename_map", "_getframe", "_make", "_replace"}


def defined_in(tree):
    """The methods and attributes of its classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                yield from re.findall(r"^(?:def )?(_\w+)", ast.unparse(member), re.MULTILINE)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) in ("self", "cls") else []


def private_names(tree, own):
    """The line and spelling of each. An underscore attribute counts unless it is among `own`."""
    aliases, paths, attributes = {}, [], []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths += [(node.lineno, prefix + name.name) for name in node.names]
            aliases |= {name.asname or name.name: prefix + name.name for name in node.names}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if not DOTTED.fullmatch(path := f"{aliases.get(root, root)}.{rest}"):
                attributes.append((node.lineno, node.attr))
            elif node not in inner:
                paths.append((node.lineno, path))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append((node.lineno, node.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            attributes.append((node.lineno, str(getattr(node.args[1], "value", ""))))
    found = {(line, name) for line, name in attributes if PRIVATE.fullmatch(name) and name not in own}
    for line, path in paths:
        if DOTTED.fullmatch(path) and PRIVATE_PATH.match(path) and not PUBLIC_PATH.fullmatch(path):
            found.add((line, path))
    return sorted(found)


def test_none_is_outside_compat():
    files = [file for file in sorted(PACKAGE.rglob("*.py")) if "_compat" not in file.parts]
    trees = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in files}
    own = OF_OTHER_LIBRARIES | {name for tree in trees.values() for name in defined_in(tree)}
    found = [f"{file}:{line}: {name}" for file in trees for line, name in private_names(trees[file], own)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("torch._C._is_tracing()", ["torch._C._is_tracing"]),
        ("from torch.utils import _pytree", ["torch.utils._pytree"]),
        ("from torch import cuda as gpu\ngpu._sleep(1)", ["torch.cuda._sleep"]),
        ("import triton.language as tl\ntl.core.builtin", ["triton.language.core.builtin"]),
        ("from triton.runtime.jit import JITFunction", ["triton.runtime.jit.JITFunction"]),
        ("sys.modules.get('torch._inductor')", ["torch._inductor"]),
        ("x.untyped_storage()._cdata", ["_cdata"]),
        ("getattr(x, '_version', 0)", ["_version"]),
        ("torch.__version__, torch.ops._C.gemm, triton.runtime.driver.active.utils, proxy._ours", []),
    ],
)
def test_the_scan_finds_each_spelling(code, names):
    assert [name for _, name in private_names(ast.parse(code), {"_ours"})] == names
