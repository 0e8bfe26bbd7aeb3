import copy
import pickle
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.executors import Descriptor, LazyRunner

X = torch.arange(3.0)


def scale_op(**options):
    def inputs(dtype, device, size=8):
        return torch.randn(size, dtype=dtype, device=device), torch.randn(size, dtype=dtype, device=device)

    @opbench.op(inputs=inputs, **options)
    def scale(x, weight, shift=0.5):
        return x * weight + shift

    return scale


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, weight: 0, "it lacks 'shift'"),
        (lambda weight, x, shift=0.5: 0, "'weight' stands where the op has 'x'"),
        (lambda x, weight, shift=0.25: 0, "the default of 'shift' is 0.25, not 0.5"),
        (lambda x, weight, shift, block: 0, "missing a required argument: 'block'"),
        (3, "must be callable"),
    ],
)
def test_signatures_are_checked_at_registration(function, cause):
    proxy = scale_op()
    with pytest.raises(TypeError, match=f"backend 'mine' of scale .*{cause}"):
        proxy.register("mine")(function)
    for role in ("checker", "transform"):
        with pytest.raises(TypeError, match=f"the {role} of backend 'mine' of scale .*{cause}"):
            proxy.register("mine", **{role: function})(lambda *args, **kwargs: 0)
    assert list(proxy.backends) == ["pytorch"]
    proxy.register_lazy("late", lambda: function)
    assert cause in proxy.explain(X, X)["late"]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, weight, shift=0.5, block=64: (x, weight, shift),
        lambda a, b, c: (a, b, c),
        lambda x, weight, *, shift: (x, weight, shift),
        lambda *args: args,
        lambda x, weight, **rest: (x, weight, rest["shift"]),
    ],
)
def test_an_accepted_kernel_takes_every_spelling_of_a_call(kernel):
    proxy = scale_op()
    proxy.register("mine")(kernel)
    assert proxy(1, 2) == proxy(1, 2, 0.5) == proxy(weight=2, x=1) == (1, 2, 0.5)
    assert proxy(1, 2, shift=3) == (1, 2, 3)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="no option 'checks'; there are: checker"):
        scale_op().register("mine", checks=True)(lambda *args: 0)


def test_a_transform_adapts_the_arguments():
    proxy = scale_op()
    proxy.register("vendor", transform=lambda x, weight, shift: (x.new_tensor(shift), x, weight))(
        torch.addcmul
    )
    assert proxy(X, X).tolist() == proxy(X, weight=X).tolist() == [0.5, 1.5, 4.5]
    proxy.register("vendor", transform=lambda x, weight, shift: x)(torch.addcmul)
    with pytest.raises(TypeError, match="as a tuple"):
        proxy(X, X)


def opaque(x, weight, shift=0.5):
    return (x.detach().float() * weight.detach().float() + shift).to(x.dtype)


def test_a_gradient_rule_is_used_and_validated():
    proxy = scale_op()
    proxy.register("right", gradient=lambda up, x, weight, shift: (up * weight, up * x))(opaque)
    proxy.register("swapped", gradient=lambda up, x, weight, shift: (up * x, up * weight))(opaque)
    report = opbench.check(proxy, dtypes="float32", only="gradient", isolate=False)
    assert set(report.failures.backend) == {"swapped"}
    assert "ok" in set(report.frame.query("backend == 'right'").status)


def test_a_gradient_rule_for_several_results_may_ask_for_them():
    proxy = opbench.op()(lambda x, *, power=2: (x.exp(), x**power, "text"))

    def gradient(upstream, x, *, power, result):
        return upstream[0] * result[0] + upstream[1] * power * x ** (power - 1)

    proxy.register("mine", gradient=gradient)(
        lambda x, *, power: (x.detach().exp(), x.detach() ** power, "text")
    )
    x = X.double().requires_grad_()
    assert proxy(x)[2] == "text"
    assert torch.autograd.gradcheck(lambda x: proxy(x, power=3)[:2], x)


def test_a_gradient_that_the_rule_forgets_is_an_error():
    proxy = scale_op()
    proxy.register("mine", gradient=lambda up, x, weight, shift: up * weight)(opaque)
    with pytest.raises(TypeError, match="no gradient for argument 2"):
        proxy(X, X.clone().requires_grad_()).sum().backward()
    with pytest.raises(TypeError, match="the gradient rule of backend 'mine'"):
        proxy.register("mine", gradient=lambda up: up)(opaque)


configs = st.dictionaries(
    st.text(min_size=1), st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
)


@given(st.text(), configs)
def test_a_descriptor_survives_serialisation(backend, config):
    descriptor = Descriptor(backend, config)
    twin = Descriptor.from_json(descriptor.to_json())
    assert twin == descriptor == pickle.loads(pickle.dumps(descriptor))
    assert len({descriptor, twin, Descriptor(backend, dict(reversed(config.items())))}) == 1


def test_bad_descriptors_are_refused():
    with pytest.raises(TypeError, match="not 'block' to"):
        Descriptor("triton", {"block": object()})
    with pytest.raises(ValueError, match="is not a descriptor"):
        Descriptor.from_json("[1]")


@pytest.mark.parametrize("fails", [False, True])
def test_a_runner_is_built_once_under_threads_and_a_failure_is_remembered(race, fails):
    builds = []

    def build(block):
        builds.append(block)
        time.sleep(0.05)
        if fails:
            raise OSError("no compiler")
        return lambda: block

    def use(_):
        try:
            return runner.get()()
        except RuntimeError as error:
            return str(error)

    runner = LazyRunner(Descriptor("mine", {"block": 64}), build)
    assert (runner.get_if_built(), builds) == (None, [])
    assert {*race(use), use(0)} == {"mine[block=64] is unavailable: OSError: no compiler" if fails else 64}
    assert builds == [64] and (runner.get_if_built() is None) == fails


def test_fetching_if_built_does_not_wait_and_an_interrupted_build_is_tried_again():
    started, finish, outcomes = threading.Event(), threading.Event(), [abs, KeyboardInterrupt]

    def build():
        if (outcome := outcomes.pop()) is KeyboardInterrupt:
            raise outcome
        started.set()
        finish.wait()
        return outcome

    runner = LazyRunner(Descriptor("mine"), build)
    with pytest.raises(KeyboardInterrupt):
        runner.get()
    (thread := threading.Thread(target=runner.get)).start()
    started.wait()
    assert runner.get_if_built() is None
    finish.set()
    thread.join()
    assert runner.get_if_built() is abs
    assert LazyRunner.ready(Descriptor("made"), len).get_if_built() is len


def test_each_launch_configuration_is_a_backend_that_dispatch_leaves_to_tuning():
    builds, proxy = [], scale_op()

    def build(block=32):
        builds.append(block)
        return lambda x, weight, shift: block

    proxy.register_lazy("mine", build, configs=[{"block": 64}, {"block": 128}])
    assert list(proxy.backends) == ["mine", "mine[block=64]", "mine[block=128]", "pytorch"]
    assert (proxy(X, X), builds) == (32, [32])
    assert proxy.runner(Descriptor("mine", {"block": 128})).get()(X, X) == 128
    assert copy.deepcopy(proxy).call_with_backend("mine[block=64]", X, X) == 64
    proxy.register("mine")(opaque)
    assert list(proxy.backends) == ["mine", "pytorch"]
    with pytest.raises(TypeError, match=r"cannot take \{'warps': 4\}"):
        proxy.register_lazy("mine", build, configs=[{"warps": 4}])
