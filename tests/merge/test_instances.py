"""InstanceUnslicer in memory."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data, feature, filters, segmentation

import fe_slicing as fs
from tests.merge.scenes import blobs, label, label_each
from tests.merge.test_boxes import tilings
from tests.store.test_results import smallest_budget
from tests.support import every_backend, identity, run, same

TILES, EXACT = fs.HaloSlicer((8, 8), 1), fs.InstanceUnslicer(threshold=0)
MASK, MASKS = blobs((30, 41)), np.stack([blobs((30, 41), 1), np.zeros((30, 41), bool), blobs((30, 41), 2)])


def in_order(ids):
    """The same objects, numbered by their first cells."""
    values, firsts = np.unique(ids[ids > 0], return_index=True)
    lookup = np.zeros(int(ids.max()) + 1, "int32")
    lookup[values[np.argsort(firsts)]] = np.arange(1, len(values) + 1)
    return lookup[ids]


def test_a_cell_across_a_border_has_one_id():
    mask = np.zeros((4, 32), bool)
    mask[1:3, 2:5] = mask[1:3, 14:19] = mask[1:3, 26:29] = True
    ids = fs.sliced(label, [fs.HaloSlicer((4, 16), 4), fs.InstanceUnslicer()])(mask)
    same(ids, label(mask))
    assert ids.max() == 3


@given(tilings(), st.integers(0, 999), st.sampled_from([0, 0.1, 0.5]), st.booleans(), st.sampled_from([1, 3]))
def test_connected_components_equal_the_whole_inputs(tiling, seed, share, by_corners, slices_per_call):
    mask = blobs(tiling[0], seed, share)

    def model(batch):
        return np.stack([ndimage.label(one, np.ones((3,) * one.ndim) if by_corners else None)[0] for one in batch])

    tiled = fs.sliced(model, [tiling[1], EXACT], slices_per_call=slices_per_call, join="stack")
    same(tiled(mask), model([mask])[0])


def test_two_spirals_in_each_other():
    mask, turned = np.zeros((125, 131), bool), np.linspace(3, 30, 9000)
    for arm in (2 * turned * np.exp(1j * turned), -2 * turned * np.exp(1j * turned)):
        mask[(arm.real + 62).astype(int), (arm.imag + 65).astype(int)] = True
    mask = ndimage.binary_dilation(mask)
    assert label(mask).max() == 2
    same(fs.sliced(label, [TILES, EXACT])(mask), label(mask))


@pytest.mark.parametrize("slicer", [TILES, fs.SlidingSlicer((9, 9), 8)])
@pytest.mark.parametrize(("structure", "count"), [(None, 64), (np.ones((3, 3)), 1)])
def test_cells_that_touch_at_the_corners_of_tiles(slicer, structure, count):
    mask = np.eye(32, dtype=bool) | np.eye(32, dtype=bool)[::-1]
    mask[15, 15] = mask[16, 16] = True
    expected = ndimage.label(mask, structure)[0]
    assert expected.max() == (count - 3 if structure is None else count)  # The middle four share faces.
    same(fs.sliced(lambda x: ndimage.label(x, structure)[0], [slicer, EXACT])(mask), expected)


def watershed(mask):
    distance = ndimage.distance_transform_edt(mask)
    peaks = feature.peak_local_max(filters.gaussian(distance, 3), 12, threshold_abs=8, exclude_border=False)
    markers = np.zeros(mask.shape, "int32")
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, markers, mask=mask)


@pytest.mark.parametrize(
    "slicer",
    [
        *(fs.HaloSlicer((tile, tile), halo) for tile in (50, 64, 100) for halo in (40, 64)),
        fs.SlidingSlicer((160, 160), overlap=0.5),
    ],
)
def test_coins_that_touch_stay_apart(slicer):
    photo = data.coins()
    coins = ndimage.binary_opening(ndimage.binary_fill_holes(feature.canny(photo, 3, 10, 80)), iterations=3)
    mask = ndimage.distance_transform_edt(~coins) < 9  # Grown until many touch.
    whole, ids = watershed(mask), fs.sliced(watershed, [slicer, fs.InstanceUnslicer()])(mask)
    assert label(mask).max() < 12 and whole.max() == 24
    assert ids.max() == 24
    assert all(np.bincount(ids[whole == n]).max() > 0.95 * (whole == n).sum() for n in range(1, 25))
    assert len({np.bincount(ids[whole == n]).argmax() for n in range(1, 25)}) == 24


@pytest.mark.parametrize("seed", range(5))
def test_packed_cells_with_any_ids_of_the_models(seed):
    rng = np.random.default_rng(seed)
    cells = in_order(segmentation.expand_labels(label(rng.random((40, 50)) < 0.02), 6))

    def model(piece):
        return np.append(0, rng.permutation(5000) + 1).astype("uint16")[piece]

    same(fs.sliced(model, [TILES, fs.InstanceUnslicer()])(cells), cells)


def of_two_windows(left, right, **options):
    """They share the cells 4 to 8."""
    answers, slicers = iter([left, right]), [fs.SlidingSlicer((8,), 4), fs.InstanceUnslicer(**options)]
    return fs.sliced(lambda piece: np.array(next(answers)), slicers)(np.zeros(12)).tolist()


def test_threshold_is_a_share_of_the_smaller():
    left, right = [0, 0, 0, 1, 1, 1, 0, 0], [0, 7, 7, 7, 7, 0, 0, 0]
    assert of_two_windows(left, right) == [0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0]
    assert of_two_windows(left, right, threshold=0.6) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0]


def test_a_piece_that_sees_too_little_does_not_fuse_what_the_owner_parts():
    left, right = [0, 0, 1, 1, 1, 2, 2, 2], [1, 1, 1, 1, 1, 0, 0, 0]
    assert of_two_windows(left, right) == [0, 0, 1, 1, 1, 2, 2, 2, 2, 0, 0, 0]
    assert of_two_windows(left, right, threshold=0) == [0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0]


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 4])
@pytest.mark.parametrize("keeps_channel", [False, True])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.HaloSlicer((-1, -1, 8, 8), 1, skip=lambda piece: not fs.to_number(piece).any()),
        fs.NestedSlicer(fs.ConcatSlicer(2), fs.SlidingSlicer((-1, -1, 9, 9), 7, "constant")),
        fs.NestedSlicer(fs.HaloSlicer((-1, -1, 16, 16), 1), fs.HaloSlicer((-1, -1, 8, 8), 1)),
    ],
    ids=["halos", "chunks", "halos twice"],
)
def test_samples_are_numbered_apart(backend, slices_per_call, keeps_channel, slicer):
    def model(batch):
        return label_each(batch if keeps_channel else batch[:, 0])

    slicers, x = [slicer, fs.InstanceUnslicer(threshold=0, batch_axes=0)], MASKS[:, None].astype("float32")
    same(run(model, slicers, x, backend, slices_per_call=slices_per_call), model(x))


def test_an_axis_that_is_not_cut_must_be_explained():
    tiles = fs.HaloSlicer((-1, 8, 8), 1)
    with pytest.raises(fs.SlicingError, match=r"Pass batch_axes=\(0,\)"):
        fs.sliced(label, [tiles, EXACT])(MASKS)
    volume = blobs((5, 30, 41))
    same(fs.sliced(label, [tiles, fs.InstanceUnslicer(threshold=0, batch_axes=())])(volume), label(volume))


def test_a_picture_whose_channels_the_model_drops():
    same(
        fs.sliced(lambda x: label(x[..., 0]), [fs.HaloSlicer((8, 8, -1), 1), EXACT])(np.dstack([MASK] * 3)), label(MASK)
    )


@pytest.mark.parametrize(("dtype", "wide"), [("uint8", "int32"), ("float32", "int32"), ("uint64", "uint64")])
def test_ids_get_a_dtype_that_holds_them(dtype, wide):
    mask = np.indices((40, 40)).sum(0) % 2
    same(fs.sliced(lambda x: label(x).astype(dtype), [TILES, EXACT])(mask), label(mask).astype(wide))


def test_skipped_cells_are_background_whatever_the_fill():
    slicers = [fs.HaloSlicer((8, 8), 1, skip=lambda piece: True, fill=9), EXACT]
    same(fs.sliced(label, slicers)(MASK), np.zeros(MASK.shape, "int32"))


def test_in_a_network_and_by_hand():
    class Labeller(torch.nn.Linear):
        def forward(self, x):
            return torch.from_numpy(label_each(x.numpy()))

    slicers = [fs.HaloSlicer((-1, 8, 8), 1, "x", None), fs.InstanceUnslicer("ids", threshold=0, batch_axes=0)]
    ops = [fs.ModelOp(fs.build(lambda: Labeller(1, 1), None), inputs="x", outputs="ids")]
    same(fs.Network(ops, slicers=slicers, slices_per_call=3).transform({"x": MASKS}, "infer")["ids"], label_each(MASKS))
    results = [{"ids": label_each(piece["x"])} for piece in fs.forward_slicers(slicers, {"x": MASKS})]
    same(fs.reverse_slicers(slicers, results, {"x": MASKS})["ids"], label_each(MASKS))


@pytest.mark.parametrize(
    ("model", "slicer", "message"),
    [
        (label, fs.SlidingSlicer((10, 10)), "do not overlap on axis 0"),
        (label, fs.HaloSlicer((8, 8), 0), "do not overlap on axis 0"),
        (identity, TILES, "expected an array of ids, but got bool"),
        (ndimage.label, TILES, r"label\(mask\)\[0\]"),
        (lambda x: x / 2, TILES, "0.5, which is no id"),
        (lambda x: x * np.nan, TILES, "nan, which is no id"),
        (lambda x: label(x) - 1, TILES, "-1, which is no id"),
        (lambda x: label(x)[::2, ::2], TILES, "do not line up"),
        (label, fs.NestedSlicer(fs.FlipSlicer(0), TILES), "flips are outside"),
    ],
)
def test_refusals(model, slicer, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.sliced(model, [slicer, EXACT])(MASK)


def test_an_unslicer_that_is_left_nothing_is_refused():
    with pytest.raises(fs.SlicingError, match="Give HaloSlicer unslice=None"):
        fs.sliced(label, [fs.HaloSlicer((8, 8), 1, slice=0), EXACT])(MASK)


def test_it_keeps_the_rules_of_a_slicer():
    assert fs.check_slicer(fs.InstanceUnslicer(batch_axes=()), label(MASK)) is None


def test_verify_counts_the_objects_that_differ():
    masks = np.zeros((2, 40, 40), bool)
    masks[:, 2:5, 2:5] = masks[0, 30:33, 10:30] = True
    slicers = [fs.HaloSlicer((-1, 16, 16), 1), fs.InstanceUnslicer(batch_axes=0)]
    assert fs.sliced(lambda x: label_each(x[:, ::-1])[:, ::-1], slicers).verify(masks) == 0
    only_small = fs.sliced(lambda x: label_each(x) * (x.sum(2, keepdims=True) < 20), slicers)
    assert only_small.verify(masks) == 1


def painted(*boxes):
    mask = np.zeros((40, 40), "uint8")
    for top, left, bottom, right in boxes:
        mask[top:bottom, left:right] = 1
    return mask


HIDDEN = painted((2, 2, 4, 6), (6, 2, 8, 6))  # One object, of which something hides the middle.


@pytest.mark.parametrize("mask", [255 * HIDDEN, HIDDEN | HIDDEN[::-1], (np.indices((40, 40))[0] % 5 == 0).astype(int)])
def test_a_mask_in_place_of_ids_is_refused(mask):
    tiles = fs.HaloSlicer((16, 16), 2)
    tiled = fs.sliced(identity, [tiles, fs.InstanceUnslicer()])
    for call in (tiled, lambda x: tiled.store(np.zeros(x.shape, "int32"), x)):
        with pytest.raises(fs.SlicingError, match="seems to return a mask"):
            call(mask)
    same(fs.sliced(identity, [tiles, fs.InstanceUnslicer(check=False)])(mask) > 0, mask > 0)


@pytest.mark.parametrize(
    "ids",
    [
        HIDDEN,
        painted((2, 2, 36, 4), (2, 8, 36, 10), (34, 2, 36, 10)),
        painted((2, 2, 3, 6), (4, 2, 5, 6), (6, 2, 7, 6)) + 2 * painted((33, 2, 35, 4)) + 3 * painted((33, 6, 35, 8)),
    ],
    ids=["partly hidden", "a U that tiles cut", "in three parts, far from other objects"],
)
def test_objects_in_several_parts_are_no_mask(ids, tmp_path):
    tiled = fs.sliced(identity, [fs.HaloSlicer((16, 16), 2), fs.InstanceUnslicer()])
    same(tiled(ids), ids.astype("int32"))
    same(np.array(tiled.store(tmp_path / "ids.npy", ids)), ids.astype("int32"))


def test_a_model_that_does_not_repeat_itself_is_refused_by_store(tmp_path):
    def stored(**options):
        calls, slicers = itertools.count(), [TILES, fs.InstanceUnslicer(threshold=0, **options)]
        tiled, out = fs.sliced(lambda x: label(x ^ (next(calls) % 7 == 0)), slicers), tmp_path / "out.npy"
        return tiled.store(out, MASK, memory=smallest_budget(tiled, np.zeros(MASK.shape), MASK), overwrite=True)

    with pytest.raises(fs.SlicingError, match="Make the model deterministic"):
        stored()
    assert stored(check=False).max() > 0
