"""`memory` on a plain call."""

import platform
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from monai.data import MetaTensor
from scipy import ndimage

import fe_slicing as fs
from tests.support import Halves, Lazy, Recorder, close, every_backend, identity, in_numpy, noise, same

WINDOWS = fs.SlidingSlicer((-1, 8, 6), overlap=0.5, unslice_mode="gaussian")


def least_memory(model, slicers, *args, **options):
    with pytest.raises(fs.SlicingError, match="is too small") as raised:
        fs.sliced(model, slicers, memory=1, **options)(*args)
    return str(raised.value).split("least memory='")[1].split("'")[0]


def in_smallest_blocks(model, slicers, *args, **options):
    return fs.sliced(model, slicers, memory=least_memory(model, slicers, *args, **options), **options)(*args)


def of_the_piece(x):
    return x * x.std(axis=(-2, -1), keepdims=True)


def peak_bytes(fn):
    tracemalloc.start()
    try:
        result = fn()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@every_backend
@pytest.mark.parametrize("options", [{}, {"slices_per_call": 3, "workers": 2}])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((-1, 8, 6), overlap=0.5, unslice_mode="gaussian", finish=lambda scores: scores * 2),
        fs.SlidingSlicer((-1, 8, 6), 5, "mirror", unslice_mode="vote"),
        fs.SlidingSlicer((-1, 8, 6), 5, skip=lambda piece: bool(piece[0, 0, 0] > 0), fill=7),
        fs.MaskedSlicer(WINDOWS, np.eye(7)),
        fs.HaloSlicer((-1, 8, 8), 2, finish=lambda scores: scores > 0),
        fs.NestedSlicer(fs.ConcatSlicer(2), WINDOWS),
    ],
)
def test_it_gives_what_a_call_without_it_gives(backend, slicer, options):
    x, model = fs.to_tensor(noise(3, 29, 25), backend), in_numpy(of_the_piece, backend)
    result, expected = in_smallest_blocks(model, slicer, x, **options), fs.sliced(model, slicer)(x)
    assert (type(result), result.dtype) == (type(expected), expected.dtype)
    close(result, expected, 1e-6)


def labelling(**options):
    gains = np.linspace(-1, 2, 24, dtype="float32").reshape(1, -1, 1, 1, 1)
    slicer = fs.SlidingSlicer((-1, -1, 16, 16, 16), overlap=0.5, finish=lambda s: s.argmax(1)[:, None].astype("uint8"))
    return fs.sliced(lambda x: x * gains, slicer, **options)


@pytest.mark.parametrize("shape", [(400, 24, 24), (24, 400, 24), (24, 24, 400), (20, 110, 110)])
@pytest.mark.parametrize("workers", [1, 2])
def test_any_shape_keeps_to_the_budget(shape, workers):
    x = noise(1, 1, *shape)
    same(labelling(memory="6MB", workers=workers)(x), labelling()(x))
    assert peak_bytes(lambda: labelling(memory="6MB", workers=workers)(x)) < 1.1 * 6e6
    assert shape[0] == 400 or peak_bytes(lambda: labelling()(x)) > 2 * 6e6


def test_auto_begins_with_calls_that_fit_the_budget():
    x, tiled = noise(1, 1, 24, 24, 400), labelling(memory="6MB", slices_per_call="auto")
    same(tiled(x), labelling()(x))
    assert peak_bytes(lambda: tiled(x)) < 1.1 * 6e6
    fs.sliced(model := Recorder(), fs.ConcatSlicer(1), slices_per_call="auto", memory="100kB")(noise(200, 250))
    assert 4 < max(map(len, model.calls)) < 25


def test_a_chunked_input_is_read_within_the_budget(tmp_path):
    x = zarr.create_array(tmp_path / "in.zarr", data=noise(64, 256, 512), chunks=(64, 32, 32))
    tiled = fs.sliced(lambda x: x > 0, fs.HaloSlicer((64, 32, 32), 1), memory="12MB")
    same(tiled(x), x[:] > 0)
    assert peak_bytes(lambda: tiled(x)) < 1.3 * 12e6


