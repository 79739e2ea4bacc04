"""Results on one device, real or simulated."""

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.device.support import DEVICE, convolution

WINDOW = (-1, -1, 16, 12)


class Counting:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.cells = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.cells += self.array[index].size
        return self.array[index]


@pytest.mark.parametrize("slices_per_call", [1, 5])
@pytest.mark.parametrize(
    "kind", [np.asarray, torch.tensor, lambda x: torch.tensor(x).to(DEVICE)], ids=["np", "cpu", "cuda"]
)
@pytest.mark.parametrize(
    "slicer",
    [
        *(fs.SlidingSlicer(WINDOW, overlap=0.5, unslice_mode=rule) for rule in ("gaussian", "sum", "max", "crop")),
        *(fs.SlidingSlicer(WINDOW, 7, pad_mode) for pad_mode in ("mirror", "constant", "partial", "drop")),
        fs.SlidingSlicer(WINDOW, 7, skip=lambda p: p[0, 0, 0, 0] > 0, fill=9, finish=lambda s: s.argmax(1, True)),
        fs.HaloSlicer(WINDOW, 1, pad_mode="edge"),
        fs.ConcatSlicer(2),
        fs.AxisSlicer(0),
        fs.NestedSlicer(fs.ConcatSlicer(2), fs.NestedSlicer(fs.SlidingSlicer(WINDOW, 7), fs.FlipSlicer(2))),
    ],
)
def test_the_device_agrees_with_the_host(slicer, kind, slices_per_call):
    x = np.random.default_rng(0).normal(size=(3, 2, 61, 45))
    result = fs.sliced(convolution().to(DEVICE), slicer, slices_per_call=slices_per_call)(kind(x))
    assert type(result) is type(kind(x))
    assert str(result.device) == str(kind(x).device)
    np.testing.assert_allclose(fs.to_number(result), fs.sliced(convolution(), slicer)(x), atol=1e-10)


def test_each_row_is_uploaded_once_and_only_a_band_stays_on_the_device():
    x = Counting(np.random.default_rng(0).normal(size=(1, 2, 8000, 256)))
    tiled = fs.sliced(convolution().to(DEVICE), fs.SlidingSlicer((-1, -1, 64, 64), overlap=0.5))
    tiled(x.array[:, :, :64])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = tiled(x)
    assert x.cells == x.array.size
    assert torch.cuda.max_memory_allocated() - before < result.nbytes / 5


def test_transfers_wait_for_a_slow_model_that_reuses_its_buffer():
    buffer = torch.empty(64, 512, device=DEVICE)

    def slow(piece):
        torch.cuda._sleep(2_000_000)
        return torch.mul(piece, 2, out=buffer)

    x = torch.randn(2048, 512)
    for slicer in (fs.ConcatSlicer(64), fs.SlidingSlicer((64, -1), overlap=0.5)):
        assert torch.equal(fs.sliced(slow, slicer, device=DEVICE)(x), 2 * x)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("pad_mode", ["cover", "mirror", "constant"])
def test_the_host_never_waits_for_the_model_while_it_makes_labels(pad_mode):
    gains = torch.tensor([-1.0, 1.0], dtype=torch.half, device=DEVICE).view(1, 2, 1, 1)
    slicer = fs.SlidingSlicer(WINDOW, 7, pad_mode, unslice_mode="gaussian", finish=lambda s: s.argmax(1, True).byte())
    tiled = fs.sliced(lambda piece: piece * gains, slicer, slices_per_call=4, device=DEVICE)
    x = torch.randn(1, 1, 61, 45).sign().half()
    tiled(x)  # A first call waits for its checks of the join and of `finish`.
    torch.cuda.set_sync_debug_mode("error")  # It lets the host wait for an event, as it does for a download.
    try:
        labels = tiled(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(labels, (x > 0).byte())


def test_auto_recovers_from_a_real_out_of_memory_error():
    def hungry(x):
        torch.empty(len(x), torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device=DEVICE)
        return x + 1

    x = torch.randn(40, 3)
    assert torch.equal(fs.sliced(hungry, fs.ConcatSlicer(1), slices_per_call="auto", device=DEVICE)(x), x + 1)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("mixed_precision", "tolerance"), [(False, 1e-6), (True, 2e-3)])
def test_micro_batches_train_as_the_whole_batch_does(mixed_precision, tolerance):
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(10, 4)), "y": rng.integers(-1, 3, 10)}

    def train(slicers, mixed):
        torch.manual_seed(0)
        net = fs.build(lambda: torch.nn.Linear(4, 3), lambda p: torch.optim.SGD(p, 0.5), mixed_precision=mixed)
        loss = fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=-1)
        ops = [fs.ModelOp(net, "x", "p"), loss, fs.UpdateOp(net, "loss", merge_grad="batch")]
        assert fs.Network(ops, slicers=slicers, device=DEVICE).transform(batch, "train")["loss"].device == torch.device(
            DEVICE
        )
        return net.weight

    pieces = [fs.ConcatSlicer(4, slice=("x", "y"), unslice="p"), fs.MeanUnslicer("loss")]
    torch.testing.assert_close(train(pieces, mixed_precision), train(None, False), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [{"workers": 3}, {"memory": "100kB"}])
