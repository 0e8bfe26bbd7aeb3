"""CUDA files as people write them: standard headers, libraries, and host code beside the kernel."""

import random
import re
import struct

import pytest
import torch

from opbench.jit import BuildError, CudaKernel, nvrtc
from opbench.jit.declarations import declarations
from opbench.jit.signature import Signature
from opbench.jit.source import as_source, flatten
from opbench.jit.tokens import expand, tokenize

LAUNCHER = "void launch(float* x) { f<<<1, 1>>>(x); }\n"


def ptx(source, name="f", flags=()):
    return nvrtc.compile_cuda("f", flatten(as_source(source)), [name], 89, flags).ptx


def kernel(before, body):
    return f"{before}\n__global__ void f(float* x) {{ {body} }}\n"


def stores(code, value):
    """Whether a float32 constant is in the PTX, in either spelling."""
    bits = struct.pack(">f", value)
    return f"0f{bits.hex().upper()}" in code or f" {int.from_bytes(bits, 'big', signed=True)};" in code


def error_of(source, name="f", flags=()):
    with pytest.raises(BuildError) as caught:
        CudaKernel(source, name, "float*", flags=flags).compile(89)
    return str(caught.value)


def test_the_ptx_comes_with_the_cubin_and_has_lines():
    for _ in ("built", "cached"):
        binary = nvrtc.compile_cuda("f", "__global__ void f(int* x) {\n\n*x = 1;\n}", ["f"], 89)
        assert binary.image.startswith(b"\x7fELF")
        assert f".entry {binary.symbols['f']}" in binary.ptx
        assert re.search(r"\.loc\s+1 3 ", binary.ptx)


def test_source_without_host_code_is_compiled_whole():
    assert ".entry _Z5otherv" in ptx(kernel("__global__ void other() {}", ""))


