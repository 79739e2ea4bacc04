import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.batching.support import STRUCTURED

Point = collections.namedtuple("Point", "x y")
VALUES = [
    *(fs.to_tensor(np.zeros((5, 3), "float32"), backend) for backend in ("np", "torch", "tf", "jax")),
    *(make() for name, make in STRUCTURED.items() if name != "scipy coo"),
    np.zeros((5, 3), "int8"),
    np.array(list("abcde")),
    {"p": Point(np.zeros(5), None), "q": (np.zeros((5, 1)),)},
]


@pytest.mark.parametrize("position", range(len(VALUES)))
def test_specs_compare_hash_pickle_and_round_trip(position):
    spec = fs.spec_of(VALUES[position])
    for twin in (fs.spec_of(VALUES[position]), pickle.loads(pickle.dumps(spec)), spec.unbatch().batch(5)):
        assert (twin, hash(twin), repr(twin)) == (spec, hash(spec), repr(spec))
    assert [fs.spec_of(value) for value in VALUES].count(spec) == 1
    assert spec.unbatch() == fs.spec_of(next(fs.unbatch([VALUES[position]])))
    assert spec.batch(None) != spec


def test_nests_keep_their_form():
    spec = fs.spec_of(VALUES[-1]).batch(None)
    assert isinstance(spec, dict)
    assert isinstance(spec["p"], Point)
    assert (spec["p"].x.shape, spec["p"].x.dtype, spec["p"].y) == ((None, 5), np.float64, fs.spec_of(None))
    assert spec.shape == {"p": Point((None, 5), None), "q": ((None, 5, 1),)}


def test_datasets():
    spec = fs.spec_of(tf.data.Dataset.from_tensor_slices({"x": np.zeros((4, 2))}))
    assert (spec.shape, spec.element_spec) == ((), fs.spec_of({"x": tf.zeros(2, tf.float64)}))
    assert (spec.batch(3).shape, spec.batch(3).unbatch()) == ((3,), spec)
    assert pickle.loads(pickle.dumps(spec)) == spec
    with pytest.raises(fs.SlicingError, match="rank 0"):
        spec.unbatch()
    assert fs.spec_of(torch.utils.data.TensorDataset(torch.ones(4, 2))).element_spec == fs.spec_of((torch.ones(2),))
