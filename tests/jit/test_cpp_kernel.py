import ast
import gc
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opbench.dispatch import stub
from opbench.jit import BuildError, CppKernel, origin
from opbench.jit.cache import cached

SCALE = """
#include <cstdint>
void scale(const float* x, float* out, int64_t n, float factor) {
  for (int64_t i = 0; i < n; ++i) out[i] = x[i] * factor;
}
"""
SIGNATURE = "const float* x, float* out, int64_t n, float factor"
WRITE_VALUE = "void value(float* out) { *out = VALUE; }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    stub.load()  # from the usual cache
    monkeypatch.setenv("OPBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def value_of(source, **options):
    out = torch.zeros(1)
    CppKernel(source, "value", "float*", **options)(out)
    return out.item()


def test_source_text_runs_and_survives_pickling():
    x, out = torch.arange(5.0), torch.empty(5)
    kernel = CppKernel(SCALE, "scale", SIGNATURE)
    kernel(x, out, 5, 2)
    assert torch.equal(out, 2 * x)
    pickle.loads(pickle.dumps(kernel))(x, out, 5, 3.0)
    assert torch.equal(out, 3 * x)


def test_every_scalar_type_arrives_intact():
    parameters = "double* out, bool a, int b, unsigned c, long long d, float e, double f, size_t g, void* h"
    body = "double v[] = {1.0 * a, 1.0 * b, 1.0 * c, 1.0 * d, e, f, 1.0 * g, 1.0 * !h}; memcpy(out, v, 64);"
    out = torch.empty(8, dtype=torch.float64)
    values = [True, -7, 2**32 - 1, -(2**40), 0.5, 0.1, 2**63]
    CppKernel(f"#include <cstring>\nvoid f({parameters}) {{ {body} }}", "f", parameters)(out, *values, None)
    assert out.tolist() == [*values, 1]


def test_template_instances_are_picked_by_their_arguments():
    source = "template <class T, int N, bool Negate> void fill(T* out) { *out = Negate ? -N : N; }"
    kernel = CppKernel(source, "fill", "T*", templates=[(torch.int64, 3, False), (torch.float32, 4, True)])
    whole, real = torch.zeros(1, dtype=torch.int64), torch.zeros(1)
    kernel(whole, template=(torch.int64, 3, False))
    kernel(real, template=(torch.float32, 4, True))
    assert (whole.item(), real.item()) == (3, -4)
    with pytest.raises(ValueError, match="no instance"):
        kernel(real)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(1), torch.ones(1), 1), "takes 4 arguments, not 3"),
        ((torch.ones(1).half(), torch.ones(1), 1, 1.0), r"argument 1 .* must be torch.float32"),
        ((torch.ones(1), torch.ones(1, device="meta"), 1, 1.0), r"argument 2 .* must be on cpu"),
        ((4096, torch.ones(1), 1, 1.0), "must be a tensor or None"),
        ((torch.ones(1), torch.ones(1), 2**63, 1.0), r"argument 3 .* cannot hold"),
        ((torch.ones(1), torch.ones(1), 1.5, 1.0), r"argument 3 .* cannot hold"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(TypeError, match=message):
        CppKernel(SCALE, "scale", SIGNATURE)(*args)


@pytest.mark.parametrize("stated", ["float*, float*, int, float", "float*, float*, int64_t"])
def test_a_wrong_signature_does_not_compile(stated):
    with pytest.raises(BuildError, match="stated signature does not match"):
        CppKernel(SCALE, "scale", stated).build()


def test_a_compile_error_names_the_users_file_and_line(tmp_path):
    (tmp_path / "ok.h").write_text("#pragma once\nconstexpr int kOne = 1;\n")
    (tmp_path / "bad.cpp").write_text('#include "ok.h"\n#include "ok.h"\nvoid f() { oops; }\n')
    with pytest.raises(BuildError, match=r"bad\.cpp:3:.*oops") as caught:
        CppKernel(str(tmp_path / "bad.cpp"), "f", "").build()
    assert "kOne" not in str(caught.value)


def test_missing_things_are_named(tmp_path, monkeypatch):
    with pytest.raises(BuildError, match=r"cannot read .*absent\.cpp"):
        CppKernel(tmp_path / "absent.cpp", "f", "").build()
    with pytest.raises(BuildError, match="did not load"):
        CppKernel("void undefined(); void f() { undefined(); }", "f", "").build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="no-such-compiler"):
        CppKernel(SCALE, "scale", SIGNATURE).build()


