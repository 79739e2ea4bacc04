"""Every way of merging windows, against a loop over cells."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_slicing as fs
from tests.support import BACKENDS, close, every_backend, identity, naive_sliding, noise, run, same, stored_as

PAD_MODES = ["cover", "nopad", "drop", "partial", "constant", "mirror", "edge"]
RULES = ["avg", "sum", "gaussian", "hann", "max", "min", "vote", "crop"]


@st.composite
def geometries(draw, gaps=True, most=12):
    rank = draw(st.integers(1, 3))
    pad_mode = draw(st.sampled_from([mode for mode in PAD_MODES if gaps or mode != "drop"]))
    shape = [draw(st.integers(1, (most * 3, most, most // 2)[rank - 1])) for _ in range(rank)]
    window = [draw(st.integers(1, min(6, n) if pad_mode in ("drop", "nopad") else 6)) for n in shape]
    return shape, window, [draw(st.integers(1, size + 2 * gaps)) for size in window], pad_mode


def uneven(piece):
    """Gives overlapping windows different opinions of a cell. It works in every framework."""
    return (piece + piece[(slice(0, 1),) * len(piece.shape)]) % 3


@every_backend
@settings(max_examples=3 * settings().max_examples)
@given(geometries(), st.sampled_from(RULES), st.sampled_from(["float32", "int32"]), st.booleans(), st.booleans())
def test_merging_matches_the_naive_loop(backend, geometry, rule, dtype, skips, finishes):
    shape, window, strides, pad_mode = geometry
    x = noise(*shape, dtype="int32").astype(dtype)
    skip = (lambda piece: fs.to_number(piece).sum() % 3 == 0) if skips else None
    finish = (lambda scores: scores + scores) if finishes else None
    slicer = fs.SlidingSlicer(window, strides, pad_mode, 5, unslice_mode=rule, skip=skip, fill=-2, finish=finish)
    expected = naive_sliding(uneven, x, window, strides, pad_mode, rule, 5, skip, fill=-1 if finishes else -2)
    close(run(uneven, slicer, x, backend), expected * (1 + finishes))


@given(geometries(), st.sampled_from(RULES), st.booleans())
def test_the_differentiable_merge_matches_the_naive_loop(geometry, rule, skips):
    shape, window, strides, pad_mode = geometry
    x = noise(*shape, dtype="int32").astype("float64")
    skip = (lambda piece: piece.sum() % 3 == 0) if skips else None
    slicer = fs.SlidingSlicer(window, strides, pad_mode, 5, unslice_mode=rule, skip=skip, fill=-2)
    result = fs.sliced(uneven, slicer, gradients=True)(torch.tensor(x, requires_grad=True))
    close(result, naive_sliding(uneven, x, window, strides, pad_mode, rule, 5, skip, -2), 1e-12)


@pytest.mark.parametrize("compile", [jax.jit, tf.function], ids=["jit", "tf.function"])
@settings(max_examples=settings().max_examples // 3)
@given(geometries(most=6), st.sampled_from(RULES), st.sampled_from(["float32", "int32"]))
def test_the_traced_merge_matches_the_naive_loop(compile, geometry, rule, dtype):
    shape, window, strides, pad_mode = geometry
    x = noise(*shape, dtype="int32").astype(dtype)
    slicer = fs.SlidingSlicer(window, strides, pad_mode, 5, unslice_mode=rule, fill=-2)
    result = compile(lambda t: fs.sliced(uneven, slicer)(t))(fs.to_tensor(x, "jax" if compile is jax.jit else "tf"))
    close(result, naive_sliding(uneven, x, window, strides, pad_mode, rule, 5, fill=-2))


@settings(max_examples=5 * settings().max_examples)
@given(
    geometries(gaps=False),
    st.sampled_from(BACKENDS),
    st.sampled_from(
        ["bool", "uint8", "int16", "uint16", "int64", "uint64", "float16", "float32", "float64", "complex64"]
    ),
    st.sampled_from(["avg", "gaussian", "hann", "crop", "max", "vote"]),
    st.sampled_from([1, 3]),
)
def test_round_trip(geometry, backend, dtype, rule, slices_per_call):
    shape, window, strides, pad_mode = geometry
    rule = "avg" if dtype == "complex64" and rule in ("max", "vote") else rule
    x = noise(2, *shape, dtype=dtype).astype(stored_as(dtype, backend))
    slicer = fs.SlidingSlicer([-1, *window], [0, *strides], pad_mode, unslice_mode=rule)
    result = run(identity, slicer, x, backend, slices_per_call=slices_per_call)
    if rule in ("crop", "max", "vote"):
        same(result, x)
    elif x.dtype.kind in "biu":
        expected = x.astype(stored_as("float64" if x.itemsize >= 4 else "float32", backend))
        assert result.dtype == expected.dtype
        same(result, expected) if rule == "avg" else close(result, expected)
    else:
        assert result.dtype == x.dtype
        close(result, x, 1e-13 if x.dtype == "float64" else 1e-5)


@every_backend
@pytest.mark.parametrize(
    ("value", "rule"), [(np.float32(1), "hann"), (np.float16(40000), "avg"), (np.float16(40000), "gaussian")]
)
def test_constants_come_back(backend, value, rule):
    result = run(identity, fs.SlidingSlicer((4,), 2, unslice_mode=rule), np.full(8, value), backend)
    assert result.dtype == value.dtype
    close(result, np.full(8, value), 1e-7)


@every_backend
def test_integer_results(backend):
    x = np.full(8, 200, "uint8")
    same(run(identity, fs.SlidingSlicer((4,), 2), x, backend), x)
    same(run(identity, fs.SlidingSlicer((4,), 2, unslice_mode="avg"), x, backend), np.full(8, 200, "float32"))
    assert run(identity, fs.SlidingSlicer((4,), 2, unslice_mode="sum"), x, backend).tolist() == [
        200,
        200,
        400,
        400,
        400,
        400,
        200,
        200,
    ]
    same(
        run(lambda p: p.astype("float32") / 400, fs.SlidingSlicer((4,), 2), x, backend),
        np.full(8, 0.5, "float32"),
    )


def test_the_widest_integers():
    x = np.full(9, 2**62 + 2**10)
    same(fs.sliced(identity, fs.SlidingSlicer((3,), 1, unslice_mode="avg"))(x), x.astype("float64"))
    with pytest.raises(fs.SlicingError, match="overflows int64"):
        fs.sliced(identity, fs.SlidingSlicer((3,), 1, unslice_mode="sum"))(x)


@every_backend
def test_labels(backend):
    x = np.arange(6, dtype="float32")
    labels = run(lambda p: np.full(4, p[0], "uint8"), fs.SlidingSlicer((4,), 2, unslice_mode="max"), x, backend)
    same(labels, np.array([0, 0, 2, 2, 2, 2], "uint8"))

    def scores(piece):
        return np.repeat(np.array([[0.4], [0.6]] if piece[0, 0] else [[0.9], [0.1]], "float32"), 4, 1)

    argmax = fs.SlidingSlicer((-1, 4), 2, finish=lambda s: fs.to_tensor(fs.to_number(s).argmax(0)[None], backend))
    assert run(scores, argmax, x[None], backend).tolist() == [[0, 0, 0, 0, 1, 1]]


@every_backend
def test_grid(backend):
    x = np.arange(64, dtype="float32").reshape(8, 8)
    assert run(np.mean, fs.SlidingSlicer((4, 4), unslice_mode="grid"), x, backend).tolist() == [
        [13.5, 17.5],
        [45.5, 49.5],
    ]
    vectors = fs.SlidingSlicer((-1, 4, 2), unslice_mode="grid", skip=lambda p: p[0, 0, 0] == 2, fill=-1)
    result = run(lambda p: p[:, 0, :], vectors, x[None], backend, slices_per_call=3)
    assert result.shape == (1, 2, 2, 4)
    assert result[0, 1].tolist() == [[1, -1, 5, 7], [33, 35, 37, 39]]


def test_finish_sees_regions_and_never_the_whole():
    seen = []
    slicer = fs.SlidingSlicer((-1, 8, 8), overlap=0.5, finish=lambda s: (seen.append(s.shape), s.argmax(0)[None])[1])
    x = noise(3, 100, 20)
    same(fs.sliced(identity, slicer)(x), x.argmax(0)[None])
    assert max(shape[1] for shape in seen) <= 8
    seen.clear()  # Only the first call tries it on small parts too.
    fs.sliced(identity, slicer)(x)
    assert sum(shape[1] for shape in seen) == 100


def test_finish_must_keep_the_rank():
    with pytest.raises(fs.SlicingError, match="SlidingSlicer, key 0: finish must keep.*keepdims"):
        fs.sliced(identity, fs.SlidingSlicer((-1, 4), finish=lambda s: s.argmax(0)))(noise(3, 8))


@every_backend
@pytest.mark.parametrize("rule", ["avg", "gaussian"])
def test_skipping_leaves_covered_cells_alone(backend, rule):
    slicer = fs.SlidingSlicer((4,), 3, unslice_mode=rule, skip=lambda piece: piece[0] == 3, fill=-7)
    close(
        run(np.ones_like, slicer, np.arange(10, dtype="float32"), backend),
        np.array([1, 1, 1, 1, -7, -7, 1, 1, 1, 1]),
    )


def test_a_fill_or_pad_that_does_not_fit_is_refused_only_when_it_is_needed():
    x = np.arange(8, dtype="uint8")
    same(fs.sliced(identity, fs.SlidingSlicer((4,), pad_val=-1, unslice_mode="max"))(x), x)
    with pytest.raises(fs.SlicingError, match="key 0: pad_val=-1 does not fit dtype uint8"):
        fs.sliced(identity, fs.SlidingSlicer((9,), pad_val=-1))(x)
    with pytest.raises(fs.SlicingError, match="fill=0.5 does not fit dtype uint8"):
        fs.sliced(identity, fs.SlidingSlicer((2,), 3, unslice_mode="max", fill=0.5))(x)


@every_backend
@pytest.mark.parametrize(
    ("votes", "winner"),
    [
        ([np.nan] * 3, np.nan),
        ([1, np.nan, np.nan], np.nan),
        ([np.nan, 2, 2], 2),
        ([np.nan, 2, 1], 1),
        ([np.inf, np.nan, np.inf], np.inf),
        ([np.nan, np.inf, np.nan], np.nan),
    ],
)
def test_nan_is_voted_on_as_the_largest_label(backend, votes, winner):
    slicer = fs.SlidingSlicer((3,), 1, unslice_mode="vote")
    result = run(lambda x: np.full(3, votes[int(x[0])], "float32"), slicer, np.arange(5, dtype="float32"), backend)
    same(result[::2], np.float32([votes[0], winner, votes[2]]))
