"""What a worker says it is doing, so that its death can be put down to someone."""

HARNESS_MARK = "harness"
INPUTS_MARK = "inputs"
DISPATCH_MARK = "dispatch"


def backend_mark(name: str) -> str:
    return f"backend {name}"[:60]  # a mark holds 248 bytes
