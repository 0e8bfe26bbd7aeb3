import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import uuid

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench import executors, ops
from opbench.executors import Executor

X = torch.ones(3)


def named_op():
    return opbench.op(name="which")(lambda x: "pytorch")


def executor_for(*proxies, name=None, **options):
    """A registered executor whose kernels answer with its name."""
    executor = Executor(name or f"e{uuid.uuid4().hex[:6]}", version="1.0")
    for proxy in proxies:
        executor.implement(proxy, **options)(lambda x: executor.name)
    return executors.register(executor)


def test_an_executor_serves_its_ops_once_it_is_listed():
    first, second = named_op(), named_op()
    mine = executor_for(first, name="mine_for_two")
    mine.implement(second)(lambda x: "added later")
    assert executors.get("mine_for_two") is mine and mine in executors.registered()
    assert first(X) == "pytorch" and "neither" in first.explain(X)["mine_for_two"]
    assert first.call_with_backend("mine_for_two", X) == "mine_for_two"
    executors.defaults.add(mine)
    assert (first(X), second(X), first.backend) == ("mine_for_two", "added later", "mine_for_two")
    assert repr(mine) == "<executor mine_for_two 1.0: which, which>"


def test_deregistering_removes_it_and_registering_brings_it_back():
    proxy = named_op()
    mine = executor_for(proxy)
    executors.defaults.add(mine)
    assert proxy(X) == mine.name
    assert executors.deregister(mine.name) is mine
    assert (proxy(X), list(proxy.backends), mine.ops) == ("pytorch", ["pytorch"], [proxy])
    assert mine.name not in executors.defaults.names
    executors.always.add(executors.register(mine))
    assert proxy(X) == mine.name


def test_unknown_and_duplicate_names():
    proxy = named_op()
    first = executor_for(proxy, name="twice")
    with pytest.raises(ValueError, match=r"no executor is named 'ccp'\. Known: .*cpp.*twice"):
        executors.get("ccp")
    with pytest.raises(ValueError, match="'twice' is already registered"):
        executors.register(Executor("twice"))
    with pytest.raises(ValueError, match="not registered"):
        executors.defaults.add(Executor("twice"))
    with pytest.raises(ValueError, match="cannot be deregistered"):
        executors.deregister("pytorch")
    executors.defaults.add(first)
    second = Executor("twice", version="2")
    second.implement(proxy)(lambda x: "the second")
    executors.register(second, replace=True)
    assert proxy(X) == "the second"


def test_the_built_in_backends_are_executors():
    assert executors.defaults.names[:4] == ["external_accel", "cuda_inline", "triton", "cpp"]
    assert executors.always.names == ["pytorch"]
    assert ops.rmsnorm in executors.get("cpp").ops and ops.rope in executors.get("cpp").ops
    assert executors.get("pytorch").version == torch.__version__


def test_names_given_to_register_keep_each_ops_own_order():
    first, second = named_op(), named_op()
    for proxy, names in ((first, ["one", "other"]), (second, ["other", "one"])):
        for name in names:
            proxy.register(name)(lambda x, name=name: name)
    assert (first(X), second(X)) == ("one", "other")
    executors.defaults.remove("one")
    assert first(X) == "other"
    executors.defaults.set([])
    assert first(X) == "pytorch"
    with pytest.raises(ValueError, match="not in this list"):
        executors.defaults.remove("one")


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "set"]), st.booleans(), st.integers(0, 2))))
def test_dispatch_follows_every_change_of_the_lists(changes):
    proxy = named_op()
    names = [executor_for(proxy).name for _ in range(3)]
    models = {True: [], False: ["pytorch"]}
    executors.defaults.set([])
    executors.always.set("pytorch")
    for action, on_defaults, index in changes:
        real, model, name = (
            executors.defaults if on_defaults else executors.always,
            models[on_defaults],
            names[index],
        )
        if action == "set":
            model[:] = [*names[index:], "pytorch"]
            real.set(model)
        elif action == "add":
            model[:] = [name, *(other for other in model if other != name)]
            real.add(name)
        elif name in model:
            model.remove(name)
            real.remove(name)
        assert [executor.name for executor in real] == model
        assert proxy(X) == proxy(X) == proxy.explain(X).chosen == (models[True] + models[False])[0]


def test_with_no_reference_in_the_always_list_a_declined_call_raises():
    proxy = named_op()
    executors.defaults.add(executor_for(proxy, checker=lambda x: "too short"))
    executors.always.remove("pytorch")
    with pytest.raises(RuntimeError, match=r"(?s)no executor serves this call of which.*too short"):
        proxy(X)


def test_merge_keeps_first_appearances():
    merged = executors.merge(["cpp", "triton"], executors.get("cpp"), executors.always, "triton")
    assert [executor.name for executor in merged] == ["cpp", "triton", "pytorch"]


