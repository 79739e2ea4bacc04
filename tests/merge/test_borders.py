"""Objects at the borders of pieces: in padding, where pieces do not overlap, and where an axis wraps around."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.sparse import coo_array, csgraph

import fe_slicing as fs
from tests.merge.scenes import blobs, label, label_each
from tests.merge.test_instances import in_order
from tests.support import same

BOXES, POINTS, IDS = fs.BoxUnslicer(format="ijij"), fs.PointUnslicer(format="ij"), fs.InstanceUnslicer(threshold=0)


def boxes(mask):
    found = ndimage.find_objects(label(mask))
    return np.reshape(
        [[part.start for part in box] + [part.stop for part in box] for box in found], (-1, 2 * mask.ndim)
    )


def centres(mask):
    return np.reshape(ndimage.center_of_mass(mask, ids := label(mask), range(1, ids.max() + 1)), (-1, mask.ndim))


def rows(table):
    return sorted(table.tolist())


def spots(shape, seed):
    """Rectangles of 1 to 3 cells a side, at least 4 cells apart. Some touch the input's edges."""
    rng, mask = np.random.default_rng(seed), np.zeros(shape, bool)
    for _ in range(40):
        low = rng.integers(-1, shape).clip(0)
        high = low + rng.integers(1, 4, 2)
        if not mask[tuple(map(slice, (low - 4).clip(0), high + 4))].any():
            mask[tuple(map(slice, low, high))] = True
    return mask


@st.composite
def nestings(draw):
    """One to three levels, each with padding of its own."""
    levels = []
    for size in sorted(draw(st.sets(st.sampled_from([8, 14, 24]), min_size=1)), reverse=True):
        pad_mode = draw(st.sampled_from(["mirror", "edge", "constant"]))
        if draw(st.booleans()):
            levels.append(
                fs.HaloSlicer((size, size), draw(st.sampled_from([3, 5, 12][: 2 + (size > 8)])), pad_mode=pad_mode)
            )
        else:
            levels.append(fs.SlidingSlicer((size, size), size - 3, pad_mode))
    if draw(st.booleans()):
        return functools.reduce(fs.NestedSlicer, levels)
    return functools.reduce(lambda inner, outer: fs.NestedSlicer(outer, inner), levels[::-1])


@given(nestings(), st.tuples(st.integers(9, 30), st.integers(9, 45)), st.integers(0, 999))
def test_padding_at_any_level_adds_no_object(slicer, shape, seed):
    mask = spots(shape, seed)
    assert rows(fs.sliced(boxes, [slicer, BOXES])(mask)) == rows(boxes(mask))
    assert rows(fs.sliced(np.argwhere, [slicer, POINTS])(mask)) == rows(np.argwhere(mask))
    same(fs.sliced(label, [slicer, IDS])(mask), label(mask))


@pytest.mark.parametrize("flips_first", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_flipped_padding_adds_no_box(flips_first, seed):
    levels = [fs.HaloSlicer((12, 12), 4, pad_mode="mirror"), fs.FlipSlicer((0, 1))]
    inner = fs.NestedSlicer(*(levels[::-1] if flips_first else levels))
    slicer, mask = fs.NestedSlicer(fs.SlidingSlicer((20, 20), 16, "mirror"), inner), spots((25, 41), seed)
    assert rows(fs.sliced(boxes, [slicer, BOXES])(mask)) == rows(boxes(mask))


def test_boxes_that_are_only_shifted_leave_out_the_padding_too():
    mask = np.zeros((16, 64))
    mask[6:8, 29:31] = 1
    slicer = fs.NestedSlicer(fs.SlidingSlicer((16, 32), overlap=0.25), fs.HaloSlicer((16, 16), 4, pad_mode="mirror"))
    found = fs.sliced(boxes, [slicer, fs.BoxUnslicer(format="ijij", threshold=None)])(mask)
    assert np.unique(found, axis=0).tolist() == [[6, 29, 8, 31]]


def test_a_box_in_the_padding_that_is_a_little_off_is_no_object():
    found = np.array([[0.5, 2.3], [3.0, 5.0]])
    tiled = fs.sliced(lambda piece: found, [fs.HaloSlicer((8,), 2, pad_mode="mirror"), BOXES])
    assert tiled(np.zeros(8)).tolist() == [[1, 3]]


@pytest.mark.parametrize(("model", "unslicer"), [(boxes, BOXES), (centres, POINTS), (label, IDS)])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((16, 16)),
        fs.SlidingSlicer((16, 12), pad_mode="constant"),
        fs.SlidingSlicer((16, 12), pad_mode="partial"),
        fs.NestedSlicer(fs.SlidingSlicer((16, 16)), fs.HaloSlicer((8, 8), 3, pad_mode="mirror")),
        fs.NestedSlicer(fs.ConcatSlicer(16, axis=1), fs.SlidingSlicer((8, 8), overlap=0.5)),
        fs.NestedSlicer(fs.SlidingSlicer((16, 24), overlap=0.5), fs.SlidingSlicer((16, 8))),
    ],
    ids=repr,
)
def test_pieces_that_do_not_overlap_are_refused(model, unslicer, slicer):
    with pytest.raises(fs.SlicingError, match="do not overlap on axis 1"):
        fs.sliced(model, [slicer, unslicer])(spots((16, 32), 0))


