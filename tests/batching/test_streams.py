import collections
import itertools

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st

import fe_slicing as fs
from tests.batching.support import DENSE, ROWS, STRUCTURED, plain
from tests.support import KINDS, every_backend, identity, noise, same

Point = collections.namedtuple("Point", "x y")
X = np.arange(5)
BATCHES = {
    "numbers": X,
    "tuple of scalars": (X, X * 0.5, X > 2),
    "one-element tuple": (X,),
    "nested": ((X,), (noise(5, 2), (X,))),
    "dict and namedtuple": {"a": Point(X, noise(5, 3)), "b": X},
    "strings": (X, np.array([b"a", b"", b"c\0", b"dd", b"e"], object)),
    "sparse": STRUCTURED["tf sparse"](),
    "all together": (X, STRUCTURED["tf sparse"](), STRUCTURED["tf ragged"]()),
    "none": (X, None),
    **{dtype: np.iinfo(dtype).max - X.astype(dtype) for dtype in ("uint8", "uint16", "uint32", "uint64")},
}


def listed(stream):
    return [plain(item) for item in stream]


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("drop_remainder", [False, True])
def test_round_trips_equal_tf_data(name, drop_remainder):
    whole = tf.data.Dataset.from_tensors(BATCHES[name])
    elements = whole.unbatch()
    batches = elements.batch(2, drop_remainder)
    assert listed(fs.unbatch([BATCHES[name]])) == listed(fs.unbatch(whole)) == listed(elements)
    for source in (fs.unbatch([BATCHES[name]]), list(fs.unbatch([BATCHES[name]])), elements):
        ours = list(fs.batch(source, 2, drop_remainder=drop_remainder))
        assert listed(ours) == listed(batches)
        assert listed(fs.unbatch(ours)) == listed(batches.unbatch())


def test_python_values():
    assert [b.tolist() for b in fs.batch([1, 2, 3], 2)] == [[1, 2], [3]]
    assert list(fs.unbatch([[1, 2], [3]])) == [1, 2, 3]
    records = [(1, "a\0", 0.5), (2**64 - 1, "", 1.5)]
    assert list(fs.unbatch(fs.batch(records, 2))) == records
    with pytest.raises(fs.SlicingError, match="No integer dtype"):
        next(fs.batch([-1, 2**63], 2))


def test_a_ragged_tensor_batched_twice_and_unbatched_once():
    elements = [tf.ragged.constant([[i], [], [i, i]]) for i in range(10)]
    theirs = tf.data.Dataset.from_tensor_slices(tf.ragged.stack(elements)).batch(5).batch(2).unbatch()
    assert listed(fs.unbatch(fs.batch(fs.batch(elements, 5), 2))) == listed(theirs)


def test_a_batch_of_datasets():
    datasets = tf.data.Dataset.range(5).map(tf.data.Dataset.range)
    expected = listed(datasets.batch(2).unbatch())
    assert listed(fs.unbatch(fs.batch(datasets, 2))) == listed(fs.unbatch(datasets.batch(2))) == expected
    assert fs.spec_of(next(fs.batch(datasets, 2))) == fs.spec_of(tf.data.Dataset.range(1)).batch(2)


@every_backend
@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 4, 0)])
def test_empty_batches(backend, shape):
    empty = fs.to_tensor(np.zeros(shape, "float32"), backend)
    assert list(fs.unbatch([empty])) == list(tf.data.Dataset.from_tensors(np.zeros(shape)).unbatch()) == []
    assert list(fs.batch(fs.unbatch([empty]), 2)) == []


@every_backend
@given(st.lists(st.integers(0, 6), max_size=6), st.integers(1, 7), st.integers(0, 3))
def test_rebatching_in_ranges_equals_element_by_element(backend, lengths, size, taken_first):
    batches = [fs.to_tensor({"x": noise(n, 2, seed=i), "none": None}, backend) for i, n in enumerate(lengths)]
    fused, single = fs.unbatch(batches), fs.unbatch(batches)
    assert listed(itertools.islice(fused, taken_first)) == listed(itertools.islice(single, taken_first))
    result = list(fs.batch(fused, size))
    assert listed(result) == listed(fs.batch(list(single), size))
    assert all(isinstance(batch["x"], KINDS[backend]) for batch in result)


