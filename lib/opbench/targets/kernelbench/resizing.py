"""Run a file with other values for the whole numbers at its top level.

What does not depend on a size runs once. The rest runs for each set of sizes, and never before one is known.
"""

import __future__

import ast
import copy
import dis
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from opbench.sources import hooks
from opbench.targets.scripts import module_for

_SIZES = "__opbench_sizes__"
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class _Slot:
    size: str  # `rows`, or `input_shape_0` for an element
    variable: str
    value: int
    node: ast.expr


@dataclass(frozen=True)
class _Step:
    code: CodeType
    reads: set[str]
    writes: set[str]
    is_import: bool


class Script:
    def __init__(self, path: Path) -> None:
        self.path = path
        body = ast.parse(path.read_bytes(), str(path)).body
        self._body = [part for node in body if not _is_main_block(node) for part in _unchained(node)]
        self._slots = [slot for node in self._body for slot in _slots_of(node)]
        self._steps = _compiled(self._body, path)

    def defines(self, name: str) -> bool:
        return any(name in step.writes for step in self._steps)

    def parameters_of(self, owner: str, method: str) -> list[str]:
        classes = [node for node in self._body if isinstance(node, ast.ClassDef) and node.name == owner]
        found = [f for c in classes for f in c.body if isinstance(f, ast.FunctionDef) and f.name == method]
        return [argument.arg for argument in found[-1].args.args] if found else []

    def sizes_behind(self, names: Iterable[str]) -> dict[str, int]:
        """The sizes that these names depend on, with the file's values."""
        reached = set(names)
        while more := {n for step in self._steps if step.writes & reached for n in step.reads} - reached:
            reached |= more
        return {slot.size: slot.value for slot in self._slots if slot.variable in reached}

    def prepare(self, sizes: Mapping[str, int]) -> None:
        """Run all that is independent of `sizes`. A name is a size only where it has the size's value."""
        replaced = {slot.node: slot.size for slot in self._slots if sizes.get(slot.size) == slot.value}
        steps = _compiled([_Replace(replaced).visit(node) for node in self._body], self.path)
        dependent = _dependent(steps)
        self._sized = [step for index, step in enumerate(steps) if index in dependent]
        self._shared = vars(module_for(self.path))
        hooks.note_running(self.path)
        for index, step in enumerate(steps):
            if index not in dependent:
                exec(step.code, self._shared)

    def run(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The file's names at these sizes."""
        namespace = self._shared | {_SIZES: sizes}
        for step in self._sized:
            exec(step.code, namespace)
        return namespace


class _Replace(ast.NodeTransformer):
    def __init__(self, sizes: Mapping[ast.expr, str]) -> None:
        self.sizes: Mapping[Any, str] = sizes

    def visit(self, node: ast.AST) -> Any:
        if node not in self.sizes:
            return self.generic_visit(node)
        lookup = ast.Subscript(ast.Name(_SIZES, ast.Load()), ast.Constant(self.sizes[node]), ast.Load())
        return ast.fix_missing_locations(ast.copy_location(lookup, node))


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse


def _unchained(node: ast.stmt) -> list[ast.stmt]:
    """Split chained assignments, so that `height = width = 128` is two sizes."""
    if not isinstance(node, ast.Assign) or _number(node.value) is None:
        return [node]
    return [ast.copy_location(ast.Assign([each], copy.deepcopy(node.value)), node) for each in node.targets]


def _number(node: ast.expr) -> int | None:
    if not all(isinstance(part, _ARITHMETIC) for part in ast.walk(node)):
        return None
    try:
        value = eval(compile(ast.Expression(node), "<size>", "eval"), {})
    except (ArithmeticError, TypeError, ValueError):
        return None
    return value if type(value) is int and value >= 0 else None


def _slots_of(node: ast.stmt) -> Iterator[_Slot]:
    if isinstance(node, ast.Assign):
        yield from _assigned(node.targets[0], node.value)
    elif isinstance(node, ast.AnnAssign) and node.value:
        yield from _assigned(node.target, node.value)


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[_Slot]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _assigned(*pair)
    elif isinstance(target, ast.Name):
        sequence = value.left if isinstance(value, ast.BinOp) else value  # as in `[1024] * 16`
        parts = {target.id: value}
        if isinstance(sequence, (ast.Tuple, ast.List)):
            parts = {f"{target.id}_{index}": element for index, element in enumerate(sequence.elts)}
        for size, node in parts.items():
            number = _number(node)
            if number is not None and (node is value or number != 1):  # `(channels, 1, 1)` only broadcasts
                yield _Slot(size, target.id, number, node)


def _compiled(body: list[ast.stmt], path: Path) -> list[_Step]:
    flags = __future__.annotations.compiler_flag
    flags &= compile(ast.Module(body, []), str(path), "exec", dont_inherit=True).co_flags
    codes = [compile(ast.Module([node], []), str(path), "exec", flags, dont_inherit=True) for node in body]
    pairs = list(zip(body, codes, strict=True))
    imported = {name for node, code in pairs if isinstance(node, _IMPORTS) for name in _stored(code)}
    return [
        _Step(code, _loaded(code), _stored(code) | (_changed(node) - imported), isinstance(node, _IMPORTS))
        for node, code in pairs
    ]


def _loaded(code: CodeType) -> set[str]:
    own = {i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return own.union(*(_loaded(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _stored(code: CodeType) -> set[str]:
    return {i.argval for i in dis.get_instructions(code) if i.opname in ("STORE_NAME", "DELETE_NAME")}


def _changed(statement: ast.stmt) -> set[str]:
    """The objects that it may change in place: `config.width = n`, `widths.append(n)`."""
    names = set()
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            node = node.value.func
        elif not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            if isinstance(node := node.value, ast.Name):
                names.add(node.id)
    return names


def _dependent(steps: list[_Step]) -> set[int]:
    """The positions of the steps that must run for each set of sizes."""
    writers = Counter(name for step in steps if not step.is_import for name in step.writes)
    names, found = {_SIZES}, set[int]()
    while more := {i for i, step in enumerate(steps) if (step.reads | step.writes) & names} - found:
        found |= more
        for step in (steps[index] for index in more):
            # Running later, it would see only the last value of a name that has had several.
            names |= step.writes | {name for name in step.reads if writers[name] > 1}
    return found