@pytest.mark.parametrize(("model", "unslicer"), [(boxes, BOXES), (centres, POINTS), (label, IDS)])
def test_chunks_of_a_signal_are_refused(model, unslicer):
    with pytest.raises(fs.SlicingError, match="do not overlap on axis 0"):
        fs.sliced(model, [fs.ConcatSlicer(8), unslicer])(np.arange(32) % 5 < 2)


def test_calls_that_need_no_overlap():
    mask = spots((16, 32), 0)
    assert rows(fs.sliced(boxes, [fs.SlidingSlicer((16, 40)), BOXES])(mask)) == rows(boxes(mask))
    assert rows(fs.sliced(centres, [fs.SlidingSlicer((16, 32)), POINTS])(mask)) == rows(centres(mask))
    assert rows(fs.sliced(np.argwhere, [fs.HaloSlicer((8, 8), 0), POINTS])(mask)) == rows(np.argwhere(mask))
    shifted = fs.sliced(boxes, [fs.SlidingSlicer((16, 16)), fs.BoxUnslicer(format="ijij", threshold=None)])(mask)
    assert shifted.tolist() == [*boxes(mask[:, :16]).tolist(), *np.add(boxes(mask[:, 16:]), [0, 16, 0, 16]).tolist()]


@pytest.mark.parametrize(("model", "unslicer"), [(boxes, BOXES), (np.argwhere, POINTS)])
@pytest.mark.parametrize(
    "slicer",
    [fs.SlidingSlicer((2, 12, 12), (2, 8, 8)), fs.NestedSlicer(fs.ConcatSlicer(2), fs.HaloSlicer((-1, 8, 8), 2))],
)
def test_samples_need_no_overlap(model, unslicer, slicer):
    masks = np.stack([spots((16, 32), seed) for seed in range(4)])
    found = fs.sliced(lambda batch: list(map(model, batch)), [slicer, unslicer])(masks)
    assert list(map(rows, found)) == [rows(model(mask)) for mask in masks]


def label_around(mask, axes):
    """Connected components, with the two ends of these axes as neighbours."""
    ids = label(mask)
    ends = np.hstack([[ids.take(0, axis).ravel(), ids.take(-1, axis).ravel()] for axis in axes])
    ends = ends[:, ends.all(0)]
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(ids.max() + 1,) * 2)
    return in_order((csgraph.connected_components(graph)[1][ids] + 1) * mask)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("slicer", "axes"),
    [
        (fs.HaloSlicer((8, 8), 2, pad_mode=(None, "wrap")), [1]),
        (fs.HaloSlicer((8, 8), 1, pad_mode="wrap"), [0, 1]),
        (fs.HaloSlicer((32, 32), 40, pad_mode="wrap"), [0, 1]),
        (fs.SlidingSlicer((8, 8), 5, "wrap"), [0, 1]),
        (
            fs.NestedSlicer(fs.HaloSlicer((12, 12), 3, pad_mode="wrap"), fs.HaloSlicer((6, 6), 2, pad_mode="mirror")),
            [0, 1],
        ),
        (fs.NestedSlicer(fs.HaloSlicer((12, -1), 1), fs.HaloSlicer((-1, 6), 2, pad_mode="wrap")), [1]),
    ],
    ids=repr,
)
def test_ids_are_joined_across_the_ends_of_an_axis_that_wraps(slicer, axes, seed, tmp_path):
    mask, tiled = blobs((21, 30), seed), fs.sliced(label, [slicer, IDS])
    same(tiled(mask), label_around(mask, axes))
    same(np.array(tiled.store(tmp_path / "ids.npy", mask)), label_around(mask, axes))


