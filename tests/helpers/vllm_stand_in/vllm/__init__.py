"""A stand-in for vLLM 0.27.1: its signatures, layout rules and quirks, computed on the CPU.

Where the real layout is opaque, this one reverses the elements, so that a repacking that is left out shows.
"""

__version__ = "0.27.1"
