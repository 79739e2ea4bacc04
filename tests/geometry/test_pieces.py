"""Pieces know where they lie."""

import dataclasses

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.network.models import linear
from tests.slicer.public_windows import Listed, Spread
from tests.store.test_results import check_stored
from tests.support import KINDS, Halves, Recorder, close, every_backend, every_trainer, identity, noise, run, same

CELLS = np.arange(3 * 11 * 9.0).reshape(3, 11, 9) + 1
SLICERS = [
    *(fs.SlidingSlicer((-1, 4, 4), 3, mode, -9) for mode in ("cover", "constant", "mirror", "partial")),
    fs.SlidingSlicer((1, 5, -1), overlap=0.5, squeeze_window=True),
    fs.HaloSlicer((-1, 4, 3), 2),
    fs.HaloSlicer((-1, 4, 3), 2, pad_mode="constant", pad_val=-9),
    fs.AxisSlicer(1),
    fs.ConcatSlicer(4, axis=-1),
    Spread((-1, 5, 4)),
    fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((4, 4), 3, "constant", -9)),
    fs.NestedSlicer(fs.HaloSlicer((-1, 6, -1), 1, pad_mode="edge"), fs.SlidingSlicer((-1, 4, 5), 3, "constant", -9)),
    fs.NestedSlicer(fs.ConcatSlicer(2), fs.NestedSlicer(fs.AxisSlicer(2), fs.HaloSlicer((-1, 4), 1))),
]
FLIPPED = [
    fs.FlipSlicer((1, -1)),
    fs.NestedSlicer(fs.SlidingSlicer((-1, 4, 4), 3, "constant", -9), fs.FlipSlicer((1, 2))),
    fs.NestedSlicer(fs.FlipSlicer(1), fs.HaloSlicer((-1, 4, 3), 1, pad_mode="constant", pad_val=-9)),
]


class Keeper(fs.Slicer):
    """Gives each result with its piece."""

    def _merger(self, context):
        kept = self.kept = []

        class Keep(fs.Merger):
            def add(self, index, value):
                kept.append((context.piece(index), value))

            def result(self):
                return np.zeros(())

        return Keep()


def pieces_of(slicer, x, **options):
    fs.sliced(identity, [slicer, keeper := Keeper()], **options)(x)
    return keeper.kept


@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize("slicer", SLICERS + FLIPPED, ids=repr)
def test_each_cell_lies_where_its_piece_says(slicer, slices_per_call):
    plan, owners = fs.sliced(identity, slicer).plan(CELLS), np.zeros(CELLS.shape, int)
    found = pieces_of(slicer, CELLS, slices_per_call=slices_per_call, join="stack")
    assert [piece for piece, _ in found] == [plan.piece(index) for index in range(len(plan))]
    for index, (piece, value) in enumerate(found):
        same(plan.cut(CELLS, index), value)
        assert (piece.index, piece.window) == (index, plan.window(index))
        held = CELLS[piece.window]
        assert all(held.shape[axis] == CELLS.shape[axis] for axis in set(range(3)) - set(piece.axes))
        offsets = [abs(np.r_[window] - origin) for window, origin in zip(piece.window, piece.origin, strict=True)]
        if value.ndim < 3:
            value = np.expand_dims(value, [axis for axis in piece.axes if held.shape[axis] == 1][-1])
        same(value[np.ix_(*offsets)], held)
        assert np.isin(CELLS[piece.core], held).all()
        owners[piece.core] += 1
    assert len(np.unique(owners)) == 1
    assert owners.max() == 1 or slicer in FLIPPED


@pytest.mark.parametrize("slicer", [fs.SlidingSlicer((5,), 3), Spread((5,))], ids=repr)
def test_a_core_is_what_crop_keeps(slicer):
    x = np.arange(12)
    cropping = type(slicer)((5,), **({"strides": 3} if type(slicer) is fs.SlidingSlicer else {}), unslice_mode="crop")
    firsts = fs.sliced(lambda piece: piece * 0 + piece[0], cropping)(x)
    for piece, _ in pieces_of(slicer, x):
        assert set(firsts[piece.core]) == set(piece.origin)


