import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import KINDS, close, every_backend, noise, run, same, stored_as


def merged(unslicer, values, backend="np"):
    result = unslicer._unslice_batch([fs.to_tensor(value, backend) for value in values], "k")
    assert isinstance(result, KINDS[backend])
    return fs.to_number(result)


@every_backend
@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize(
    ("dtype", "value", "count", "result"),
    [
        ("float16", 40000, 2, "float16"),
        ("bfloat16", 1, 1000, "bfloat16"),
        ("uint8", 200, 2, "float32"),
        ("bool", 1, 3, "float32"),
        ("int32", 7, 3, "float64"),
    ],
)
def test_means_are_summed_wide(backend, size, dtype, value, count, result):
    same(
        merged(fs.MeanUnslicer("k"), [np.full(size, value, dtype)] * count, backend),
        np.full(size, value, stored_as(result, backend)),
    )


@every_backend
def test_each_unslicer_matches_numpy(backend):
    values = noise(4, 2, 3)
    for unslicer, expected in [
        (fs.MeanUnslicer("k"), values.mean(0)),
        (fs.SumUnslicer("k"), values.sum(0)),
        (fs.MaxUnslicer("k"), values.max(0)),
        (fs.MinUnslicer("k"), values.min(0)),
        (fs.ConcatUnslicer("k", axis=-1), np.concatenate(values, -1)),
        (fs.StackUnslicer("k", axis=1), np.stack(values, 1)),
    ]:
        result = merged(unslicer, values, backend)
        assert result.dtype == "float32"
        close(result, expected)
    assert merged(fs.SumUnslicer("k"), [np.uint8(200)] * 2, backend) == 400


def test_python_numbers_mix():
    assert fs.MeanUnslicer("k")._unslice_batch([1, 2.5, True], "k") == 1.5
    assert fs.SumUnslicer("k")._unslice_batch([0, 0.5, 2], "k") == 2.5


@every_backend
@pytest.mark.parametrize(
    "slicer",
    [
        fs.ConcatSlicer(4),
        fs.SlidingSlicer((4, 2), pad_mode="partial"),
        fs.NestedSlicer(fs.ConcatSlicer(4), fs.ConcatSlicer(2, axis=1)),
    ],
)
def test_a_mean_of_means_is_the_whole_mean(backend, slicer):
    x = noise(10, 5)
    close(run(np.mean, [slicer, fs.MeanUnslicer()], x, backend), x.mean())


def test_padding_and_halos_do_not_count():
    x = np.arange(10.0)
    first = [fs.MeanUnslicer()]
    close(
        fs.sliced(lambda p: p[0], [fs.SlidingSlicer((4,), pad_mode="constant"), *first])(x),
        np.average([0, 4, 8], weights=[4, 4, 2]),
    )
    close(
        fs.sliced(lambda p: p[0], [fs.HaloSlicer((4,), 1), *first])(x),
        np.average([0, 3, 4], weights=[4, 4, 2]),
    )


@every_backend
def test_a_weight_key_and_nan_at_weight_zero(backend):
    def positives(piece):
        return {
            "mean": piece[piece > 0].mean() if (piece > 0).any() else np.float32("nan"),
            "n": np.int32((piece > 0).sum()),
        }

    result = run(
        positives,
        [fs.ConcatSlicer(2), fs.MeanUnslicer("mean", weight="n")],
        np.float32([-1, -1, 1, 2, 6, -1]),
        backend,
    )
    assert result == {"mean": 3, "n": 3}


def test_weights_for_each_cell():
    x = np.array([[1.0, np.nan], [3.0, 5.0]])
    result = fs.sliced(lambda row: (row, (row == row) * 1), [fs.AxisSlicer(0), fs.MeanUnslicer(0, weight=1)])(x)
    assert result[0].tolist() == [2, 5]


@pytest.mark.parametrize(
    "unslicer", [fs.MeanUnslicer, fs.SumUnslicer, fs.MaxUnslicer, fs.StackUnslicer, fs.ConcatUnslicer]
)
def test_nothing_is_broadcast_promoted_or_mixed(unslicer):
    with pytest.raises(fs.SlicingError, match=r"Unslicer, key 'k': expected shape \(2, 3\).*\(2, 1\)"):
        unslicer("k")._unslice_batch([np.ones((2, 3)), np.ones((2, 1))], "k")
    with pytest.raises(fs.SlicingError, match="expected dtype int64"):
        unslicer("k")._unslice_batch([np.ones(2, int), np.ones(2)], "k")
    with pytest.raises(TypeError, match="mix frameworks"):
        unslicer("k")._unslice_batch([np.ones(2), torch.ones(2, dtype=torch.float64)], "k")


@pytest.mark.parametrize(("unslicer", "expected"), [(fs.MeanUnslicer, -1), (fs.MinUnslicer, -1), (fs.SumUnslicer, 0)])
def test_a_reduction_of_no_pieces(unslicer, expected):
    assert (
        fs.sliced(np.mean, [fs.SlidingSlicer((2,), skip=lambda p: True, fill=-1), unslicer()])(np.ones(6)) == expected
    )


def test_a_means_weights_may_be_an_input_in_a_call_and_by_hand():
    batch, cutter = {"x": np.array([1.0, 2.0, 6.0]), "n": np.array([3, 0, 1])}, fs.AxisSlicer(0, ("x", "n"), None)
    assert fs.sliced(lambda x, n: x, [cutter, fs.MeanUnslicer(weight="n")])(**batch) == 2.25
    slicers = [cutter, fs.MeanUnslicer("x", weight="n")]
    assert fs.reverse_slicers(slicers, fs.forward_slicers(slicers, batch), batch)["x"] == 2.25
    with pytest.raises(KeyError, match="neither an output nor an input"):
        fs.sliced(lambda x, n: x, [cutter, fs.MeanUnslicer(weight="m")])(**batch)