def test_ids_that_wrap_in_a_batch_and_in_blocks(tmp_path):
    masks, tiles = (
        np.stack([blobs((21, 30), seed) for seed in range(3)]),
        fs.HaloSlicer((8, 8), 2, pad_mode=(None, "wrap")),
    )
    expected = np.stack([label_around(mask, [1]) for mask in masks])
    assert (expected != label_each(masks)).any()
    slicers = [fs.NestedSlicer(fs.AxisSlicer(0), tiles), fs.InstanceUnslicer(threshold=0, batch_axes=0)]
    same(fs.sliced(label, slicers)(masks), expected)
    same(np.array(fs.sliced(label, slicers).store(tmp_path / "ids.npy", masks)), expected)


def test_ids_that_only_touch_across_the_ends_stay_apart():
    ids = np.zeros((8, 32), "int32")
    ids[1:3, :2], ids[1:3, -2:], ids[5:7, :2], ids[5:7, -3:] = 1, 2, 3, 3
    tiles = fs.HaloSlicer((4, 8), 2, pad_mode=(None, "wrap"))
    same(fs.sliced(np.copy, [tiles, fs.InstanceUnslicer()])(ids), ids)


AROUND = fs.HaloSlicer((8, 8), 5, pad_mode=(None, "wrap"))


@pytest.mark.parametrize(("before", "after", "column"), [(3, 3, 31.5), (1, 4, 1), (4, 1, 30), (1, 2, 0)])
def test_an_object_across_the_ends_gives_one_point_and_no_box(before, after, column):
    mask = np.zeros((16, 32), bool)
    mask[4:7, :after] = mask[4:7, -before:] = True
    assert fs.sliced(centres, [AROUND, POINTS])(mask).tolist() == [[5, column]]
    assert len(fs.sliced(lambda x: centres(x) - 0.25, [AROUND, POINTS])(mask)) == 1
    for slicer in (AROUND, fs.SlidingSlicer((17, 12), (8, 8), "wrap")):
        with pytest.raises(fs.SlicingError, match="across the two ends of axis 1"):
            fs.sliced(boxes, [slicer, BOXES])(mask)
    parts = fs.sliced(boxes, [AROUND, fs.BoxUnslicer(format="ijij", threshold=None)])(mask)
    assert set(map(tuple, boxes(mask).tolist())) <= set(map(tuple, parts.tolist()))


def test_boxes_that_only_touch_the_ends_are_kept():
    mask = np.zeros((16, 32), bool)
    mask[1:4, :3] = mask[9:12, -3:] = True
    assert rows(fs.sliced(boxes, [AROUND, BOXES])(mask)) == rows(boxes(mask))
    assert len(fs.sliced(lambda x: np.add(boxes(x), [0, -0.8, 0, 0.8]), [AROUND, BOXES])(mask)) == 2


@pytest.mark.parametrize(("model", "unslicer"), [(boxes, BOXES), (centres, POINTS), (label, IDS)])
def test_wrapping_that_objects_cannot_follow_is_refused(model, unslicer):
    with pytest.raises(fs.SlicingError, match="joins the two ends of an outer piece"):
        fs.sliced(model, [fs.NestedSlicer(fs.HaloSlicer((16, 16), 2), AROUND), unslicer])(spots((16, 32), 0))
    with pytest.raises(fs.SlicingError, match="do not see its end"):
        fs.sliced(model, [fs.SlidingSlicer((8, 8), 4, "wrap"), unslicer])(spots((16, 32), 0))
