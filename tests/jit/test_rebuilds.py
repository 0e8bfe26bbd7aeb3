"""A kernel is built again after a change to any file that its compiler read, and only then."""

import importlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from opbench import sources
from opbench.dispatch import stub
from opbench.jit import BuildError, CppKernel, CudaKernel, emulate, host_compiler
from opbench.jit.emulator import ptx

slow = pytest.mark.slow
ODD = "a b#$é"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working directory and an empty cache."""
    stub.load()  # from the usual cache
    monkeypatch.setenv("OPBENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def define(path, number):
    write(path, f"#define K {number}\n")


def link(path, target):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).unlink(missing_ok=True)
    Path(path).symlink_to(Path(target).absolute())


def cpp(text, flags):
    out = torch.zeros(1)
    CppKernel(f"{text}\nvoid k(float* out) {{ *out = K; }}", "k", "float* out", flags=flags)(out)
    return out.item()


def cuda(text, flags):
    """The number that the kernel stores, which is the only one in its PTX."""
    source = f"{text}\n__global__ void k(int* out) {{ *out = 7000 + K; }}"
    code = CudaKernel(source, "k", "int* out", flags=flags)._binary(89).ptx
    return next(number for number in range(10) if f" {7000 + number};" in code)


def builds():
    """Each build in the cache, and when it was made."""
    files = Path(os.environ["OPBENCH_CACHE"]).glob("k-*")
    return {path: path.stat().st_mtime_ns for path in files if path.suffix in (".so", ".json")}


HEADER = "#include <k.h>"


@pytest.mark.parametrize(
    ("value", "text", "flags", "edited"),
    [
        (cpp, HEADER, ["-isystem", ODD], f"{ODD}/k.h"),
        (cpp, "", ["-include", "real/k.h", "-MMD", "-MF", "own.d", "-pipe"], "real/k.h"),
        (cpp, '#include "lib/k.tpp"', ["-Iinc"], "real/k.tpp"),
        (cpp, "extern int first;\n#define K first", ["first.cpp", "last.cpp"], "real/k.h"),
        (cuda, '#include "lib/k.tpp"', ["-Iinc"], "real/k.tpp"),
        (cuda, "", [f"--pre-include={ODD}/k.h"], f"{ODD}/k.h"),
        (
            cuda,
            "#define Q(x) #x\n#define S(x) Q(x)\n#include S(NAME.tpp)",
            ["-Ireal", "-DNAME=k"],
            "real/k.tpp",
        ),
        pytest.param(cuda, "#include <host.cu>", ["-I", "inc"], "real/k.tpp", marks=slow),
        pytest.param(cpp, '#include "k.cpp"', ["-I", "real"], "real/k.cpp", marks=slow),
        pytest.param(cpp, HEADER, ["@options"], "real/k.h", marks=slow),
    ],
)
def test_an_edit_is_built_however_the_file_is_reached(value, text, flags, edited):
    link("inc/lib", "real")
    write("inc/host.cu", '#include <vector>\n#include "lib/k.tpp"\nstd::vector<int> all;')
    write("first.cpp", '#include "real/k.h"\nint first = K;')
    write("last.cpp", "int last;")
    write("options", "-isystem real")
    define(edited, 2)
    assert value(text, flags) == 2
    before = Path(edited).stat()
    define(edited, 3)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert value(text, flags) == 3
    made = builds()
    define(edited, 2)
    assert (value(text, flags), builds()) == (2, made)


@pytest.mark.parametrize(
    ("value", "option"), [pytest.param(cpp, "-isystem", marks=slow), (cuda, "-I")], ids=["cpp", "cuda"]
)
def test_a_header_that_appears_goes_or_is_linked_elsewhere(value, option):
    text = "#include <lib/outer.h>"
    flags = [f"{option}{Path(name).absolute()}" for name in ("not_yet", "a_link_with_a_long_name")]
    for name, number in (("a", 1), ("b", 2)):
        write(
            f"{name}/lib/outer.h",
            '#if __has_include(<own.h>)\n#include <own.h>\n#else\n#include "k.h"\n#endif',
        )
        define(f"{name}/k.h", number)
        link("a_link_with_a_long_name", name)
        assert value(text, flags) == number
    for path, number in (("not_yet/k.h", 3), ("b/lib/k.h", 4), ("b/own.h", 5)):
        define(path, number)
        assert value(text, flags) == number
    Path("b/lib/outer.h").unlink()
    with pytest.raises(BuildError):
        value(text, flags)


@slow
@pytest.mark.parametrize(
    ("flags", "archiver"),
    [(["k.o"], "rc"), (["-Lnew", f"-L{ODD}", "-lk"], "rc"), ([f"{ODD}/libk.a"], "rcT")],
    ids=["object", "archive", "thin archive"],
)
def test_what_the_linker_read_counts(flags, archiver):
    def compile_object(number):
        write("k.cpp", f"int K = {number};")
        subprocess.run([*host_compiler.find_compiler(), "-fPIC", "-c", "k.cpp"], check=True)

    def archive(folder):
        Path(folder).mkdir(exist_ok=True)
        subprocess.run(["ar", archiver, f"{folder}/libk.a", "k.o"], check=True)

    for number in (2, 3):
        compile_object(number)
        if number == 2 or archiver == "rc":
            archive(ODD)
        assert cpp("extern int K;", flags) == number
    if "-Lnew" in flags:
        compile_object(4)
        archive("new")
        assert cpp("extern int K;", flags) == 4


@slow
def test_response_files_the_environment_and_the_assemblers_files_count(monkeypatch):
    write("outer", "@inner")
    for number in (2, 3):
        write("inner", f"-DK={number}")
        assert cpp("", ["@outer"]) == number
        define(f"{number}/k.h", number)
        with monkeypatch.context() as patch:
            patch.setenv("CPATH", str(number))
            assert cpp(HEADER, []) == number
        write("table", chr(number))
        text = r'asm(".section .rodata\nK: .incbin \"table\"\n.text");'
        assert cpp(f'{text} extern char K [[gnu::visibility("hidden")]];', []) == number


def test_an_edit_during_the_build_is_built_next_time(monkeypatch):
    define("k.h", 2)
    edit = 'case "$*" in *-shared*) echo "#define K 3" > k.h;; esac'
    write("compiler", f'#!/bin/sh\n"{shutil.which("c++")}" "$@" || exit\n{edit}\n')
    Path("compiler").chmod(0o755)
    monkeypatch.setenv("CXX", "./compiler")
    assert [cpp("", ["-include", "k.h"]) for _ in range(2)] == [2, 3]


def test_a_compiler_that_lists_no_files_is_warned_of(monkeypatch):
    write(
        "compiler", f'#!/bin/sh\ncase " $* " in *" -M "*) exit 1;; esac\nexec "{shutil.which("c++")}" "$@"\n'
    )
    Path("compiler").chmod(0o755)
    monkeypatch.setenv("CXX", "./compiler")
    for number in (2, 3):
        define("k.h", number)
        with pytest.warns(RuntimeWarning, match="did not list the files"):
            assert cpp("", ["-include", "k.h"]) == number


def test_checkouts_share_a_build_only_if_their_files_are_equal(monkeypatch):
    top, noted = Path.cwd(), []
    monkeypatch.setattr(sources, "note", lambda paths: noted.extend(Path(each).absolute() for each in paths))
    for name, number in (("base", 2), ("head", 3), ("copy", 2)):
        define(top / name / "inc/k.h", number)
        monkeypatch.chdir(top / name)
        assert cpp(HEADER, ["-isystem", "inc"]) == number
        assert top / name / "inc/k.h" in noted
    assert len(builds()) == 2


def test_an_old_file_is_read_again_only_if_its_status_has_changed(monkeypatch):
    from opbench.jit import inputs
    from opbench.jit.cache import cached

    def build(output):
        shutil.copy("k.h", output)
        return inputs.Inputs({"k.h"})

    def content():
        inputs._settled_digest.cache_clear()  # as in a new process
        read.clear()
        return cached("copy", [], ".h", build).path.read_text(), "k.h" in read

    read, digest = [], inputs.digest
    monkeypatch.setattr(inputs, "digest", lambda path: (read.append(path), digest(path))[1])
    monkeypatch.setattr(inputs, "_SETTLED", 10**15)
    write("k.h", "one")
    assert [content(), content()] == [("one", True)] * 2
    monkeypatch.setattr(inputs, "_SETTLED", 0)
    assert [content(), content()] == [("one", True), ("one", False)]
    before = Path("k.h").stat()
    while Path("k.h").stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
        write("k.h", "two")
    os.utime("k.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content() == ("two", True)


TRITON = """
import triton, triton.language as tl, scale_settings

@triton.jit
def scale():
    return tl.full((), scale_settings.K, tl.float32)

@triton.jit
def k(out):
    tl.store(out, scale())
"""


@pytest.fixture(scope="module")
def emulator():
    """Loaded from the usual cache."""
    pytest.importorskip("triton")
    ptx.library()


@pytest.mark.usefixtures("emulator")
def test_a_triton_kernel_is_built_again_for_a_constant_in_another_module(monkeypatch):
    write("scaled_kernel.py", TRITON)
    write("scale_settings.py", "")
    monkeypatch.syspath_prepend(Path.cwd())
    out = torch.zeros(1)
    for number in (2, 3):
        importlib.import_module("scale_settings").K = number
        with emulate():
            importlib.import_module("scaled_kernel").k[(1,)](out)
        del sys.modules["scaled_kernel"], sys.modules["scale_settings"]
        assert out.item() == number
