"""Where code is checked when there is no card."""

import textwrap

import pytest
import torch

import opbench
from opbench.store import ranking
from opbench.targets.gpu_code import Sign, sign_of
from opbench.virtual import activation

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine without a GPU")

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def scale(x, y, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, factor * tl.load(x + i, i < n), i < n)

def launch(x, factor=2.0, y=None, block=64):
    y = torch.empty_like(x) if y is None else y
    scale[(triton.cdiv(len(x), 64),)](x, y, len(x), factor, block)
    return y

def inputs(dtype, device, n=100):
    return (torch.randn(n, dtype=dtype, device=device),)

def reference(x):
    return 2 * x

dtypes, backward = [torch.float32], False
"""
IGNORES_DEVICE = "def inputs(dtype, device, n=100): return (torch.randn(n, dtype=dtype),)\n"
ON_GPU, ON_CPU, EMULATED_ON_CPU = ("cuda", "emulated"), ("cpu", "native"), ("cpu", "emulated")


@pytest.fixture(scope="module", autouse=True)
def _imported_once():
    import triton  # noqa: F401 - forked workers then have it


@pytest.fixture
def target(tmp_path):
    def write(code):
        (tmp_path / "mine.py").write_text(KERNEL + textwrap.dedent(code))
        return tmp_path / "mine.py"

    return write


def outcomes(report, backend="candidate"):
    rows = report.frame[report.frame.backend == backend]
    return {(row.device, row.mode): row.status for row in rows.itertuples()}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def candidate(x):\n assert x.is_cuda\n return launch(x)", {ON_GPU: "ok"}),
        ("def candidate(x): return 2 * x.cuda()", {ON_GPU: "ok"}),
        ("def candidate(x): return x + x", {ON_CPU: "ok"}),
        ("def candidate(x): return torch.from_numpy(2 * x.numpy())", {ON_CPU: "ok"}),
        ("def candidate(x): return launch(x, 3.0) if x.is_cuda else 2 * x", {ON_CPU: "ok", ON_GPU: "wrong"}),
        ("def candidate(x): return launch(x) if x.is_cuda else 3 * x", {ON_CPU: "wrong", ON_GPU: "ok"}),
        (
            "PATHS = {'cpu': reference, 'cuda': lambda x: launch(x, block=3)}\n"
            "def candidate(x): return PATHS[x.device.type](x)",
            {ON_CPU: "ok", ON_GPU: "error"},
        ),
        (
            "candidate = (lambda x: launch(x, 3.0)) if torch.cuda.is_available() else reference",
            {ON_CPU: "ok", ON_GPU: "wrong"},
        ),
        ("torch.cuda.set_device(0)\ncandidate = launch", {ON_GPU: "ok"}),
        (
            IGNORES_DEVICE + "def candidate(x): return scale[(1,)](x) if x.is_cuda else 2 * x",
            {ON_CPU: "ok", ON_GPU: "error"},
        ),
        (
            "tuned = triton.autotune([triton.Config({'BLOCK': b}) for b in (128, 256)], ['n'])(scale)\n"
            "def candidate(x):\n y = x.clone()\n tuned[(1,)](y, y, len(y), 2.0)\n return y",
            {ON_GPU: "wrong"},  # its trial launch doubles y once more
        ),
        ("triton.runtime.driver.active.get_current_target()\ncandidate = launch", {ON_GPU: "ok"}),
        ("def candidate(x): return launch(x, y=torch.empty(len(x)))", {ON_GPU: "error"}),
        (IGNORES_DEVICE + "def candidate(x):\n assert x.is_cuda\n return launch(x)", {ON_GPU: "ok"}),
        (
            IGNORES_DEVICE + "def candidate(x): return launch(x, y=torch.empty(len(x)))",
            {EMULATED_ON_CPU: "ok"},
        ),
    ],
)
def test_a_candidate_is_checked_where_its_code_runs(target, code, expected):
    assert outcomes(opbench.check(target(code), only="base")) == expected


@pytest.mark.parametrize("call", ["launch", "TABLE['fast']"])
def test_a_kernel_for_long_inputs_alone_is_still_reached(target, call):
    file = target(f"""
        TABLE = dict(fast=launch)
        def candidate(x): return {call}(x, 3.0) if x.is_cuda and len(x) > 500 else 2 * x
    """)
    report = opbench.check(file, only="base", shapes={"n": 1000})
    assert outcomes(report) == {ON_CPU: "ok", ON_GPU: "wrong"}
    assert "--device virtual" in report.failures.reproduce.iloc[0]


def test_a_cuda_operator_for_one_dtype_is_found(target):
    file = target("""
        operator = torch.library.custom_op("mine::double", lambda x: launch(x, 3.0), mutates_args=(),
                                           device_types="cuda", schema="(Tensor x) -> Tensor")
        def candidate(x): return torch.ops.mine.double(x) if x.is_cuda and x.itemsize == 2 else 2 * x
        dtypes = [torch.float32, torch.float16]
    """)
    assert opbench.check(file, only="base").failures["dtype"].tolist() == ["float16"]


def test_a_pass_with_no_launch_says_so_and_its_timing_is_flagged(target):
    file = target("""
        def candidate(x):
            return launch(x) if x.is_cuda and torch.cuda.get_device_capability() >= (9, 0) else 2 * x
    """)
    headline = opbench.check(file, only="base").summary().splitlines()[0]
    assert "No GPU kernel was launched by mine/candidate" in headline
    assert "cpu_path" in opbench.bench(file, budget=0.01).frame.set_index("backend")["flags"]["candidate"]
    assert "No GPU kernel" not in opbench.check(target("candidate = launch"), only="base").summary()


def test_a_cpu_path_alone_is_no_pass(target):
    file = target("""
        def reference(x): return torch.from_numpy(2 * x.numpy())
        def candidate(x): return launch(x, 3.0) if x.is_cuda else 2 * x
    """)
    report = opbench.check(file, only="base")
    assert report.summary().startswith("NOT CHECKED: nothing ran on the GPU") and not report.ok
    assert ranking.unchecked_ops(report.frame) == ["mine"]


def test_a_reference_that_needs_the_cpu_keeps_the_kernel_there_and_says_so(target):
    file = target("TWOS = torch.full((100,), 2.0)\ndef reference(x): return TWOS * x\ncandidate = launch")
    report = opbench.check(file, only="base")
    assert outcomes(report) == {EMULATED_ON_CPU: "ok"}
    assert "checked on CPU tensors" in report.summary() and "same device" in report.summary()


def test_a_factory_that_insists_on_cuda_is_checked_and_never_timed(target):
    file = target(
        "def inputs(dtype, device, n=9): return (torch.ones(n, device='cuda'),)\ncandidate = launch"
    )
    report = opbench.check(file, only="base")
    assert outcomes(report) == outcomes(report, "pytorch") == {ON_GPU: "ok"}
    assert set(opbench.bench(file).frame["status"]) == {"skipped"}


def test_cpu_backends_are_timed_beside_gpu_code(target):
    file = target("""
        import opbench
        double = opbench.op(inputs=inputs, dtypes=dtypes, name="double")(reference)
        double.register("plain")(lambda x: x + x)

        @double.register("guarded")
        def _(x):
            assert x.is_cuda
            return launch(x)

        if torch.cuda.is_available():
            double.register("conditional")(lambda x: launch(x))
    """)
    report = opbench.check(file, only="base")
    assert [outcomes(report, name) for name in ("plain", "guarded", "conditional")] == [
        {place: "ok"} for place in (ON_CPU, ON_GPU, ON_GPU)
    ]
    timed = opbench.bench(file, budget=0.01).frame.set_index("backend")["status"].to_dict()
    assert timed == {"plain": "ok", "guarded": "skipped", "conditional": "skipped", "pytorch": "ok"}
    assert not opbench.status(file).set_index("backend")["available"]["conditional"]


def test_a_limit_of_the_virtual_gpu_is_a_skip(target):
    report = opbench.check(
        target("def candidate(x): return 2 * x.to_sparse().to_dense()"), device="virtual", only="base"
    )
    assert outcomes(report) == {ON_GPU: "skipped"} and not report.ok
    assert "not supported on the virtual GPU" in report.summary()


def test_a_fork_gets_it_after_the_parent_has_used_autograd_and_asked_for_backends():
    torch.ones(1, requires_grad=True).sum().backward()
    assert "triton" not in opbench.ops.rmsnorm.available_backends()
    report = opbench.check("rmsnorm", backends="triton", dtypes="float32", only="gradient.all")
    assert outcomes(report, "triton") == {ON_GPU: "ok"}
    assert set(report.frame.device_name) == {"opbench virtual GPU (sm_89)"}
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("device", ["auto", "virtual"])
def test_where_it_cannot_be_built_kernels_run_on_cpu_tensors(target, monkeypatch, device):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name in ("library", "why_unavailable"):
        monkeypatch.setattr(activation, name, getattr(activation, name).__wrapped__)
    report = opbench.check(target("candidate = launch"), device=device, only="base")
    assert outcomes(report) == {EMULATED_ON_CPU: "ok"}
    assert "the virtual GPU is unavailable: CXX names no-such-compiler" in report.summary()


def test_signs_are_followed_through_classes_and_decorators(target):
    file = target("""
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return launch(x)

        class Layer(torch.nn.Module):
            @torch.no_grad()
            def forward(self, x): return Double.apply(x)

        def lazily(x):
            from vendor import kernel
            return kernel(x)
    """)
    exec(compile(file.read_text(), file, "exec"), names := {"__name__": "mine"})
    signs = [
        sign_of(each)
        for each in (names["Double"].apply, names["Layer"](), names["lazily"], names["reference"])
    ]
    assert signs == [Sign.KERNEL, Sign.KERNEL, Sign.POSSIBLE, Sign.NONE]
