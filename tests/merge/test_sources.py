"""SourceUnslicer."""

import itertools

import numpy as np
import pytest
import torch

import fe_slicing as fs
from fe_slicing.merge._sources import best_order
from tests.streams.chunking import chunks_of, joined
from tests.support import close, every_backend, in_numpy, noise, run

WINDOWS = fs.SlidingSlicer((..., 16), overlap=0.25)


def shuffled(x, axis=0):
    """A perfect separator, whose input is the sources themselves. It keeps their order only where they start with 0."""
    rng = np.random.default_rng(int(abs(x.sum()) * 1000))
    for sample in np.ndindex(x.shape[:axis]) if x.flat[0] else ():
        x[sample] = x[sample][rng.permutation(x.shape[axis])]
    return x


def voices(*shape):
    x = noise(*shape)
    x.flat[0] = 0
    return x


@every_backend
@pytest.mark.parametrize(
    "slicer",
    [
        WINDOWS,
        fs.SlidingSlicer((-1, 16), overlap=0.8, unslice_mode="hann", pad_mode="partial"),
        fs.SlidingSlicer((-1, 16), strides=11, unslice_mode="crop", pad_mode="constant"),
        fs.HaloSlicer((-1, 4), (0, (9, 2))),
    ],
    ids=repr,
)
def test_the_sources_keep_the_order_of_the_first_window(slicer, backend):
    x, slicers = voices(4, 203), [slicer, fs.SourceUnslicer()]
    assert np.abs(run(shuffled, slicer, x, backend) - x).max() > 1
    close(run(shuffled, slicers, x, backend), x)
    function = fs.sliced(in_numpy(shuffled, backend), slicers)
    close(joined(function.stream(fs.to_tensor(own, backend) for own in chunks_of(x, 0))), x)


def test_a_stream_orders_its_first_causal_tiles_by_real_cells():
    turns, x = itertools.count(), np.array([[5.0, 1, -1, -1] + [0] * 20, [0.0, -1, 1, 1] + [1] * 20])
    slicers = [fs.HaloSlicer((-1, 2), (0, (20, 0))), fs.SourceUnslicer()]
    function = fs.sliced(lambda piece: np.roll(piece, next(turns), 0), slicers)
    close(joined(function.stream(np.split(x, 12, -1))), x)


@pytest.mark.parametrize("key", [None, 0])
def test_two_for_one_output_are_refused(key):
    with pytest.raises(fs.SlicingError, match="would reorder the same output"):
        fs.sliced(np.copy, [WINDOWS, fs.SourceUnslicer(key), fs.SourceUnslicer(key, axis=1)])


@pytest.mark.parametrize("options", [{}, {"slices_per_call": 4, "join": "concat"}, {"workers": 2}], ids=str)
def test_each_sample_gets_its_own_order(options):
    def model(batch):
        return np.concatenate([shuffled(own, 1) for own in np.split(batch, len(batch) // 3)])

    x = voices(3, 3, 2, 150)
    close(fs.sliced(model, [WINDOWS, fs.SourceUnslicer(axis=1)], **options)(x), x)


def test_the_slicer_scales_moves_and_finishes_as_it_would():
    def model(x):
        return {"voices": shuffled(x.copy(), 1).repeat(2, -1).transpose(0, 2, 1), "mixture": x.sum(1)}

    options = {"scale": {"voices": 2}, "out_axes": {"voices": [1]}, "finish": {"voices": np.abs}}
    slicers, x = (
        [fs.SlidingSlicer((..., 16), strides=10, **options), fs.SourceUnslicer("voices", axis=-1)],
        voices(2, 3, 99),
    )
    result = fs.sliced(model, slicers)(x)
    close(result["voices"], np.abs(x).repeat(2, -1).transpose(0, 2, 1))
    close(result["mixture"], x.sum(1))


def test_memory_store_and_lazy_keep_one_order_through_all_blocks(tmp_path):
    x, slicers = voices(3, 60_000), [fs.SlidingSlicer((-1, 500), overlap=0.6), fs.SourceUnslicer()]
    function = fs.sliced(shuffled, slicers, memory="300kB")
    close(function(x), x)
    close(np.asarray(function.store(tmp_path / "voices.npy", x)), x)
    lazy = function.lazy(x)
    close(joined(lazy[:, start : start + 700] for start in range(0, 60_000, 700)), x)
    with pytest.raises(fs.SlicingError, match="With SourceUnslicer.*read out of order"):
        function.lazy(x)[:, 40_000:]


def test_in_a_network_by_hand_and_from_a_config():
    x, unslicer = voices(3, 80), fs.SourceUnslicer("y")
    slicers = [
        fs.SlidingSlicer((..., 16), overlap=0.25, slice="x", unslice=None),
        fs.from_config(unslicer.get_config()),
    ]
    network = fs.Network([fs.LambdaOp(lambda x: shuffled(np.array(x)), inputs="x", outputs="y")], slicers=slicers)
    close(network.transform({"x": x}, "infer")["y"], x)
    pieces = [{**piece, "y": shuffled(piece["x"])} for piece in fs.forward_slicers(slicers, {"x": x})]
    close(fs.reverse_slicers(slicers, pieces, {"x": x})["y"], x)


def test_gradients_pass_through():
    x, turns = torch.rand(2, 60, requires_grad=True), itertools.count()
    function = fs.sliced(lambda x: (x - 0.5).roll(next(turns), 0), [WINDOWS, fs.SourceUnslicer()], gradients=True)
    function(x)[0].sum().backward()
    close(x.grad, np.repeat([[1.0], [0.0]], 60, 1))


def test_the_best_order_is_that_of_a_search_through_all():
    for count in (1, 2, 3, 4, 5, 6):
        assert best_order(np.zeros((count, count))) == list(range(count))
        for gains in noise(20, count, count):
            best = max(
                itertools.permutations(range(count)), key=lambda order, own=gains: own[range(count), order].sum()
            )
            assert best_order(gains) == list(best)


@pytest.mark.parametrize(
    ("slicer", "axis", "shape", "message"),
    [
        (fs.SlidingSlicer((-1, 16)), 0, (2, 64), "do not overlap"),
        (WINDOWS, 1, (2, 64), "is cut on axis 1"),
        (WINDOWS, 0, (1, 2, 64), "that is axis=1"),
        (WINDOWS, 0, (17, 64), "limit is 16"),
        (fs.SlidingSlicer((-1, 4, 16), overlap=0.5), 0, (2, 9, 64), r"the axes \[1, 2\] are cut"),
        (fs.ConcatSlicer(8, axis=1), 0, (2, 64), "needs a SlidingSlicer or a HaloSlicer"),
        (fs.NestedSlicer(WINDOWS, fs.FlipSlicer([1])), 0, (2, 64), "needs a SlidingSlicer or a HaloSlicer"),
    ],
)
def test_what_cannot_be_ordered_is_refused(slicer, axis, shape, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.sliced(np.copy, [slicer, fs.SourceUnslicer(axis=axis)])(noise(*shape))
