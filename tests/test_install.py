"""Installing: the requirements leave the user's torch alone, and make picks a torch that fits the driver."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = {canonicalize_name(r.name): r for r in map(Requirement, PROJECT["dependencies"])}

# The oldest version of each package that comes with a supported torch, on CUDA 12.6 to 13.
OLDEST_PINS = {
    "torch": "2.9.0+cu126",
    "triton": "3.5.0",
    "cuda-bindings": "12.9.4",
    "nvidia-cuda-nvrtc": "13.0.48",
    "nvidia-cuda-runtime": "13.0.48",
    "nvidia-cuda-cccl": "13.0.50",
}


@pytest.mark.parametrize("name", OLDEST_PINS)
def test_requirements_admit_what_torch_pins_from_the_oldest_on(name):
    specifier = REQUIREMENTS[name].specifier
    assert OLDEST_PINS[name] in specifier
    assert {clause.operator for clause in specifier} == {">="}


def test_no_requirement_ties_torch_to_one_cuda_release():
    # cuda-toolkit's extras pin NVIDIA's wheels exactly, as torch does, and the two would have to agree.
    from_nvidia = {name for name in REQUIREMENTS if name.startswith(("cuda-", "nvidia-"))}
    never_pinned = {"nvidia-ml-py", "nvidia-cuda-crt", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"}
    assert from_nvidia <= set(OLDEST_PINS) | never_pinned


def pins(text):
    lines = (line.split("==") for line in text.splitlines() if not line.startswith("#"))
    return {canonicalize_name(name): version for name, version in lines}


def test_every_requirement_has_a_lower_bound_and_a_pin_that_meets_it():
    pinned = pins((ROOT / "constraints.txt").read_text())
    for name, requirement in REQUIREMENTS.items():
        assert ">=" in str(requirement.specifier), name
        assert pinned[name] in requirement.specifier, name


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def set_up(folder, nvidia_smi, *variables):
    """Run `make setup` with stand-ins for nvidia-smi and pip. Returns pip's arguments and constraints."""
    for name in ("Makefile", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    program(folder / "bin/nvidia-smi", nvidia_smi)
    program(folder / ".venv/bin/pip", "exit 1")
    program(folder / ".venv/bin/python", 'echo "$@" > arguments')
    environment = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["make", "setup", *variables], cwd=folder, env=environment, check=True)
    arguments = (folder / "arguments").read_text().split()
    return arguments, pins((folder / arguments[arguments.index("-c") + 1]).read_text())


def banner(cuda):
    return f"echo '| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: {cuda}     |'"


@pytest.mark.parametrize("arguments", [[banner("12.4")], [banner("13.0"), "DRIVER_CUDA=12"]])
def test_a_cuda_12_driver_gets_a_cuda_12_torch(tmp_path, arguments):
    arguments, constraints = set_up(tmp_path, *arguments)
    assert "torch==2.10.0" in arguments
    pinned = pins((ROOT / "constraints.txt").read_text())
    assert pinned.keys() - constraints.keys() == {"torch", "triton", "cuda-bindings"}


@pytest.mark.parametrize(
    "nvidia_smi",
    [
        banner("13.0"),
        pytest.param(
            "echo 'NVIDIA-SMI has failed'; exit 9",
            marks=pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="NVML would answer instead"),
        ),
    ],
    ids=["cuda 13", "no driver"],
)
def test_other_machines_get_the_pinned_versions(tmp_path, nvidia_smi):
    arguments, constraints = set_up(tmp_path, nvidia_smi)
    assert constraints == pins((ROOT / "constraints.txt").read_text())
    assert f"torch=={constraints['torch']}" in arguments
