import io

import numpy as np
import pytest

import fe_slicing as fs
from tests.slicer.test_plugins import Alternate
from tests.support import Lazy, identity, noise


def figure_of(slicer, x, image=None):
    figure = fs.plot_plan(fs.sliced(identity, slicer).plan(x), image)
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


def boxes(figure):
    """By label, as (left, top, right, bottom)."""
    return {
        found.get_label(): [(*path.vertices.min(0), *path.vertices.max(0)) for path in found.get_paths()]
        for found in figure.axes[0].collections
    }


def test_windows_padding_and_coverage():
    x = noise(1, 3, 4, 7)
    figure = figure_of(fs.SlidingSlicer((-1, -1, 4, 4), 2, "mirror"), x, x)
    assert boxes(figure)["piece"] == [(0, 0, 4, 4), (2, 0, 6, 4), (4, 0, 8, 4)]
    assert boxes(figure)["padding"] == [(7, 0, 8, 4)]
    assert figure.axes[1].collections[0].get_array().tolist() == [[1, 2, 2, 1]]
    assert figure.axes[0].images[0].get_array().shape == (4, 7, 3)


def test_halos_on_a_line():
    x = noise(12)
    found = boxes(figure_of(fs.HaloSlicer((4,), 1), x, x))
    assert [box[::2] for box in found["piece with its halo"]] == [(0, 6), (3, 9), (6, 12)]
    assert [box[::2] for box in found["core"]] == [(0, 4), (4, 8), (8, 12)]


def test_a_plane_of_a_lazy_volume():
    x = Lazy(noise(9, 8, 8))
    figure = figure_of(fs.SlidingSlicer((3, 4, 4)), x, x)
    assert len(boxes(figure)["piece"]) == 4
    assert "at 4 on axis 0" in figure.axes[0].get_title()
    assert x.reads == [64]


@pytest.mark.parametrize(
    ("slicer", "count"),
    [
        (fs.AxisSlicer(0), 6),
        (fs.FlipSlicer(0), 2),
        (Alternate(), 2),
        (fs.NestedSlicer(fs.ConcatSlicer(3), fs.ConcatSlicer(2, axis=1)), 4),
    ],
)
def test_other_plans(slicer, count):
    assert len(boxes(figure_of(slicer, noise(6, 4)))["piece"]) == count


def test_a_thumbnail_as_the_backdrop():
    [image] = figure_of(fs.SlidingSlicer((16, 16, -1)), noise(65, 48, 3), noise(17, 12, 3)).axes[0].images
    assert (image.get_array().shape, list(image.get_extent())) == ((17, 12, 3), [0, 48, 65, 0])


def test_an_image_that_does_not_fit():
    with pytest.raises(fs.SlicingError, match="image has shape"):
        figure_of(fs.SlidingSlicer((2, 2)), noise(6, 4), np.zeros((4, 6)))


def test_what_a_mask_leaves_out():
    figure = figure_of(fs.MaskedSlicer(fs.HaloSlicer((4, 4), 1), [[0, 1, 0]]), noise(4, 12))
    assert boxes(figure)["core"] == [(4, 0, 8, 4)]
    assert boxes(figure)["left out by the mask"] == [(0, 0, 4, 4), (8, 0, 12, 4)]
    assert figure.axes[1].collections[0].get_array().tolist() == [[0, 1, 0]]
    line = boxes(figure_of(fs.MaskedSlicer(fs.ConcatSlicer(4), [0, 1, 0]), noise(12)))
    assert line["piece"] == [(4, 0.65, 8, 1.35)] and len(line["left out by the mask"]) == 2
    assert "piece" not in boxes(figure_of(fs.MaskedSlicer(fs.SlidingSlicer((4, 4)), [[0]]), noise(8, 8)))