EXTENSION = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cublas_v2.h>
#include <iostream>
#include <vector>
using namespace at;
using torch::Tensor;
#define CHECK(t) TORCH_CHECK(t.is_cuda(), #t " } must be on a GPU")
#define BIND(n) void scale_##n(Tensor t) { CHECK(t); ops::f<<<1, n>>>(t.data_ptr<float>()); }
static cublasHandle_t handle;
std::vector<float> x{1, 2};
const std::string factor = R"(}; ")";
constexpr int twice(int n) { return 2 * n; }
struct Timer { Timer() : start{now()} {} std::chrono::seconds start; };
struct Scale {
  float by;
  explicit Scale(const Tensor& t) : by(t.item<float>()) {}
  __device__ Scale(float value) : by{value} {}
  __host__ void print() const { std::cout << by << '}'; }
};
__device__ float operator*(Scale s, float value) { return s.by * value; }
__device__ float widen(at::Half h) { return h; }
__device__ float widen(float value) { return value; }
__global__ void unfinished(Tensor t) { missing(t); }
namespace ops { namespace {
__global__ void __launch_bounds__(64) f(float* x) {
  float factor = twice(3);
  *x = Scale(factor) * widen(7.f);
}
} }
BIND(32) BIND(64)
void f(float* x, int n) {
#pragma omp parallel for
#pragma unroll
  for (int i = 0; i < n; ++i) x[i] = 42;
}
int main() { return 0; }
TORCH_LIBRARY(mine, m) { m.def("scale(Tensor t) -> ()"); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale_32); }
"""


def test_a_torch_extension_gives_its_kernel_at_its_lines():
    code = ptx(EXTENSION, "ops::f")
    assert stores(code, 42)
    assert code.count(".entry") == 1
    line = EXTENSION.split("\n").index("  *x = Scale(factor) * widen(7.f);") + 1
    assert re.search(rf"\.loc\s+\d+ {line} 3\b", code)


FIVE = {
    "macro that defines both": (
        "#define BOTH(n) __device__ float get_##n() { return n; } void run_##n() { std::puts(#n); }\nBOTH(5)",
        "*x = get_5();",
    ),
    "annotation in a macro": (
        "#ifdef __CUDACC__\n#define HD __host__ __device__\n#else\n#define HD\n#endif\n"
        "HD float five() { return 5; }",
        "*x = five();",
    ),
    "branches that each open a brace": (
        "#if __CUDA_ARCH__ < 800\n__device__ int g() { return 4;\n#else\n__device__ int g() { return 5;\n"
        "#endif\n}\n#if 0\nit's { not code\n#endif",
        "*x = g();",
    ),
    "specialisations": (
        "template <class T> struct N { enum { n = 1 }; };\ntemplate <> struct N<float> { enum { n = 2 }; };\n"
        "template <> struct N<c10::Half> {};\ntemplate <class T> __device__ int g() { return 0; }\n"
        "template <> __device__ int g<int>() { return 3; }",
        "*x = N<float>::n + g<int>();",
    ),
    "constants": (
        "const float a = 1, b(2);\nenum { c = 1, d };\ntypedef struct { int n; } S;",
        "*x = b + d + S{1}.n;",
    ),
    "member defined outside": (
        "struct S { __device__ int g(); void show(); };\n__device__ int S::g() { return 5; }\n"
        "void S::show() { std::cout << 1; }",
        "*x = S().g();",
    ),
    "integer arguments": ("", "*x = sqrt(16) + fmax(1.f, 0.0);"),
    "own 64-bit type": ("typedef long int64_t;", "int64_t n = 5; long* p = &n; *x = *p;"),
    "own macro": ("#define INFINITY 5.f", "*x = INFINITY;"),
    "own constant": ("constexpr float FLT_MAX = 5;", "*x = FLT_MAX;"),
    "half by way of torch": ("#include <torch/extension.h>", "*x = 3 + sizeof(half);"),
}


@pytest.mark.parametrize("case", FIVE)
def test_what_the_kernel_needs_is_kept(case):
    assert stores(ptx(kernel(*FIVE[case]) + LAUNCHER), 5)


def test_names_that_nvcc_gives_without_an_include():
    code = ptx(
        kernel("", "constexpr float low = -INFINITY; x[uint(0)] = low; x[int64_t(1)] = FLT_MAX; x[2] = M_PI;")
    )
    assert all(stores(code, value) for value in (-torch.inf, torch.finfo().max, torch.pi))


def test_the_standard_library():
    names = "algorithm cassert cfloat cmath cstdint cstdio limits type_traits math.h stdint.h stdio.h cuda.h"
    includes = "".join(f"#include <{name}>\n" for name in names.split())
    body = """
    static_assert(std::is_same_v<std::int64_t, int64_t> && std::numeric_limits<int>::max() == INT_MAX);
    assert(!isnan(*x) && !std::isinf(exp(*x)) && numeric_limits<float>::has_infinity);
    *x = std::max(std::sqrt(25.f), std::abs(-2.f));"""
    assert stores(ptx(kernel(includes + "using namespace std;", body)), 5)


@pytest.mark.slow
def test_nvidias_libraries_beside_host_code():
    names = "cub/cub.cuh cooperative_groups.h mma.h cuda_fp8.h cuda/pipeline cuda/barrier cuda/atomic"
    groups = [f"cooperative_groups/{name}.h" for name in ("reduce", "scan", "memcpy_async")]
    includes = "".join(f"#include <{name}>\n" for name in [*names.split(), *groups, "thrust/device_vector.h"])
    body = """
    using Reduce = cub::BlockReduce<float, 128>;
    __shared__ Reduce::TempStorage storage;
    *x = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), *x, cg::plus<float>());
    x[uint64_t(1)] = Reduce(storage).Sum(*x);"""
    assert "shfl.sync" in ptx(kernel(includes + "namespace cg = cooperative_groups;", body) + LAUNCHER)


def test_headers_with_host_code(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/outer.h").write_text("#pragma once\n#include <inner.h>\n")
    (tmp_path / "include/inner.h").write_text(
        "#include <vector>\nstd::vector<int> all;\nconst int two = 2;\n"
    )
    (tmp_path / "near.h").write_text("#pragma once\nvoid die() { exit(1); }\nconst int three = 3;\n")
    includes = '#include "near.h"\n#include <outer.h>\n#include "near.h"'
    (tmp_path / "f.cu").write_text(kernel(includes, "*x = two + three;"))
    flags = [f"-I{tmp_path / 'include'}"]
    assert stores(ptx(tmp_path / "f.cu", flags=flags), 5)
    (tmp_path / "f.cu").write_text(kernel(f'{includes}\n#if 0\n#include "near.h"\n#endif', "*x = typo;"))
    assert 'f.cu(7): error: identifier "typo"' in error_of(tmp_path / "f.cu", flags=flags)


MISTAKES = {
    "in the kernel": ("", "*x = typo;", r'\(3\): error: identifier "typo"'),
    "in an overload": (
        "__device__ int g(double) { return 1; } __device__ int g(float) { return typo; }",
        "*x = g(*x);",
        r'\(2\): error: identifier "typo"',
    ),
    "in a specialisation": (
        "template <int> struct N { enum { n }; }; template <> struct N<1> { enum { n = typo }; };",
        "*x = N<1>::n;",
        r'\(2\): error: identifier "typo"',
    ),
    "in an alias": ("using T = flaot;", "*x = T(1);", r'\(2\): error: identifier "flaot"'),
    "assertion": ("static_assert(sizeof(int) == 1);", "", r"\(2\): error: static assertion failed"),
    "no semicolon": ("struct S { int n; }", "", r"\([23]\): error"),
    "no brace": ("__device__ void g() {", "g();", r"\(3\): error"),
    "no annotation": ("float g() { return 1; }", "*x = g();", r"\(3\): error.*note: g is host code"),
    "no header": ('#include "absent.h"', "*x = g();", r"\(3\): error.*left out: absent.h"),
    "directive": ("#error too old", "", r"\(2\): .*too old"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_in_device_code_is_reported_at_its_line(tmp_path, case):
    before, body, message = MISTAKES[case]
    (tmp_path / "f.cu").write_text("#include <vector>\n" + kernel(before, body) + LAUNCHER)
    assert re.search(rf"f\.cu{message}", error_of(tmp_path / "f.cu"), re.DOTALL)


def test_the_signature_and_the_name_are_checked_beside_host_code():
    assert "signature does not match" in error_of("__global__ void f(int n) {}\nint main() {}")
    assert '"g" is undefined' in error_of(kernel("int main() {}", ""), "g")


def test_narrow_and_qualified_parameters():
    parameters = "const char a, uint8_t b, short int c, unsigned short d, const long long int e, float x[]"
    assert CudaKernel(f"__global__ void f({parameters}) {{}}", "f", parameters).compile(89)
    packed = Signature("f", parameters).pack([-1, 200, -3, 60000, -5, None], on_cpu=True)
    assert struct.unpack("=b7xB7xh6xH6xqQ", packed) == (-1, 200, -3, 60000, -5, 0)


def test_macros_expand_as_the_preprocessor_has_it():
    text = """
    #define JOIN(a, b) a ## b
    #define LATE(a, b) JOIN(a, b)
    #define N 4
    #define SELF SELF + N
    #define CALL(f, ...) f(#f, ##__VA_ARGS__)
    JOIN(x, N) LATE(x, N) JOIN(, y) SELF CALL(g) CALL(g, (1, 2), N) CALL
    #undef N
    N"""
    expected = 'xN x4 y SELF + 4 g("g") g("g", (1, 2), 4) CALL N'
    assert [token.text for token in expand(tokenize(text))] == [token.text for token in tokenize(expected)]


FORMS = [
    'void @ ( int a = g ( 1 ) ) { if ( a < 2 ) { k <<< 1 , 2 >>> ( \'}\' , "\\";{" ) ; } }',
    "template < class T , int N = ( 3 > 2 ) > __global__ void __launch_bounds__ ( N ) @ ( T * p ) { }",
    "template < int N , bool B = N < 4 > __device__ int @ ( ) { return 1'000 ; }",
    "template < > struct alignas ( 16 ) @ < A < int >> : B < 1 > , C { int n ; void g ( ) { } } ;",
    "template < int N > __global__ std :: enable_if_t < ( N > 0 ) && A < N > :: b > @ ( ) { }",
    "S :: @ ( ) : a { 1 } , b ( 2 ) { }",
    "auto @ ( ) -> std :: pair < int , int > { return { 1 , 2 } ; }",
    'const char * @ [ 2 ] = { R"x(})";)x" , "//" } ;',
    "auto @ = [ ] ( int a ) { return a ; } ;",
    "typedef struct { int n ; } @ ;",
    "using @ = A < B , 2 > ;",
    'extern "C" void @ ( int ) ;',
]
GAPS = [" ", "\n", " /* }; ' */ ", ' // { "\n', " \\\n", "\n#define UNUSED } \\\n ;\n"]


@pytest.mark.parametrize("seed", range(3))
def test_declarations_are_found_in_any_order_and_layout(seed):
    rng = random.Random(seed)
    forms = [rng.choice(FORMS).replace("@", f"name{index}") for index in range(100)]
    scopes = ["%s", "namespace a :: b { %s }", "inline namespace { %s }", 'extern "C" { %s }']
    spaced = " ".join(rng.choice(scopes) % form for form in forms)
    words = [token.text for token in expand(tokenize("".join(w + rng.choice(GAPS) for w in spaced.split())))]
    found = declarations(words)
    assert ["".join(words[index] for index in item.span) for item in found] == [
        f.replace(" ", "") for f in forms
    ]
    assert [item.names for item in found] == [{f"name{index}"} for index in range(100)]


def test_malformed_code_is_split_without_overlap():
    rng = random.Random(0)
    pieces = [
        *" ".join(FORMS).split(),
        "namespace",
        "operator",
        "enum",
        "M",
        "\n#define M(a, ...) a ## M(\n",
        "/*",
    ]
    for _ in range(1000):
        words = [token.text for token in expand(tokenize(" ".join(rng.choices(pieces, k=rng.randrange(40)))))]
        indices = [index for item in declarations(words) for index in item.span]
        assert indices == sorted(set(indices) & set(range(len(words))))
