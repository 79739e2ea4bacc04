"""Reading and assigning a column of a NumpyDataset."""

import copy

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import Lazy

ROWS = [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    "make", [np.array, torch.tensor, lambda rows: Lazy(np.array(rows)), lambda rows: [*np.array(rows)]]
)
def test_a_column_is_a_copy_in_the_order_of_the_samples(make):
    data = fs.NumpyDataset({"x": make(ROWS)})
    assert isinstance(data["x"], torch.Tensor if make is torch.tensor else np.ndarray)
    data["x"][:] = -1
    assert data["x"].tolist() == ROWS
    taken = data.split([3, 0])
    taken["x"][:] = -1
    assert (taken["x"].tolist(), data["x"].tolist()) == ([[6, 7], [0, 1]], [[2, 3], [4, 5]])


def test_a_list_stays_a_list():
    names = ["a", "b"]
    data = fs.NumpyDataset({"name": names, "ids": ([1], [2, 3]), "ragged": [np.ones(1), np.ones(2)]})
    data["name"].append("c")
    assert data["name"] == names == ["a", "b"]
    assert data["ids"] == [[1], [2, 3]]
    assert [row.tolist() for row in data["ragged"]] == [[1], [1, 1]]


def test_assigning_changes_only_this_dataset():
    given = {"x": np.array([1.0, 2.0, 3.0, 6.0])}
    data = fs.NumpyDataset(given)
    twin, taken = copy.copy(data), data.split([0])
    data["x"] -= 2
    data["id"] = range(3)
    twin["x"] = [0, 0, 0, 0]
    assert data[2] == {"x": 4, "id": 2}
    assert (list(given), given["x"].tolist(), taken[0]) == (["x"], [1, 2, 3, 6], {"x": 1})
    assert fs.Pipeline(data, batch_size=3).get_results()["x"].tolist() == [0, 1, 4]
    assert fs.from_config(data.get_config())[2] == {"x": 4, "id": 2}
    assert data.split([1])[0] == {"x": 1, "id": 1}


def test_a_resume_sees_an_assigned_column(tmp_path):
    def fit(epochs, column=None):
        data = fs.NumpyDataset({"x": np.arange(4.0)})
        data["x"] = data["x"] if column is None else column
        traces, pipeline = fs.RestoreWizard(tmp_path), fs.Pipeline(data, batch_size=2)
        fs.Estimator(pipeline, fs.Network([]), epochs, traces=traces, log_steps=None).fit()

    fit(1)
    fit(2, np.arange(4.0))
    with pytest.raises(fs.SlicingError, match="data differs"):
        fit(3, np.arange(4.0) * 2)


def test_bad_columns():
    data = fs.NumpyDataset({"x": np.arange(3)})
    with pytest.raises(KeyError, match=r"Its keys are \['x'\]"):
        data["y"]
    for values, came in [([1, 2], "2 rows"), (7, "a single int"), ("abc", "a single str")]:
        with pytest.raises(fs.SlicingError, match=f"each of the 3 samples, but got {came}"):
            data["x"] = values
    with pytest.raises(TypeError, match="whole columns"):
        data[0] = {"x": 5}
    assert data["x"].tolist() == [0, 1, 2]
