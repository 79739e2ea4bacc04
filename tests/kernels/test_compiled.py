"""The compiled loops, against NumPy."""

import multiprocessing
import shutil
import sysconfig

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fe_slicing.backend._torch._arrays import BACKEND as TORCH
from fe_slicing.kernels import _compiled as compiled
from tests.support import noise, same

loops = compiled.loops
pytestmark = pytest.mark.skipif(
    loops is None and not shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0]), reason="no C compiler"
)
SENTINEL = 7
many_examples = settings(max_examples=8 * settings().max_examples)
teams = st.tuples(st.integers(1, 5), st.sampled_from([None, TORCH._team().openmp]))
lengths = st.one_of(st.integers(1, 5), st.sampled_from([1, 8, 17, 35]))


@st.composite
def layouts(draw, shape):
    """A function that puts values into a view, of any order and direction, within a larger array."""
    is_plain = draw(st.booleans())
    order = range(len(shape)) if is_plain else draw(st.permutations(range(len(shape))))
    steps = [1 if is_plain else draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 1, 11])) * (axis >= len(shape) - 2) for axis in range(len(shape))]

    def lay_out(values):
        padded = [shape[axis] * abs(steps[axis]) + 2 * margins[axis] for axis in order]
        larger = np.full(padded, SENTINEL, values.dtype)
        inside = [slice(m, m + n * abs(step)) for n, step, m in zip(shape, steps, margins, strict=True)]
        view = larger.transpose(np.argsort(order).astype(int))[(*inside, ...)]
        view = view[(*(slice(None, None, step) for step in steps), ...)]
        view[...] = values
        return view, larger

    return lay_out


@st.composite
def windows(draw):
    size = draw(st.lists(lengths, min_size=1, max_size=3))
    whole = [length + draw(st.integers(0, 40 if axis == len(size) - 1 else 4)) for axis, length in enumerate(size)]
    room = np.subtract(whole, size)
    if draw(st.booleans()):
        grid = np.meshgrid(*(np.arange(0, most + 1, draw(st.integers(1, 9))) for most in room), indexing="ij")
        corners = np.stack(grid, -1).reshape(-1, len(size))[: draw(st.sampled_from([1, 2, 30, 256, 300]))]
    else:
        corners = np.random.default_rng(draw(st.integers(0, 99))).integers(0, room + 1, (40, len(size)))
    return tuple(whole), (len(corners), *size), np.ascontiguousarray(corners, np.int64)


def boxes(corners, shape):
    return [tuple(map(slice, corner, corner + shape[1:])) for corner in corners]


def test_they_were_built():
    assert loops is not None, "A compiler is present. See why the build fails with `pip install -v -e .`"


@many_examples
@given(
    st.data(),
    st.lists(lengths, max_size=4),
    st.sampled_from(["bool", "int16", "float32", "float64", "complex128", "S3", "datetime64[s]"]),
    teams,
)
def test_copy(data, shape, dtype, team):
    values, lay_out = noise(*shape, dtype="int64").astype(dtype), data.draw(layouts(shape))
    target, larger = lay_out(np.zeros_like(values))
    loops.copy(target, data.draw(layouts(shape))(values)[0], *team)
    same(larger, lay_out(values)[1])


@many_examples
@given(st.data(), windows(), st.sampled_from(["uint8", "float32", "int64"]), teams)
def test_gather(data, geometry, dtype, team):
    whole_shape, shape, corners = geometry
    whole, lay_out = data.draw(layouts(whole_shape))(noise(*whole_shape, dtype=dtype))[0], data.draw(layouts(shape))
    pieces, larger = lay_out(np.zeros(shape, dtype))
    loops.gather(pieces, whole, corners, *team)
    same(larger, lay_out(np.stack([whole[box] for box in boxes(corners, shape)]))[1])


@many_examples
@given(st.data(), windows(), st.sampled_from(compiled.FLOATS), teams)
def test_blend(data, geometry, dtype, team):
    """Small whole numbers add up exactly in any order, so one lost or doubled addition shows."""
    whole_shape, shape, corners = geometry
    expected, lay_out = noise(*whole_shape, dtype="int8").astype(dtype), data.draw(layouts(whole_shape))
    whole, larger = lay_out(expected)
    pieces = data.draw(layouts(shape))(noise(*shape, dtype="int8").astype(dtype))[0]
    first, second = (
        (noise(*(data.draw(st.sampled_from([1, n])) for n in shape), dtype="int8", seed=seed) % 5).astype(dtype)
        for seed in (1, 2)
    )
    loops.blend(whole, pieces, corners, first, second, *team)
    for box, value in zip(boxes(corners, shape), pieces * (first * second), strict=True):
        expected[box] += value
    same(larger, lay_out(expected)[1])


@pytest.mark.parametrize("openmp", [None, TORCH._team().openmp], ids=["new threads", "OpenMP"])
@pytest.mark.parametrize(("size", "count"), [(32, 64), (32, 300), (96, 8)])
def test_the_number_of_threads_changes_no_bit(openmp, size, count):
    corners = np.array([(0, size // 4 * (i // 23), size // 4 * (i % 23)) for i in range(count)])
    pieces, first, second = noise(count, 2, size, size), noise(count, 1, size, 1), noise(count, 1, 1, size)
    results = np.zeros((4, 2, 5 * size, 7 * size), "float32")
    for threads, whole in enumerate(results, 1):
        loops.blend(whole, pieces, corners, first, second, threads, openmp)
        same(whole, results[0])
    assert results[0, :, :size, :size].all()


def _copies_on_threads():
    x = noise(300, 300)
    target = np.empty_like(x)
    loops.copy(target, x, 3, None)
    same(target, x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_new_threads_work_after_a_fork():
    _copies_on_threads()
    child = multiprocessing.get_context("fork").Process(target=_copies_on_threads, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_only_a_library_with_openmp_lends_threads():
    assert TORCH._team().size == torch.get_num_threads()
    assert loops.openmp_of(loops.__file__.encode()) is None
    assert loops.openmp_of(b"no such library") is None


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"corners": np.array([[0, 0], [0, 6]])}, "outside"),
        ({"corners": np.array([[0, 0], [-1, 0]])}, "outside"),
        ({"corners": np.array([[0, 0], [0, 2**63 - 1]])}, "outside"),
        ({"corners": np.zeros((3, 2), "int64")}, "a row for each window"),
        ({"corners": np.zeros((2, 2), "int32")}, "int64"),
        ({"pieces": np.ones((2, 5, 3), "float32"), "first": np.ones((1, 1, 1), "float32")}, "outside"),
        ({"pieces": np.ones((2, 3), "float32")}, "rank"),
        ({"pieces": np.ones((2, 2, 3))}, "item size"),
        ({"pieces": np.ones((2, 2, 3), "int32")}, "plain floats"),
        ({"pieces": np.ones((2, 2, 3), ">f4")}, "plain floats"),
        ({"first": np.ones((2, 3, 1), "float32")}, "shape"),
        ({"whole": np.broadcast_to(np.float32(0), (4, 8))}, "read-only"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_untouched(wrong, message):
    arguments = {
        "whole": np.zeros((4, 8), "float32"),
        "pieces": np.ones((2, 2, 3), "float32"),
        "corners": np.array([[0, 0], [2, 5]]),
        "first": np.ones((2, 2, 1), "float32"),
        "second": np.ones((1, 1, 3), "float32"),
    } | wrong
    with pytest.raises(ValueError, match=message):
        loops.blend(*arguments.values(), 1, None)
    assert not arguments["whole"].any()
