from types import SimpleNamespace

from vllm._release import FACTS, ScalarType

scalar_types = SimpleNamespace(**{name: ScalarType(name) for name in FACTS["scalar_types"].split()})
