"""On TensorFlow, an op's Python code does on every step what it would do without tracing."""

import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import fe_slicing as fs
from fe_slicing.backend._tensorflow._tracing import can_trace
from tests.network.keras_steps import MODELS, WHOLE_BATCH_MODELS, compare
from tests.network.models import linear, sgd
from tests.support import Recorder, identity

BATCH = {"x": np.zeros((2, 3), "float32"), "y": np.zeros((2, 2), "float32")}
SETTINGS = {"gain": 1.0}


class Counting(fs.TensorOp):
    count = 0

    def forward(self, data, state):
        self.count += 1
        return data + self.count


def closing_over(draw):
    return fs.LambdaOp(lambda x: x + float(draw()), "x", "noisy")


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: fs.LambdaOp(lambda x: x + np.random.rand(), "x", "noisy"),
        lambda: fs.ModelOp(lambda x: x + random.random(), "x", "noisy"),
        lambda: closing_over(np.random.default_rng(0).random),
        lambda: closing_over(itertools.count().__next__),
        lambda: Counting("x", "noisy"),
    ],
)
def test_every_piece_gets_a_new_draw(make, mode):
    model = linear("tf")
    ops = [make(), fs.ModelOp(model, "noisy", "p"), fs.MeanSquaredError(("p", "y"), "e"), fs.UpdateOp(model, "e")]
    network = fs.Network(ops, slicers=[fs.ConcatSlicer(1, slice=("x", "y"), unslice="noisy"), fs.MeanUnslicer("e")])
    assert len(np.unique([network.transform(BATCH, mode)["noisy"] for _ in range(3)])) == 6


def test_a_value_that_the_program_changes_is_read_anew(monkeypatch):
    network = fs.Network([fs.ModelOp(linear("tf"), "x", "p"), fs.LambdaOp(lambda x: x + SETTINGS["gain"], "x", "z")])
    for gain in (1.0, 2.0):
        monkeypatch.setitem(SETTINGS, "gain", gain)
        assert network.transform(BATCH, "eval")["z"][0, 0] == gain


def test_only_code_with_no_python_state_is_traced():
    traced = [
        tf.add,
        keras.losses.Huber(),
        tf.function(Recorder()),
        lambda x, n=2: sum(tf.abs(x) for _ in range(2)) * n,
    ]
    eager = [
        lambda x: [np.random.rand() for _ in x],
        lambda x, rng=random: rng.random(),
        lambda x: print(x),
        Recorder(),
    ]
    assert list(map(can_trace, [identity, *traced, *eager])) == [True] * 5 + [False] * 4
    assert not can_trace(tf.custom_gradient(lambda x: (x + random.random(), identity)))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", [*MODELS, *WHOLE_BATCH_MODELS])
def test_a_step_that_is_not_traced_equals_train_on_batch(name, size):
    size = 6 if size and name in WHOLE_BATCH_MODELS else size
    make = {**MODELS, **WHOLE_BATCH_MODELS}[name]
    compare(make, sgd("tf"), sgd("tf"), size, lambda model: [fs.LambdaOp(Recorder(), "loss", "loss")])
