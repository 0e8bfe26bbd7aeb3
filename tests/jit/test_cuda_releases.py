"""CUDA 12 and 13 side by side: NVRTC and the headers are of torch's release."""

import re
import sys
from pathlib import Path

import pytest
import torch

from opbench.jit import BuildError, CudaKernel, cuda_headers


def install(root, *files, release=None):
    """Make the include folder of a wheel or toolkit. That of the runtime states its release."""
    texts = dict.fromkeys(files, "")
    if release:
        texts |= {"cuda_fp16.h": "", "cuda_runtime_api.h": f"#define CUDART_VERSION  {release}080"}
    for name, text in texts.items():
        (root / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "include" / name).write_text(text)
    return root / "include"


@pytest.mark.parametrize(("built_for", "release"), [("12.8", 12), ("13.0", 13), (None, 13)])
@pytest.mark.parametrize("ours", ["system", "venv"])
def test_the_wheels_of_one_release_are_gathered(tmp_path, monkeypatch, built_for, release, ours):
    torchs, ours = tmp_path / "system/nvidia", tmp_path / ours / "nvidia"
    folders = {
        12: [
            install(torchs / "cuda_runtime", release=12),
            install(ours / "cuda_nvcc", "crt/host_defines.h"),
            install(ours / "cuda_cccl", "cuda/std/version"),
        ],
        13: [
            install(torchs / "cu13", release=13),
            install(ours / "cu13", "crt/host_defines.h", "cccl/cuda/std/version"),
            ours / "cu13/include/cccl",
        ],
    }
    monkeypatch.setattr(sys, "path", [str(tmp_path / "venv"), str(tmp_path / "system")])
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert cuda_headers.include_folders() == list(dict.fromkeys(folders[release]))
    assert cuda_headers.release() == release


@pytest.mark.parametrize("folder", ["", "targets/x86_64-linux"])
def test_a_toolkit_of_torchs_release_beats_wheels_of_another(tmp_path, monkeypatch, folder):
    install(tmp_path / "site/nvidia/cu13", release=13)
    toolkit = install(tmp_path / "toolkit" / folder, release=12)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "toolkit"))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert cuda_headers.include_folders() == [toolkit]


def test_the_installed_headers_are_complete_and_nvrtc_is_of_their_release():
    folders = cuda_headers.include_folders()
    for header in ("cuda_fp16.h", "crt/host_defines.h", "cuda/std/version", "nv/target"):
        assert any(Path(folder, header).is_file() for folder in folders), header
    source = "#include <cooperative_groups.h>\n#include <mma.h>\n__global__ void f() {}"
    ptx = CudaKernel(source, "f", "").compile(990).decode()
    assert int(re.search(r"release (\d+)\.", ptx)[1]) == cuda_headers.release()


def test_another_releases_nvrtc_is_no_substitute(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(BuildError, match=r"install nvidia-cuda-nvrtc.*libnvrtc\.so\.99"):
        CudaKernel("__global__ void f() {}", "f", "").compile(90)
