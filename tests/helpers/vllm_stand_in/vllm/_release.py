"""Makes the release's functions from its recorded facts and the arithmetic in `_kernels`."""

import inspect
import json
from pathlib import Path

import torch

from vllm import __version__, _kernels

_changes = json.loads(Path(__file__).with_name("releases.json").read_text())
_so_far = list(_changes.values())[: list(_changes).index(__version__) + 1]
FACTS = {name: fact for changed in _so_far for name, fact in changed.items()}
ran = []  # the name and keywords of each call


class ScalarType:
    def __init__(self, name):
        self.id = _kernels.TYPE_IDS.get(name, 0)


def facts(prefix):
    return {
        name.removeprefix(prefix): fact for name, fact in FACTS.items() if fact and name.startswith(prefix)
    }


def functions_of(module):
    return {name: _function(name, parameters) for name, parameters in facts(f"{module}.").items()}


def _function(name, parameters):
    """A wrapper that only hands its parameters to an operator does so here too, in the recorded order."""
    scope = {"torch": torch, "ScalarType": ScalarType}
    exec(f"def {name}{parameters}: pass", scope)
    signature = inspect.signature(scope[name])

    def function(*args, **kwargs):
        ran.append((name, set(kwargs)))
        bound = signature.bind(*args, **kwargs)
        for keyword, value in bound.arguments.items():
            if (kind := signature.parameters[keyword].annotation) is not signature.empty:
                assert isinstance(value, kind), f"{name}: {keyword} must be {kind}"
        bound.apply_defaults()
        if name in _kernels.WHOLE_FUNCTIONS:
            return getattr(_kernels, name)(**bound.arguments)
        ((operator, passed),) = facts(f"{name} passes ").items()
        return eval(f"torch.ops._C.{operator}({passed})", scope, bound.arguments)

    function.__signature__ = signature
    return function
