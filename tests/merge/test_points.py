"""Points that a model places a little differently in each piece."""

import numpy as np
import pytest
from scipy import ndimage

import fe_slicing as fs

POINTS = fs.PointUnslicer(format="ij")


def counts(slicer, truth, error, centre=0.0, seed=0):
    """How many points come back near each true one, and how many in all. `centre` is a point's place in its cell."""
    rng = np.random.default_rng(seed)

    def detect(piece):
        return (found := np.argwhere(piece)) + centre + rng.uniform(-error, error, found.shape)

    found = fs.sliced(detect, [slicer, POINTS])(truth)
    gaps = np.abs(np.argwhere(truth)[:, None] + centre - found)
    return set((np.minimum(gaps, truth.shape - gaps).max(2) < 1).sum(1).tolist()), len(found)


@pytest.mark.parametrize("error", [0.4, 0.95])
@pytest.mark.parametrize("centre", [0, 0.5])
@pytest.mark.parametrize("first", [3, 4, 5])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.HaloSlicer((16, 16), 4),
        fs.HaloSlicer((16, 16), 1),
        fs.HaloSlicer((16, 16), 0),
        fs.SlidingSlicer((17, 17), 16),
        fs.SlidingSlicer((24, 24), overlap=0.5),
        fs.NestedSlicer(fs.HaloSlicer((32, 32), 4), fs.HaloSlicer((12, 12), 2)),
        fs.NestedSlicer(fs.HaloSlicer((16, 16), 4), fs.FlipSlicer(1)),
    ],
    ids=repr,
)
def test_an_error_of_under_a_cell_neither_doubles_nor_loses_a_point(slicer, first, centre, error):
    truth = np.zeros((64, 64), bool)
    truth[first:-2:6, first:-2:4] = True
    centre = 0 if "Flip" in repr(slicer) else centre  # Under flips, coordinates count cells.
    assert counts(slicer, truth, error, centre) == ({1}, truth.sum())


@pytest.mark.parametrize("tile", [16, 32])
@pytest.mark.parametrize("column", [0, 31])
def test_points_at_the_ends_of_an_axis_that_wraps(tile, column):
    truth = np.zeros((64, 32), bool)
    truth[2::4, column] = True
    assert counts(fs.HaloSlicer((16, tile), 3, pad_mode=(None, "wrap")), truth, 0.9) == ({1}, 16)


def test_two_classes_at_one_place_each_keep_their_point():
    answers = iter([([7.9, 8.1], [0, 1]), ([2.1, 1.9], [0, 1])])

    def detect(piece):
        points, labels = next(answers)
        return {"points": np.array(points)[:, None], "labels": np.array(labels)}

    assert sorted(fs.sliced(detect, [fs.SlidingSlicer((10,), 6), POINTS])(np.zeros(16))["labels"]) == [0, 1]


@pytest.mark.parametrize("centre", [0, 0.5])
@pytest.mark.parametrize("reach", [1, 2, 3])
def test_what_pieces_find_at_their_edges_adds_no_point(reach, centre):
    heights = ndimage.gaussian_filter(np.random.default_rng(0).random((128, 128)), 2)

    def peaks(piece):
        return np.argwhere(piece == ndimage.maximum_filter(piece, 2 * reach + 1)) + centre

    for halo in range(reach, 5):
        found = fs.sliced(peaks, [fs.HaloSlicer((32, 32), halo), POINTS])(heights)
        assert sorted(found.tolist()) == peaks(heights).tolist()
