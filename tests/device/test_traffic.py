"""What a call costs on a device: its memory, the bytes that go up, and the times that the host waits."""

import numpy as np
import pytest
import torch
from torch import nn

import fe_slicing as fs
from tests.device import streams
from tests.device.support import DEVICE, convolution, ledger, measuring, simulated_only

pytestmark = simulated_only
WINDOW = (-1, -1, 16, 16)


def labels(scores):
    return scores.argmax(1, keepdim=True).byte()


def windows(**options):
    return fs.SlidingSlicer(WINDOW, overlap=0.5, **options)


SLICERS = {
    "windows": windows,
    "windows with labels": lambda: windows(unslice_mode="gaussian", finish=labels),
    "one window in a row": lambda: fs.SlidingSlicer((-1, -1, 16, -1), overlap=0.5, finish=labels),
    "mirrored windows": lambda: fs.SlidingSlicer(WINDOW, 7, "mirror"),
    "halos": lambda: fs.HaloSlicer(WINDOW, 2),
    "mirrored halos with labels": lambda: fs.HaloSlicer(WINDOW, 2, pad_mode="mirror", finish=labels),
    "chunks": lambda: fs.ConcatSlicer(8, axis=2),
    "ConcatUnslicer": lambda: [fs.ConcatSlicer(8, axis=2, unslice=()), fs.ConcatUnslicer(0, axis=2)],
    "StackUnslicer": lambda: [fs.ConcatSlicer(8, axis=2, unslice=()), fs.StackUnslicer(0)],
    "flips in windows": lambda: fs.NestedSlicer(windows(finish=labels), fs.FlipSlicer(2)),
    "flips in chunks": lambda: fs.NestedSlicer(fs.ConcatSlicer(8, axis=2), fs.FlipSlicer((2, 3))),
    "windows in samples": lambda: fs.NestedSlicer(fs.ConcatSlicer(1), windows()),
    "windows in halos": lambda: fs.NestedSlicer(fs.HaloSlicer((-1, -1, 20, -1), 2), windows()),
    "three levels": lambda: fs.NestedSlicer(fs.ConcatSlicer(1), fs.NestedSlicer(windows(), fs.FlipSlicer(3))),
    "three levels, nested leftwards": lambda: fs.NestedSlicer(
        fs.NestedSlicer(fs.ConcatSlicer(1), windows()), fs.FlipSlicer(3)
    ),
}


def picture(length, samples=2):
    return np.random.default_rng(0).normal(size=(samples, 2, length, 24))


def costs(run, inputs):
    """For a warm call on each input: what it cost, with the result."""
    run(inputs[0])
    found = []
    for x in inputs:
        with measuring() as cost:
            cost.result = run(x)
        found.append(cost)
    return found


def uploads_of_the_input(run, x):
    """Weights for blending go up too. An input of twice the width in bytes shows what share is the input's."""
    wide, narrow = costs(run, [x, x.astype("float32")])
    return 2 * (wide.up - narrow.up) / x.nbytes


@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize("name", SLICERS)
def test_ten_times_the_length_takes_no_more_memory_and_no_more_waits(name, slices_per_call):
    tiled = fs.sliced(convolution().to(DEVICE), SLICERS[name](), slices_per_call=slices_per_call)
    short, long = costs(tiled, [picture(64), x := picture(640)])
    assert long.peak <= 1.1 * short.peak
    assert len(long.stalls) <= len(short.stalls) <= 4
    np.testing.assert_allclose(long.result, fs.sliced(convolution(), SLICERS[name]())(x), atol=1e-10)


@pytest.mark.parametrize("name", SLICERS)
def test_each_input_byte_goes_up_once(name):
    assert uploads_of_the_input(fs.sliced(convolution().to(DEVICE), SLICERS[name]()), picture(160)) == 1


