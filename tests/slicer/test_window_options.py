"""Spread windows, wrapping, the first window, own weights, open ranks, paths, and lengths that must be multiples."""

import itertools
import json
import math
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fe_slicing as fs
from tests.support import Lazy, Recorder, close, every_backend, identity, noise, run, same


def bent(x):
    """Depends on where a cell lies in its window, and on the window."""
    return np.cumsum(x, -1) + x.mean()


def starts(slicer, length):
    return [window[0].start for window in fs.sliced(identity, slicer).plan(np.zeros(length)).windows]


def test_spread_windows():
    assert starts(fs.SlidingSlicer((16,), 8, "spread"), 35) == [0, 6, 13, 19]
    assert starts(fs.SlidingSlicer((16,), 8, "spread"), 9) == [0]


@given(
    st.integers(1, 70),
    st.integers(1, 20),
    st.integers(1, 20),
    st.sampled_from(["avg", "gaussian", "max", "crop", "first"]),
    st.sampled_from([1, 3]),
)
def test_spread_windows_merge_like_a_loop(length, window, stride, rule, per_call):
    window, stride = min(window, length), min(stride, window, length)
    count = math.ceil((length - window) / stride) + 1
    x, cells = noise(1, length, dtype="float64"), [[] for _ in range(length)]
    for number in range(count):
        start = round(number * (length - window) / max(1, count - 1))
        for at, value in enumerate(np.cumsum(x[0, start : start + window])):
            cells[start + at].append((value, at - (window - 1) / 2))
    merge = {
        "avg": lambda values, off: values.mean(),
        "gaussian": lambda values, off: np.average(values, weights=np.exp(-0.5 * (8 * off / window) ** 2)),
        "max": lambda values, off: values.max(),
        "crop": lambda values, off: values[np.abs(off).argmin()],
        "first": lambda values, off: values[0],
    }[rule]
    expected = np.array([[merge(*np.array(cell).T) for cell in cells]])
    slicer = fs.SlidingSlicer((-1, window), stride, "spread", unslice_mode=rule)
    model = fs.sliced(lambda p: np.cumsum(p, 1), slicer, slices_per_call=per_call, join="concat")
    close(model(x), expected, 1e-10)
    close(model.store(np.zeros_like(x), x), expected, 1e-10)


