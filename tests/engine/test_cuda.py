"""The host-to-device path. These need CUDA, and only torch."""

import numpy as np
import pytest
import torch

import fe_slicing as fs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WINDOW = (-1, -1, 16, 12)


class Counting:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.cells = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.cells += self.array[index].size
        return self.array[index]


def model():
    torch.manual_seed(0)
    return torch.nn.Conv2d(2, 3, 3, padding=1).double()


@pytest.mark.parametrize("slices_per_call", [1, 5])
@pytest.mark.parametrize(
    "kind", [np.asarray, torch.tensor, lambda x: torch.tensor(x).cuda()], ids=["np", "cpu", "cuda"]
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
    result = fs.sliced(model().cuda(), slicer, slices_per_call=slices_per_call)(kind(x))
    assert type(result) is type(kind(x))
    assert str(result.device) == str(kind(x).device)
    np.testing.assert_allclose(fs.to_number(result), fs.sliced(model(), slicer)(x), atol=1e-10)


def test_each_row_is_uploaded_once_and_only_a_band_stays_on_the_device():
    x = Counting(np.random.default_rng(0).normal(size=(1, 2, 8000, 256)))
    tiled = fs.sliced(model().cuda(), fs.SlidingSlicer((-1, -1, 64, 64), overlap=0.5))
    tiled(x.array[:, :, :64])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = tiled(x)
    assert x.cells == x.array.size
    assert torch.cuda.max_memory_allocated() - before < result.nbytes / 5


def test_transfers_wait_for_a_slow_model_that_reuses_its_buffer():
    buffer = torch.empty(64, 512, device="cuda")

    def slow(piece):
        torch.cuda._sleep(2_000_000)
        return torch.mul(piece, 2, out=buffer)

    x = torch.randn(2048, 512)
    for slicer in (fs.ConcatSlicer(64), fs.SlidingSlicer((64, -1), overlap=0.5)):
        assert torch.equal(fs.sliced(slow, slicer, device="cuda")(x), 2 * x)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("pad_mode", ["cover", "mirror", "constant"])
def test_the_host_never_waits_for_the_model_while_it_makes_labels(pad_mode):
    gains = torch.tensor([-1.0, 1.0], dtype=torch.half, device="cuda").view(1, 2, 1, 1)
    slicer = fs.SlidingSlicer(WINDOW, 7, pad_mode, unslice_mode="gaussian", finish=lambda s: s.argmax(1, True).byte())
    tiled = fs.sliced(lambda piece: piece * gains, slicer, slices_per_call=4, device="cuda")
    x = torch.randn(1, 1, 61, 45).sign().half()
    torch.cuda.set_sync_debug_mode("error")  # It lets the host wait for an event, as it does for a download.
    try:
        labels = tiled(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(labels, (x > 0).byte())


def test_auto_recovers_from_a_real_out_of_memory_error():
    def hungry(x):
        torch.empty(len(x), torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device="cuda")
        return x + 1

    x = torch.randn(40, 3)
    assert torch.equal(fs.sliced(hungry, fs.ConcatSlicer(1), slices_per_call="auto", device="cuda")(x), x + 1)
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
        assert fs.Network(ops, slicers=slicers, device="cuda").transform(batch, "train")["loss"].is_cuda
        return net.weight

    pieces = [fs.ConcatSlicer(4, slice=("x", "y"), unslice="p"), fs.MeanUnslicer("loss")]
    torch.testing.assert_close(train(pieces, mixed_precision), train(None, False), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [{"workers": 3}, {"memory": "100kB"}])
@pytest.mark.parametrize("kind", [np.asarray, lambda x: torch.tensor(x).cuda()], ids=["np", "cuda"])
def test_workers_and_memory_on_the_callers_own_stream(kind, options):
    x, windows = np.random.default_rng(0).normal(size=(3, 2, 61, 45)), fs.SlidingSlicer(WINDOW, 7, finish=abs)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = fs.to_number(fs.sliced(model().cuda(), windows, **options)(kind(x)))
    np.testing.assert_allclose(result, fs.sliced(model(), windows)(x), atol=1e-10)
