"""Several steps through a Network equal Keras's own `train_on_batch`."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import fe_slicing as fs
from fe_slicing.network._network import finish_models
from tests.network import keras_steps
from tests.network.keras_steps import MODELS, WHOLE_BATCH_MODELS, by_hand, compare, dense, network_for
from tests.network.models import weights_of
from tests.support import Recorder, close

OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "adamw": lambda: keras.optimizers.AdamW(0.01, weight_decay=0.5),
    "clipnorm": lambda: keras.optimizers.SGD(0.1, 0.9, clipnorm=0.2),
    "global clipnorm": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.2),
    "clipvalue": lambda: keras.optimizers.RMSprop(0.01, clipvalue=0.05),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, clipnorm=0.2)),
    "accumulating": lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2),
}
SGD = OPTIMIZERS["sgd"]


@pytest.mark.parametrize(("size", "slices_per_call"), [(None, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, size, slices_per_call):
    compare(MODELS[name], SGD, SGD, size, slices_per_call=slices_per_call)


@pytest.mark.parametrize("name", WHOLE_BATCH_MODELS)
def test_models_that_see_the_whole_batch(name):
    compare(WHOLE_BATCH_MODELS[name], SGD, SGD)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, size):
    compare(MODELS["regularizers"], OPTIMIZERS[name], OPTIMIZERS[name], size)


@pytest.mark.parametrize("size", [None, 4])
def test_losses_that_an_op_adds_itself_count_once_and_those_that_it_only_reads_still_count(size):
    compare(MODELS["shared"], SGD, SGD, size, by_hand)
    compare(MODELS["shared"], SGD, SGD, size, lambda m: [fs.LambdaOp(lambda e: (e, sum(m.losses))[0], "loss", "loss")])


@pytest.mark.parametrize("size", [None, 1, 3])
def test_a_regularizer_counts_once_for_each_step(size):
    layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer=(penalty := keras.regularizers.L2(1.0)))
    model = fs.build(lambda: keras.Sequential([keras.Input((1,)), layer]), "sgd")
    network_for(model, size).transform({"x": np.zeros((4, 1)), "y": np.zeros((4, 1))}, "train")
    close(layer.kernel.numpy(), np.array([[0.98]]))
    assert layer.kernel.regularizer is penalty


def test_keras_on_its_torch_backend():
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    done = subprocess.run([sys.executable, keras_steps.__file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torch dropout" in done.stdout


@pytest.mark.parametrize("kind", ["sequential", "functional"])
def test_mixed_precision_leaves_a_float32_layer_as_it_is(kind):
    layers = [
        keras.layers.Rescaling(1e-6, dtype="float32"),
        keras.layers.Dense(2),
        keras.layers.Dense(2, dtype="float32"),
    ]
    model = keras.Sequential([inputs := keras.Input((3,)), *layers])
    model = model if kind == "sequential" else keras.Model(inputs, model.outputs[0])
    expected = model(x := np.full((2, 3), 1e6, "float32"))
    model = fs.build(lambda: model, "sgd", mixed_precision=True)
    assert [layer.compute_dtype for layer in layers] == ["float32", "float16", "float32"]
    close(fs.Network([fs.ModelOp(model, "x", "y")]).predict_on_batch(x), expected, 1e-2)


def test_mixed_precision_reaches_the_layers_that_keras_clones():
    layer = keras.layers.Bidirectional(keras.layers.GRU(2))
    fs.build(lambda: keras.Sequential([keras.Input((3, 2)), layer]), "sgd", mixed_precision=True)
    assert layer.forward_layer.cell.compute_dtype == layer.backward_layer.compute_dtype == "float16"


def test_mixed_precision_on_a_loaded_model_says_that_it_cannot_tell(tmp_path):
    dense().save(tmp_path / "model.keras")
    with pytest.warns(fs.SlicingWarning, match="loaded or cloned"):
        model = fs.build(lambda: keras.saving.load_model(tmp_path / "model.keras"), "sgd", mixed_precision=True)
    assert [layer.compute_dtype for layer in model.layers] == ["float16"] * 2


def test_a_regularizer_that_an_op_calls_itself_is_not_added_again():
    keras_steps.check_a_penalty_by_hand(SGD, SGD)


@pytest.mark.parametrize(("size", "slices_per_call"), [(None, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("name", keras_steps.MASKED_LOSSES)
def test_masked_targets_do_not_count(name, size, slices_per_call):
    keras_steps.check_masks(name, SGD, SGD, size, slices_per_call=slices_per_call)


def test_masks_hold_in_a_step_that_is_not_traced():
    keras_steps.check_masks("mse", SGD, SGD, 2, [fs.LambdaOp(Recorder(), "x", "x")])


@pytest.mark.parametrize(
    ("is_mixed", "options"), [(True, {}), (False, {"gradients": False}), (False, {"trainable": False})]
)
def test_a_mask_passes_through_a_second_model(is_mixed, options):
    whole, batch = keras_steps.tagger(), {"x": keras_steps.PADDED, "y": keras_steps.TAGS}
    whole.compile(loss="sparse_categorical_crossentropy")
    expected = whole.test_on_batch(*batch.values())
    first, second = fs.build(lambda: keras_steps.tagger().layers, None, mixed_precision=is_mixed)
    ops = [fs.ModelOp(first, "x", "h", **options), fs.ModelOp(second, "h", "p", **options)]
    found = fs.Network([*ops, fs.CrossEntropy(("p", "y"), "e")]).transform(batch, "eval")
    close(found["e"], expected, 2e-3 if is_mixed else 1e-5)


def test_dice_leaves_masked_cells_out():
    model, x, y = keras_steps.tagger(), np.array([[1, 2, 0, 0]]), np.array([[1, 2, 0, 0]])
    loss = fs.DiceLoss(("p", "y"), "e")
    found = fs.Network([fs.ModelOp(model, "x", "p"), loss]).transform({"x": x, "y": y}, "eval")
    close(found["e"], loss.forward([found["p"].numpy()[:, :2], y[:, :2]], {}))


def test_a_mask_that_cannot_be_merged_is_refused_only_where_a_loss_needs_it():
    ops, batch = [fs.ModelOp(keras_steps.tagger(), "x", "p")], {"x": keras_steps.PADDED, "y": keras_steps.TAGS}
    windows = fs.SlidingSlicer((2, ...), slice="x", unslice="p")
    close(fs.Network(ops, slicers=windows).transform(batch, "eval")["p"], ops[0].model(batch["x"]))
    with pytest.raises(fs.SlicingError, match="Keras mask.*Move the loss to ops"):
        fs.Network(ops, fs.CrossEntropy(("p", "y"), "e"), windows).transform(batch, "eval")


def test_the_channel_axis_follows_the_model():
    keras_steps.check_layouts()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_averages_of_use_ema_become_the_weights_as_after_fit(is_scaled):
    def optimizer():
        inner = keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9)
        return keras.optimizers.LossScaleOptimizer(inner) if is_scaled else inner

    plain, model = dense(), fs.build(dense, fs.EpochScheduler({1: optimizer, 4: None}))
    model.set_weights(plain.get_weights())
    network = network_for(model, 4)
    model.optimizer.get_current_value(1).build(model.trainable_variables)
    finish_models(network, 1)
    close(weights_of(model), weights_of(plain))
    plain.compile(optimizer(), "mse")
    plain.fit(keras_steps.X, keras_steps.Y, epochs=3, verbose=0)
    for epoch in range(1, 5):
        network.transform({"x": keras_steps.X, "y": keras_steps.Y}, "train", epoch)
    assert abs(weights_of(model) - weights_of(plain)).max() > 1e-2
    finish_models(network, 4)
    close(weights_of(model), weights_of(plain))


def test_models_that_share_a_loss_share_its_added_terms():
    plain = keras.Sequential([keras.Input((3,)), dense(), MODELS["add_loss"]()])
    models = fs.build(lambda: [dense(), MODELS["add_loss"]()], SGD)
    for model, theirs in zip(models, plain.layers, strict=True):
        model.set_weights(theirs.get_weights())
    ops = [fs.ModelOp(models[0], "x", "h"), fs.ModelOp(models[1], "h", "p"), fs.MeanSquaredError(("p", "x"), "e")]
    fs.Network([*ops, *(fs.UpdateOp(model, "e", defer=True) for model in models)]).transform(
        {"x": keras_steps.X}, "train"
    )
    plain.compile(SGD(), "mse")
    plain.train_on_batch(keras_steps.X, keras_steps.X)
    close(np.concatenate(list(map(weights_of, models))), weights_of(plain))
