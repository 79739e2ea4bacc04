"""A stream's memory and threads, its end, and what it refuses."""

import gc
import itertools
import threading
import tracemalloc

import jax
import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.streams.chunking import chunks_of, joined
from tests.streams.test_records import belt, detect
from tests.support import Halves, Recorder, close, identity, noise, same

WINDOWS = fs.SlidingSlicer((-1, 8), strides=4, pad_mode="constant")
WIDE = fs.SlidingSlicer((..., 64), strides=40)


@pytest.mark.parametrize(
    "function",
    [
        fs.sliced(identity, WIDE),
        fs.sliced(identity, fs.HaloSlicer((-1, 16), (0, (100, 0)))),
        fs.sliced(lambda x, state: (x, state), fs.ConcatSlicer(50, axis=1), carry=0),
        fs.sliced(lambda x: x[:2] * 1.0, [WIDE, fs.SourceUnslicer()]),
        fs.sliced(np.sum, [WIDE, fs.StackUnslicer()]),
        fs.sliced(detect, [WIDE, fs.BoxUnslicer()]),
    ],
    ids=["windows", "halos", "carry", "sources", "rows", "boxes"],
)
def test_a_stream_of_ten_times_the_length_uses_the_same_memory(function):
    parts, held = function.stream(itertools.repeat(belt(100, 0))), []
    tracemalloc.start()
    for count in (60, 540):
        assert sum(1 for _ in itertools.islice(parts, count)) == count
        gc.collect()  # It empties Python's lists of free objects.
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] < 1.2 * held[0]


def test_a_long_chunk_is_yielded_in_parts_within_the_memory():
    model, x = Recorder(), noise(100, 4000)
    parts = fs.sliced(model, WINDOWS, memory="100kB").stream([x])
    first = [next(parts), next(parts)]
    assert len(model.calls) < 30
    close(joined([*first, *parts]), x)
    with pytest.raises(fs.SlicingError, match="too small for this stream"):
        list(fs.sliced(model, WINDOWS, memory="10kB").stream([x]))


