"""`device` as a list."""

import gc
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fe_slicing as fs
from tests.device.support import DEVICE, DEVICES, convolution, measuring, needs_two, room_for, simulated_only

pytestmark = needs_two
X = np.random.default_rng(0).normal(size=(2, 2, 61, 45))
WINDOWS = fs.SlidingSlicer((-1, -1, 16, 12), overlap=0.5, unslice_mode="gaussian")


def noted(model):
    """The rows that each device got. A copy of the model keeps the hook."""
    rows = Counter()
    model.register_forward_pre_hook(lambda _, inputs: rows.update({str(inputs[0].device): len(inputs[0])}))
    return rows


def is_even(rows):
    return set(rows) == set(DEVICES) and max(rows.values()) <= 1.25 * min(rows.values())


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fe_slicing")]


@pytest.mark.parametrize("options", [{}, {"slices_per_call": 3}, {"workers": 2}, {"memory": "1MB"}])
@pytest.mark.parametrize(
    "slicer",
    [
        WINDOWS,
        fs.SlidingSlicer((-1, -1, 16, 12), 7, finish=lambda scores: scores.argmax(1, True)),
        fs.HaloSlicer((-1, -1, 8, 8), 1),
        fs.NestedSlicer(WINDOWS, fs.FlipSlicer(2)),
        [fs.ConcatSlicer(1, axis=2, unslice=()), fs.MeanUnslicer(0)],
    ],
)
def test_two_devices_share_the_pieces_and_give_one_devices_bits(slicer, options):
    model, options = convolution().float(), {"join": "concat", **options}
    rows = noted(model)
    result = fs.sliced(model, slicer, device=DEVICES, **options)(X)
    assert is_even(rows)
    assert model.weight.is_cpu
    np.testing.assert_array_equal(result, fs.sliced(model.to(DEVICE), slicer, **options)(X), strict=True)


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_store_and_lazy(tmp_path, name):
    model = convolution().float().to(DEVICE)
    expected, rows = fs.sliced(model, WINDOWS).store(tmp_path / "one.npy", X), noted(model)
    tiled = fs.sliced(model, WINDOWS, device=DEVICES)
    np.testing.assert_array_equal(tiled.store(tmp_path / name, X)[...], expected, strict=True)
    assert is_even(rows)
    assert rows.total() == 2 * len(tiled.plan(X))
    np.testing.assert_array_equal(np.asarray(tiled.lazy(X)), expected, strict=True)


@simulated_only
def test_the_input_goes_up_once_and_the_host_does_not_wait_for_each_piece():
    tiled = fs.sliced(convolution().to(DEVICE), fs.HaloSlicer((-1, -1, 8, 8), 2), device=DEVICES)
    tiled(X)
    with measuring() as cost:
        tiled(X)
    assert X.nbytes <= cost.up < X.nbytes + 100  # The indices of the padding go up too.
    assert len(cost.stalls) <= len(DEVICES)


@pytest.mark.parametrize("home", DEVICES)
def test_an_inferer_follows_the_weights_and_answers_where_the_input_is(home):
    model, inferer, x = convolution(), fs.Inferer(WINDOWS, device=DEVICES), torch.tensor(X)
    for _ in range(2):
        result = inferer(x.to(home), model)
        assert result.device == torch.device(home)
        torch.testing.assert_close(result.cpu(), fs.sliced(model, WINDOWS)(x))
        model.weight.data *= 2


def test_a_function_gets_all_its_arguments_on_each_device_in_one_thread():
    threads = set()

    def fn(piece, gain, origin):
        threads.add((str(piece.device), str(torch.empty(0, device=piece.device.type).device), threading.get_ident()))
        return {"scaled": piece * gain, "rows": piece * 0 + origin[0, 2]}

    x, gain = torch.tensor(X), torch.arange(2.0).view(2, 1, 1)
    result = fs.sliced(fn, WINDOWS, device=DEVICES, origin="origin")(x, gain=gain)
    assert sorted(own[:2] for own in threads) == [(device, device) for device in DEVICES]
    assert len({own[2] for own in threads} - {threading.get_ident()}) == 2
    torch.testing.assert_close(result, fs.sliced(fn, WINDOWS, origin="origin")(x, gain=gain))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = convolution(2, 2), nn.utils.parametrizations.weight_norm(convolution(2, 2))
        self.listed, self.step, self.seen = [self.first], self.decode, {}
        self.first.register_forward_hook(lambda module, inputs, output: self.seen.update(first=output))
        self.register_buffer("gain", torch.full((2, 1, 1), 0.5, dtype=torch.float64))

    def decode(self, x):
        self.listed[0](x)
        return self.second(self.seen["first"]) * self.gain

    def forward(self, x):
        return self.step(x)


@pytest.mark.parametrize("form", [lambda model: model, lambda model: model.decode, nn.DataParallel])
def test_a_copy_refers_to_its_own_parts(form):
    model, x = fs.build(lambda: Awkward().eval(), "adam"), torch.tensor(X)
    expected = fs.sliced(model, WINDOWS)(x)
    torch.testing.assert_close(fs.sliced(form(model), WINDOWS, device=DEVICES)(x), expected)
    assert fs.sliced(form(model), fs.HaloSlicer((-1, -1, 30, 30), 2), device=DEVICES).verify(x) < 1e-12