TORCH_JOB = """
import torch, fe_slicing as fs
from benchmarks.measure import extra_megabytes
gains, x = torch.linspace(-1, 2, 24).reshape(1, -1, 1, 1, 1), torch.rand(1, 1, 80, 80, 1000)
slicer = fs.SlidingSlicer((-1, -1, 64, 64, 64), overlap=0.5, finish=lambda s: s.argmax(1, True).byte())
tiled = fs.sliced(lambda piece: piece * gains, slicer, memory="120MB")
tiled(x[..., :64])
print(extra_megabytes(lambda: tiled(x)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
def test_large_torch_results_do_not_fill_the_heap():
    """Left alone, glibc keeps about 300 MB here. Trimmed, it keeps what one call frees: mostly a result of 25 MB."""
    assert float(subprocess.check_output([sys.executable, "-c", TORCH_JOB])) < 120 + 4 * 25


@pytest.mark.parametrize(
    ("slicer", "memory"), [(WINDOWS, "20kB"), (fs.SlidingSlicer((-1, 8, 6), 3, finish=abs), "1GB")]
)
def test_a_job_that_fits_runs_each_piece_once_and_in_order(slicer, memory):
    x, bounded, plain = noise(3, 40, 400), Recorder(), Recorder()
    same(fs.sliced(bounded, slicer, memory=memory)(x), fs.sliced(plain, slicer)(x))
    same(np.stack(bounded.calls), np.stack(plain.calls))


def test_several_outputs_keep_their_structure_and_their_own_options():
    def model(x, shift):
        return {"half": x[:, ::2, ::2] + shift, "unused": "text", "peak": x.max((1, 2)), "labels": (x > 0).astype("i1")}

    modes = {"peak": "grid", "labels": "vote"}
    slicers = [fs.SlidingSlicer((-1, 8, 6), 4, scale={"half": 0.5}, unslice_mode=modes), fs.DropUnslicer("unused")]
    result, expected = in_smallest_blocks(model, slicers, x := noise(2, 28, 26), 3), fs.sliced(model, slicers)(x, 3)
    assert list(result) == ["half", "peak", "labels"]
    for key, value in expected.items():
        same(result[key], value)
    pair = in_smallest_blocks(lambda x: (x, -x), fs.HaloSlicer((-1, 8, 8), 1, finish=identity), x)
    assert type(pair) is tuple
    same(pair[1], -x)


@every_backend
def test_instance_ids_are_numbered_across_blocks(backend):
    mask = ndimage.gaussian_filter(noise(90, 70), 1.5) > 0.1
    slicers = [fs.HaloSlicer((16, 16), 1), fs.InstanceUnslicer(threshold=0)]
    model = in_numpy(lambda x: ndimage.label(x)[0], backend)
    same(in_smallest_blocks(model, slicers, fs.to_tensor(mask, backend)), ndimage.label(mask)[0])


def test_results_come_back_in_the_inputs_kind():
    raster = xr.DataArray(noise(30, 20), {"y": np.arange(30.0), "x": np.arange(20.0)}, attrs={"source": "survey"})
    tiles = fs.HaloSlicer({"x": 8, "y": 8}, 1, finish=identity)
    xr.testing.assert_identical(in_smallest_blocks(identity, tiles, raster), raster)
    scan = MetaTensor(noise(1, 1, 9, 12, 10), affine=torch.diag(torch.tensor([2.0, 3, 4, 1])))
    tiles = fs.HaloSlicer((..., 4, 4, 4), 1, finish=identity)
    same(in_smallest_blocks(identity, tiles, scan).affine, scan.affine)
    halves = in_smallest_blocks(torch.Tensor.bfloat16, tiles, scan.as_tensor())
    assert torch.equal(halves, scan.as_tensor().bfloat16())
    assert halves.dtype == torch.bfloat16
    same(in_smallest_blocks(torch.nn.Identity(), tiles, Lazy(scan.numpy())), scan.numpy())


def test_workers_fill_your_own_array_of_large_chunks(tmp_path):
    x = noise(5, 1100, 1000)
    out = zarr.create_array(tmp_path / "out.zarr", shape=x.shape, chunks=(1, 1100, 1000), dtype="f4", compressors=None)
    same(fs.sliced(np.negative, fs.AxisSlicer(0), workers=2).store(out, x)[:], -x)


def test_store_takes_the_budget_unless_it_is_given_its_own():
    tiled, x = fs.sliced(identity, WINDOWS, memory=100), noise(1, 20, 20)
    with pytest.raises(fs.SlicingError, match="memory='100B' is too small"):
        tiled.store(np.empty_like(x), x)
    close(tiled.store(np.empty_like(x), x, memory="2GB"), x)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: fs.sliced(abs, Halves(), memory="1MB")(x), "with memory cannot use Halves"),
        (lambda x: fs.sliced(abs, WINDOWS, memory="1MB", gradients=True), "recompute=True"),
        (lambda x: fs.sliced(fs.sliced(abs, WINDOWS, memory="1MB"), WINDOWS, gradients=True)(x), "recompute=True"),
        (lambda x: jax.jit(fs.sliced(abs, WINDOWS, memory="1MB"))(x), "memory cannot work under"),
        (
            lambda x: fs.sliced(abs, WINDOWS, memory="2kB", workers=3, slices_per_call=2)(x),
            "too small.*lower slices_per_call=2 or workers=3",
        ),
        (lambda x: fs.sliced(abs, WINDOWS, memory="much"), "not a size"),
    ],
)
def test_what_it_cannot_bound_is_refused(attempt, message):
    with pytest.raises(fs.SlicingError, match=message):
        attempt(noise(2, 20, 20))


def test_looking_for_nan_copies_no_strided_torch_scores():
    """Such copies would stray through the heap, outside the budget."""
    torch = pytest.importorskip("torch")
    slicer = fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.5, finish=lambda scores: scores.argmax(1, True))
    with torch.profiler.profile() as profile:
        fs.sliced(lambda piece: piece, slicer, memory="200kB")(torch.rand(1, 4, 40, 400))
    copiers = {
        event.cpu_parent.name for event in profile.events() if event.name == "aten::contiguous" and event.cpu_parent
    }
    assert not copiers & {"aten::max", "aten::min", "aten::amax", "aten::amin"}
