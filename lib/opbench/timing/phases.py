"""What a timing worker is doing, which says who is to blame if it dies."""

HARNESS_PHASE = "harness"


def backend_phase(name: str) -> str:
    return f"backend {name}"[:60]  # a phase holds 248 bytes
