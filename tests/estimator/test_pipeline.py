import os

import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.support import Lazy

X = np.arange(10)
SAMPLES = [{"x": x} for x in X]


def values(batches, key="x"):
    return [fs.to_number(batch[key]).tolist() for batch in batches]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@pytest.mark.parametrize(
    ("make", "batch_size"),
    [
        (lambda: fs.NumpyDataset({"x": X}), 4),
        (lambda: SAMPLES, {"train": 4}),
        (Stream, fs.EpochScheduler({1: 4})),
        (lambda: torch.utils.data.DataLoader(SAMPLES, 4), None),
        (lambda: tf.data.Dataset.from_tensor_slices({"x": X}).batch(4), None),
    ],
)
def test_every_kind_of_source_with_ops_on_each_sample(make, batch_size):
    ops = [
        fs.LambdaOp(lambda x: np.full(2, x), "x", "y"),
        fs.Delete("x"),
        fs.LambdaOp(np.negative, "y", "y", mode="eval"),
    ]
    pipeline = fs.Pipeline(make(), batch_size=batch_size, ops=ops)
    batches = pipeline.get_results(num_steps=9)
    assert [list(batch) for batch in batches] == [["y"]] * 3
    assert values(batches, "y")[2] == [[8, 8], [9, 9]]
    assert len(fs.Network([]).transform(pipeline, "train")) == 3


def test_shuffling_differs_by_epoch_and_loses_nothing():
    pipeline = fs.Pipeline(SAMPLES, batch_size=10)
    first, again, second = (pipeline.get_results(epoch=epoch, shuffle=True)["x"].tolist() for epoch in (1, 1, 2))
    assert first == again != second
    assert sorted(second) == X.tolist()


def test_ops_cannot_change_the_dataset():
    data = np.zeros((2, 3))
    fs.Pipeline(
        fs.NumpyDataset({"x": data}), batch_size=2, ops=fs.LambdaOp(lambda x: x.__iadd__(1), "x", "x")
    ).get_results()
    assert not data.any()


def test_workers_keep_the_order_and_draw_different_but_repeatable_numbers():
    op = fs.LambdaOp(lambda: (os.getpid(), np.random.rand()), outputs=("pid", "draw"))
    pipeline = fs.Pipeline(SAMPLES, batch_size=1, ops=op, num_process=2)
    first, second = (fs.Network([]).transform(pipeline, "train") for _ in range(2))
    assert values(first) == X[:, None].tolist()
    assert values(first, "draw") == values(second, "draw")
    assert len(np.unique(values(first, "draw"))) == 10
    assert [os.getpid()] not in values(first, "pid")


def test_a_workers_error_comes_through():
    pipeline = fs.Pipeline(SAMPLES, batch_size=2, ops=fs.LambdaOp(lambda x: 1 // int(x - 5), "x", "y"), num_process=1)
    with pytest.raises(ZeroDivisionError):
        fs.Network([]).transform(pipeline, "train")


def test_bad_input():
    with pytest.raises(TypeError, match="NumpyDataset"):
        fs.Pipeline({"x": X}, batch_size=2)
    with pytest.raises(fs.SlicingError, match="no batch_size for mode 'train'"):
        fs.Pipeline(SAMPLES, batch_size={"eval": 2}).get_results()
    with pytest.raises(fs.SlicingError, match="one row for each sample"):
        fs.NumpyDataset({"x": X, "y": X[1:]})
    with pytest.raises(TypeError, match="must yield dicts"):
        fs.Pipeline([(1, 2)], batch_size=1).get_results()
    with pytest.raises(fs.SlicingError, match="is empty"):
        fs.Pipeline([], batch_size=1).get_results()
    with pytest.raises(fs.SlicingError, match=r"its ids are \['a', 'b'\]"):
        fs.Pipeline({"a": SAMPLES, "b": SAMPLES}, batch_size=1).get_results()
    with pytest.raises(fs.SlicingError, match="no effect"):
        fs.Pipeline(torch.utils.data.DataLoader(SAMPLES), batch_size=2)


@pytest.mark.parametrize("ds_id", [None, 0, ("a", "b")])
def test_a_datasets_id_is_a_string(ds_id):
    with pytest.raises(fs.SlicingError, match="Name each dataset with a string"):
        fs.Pipeline({ds_id: SAMPLES})


def test_batch_size_may_repeat_a_loaders_but_not_contradict_it():
    rows = tf.data.Dataset.from_tensor_slices({"x": X})
    for loader, size in [(rows.batch(4), 4), (rows.batch(16), 16), (torch.utils.data.DataLoader(SAMPLES, 4), 4)]:
        assert values(fs.Pipeline(loader, batch_size=size).get_results(num_steps=9))[0] == X[:size].tolist()
    for loader in (rows, rows.batch(3), rows.batch(5)):
        with pytest.raises(fs.SlicingError, match="leave batch_size out"):
            fs.Pipeline(loader, batch_size=4).get_results(num_steps=9)


def test_transform_runs_under_the_id_of_the_only_dataset():
    ops = [fs.LambdaOp(lambda x: x + 1, "x", "x", ds_id="ct"), fs.LambdaOp(lambda x: x * 0, "x", "x", ds_id="!ct")]
    batches = fs.Network(ops).transform(fs.Pipeline({"ct": SAMPLES}, batch_size=10), "train")
    assert values(batches) == [(X + 1).tolist()]


def test_an_op_gets_a_lazy_array_unread():
    sample = {"x": Lazy(np.arange(100.0))}
    crop = fs.LambdaOp(lambda x: (isinstance(x, Lazy), x[:3]), "x", ("was_lazy", "x"))
    batch = fs.Pipeline([sample], batch_size=1, ops=[crop]).get_results()
    assert np.asarray(batch["was_lazy"]).tolist() == [True]
    assert np.asarray(batch["x"]).tolist() == [[0, 1, 2]]
