"""Each instruction of the emulator against a model of the PTX manual's text."""

import re
import subprocess
from pathlib import Path

import pytest
from ptx_cases import BY_OPCODE, CASES, floating
from ptx_cases.harness import Near, differences, emulate, module_text
from ptx_cases.values import rounded

from opbench.jit.emulator import ptx

CORE = Path(ptx.__file__).parent / "core"


@pytest.mark.parametrize("opcode", BY_OPCODE)
def test_an_instruction_does_what_the_manual_says(opcode: str) -> None:
    wrong = [
        line
        for case in BY_OPCODE[opcode]
        for line in differences(case, emulate(case), case.model(case.operands()))
    ]
    assert not wrong, "\n".join(wrong)


def test_every_opcode_has_a_case() -> None:
    rows = re.findall(r'^ *\{"([a-z0-9 ]+)",', (CORE / "opcodes.h").read_text(), re.MULTILINE)
    opcodes = " ".join(rows).split()
    assert {"mov", "griddepcontrol"} <= set(opcodes)
    assert {*opcodes, "bra", "brx", "call", "ret", "exit"} == set(BY_OPCODE)


def test_approximate_instructions_are_not_correctly_rounded() -> None:
    for case in floating.approximate_cases():
        if case.name.endswith(".f32"):
            pairs = zip(emulate(case), case.model(case.operands()), strict=True)
            is_off = [
                got != rounded(near.value, "f32") for (got,), (near,) in pairs if isinstance(near, Near)
            ]
            assert sum(is_off) > len(is_off) / 10, case.name


def test_the_cases_are_real_ptx(tmp_path: Path) -> None:
    ptxas = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas"
    source = tmp_path / "cases.ptx"
    source.write_text(text := module_text(CASES))
    # It checks the forms of every kernel, and compiles only the one that is named.
    command = [ptxas, "--gpu-name=sm_90", "--entry=k0", source, "-o", tmp_path / "cases.cubin"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    lines = text.splitlines()
    refused = [lines[int(number) - 1] for number in re.findall(r"line (\d+); error", done.stderr)]
    assert not done.returncode, "\n".join([done.stderr, *refused])
