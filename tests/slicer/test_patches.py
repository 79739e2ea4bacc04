"""PatchSlicer."""

import json
from collections import Counter

import jax
import numpy as np
import pytest
import xarray

import fe_slicing as fs
from tests.support import Lazy, Recorder, close, every_backend, identity, noise, run, same


def starts(slicer, **data):
    pieces = fs.forward_slicers([slicer], data)
    return [int(piece["x"].ravel()[0]) for piece in pieces]


@every_backend
@pytest.mark.parametrize("per_call", [1, 4])
def test_patches_lie_where_their_origins_say(backend, per_call):
    x = noise(3, 2, 20, 17)

    def model(piece, at):
        for own, (sample, _, row, column) in zip(piece, at, strict=True):
            same(own, x[sample, :, row : row + 5, column : column + 4])
        return at

    origins = run(
        model,
        [fs.PatchSlicer((1, -1, 5, 4), 30), fs.ConcatUnslicer()],
        x,
        backend,
        origin="at",
        slices_per_call=per_call,
    )
    assert (len(origins), set(origins[:, 0])) == (30, {0, 1, 2})


def test_every_place_is_as_likely():
    np.random.seed(0)
    counts = Counter(starts(fs.PatchSlicer((3,), 4000, "x"), x=np.arange(6)))
    assert sorted(counts) == [0, 1, 2, 3]
    assert all(900 < count < 1100 for count in counts.values())


@pytest.mark.parametrize("cell", [(0, 0, 0), (1, 59, 30), (1, 20, 63)])
def test_a_share_holds_the_foreground_anywhere_in_the_patch(cell):
    x, y = noise(2, 3, 60, 64), np.zeros((2, 60, 64), "uint8")
    y[cell] = 2
    patches = fs.PatchSlicer((1, ..., 4, 4), 400, ("x", "y"), foreground="y", share=0.75, seed=0)
    pieces = fs.forward_slicers([patches], {"x": x, "y": y})
    held = [piece for piece in pieces if piece["y"].any()]
    assert 300 <= len(held) < 305
    assert any(not piece["y"].any() for piece in pieces[:20])
    for piece in held:
        same(piece["x"][0][:, piece["y"][0] > 0][:, 0], x[cell[0], :, cell[1], cell[2]])
    assert len({piece["y"].argmax() for piece in held}) == {0: 1, 59: 4, 20: 4}[cell[1]]


def test_a_share_of_one_patch_holds_over_many_batches():
    patches, x = fs.PatchSlicer((1,), 1, "x", foreground="x", share=0.3, seed=0), np.eye(1000, dtype=int)[7]
    assert 120 < sum(starts(patches, x=x)[0] for _ in range(500)) < 180


def test_without_any_foreground_they_lie_anywhere():
    patches = fs.PatchSlicer((1,), 200, "x", foreground="y", share=1, seed=0)
    assert set(starts(patches, x=np.arange(5), y=np.array([0, np.nan, 0, 0, 0]))) == set(range(5))


def test_draws_are_new_for_each_batch_and_follow_the_seed():
    def drawn(seed, global_seed):
        np.random.seed(global_seed)
        patches = fs.PatchSlicer((2,), 5, "x", seed=seed)
        return [starts(patches, x=np.arange(1000)) for _ in range(2)], np.random.rand()

    assert drawn(None, 0) == drawn(None, 0) != drawn(None, 1)
    assert drawn(7, 0)[0] == drawn(7, 1)[0] != drawn(8, 0)[0]
    assert drawn(7, 0)[1] == np.random.RandomState(0).rand()
    assert all(first != second for (first, second), _ in (drawn(None, 0), drawn(7, 0)))


@pytest.mark.parametrize("seed", [None, 0])
def test_inside_a_nesting_each_outer_piece_has_its_own(seed):
    nested = fs.NestedSlicer(fs.AxisSlicer(0, "x", None), fs.PatchSlicer((2,), 1, "x", seed=seed))
    assert len(set(starts(nested, x=np.tile(np.arange(10_000), (6, 1))))) > 3


@pytest.mark.parametrize("seed", [None, 0])
def test_it_cannot_be_traced(seed):
    with pytest.raises(fs.SlicingError, match="a random plan cannot work under"):
        jax.jit(fs.sliced(identity, [fs.PatchSlicer((2,), 1, seed=seed), fs.MeanUnslicer()]))(np.ones(9))


def test_a_short_axis_is_padded_and_a_lazy_array_is_read_in_patches():
    lazy, model = Lazy(noise(3, 500)), Recorder()
    fs.sliced(model, [fs.PatchSlicer((4, 8), 3), fs.MeanUnslicer()])(lazy)
    assert (model.shapes, lazy.reads) == ([(4, 8)] * 3, [24] * 3)
    assert not any(call[3].any() for call in model.calls)


def test_by_name():
    x = xarray.DataArray(noise(30, 2, 40), dims=("y", "band", "x"))
    y = (x[:, 0] > 2.5).transpose("x", "y")
    patches = fs.PatchSlicer({"x": 3, "y": 5}, 9, ("x", "y"), foreground="y", share=1, seed=0)
    first, second = (fs.forward_slicers([patches], {"x": x, "y": y.expand_dims(band=2)}) for _ in range(2))
    assert all(piece["x"].shape == (5, 2, 3) and piece["x"][:, 0].max() > 2.5 for piece in first)
    assert not np.array_equal(*([piece["x"] for piece in own] for own in (first, second)))


def test_it_conforms_and_has_a_config():
    patches = fs.PatchSlicer((-1, 3, 2), 4)
    fs.check_slicer(patches, noise(2, 7, 6))
    assert fs.from_config(json.loads(json.dumps(patches.get_config()))) == patches
    close(fs.sliced(np.mean, [patches, fs.MeanUnslicer()])(np.full((2, 7, 6), 3.0)), 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.PatchSlicer((4,), 0), "count must be at least 1"),
        (lambda: fs.PatchSlicer((-1,), 1), "cuts no axis"),
        (lambda: fs.PatchSlicer((4,), 1, foreground="y", share=33), "from 0 to 1"),
        (lambda: fs.PatchSlicer((4,), 1, share=0.9), "no effect without foreground"),
        (lambda: fs.PatchSlicer({"t": 4}, 1, "x", foreground="y"), "Add it to `slice`"),
        (lambda: starts(fs.PatchSlicer((4,), 1, "x", foreground="y"), x=np.ones(9)), "reads the key 'y'"),
        (
            lambda: starts(fs.PatchSlicer((4,), 1, "x", foreground="y"), x=np.ones(9), y=np.ones(8)),
            "differ on cut axis",
        ),
        (lambda: starts(fs.PatchSlicer((4,), 1, "x"), x=np.ones((1, 9))), "size has 1 entries"),
        (lambda: fs.sliced(identity, fs.PatchSlicer((4,), 1))(np.ones(9)), "No slicer merges"),
        (lambda: fs.sliced(identity, fs.PatchSlicer((4,), 1)).store(np.ones(9), np.ones(9)), "store cannot use"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        make()
