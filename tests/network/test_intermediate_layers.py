"""ModelOp's `intermediate_layers`. The model is y = 3 * relu(h), where h = x0 - 2 * x1."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.checkpoint import checkpoint

import fe_slicing as fs
from tests.network.models import sgd, weights_of

X = np.array([[1, 1], [4, 1], [0, 2], [3, 0], [5, 2]], "float32")
H, ACTIVE, Y = [-1, 2, -4, 3, 1], [0, 2, 0, 3, 1], [0, 6, 0, 9, 3]
ON_TORCH = keras.backend.backend() == "torch"
both = pytest.mark.parametrize("kind", ["torch", "keras"])


def bare(kind):
    if kind == "keras":
        first, last = (keras.layers.Dense(1, use_bias=False, name=name) for name in ("first", "last"))
        model = keras.Sequential([keras.Input((2,)), first, keras.layers.ReLU(name="act"), last], name="net")
        model.set_weights([np.array([[1.0], [-2.0]]), np.array([[3.0]])])
        return model
    first, last = torch.nn.Linear(2, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    first.weight.data, last.weight.data = torch.tensor([[1.0, -2.0]]), torch.tensor([[3.0]])
    return torch.nn.Sequential(OrderedDict(first=first, act=torch.nn.ReLU(inplace=True), last=last))


def built(kind, model=None, **options):
    return fs.build(lambda: model or bare(kind), sgd("torch" if ON_TORCH else kind), **options)


def layer_of(model, name):
    return model.get_layer(name) if isinstance(model, keras.Model) else model.get_submodule(name)


def flat(value):
    return fs.to_number(value).ravel().tolist()


def tapped(model, layer, x=X, mode="infer"):
    return fs.Network([fs.ModelOp(model, "x", ("y", "h"), intermediate_layers=layer)]).transform({"x": x}, mode)


def is_untouched(model):
    if isinstance(model, torch.nn.Module):
        return not any(part._forward_hooks for part in model.modules())
    return not any("call" in vars(layer) for layer in model._flatten_layers())


def training(model, loss=None, slicers=None, options=(), **op_options):
    """The loss is mean(h ** 2), whose gradient for the first layer is 2 * mean(h * x) = (8.4, -2)."""
    ops = [
        fs.ModelOp(model, "x", ("y", "h"), intermediate_layers="first", **op_options),
        loss or fs.MeanSquaredError(("h", "zero"), "loss"),
        fs.UpdateOp(model, "loss"),
    ]
    return fs.Network(ops, slicers=slicers, **dict(options))


BATCH = {"x": X, "zero": np.zeros((5, 1), "float32")}
STEPPED = [1 - 0.84, -2 + 0.2, 3]


@both
def test_layers_follow_the_output_in_the_order_given(kind):
    model = built(kind)
    layers = [-2, "first", layer_of(model, "last"), "first"]
    op = fs.ModelOp(model, "x", ("y", "a", "h", "last", "again"), None, None, True, True, layers)
    network = fs.Network([op])
    for sign in (1, 1, 2):
        results = network.predict_on_batch(sign * X)
        assert list(map(flat, results)) == (sign * np.array([Y, ACTIVE, H, Y, H])).tolist()
    assert is_untouched(model)


@both
@pytest.mark.parametrize("options", [None, {}, {"slices_per_call": 2}])
@pytest.mark.parametrize("is_users_loss", [False, True])
def test_a_loss_on_a_layer_trains_the_layers_before_it(kind, options, is_users_loss):
    model, seen = built(kind), []
    loss = fs.LambdaOp(lambda h: (seen.append(1), fs.backend.mean(h * h))[1], "h", "loss") if is_users_loss else None
    slicers = [fs.ConcatSlicer(2, slice=("x", "zero"), unslice=("y", "h")), fs.MeanUnslicer("loss")]
    results = training(model, loss, None if options is None else slicers, options or {}).transform(BATCH, "train")
    assert (flat(results["h"]), flat(results["y"])) == (H, Y)
    assert flat(results["loss"]) == pytest.approx([6.2])
    assert weights_of(model) == pytest.approx(STEPPED, abs=1e-6)
    assert is_untouched(model)


@both
@pytest.mark.parametrize("option", ["trainable", "gradients"])
def test_a_frozen_call_gives_the_weights_no_gradient(kind, option):
    with pytest.raises(fs.SlicingError, match="does not depend on any trainable weight"):
        training(built(kind), **{option: False}).transform(BATCH, "train")


@both
def test_a_perceptual_loss_passes_through_a_frozen_model(kind):
    """With x scaled by s, the loss is 6.2 * s ** 2 and its gradient at 1 is 12.4."""
    if kind == "torch":
        scale = torch.nn.Sequential(torch.nn.Unflatten(1, (2, 1)), torch.nn.Linear(1, 1, False), torch.nn.Flatten())
        torch.nn.init.ones_(scale[1].weight)
    else:
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        scale = keras.Sequential([keras.Input((2,)), keras.layers.Reshape((2, 1)), dense, keras.layers.Flatten()])
    scale, judge = built(kind, scale), built(kind)
    ops = [
        fs.ModelOp(scale, "x", "scaled"),
        fs.ModelOp(judge, "scaled", ("y", "h"), trainable=False, intermediate_layers="first"),
        fs.MeanSquaredError(("h", "zero"), "loss"),
        fs.UpdateOp(scale, "loss"),
    ]
    fs.Network(ops).transform(BATCH, "train")
    assert weights_of(scale) == pytest.approx([1 - 1.24], abs=1e-6)


@both
def test_mixed_precision_gives_float32(kind):
    h = fs.to_number(tapped(built(kind, mixed_precision=True), "first")["h"])
    assert (h.dtype, flat(h)) == ("float32", H)


@both
def test_workers_merge_a_layer(kind):
    model, x = built(kind), np.tile(X, (8, 1))
    op = fs.ModelOp(model, "x", ("y", "h"), intermediate_layers="first")
    network = fs.Network([op], slicers=fs.ConcatSlicer(3, slice="x", unslice=("y", "h")), workers=3)
    assert flat(network.transform({"x": x}, "infer")["h"]) == H * 8
    assert is_untouched(model)


def with_last(kind, fn):
    """The model, followed by a Python function."""
    if kind == "keras":
        return keras.Sequential([keras.Input((2,)), bare(kind), keras.layers.Lambda(fn, output_shape=(1,))])
    model = bare(kind)
    model.last.register_forward_pre_hook(lambda module, arguments: fn(arguments[0]))
    return model


@both
def test_threads_that_are_inside_the_model_together_get_their_own_outputs(kind):
    barrier = threading.Barrier(2, timeout=60)
    model = with_last(kind, lambda x: (barrier.wait(), x)[1])
    op = fs.ModelOp(model, "x", ("y", "h"), intermediate_layers="first")
    inputs = [fs.to_tensor(n * X, "torch" if kind == "torch" or ON_TORCH else "tf") for n in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: flat(op.forward(x, {"mode": "infer"})[1]), inputs))
    assert results == [H, [2 * h for h in H]]
    assert is_untouched(model)


@both
def test_an_error_leaves_nothing_on_the_model(kind):
    model = with_last(kind, lambda x: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        tapped(model, "first")
    assert is_untouched(model)


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_a_copy_reads_the_layer_of_its_own_model(kind, clone):
    model = bare(kind)
    op = clone(fs.ModelOp(model, "x", ("y", "h"), intermediate_layers="first"))
    assert op.model is not model
    assert flat(fs.Network([op]).transform({"x": X}, "infer")["h"]) == H


def test_configs_with_and_without_the_argument():
    model = bare("torch")
    config = fs.ModelOp(model, "x", ("y", "h"), intermediate_layers=["first"]).get_config()
    assert config["arguments"]["intermediate_layers"] == ["first"]
    config["arguments"]["model"] = model
    assert fs.from_config(config).layer_paths == ("first",)
    del config["arguments"]["intermediate_layers"]
    assert fs.from_config(config).layer_paths == ()


@both
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path):
    def run(epochs, traces=()):
        np.random.seed(0)
        pipeline, model = fs.Pipeline(fs.NumpyDataset({**BATCH, "x": X / 4}), batch_size=2), built(kind)
        fs.Estimator(pipeline, training(model), epochs, traces=traces, log_steps=None).fit()
        return weights_of(model).tolist()

    run(1, [fs.RestoreWizard(tmp_path)])
    assert run(2, [fs.RestoreWizard(tmp_path)]) == run(2)


@both
def test_a_resume_with_another_layer_is_refused(kind, tmp_path):
    def run(layer):
        pipeline, model = fs.Pipeline(fs.NumpyDataset(BATCH), batch_size=2), built(kind)
        ops = [fs.ModelOp(model, "x", ("y", "h"), intermediate_layers=layer), fs.MeanSquaredError(("h", "zero"), "l")]
        network = fs.Network([*ops, fs.UpdateOp(model, "l")])
        fs.Estimator(pipeline, network, 1, traces=fs.RestoreWizard(tmp_path), log_steps=None).fit()

    run("first")
    with pytest.raises(fs.SlicingError, match="intermediate_layers"):
        run("act")


class Around(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.inner, self.fn = bare("torch"), fn

    def forward(self, x):
        return self.fn(self.inner, x)


class KerasAround(keras.Model):
    def __init__(self, fn):
        super().__init__()
        self.inner, self.fn = bare("keras"), fn

    def call(self, x):
        return self.fn(self.inner, x)


def around(kind, fn):
    return (Around(fn), "inner.first") if kind == "torch" else (KerasAround(fn), "first")


@both
def test_a_model_that_is_built_by_its_first_call(kind):
    assert flat(tapped(*around(kind, lambda inner, x: inner(x)))["h"]) == H


def test_keras_layers_that_have_no_weights_yet():
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones", name="sum")])

        def call(self, x):
            return -self.stack(x)

    assert flat(tapped(Late(), "sum")["h"]) == [2, 5, 2, 3, 7]


@both
@pytest.mark.parametrize(
    ("fn", "message"), [(lambda inner, x: inner(x) + inner(-x), "ran 2 times"), (lambda inner, x: x, "did not run")]
)
def test_a_layer_must_run_once(kind, fn, message):
    model, name = around(kind, fn)
    with pytest.raises(fs.SlicingError, match=message):
        tapped(model, name)
    assert is_untouched(model)


@both
@pytest.mark.parametrize("form", [lambda y: (y, -y), lambda y: {"minus": -y, "y": y}])
def test_a_model_with_several_outputs(kind, form):
    model, name = around(kind, lambda inner, x: form(inner(x)))
    network = fs.Network([fs.ModelOp(model, "x", ("y", "minus", "h"), intermediate_layers=name)])
    assert list(map(flat, network.predict_on_batch(X))) == [Y, [-y for y in Y], H]
    with pytest.raises(fs.SlicingError, match="before those of its intermediate_layers"):
        fs.Network([fs.ModelOp(model, "x", ("a", "b", "c", "h"), intermediate_layers=name)]).predict_on_batch(X)


def stepped_through(kind, fn):
    model, name = around(kind, fn)
    model = built(kind, model)
    ops = [fs.ModelOp(model, "x", ("y", "h"), intermediate_layers=name), fs.MeanSquaredError(("h", "zero"), "loss")]
    results = fs.Network([*ops, fs.UpdateOp(model, "loss")]).transform(BATCH, "train")
    assert flat(results["h"]) == H
    return weights_of(model)


def test_recomputation_keeps_the_gradient_or_is_refused():
    def recomputed(inner, x):
        return fs.sliced(inner, fs.ConcatSlicer(8), gradients=True, recompute=True)(x)

    assert stepped_through("torch", recomputed) == pytest.approx(STEPPED)
    assert stepped_through("torch", lambda inner, x: checkpoint(inner, x, use_reentrant=False)) == pytest.approx(
        STEPPED
    )
    with pytest.raises(fs.SlicingError, match="use_reentrant=False"):
        stepped_through("torch", lambda inner, x: checkpoint(inner, x.requires_grad_(), use_reentrant=True))
    if not ON_TORCH:
        with pytest.raises(fs.SlicingError, match="is recomputed in the backward pass"):
            stepped_through("keras", lambda inner, x: tf.recompute_grad(lambda x: inner(x))(x))


@pytest.mark.skipif(ON_TORCH, reason="only TensorFlow has graphs")
def test_a_layer_inside_another_graph_is_refused():
    with pytest.raises(fs.SlicingError, match="which its output cannot leave"):
        tapped(*around("keras", lambda inner, x: tf.function(lambda x: inner(x))(x)))


def test_a_keras_mask_stays_on_a_layers_output():
    embedding = keras.layers.Embedding(3, 1, mask_zero=True, name="embed")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), embedding, keras.layers.GlobalAveragePooling1D()])
    embedding.set_weights([np.array([[100.0], [1.0], [3.0]])])
    ops = [fs.ModelOp(model, "x", ("y", "h"), intermediate_layers="embed"), fs.MeanSquaredError(("h", "zero"), "loss")]
    batch = {"x": np.array([[1, 2, 0]], "int32"), "zero": np.zeros((1, 3, 1), "float32")}
    assert flat(fs.Network(ops).transform(batch, "eval")["loss"]) == [(1 + 9) / 2]


def test_indices():
    assert [flat(tapped(bare("torch"), index)["h"]) for index in (0, 1, np.int64(2))] == [Y, H, ACTIVE]
    sequential = bare("keras")
    functional = keras.Model(sequential.inputs[0], sequential.outputs[0])
    assert flat(tapped(functional, 1)["h"]) == H
    with pytest.raises(fs.SlicingError, match=r"'first' if input layers .* but 'act' in model.layers"):
        tapped(sequential, 1)
    with pytest.raises(fs.SlicingError, match="computes nothing"):
        tapped(functional, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would use the GPUs")
@pytest.mark.parametrize("layer", ["first", "module.first", 1])
def test_a_parallel_wrapper_changes_no_name_or_index(layer):
    assert flat(tapped(torch.nn.DataParallel(bare("torch")), layer)["h"]) == H


def test_a_sequential_is_one_layer_and_not_a_list():
    model = Around(lambda inner, x: -inner(x))
    assert flat(tapped(model, model.inner)["h"]) == Y


@pytest.mark.parametrize(
    ("model", "layers", "message"),
    [
        (lambda: bare("torch"), "frist", r"nearest are \['first'"),
        (lambda: bare("keras"), "frist", r"nearest are \['first'"),
        (lambda: bare("torch"), 4, "there are 4 layers"),
        (lambda: bare("torch"), True, "must be an integer"),
        (lambda: bare("torch"), {"first"}, "must be an integer"),
        (lambda: bare("torch"), torch.nn.ReLU(), "not a layer of this model"),
        (lambda: bare("torch"), ["first", "act"], "Add the missing keys"),
        (
            lambda: keras.Sequential([bare("keras"), keras.layers.ReLU(name="act")]),
            "act",
            "2 layers of the model have that name",
        ),
        (lambda: torch.compile(bare("torch"), backend="eager"), "first", "under torch.compile"),
        (lambda: torch.jit.script(bare("torch")), "first", "scripted or traced"),
        (lambda: fs.layerwise(bare("torch").eval()), "first", "needs a torch module"),
        (lambda: np.square, "first", "needs a torch module"),
    ],
)
def test_bad_layers_are_refused_at_once(model, layers, message):
    with pytest.raises((fs.SlicingError, TypeError), match=message):
        fs.ModelOp(model(), "x", ("y", "h"), intermediate_layers=layers)


@pytest.mark.skipif(ON_TORCH, reason="this is that run")
def test_all_of_this_on_the_other_backend():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "keras or indices"]
    done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
