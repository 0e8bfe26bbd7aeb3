"""Sound ways to share memory pass, and each with a fault planted is reported at its line."""

import re
from pathlib import Path

import pytest
import torch

from opbench.jit import CudaKernel, KernelFault, emulate

SOURCE = Path(__file__).with_name("synchronised.cu")
BLOCKS = 4

# The sum of `out` for the sound kernel, then what each fault must say.
CASES = {
    "last_block": (20, r"race in global memory: this block reads byte \d+ of argument 2 .* block .* wrote"),
    "locked": (256, "race in global memory", "race in global memory"),
    "chained": (10, "deadlock: every running block polls"),
    "one_value": (35, r"race in global memory: this block writes", "race in global memory: thread 1 writes"),
    "maximum": (255,),
    "shared_total": (256, "missing barrier: .* the shared array total", "unwritten shared memory: .* total"),
    "partly_written": (40, "unwritten shared memory: byte 160 of the shared array tile .* argument 2"),
    "copied": (256, "missing wait: .* the shared array tile", "unwritten shared memory|missing barrier"),
    "around_barrier": (160, "divergent barrier: .* goes around", "divergent barrier: .* at another"),
    "short_warp": (64, "divergent warp operation: lane 16 shuffles from lane 20"),
    "uneven_loop": (512, "divergent barrier: .* goes around"),
    "long_read": (1,),
    "two_branches": (128,),
    "memory_barrier": (256, "missing barrier|unwritten shared memory"),
    "named_barrier": (128, "missing barrier: .* the shared array tile"),
}


def launch(name, fault, device="cpu"):
    kernel = CudaKernel(SOURCE, name, "int* data, float* out", templates=range(len(CASES[name])))
    data, out = torch.zeros(300_000, dtype=torch.int32, device=device), torch.zeros(256, device=device)
    with emulate():
        kernel(data, out, grid=BLOCKS, block=64, template=fault)
    return out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_sound_synchronisation_passes(name, device):
    assert launch(name, 0, device).sum().item() == CASES[name][0]


@pytest.mark.parametrize(
    ("name", "fault"), [(n, i) for n, case in CASES.items() for i in range(1, len(case))]
)
def test_a_fault_is_reported_with_its_line(name, fault):
    with pytest.raises(KernelFault, match=CASES[name][fault]) as caught:
        launch(name, fault)
    lines = SOURCE.read_text().splitlines()
    named = [lines[int(number) - 1] for number in re.findall(r"synchronised\.cu:(\d+)", str(caught.value))]
    assert any(line.endswith(f"// {name}") for line in named), caught.value
