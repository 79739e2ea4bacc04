"""Labels stay labels, and gaps and NaN are never mixed into real values."""

import jax
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.support import close, every_backend, identity, in_numpy, naive_sliding, noise, run, same

SCORES = noise(1, 5, 16, 12)


def labels(scores):
    return scores.argmax(1)[:, None]


def by_piece(piece):
    """Labels on which neighbouring windows disagree."""
    return np.where(piece > piece.mean(), 7, 2)


@every_backend
@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool"])
@pytest.mark.parametrize("options", [{}, {"memory": "40kB"}, {"workers": 2}])
def test_by_default_integers_come_from_the_nearest_window(backend, dtype, options):
    def model(piece):
        return (by_piece(piece) - 2).astype(dtype)

    x = noise(23, 14)
    expected = naive_sliding(model, x, (8, 6), (4, 3), rule="crop").astype(dtype)
    same(run(model, fs.SlidingSlicer((8, 6), overlap=0.5), x, backend, **options), expected)


def test_they_keep_their_dtype_beside_floats_skips_and_in_store(tmp_path):
    x = np.array([0, 0, 0, 0, 1, 2, 3, 2**53 + 1, 5])
    windows = fs.SlidingSlicer((4,), overlap=0.5, skip=lambda piece: not piece.any())
    result = fs.sliced(lambda p: {"ids": p, "mean": p * 0 + p[0] / 1}, windows)(x)
    same(result["ids"], x)
    assert result["mean"][4] == 0.5
    same(np.array(fs.sliced(identity, windows).store(tmp_path / "ids.npy", x)), x)
    same(fs.sliced(identity, fs.SlidingSlicer((4,), unslice_mode="avg"))(x[:6]), x[:6].astype(float))


@every_backend
def test_flips_of_integers_vote_and_a_tie_goes_to_the_input_as_it_is(backend):
    x = noise(5, 6)

    def model(piece):
        return (piece.cumsum(0).cumsum(1) > 0).astype("int32") * 4 + 1

    votes = np.stack([np.flip(model(np.flip(x, axes)), axes) for axes in ((), 1, 0, (0, 1))])
    fives = (votes == 5).sum(0)
    assert set(fives.ravel()) >= {1, 2, 3}
    expected = np.where(fives == 2, votes[0], np.where(fives > 2, 5, 1)).astype("int32")
    same(run(model, fs.FlipSlicer((0, 1)), x, backend), expected)
    close(run(model, fs.FlipSlicer((0, 1), unslice_mode="avg"), x, backend), votes.mean(0))


@pytest.mark.parametrize(("compiled", "backend"), [(tf.function, "tf"), (jax.jit, "jax")])
def test_that_holds_under_tracing(compiled, backend):
    x = noise(9, dtype="int32")
    both = fs.NestedSlicer(fs.SlidingSlicer((4,), overlap=0.5), fs.FlipSlicer(0))
    same(compiled(lambda x: fs.sliced(identity, both)(x))(fs.to_tensor(x, backend)), x)


def in_a_nesting(model, outer, inner):
    return fs.sliced(model, fs.NestedSlicer(outer, inner))


def in_another_call(model, outer, inner):
    return fs.sliced(fs.sliced(model, inner), outer)


def three_deep(model, outer, inner):
    return fs.sliced(fs.sliced(fs.sliced(model, inner), fs.ConcatSlicer(1)), outer)


every_nesting = pytest.mark.parametrize("nested", [in_a_nesting, in_another_call, three_deep])


@every_nesting
@pytest.mark.parametrize(
    "outer", [fs.FlipSlicer((2, 3), unslice_mode="avg"), fs.SlidingSlicer((-1, -1, 8, 8), 4, unslice_mode="gaussian")]
)
@pytest.mark.parametrize(
    "inner",
    [
        {"finish": labels},
        {"finish": lambda s: s > 0},
        {"finish": lambda s: labels(s).astype("float32")},
        {"unslice_mode": "vote"},
    ],
)
def test_an_outer_level_does_not_average_labels(nested, outer, inner):
    with pytest.raises(fs.SlicingError, match=f"labels.*{type(outer).__name__}|{type(outer).__name__}.*labels"):
        nested(identity, outer, fs.SlidingSlicer((-1, -1, 4, 4), **inner))(SCORES)


@every_nesting
@pytest.mark.parametrize("outer", [fs.FlipSlicer((2, 3)), fs.SlidingSlicer((-1, -1, 8, 8), 4)])
def test_by_default_it_keeps_integer_labels_and_blends_scores(nested, outer):
    def result(finish):
        return nested(identity, outer, fs.SlidingSlicer((-1, -1, 4, 4), finish=finish))(SCORES)

    same(result(labels), labels(SCORES))
    close(result(lambda s: scipy.special.expit(s[:, :1])), scipy.special.expit(SCORES[:, :1]))
    with pytest.raises(fs.SlicingError, match="nonsense of labels"):
        result(lambda s: labels(s).astype("float32"))


