import numpy as np
import pytest

import fe_slicing as fs


def is_on(mode="eval", ds_id="", epoch=1, wrap=lambda op: op, **filters):
    network = fs.Network([wrap(fs.LambdaOp(np.abs, "x", "y", mode=filters.get("when"), ds_id=filters.get("where")))])
    return "y" in network.transform({"x": np.ones(1)}, mode, epoch, ds_id)


def test_modes():
    assert fs.SumUnslicer("a", mode=("!train", "!infer")).mode == {"eval", "test"}
    assert fs.SumUnslicer("a").mode == set()
    assert is_on(when="!train")
    assert not is_on(when=("train", "test"))


def test_the_empty_ds_id_matches_no_plain_id_and_every_negated_one():
    assert [is_on(ds_id=query, where="a") for query in ("", "a", "b")] == [False, True, False]
    assert [is_on(ds_id=query, where="!a") for query in ("", "a", "b")] == [True, False, True]


def test_schedules():
    assert [is_on(epoch=e, wrap=lambda op: fs.EpochScheduler({2: op, 3: None})) for e in (1, 2, 3)] == [
        False,
        True,
        False,
    ]
    assert [is_on(epoch=e, wrap=lambda op: fs.RepeatScheduler([op, None])) for e in (1, 2, 3)] == [
        True,
        False,
        True,
    ]
    with pytest.raises(fs.SlicingError, match="at least 1"):
        fs.EpochScheduler({0: None})


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": ("!train", "!eval", "!test", "!infer")},
        {"mode": ("train", "!eval")},
        {"mode": "validate"},
        {"ds_id": ("a", "!b")},
        {"ds_id": "a|b"},
        {"ds_id": ""},
        {"slice": ""},
        {"slice": "a:b"},
        {"slice": "a|b|c"},
        {"slice": ()},
    ],
)
def test_bad_values(arguments):
    with pytest.raises(fs.SlicingError, match="AxisSlicer"):
        fs.AxisSlicer(0, **arguments)


@pytest.mark.parametrize(
    "arguments", [{"axis": 1.0}, {"axis": True}, {"axis": 0, "slice": 1.5}, {"axis": 0, "mode": 3}]
)
def test_bad_types(arguments):
    with pytest.raises(TypeError, match="AxisSlicer"):
        fs.AxisSlicer(**arguments)