@pytest.mark.parametrize("failing", DEVICES)
@pytest.mark.parametrize("stores", [False, True])
def test_an_error_on_one_device_ends_the_call_cleanly(failing, stores, tmp_path):
    model, calls = convolution(), []

    def fail(_, inputs):
        calls.append(str(inputs[0].device))
        if calls[-1] == failing and calls.count(failing) == 5:
            raise RuntimeError("device-side assert triggered")

    model.register_forward_pre_hook(fail)
    tiled, before = fs.sliced(model, WINDOWS, device=DEVICES), list(map(torch.cuda.memory_allocated, DEVICES))
    run = (lambda: tiled.store(tmp_path / "out.npy", X, resume=True)) if stores else lambda: tiled(X)
    with pytest.raises(RuntimeError, match=f"(?s)device-side assert.*ran on {failing}.*raised on piece"):
        run()
    gc.collect()
    assert len(calls) < 16
    assert not worker_threads()
    assert not (tmp_path / "out.npy").exists()
    assert all(torch.cuda.memory_allocated(own) <= held for own, held in zip(DEVICES, before, strict=True))
    np.testing.assert_allclose(run(), fs.sliced(convolution(), WINDOWS)(X), atol=1e-12)


@simulated_only
def test_auto_finds_a_size_that_both_devices_take():
    x, model = np.random.default_rng(0).normal(size=(1, 2, 128, 128)), convolution(2, 8)
    with room_for(900_000):
        result = fs.sliced(model, WINDOWS, device=DEVICES, slices_per_call="auto")(x)
    np.testing.assert_allclose(result, fs.sliced(model, WINDOWS)(x), atol=1e-12)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.total.mul_(0.5).add_(x.mean() / 100)
        return x + self.total


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.sliced(Running(), WINDOWS, device=DEVICES)(X), "keeps state"),
        (lambda: fs.sliced(nn.BatchNorm2d(2), WINDOWS, device=DEVICES)(X), "training mode"),
        (lambda: fs.sliced(nn.LazyConv2d(2, 1), WINDOWS, device=DEVICES)(X), "lazy layers"),
        (lambda: fs.sliced(convolution(), WINDOWS, device=DEVICES, gradients=True), "DistributedDataParallel"),
        (lambda: fs.sliced(convolution(), WINDOWS, device=[DEVICE, "cpu"])(X), "Leave the CPU out"),
        (lambda: fs.sliced(convolution(), WINDOWS, device=[]), "a list such as"),
        (lambda: fs.sliced(np.abs, WINDOWS, device=DEVICES)(X), "Pass the data as tensors"),
        (lambda: fs.layerwise(partial(nn.Module.__call__, convolution()), device=DEVICE)(X), "Move that model"),
        (lambda: fs.Network([], device=DEVICES), "takes one device"),
        (lambda: fs.layerwise(convolution(), device=DEVICES), "takes one device"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        make()


def test_a_device_that_is_not_there_is_named_before_the_model_runs():
    model, absent = convolution(), DEVICE.replace("0", "99")
    rows = noted(model)
    with pytest.raises((RuntimeError, AssertionError), match=absent):
        fs.sliced(model, WINDOWS, device=[DEVICE, absent])(X)
    assert not rows


def test_a_function_that_calls_a_module_is_told_why_it_fails():
    model = convolution().to(DEVICE)
    with pytest.raises(RuntimeError, match="a function that calls one is not"):
        fs.sliced(lambda x: model(x), WINDOWS, device=DEVICES)(torch.tensor(X))


def test_a_copy_takes_the_same_kernels():
    """torch multiplies a transposed input in another way if the weight needs no gradient."""
    torch.manual_seed(0)
    linear, x = nn.Linear(40, 40), torch.randn(8, 3, 40, 50)
    linear.register_forward_pre_hook(lambda _, inputs: inputs[0].transpose(-1, -2))
    result = fs.sliced(linear, fs.ConcatSlicer(2), device=DEVICES)(x)
    assert torch.equal(result, fs.sliced(linear.to(DEVICE), fs.ConcatSlicer(2))(x))


@simulated_only
def test_a_device_does_not_wait_for_the_call_that_the_other_is_making():
    clocks = []

    class Slow:
        """Each call is queued before the next piece has been read."""

        shape, dtype = X.shape, X.dtype

        def __getitem__(self, index):
            time.sleep(0.02)
            return X[index]

    model = convolution()
    model.register_forward_hook(
        lambda _, inputs, y: clocks.append((own := torch.cuda.current_stream(), own.clock.copy()))
    )
    tiled = fs.sliced(model, fs.ConcatSlicer(4, axis=2), device=DEVICES)
    tiled(X)
    clocks.clear()
    tiled(Slow())
    firsts, seconds = ([entry for entry in clocks if entry[0].index == index] for index in (0, 1))
    for (_, clock), (other, earlier) in zip(firsts[1:], seconds, strict=False):
        assert clock[other] < earlier[other]


def test_a_module_that_is_not_on_the_one_device_is_told_so():
    with pytest.raises(RuntimeError, match="Move the model there"):
        fs.sliced(convolution(), WINDOWS, device=DEVICE)(X)