def test_flips_around_windows_keep_memory_flat_and_send_the_input_once_for_each_flip():
    tiled = fs.sliced(convolution().to(DEVICE), fs.NestedSlicer(fs.FlipSlicer(2), windows()))
    short, long = costs(tiled, [picture(64), picture(640)])
    assert long.peak <= 1.1 * short.peak
    assert uploads_of_the_input(tiled, picture(64)) == 2


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    "slicer",
    [
        windows(skip=lambda piece: piece[0, 0, 0, 0] > 0, fill=255, finish=labels),
        fs.MaskedSlicer(windows(fill=-1), np.array([[1], [0], [1]])),
    ],
)
def test_the_host_does_not_wait_for_each_piece_where_some_are_left_out(slicer, kind):
    short, long = costs(fs.sliced(convolution().to(DEVICE), slicer), [kind(picture(64)), kind(x := picture(640))])
    assert len(long.stalls) <= len(short.stalls) <= 4
    np.testing.assert_allclose(long.result, fs.sliced(convolution(), slicer)(x), atol=1e-10)


@pytest.mark.parametrize("name", ["windows with labels", "halos", "flips in windows"])
def test_store_waits_for_blocks_and_not_for_pieces(name, tmp_path):
    tiled, x = fs.sliced(convolution().to(DEVICE), SLICERS[name]()), picture(1280)
    tiled(x[:, :, :64])
    with measuring() as cost:
        result = tiled.store(tmp_path / "out.npy", x)
    assert len(cost.stalls) < len(tiled.plan(x)) / 4
    assert cost.up < 1.25 * x.nbytes
    assert cost.peak < x.nbytes / 3
    on_host = fs.sliced(convolution(), SLICERS[name]())
    np.testing.assert_allclose(result, on_host(x), atol=1e-10)
    np.testing.assert_array_equal(on_host.store(tmp_path / "out.npy", x, resume=True), result)


def network(norm):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 8, 3, padding=1), norm(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), norm(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 3, 3, padding=1)).double().eval()


@pytest.mark.parametrize("finish", [None, labels])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_layerwise_at_ten_times_the_length(norm, finish):
    run = fs.layerwise(network(norm).to(DEVICE), finish=finish, memory="400kB")
    short, long = costs(run, [picture(256, 1), x := picture(2560, 1)])
    assert long.peak <= 1.1 * short.peak < 400_000
    assert len(long.stalls) <= len(short.stalls) < 16  # It reads each norm's weights.
    expected = (finish or torch.detach)(network(norm)(torch.tensor(x)))
    np.testing.assert_allclose(long.result, expected, atol=1e-9)


def test_layerwise_sends_each_input_byte_up_once_though_two_layers_read_it():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(network(nn.BatchNorm2d), nn.Conv2d(3, 2, 1).double())

        def forward(self, x):
            return x + self.inner(x)

    [cost] = costs(fs.layerwise(Residual().eval().to(DEVICE), memory="400kB"), [x := picture(640, 1)])
    assert x.nbytes <= cost.up < x.nbytes + 1000  # So do the norms' gains.


def test_only_the_patches_of_a_volume_go_up():
    slicers = [fs.PatchSlicer(WINDOW, 2, slice="x"), fs.MeanUnslicer("y")]
    network = fs.Network([fs.ModelOp(convolution(), "x", "y")], slicers=slicers, device=DEVICE)
    [cost] = costs(lambda x: network.transform({"x": x}, "eval"), [x := picture(640)])
    assert cost.up == 2 * x[:, :, :16, :16].nbytes


# The simulation itself: each fault that it is meant to catch, put into the package's own transfers.


def run_every_transfer():
    x = picture(64)
    return fs.sliced(convolution(), windows(), device=["sim:0", "sim:1"])(x), fs.sliced(convolution(), windows())(x)


@pytest.mark.parametrize("method", ["wait_stream", "wait_event"])
def test_a_missing_wait_between_streams_is_seen(monkeypatch, method):
    monkeypatch.setattr(streams.Stream, method, lambda self, other: None)
    run_every_transfer()
    assert any("does not wait" in race for race in ledger.races)
    with measuring():  # It frees what is left.
        ledger.races.clear()


def test_memory_that_is_freed_too_early_is_seen(monkeypatch):
    monkeypatch.setattr(type(torch.empty(0, device=DEVICE)), "record_stream", lambda self, stream: None)
    run_every_transfer()
    assert any("is freed" in race for race in ledger.races)
    with measuring():
        ledger.races.clear()


def test_a_download_that_is_read_too_early_holds_rubbish(monkeypatch):
    monkeypatch.setattr(streams.Event, "synchronize", lambda self: None)
    assert not np.allclose(*run_every_transfer())