@pytest.mark.parametrize("kind", [np.asarray, lambda x: torch.tensor(x).to(DEVICE)], ids=["np", "cuda"])
def test_workers_and_memory_on_the_callers_own_stream(kind, options):
    x, windows = np.random.default_rng(0).normal(size=(3, 2, 61, 45)), fs.SlidingSlicer(WINDOW, 7, finish=abs)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = fs.to_number(fs.sliced(convolution().to(DEVICE), windows, **options)(kind(x)))
    np.testing.assert_allclose(result, fs.sliced(convolution(), windows)(x), atol=1e-10)


DTYPES = [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int16, torch.half, torch.bfloat16]
SMALL = (8, 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "slicers",
    [
        *(fs.SlidingSlicer(SMALL, 4, unslice_mode=rule) for rule in ("sum", "avg", "gaussian", "max", "min", "vote")),
        fs.SlidingSlicer(SMALL, 5, "constant", skip=lambda piece: piece[0, 0] % 2 == 0, fill=1),
        fs.FlipSlicer(0),
        *([fs.ConcatSlicer(4, unslice=()), own(0)] for own in (fs.SumUnslicer, fs.MeanUnslicer, fs.MaxUnslicer)),
    ],
)
def test_every_dtype_merges_as_on_the_host(slicers, dtype):
    def model(piece):
        """Unsigned values reach into the top bit, and depend on the window."""
        values = (piece + piece[0, 0]) % 3
        return (values * (3 << 8 * dtype.itemsize - 3 if is_large else 1)).to(dtype)

    is_large = dtype in (torch.uint8, torch.uint16, torch.uint32) or (
        dtype == torch.uint64 and "sum" not in str(slicers).lower()
    )
    x = torch.tensor(np.random.default_rng(0).integers(0, 9, (12, 14)))
    result, expected = (fs.sliced(model, slicers, device=device)(x) for device in (DEVICE, None))
    assert result.dtype == expected.dtype
    torch.testing.assert_close(result.double(), expected.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: f.store(np.zeros((1, 1, 61, 45)), x)])
@pytest.mark.parametrize("by_layer", [False, True])
def test_nan_under_labels_is_refused_and_placed(run, by_layer):
    x, model = np.random.default_rng(0).normal(size=(1, 2, 61, 45)), torch.nn.Conv2d(2, 3, 1).double().to(DEVICE)
    x[0, 1, 58, 7] = np.nan

    def made(finish):
        by_window = fs.sliced(model, fs.SlidingSlicer(WINDOW, 7, finish=finish))
        return fs.layerwise(model, finish=finish, memory="100kB") if by_layer else by_window

    with pytest.raises(fs.SlicingError, match=r"scores are NaN at .*58, 7"):
        run(made(lambda scores: scores.argmax(1, True)), x)
    assert np.isnan(run(made(lambda scores: scores.sum(1, True)), x)).sum() == 1


def training_step(net, device):
    batch = {"x": np.random.default_rng(0).normal(size=(8, 4)), "y": np.arange(8) % 3}
    loss = fs.CrossEntropy(("p", "y"), "loss", from_logits=True)
    fs.Network([fs.ModelOp(net, "x", "p"), loss, fs.UpdateOp(net, "loss")], device=device).transform(batch, "train")


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "rmsprop", torch.optim.NAdam, torch.optim.ASGD])
@pytest.mark.parametrize("move", ["by the Network", "by hand", "from a file"])
def test_an_optimizers_state_follows_its_model_there_and_back(optimizer, move, tmp_path):
    def built():
        torch.manual_seed(0)
        return fs.build(lambda: torch.nn.Linear(4, 3).double(), optimizer)

    net, stayed = built(), built()
    for device in ("cpu", DEVICE, DEVICE, "cpu"):
        if move == "from a file" and net.weight.is_cpu:
            path, net = fs.save_model(net, tmp_path, save_optimizer=True), built()
            fs.load_model(net, path, load_optimizer=True)
        training_step(net.to(device) if move == "by hand" else net, None if move == "by hand" else device)
        training_step(stayed, None)
    torch.testing.assert_close(net.weight, stayed.weight)


def test_an_empty_batch_under_flips():
    assert fs.sliced(torch.neg, fs.FlipSlicer(2), device=DEVICE)(torch.ones(0, 1, 4, 4)).shape == (0, 1, 4, 4)