@pytest.mark.parametrize("name", STRUCTURED)
def test_sparse_and_ragged_leaves_keep_their_type(name):
    x = STRUCTURED[name]()
    [again] = fs.batch(fs.unbatch([x]), 5)
    assert (type(again), plain(again)) == (type(x), plain(x))
    assert all(fs.spec_of(batch).unbatch() == fs.spec_of(x).unbatch() for batch in fs.batch(fs.unbatch([x]), 3))


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("slicer", [fs.ConcatSlicer(2), fs.AxisSlicer(0)])
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_slicers_cut_the_same_leaves(name, slicer, slices_per_call):
    batch = {"x": STRUCTURED[name](), "names": np.array(list("abcde")), "tf": tf.constant(list("abcde")), "none": None}
    seen = []
    result = fs.sliced(
        lambda b: (seen.append(fs.spec_of(b["x"]).kind), {"b": b})[1], slicer, slices_per_call=slices_per_call
    )(batch)
    assert plain(result["b"]) == plain(batch)
    assert set(seen) == {fs.spec_of(batch["x"]).kind}


@pytest.mark.parametrize("name", ["tf ragged", "torch nested"])
def test_rows_that_a_model_changed_stack_to_a_ragged_tensor(name):
    result = fs.sliced(lambda row: row * 2, fs.AxisSlicer(0))(STRUCTURED[name]())
    assert plain(result) == ("ragged", [[2 * n for n in row] for row in ROWS])


def test_a_huge_sparse_tensor_is_never_made_dense():
    x = torch.sparse_coo_tensor([[0, 9], [5, 10**12 - 1]], [1.0, 2.0], (10, 10**12), check_invariants=True)
    assert fs.sliced(identity, fs.ConcatSlicer(3))(x).indices().tolist() == [[0, 9], [5, 10**12 - 1]]
    with pytest.raises(fs.SlicingError, match="only be cut on axis 0"):
        fs.sliced(identity, fs.ConcatSlicer(10**11, axis=1))(x)
    with pytest.raises(TypeError, match="dense arrays"):
        fs.sliced(identity, fs.SlidingSlicer((2, -1)))(x)


def test_a_list_of_strings_is_one_leaf():
    network = fs.Network(
        [fs.LambdaOp(lambda names: [n.upper() for n in names], "n", "u")],
        slicers=fs.ConcatSlicer(2, slice="n", unslice="u"),
    )
    assert network.transform({"n": ["a", "b", "c"]}, "infer")["u"] == ["A", "B", "C"]


def test_sparse_rows():
    rows = [torch.tensor(row).to_sparse() for row in ([0, 5], [0, 0], [0, 0])]
    [batch] = fs.batch(rows, 3)
    assert (batch.is_sparse, batch.shape, batch._nnz()) == (True, (3, 2), 1)
    assert listed(fs.unbatch([batch])) == listed(rows)
    matrix = scipy.sparse.csr_matrix(DENSE)
    assert (
        plain(next(fs.batch([matrix[i] for i in range(5)], 5)))
        == plain(next(fs.batch(fs.unbatch([matrix]), 5)))
        == plain(matrix)
    )


@every_backend
def test_padding(backend):
    rows = [fs.to_tensor(np.int32(row), backend) for row in ([1, 2], [], [3, 0, 0])]
    same(next(fs.batch(rows, 3, pad_value=0)), np.int32([[1, 2, 0], [0, 0, 0], [3, 0, 0]]))
    with pytest.raises(fs.SlicingError, match="pad_value=0.5 does not fit"):
        next(fs.batch(rows, 3, pad_value=0.5))


def test_padding_by_leaf_and_of_ragged_rows():
    batch = next(fs.batch([{"n": [1], "s": ["a"]}, {"n": [2, 3], "s": ["b", "cc"]}], 2, pad_value={"n": -1, "s": "?"}))
    assert (batch["n"].tolist(), batch["s"].tolist()) == ([[1, -1], [2, 3]], [["a", "?"], ["b", "cc"]])
    for name in ("tf ragged", "torch nested"):
        same(next(fs.batch(fs.unbatch([STRUCTURED[name]()]), 3, pad_value=0)), np.int32([[1, 2], [0, 0], [3, 0]]))