def test_a_piece_is_frozen_and_holds_no_data():
    piece = fs.sliced(identity, fs.HaloSlicer((-1, 4), 1, pad_mode="edge")).plan(np.ones((2, 8))).piece(-1)
    assert piece == fs.Piece(1, (1,), (slice(0, 2), slice(3, 8)), (0, 3), (slice(0, 2), slice(4, 8)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        piece.index = 0


def test_pieces_are_made_only_when_asked_for(monkeypatch):
    made = []
    monkeypatch.setattr(fs.Piece, "__init__", lambda *args: made.append(args))
    same(fs.sliced(identity, SLICERS[-1], slices_per_call=2)(CELLS), CELLS)
    assert not made


def test_an_inner_merger_is_told_places_in_the_whole_input():
    origins = []

    class Inner(fs.ConcatSlicer):
        def _merger(self, context):
            origins.extend(context.piece(index).origin for index in range(context.count))
            return super()._merger(context)

    fs.sliced(identity, fs.NestedSlicer(fs.AxisSlicer(0), fs.NestedSlicer(fs.ConcatSlicer(4), Inner(3))))(noise(2, 6))
    assert origins == [(row, start) for row in (0, 1) for start in (0, 3, 4)]


def test_an_unslicer_by_hand_gets_the_pieces_that_were_not_skipped():
    keeper, batch = Keeper(unslice="x"), {"x": np.array([0, 0, 1, 1, 0, 0, 1, 1])}
    slicers = [fs.SlidingSlicer((2,), slice="x", unslice=None, skip=lambda piece: not piece.any()), keeper]
    for original in (batch, None):
        fs.reverse_slicers(slicers, fs.forward_slicers(slicers, batch), original)
        assert [piece.origin for piece, _ in keeper.kept] == [(2,), (6,)]


class Backwards(fs.ConcatSlicer):
    def _slice_batch(self, batch):
        return super()._slice_batch(batch)[::-1]


@pytest.mark.parametrize("slicer", [Halves(), Backwards(2)], ids=repr)
def test_a_plain_hook_does_not_say_where_pieces_lie(slicer):
    with pytest.raises(fs.SlicingError, match="Give it a _plan"):
        pieces_of(slicer, noise(4))
    with pytest.raises(fs.SlicingError, match="Give it a _plan"):
        fs.sliced(lambda x, at: x, slicer, origin="at")(noise(4))


def placed(x, at):
    """Adds each cell's position on the last axis. Each piece has one row."""
    return x + at[:, -1:] + np.arange(x.shape[-1], dtype=x.dtype)


def test_the_model_can_be_told_its_origin():
    tiled = fs.sliced(lambda x, origin: x + origin[0, 0] + np.arange(4), fs.SlidingSlicer((4,)), origin="origin")
    same(tiled(np.zeros(10)), np.arange(10.0))


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((1, 4), (1, 3), "constant", skip=lambda piece: False),
        fs.HaloSlicer((1, 4), (0, 2), pad_mode="edge"),
        fs.NestedSlicer(fs.ConcatSlicer(1), Spread((-1, 4))),
    ],
    ids=repr,
)
def test_origins_are_those_of_the_whole_input_in_any_call_and_block(slicer, slices_per_call, backend):
    x, options = noise(2, 21), {"origin": "at", "slices_per_call": slices_per_call}
    close(run(placed, slicer, x, backend, **options), x + np.arange(21))
    if backend == "np":
        check_stored(fs.sliced(placed, slicer, **options), x)
        assert fs.sliced(placed, slicer, **options).verify(x) < 1e-5


def test_an_origin_is_an_integer_array_of_the_models_framework():
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, x, at):
            seen.append(at)
            return x

    fs.sliced(Model(1, 1), fs.SlidingSlicer((-1, 4)), origin="at", slices_per_call=2, join="concat")(noise(3, 10))
    assert [(at.dtype, at.tolist()) for at in seen] == [(torch.int64, [[0, 0], [0, 4]]), (torch.int64, [[0, 6]])]


def test_origins_can_be_traced_and_recomputed():
    x, windows = noise(1, 10), fs.SlidingSlicer((-1, 4))
    close(jax.jit(fs.sliced(placed, windows, origin="at"))(x), x + np.arange(10))
    traced = tf.function(fs.sliced(lambda x, at: x * 0 + tf.cast(at[0, 1], x.dtype), windows, origin="at"))
    close(traced(x), np.array([[0, 0, 0, 0, 4, 4, 5, 5, 6, 6]]))
    tensor = torch.tensor(x, requires_grad=True)
    fs.sliced(lambda x, at: x * at[0, 1], windows, origin="at", recompute=True)(tensor).sum().backward()
    close(tensor.grad, traced(x))


@every_trainer
@pytest.mark.parametrize("slices_per_call", [1, 2])
@pytest.mark.parametrize("is_sliced", [True, False])
def test_a_network_gives_origins_under_a_key(backend, slices_per_call, is_sliced):
    cast = (lambda at: at.float()) if backend == "torch" else (lambda at: tf.cast(at, "float32"))
    rows = fs.LambdaOp(lambda p, at: p * 0 + cast(at)[:, :1], inputs=("pred", "at"), outputs="row")
    slicer = fs.ConcatSlicer(2, slice="x", unslice="row", mode="eval" if is_sliced else "train")
    ops = [fs.ModelOp(linear(backend), "x", "pred"), rows]
    network = fs.Network(ops, slicers=[slicer], slices_per_call=slices_per_call, origin="at")
    result = network.transform({"x": noise(5, 3)}, "eval")
    assert isinstance(result["row"], KINDS[backend])
    assert "at" not in result
    assert fs.to_number(result["row"])[:, 0].tolist() == ([0, 0, 2, 2, 4] if is_sliced else [0] * 5)


