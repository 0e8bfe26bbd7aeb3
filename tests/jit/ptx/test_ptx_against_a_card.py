"""The emulator against a card: exactly, or within a model's bound where it has one."""

from typing import Any

import numpy as np
import pytest
import torch
from ptx_cases import BY_OPCODE
from ptx_cases.harness import Case, Near, Rows, differences, emulate, module_text

from opbench.jit import driver
from opbench.jit.nvrtc import Binary

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu("the virtual GPU's kernels run in the emulator")]


def run_on_card(case: Case) -> Rows | None:
    """None if the card is too old for the instruction. All of them are valid for sm_90."""
    device = driver.device(torch.cuda.current_device())
    text = module_text([case], min(device.capability, 90))
    try:
        function = device.load(Binary(text.encode(), {"k0": "k0"}, text))["k0"]
    except RuntimeError as error:
        if device.capability < 90 and "INVALID_PTX" in str(error):
            return None
        raise
    memory = torch.from_numpy(case.memory().view(np.int64)).cuda()
    stream = torch.cuda.current_stream().cuda_stream
    device.launch(function, case.geometry, stream, memory.data_ptr().to_bytes(8, "little"))
    return case.results(memory.cpu().numpy().view(np.uint64))


def expectation(emulated: Any, modelled: Any) -> Any:
    if modelled is None or isinstance(modelled, Near):
        return modelled
    if isinstance(emulated, tuple | list):
        return [expectation(*pair) for pair in zip(emulated, modelled, strict=True)]
    return emulated


@pytest.mark.parametrize("opcode", BY_OPCODE)
def test_the_emulator_agrees_with_the_card(opcode: str) -> None:
    ran = [(case, rows) for case in BY_OPCODE[opcode] if (rows := run_on_card(case))]
    if not ran:
        pytest.skip(f"this card has no {opcode}")
    wrong = [
        line
        for case, rows in ran
        for line in differences(case, rows, expectation(emulate(case), case.model(case.operands())))
    ]
    assert not wrong, "\n".join(wrong)