@every_nesting
@pytest.mark.parametrize("inner", [{"pad_mode": "drop"}, {"strides": 5, "pad_mode": "partial"}])
def test_an_outer_level_does_not_blend_gaps(nested, inner):
    x = np.ones((1, 9))
    with pytest.raises(fs.SlicingError, match="leave cells uncovered, and the outer SlidingSlicer"):
        nested(abs, fs.SlidingSlicer((-1, 6), strides=3), fs.SlidingSlicer((-1, 4), **inner))(x)
    assert set(nested(abs, fs.SlidingSlicer((-1, 9)), fs.SlidingSlicer((-1, 4), **inner))(x).ravel()) == {0, 1}


@pytest.mark.parametrize("kind", [fs.SlidingSlicer, lambda size, **options: fs.HaloSlicer(size, 0, **options)])
def test_fill_is_0_whatever_the_padding_is(kind):
    x = np.array([-9.0, -9, 5, 5])
    assert fs.sliced(abs, kind((2,), skip=lambda p: p[0] < 0, pad_val=-9))(x).tolist() == [0, 0, 5, 5]
    masked = fs.MaskedSlicer(kind((2,), pad_val={0: -9}), np.array([0, 1]))
    assert fs.sliced(abs, masked).store(np.ones(4), x).tolist() == [0, 0, 5, 5]
    with pytest.raises(fs.SlicingError, match="pad_val has an entry for.*give fill"):
        fs.sliced(lambda x: {"y": x}, kind((2,), pad_val={"y": -9}))(x)


def marked(scores):
    return np.where(np.isnan(scores).any(1, keepdims=True), 255, labels(scores)).astype("uint8")


def with_nan(channels=slice(None)):
    scores = noise(1, 3, 40, 24)
    scores[0, channels, 29, 13] = np.nan
    return scores


@every_backend
@pytest.mark.parametrize("channels", [slice(None), 2])
@pytest.mark.parametrize(
    "finish",
    [
        labels,
        lambda s: labels(s).astype("float32"),
        lambda s: labels(scipy.special.softmax(s, 1)) + 1,
        lambda s: s > 0.5,
        lambda s: ~(s < 0.5),
        lambda s: (s.clip(0, 1) * 255).astype("int32"),
    ],
)
def test_nan_that_finish_would_hide_is_refused_with_its_place(backend, channels, finish):
    windows = fs.SlidingSlicer((..., 8, 8), overlap=0.5, finish=in_numpy(finish, backend))
    with pytest.raises(fs.SlicingError, match=r"NaN at \[:, :, 29, 13\] of the input"):
        run(identity, windows, with_nan(channels), backend)


@pytest.mark.parametrize(
    ("slicer", "options"),
    [
        (fs.SlidingSlicer((..., 40, 24), finish=labels), {}),
        (fs.HaloSlicer((..., 8, 8), 2, finish=labels), {"memory": "30kB"}),
        (fs.NestedSlicer(fs.ConcatSlicer(10, axis=3), fs.SlidingSlicer((..., 8, 2), finish=labels)), {}),
        (fs.MaskedSlicer(fs.SlidingSlicer((..., 8, 8), finish=labels), np.array([[0, 1, 0]])), {}),
    ],
)
def test_the_place_is_that_in_the_whole_input(slicer, options):
    with pytest.raises(fs.SlicingError, match=r"NaN at \[:, :, 29, 13\] of the input"):
        fs.sliced(identity, slicer, **options)(with_nan())


@pytest.mark.parametrize("finish", [marked, np.isnan, np.nan_to_num, scipy.special.expit, np.round])
def test_a_finish_that_keeps_nan_or_deals_with_it_passes(finish):
    same(fs.sliced(identity, fs.SlidingSlicer((..., 8, 8), finish=finish))(x := with_nan()), finish(x))


def blind_edges(piece):
    piece = piece.copy()
    piece[:, :2], piece[:, -1:] = np.nan, np.inf
    return piece


def seeing(length):
    return np.r_[0, 0, np.arange(1, length - 2), 0]


@every_backend
@pytest.mark.parametrize("weights", [seeing, seeing(8)], ids=["function", "array"])
@pytest.mark.parametrize("options", [{}, {"memory": "20kB"}, {"slices_per_call": 3}])
def test_a_weight_of_0_adds_nothing(backend, weights, options):
    x = noise(3, 41)
    result = run(blind_edges, fs.SlidingSlicer((-1, 8), 4, unslice_mode=weights, fill=-7), x, backend, **options)
    close(result, np.pad(x[:, 2:-1], ((0, 0), (2, 1)), constant_values=-7))


def test_nor_does_it_spoil_a_gradient():
    x = torch.ones(1, 16, requires_grad=True)
    blind = torch.tensor(blind_edges(np.zeros((1, 8), "float32")))
    fs.sliced(lambda p: p + blind, fs.SlidingSlicer((-1, 8), 4, unslice_mode=seeing), gradients=True)(
        x
    ).sum().backward()
    close(x.grad, np.r_[0, 0, np.ones(13), 0][None])
