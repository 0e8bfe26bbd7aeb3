from types import SimpleNamespace

scalar_types = SimpleNamespace(uint4=object(), uint4b8=object())