def test_unequal_leading_lengths_are_refused_as_early_as_they_are_known():
    bad = (np.zeros(7), np.zeros(8), np.zeros(9))
    message = r"\[0\] has 7, \[1\] has 8, \[2\] has 9"
    with pytest.raises(fs.SlicingError, match=message):
        fs.spec_of(bad).unbatch()
    with pytest.raises(fs.SlicingError, match=message):
        fs.unbatch(tf.data.Dataset.from_tensors(bad))
    later = fs.unbatch([(np.zeros(1),) * 3, bad])
    assert next(later) == (0, 0, 0)
    with pytest.raises(fs.SlicingError, match=message):
        next(later)
    with pytest.raises(fs.SlicingError, match=r"\['b'\] has 0"):
        next(fs.unbatch([{"a": np.zeros(2), "b": np.zeros(0)}]))
    with pytest.raises(fs.SlicingError, match=r"\['b'\]\[0\]: it is a scalar"):
        next(fs.unbatch([{"a": np.zeros(2), "b": (np.float32(1),)}]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": {"c": np.zeros(2)}}, r"structure differs at \['a'\]"),
        ({"a": {"b": np.zeros(2, "float32")}}, r"\['a'\]\['b'\].*float64.*float32"),
        ({"a": {"b": torch.zeros(2, dtype=torch.float64)}}, r"\['a'\]\['b'\].*np.*torch"),
        ({"a": {"b": None}}, r"\['a'\]\['b'\].*None"),
        ({"a": {"b": np.zeros(3)}}, r"\['a'\]\['b'\].*pad_value"),
    ],
)
def test_elements_that_differ_are_refused(other, message):
    elements = [{"a": {"b": np.zeros(2)}}, other]
    with pytest.raises(fs.SlicingError, match=message):
        next(fs.batch(elements, 2))


def test_streams_are_lazy_and_safe_from_a_reused_buffer():
    def endless():
        buffer = np.zeros(2)
        for number in itertools.count():
            buffer[:] = number
            yield buffer

    assert next(fs.batch(endless(), 3)).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert next(fs.batch(fs.unbatch(endless()), 5)).tolist() == [0, 0, 1, 1, 2]


def test_a_data_loader():
    loader = torch.utils.data.DataLoader([(torch.ones(2) * i, f"n{i}") for i in range(3)], batch_size=2)
    assert [(x.tolist(), name) for x, name in fs.unbatch(loader)] == [([i, i], f"n{i}") for i in range(3)]


def test_a_list_of_datasets_is_a_batch_of_them():
    datasets = [tf.data.Dataset.range(n) for n in range(10)]
    theirs = tf.data.Dataset.from_tensors(datasets).unbatch()
    assert [plain(list(one)) for one in fs.unbatch([datasets])] == [plain(list(one)) for one in theirs]
    assert [element["d"] for element in fs.unbatch([{"d": datasets, "n": np.arange(10)}])] == datasets


@pytest.mark.parametrize(
    "value",
    [
        tf.compat.v1.SparseTensorValue(np.array([[0, 1], [2, 0]]), np.array([5, 6]), np.array([3, 2])),
        tf.compat.v1.ragged.constant_value([[1, 2], [], [3]]),
    ],
)
def test_tensorflows_value_types_go_as_in_tf_data(value):
    theirs = tf.data.Dataset.from_tensors(value)
    assert plain(list(fs.unbatch([value]))) == plain(list(theirs.unbatch()))
    assert plain(next(fs.batch([value] * 2, 2))) == plain(next(iter(theirs.repeat(2).batch(2))))
    assert plain(fs.sliced(lambda rows: rows, fs.ConcatSlicer(2))(value)) == plain(next(iter(theirs)))
    assert fs.spec_of(value) == fs.spec_of(next(iter(theirs)))


def test_sparse_elements_grow_to_the_largest_shape_as_in_tf_data():
    theirs = tf.data.Dataset.range(1, 5).map(lambda n: tf.SparseTensor([[n - 1]], [n], [n]))
    expected = tf.sparse.to_dense(next(iter(theirs.batch(4)))).numpy()
    assert (tf.sparse.to_dense(next(fs.batch(theirs, 4))).numpy() == expected).all()
    queue = fs.BatchQueue(4)
    for n, row in enumerate(expected, 1):
        queue.enqueue(torch.tensor(row[:n]).to_sparse())
    assert (queue.dequeue_many(4).to_dense().numpy() == expected).all()


@pytest.mark.parametrize(
    ("value", "message"), [([1, "a"], "both numbers and text"), ([[1], [2, 3]], "different lengths")]
)
def test_a_list_that_makes_no_array_is_refused_and_a_tuple_is_not(value, message):
    with pytest.raises(fs.SlicingError, match=f"Cannot batch .*'tags'.*{message}"):
        next(fs.batch([{"tags": value}] * 2, 2))
    assert next(fs.batch([tuple(value)] * 2, 2))[1].tolist() == [value[1]] * 2
