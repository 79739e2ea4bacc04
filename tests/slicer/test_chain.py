"""ChainSlicer."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr
import zarr

import fe_slicing as fs
from benchmarks import scenes
from tests.merge.scenes import blobs, label, objects_in, replaying, segment
from tests.support import Halves, Recorder, close, every_backend, identity, noise, run, same

TILES, WHOLE = fs.SlidingSlicer((16, 16), overlap=0.25), fs.SlidingSlicer((99, 99), pad_mode="partial")
CHAIN, OBJECTS, MASK = fs.ChainSlicer(TILES, WHOLE), fs.BoxUnslicer(format="ijij"), blobs((40, 44), share=0.3)


def test_each_slicers_pieces_reach_the_model_in_turn():
    x, model, apart = noise(30, 30), Recorder(), Recorder()
    fs.sliced(model, CHAIN)(x)
    for slicer in (TILES, WHOLE):
        fs.sliced(apart, slicer)(x)
    assert [call.tolist() for call in model.calls] == [call.tolist() for call in apart.calls]
    assert "10 pieces: 9 pieces" in repr(fs.sliced(model, CHAIN).plan(x))


@pytest.mark.parametrize("least_share", [1, 0.5, 0])
@pytest.mark.parametrize("sizes", [(256, 1600), (1600, 256), (256, 700, 1600)])
@pytest.mark.parametrize("seed", [10, 11])
def test_objects_of_all_sizes_come_once(seed, sizes, least_share):
    boxes, rng = scenes.all_sizes(seed), np.random.default_rng(seed)
    chain = fs.ChainSlicer(*(fs.SlidingSlicer((min(size, 1200), size), overlap=0.25) for size in sizes))
    found = replaying(lambda at: scenes.seen_shrunk(at, boxes, rng, least_share), chain, fs.BoxUnslicer(), scenes.SHAPE)
    assert (len(found), scenes.f1(found, boxes)) == (300, 1)


def test_a_tiles_whole_box_is_kept_and_fragments_give_way_to_a_whole_box():
    tiles = [[[10, 10, 18, 18, 0.6], [60, 40, 100, 90, 0.9]], [[0, 40, 70, 90, 0.9]]]
    answers = iter([*tiles, [[9, 11, 19, 19, 0.8], [59, 41, 146, 91, 0.5]]])
    chain = fs.ChainSlicer(fs.SlidingSlicer((100, 100), overlap=0.25), fs.SlidingSlicer((100, 175)))
    found = fs.sliced(lambda piece: np.array(next(answers)), [chain, fs.BoxUnslicer()])(np.zeros((100, 175)))
    assert found.tolist() == [[10, 10, 18, 18, 0.6], [59, 41, 146, 91, 0.5]]


def test_an_object_that_only_the_tiles_found_is_not_swallowed_by_one_around_it():
    answers = iter([[[60, 40, 100, 60]], [[0, 40, 40, 60]], [[5, 5, 170, 95]]])
    chain = fs.ChainSlicer(fs.SlidingSlicer((100, 100), overlap=0.25), fs.SlidingSlicer((100, 175)))
    found = fs.sliced(lambda piece: np.array(next(answers)), [chain, fs.BoxUnslicer()])(np.zeros((100, 175)))
    assert sorted(found.tolist()) == [[5, 5, 170, 95], [60, 40, 115, 60]]


@pytest.mark.parametrize("seed", range(12))
def test_a_slanted_bar_comes_once(seed):
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:300, :300] - 150
    angle, offset = rng.uniform(0.3, 1.2), rng.uniform(-20, 20)
    bar = (abs(y * np.cos(angle) - x * np.sin(angle) - offset) < 6) & (np.hypot(y, x) < 130)
    chain = fs.ChainSlicer(fs.SlidingSlicer((64, 64), overlap=0.25), fs.SlidingSlicer((300, 300)))
    same(fs.sliced(lambda piece: segment(piece)["boxes"], [chain, OBJECTS])(bar), segment(bar)["boxes"])


@pytest.mark.parametrize(
    "boxes", [[[122, 21, 129, 25], [132, 15, 138, 26]], [[158, 194, 165, 200], [168, 186, 175, 200]]]
)
def test_a_small_object_is_not_taken_for_its_neighbour_that_the_large_piece_found(boxes):
    def detect(piece):
        found = segment(piece)["boxes"]
        return found if len(piece) <= 32 else found[(found[:, 2:] - found[:, :2]).max(1) > 8]

    image = np.zeros((200, 200), bool)
    for top, left, bottom, right in boxes:
        image[top:bottom, left:right] = True
    chain = fs.ChainSlicer(fs.SlidingSlicer((32, 32), overlap=0.25), fs.SlidingSlicer((200, 200)))
    assert sorted(fs.sliced(detect, [chain, OBJECTS])(image).tolist()) == boxes


def is_blank(piece):
    return not piece.any()


class Own(fs.ChainSlicer):
    pass


class Overriding(fs.ChainSlicer):
    def _plan(self, context):
        return super()._plan(context)

    def _merger(self, context):
        return super()._merger(context)


@pytest.mark.parametrize(
    "slicer",
    [
        CHAIN,
        Own(TILES, WHOLE),
        Overriding(TILES, WHOLE),
        pickle.loads(pickle.dumps(CHAIN)),
        fs.ChainSlicer(TILES),
        fs.ChainSlicer(CHAIN, fs.HaloSlicer((24, 24), 3, pad_mode="constant")),
        fs.ChainSlicer(TILES, fs.ConcatSlicer(99)),
        fs.ChainSlicer(fs.SlidingSlicer((16, 16), overlap=0.25, skip=is_blank), WHOLE),
        fs.ChainSlicer(fs.MaskedSlicer(TILES, MASK), WHOLE),
        fs.ChainSlicer(fs.NestedSlicer(TILES, fs.FlipSlicer(1)), WHOLE),
        fs.MaskedSlicer(CHAIN, MASK),
        fs.NestedSlicer(CHAIN, fs.FlipSlicer(0)),
        fs.NestedSlicer(fs.SlidingSlicer((32, 32), overlap=0.25), CHAIN),
    ],
    ids=lambda slicer: type(slicer).__name__,
)
def test_a_chain_among_other_parts(slicer):
    expected, chunked = objects_in(segment(MASK)), zarr.create_array({}, data=MASK, chunks=(10, 10))
    for x, options in ((MASK, {}), (chunked, {}), (chunked, {"memory": "50MB"}), (MASK, {"workers": 2})):
        assert objects_in(fs.sliced(segment, [slicer, OBJECTS], **options)(x)) == expected
    in_groups = fs.sliced(lambda x: list(map(segment, x)), [slicer, OBJECTS], slices_per_call=3, join="stack")
    assert objects_in(in_groups(MASK)) == expected


def test_a_skip_or_a_mask_leaves_out_only_its_own_slicers_pieces():
    x, windows = np.zeros((40, 40)), {"window_size": (16, 16), "overlap": 0.25}
    x[1, 1] = 1
    for tiles in (fs.SlidingSlicer(**windows, skip=is_blank), fs.MaskedSlicer(fs.SlidingSlicer(**windows), x)):
        fs.sliced(model := Recorder(segment), [fs.ChainSlicer(tiles, WHOLE), OBJECTS])(x)
        assert model.shapes == [(16, 16), (40, 40)]


def test_origins_count_cells_of_the_whole_input():
    origins = []
    slicer = fs.ChainSlicer(fs.ConcatSlicer(4), fs.HaloSlicer((6,), 1, pad_mode="edge"))
    fs.sliced(lambda x, at: origins.append(at.item()) or x, slicer, origin="at")(noise(12))
    assert origins == [0, 4, 8, -1, 5]


@every_backend
def test_maps_are_averaged_and_labels_vote(backend):
    x, views = noise(4, 5, 6), [fs.AxisSlicer(axis) for axis in range(3)]

    def centred(plane):
        return plane - plane.mean()

    apart = np.array([fs.sliced(centred, view)(x) for view in views])
    close(run(centred, fs.ChainSlicer(*views), x, backend), apart.mean(0))
    same(run(lambda plane: centred(plane) > 0, fs.ChainSlicer(*views), x, backend), (apart > 0).sum(0) >= 2)


def test_windows_by_name_and_a_scale_keep_the_coordinates():
    x = xr.DataArray(noise(2, 8, 12), dims=("band", "y", "x"), coords={"x": np.arange(12.0)})
    links = [fs.SlidingSlicer({"y": size, "x": size}, scale=0.5) for size in (4, 8)]
    results = [fs.sliced(lambda x: x[..., ::2, ::2], own)(x) for own in (fs.ChainSlicer(*links), links[0])]
    xr.testing.assert_allclose(*results)


def test_each_slicer_counts_equally_in_a_mean():
    slicers = [fs.ChainSlicer(fs.ConcatSlicer(2), fs.ConcatSlicer(6)), fs.MeanUnslicer()]
    assert fs.sliced(lambda x: np.float64(len(x)), slicers)(noise(6)) == pytest.approx(4)


def test_in_a_network_by_mode_and_by_hand():
    seen = Recorder()
    chain = fs.ChainSlicer(fs.ConcatSlicer(2, slice="x", unslice="y"), fs.ConcatSlicer(4, mode="infer"))
    network, x = fs.Network([fs.LambdaOp(seen, "x", "y")], slicers=chain), torch.arange(4.0)
    for mode, lengths in (("infer", [2, 2, 4]), ("eval", [2, 2])):
        seen.calls.clear()
        same(network.transform({"x": x}, mode)["y"], x)
        assert list(map(len, seen.calls)) == lengths
    results = [{"y": piece["x"] * len(piece["x"])} for piece in fs.forward_slicers([chain], {"x": x})]
    same(fs.reverse_slicers([chain], results, {"x": x})["y"], 3 * x)


@pytest.mark.parametrize(
    ("slicers", "error", "message"),
    [
        ((), fs.SlicingError, "needs slicers"),
        (([TILES, WHOLE],), TypeError, "each argument must be a Slicer"),
        ((TILES, OBJECTS), fs.SlicingError, "List it beside the ChainSlicer"),
        ((TILES, Halves()), fs.SlicingError, "Give it a _plan"),
        (
            (fs.ConcatSlicer(2, slice="a"), fs.ConcatSlicer(2, slice="b")),
            fs.SlicingError,
            "the same `slice` and `unslice`",
        ),
    ],
)
def test_what_cannot_be_chained(slicers, error, message):
    with pytest.raises(error, match=message):
        fs.ChainSlicer(*slicers)


@pytest.mark.parametrize(
    ("model", "slicers", "message"),
    [
        (label, [CHAIN, fs.InstanceUnslicer()], "gives its own ids"),
        (np.argwhere, [CHAIN, fs.PointUnslicer(format="ij")], "gives its own points"),
        (segment, [fs.ChainSlicer(fs.SlidingSlicer((10, 11)), WHOLE), OBJECTS], "do not overlap"),
        (identity, [fs.MaskedSlicer(CHAIN, np.pad([[1]], ((0, 39), (0, 43))))], "its fill would be averaged"),
        (np.sum, [fs.ChainSlicer(fs.SlidingSlicer((64, 64)), WHOLE), fs.SumUnslicer()], "made-up cells"),
        (segment, [fs.NestedSlicer(fs.ChainSlicer(fs.MaskedSlicer(TILES, MASK), WHOLE), TILES), OBJECTS], "around the"),
    ],
)
def test_calls_that_are_refused(model, slicers, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.sliced(model, slicers)(MASK)


def test_store_refuses_a_chain(tmp_path):
    with pytest.raises(fs.SlicingError, match="cannot use ChainSlicer"):
        fs.sliced(identity, CHAIN).store(tmp_path / "out.npy", noise(30, 30))


def test_cells_with_no_data_may_leave_pieces_out_of_a_mean_but_a_skip_may_not():
    x = np.ma.masked_array(np.ones((40, 40)), np.arange(1600).reshape(40, 40) < 800)
    assert fs.sliced(lambda piece: 2 * piece, CHAIN)(x).tolist() == (2 * x).tolist()
    with pytest.raises(fs.SlicingError, match="its fill would be averaged"):
        fs.sliced(identity, fs.ChainSlicer(fs.SlidingSlicer((16, 16), skip=is_blank), WHOLE), nodata=-1)(
            1 - x.mask * 1.0
        )
