"""MaskedSlicer."""

import json
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import fe_slicing as fs
from fe_slicing.engine import _masking
from fe_slicing.geometry import _masks
from fe_slicing.merge.canvas import _finishing, _merger
from tests.slicer.public_windows import FromScratch, Spread
from tests.support import Halves, Recorder, close, every_backend, identity, in_numpy, noise, run, same


class Watched:
    """A lazy array that notes which cells were read."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.seen = array, array.shape, array.dtype, np.zeros(array.shape, int)

    def __getitem__(self, index):
        self.seen[index] += 1
        return self._array[index].copy()


def bent(x):
    return np.cumsum(x, -1) + x.max(-1, keepdims=True)


def share(mask, shape, box):
    """On a grid fine enough for both."""
    for axis, length in enumerate(shape):
        mask = mask.repeat(length, axis)
    sizes = np.array(mask.shape) // shape
    cells = mask[tuple(slice(part.start * n, part.stop * n) for part, n in zip(box, sizes, strict=True))]
    return Fraction(int(cells.sum()), max(1, cells.size))


SLICERS = {
    "windows": lambda: fs.SlidingSlicer((1, 6, 5), overlap=0.5, unslice_mode="gaussian", fill=-7),
    "padded": lambda: fs.SlidingSlicer((-1, 6, 5), (0, 4, 3), "mirror", unslice_mode="max", fill=-7),
    "cropped": lambda: fs.SlidingSlicer((-1, 6, 5), overlap=0.5, unslice_mode="crop", fill=-7),
    "halos": lambda: fs.HaloSlicer((..., 6, 5), 2, fill=-7),
    "wrapped": lambda: fs.HaloSlicer((..., 6, 5), 2, pad_mode="wrap", fill=-7),
    "planes": lambda: fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((6, 5), overlap=0.5, fill=-7)),
    "twice": lambda: fs.NestedSlicer(
        fs.HaloSlicer((..., 9, 9), 1, pad_mode="edge", fill=-7), fs.HaloSlicer((..., 4, 4), 1)
    ),
    "own": lambda: Spread((-1, 6, 5), fill=-7),
}


@settings(max_examples=3 * settings().max_examples)
@given(
    st.sampled_from(list(SLICERS)),
    st.tuples(st.integers(1, 3), st.integers(6, 24), st.integers(6, 24)),
    st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 30)),
    st.sampled_from([0, 0.01, 0.05, 0.5]),
    st.sampled_from([0, 0.25, 1]),
    st.integers(0, 99),
)
def test_drawn_masks(name, shape, mask_shape, density, min_share, seed):
    with pytest.MonkeyPatch.context() as patch:  # The arithmetic holds for any shape, even one that is refused.
        for check in ("refuse_other_shape", "refuse_other_batch"):
            patch.setattr(_masking, check, lambda *args: None)
        patch.setattr(_masks, "_PAGE", 1 + seed)
        check_drawn_mask(name, shape, mask_shape, density, min_share, seed)


def check_drawn_mask(name, shape, mask_shape, density, min_share, seed):
    x, slicer = noise(*shape, dtype="float64"), SLICERS[name]()
    mask = np.random.default_rng(seed).random(mask_shape) < density
    model, lazy = Recorder(bent), Watched(x)
    masked = fs.sliced(model, fs.MaskedSlicer(slicer, mask, min_share=min_share))
    plan = masked.plan(x)
    pieces = list(map(plan.piece, range(len(plan))))
    boxes = [piece.core if name in ("halos", "wrapped", "twice") else piece.window for piece in pieces]
    shares = [share(mask, shape, box) for box in boxes]
    assert list(plan.kept) == [n for n, own in enumerate(shares) if own and own >= min_share]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_finishing, "_SMALLEST_GAP", 1)
        patch.setattr(_merger, "_SLAB_CELLS_ON_HOST", 40)
        patch.setattr(_masks, "_SLAB_CELLS", 50)
        found = masked(lazy)
    assert len(model.calls) == max(1, len(plan.kept))
    covered, may_read = np.zeros((2, *shape), bool)
    for index in plan.kept:
        covered[boxes[index]] = may_read[pieces[index].window] = True
    assert (found[~covered] == -7).all() and (found[covered] != -7).all()
    if not min_share:
        inside = np.ix_(*(np.arange(n) * size // n for n, size in zip(shape, mask_shape, strict=True)))
        close(found[mask[inside]], fs.sliced(bent, slicer)(x)[mask[inside]], 1e-10)
    close(masked.store(np.zeros(shape), lazy), found, 1e-10)
    if plan.kept and name != "wrapped":
        assert not lazy.seen[~may_read].any()


def corner(shape=(8, 8)):
    mask = np.zeros(shape, bool)
    mask[..., 1, 2] = True
    return mask


@every_backend
@pytest.mark.parametrize("per_call", [1, 3, "auto"])
def test_every_framework(backend, per_call):
    x, slicer = noise(2, 3, 32, 32), fs.SlidingSlicer((..., 8, 8), overlap=0.5)
    masked = fs.MaskedSlicer(slicer, fs.to_tensor(corner(), backend))
    found = run(bent, masked, x, backend, slices_per_call=per_call)
    close(found[..., 4:8, 8:12], run(bent, slicer, x, backend)[..., 4:8, 8:12])
    assert np.count_nonzero(found[0, 0]) == 12 * 12


def test_a_large_sparse_result_with_finish():
    x, mask = noise(3, 700, 900), np.zeros((7, 9), bool)
    mask[1, 1] = mask[1, 7] = mask[5, 4] = True
    finish = Recorder(lambda scores: scores.argmax(0, keepdims=True).astype("uint8"))
    slicer = fs.SlidingSlicer((-1, 50, 50), overlap=0.5, finish=finish, fill=255)
    covered = ndimage.maximum_filter(np.kron(mask, np.ones((100, 100), bool)), 51)
    tiled = fs.sliced(identity, fs.MaskedSlicer(slicer, mask))
    for _ in range(2):  # The first call also tries `finish` on made-up regions.
        finish.calls.clear()
        same(tiled(x)[0], np.where(covered, x.argmax(0), 255).astype("uint8"))
    assert sum(call.size for call in finish.calls) < x.size / 4


def test_a_mask_by_key_does_not_reach_the_model():
    x, windows = noise(16, 16), fs.SlidingSlicer((4, 4))
    expected = fs.sliced(bent, fs.MaskedSlicer(windows, corner()))(x)
    same(fs.sliced(bent, fs.MaskedSlicer(windows, "tissue"))(x, tissue=corner()), expected)
    same(fs.sliced(bent, fs.MaskedSlicer(windows, 0))(corner(), x), expected)
    by_key = fs.sliced(bent, fs.MaskedSlicer(windows, "tissue"))
    same(by_key.store(np.zeros_like(x), x, kwargs={"tissue": Watched(corner())}), expected)
    with pytest.raises(KeyError, match="MaskedSlicer: mask='tissue', but the keys present are"):
        by_key(x)


def test_a_mask_that_is_also_cut_does_reach_the_model():
    x = np.array([0.0, 0, 0, 2, 0, 0])
    assert fs.sliced(np.exp2, fs.MaskedSlicer(fs.ConcatSlicer(2, slice=0), 0))(x).tolist() == [0, 0, 1, 4, 0, 0]


def test_verify_leaves_the_mask_off():
    masked = fs.MaskedSlicer(fs.SlidingSlicer((4, 4)), "tissue")
    assert fs.sliced(np.square, masked).verify(noise(16, 16), tissue=corner()) == 0
    assert fs.sliced(bent, masked).verify(noise(16, 16), tissue=corner()) > 1


@pytest.mark.parametrize("backend", ["np", "torch", "tf"])
def test_in_a_network(backend):
    x, windows = noise(2, 1, 16, 16), fs.SlidingSlicer((1, -1, 4, 4), slice="x", unslice="y", mode="eval")
    mask = np.stack([corner(), corner().T])
    ops = [fs.ModelOp(in_numpy(np.square, backend), "x", "y"), fs.LambdaOp(fs.reduce_mean, "y", "level")]
    slicers = [fs.MaskedSlicer(windows, "tissue"), fs.MeanUnslicer("level", mode="eval")]
    network, batch = (
        fs.Network(ops, slicers=slicers, slices_per_call=2),
        {"x": fs.to_tensor(x, backend), "tissue": mask},
    )
    expected = np.zeros_like(x)
    expected[0, 0, :4, 4:8], expected[1, 0, 4:8, :4] = x[0, 0, :4, 4:8] ** 2, x[1, 0, 4:8, :4] ** 2
    found = network.transform(batch, "eval")
    close(found["y"], expected)
    close(found["level"], expected.sum() / 32)
    close(network.transform(batch, "infer")["y"], x**2)


def test_training_sees_only_the_kept_pieces():
    def trained(x, slicer, **more):
        torch.manual_seed(0)
        model = fs.build(lambda: torch.nn.Linear(2, 2), lambda parameters: torch.optim.SGD(parameters, 0.1))
        ops = [fs.ModelOp(model, "x", "y"), fs.MeanSquaredError(("y", "x"), "loss")]
        ops.append(fs.UpdateOp(model, "loss", merge_grad="batch"))
        fs.Network(ops, slicers=[slicer, fs.MeanUnslicer("loss")]).transform({"x": x, **more}, "train")
        return model.weight

    x, chunks = noise(8, 2), fs.ConcatSlicer(2, slice="x", unslice=None)
    close(trained(x, fs.MaskedSlicer(chunks, "rows"), rows=np.array([0, 1, 1, 0])), trained(x[2:6], chunks))


def test_a_batch_with_an_empty_mask_does_not_count_in_an_epochs_mean():
    data = fs.NumpyDataset({"x": np.full((2, 4), 3.0), "m": np.array([[0, 1], [0, 0]])})
    slicers = [fs.MaskedSlicer(fs.SlidingSlicer((-1, 2), slice="x", unslice=None), "m"), fs.MeanUnslicer("loss")]
    ops = [fs.LambdaOp(np.zeros_like, "x", "y"), fs.MeanSquaredError(("y", "x"), "loss")]
    estimator = fs.Estimator(fs.Pipeline(test_data=data, batch_size=1), fs.Network(ops, slicers=slicers), 1)
    assert list(estimator.test("run").history["test"]["loss"].values()) == [9]


def test_gradients_and_tracing():
    model = fs.sliced(lambda p: p * 3, fs.MaskedSlicer(fs.SlidingSlicer((2,)), [0, 1, 0]), gradients=True)
    model(x := torch.ones(6, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == tf.function(model)(tf.ones(6)).numpy().tolist() == [0, 0, 3, 3, 0, 0]
    by_key = fs.sliced(identity, fs.MaskedSlicer(fs.SlidingSlicer((2,)), "mask"))
    with pytest.raises(fs.SlicingError, match="a traced mask has no values"):
        tf.function(lambda x: by_key(x, mask=x), autograph=False)(tf.ones(6))


def test_at_any_level_of_a_nesting():
    x, mask = noise(3, 16, 16), corner((3, 8, 8))
    mask[1] = False
    planes, windows, flips = fs.AxisSlicer(0), fs.SlidingSlicer((4, 4), overlap=0.5, fill=9), fs.FlipSlicer(1)
    expected = fs.sliced(bent, fs.MaskedSlicer(fs.NestedSlicer(planes, windows), mask))(x)
    assert (expected[1] == 9).all()
    same(fs.sliced(bent, fs.NestedSlicer(planes, fs.MaskedSlicer(windows, mask)))(x), expected)
    same(
        fs.sliced(bent, fs.NestedSlicer(planes, fs.MaskedSlicer(windows, mask[0])))(x)[1],
        fs.sliced(bent, fs.MaskedSlicer(windows, mask[0]))(x[1]),
    )
    assert len(fs.sliced(bent, fs.NestedSlicer(fs.MaskedSlicer(planes, mask), windows)).plan(x).kept) == 2 * 49
    whole = fs.sliced(bent, fs.NestedSlicer(windows, flips))(x[0])
    for nesting in (
        fs.MaskedSlicer(fs.NestedSlicer(windows, flips), mask[0]),
        fs.NestedSlicer(fs.MaskedSlicer(windows, mask[0]), flips),
    ):
        close(fs.sliced(bent, nesting)(x[0])[2:4, 4:6], whole[2:4, 4:6])
        assert len(fs.sliced(bent, nesting).plan(x[0]).kept) == 2 * 4
    for nesting in (
        fs.MaskedSlicer(fs.NestedSlicer(flips, windows), mask[0]),
        fs.NestedSlicer(flips, fs.MaskedSlicer(windows, mask[0])),
    ):
        with pytest.raises(fs.SlicingError, match="outer FlipSlicer would blend the fill.*Swap"):
            fs.sliced(bent, nesting)(x[0])


def test_masks_and_skips_combine():
    x, windows = np.arange(1.0, 9), fs.SlidingSlicer((2,), slice=0, skip=lambda piece: piece[0] == 1)
    twice = fs.MaskedSlicer(fs.MaskedSlicer(windows, [1, 1, 1, 0]), [1, 0, 1, 1])
    assert fs.sliced(identity, twice)(x).tolist() == [0, 0, 0, 0, 5, 6, 0, 0]
    other = Watched(x)
    assert fs.sliced(np.add, [twice, fs.ConcatSlicer(2, slice=1, unslice=None)])(x, other).sum() == 22
    assert other.seen.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


def test_a_plugin_with_its_own_merger():
    x = noise(16, 16)
    found = fs.sliced(bent, fs.MaskedSlicer(FromScratch((4, 4)), corner()))(x)
    close(found[2:4, 4:6], fs.sliced(bent, FromScratch((4, 4)))(x)[2:4, 4:6])


def test_instances(tmp_path):
    x = np.zeros((40, 40), bool)
    x[2:14, 3:6] = x[20:23, 8:30] = x[34:, 34:] = True
    mask = np.array([[1, 1], [1, 1], [1, 1], [0, 0]])
    slicers = [fs.MaskedSlicer(fs.SlidingSlicer((8, 8), overlap=0.25), mask), fs.InstanceUnslicer(threshold=0)]
    model = fs.sliced(lambda piece: ndimage.label(piece)[0], slicers)
    x_kept = x.copy()
    x_kept[32:] = False
    same(model(x), ndimage.label(x_kept)[0])
    same(np.asarray(model.store(tmp_path / "ids.npy", x)), model(x))


def test_by_hand():
    slicers, batch = (
        [fs.MaskedSlicer(fs.ConcatSlicer(2, slice="x"), "m")],
        {"x": np.arange(6), "m": np.array([0, 1, 0])},
    )
    pieces = fs.forward_slicers(slicers, batch)
    assert [piece["x"].tolist() for piece in pieces] == [[2, 3]]
    for original in (batch, None):
        assert fs.reverse_slicers(slicers, pieces, original)["x"].tolist() == [0, 0, 2, 3, 0, 0]


def test_store_reads_only_the_chunks_that_it_needs(tmp_path):
    class Counting(zarr.storage.WrapperStore):
        seen = set()  # noqa: RUF012

        async def get(self, key, *args, **kwargs):
            self.seen.add(key)
            return await super().get(key, *args, **kwargs)

    x, mask = noise(256, 256), np.eye(8, dtype=bool)
    zarr.create_array(tmp_path / "in.zarr", data=x, chunks=(32, 32))
    slide = zarr.open_array(Counting(zarr.storage.LocalStore(tmp_path / "in.zarr")))
    model = fs.sliced(calls := Recorder(np.square), fs.MaskedSlicer(fs.SlidingSlicer((16, 16)), mask))
    same(model.store(tmp_path / "out.zarr", slide)[:], x**2 * np.kron(mask, np.ones((32, 32), "float32")))
    assert {key for key in Counting.seen if key.startswith("c/")} == {f"c/{n}/{n}" for n in range(8)}
    assert len(calls.calls) == 8 * 4


def test_a_resume_refuses_another_mask(tmp_path):
    def stored(mask):
        model = fs.sliced(np.square, fs.MaskedSlicer(fs.SlidingSlicer((4, 4)), mask))
        return np.asarray(model.store(tmp_path / "out.npy", noise(16, 16), resume=True))

    same(stored(corner()), stored(corner()))
    with pytest.raises(fs.SlicingError, match="the pieces that the mask keeps"):
        stored(corner().T)


def test_configs_pickles_subclasses_and_the_kit():
    class Empty(fs.MaskedSlicer):
        pass

    x, slicer = noise(16, 16), fs.MaskedSlicer(fs.SlidingSlicer((4, 4)), corner(), min_share=0.25)
    assert fs.from_config(json.loads(json.dumps(slicer.get_config()))) == pickle.loads(pickle.dumps(slicer)) == slicer
    same(fs.sliced(bent, Empty(fs.SlidingSlicer((4, 4)), corner()))(x), fs.sliced(bent, slicer)(x))
    assert repr(fs.sliced(bent, slicer).plan(x)).endswith("of which the mask keeps 1>")
    fs.check_slicer(slicer, x)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (np.ones((2, 2, 2)), fs.SlicingError, r"input's rank, or one axis for each of the cut axes \[2, 3\]"),
        (np.full((2, 2), np.nan), fs.SlicingError, "holds NaN"),
        (np.ones((0, 2)), fs.SlicingError, "at least one cell"),
        (np.ma.ones((2, 2)), TypeError, "masked array"),
        (None, TypeError, "array of bools or numbers"),
        (True, TypeError, "takes keys"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        fs.sliced(identity, fs.MaskedSlicer(fs.SlidingSlicer((..., 4, 4)), mask))(noise(1, 1, 8, 8))


def test_other_bad_input():
    with pytest.raises(fs.SlicingError, match="Halves has no plan.*Give it a _plan"):
        fs.MaskedSlicer(Halves(), [1])
    with pytest.raises(fs.SlicingError, match="beside the MaskedSlicer"):
        fs.MaskedSlicer(fs.MeanUnslicer(), [1])
    with pytest.raises(fs.SlicingError, match="from 0 to 1"):
        fs.MaskedSlicer(fs.ConcatSlicer(2), [1], min_share=50)


def plan_under(mask_shape, shape, slicer):
    slicer = fs.SlidingSlicer(slicer) if isinstance(slicer, tuple) else slicer
    return fs.sliced(identity, fs.MaskedSlicer(slicer, np.ones(mask_shape, bool))).plan(np.broadcast_to(0.0, shape))


@pytest.mark.parametrize(
    ("mask_shape", "shape", "slicer", "words"),
    [
        ((20, 10), (40, 80), (4, 4), "another order"),
        ((8, 32), (128, 32), (8, 8), "another order"),
        ((104, 100), (100, 104), (8, 8), "another order"),
        ((47, 31), (1000, 1500, 3), (64, 64, -1), "another order"),
        ((32, 32, 64), (64, 256, 256), (16, 64, 64), "another order"),
        ((16, 8, 32), (1, 32, 64, 128), (..., 16, 16, 16), "another order"),
        ((64, 48, 3), (3, 64, 48), (-1, 8, 8), "another order"),
        ((128, 100), (128, 128), (8, 8), "cropped, padded"),
        ((128, 40), (128, 32), (8, 8), "cropped, padded"),
        ((100, 120), (3, 128, 128), (-1, 8, 8), "cropped, padded"),
        ((64, 64), (128, 32), (8, 8), "cropped, padded"),
        ((39, 8, 8), (40, 8, 8), fs.AxisSlicer(0), "each other's masks"),
        ((2, 4, 4), (3, 8, 8), (1, 4, 4), "each other's masks"),
        ((2, 1, 4), (3, 1, 4), (1, -1, 4), "each other's masks"),
        ((2, 4), (4, 16), (1, 4), "each other's masks"),
        ((2, 1, 8, 8), (4, 3, 16, 16), (2, -1, 4, 4), "each other's masks"),
        ((4, 1, 8, 8), (8, 3, 16, 16), (..., 4, 4), "each other's masks"),
        ((40, 1, 8, 8), (64, 3, 64, 64), (1, -1, 8, 8), "each other's masks"),
        ((2,), (3, 8), fs.AxisSlicer(0), "each other's masks"),
        ((7,), (8, 3), fs.ConcatSlicer(2), "each other's masks"),
        ((2, 8, 8), (4, 8, 8), fs.NestedSlicer(fs.AxisSlicer(0), fs.HaloSlicer((4, 4), 1)), "each other's masks"),
    ],
)
def test_a_mask_of_another_shape_is_refused(mask_shape, shape, slicer, words):
    with pytest.raises(fs.SlicingError, match=words):
        plan_under(mask_shape, shape, slicer)


@pytest.mark.parametrize(
    ("mask_shape", "shape", "slicer"),
    [
        ((31, 46), (1000, 1500, 3), (64, 64, -1)),
        ((32, 47), (1000, 1500, 3), (64, 64, -1)),
        ((512, 341), (600, 400), (64, 64)),
        ((64, 64), (3000, 5000), (256, 256)),
        ((80, 160), (40, 80), (4, 4)),
        ((20, 5), (40, 20), (4, 4)),
        ((1, 5), (40, 20), (4, 4)),
        ((20, 16, 16), (20, 128, 128), (1, 32, 32)),
        ((5, 128, 128), (20, 128, 128), (4, 32, 32)),
        ((12, 32, 32), (1, 1, 20, 128, 128), (..., 4, 32, 32)),
        ((50, 64, 64), (100, 64, 64), fs.AxisSlicer(0)),
        ((8, 16, 16), (16, 32, 32), fs.NestedSlicer(fs.AxisSlicer(0), fs.HaloSlicer((8, 8), 1))),
        ((8, 8, 1), (16, 16, 3), (4, 4, -1)),
        ((4, 1, 8, 8), (4, 3, 64, 64), (1, -1, 8, 8)),
        ((1, 1, 8, 8), (4, 3, 64, 64), (1, -1, 8, 8)),
        ((3,), (5, 8), fs.ConcatSlicer(2)),
        ((70,), (100,), (10,)),
    ],
)
def test_a_mask_on_other_cells_is_taken(mask_shape, shape, slicer):
    plan = plan_under(mask_shape, shape, slicer)
    assert len(plan.kept) == len(plan) > 1


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_mask_costs_few_bytes_for_each_window(is_nested):
    windows, mask = fs.SlidingSlicer((4, 4)), np.zeros((100, 100), bool)
    mask[50, 20:22] = True
    slicer = fs.NestedSlicer(fs.HaloSlicer((400, 400), 0), windows) if is_nested else windows
    tracemalloc.start()
    try:
        plan = fs.sliced(identity, fs.MaskedSlicer(slicer, mask)).plan(np.broadcast_to(0.0, (4000, 4000)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(plan), len(plan.kept)) == (1_000_000, 200)
    assert peak < 20 * len(plan)