def test_an_origin_needs_a_name_of_its_own():
    with pytest.raises(TypeError, match="origin must be"):
        fs.sliced(identity, fs.AxisSlicer(0), origin=True)
    with pytest.raises(fs.SlicingError, match="also passed"):
        fs.sliced(placed, fs.AxisSlicer(0), origin="at")(noise(2, 2), at=3)
    with pytest.raises(fs.SlicingError, match="also gives"):
        fs.Network([fs.LambdaOp(identity, "x", "y")], origin="x").transform({"x": noise(2)}, "eval")


class Shuffled(fs.SlidingSlicer):
    def _plan(self, context):
        edges = [0, *sorted(context.rng.choice(np.arange(1, context.shape[0]), 4, False).tolist()), context.shape[0]]
        return Listed([((edges[i], edges[i + 1]),) for i in context.rng.permutation(5)])


def test_a_random_plan_follows_the_seed_and_is_new_for_each_batch():
    x, calls = np.arange(40.0), []
    for seed in (1, None, 1):
        if seed:
            np.random.seed(seed)
        same(fs.sliced(model := Recorder(), Shuffled((4,)))(x), x)
        calls.append([call.tolist() for call in model.calls])
    assert calls[0] == calls[2] != calls[1]


def test_a_random_plan_is_one_plan_side_by_side_by_hand_nested_and_stored():
    x = np.arange(40.0)
    beside = [Shuffled((4,), slice=0), Shuffled((4,), slice=1, unslice=None)]
    same(fs.sliced(np.add, beside)(x, x), 2 * x)
    slicers = [Shuffled((4,), slice="x")]
    same(fs.reverse_slicers(slicers, fs.forward_slicers(slicers, {"x": x}), {"x": x})["x"], x)
    same(fs.sliced(model := Recorder(), fs.NestedSlicer(fs.AxisSlicer(0), Shuffled((4,))))(np.stack([x, x]))[1], x)
    assert model.shapes[:5] != model.shapes[5:]
    same(fs.sliced(identity, Shuffled((4,))).store(np.zeros(40), x), x)
    with pytest.raises(fs.SlicingError, match="a random plan"):
        jax.jit(fs.sliced(identity, Shuffled((4,))))(x)
    fs.check_slicer(Shuffled((4,)), x)


class Marked(fs.SlidingSlicer):
    def _plan(self, context):
        mask = context.read("mask")
        assert type(mask) is np.ndarray
        assert not mask.flags.writeable
        return Listed([((at, at + 2),) for at in np.flatnonzero(mask).tolist()])


@every_backend
def test_a_plan_can_read_the_batch(backend):
    x, mask = fs.to_tensor((np.ones((2, 6), "float32"), np.eye(6, dtype="int32")[[0, 3]]), backend)
    tiled = fs.sliced(lambda x, mask: x, Marked((2,)))
    assert fs.to_number(tiled(x[1], mask=mask[1])).tolist() == [0, 0, 0, 1, 1, 0]
    rows = fs.NestedSlicer(fs.AxisSlicer(0, slice=(0, "mask"), unslice=0), Marked((2,), slice=0))
    result = fs.sliced(lambda x, mask: x, rows)(x, mask=mask)
    assert fs.to_number(result).tolist() == [[1, 1, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0]]
    with pytest.raises(fs.SlicingError, match="reads the key 'mask'"):
        tiled(x[0])


def test_a_merger_is_told_the_halos_and_what_wraps():
    contexts = []

    class Asking(Keeper):
        def _merger(self, context):
            contexts.append(context)
            return super()._merger(context)

    tiles = fs.HaloSlicer((4, 4), (1, 2), pad_mode=("edge", "wrap"))
    fs.sliced(identity, [fs.NestedSlicer(fs.AxisSlicer(0), tiles), Asking()])(noise(2, 4, 8))
    assert contexts[0].halos == {1: 1, 2: 2}
    assert [contexts[0].wrapped(index, (1, 2)) for index in (0, 1)] == [{2: range(-2, 6)}, {2: range(2, 10)}]
    assert contexts[0].wrapped(0, (0, 1)) == {}


def test_reading_cores_that_overlap_is_refused():
    class Corner(fs.SlidingSlicer):
        def _plan(self, context):
            return Listed([((0, 4), (0, 4)), ((0, 4), (2, 6)), ((2, 6), (0, 4))])

    for slicer in (Corner((4, 4)), fs.NestedSlicer(Corner((4, 4)), fs.ConcatSlicer(4))):
        found = [piece for piece, _ in pieces_of(slicer, noise(6, 6))]
        assert [piece.origin for piece in found] == [(0, 0), (0, 2), (2, 0)]
        assert found[1] == fs.sliced(identity, slicer).plan(noise(6, 6)).piece(1)
        with pytest.raises(fs.SlicingError, match="cores overlap"):
            found[1].core  # noqa: B018
        with pytest.raises(fs.SlicingError, match="cores overlap"):
            fs.sliced(np.argwhere, [slicer, fs.PointUnslicer(format="ij")])(noise(6, 6))
