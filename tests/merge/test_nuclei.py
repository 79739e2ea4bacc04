"""Instance ids that touch in crowds, and those of a 2-D model through a stack."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.segmentation import expand_labels

import fe_slicing as fs
from benchmarks.scenes import nuclei
from tests.merge.scenes import blobs, label, label_each
from tests.merge.test_instances import in_order
from tests.store.test_instances import check_stored
from tests.support import every_backend, run, same


@pytest.mark.parametrize("halo", [6, 8, 12])
def test_nuclei_in_a_volume_keep_their_count(halo):
    rng, seeds = np.random.default_rng(0), np.zeros((24, 64, 64), bool)
    seeds[tuple(np.mgrid[4:24:8, 4:64:8, 4:64:8].reshape(3, -1) + rng.integers(-2, 3, (3, 192)))] = True

    def model(piece):
        return ndimage.shift(expand_labels(label(piece), 5), rng.integers(-1, 2, 3), order=0, mode="nearest")

    ids = fs.sliced(model, [fs.HaloSlicer((12, 20, 20), halo), fs.InstanceUnslicer()])(seeds)
    assert ids.max() == len(set(ids[seeds])) == 192


@pytest.mark.parametrize("halo", [6, 8, 16, 32])
def test_ten_thousand_nuclei_keep_their_count_at_any_halo(halo):
    seeds, model = nuclei(10_000, 2)
    ids = fs.sliced(model, [fs.HaloSlicer((64, 64), halo), fs.InstanceUnslicer()])(seeds)
    assert abs(ids.max() - 10_000) <= 10
    assert len(set(ids[seeds])) >= 9_990


def test_an_id_that_lies_only_in_a_halo_chains_nothing():
    left, right = np.zeros((2, 5, 8), int)
    left[0, 3:5], left[4, 3:5] = 1, 2
    right[:, 0] = 1  # At its window's edge, the right piece takes both for one.
    answers, slicers = iter([left, right]), [fs.SlidingSlicer((5, 8), 4), fs.InstanceUnslicer()]
    assert fs.sliced(lambda piece: next(answers), slicers)(np.zeros((5, 12))).max() == 2


@pytest.mark.parametrize("halo", [1, 3])
def test_the_arms_of_a_comb_are_one_object(halo):
    comb = np.zeros((20, 32), bool)
    comb[2:18:3, 3:28] = comb[2:18, 27] = True
    same(fs.sliced(label, [fs.HaloSlicer((20, 16), halo), fs.InstanceUnslicer()])(comb), label(comb))


def joined_by_iou(stack, threshold):
    """A naive loop over the ids of each two planes."""
    ids = label_each(stack).astype(int)
    ids += (ids > 0) * np.arange(len(ids))[:, None, None] * ids.max()
    result = ids.copy()
    for z in range(1, len(ids)):
        for a, b in {*zip(ids[z - 1].ravel().tolist(), ids[z].ravel().tolist(), strict=True)}:
            one, other = ids[z - 1] == a, ids[z] == b
            if a and b and (one & other).sum() / (one | other).sum() >= threshold:
                result[result == result[z][other][0]] = result[z - 1][one][0]
    return in_order(result)


@every_backend
def test_planes_are_joined_into_objects(backend):
    stack = np.zeros((8, 20, 20), bool)
    stack[1:4, 2:6, 2:6] = stack[2:4, 10:15, 10:15] = stack[5:8, 12:16, 2:6] = True
    same(run(label, [fs.AxisSlicer(0), fs.InstanceUnslicer(batch_axes=())], stack, backend), label(stack))


@pytest.mark.parametrize("threshold", [0, 0.25, 0.5])
@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_planes_are_joined_by_the_iou_of_whole_objects_in_memory_and_in_blocks(threshold, axis, is_tiled):
    stack = blobs((7, 24, 30), share=0.25)
    slicer = fs.NestedSlicer(fs.AxisSlicer(axis), fs.HaloSlicer((8, 8), 2)) if is_tiled else fs.AxisSlicer(axis)
    tiled = fs.sliced(label, [slicer, fs.InstanceUnslicer(threshold=threshold, batch_axes=())])
    volume = np.ascontiguousarray(np.moveaxis(stack, 0, axis))
    same(tiled(volume), in_order(np.moveaxis(joined_by_iou(stack, threshold), 0, axis)))
    check_stored(tiled, volume)


def test_the_stacks_of_a_batch_stay_apart():
    stacks = np.stack([blobs((5, 12, 12), seed) for seed in (0, 0, 1)])
    slicers = [fs.AxisSlicer(1), fs.InstanceUnslicer(threshold=0, batch_axes=0)]
    same(fs.sliced(label_each, slicers)(stacks), label_each(stacks))


def test_axis_0_may_be_a_batch_so_it_must_be_explained():
    with pytest.raises(fs.SlicingError, match=r"planes, pass batch_axes=\(\).* batch_axes=0"):
        fs.sliced(label, [fs.AxisSlicer(0), fs.InstanceUnslicer()])(blobs((5, 12, 12)))
