"""A stand-in for vLLM: a release's recorded signatures, over its layout rules and quirks on the CPU.

VLLM_STAND_IN names the release, from releases.json, which scripts/record_vllm.py writes. Where the real
layout is opaque, this one reverses the elements, so that a repacking that is left out shows.
"""

import os

__version__ = os.environ.get("VLLM_STAND_IN", "0.27.1")
