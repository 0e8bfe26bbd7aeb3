"""What the virtual GPU shares with a card. On a machine that has one, these test that claim."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

pytestmark = pytest.mark.gpu
SLEEP_CYCLES = 100_000_000


@triton.jit
def add_one(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) + 1, i < n)


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def test_tensors_are_plain_aligned_and_counted():
    before = torch.cuda.memory_allocated()
    x = ones(1000).sin()
    assert type(x) is torch.Tensor and x.device == x[3:].untyped_storage().device == torch.device("cuda", 0)
    assert x.data_ptr() % 512 == 0
    assert torch.cuda.memory_allocated() - before == 4096
    del x
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ones(2) + torch.ones(2), "same device"),
        (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
        (lambda: torch.ones(()).add_(ones(())), "same device"),
        (lambda: torch.ones(2)[ones(1, dtype=torch.long)], "same device"),
        (lambda: ones(2).numpy(), "can't convert cuda:0"),
        (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
        (lambda: add_one[(1,)](ones(2), torch.ones(2), 2, 2), "cpu tensor"),
        (lambda: torch.empty(1 << 50, device="cuda"), "out of memory"),
    ],
)
def test_it_refuses(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


def test_cpu_scalars_and_indices_may_join():
    assert (ones(3) * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_a_custom_operator_needs_a_cuda_kernel():
    @torch.library.custom_op("virtual_tests::on_cpu", mutates_args=(), device_types="cpu")
    def on_cpu(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with pytest.raises(NotImplementedError, match="CUDA"):
        on_cpu(ones(2))


def test_outputs_grow_and_views_follow():
    out = ones(1)
    view = out[:1]
    torch.arange(5.0, out=out.resize_(0))
    assert out.tolist() == [0, 1, 2, 3, 4] and view.data_ptr() == out.data_ptr()
    out.untyped_storage().resize_(0)
    assert view.untyped_storage().nbytes() == 0


def test_copies_stay_on_the_device():
    x, file = torch.arange(4.0, device="cuda"), io.BytesIO()
    torch.save(x, file)
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(io.BytesIO(file.getvalue()))):
        assert other.is_cuda and other.data_ptr() != x.data_ptr() and other.tolist() == [0, 1, 2, 3]
    assert torch.ones(2).pin_memory().is_pinned() and not torch.ones(2).is_pinned()


def test_backward_runs_on_the_device_thread():
    x, threads = ones(2, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3] and threads != [threading.current_thread()]


def test_it_has_a_generator_of_its_own():
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        state = torch.get_rng_state()
        draws.append(F.dropout(torch.rand(64, device="cuda")))
        assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(*draws)
    torch.manual_seed(1)
    assert not torch.equal(torch.rand(64, device="cuda").cpu(), torch.rand(64))


def test_half_precision_is_summed_in_float32():
    x, upstream = torch.randn(2, 4096, 8, generator=torch.Generator().manual_seed(0)).half() - 2

    def gradient(device, dtype):
        weight = torch.ones(8, device=device, dtype=dtype, requires_grad=True)
        out = F.layer_norm(x.to(device, dtype), (8,), weight)
        return torch.autograd.grad(out, weight, upstream.to(device, dtype))[0].double().cpu()

    torch.testing.assert_close(gradient("cuda", torch.half), gradient("cpu", torch.double), rtol=1e-3, atol=0)


def test_a_matmul_can_give_float32_from_half_precision():
    a, b = torch.full((2, 8), 257.0, device="cuda").half(), torch.full((8, 2), 257.0, device="cuda").half()
    assert torch.mm(a, b, out_dtype=torch.float32).tolist() == [[8 * 257**2] * 2] * 2
    total = ones(2, 2)
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    assert total[0, 0].item() == 8 * 257**2 + 1


def test_recurrent_layers_train_on_packed_sequences():
    layer, x = torch.nn.LSTM(2, 3), torch.linspace(0, 1, 16).view(4, 2, 2)
    gradients = []
    for device in ("cpu", "cuda"):
        out = layer.to(device)(torch.nn.utils.rnn.pack_padded_sequence(x.to(device), [4, 2]))[0].data
        assert out.device.type == device
        gradients.append(torch.autograd.grad(out.sum(), layer.weight_ih_l0)[0].cpu())
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


def test_autocast_widens_softmax():
    x = ones(4, 4, requires_grad=True)
    with torch.autocast("cuda"):
        product = x @ x
        out = product.softmax(-1)
    out.sum().backward()
    assert (product.dtype, out.dtype, out[0, 0].item()) == (torch.half, torch.float, 0.25)


@pytest.mark.parametrize("waits", [False, True])
def test_another_stream_sees_a_write_only_after_waiting_for_it(waits):
    x, y, side = ones(4), ones(4), torch.cuda.Stream()
    add_one[(1,)](x, y, 4, 4)
    x.clone().fill_(0)  # loading a kernel waits for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        x.fill_(5)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    add_one[(1,)](x, y, 4, 4)
    seen = x.clone()
    torch.cuda.synchronize()
    assert (seen[0].item(), y[0].item(), x[0].item()) == ((5, 6, 5) if waits else (1, 2, 5))


def test_an_event_passes_when_its_stream_gets_there():
    event = torch.cuda.Event()
    torch.cuda._sleep(SLEEP_CYCLES)
    event.record()
    assert not event.query()
    event.synchronize()
    assert event.query()


def test_a_graph_runs_at_its_replays_and_not_at_its_capture():
    x, y, graph = ones(4), ones(4), torch.cuda.CUDAGraph()
    add_one[(1,)](x, y.clone(), 4, 4)
    with torch.cuda.graph(graph):
        x.mul_(2)
        add_one[(1,)](x, y, 4, 4)
        total = y.sum()
    assert x.tolist() == y.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert (x[0].item(), total.item()) == (4, 20)


def test_waits_can_be_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert ones(2).add(1).is_cuda
        with pytest.raises(RuntimeError, match="synchronizing"):
            ones(2).nonzero()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_launch_returns_a_handle_that_launches_again():
    x, y = ones(100), ones(100)
    handle = add_one[(2,)](x, y, 100, 64)
    handle[(2, 1, 1)](y, x, 100, 64)
    assert x.tolist() == [3] * 100
    assert "st.global" in handle.asm["ptx"] and 0 < handle.n_regs < 64 and handle.metadata.num_warps == 4


def test_a_warmed_up_kernel_has_not_run():
    x, y = ones(8), ones(8)
    handle = add_one.warmup(x, y, 8, BLOCK=8, grid=(1,))
    assert y.sum().item() == 8
    handle[(1, 1, 1)](x, y, 8, 8)
    assert y.sum().item() == 16


def test_triton_rejects_what_its_interpreter_would_take():
    with pytest.raises(triton.CompilationError, match="power of 2"):
        add_one[(1,)](ones(3), ones(3), 3, 3)


def test_torch_and_triton_describe_one_card():
    driver, card = triton.runtime.driver.active, torch.cuda.get_device_properties(0)
    assert driver.get_current_target().arch == 10 * card.major + card.minor
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == card.multi_processor_count
    assert driver.get_active_torch_device() == ones(1).device
    assert torch.accelerator.current_accelerator().type == "cuda"
