"""Functions and samples that would give a wrong result are refused, and the rest are left in peace."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import torch
from PIL import Image

import fe_slicing as fs
from fe_slicing.errors import warn
from tests.support import close, every_backend, identity, in_numpy, noise, run, same

SCORES = noise(1, 5, 16, 12)


def labels(scores):
    return scores.argmax(1)[:, None]


def test_a_warning_comes_once_for_each_object_and_points_at_the_caller():
    slicer = fs.SlidingSlicer((2,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for one in (slicer, slicer, fs.SlidingSlicer((2,))):
            warn(one, "slow", "This is slow.")
    assert [(warning.category, warning.filename) for warning in caught] == [(fs.SlicingWarning, __file__)] * 2
    assert slicer == fs.SlidingSlicer((2,)) == pickle.loads(pickle.dumps(slicer))


@every_backend
@pytest.mark.parametrize(
    "finish", [lambda s: s / s.max(), lambda s: s > s.mean(), lambda s: scipy.ndimage.median_filter(s, 3)]
)
@pytest.mark.parametrize("x", [noise(24, 20), np.pad(abs(noise(8, 20)), ((16, 0), (0, 0))) + 1])
def test_a_finish_that_needs_other_cells_is_refused(backend, finish, x):
    with pytest.raises(fs.SlicingError, match="SlidingSlicer, key 0: finish .* must work cell by cell"):
        run(identity, fs.SlidingSlicer((8, 8), overlap=0.5, finish=in_numpy(finish, backend)), x, backend)


def opened(scores):
    return scipy.ndimage.binary_opening(scores > 0.5, np.ones((4, 4)))


def without_specks(scores):
    ids = scipy.ndimage.label(scores > 0.5)[0]
    return (scores > 0.5) & (np.bincount(ids.ravel())[ids] > 40)


@pytest.mark.parametrize("finish", [opened, without_specks, lambda s: scipy.ndimage.median_filter(s > 0.5, 5)])
@pytest.mark.parametrize("background", [np.zeros((256, 64)), abs(noise(256, 64)) / 20], ids=["blank", "faint"])
@pytest.mark.parametrize("options", [{}, {"memory": "150kB"}])
def test_a_filter_is_refused_though_its_one_object_lies_across_two_regions(finish, background, options):
    x = background.copy()
    x[190:195, 20:30] = 1
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        fs.sliced(abs, fs.SlidingSlicer((32, 32), finish=finish), **options)(x)


def test_it_is_refused_where_each_region_is_one_cell_and_in_store(tmp_path):
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        fs.sliced(identity, fs.SlidingSlicer((1,), finish=lambda s: s / s.max()))(np.arange(1.0, 9.0))
    tiled = fs.sliced(identity, fs.SlidingSlicer((8, 8), finish=lambda s: s / s.max()))
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        tiled.store(np.empty((24, 20)), noise(24, 20))
    tiled = fs.sliced(identity, fs.SlidingSlicer((16, 16), overlap=0.5, finish=lambda s: s / (s.max() + 1e-6)))
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        tiled.store(tmp_path / "out.npy", np.pad(abs(noise(60, 60)), (46, 22)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "finish",
    [
        labels,
        torch.sigmoid_,
        lambda s: s.softmax(1),
        lambda s: (s.sigmoid() * 255).byte(),
        lambda s: s / s.sum(1, True),
    ],
)
def test_a_finish_that_works_cell_by_cell_passes(finish, dtype):
    x = torch.from_numpy(SCORES).to(dtype)
    result = fs.sliced(identity, fs.SlidingSlicer((-1, -1, 4, 4), finish=finish))(x)
    close(result.float(), finish(x.clone()).float(), 1e-2 if dtype == torch.bfloat16 else 1e-5)


def test_a_finish_that_is_random_or_sees_the_whole_output_passes():
    sampled = fs.SlidingSlicer((8, 8), finish=torch.bernoulli)
    assert set(fs.sliced(torch.sigmoid, sampled)(torch.randn(24, 20)).unique().tolist()) == {0, 1}
    x = noise(8, 8)
    close(fs.sliced(identity, fs.SlidingSlicer((8, 8), finish=lambda s: s / s.max()))(x), x / x.max())


@pytest.mark.parametrize("finish", [scipy.special.expit, labels])
def test_verify_applies_finish_to_the_whole_result_too(finish):
    slicer = fs.SlidingSlicer((-1, -1, 8, 8), overlap=0.5, finish={"a": finish})
    assert fs.sliced(lambda x: {"a": 4 * x, "b": x}, slicer).verify(SCORES) < 1e-6
    assert fs.sliced(lambda x: {"a": x.cumsum(-1)}, slicer).verify(SCORES) > 0.1


def test_verify_on_one_piece_is_refused():
    with pytest.raises(fs.SlicingError, match="single piece"):
        fs.sliced(lambda x: x - x.mean(), fs.HaloSlicer((8,), 2)).verify(noise(10))


def test_nestings_that_keep_labels_whole():
    windows = fs.SlidingSlicer((-1, -1, 4, 4), finish=labels)
    for slicer in (fs.NestedSlicer(windows, fs.FlipSlicer(3)), fs.NestedSlicer(fs.ConcatSlicer(8, 2), windows)):
        same(fs.sliced(identity, slicer)(SCORES), labels(SCORES))


@every_backend
def test_a_skip_that_returns_no_bool_is_refused(backend):
    x = fs.to_tensor(np.arange(1.0, 5.0), backend)
    with pytest.raises(fs.SlicingError, match="must return a bool"):
        fs.sliced(identity, fs.SlidingSlicer((2,), skip=lambda piece: piece[0]))(x)
    close(fs.sliced(identity, fs.SlidingSlicer((2,), skip=lambda piece: piece[0] > 2))(x), np.array([1, 2, 0, 0]))


def test_a_picture_is_cut_with_an_array_of_its_size_and_any_other_goes_whole():
    def model(x, picture):
        return x * np.asarray(picture).mean()

    tiled, cells = fs.sliced(model, fs.SlidingSlicer((2, 2))), np.uint8([[0, 0], [0, 0], [2, 2], [2, 2]])
    close(tiled(np.ones((4, 2)), Image.fromarray(cells)), cells)
    close(tiled(np.ones((6, 2)), Image.fromarray(cells)), np.ones((6, 2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fs.SlidingSlicer((64, 64), overlap=0.9999),
        lambda: fs.sliced(abs, fs.ConcatSlicer(1), slices_per_call=10**9, pad_calls=True),
        lambda: fs.sliced(abs, fs.ConcatSlicer(1), workers=10**6),
        lambda: fs.sliced(abs, fs.SlidingSlicer((10**6, 10**6)))(np.ones((8, 8))),
        lambda: fs.sliced(abs, fs.SlidingSlicer((2**70, 4), pad_mode="mirror"))(np.ones((8, 8))),
        lambda: fs.sliced(abs, fs.HaloSlicer((4, 4), 10**6, pad_mode="edge"))(np.ones((8, 8))),
        lambda: fs.sliced(abs, fs.HaloSlicer((4, 4), 1, multiple=10**6))(np.ones((8, 8))),
        lambda: fs.sliced(abs, [fs.PatchSlicer((10**6, 10**6), 1), fs.StackUnslicer()])(np.ones((8, 8))),
        lambda: fs.PatchSlicer((4, 4), 10**8),
        lambda: fs.SlidingSlicer((4, 4), scale=10**400),
        lambda: fs.SlidingSlicer((4, 4), fill=-(10**400)),
        lambda: fs.sliced(abs, fs.ConcatSlicer(1), memory="1e999GB"),
        lambda: fs.sliced(abs, fs.FlipSlicer(range(30)))(np.ones((1,) * 30)),
    ],
)
def test_absurd_arguments_are_refused_with_the_limit(make):
    with pytest.raises(fs.SlicingError, match="limit"):
        make()


def test_a_wrong_scale_is_refused_before_it_sizes_the_result():
    with pytest.raises(fs.SlicingError, match="expected the piece to come back with shape"):
        fs.sliced(abs, fs.SlidingSlicer((4, 4), scale=10**6))(np.ones((8, 8)))
