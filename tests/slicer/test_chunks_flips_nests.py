import itertools

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import Halves, Lazy, Recorder, close, every_backend, identity, noise, run, same


@every_backend
@pytest.mark.parametrize("dtype", ["uint8", "bool", "float16"])
@pytest.mark.parametrize(
    ("slicer", "shape"),
    [
        (fs.AxisSlicer(0), (5,)),
        (fs.AxisSlicer(np.int64(-2)), (2, 5, 3)),
        (fs.ConcatSlicer(np.int64(2)), (5, 3)),
        (fs.ConcatSlicer(9, axis=-1), (2, 5)),
    ],
)
def test_chunks_round_trip_bit_for_bit(backend, slicer, shape, dtype):
    x = noise(*shape, dtype=dtype)
    same(run(identity, slicer, x, backend), x)
    same(run(identity, slicer, x, backend, slices_per_call=2), x)
    same(slicer._unslice_batch(slicer._slice_batch(fs.to_tensor(x, backend)), "x"), x)


def test_nests_of_different_ranks_are_cut_together():
    batch = {"a": noise(3, 5), "b": (noise(5), None)}
    result = fs.sliced(lambda nest: {"out": nest}, fs.ConcatSlicer(2, axis=-1))(batch)["out"]
    same(result["a"], batch["a"])
    same(result["b"][0], batch["b"][0])
    assert result["b"][1] is None


def test_a_chunk_must_keep_its_length():
    with pytest.raises(fs.SlicingError, match="ConcatSlicer, key 0: expected length 4.*MeanUnslicer"):
        fs.sliced(lambda p: p.mean(0), fs.ConcatSlicer(4))(noise(8, 3))
    with pytest.raises(fs.SlicingError, match="ConcatSlicer, key 0: .*MeanUnslicer"):
        fs.sliced(np.mean, fs.ConcatSlicer(4))(noise(8, 3))


@every_backend
@pytest.mark.parametrize("axes", [(1,), (1, -1), (1, 2, 3)])
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_flips_match_the_naive_loop(backend, axes, slices_per_call):
    def model(x):
        return x.cumsum(1).cumsum(2).cumsum(3)

    x = noise(2, 3, 4, 5)
    subsets = [subset for n in range(len(axes) + 1) for subset in itertools.combinations(axes, n)]
    expected = np.mean([np.flip(model(np.flip(x, subset)), subset) for subset in subsets], 0)
    close(run(model, fs.FlipSlicer(axes), x, backend, slices_per_call=slices_per_call), expected)


@every_backend
def test_logits_are_never_flipped(backend):
    def logits(x):
        return np.float32([[5, 1, 0]])

    for x in (noise(1, 4), noise(1, 3, 3)):
        with pytest.raises(fs.SlicingError, match="FlipSlicer, key 0: .*MeanUnslicer"):
            run(logits, fs.FlipSlicer(1), x, backend)
        assert run(logits, [fs.FlipSlicer(1), fs.MeanUnslicer()], x, backend).tolist() == [[5, 1, 0]]


WINDOWS = fs.SlidingSlicer((-1, 4, 5), overlap=0.5, unslice_mode="gaussian")


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 5])
@pytest.mark.parametrize(
    "levels",
    [
        (WINDOWS, fs.FlipSlicer((1, 2))),
        (fs.ConcatSlicer(2), WINDOWS),
        (Halves(), WINDOWS),
        (WINDOWS, Halves()),
        (fs.ConcatSlicer(2), WINDOWS, fs.FlipSlicer(2)),
        (fs.SlidingSlicer((-1, 6, 6), pad_mode="mirror"), fs.HaloSlicer((-1, 2, -1), 1), fs.AxisSlicer(2)),
    ],
)
def test_nesting_equals_one_sliced_inside_another(backend, levels, slices_per_call):
    def model(x):
        return x.cumsum(-1)

    x, expected, nested = noise(3, 7, 8), model, levels[-1]
    for level in reversed(levels):
        expected = fs.sliced(expected, level)
    for level in reversed(levels[:-1]):
        nested = fs.NestedSlicer(level, nested)
    close(run(model, nested, x, backend, slices_per_call=slices_per_call), expected(x))
    close(nested._unslice_batch([model(piece) for piece in nested._slice_batch(x)], 0), expected(x))


def test_the_outer_level_may_itself_be_nested():
    x = noise(3, 7, 8)
    slicer = fs.NestedSlicer(fs.NestedSlicer(fs.ConcatSlicer(2), WINDOWS), fs.FlipSlicer(1))
    close(fs.sliced(identity, slicer, slices_per_call=3)(x), x)


def test_a_lazy_input_is_read_only_in_the_innermost_pieces():
    x = noise(2, 9, 9)
    lazy = Lazy(x)
    slicer = fs.NestedSlicer(
        fs.AxisSlicer(0),
        fs.NestedSlicer(fs.SlidingSlicer((7, 7), pad_mode="mirror"), fs.SlidingSlicer((3, 3))),
    )
    close(fs.sliced(identity, slicer)(lazy), x)
    assert max(lazy.reads) <= 9


def test_skipping_inside_a_nest():
    x = np.float32([[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    model = Recorder(lambda p: p + 1)
    slicer = fs.NestedSlicer(fs.ConcatSlicer(1), fs.SlidingSlicer((-1, 2), skip=lambda p: not p.any(), fill=9))
    assert fs.sliced(model, slicer)(x).tolist() == [[9] * 4, [2, 2, 9, 9], [9] * 4]
    assert fs.sliced(model, slicer)(0 * x).tolist() == [[9] * 4] * 3
    assert len(model.calls) == 2


def test_a_key_that_only_one_level_merges_is_refused():
    with pytest.raises(fs.SlicingError, match=r"NestedSlicer: only one level merges \['y'\]"):
        fs.NestedSlicer(fs.ConcatSlicer(2, slice=("x", "y")), fs.FlipSlicer(1, slice="x"))


def test_levels_cut_their_own_keys_and_pass_data_through_when_off():
    model = Recorder(lambda x, y: x + y[:, None])
    slicer = fs.NestedSlicer(
        fs.ConcatSlicer(2, slice=("x", "y"), unslice="z"),
        fs.FlipSlicer(1, slice="x", unslice="z", mode="test"),
    )
    network, batch = (
        fs.Network([fs.ModelOp(model, ("x", "y"), "z")], slicers=slicer),
        {"x": noise(3, 4), "y": noise(3)},
    )
    for mode, calls in (("eval", 2), ("test", 6)):
        close(network.transform(batch, mode)["z"], batch["x"] + batch["y"][:, None])
        assert len(model.calls) == calls


@pytest.mark.parametrize("outer", [fs.SlidingSlicer((6,), 3), fs.FlipSlicer(0)])
def test_an_inner_fill_is_never_blended_into_computed_cells(outer):
    with pytest.raises(fs.SlicingError, match="blend their fill"):
        fs.sliced(identity, fs.NestedSlicer(outer, fs.SlidingSlicer((2,), skip=lambda p: p[0] == 3)))(np.arange(9.0))


def test_skipped_windows_with_flips_inside():
    slicer = fs.NestedSlicer(fs.SlidingSlicer((4,), 2, skip=lambda p: p[0] > 0, fill=-1), fs.FlipSlicer(0))
    assert fs.sliced(identity, slicer)(np.arange(6.0)).tolist() == [0, 1, 2, 3, -1, -1]
    assert fs.sliced(identity, slicer)(np.ones(6)).tolist() == [-1] * 6
