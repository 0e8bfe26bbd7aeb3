"""Tell problems and solutions from other files, without running them."""

import ast
from pathlib import Path
from typing import Any

from opbench.dispatch import OpsProxy
from opbench.errors import UsageError, find_name
from opbench.targets.kernelbench.problem import PROBLEM, SOLUTION, as_op
from opbench.targets.sources import Source, is_file


def load(source: Source) -> OpsProxy | None:
    """The op of a KernelBench solution, or None for a file of another kind."""
    solution = Path(source.place)
    problem = Path(source.options.get("problem", solution))
    defined = _definitions(solution)
    if "problem" not in source.options:
        if not (SOLUTION in defined or "get_init_inputs" in defined) or _names_an_op(solution):
            return None
        if SOLUTION not in defined:
            raise UsageError(
                f"{problem} is a problem with no {SOLUTION}; write SOLUTION.py:problem={problem}"
            )
    if lacking := [name for name in PROBLEM if name not in _definitions(problem)]:
        ast.parse(problem.read_bytes(), str(problem))  # a syntax error is the better message
        advice = f"; name its problem, as in {solution}:problem=PROBLEM.py" if problem == solution else ""
        raise UsageError(f"{problem} does not define {', '.join(lacking)}{advice}")
    if "inputs" in source.options:
        raise UsageError(f"{problem} brings its own inputs")
    if source.op:
        find_name(f"op in {solution.name}", source.op, [solution.stem])
    return as_op(problem, solution)


def paired(items: list[Any], base: Path) -> list[Any]:
    """The targets, with each problem's file attached to the solutions that follow it."""
    result: list[Any] = []
    problem = None
    for item in items:
        is_path = (
            isinstance(item, (str, Path)) and is_file(Source.parse(str(item)).place) and is_file(str(item))
        )
        defined = _definitions(base / Path(item).expanduser()) if is_path else set()
        if problem and SOLUTION in defined:
            result = result[:-1] if result[-1] is problem else result
            item = f"{item}:problem={problem}"
        else:
            problem = item if defined >= set(PROBLEM) and SOLUTION not in defined else None
        result.append(item)
    return result


def _statements(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # loading it will say so
        return []


def _definitions(path: Path) -> set[str]:
    names = set()
    for statement in _statements(path):
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):
            names |= {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return names


def _names_an_op(path: Path) -> bool:
    """Whether the file wraps its models by hand."""
    calls = (node for statement in _statements(path) for node in ast.walk(statement))
    declares = any(isinstance(n, ast.Call) and ast.unparse(n.func) in ("op", "opbench.op") for n in calls)
    return declares or _definitions(path) >= {"reference", "candidate"}