def nnunet_loop(network, image, patch):
    """The published recipe: steps of at most half a patch, spaced evenly; all mirrorings; Gaussian importance."""
    importance = np.zeros(patch)
    importance[tuple(size // 2 for size in patch)] = 1
    importance = ndimage.gaussian_filter(importance, [size / 8 for size in patch], mode="constant")
    steps = []
    for length, size in zip(image.shape[2:], patch, strict=True):
        count = math.ceil((length - size) / (size / 2)) + 1
        steps.append([int(np.round(n * (length - size) / (count - 1))) for n in range(count)])
    mirrors = [axes for n in range(4) for axes in itertools.combinations((2, 3, 4), n)]
    logits, weights = np.zeros((1, 2, *image.shape[2:])), np.zeros(image.shape[2:])
    for corner in itertools.product(*steps):
        box = (..., *(slice(start, start + size) for start, size in zip(corner, patch, strict=True)))
        logits[box] += importance * np.mean([np.flip(network(np.flip(image[box], m)), m) for m in mirrors], 0)
        weights[box] += importance
    return logits / weights


def test_the_nnunet_recipe():
    torch.manual_seed(0)
    layers = torch.nn.Conv3d(1, 3, 3, padding=1), torch.nn.InstanceNorm3d(3), torch.nn.Conv3d(3, 2, 3, padding=1)
    model, image = torch.nn.Sequential(*layers).double(), noise(1, 1, 19, 35, 27, dtype="float64")
    expected = nnunet_loop(lambda x: model(torch.tensor(x.copy())).detach().numpy(), image, (8, 16, 12))

    def gaussian(n):
        return np.exp(-0.5 * ((np.arange(n) - n // 2) / (n / 8)) ** 2)

    windows = fs.SlidingSlicer((..., 8, 16, 12), overlap=0.5, pad_mode="spread", unslice_mode=gaussian)
    close(fs.sliced(model, fs.NestedSlicer(windows, fs.FlipSlicer((2, 3, 4))))(image), expected, 1e-10)


def circular_sum(x):
    return x + np.roll(x, 1, -1) + np.roll(x, -1, -1)


@every_backend
def test_tiles_wrap(backend):
    found = run(circular_sum, fs.HaloSlicer((4,), 1, pad_mode="wrap"), np.arange(12, dtype="int32"), backend)
    assert found.tolist() == [12, 3, 6, 9, 12, 15, 18, 21, 24, 27, 30, 21]


def test_windows_wrap():
    model = Recorder()
    same(fs.sliced(model, fs.SlidingSlicer((4,), pad_mode="wrap"))(np.arange(6.0)), np.arange(6.0))
    assert [call.tolist() for call in model.calls] == [[0, 1, 2, 3], [4, 5, 0, 1]]


def test_a_globe_wraps_on_one_axis(tmp_path):
    def smooth(x):
        return ndimage.uniform_filter(x, 5, mode=("reflect", "wrap"))

    x = noise(80, 400, dtype="float64")
    model = fs.sliced(smooth, fs.HaloSlicer((16, 16), 2, pad_mode=(None, "wrap")))
    close(model(lazy := Lazy(x)), smooth(x), 1e-10)
    assert max(lazy.reads) <= 20 * 20
    close(model.store(tmp_path / "globe.npy", lazy := Lazy(x), memory="60kB"), smooth(x), 1e-10)
    assert sum(lazy.reads) < 1.6 * x.size


def upscaler(x):
    assert x.shape[0] % 2 == x.shape[1] % 2 == 0
    coarse = x.reshape(x.shape[0] // 2, 2, -1, 2).mean((1, 3))
    return np.kron(x, np.ones((2, 2), x.dtype)) + np.kron(coarse, np.ones((4, 4), x.dtype))


@every_backend
@pytest.mark.parametrize("pad_val", [0, 3])
def test_multiple_is_pad_run_crop(backend, pad_val):
    x = noise(21, 27)
    found = run(upscaler, fs.HaloSlicer((8, 8), 2, scale=2, multiple=2, pad_val=pad_val), x, backend)
    close(found, upscaler(np.pad(x, (0, 1), constant_values=pad_val))[:42, :54])


@given(st.integers(2, 90), st.integers(1, 30), st.sampled_from([None, "edge", "mirror"]))
def test_multiple_at_any_length(length, tile, pad_mode):
    def model(x):
        return np.convolve(np.pad(x + x.reshape(-1, 4).max(1).repeat(4), 1), [1.0, 2, 3], "valid")

    x, margin = noise(length, dtype="float64"), 4 if pad_mode else 0
    padded = np.pad(x, (margin, margin + -length % 4), (pad_mode or "constant").replace("mirror", "reflect"))
    tiled = fs.sliced(model, fs.HaloSlicer((tile,), 4, multiple=4, pad_mode=pad_mode))
    close(tiled(x), model(padded)[margin : margin + length], 1e-10)
    close(tiled.store(np.zeros(length), x), tiled(x), 1e-10)


@pytest.mark.parametrize("length", [80_000, 80_079, 80_080, 80_319, 22_400, 22_721, 400])
def test_a_strided_model_without_padding_at_any_length(length):
    torch.manual_seed(0)
    model, x = torch.nn.Conv1d(1, 2, 400, 320).double(), torch.tensor(noise(1, 1, length, dtype="float64"))
    slicer = fs.HaloSlicer((-1, -1, 16_000), halo=3200, align=320, scale=1 / 320)
    close(fs.sliced(model, slicer)(x), model(x), 1e-10)


@given(st.integers(30, 99), st.integers(1, 30), st.sampled_from([None, np.negative]))
def test_an_unpadded_model_may_leave_nothing_for_the_last_tiles(length, tile, finish):
    def model(x):
        return np.convolve(x, np.arange(1.0, 13), "valid")[::2]

    x = noise(length, dtype="float64")
    tiled = fs.sliced(model, fs.HaloSlicer((tile,), 12, align=2, scale=0.5, finish=finish))
    expected = (finish or identity)(model(x))
    close(tiled(x), expected, 1e-10)
    with tempfile.TemporaryDirectory() as folder:  # A path has at least ten blocks, if there are that many tiles.
        close(np.array(tiled.store(f"{folder}/out.npy", x)), expected, 1e-10)


@every_backend
def test_tiles_finish(backend):
    x, xp = noise(3, 20, 17), {"torch": torch}.get(backend, np)
    slicer = fs.HaloSlicer((-1, 8, 8), 1, finish=lambda scores: xp.argmax(scores, 0, keepdims=True))
    assert run(identity, slicer, x, backend).tolist() == x.argmax(0, keepdims=True).tolist()


@every_backend
def test_the_first_window_owns_a_cell(backend):
    def place_in_window(x):
        return np.arange(len(x), dtype="int32")

    x = np.arange(9, dtype="int32")
    found = run(place_in_window, fs.SlidingSlicer((4,), 2, unslice_mode="first"), x, backend)
    assert found.tolist() == [0, 1, 2, 3, 2, 3, 2, 3, 3]
    skipping = fs.SlidingSlicer((4,), 2, unslice_mode="first", skip=lambda piece: piece[0] == 2)
    assert run(place_in_window, skipping, x, backend).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 3]


def weighted_loop(x, weights, corners):
    total, received = np.zeros((2, *x.shape))
    for top, left in itertools.product(*corners):
        box = slice(top, top + weights.shape[0]), slice(left, left + weights.shape[1])
        total[box] += weights * bent(x[box])
        received[box] += weights
    return total / received


@every_backend
def test_own_weights(backend):
    x, corners = noise(9, 11), [(0, 2, 4, 5), (0, 3, 5)]
    weights = np.abs(noise(4, 6, seed=1)) + 0.1
    found = run(bent, fs.SlidingSlicer((4, 6), overlap=0.5, unslice_mode=weights), x, backend)
    close(found, weighted_loop(x, weights, corners))
    found = run(bent, fs.SlidingSlicer((4, 6), overlap=0.5, unslice_mode=lambda n: np.arange(n) + 1), x, backend)
    close(found, weighted_loop(x, np.outer(np.arange(1, 5), np.arange(1, 7)), corners))


def test_own_weights_in_store_and_in_a_resume(tmp_path):
    x, weights = noise(60, 50), np.abs(noise(4, 6)) + 0.1
    model = fs.sliced(bent, fs.SlidingSlicer((4, 6), overlap=0.5, unslice_mode=weights))
    close(model.store(tmp_path / "out.npy", x, resume=True), model(x))
    with pytest.raises(fs.SlicingError, match="plan differs.*unslice_mode"):
        other = fs.SlidingSlicer((4, 6), overlap=0.5, unslice_mode=weights + 1)
        fs.sliced(bent, other).store(tmp_path / "out.npy", x, resume=True)


@pytest.mark.parametrize(
    "weights", [np.ones((4, 5)), np.ones(4), -np.ones((4, 6)), np.full((4, 6), np.nan), lambda n: np.ones(n + 1)]
)
def test_weights_that_do_not_fit(weights):
    with pytest.raises(fs.SlicingError, match="weights"):
        fs.sliced(bent, fs.SlidingSlicer((4, 6), overlap=0.5, unslice_mode=weights))(noise(9, 11))


@every_backend
@pytest.mark.parametrize("shape", [(9, 11), (2, 9, 11), (1, 2, 9, 11)])
def test_dots_stand_for_any_number_of_axes(backend, shape):
    x, lead = noise(*shape), (-1,) * (len(shape) - 2)
    for make in (lambda size: fs.SlidingSlicer(size, overlap=0.5), lambda size: fs.HaloSlicer(size, 1)):
        same(run(bent, make((..., 4, 6)), x, backend), run(bent, make((*lead, 4, 6)), x, backend))
        same(run(bent, make((1, ..., 6)), x, backend), run(bent, make((1, *lead, 6)), x, backend))


def test_dots_let_keys_and_outputs_differ_in_rank():
    x, labels = noise(2, 3, 9, 11), noise(2, 9, 11, seed=1)
    slicer = fs.SlidingSlicer((..., 4, 6), overlap=(..., 0.5, 0))
    close(fs.sliced(lambda a, b: a.sum(1) + b, slicer, slices_per_call=3)(x, labels), x.sum(1) + labels)
    with pytest.raises(fs.SlicingError, match="more than one"):
        fs.SlidingSlicer((..., 4, ...))
    with pytest.raises(fs.SlicingError, match=r"shape \(9,\), but window_size has 2 entries"):
        fs.sliced(identity, slicer)(noise(9))


def pyramid(x):
    levels = [x[::2, ::2], x[::4, ::4]]
    return {"cls": levels, "reg": [-level for level in levels]}


@every_backend
def test_options_by_path(backend):
    x = noise(24, 20)
    scale = {(key, level): 0.5 ** (level + 1) for key in ("cls", "reg") for level in (0, 1)}
    found = run(pyramid, fs.SlidingSlicer((8, 8), overlap=0.5, scale=scale), x, backend)
    assert [level.shape for level in found["cls"]] == [(12, 10), (6, 5)]
    for key, level in scale:
        close(found[key][level], pyramid(x)[key][level])


def test_the_longest_path_wins_and_a_wrong_one_is_refused():
    x, scale = noise(24, 20), {"cls": 0.5, "reg": 0.5, ("cls", 1): 0.25, ("reg", 1): 0.25}
    assert fs.sliced(pyramid, fs.HaloSlicer((8, 8), 0, align=4, scale=scale)).verify(x) == 0
    with pytest.raises(fs.SlicingError, match=r"entry for \('cls', 2\).*\('cls', 0\), \('cls', 1\)"):
        fs.sliced(pyramid, fs.SlidingSlicer((8, 8), scale={**scale, ("cls", 2): 0.25}))(x)


@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((..., 4, 6), pad_mode="spread", unslice_mode=np.ones((4, 6)), scale={("cls", 0): 0.5}),
        fs.HaloSlicer((..., 4, 6), (1, 2), pad_mode=(None, "wrap"), multiple=2),
    ],
)
def test_they_survive_a_config(slicer):
    assert fs.from_config(json.loads(json.dumps(slicer.get_config()))) == slicer


def test_chunks_padded_to_their_own_lengths_are_refused_with_the_ways_that_work():
    def padded(rows):
        return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])

    def as_objects(rows):
        return np.fromiter(map(np.array, rows), object)

    rows, chunks = [[1, 2], [3, 4], [5, 6, 7]], fs.ConcatSlicer(2, slice=0)
    with pytest.raises(fs.SlicingError, match="padding the whole batch.*dtype object"):
        fs.sliced(padded, chunks)(rows)
    same(fs.sliced(identity, chunks)(padded(rows)), padded(rows))
    assert [row.tolist() for row in fs.sliced(as_objects, chunks)(rows)] == rows


@pytest.mark.parametrize("pad_mode", ["wrap", "mirror", "edge"])
def test_a_point_at_the_centre_of_a_padding_cell_is_not_counted(pad_mode):
    x = np.zeros((21, 19), bool)
    x[0, 5] = x[1, 9] = x[-1, 12] = True
    slicers = [fs.HaloSlicer((8, 8), 2, pad_mode=pad_mode), fs.PointUnslicer(format="ij")]
    assert fs.sliced(lambda piece: np.argwhere(piece) + 0.5, slicers)(x).tolist() == (np.argwhere(x) + 0.5).tolist()
