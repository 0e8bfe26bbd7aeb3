"""Ops as `torch.library` operators, for torch.compile, tracers and torch.func transforms."""
