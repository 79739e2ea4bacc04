"""Flips together with resized results, grids, points and ids; and ids that are scaled or cropped."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fe_slicing as fs
from tests.merge.scenes import blobs, label, label_each
from tests.store.test_bounded import in_smallest_blocks
from tests.store.test_instances import check_stored as check_stored_ids
from tests.store.test_results import check_stored
from tests.support import close, every_backend, noise, run, same

FLIPS = fs.FlipSlicer((-2, -1))
VIEWS = [(), (-1,), (-2,), (-2, -1)]


def averaged(model, moves=True):
    return lambda x: np.mean([np.flip(model(np.flip(x, axes)), axes if moves else ()) for axes in VIEWS], 0)


def doubled(x):
    return x.repeat(2, -1).repeat(2, -2)


RESIZED = [
    (fs.SlidingSlicer((-1, 8, 8), 6, unslice_mode="gaussian"), lambda x: x.cumsum(-1)),
    (fs.SlidingSlicer((-1, 8, 8), 6, scale=2), lambda x: doubled(x).cumsum(-1)),
    (fs.SlidingSlicer((-1, 8, 8), 4, scale=0.5), lambda x: x[:, ::2, ::2]),
    (fs.HaloSlicer((-1, 8, 8), 1, valid=True), lambda x: x[:, 2:, 1:-1] - x[:, 1:-1, :-2]),
]


@every_backend
@pytest.mark.parametrize(("windows", "model"), RESIZED)
def test_flips_inside_windows_that_resize(backend, windows, model):
    x = noise(2, 22, 26)
    close(run(model, fs.NestedSlicer(windows, FLIPS), x, backend), fs.sliced(averaged(model), windows)(x))


@pytest.mark.parametrize(("windows", "model"), RESIZED)
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_flips_in_store_and_with_memory(windows, model, slices_per_call):
    x = noise(2, 22, 26)
    for slicer, expected in [
        (fs.NestedSlicer(windows, FLIPS), fs.sliced(averaged(model), windows)(x)),
        (fs.NestedSlicer(FLIPS, windows), averaged(fs.sliced(model, windows))(x)),
    ]:
        check_stored(fs.sliced(model, slicer, slices_per_call=slices_per_call), x)
        close(in_smallest_blocks(model, slicer, x, slices_per_call=slices_per_call), expected)
        close(fs.sliced(model, slicer).lazy(x)[:, 3:9], expected[:, 3:9])


def test_outer_flips_that_do_not_fit_are_told_to_go_inside():
    with pytest.raises(fs.SlicingError, match="too small.*FlipSlicer takes the input whole.*swap the levels"):
        fs.sliced(abs, fs.NestedSlicer(FLIPS, fs.SlidingSlicer((8, 8))), memory="50kB")(noise(200, 200))


def test_a_value_for_each_window_is_averaged_and_not_flipped():
    def logits(x):
        return np.stack([x[:, 0, 0], x[:, 0, 1], x[:, 3, 2]], 1)

    x, grid = noise(2, 22, 26), fs.SlidingSlicer((-1, 8, 8), 6, unslice_mode="grid")
    tiled = fs.sliced(logits, fs.NestedSlicer(grid, FLIPS))
    close(tiled(x), fs.sliced(averaged(logits, moves=False), grid)(x))
    check_stored(tiled, x)
    with pytest.raises(fs.SlicingError, match="cannot be flipped back.*put the flips inside"):
        fs.sliced(logits, fs.NestedSlicer(FLIPS, grid))(x)


def test_a_resized_result_that_no_level_declares_is_refused():
    with pytest.raises(fs.SlicingError, match="cannot be flipped back"):
        fs.sliced(lambda x: x[:, :3], fs.FlipSlicer(-1))(noise(2, 9))


def in_order(points):
    return points[np.lexsort(points.T[::-1])]


@pytest.mark.parametrize("windows", [fs.HaloSlicer((16, 16), 3), fs.SlidingSlicer((16, 16), 11, "constant")])
@pytest.mark.parametrize("is_outer", [False, True])
def test_points_come_once_under_flips(windows, is_outer):
    marks = noise(50, 61) > 1.5  # Many are next to each other.
    nesting = fs.NestedSlicer(*[windows, FLIPS][:: -1 if is_outer else 1])
    same(in_order(fs.sliced(np.argwhere, [nesting, fs.PointUnslicer(format="ij")])(marks)), np.argwhere(marks))


def test_the_flips_vote_on_points():
    def detect(x):
        found = np.argwhere(x == 1) + 0.5  # It counts the cells' edges.
        is_upright = x[0, 0] == 9
        return np.vstack([found[1:], [[20.5, 3.5]]]) if is_upright else found

    x = np.zeros((30, 30))
    x[0, 0], x[5, 6], x[15, 20] = 9, 1, 1
    points = in_order(fs.sliced(detect, [FLIPS, fs.PointUnslicer(format="ij")])(x))
    assert np.abs(points[0] - [5.5, 6.5]).max() <= 1  # The unflipped view missed it.
    same(points[1:], np.array([[15.5, 20.5]]))


def test_points_that_the_flips_put_in_other_places_are_refused():
    marks = np.zeros((90, 70))
    marks[[3, 11, 20, 31], [50, 8, 27, 62]] = 1
    with pytest.raises(fs.SlicingError, match="most points are not found.*format"):
        fs.sliced(lambda x: np.argwhere(x) * 0.6, [FLIPS, fs.PointUnslicer(format="ij")])(marks)


@given(st.integers(0, 999), st.sampled_from([fs.HaloSlicer((8, 8), 1), fs.SlidingSlicer((9, 9), 7, "constant")]))
def test_ids_under_flips(seed, windows):
    tiled = fs.sliced(label, [fs.NestedSlicer(windows, FLIPS), fs.InstanceUnslicer(threshold=0)])
    same(tiled(mask := blobs((21, 30), seed)), label(mask))
    check_stored_ids(tiled, mask)


def test_the_flips_vote_on_ids_in_each_sample():
    def segment(x):
        ids = label_each(x == 1)
        if x[0, 0, 0] == 9:  # The unflipped view fuses two objects, and makes one up.
            ids[ids == 2], ids[:, 12:14, 1:3] = 1, 7
        return ids

    x = np.zeros((2, 16, 16))
    x[0, 0, 0], x[:, 2:5, 2:5], x[:, 2:5, 7:10], x[1, 8:11, 8:11] = 9, 1, 1, 1
    same(fs.sliced(segment, [FLIPS, fs.InstanceUnslicer(batch_axes=0)])(x), label_each(x == 1))


def test_ids_under_outer_flips_are_refused():
    with pytest.raises(fs.SlicingError, match="flips are outside the windows.*Swap"):
        fs.sliced(label, [fs.NestedSlicer(FLIPS, fs.HaloSlicer((8, 8), 1)), fs.InstanceUnslicer()])(blobs((20, 20)))


def test_ids_under_outer_flips_of_one_padded_window_are_refused():
    nesting = fs.NestedSlicer(FLIPS, fs.SlidingSlicer((40, 40), 20, "constant"))
    with pytest.raises(fs.SlicingError, match="flips are outside the windows.*Swap"):
        fs.sliced(label, [nesting, fs.InstanceUnslicer()])(blobs((21, 30)))


def eroded(x):
    return x[1:-1, 1:-1] & x[2:, 1:-1]


def halved(x):
    return x[::2, ::2]


def padded(x):
    return eroded(np.pad(x, 1, "edge"))


@pytest.mark.parametrize(
    ("windows", "step", "whole"),
    [
        (fs.SlidingSlicer((8, 8), 6, scale=2), doubled, doubled),
        (fs.SlidingSlicer((8, 8), 4, "constant", scale=0.5), halved, halved),
        (fs.HaloSlicer((8, 8), 2, scale=0.5, align=2), halved, halved),
        (fs.HaloSlicer((7, 5), 1, scale=2), doubled, doubled),
        (fs.HaloSlicer((7, 5), 1, valid=True), eroded, eroded),
        (fs.HaloSlicer((7, 5), 1, valid=True, pad_mode="edge"), eroded, padded),
        (fs.HaloSlicer((6, 5), 1, valid=True, scale=2), lambda x: doubled(eroded(x)), lambda x: doubled(eroded(x))),
    ],
)
@given(st.integers(0, 999), st.integers(9, 30), st.integers(9, 30))
def test_ids_that_are_scaled_or_cropped(windows, step, whole, seed, height, width):
    mask = blobs((height, width), seed, 0.6)
    tiled = fs.sliced(lambda x: label(step(x)), [windows, fs.InstanceUnslicer(threshold=0)])
    same(tiled(mask), label(whole(mask)))
    check_stored_ids(tiled, mask)


def test_cropped_ids_join_by_the_share_of_their_faces_that_touch():
    ids = np.zeros((10, 10), int)
    ids[2:8, 1:4], ids[2:5, 5:8], ids[5:8, 7:9] = 1, 2, 3  # The first crosses a border. The others meet there.
    slicers = [fs.HaloSlicer((4, 8), 1, valid=True), fs.InstanceUnslicer(threshold=0.6)]
    same(fs.sliced(lambda x: x[1:-1, 1:-1], slicers)(ids), ids[1:-1, 1:-1])


def test_scaled_ids_under_flips_in_a_stack_and_in_a_network():
    masks, windows = blobs((2, 20, 22)), fs.NestedSlicer(fs.HaloSlicer((8, 8), 1, scale=2), FLIPS)
    slicers = [fs.NestedSlicer(fs.AxisSlicer(0), windows), fs.InstanceUnslicer(threshold=0, batch_axes=0)]
    tiled = fs.sliced(lambda x: label(doubled(x)), slicers)
    same(tiled(masks), label_each(doubled(masks)))
    check_stored_ids(tiled, masks)
    slicers = [fs.HaloSlicer((8, 8), 1, "x", None, scale=2), fs.InstanceUnslicer("y", threshold=0)]
    network = fs.Network([fs.LambdaOp(lambda x: label(doubled(x)), "x", "y")], slicers=slicers)
    same(network.transform({"x": masks[0]}, "infer")["y"], label(doubled(masks[0])))


def test_ids_at_the_inputs_size_beside_a_scaled_output():
    slicers = [fs.HaloSlicer((8, 8), 1, scale=2), fs.InstanceUnslicer("ids", threshold=0)]
    result = fs.sliced(lambda x: {"ids": ndimage.label(x)[0], "big": doubled(x)}, slicers)(mask := blobs((20, 22)))
    same(result["ids"], label(mask))
    same(result["big"], doubled(mask))


@pytest.mark.parametrize(
    ("model", "options", "axes"),
    [
        (lambda x: x.transpose(0, 2, 1), {"window_size": (-1, 8, 8), "out_axes": (2, 1)}, 1),
        (lambda x: x.transpose(1, 2, 0), {"window_size": (-1, 8, 8), "out_axes": (0, 1)}, (1, 2)),
        (lambda x: doubled(x[0]).T, {"window_size": (-1, 8, 8), "out_axes": (1, 0), "scale": 2}, -1),
        (lambda x: x.sum(0), {"window_size": (..., 8, 8)}, (-2, -1)),
        (lambda x: x[None], {"window_size": (..., 8, 8)}, 1),
    ],
)
def test_flips_follow_a_declared_layout(model, options, axes):
    x, levels = noise(8, 20, 20), [fs.SlidingSlicer(**options, overlap=0.5), fs.FlipSlicer(axes)]
    close(fs.sliced(model, fs.NestedSlicer(*levels))(x), model(x))
    close(fs.sliced(model, fs.NestedSlicer(*levels[::-1]))(x), model(x))
    close(fs.sliced(model, fs.NestedSlicer(*levels)).lazy(x)[...], model(x))


def test_a_flipped_axis_that_out_axes_does_not_place_is_refused():
    slicer = fs.NestedSlicer(fs.SlidingSlicer((-1, 8, 8), out_axes=(0, 1)), fs.FlipSlicer(0))
    with pytest.raises(fs.SlicingError, match="only on axes that the windows cut"):
        fs.sliced(lambda x: x.transpose(1, 2, 0), slicer)(noise(8, 16, 16))


def test_flips_in_an_inner_function_may_not_vote_on_ids():
    mask, outer = blobs((20, 22)), [fs.HaloSlicer((8, 8), 1), fs.InstanceUnslicer(threshold=0)]
    with pytest.raises(fs.SlicingError, match="would vote on ids"):
        fs.sliced(fs.sliced(label, FLIPS), outer)(mask)
    same(fs.sliced(fs.sliced(label, [FLIPS, outer[1]]), outer)(mask), label(mask))


@pytest.mark.parametrize("axes", [0, 1, (0, 1)])
def test_points_with_their_columns_swapped_are_refused_under_flips(axes):
    slicers = [fs.NestedSlicer(fs.HaloSlicer((64, 64), 4), fs.FlipSlicer(axes)), fs.PointUnslicer(format="xy")]
    with pytest.raises(fs.SlicingError, match="Check `format`"):
        fs.sliced(np.argwhere, slicers)(np.random.default_rng(0).random((256, 256)) < 0.001)


def test_points_come_once_when_two_views_look_alike():
    same(fs.sliced(np.argwhere, [FLIPS, fs.PointUnslicer(format="ij")])(np.ones((1, 9))), np.argwhere(np.ones((1, 9))))