def test_a_cpp_exception_becomes_a_python_one():
    kernel = CppKernel('#include <stdexcept>\nvoid f() { throw std::runtime_error("too wide"); }', "f", "")
    with pytest.raises(RuntimeError, match="f: too wide"):
        kernel()


def test_a_changed_header_flag_or_instruction_set_rebuilds(tmp_path, cache, monkeypatch):
    source = tmp_path / "value.cpp"
    source.write_text(f'#include "value.h"\n{WRITE_VALUE}')
    for number in (1, 2, 1):
        (tmp_path / "value.h").write_text(f"#define VALUE {number}")
        assert value_of(source) == number
    assert len(list(cache.glob("*.so"))) == 2
    assert [value_of(WRITE_VALUE, flags=[f"-DVALUE={number}"]) for number in (3, 4)] == [3, 4]
    monkeypatch.setenv("OPBENCH_CPU_FLAGS", "")
    assert value_of(source) == 1
    assert len(list(cache.glob("*.so"))) == 5


def test_a_damaged_cache_entry_is_rebuilt():
    def write(path):
        path.write_bytes(b"whole file")

    def build():
        return cached("entry", ["key"], ".bin", write).path

    build().write_bytes(b"who")
    assert build().read_bytes() == b"whole file"


def test_a_failed_build_leaves_no_entry(cache):
    def fail_halfway(path):
        path.write_bytes(b"half")
        raise BuildError("stopped")

    with pytest.raises(BuildError):
        cached("entry", ["key"], ".bin", fail_halfway)
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_an_unwritable_cache_warns_and_still_builds(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="OPBENCH_CACHE"):
        assert value_of(WRITE_VALUE, flags=["-DVALUE=5"]) == 5


@pytest.mark.slow
def test_racing_processes_and_threads_compile_once(tmp_path, monkeypatch):
    log, compiler = tmp_path / "log", tmp_path / "logging-c++"
    slow_and_logged = f'case "$*" in *-shared*) echo built >> "{log}"; sleep 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{slow_and_logged}\nexec "{shutil.which("c++")}" "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPBENCH_STUB", "0")
    source = f"#define VALUE 6\n{WRITE_VALUE}"
    script = (
        "import torch; from opbench.jit import CppKernel; out = torch.zeros(1); print(flush=True); input();"
        f"CppKernel({source!r}, 'value', 'float*')(out); print(out.item())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ}
    children = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    with ThreadPoolExecutor(6) as pool:
        outputs = [pool.submit(child.communicate, "\n") for child in children]
        assert list(pool.map(value_of, [source] * 4)) == [6] * 4
    assert [output.result()[0] for output in outputs] == ["6.0\n"] * 2
    assert log.read_text() == "built\n"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="garbage is no longer collected inside ast.parse")
def test_a_kernel_is_made_while_another_thread_parses():
    """Making a kernel parses its caller's file. A collector's callback lets other threads run meanwhile."""
    collections = []

    def let_another_thread_parse(phase, info):
        if phase == "start" and sys._getframe(1).f_code is ast.parse.__code__:
            collections.append(info)
            if len(collections) == 2:  # the first may come before the tree is begun
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(ast.parse, "pass").result()

    origin._strings.cache_clear()
    gc.callbacks.append(let_another_thread_parse)
    try:
        kernel = CppKernel("void f() { undeclared_while_parsing; }", "f", "")
    finally:
        gc.callbacks.remove(let_another_thread_parse)
    assert len(collections) >= 2
    with pytest.raises(BuildError, match=r"test_cpp_kernel\.py, line \d+"):
        kernel.build()