def test_nothing_is_read_before_it_is_needed():
    counter = itertools.count()
    parts = fs.sliced(identity, WINDOWS).stream(np.full((1, 2), n) for n in counter)
    assert repr(counter) == "count(0)"
    same(next(parts), np.array([[0, 0, 1, 1]]))
    assert repr(counter) == "count(4)"


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (noise(3, 5), fs.SlicingError, r"Chunk 2 .* shape \(3, 5\), but the earlier ones had \(2, n\)"),
        (noise(5), fs.SlicingError, r"has shape \(5,\)"),
        (noise(2, 5, dtype="float64"), fs.SlicingError, "dtype float64, but the earlier ones had float32"),
        (torch.zeros(2, 5), fs.SlicingError, "is a torch array"),
        ((noise(2, 5), noise(2, 5)), fs.SlicingError, "Chunk 2"),
        (np.float32(1), fs.SlicingError, "has no axis -1"),
        (None, TypeError, "holds a NoneType"),
        (b"12", TypeError, "np.frombuffer"),
        (np.ma.masked_all((2, 5)), TypeError, "masked array"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_after_all_that_was_final(chunk, error, message):
    x, parts = noise(2, 18), []
    with pytest.raises(error, match=message):
        parts.extend(fs.sliced(identity, WINDOWS).stream([x[:, :9], x[:, 9:], chunk]))
    close(joined(parts), x[:, :12])


def test_a_stream_without_cells_yields_nothing():
    function = fs.sliced(identity, WINDOWS)
    assert list(function.stream([])) == list(function.stream([np.zeros((2, 0)), []])) == []


@pytest.mark.parametrize("how", ["closed", "dropped", "failed"])
def test_a_stream_that_stops_early_frees_its_threads(how):
    def source():
        yield from [noise(1, 40)] * 3
        raise OSError("The microphone is gone.")

    before = threading.active_count()
    parts = fs.sliced(identity, WINDOWS, workers=3).stream(source())
    next(parts), next(parts)
    assert threading.active_count() > before
    if how == "closed":
        parts.close()
    elif how == "dropped":
        del parts
    else:
        with pytest.raises(OSError, match="microphone"):
            list(parts)
    assert threading.active_count() == before


def test_two_streams_of_one_function_do_not_mix_and_leave_no_mode_on():
    model, x, y = torch.nn.Conv1d(2, 2, 1).eval(), torch.rand(2, 50), torch.rand(2, 50)
    function, ones, others = fs.sliced(model, WINDOWS), [], []
    for one, other in zip(function.stream(x.split(7, -1)), function.stream(y.split(7, -1)), strict=True):
        assert torch.is_grad_enabled()
        ones.append(one), others.append(other)
    close(joined(ones), model(x))
    close(joined(others), model(y))


def test_an_error_in_the_model_says_where_in_the_stream():
    x = np.arange(100.0)[None]
    with pytest.raises(ZeroDivisionError) as caught:
        list(
            fs.sliced(lambda x: x / int(x[0, 0] - 60) ** 0 + 1 // int(x[0, 0] - 60), WINDOWS).stream(np.split(x, 25, 1))
        )
    assert "at [0:1, 16:24]" in caught.value.__notes__[0]
    assert "from cell 44 of the stream" in caught.value.__notes__[1]


def same_padding(x):
    return jax.lax.conv(x[None], np.array([[[1.0, -2, 3]]], "float32"), (2,), "SAME")[0]


def test_a_model_that_pads_by_its_length_is_refused_only_where_the_stream_was_wrong():
    x, options = noise(1, 61), {"align": 2, "scale": 0.5}
    function = fs.sliced(same_padding, fs.HaloSlicer((-1, 8), 2, **options))
    close(joined(function.stream(chunks_of(x[:, :60], 0))), same_padding(x[:, :60]))
    with pytest.raises(fs.SlicingError, match="Give HaloSlicer multiple=2"):
        list(function.stream(chunks_of(x, 0)))
    function = fs.sliced(same_padding, fs.HaloSlicer((-1, 8), 2, multiple=2, **options))
    close(joined(function.stream(chunks_of(x, 0))), function(x))


def pooled_first(x):
    return same_padding(x[:, : x.shape[1] // 2 * 2].reshape(1, -1, 2).max(-1))


def smooth(x):
    return jax.lax.conv(x[None], np.full((1, 1, 129), 1 / 129, "float32"), (2,), "SAME")[0]


@pytest.mark.parametrize(("model", "align", "right", "wrong"), [(pooled_first, 4, 401, 402), (smooth, 2, 400, 401)])
def test_that_refusal_goes_by_the_real_remainder_and_sees_a_slight_shift(model, align, right, wrong):
    function, x = fs.sliced(model, fs.HaloSlicer((-1, 32), 66, align=align, scale=1 / align)), noise(1, 402)
    close(joined(function.stream([x[:, :right]])), model(x[:, :right]))
    with pytest.raises(fs.SlicingError, match="Give HaloSlicer multiple"):
        list(function.stream([x[:, :wrong]]))


def test_a_model_that_sees_beyond_its_halo_is_not_taken_for_one_that_pads_by_length():
    function = fs.sliced(lambda x: (x - x.mean())[:, ::8], fs.HaloSlicer((-1, 32), 16, align=8, scale=1 / 8))
    for length in range(200, 208):
        assert joined(function.stream([noise(1, length)])).shape == (1, -(-length // 8))


def test_the_first_causal_tiles_get_only_values_that_the_stream_has():
    model = Recorder()
    list(fs.sliced(model, fs.HaloSlicer((2,), ((6, 0),))).stream(np.split(np.arange(1, 13), 6)))
    assert model.calls[0].tolist() == [1, 2, 2, 2, 2, 2, 2, 2]


class Shifted(fs.SlidingSlicer):
    def _plan(self, context):
        return super()._plan(context)


@pytest.mark.parametrize(
    ("slicers", "message"),
    [
        ([WINDOWS, fs.MeanUnslicer()], "MeanUnslicer, whose result is not final"),
        ([WINDOWS, fs.InstanceUnslicer()], "InstanceUnslicer, whose result is not final"),
        (fs.SlidingSlicer((-1, 8), pad_mode="spread"), "'spread' needs the whole input"),
        (fs.HaloSlicer((-1, 8), 1, pad_mode="wrap"), "'wrap' needs the input's end"),
        (fs.SlidingSlicer((-1, 8), unslice_shape=(2, 40)), "unslice_shape fixes"),
        (fs.ConcatSlicer(2), "axis 1 of 2 .*, which ConcatSlicer does not cut"),
        (fs.NestedSlicer(fs.FlipSlicer([1]), WINDOWS), "cannot tell where FlipSlicer will cut"),
        (Shifted((-1, 8)), "cannot tell where Shifted will cut"),
        (Halves(), "Halves, which needs the whole input"),
        (fs.ChainSlicer(WINDOWS, WINDOWS), "ChainSlicer, which needs the whole input"),
        (fs.MaskedSlicer(WINDOWS, np.ones((1, 4))), "whose mask spans a whole input"),
        (fs.SlidingSlicer({"time": 8}), "Give the windows by position"),
        ([fs.SlidingSlicer((1, 8)), fs.StackUnslicer()], "another order than a call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_slicers_that_cannot_stream_are_refused(slicers, message):
    with pytest.raises(fs.SlicingError, match=message):
        list(fs.sliced(identity, slicers).stream([noise(2, 40)]))


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="For one whole array, call the function"):
        fs.sliced(identity, WINDOWS).stream(noise(2, 40))
    with pytest.raises(TypeError, match="axis"):
        fs.sliced(identity, WINDOWS).stream([], axis="time")
    with pytest.raises(fs.SlicingError, match="no gradients"):
        fs.sliced(identity, WINDOWS, gradients=True).stream([])
