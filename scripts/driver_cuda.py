"""Print the newest major CUDA release that NVIDIA's driver supports, or nothing when there is no driver.

make runs this before any package is installed, so it needs only the standard library.
"""

import ctypes
import re
import subprocess


def from_nvidia_smi() -> int | None:
    try:
        output = subprocess.run(["nvidia-smi"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"CUDA (?:\w+ )?Version\s*:\s*(\d+)\.", output)
    return int(found[1]) if found else None


def from_nvml() -> int | None:
    """For containers that have the driver's libraries and not its programs."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libnvidia-ml.so.1").nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else version.value // 1000


if __name__ == "__main__":
    print(from_nvidia_smi() or from_nvml() or "")
