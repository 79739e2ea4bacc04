import copy
import dataclasses
import inspect
import json
import pickle
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import Halves, close, identity, noise

SLICERS = [
    fs.AxisSlicer(np.int64(1), slice="x", mode="!train"),
    fs.ConcatSlicer(3, slice=("x", "y"), unslice=[], ds_id={"a", "b"}),
    fs.SlidingSlicer((-1, 4), overlap=0.5, scale={0: Fraction(1, 2)}, fill=float("nan")),
    fs.HaloSlicer((4, 4), halo=(1, 2), valid=True),
    fs.NestedSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(range(2))),
    fs.ChainSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(0), fs.ConcatSlicer(3)),
    fs.BoxUnslicer(format="xywhr", masks="pred_masks"),
    fs.MeanUnslicer("loss", weight="n"),
    fs.StackUnslicer("a", axis=1),
    Halves(slice="x"),
]


@pytest.mark.parametrize("slicer", SLICERS, ids=lambda slicer: type(slicer).__name__)
def test_every_kind_of_copy_is_equal(slicer):
    through_json = fs.from_config(json.loads(json.dumps(slicer.get_config(), allow_nan=False)))
    for twin in (through_json, pickle.loads(pickle.dumps(slicer)), copy.deepcopy(slicer)):
        assert twin == slicer
        assert twin.get_config() == slicer.get_config()
    assert all(other != slicer for other in SLICERS if other is not slicer)


def test_a_slicer_that_has_been_used_by_hand_still_pickles():
    slicer, x = fs.SlidingSlicer((4,), 2, slice=0), noise(9)
    slicer._slice_batch(x)
    close(fs.sliced(identity, pickle.loads(pickle.dumps(slicer)))(x), x)


def test_the_first_config_format_still_opens():
    rebuilt = fs.from_config(json.loads((Path(__file__).parents[1] / "data" / "config_v1.json").read_text()))
    inner = fs.SlidingSlicer(
        (-1, 4), pad_mode="cover", unslice_mode="avg", overlap=0.5, scale={0: Fraction(1, 2)}, fill=float("inf")
    )
    assert rebuilt == fs.NestedSlicer(fs.ConcatSlicer(2, mode={"eval"}), inner)


def test_subclasses_record_their_own_arguments_and_defaults():
    class Every(fs.AxisSlicer):
        def __init__(self, step, *extra, axis=2, **options):
            super().__init__(axis, **options)

    keys = ["x"]
    slicer = Every(3, "more", slice=keys)
    keys.append("later")
    assert repr(slicer) == "Every(3, 'more', axis=2, slice=['x'])"
    assert repr(fs.from_config(slicer.get_config())) == repr(slicer)
    assert list(inspect.signature(fs.Slicer).parameters) == ["slice", "unslice", "mode", "ds_id"]


def test_dataclasses_can_be_traceable():
    @fs.traceable()
    @dataclasses.dataclass
    class Blur:
        radius: int
        mode: str = "edge"

    assert fs.from_config(Blur(2).get_config()) == Blur(2)


def test_a_lambda_is_described_and_named_in_the_error():
    config = json.loads(json.dumps(fs.SlidingSlicer((4,), skip=lambda piece: False).get_config()))
    with pytest.raises(fs.SlicingError, match="'skip'.*lambda"):
        fs.from_config(config)


@pytest.mark.parametrize(
    "config",
    [
        {"version": 1, "class": "this.s", "arguments": {}},
        {"version": 1, "class": "os.system", "arguments": {"command": "true"}},
        {"version": 3, "class": "fe_slicing.SumUnslicer", "arguments": {}},
        {"version": 1, "class": "fe_slicing.SumUnslicer"},
        {"version": 1, "class": "fe_slicing.SumUnslicer", "arguments": {"unslice": {"$tuple": 3}}},
    ],
)
def test_from_config_builds_and_imports_nothing_else(config):
    with pytest.raises(fs.SlicingError):
        fs.from_config(config)
    assert "this" not in sys.modules