def test_a_block_pins_the_order_and_restores_it():
    proxy = named_op()
    proxy.register("usual")(lambda x: "usual")
    proxy.register("on_request", automatic=False)(lambda x: "on_request")
    with pytest.raises(KeyError), executors.use("on_request"):
        assert proxy(X) == "on_request"
        with executors.use("cpp"):
            assert proxy(X) == "pytorch" and "this block" in proxy.explain(X)["usual"]
        assert proxy(X) == "on_request"
        raise KeyError
    assert proxy(X) == "usual"


def test_blocks_do_not_leak_between_threads_or_tasks(race):
    proxy, inside = named_op(), threading.Barrier(32)
    names = [executor_for(proxy).name for _ in range(4)]

    def work(index):
        with executors.use(names[index % 4]):
            inside.wait()
            return {proxy(X) for _ in range(200)}

    assert race(work) == [{names[index % 4]} for index in range(32)]

    async def task(name):
        with executors.use(name):
            await asyncio.sleep(0)
            return proxy(X)

    async def together():
        return await asyncio.gather(*map(task, names))

    assert asyncio.run(together()) == names


def test_each_call_spends_one_unit_of_fuel(race):
    proxy = named_op()
    mine = executor_for(proxy)
    executors.defaults.add(mine)
    assert (mine.fuel, proxy(X)) == (None, mine.name)
    mine.fuel = 50
    proxy.explain(X)
    served = [answer for answers in race(lambda _: [proxy(X) for _ in range(4)]) for answer in answers]
    assert (served.count(mine.name), mine.fuel) == (50, 0)
    assert "out of fuel" in proxy.explain(X)[mine.name]
    mine.fuel = None
    assert proxy(X) == mine.name
    with pytest.raises(ValueError, match="fuel is a count"):
        mine.fuel = -1


def test_an_own_operator_by_a_meta_function():
    mine = executors.register(Executor("with_operators"))

    @mine.operator(meta=lambda x: x.new_empty(x.shape[:-1]), checker=lambda x: x.ndim == 2 or "needs rows")
    def row_sums(x):
        return torch.from_numpy(x.numpy().sum(-1))

    assert mine.operators == {"row_sums": row_sums}
    with executors.use("cpp"):
        assert row_sums(torch.ones(2, 3)).tolist() == [3, 3]
    shaped = row_sums(torch.empty(5, 7, device="meta"))
    assert (shaped.shape, shaped.device.type) == ((5,), "meta")
    with pytest.raises(RuntimeError, match=r"no reference.*needs rows"):
        row_sums(X)
    with pytest.raises(TypeError, match="exactly one of"):
        mine.operator()


def test_an_own_operator_like_another_takes_its_shapes_and_not_its_values():
    mine = executors.register(Executor("with_likeness"))

    @mine.operator(like=ops.silu_and_mul)
    def relu_and_mul(gate, up=None):
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        return gate.relu() * up

    assert relu_and_mul(torch.tensor([2.0, 3.0])).tolist() == [6]
    assert relu_and_mul(torch.empty(4, 10, device="meta")).shape == (4, 5)
    executors.deregister(mine)
    with pytest.raises(RuntimeError, match="not registered"):
        relu_and_mul(torch.ones(2))


def test_one_call_makes_a_single_op_executor():
    proxy = named_op()
    assert executors.single_op("solo", proxy, lambda x: "solo", version="3").version == "3"
    assert proxy(X) == "solo"
    halves = executors.single_op("halves", F.relu, lambda x, inplace=False: x / 2)
    with opbench.replacing(*halves.ops):
        assert torch.nn.ReLU()(X).tolist() == [0.5] * 3


PLUGIN = """
import time
from opbench import executors, ops

time.sleep(0.2)
EXECUTOR = executors.register(executors.Executor("vendor", version="7"))
EXECUTOR.implement(ops.silu_and_mul)(lambda gate, up=None: "vendor")
executors.defaults.add(EXECUTOR)

def quiet():
    return executors.Executor("quiet")
"""
USES_PLUGINS = """
    import threading, warnings, torch
    from concurrent.futures import ThreadPoolExecutor
    from opbench import executors, ops

    start = threading.Barrier(32)
    def call(_):
        start.wait()
        return ops.silu_and_mul(torch.ones(2))
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(32) as pool:
        print(set(pool.map(call, range(32))), executors.get("quiet").name)
    print(*(warning.message for warning in caught))
    try:
        executors.get("broken")
    except ValueError as error:
        print(error)
"""


def test_entry_points_load_once_under_threads_and_a_broken_one_is_left_out(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[opbench.executors]\nvendor = plugin:EXECUTOR\nquiet = plugin:quiet\nbroken = absent:EXECUTOR\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", textwrap.dedent(USES_PLUGINS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    served, warned, refused = done.stdout.splitlines()
    assert served == "{'vendor'} quiet"
    assert warned.count("is left out") == 1 and "No module named 'absent'" in refused
