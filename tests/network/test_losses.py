import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn import functional

import fe_slicing as fs
from tests.network.models import linear, sgd, weights_of
from tests.support import Recorder, close, every_backend, every_trainer, identity, noise

LOGITS, LABELS = noise(4, 3, 5), noise(4, 5, dtype="int32") % 3
ONE_HOT = np.moveaxis(np.eye(3, dtype="float32")[LABELS], -1, 1)
TERMS = functional.cross_entropy(torch.tensor(LOGITS), torch.tensor(LABELS).long(), reduction="none").numpy()
PROBABILITIES = torch.tensor(LOGITS).softmax(1).numpy()


def loss(cls, backend, prediction, truth, **options):
    return cls(("p", "y"), "loss", **options).forward(list(fs.to_tensor((prediction, truth), backend)), {})


@every_backend
@pytest.mark.parametrize("truth", [LABELS, LABELS[:, None], LABELS.astype("float32"), ONE_HOT])
def test_cross_entropy_forms(backend, truth):
    close(loss(fs.CrossEntropy, backend, LOGITS, truth, from_logits=True, channel_axis=1), TERMS.mean())
    close(
        loss(fs.CrossEntropy, backend, PROBABILITIES, truth, channel_axis=1, average_loss=False),
        TERMS.mean(1),
    )
    weighted = (TERMS * np.where(LABELS == 2, 5, 1)).mean()
    close(loss(fs.CrossEntropy, backend, PROBABILITIES, truth, channel_axis=1, class_weights={2: 5.0}), weighted)


@every_backend
def test_the_default_channel_axis(backend):
    logits = LOGITS if backend == "torch" else np.moveaxis(LOGITS, 1, -1)
    close(
        loss(fs.CrossEntropy, backend, logits, LABELS, from_logits=True, ignore_index=1),
        TERMS[LABELS != 1].mean(),
    )


@every_backend
def test_binary_cross_entropy(backend):
    logits, truth = noise(6, 1) * 30, np.int32([0, 1, 1, 0, 9, 1])
    terms = np.logaddexp(0, np.where(truth == 1, -logits[:, 0], logits[:, 0])) * np.where(truth == 1, 2, 1)
    close(
        loss(fs.CrossEntropy, backend, logits, truth, from_logits=True, ignore_index=9, class_weights={1: 2}),
        terms[truth != 9].mean(),
    )
    close(loss(fs.CrossEntropy, backend, np.float32([0.25, 0.5]), np.int32([0, 1])), -np.log([0.75, 0.5]).mean())


@every_backend
def test_squared_error_and_dice(backend):
    close(
        loss(fs.MeanSquaredError, backend, LOGITS[:, :1, 0], LABELS[:, 0]),
        ((LOGITS[:, 0, 0] - LABELS[:, 0]) ** 2).mean(),
    )
    overlap = 2 * (PROBABILITIES * ONE_HOT).sum(2)
    close(
        loss(fs.DiceLoss, backend, PROBABILITIES, ONE_HOT, channel_axis=1),
        -(overlap / (PROBABILITIES + ONE_HOT).sum(2)).mean(),
    )
    options = {"soft_dice": True, "average_loss": False, "channel_average": False, "channel_weights": {0: 2}}
    expected = -overlap / (PROBABILITIES**2 + ONE_HOT).sum(2) * [2, 1, 1]
    close(loss(fs.DiceLoss, backend, PROBABILITIES, ONE_HOT, channel_axis=1, **options), expected)


@every_backend
def test_mistakes_are_refused(backend):
    with pytest.raises(fs.SlicingError, match=r"MeanSquaredError.*shape \(4, 3\).*\(4, 1\)"):
        loss(fs.MeanSquaredError, backend, noise(4, 3), noise(4, 1))
    with pytest.raises(fs.SlicingError, match="not one of the classes 0 to 2"):
        loss(fs.CrossEntropy, backend, PROBABILITIES, LABELS + 1, channel_axis=1)
    with pytest.raises(fs.SlicingError, match="from_logits=True"):
        loss(fs.CrossEntropy, backend, LOGITS, LABELS, channel_axis=1)


@every_backend
@pytest.mark.parametrize("cls", [fs.CrossEntropy, fs.DiceLoss])
@pytest.mark.parametrize("stray", [-1, 3])
def test_masks_outside_0_to_1_are_refused(backend, cls, stray):
    with pytest.raises(fs.SlicingError, match="truth lies outside 0 to 1"):
        loss(cls, backend, PROBABILITIES, np.where(LABELS[:, None] == 0, np.float32(stray), ONE_HOT), channel_axis=1)


@pytest.mark.parametrize("order", [1, -1])
def test_complex_values_are_refused(order):
    with pytest.raises(TypeError, match="complex"):
        loss(fs.MeanSquaredError, "np", *(np.array([1j, 2j]), np.zeros(2))[::order])


@every_backend
@pytest.mark.parametrize(
    ("cls", "options"), [(fs.CrossEntropy, {}), (fs.CrossEntropy, {"form": "binary"}), (fs.DiceLoss, {})]
)
def test_a_mask_that_rounding_has_pushed_past_1_is_taken(backend, cls, options):
    rounded, exact = (
        loss(cls, backend, PROBABILITIES, ONE_HOT * gain, channel_axis=1, **options) for gain in (1 + 3e-7, 1)
    )
    close(rounded, exact)


@every_backend
def test_a_guessed_form_needs_probabilities_that_sum_to_one(backend):
    sigmoids, truth = np.full((1, 2, 4, 4), 0.99, "float32"), np.zeros((1, 2, 4, 4), "float32")
    truth[:, 0] = 1
    for target in (truth, np.zeros((1, 4, 4), "int32")):
        with pytest.raises(fs.SlicingError, match="does not sum to 1.*form='binary'"):
            loss(fs.CrossEntropy, backend, sigmoids, target, channel_axis=1)
    close(loss(fs.CrossEntropy, backend, sigmoids, truth, form="binary"), np.array(2.308), 1e-3)


def one_step(backend, start, activation, truth, **options):
    """The change that one step at a rate of 1 makes to logits that are a model's bias."""
    model = linear(backend, sgd(backend, 1.0), inputs=1, outputs=len(start))
    model.set_weights([np.zeros((1, len(start))), np.array(start)]) if backend == "tf" else model.bias.data.copy_(
        torch.tensor(start)
    )
    activate = (
        getattr(tf.nn, activation)
        if backend == "tf"
        else lambda x: x.softmax(1) if activation == "softmax" else x.sigmoid()
    )
    ops = [fs.ModelOp(model, "x", "z"), fs.LambdaOp(activate, "z", "p"), fs.CrossEntropy(("p", "y"), "e", **options)]
    network = fs.Network([*ops, fs.UpdateOp(model, "e")])
    network.transform({"x": np.zeros((1, 1)), "y": np.array(truth)}, "eval")
    network.transform({"x": np.zeros((1, 1)), "y": np.array(truth)}, "train")
    return weights_of(model)[-len(start) :] - start


@every_trainer
def test_a_confident_mistake_has_the_gradient_of_its_logits(backend):
    close(one_step(backend, [20.0, 0.0], "softmax", [1]), np.array([-1, 1]))
    close(one_step(backend, [20.0, 0.0], "softmax", [[0, 1]]), np.array([-1, 1]))
    close(one_step(backend, [-30.0], "sigmoid", [1]), np.array([1]))
    close(one_step(backend, [200.0, 0.0], "softmax", [0]), np.zeros(2))


@every_trainer
def test_a_probability_that_has_rounded_to_zero_still_has_the_gradient_of_its_logits(backend):
    close(one_step(backend, [200.0, 0.0], "softmax", [1]), np.array([-1, 1]))
    close(one_step(backend, [30.0], "sigmoid", [0]), np.array([-1]))
    close(one_step(backend, [-200.0], "sigmoid", [1]), np.array([1]))


@every_trainer
@pytest.mark.parametrize(("per_call", "is_eager"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize(("activation", "classes"), [("softmax", 3), ("sigmoid", 1)])
def test_rounded_probabilities_train_as_their_logits_do(backend, activation, classes, per_call, is_eager):
    def trained(from_logits):
        layers = [linear(backend, inputs=3, outputs=classes)]
        if backend == "torch":
            layers += [] if from_logits else [torch.nn.Softmax(-1) if classes > 1 else torch.nn.Sigmoid()]
            model = fs.build(lambda: torch.nn.Sequential(*layers), sgd(backend, 1e-3))
        else:
            layers += [] if from_logits else [keras.layers.Activation(activation)]
            model = fs.build(lambda: keras.Sequential([keras.Input((3,)), *layers]), sgd(backend, 1e-3))
        ops = [
            fs.LambdaOp(Recorder() if is_eager else identity, "x", "x"),
            fs.ModelOp(model, "x", "p"),
            fs.CrossEntropy(("p", "y"), "e", from_logits=from_logits, class_weights={1: 2}),
            fs.UpdateOp(model, "e"),
        ]
        slicers = [fs.ConcatSlicer(3, slice=("x", "y"), unslice=None), fs.MeanUnslicer("e")]
        batch = {"x": noise(12, 3) * np.tile([[1], [400]], (6, 1)), "y": np.arange(12) // 2 % max(classes, 2)}
        fs.Network(ops, slicers=slicers, slices_per_call=per_call).transform(batch, "train")
        return weights_of(model)

    close(trained(False), trained(True))


@every_trainer
def test_a_rounded_probability_whose_logits_are_out_of_reach_is_refused_only_if_it_is_trained_on(backend):
    def run(trained_on):
        model = linear(backend, inputs=1, outputs=1)
        ops = [
            fs.ModelOp(model, "x", "z"),
            fs.LambdaOp(lambda z: z * 0, "z", "p"),
            fs.CrossEntropy(("p", "y"), "ce"),
            fs.MeanSquaredError(("z", "y"), "mse"),
            fs.UpdateOp(model, trained_on),
        ]
        return fs.Network(ops).transform({"x": np.ones((1, 1)), "y": np.ones(1)}, "train")["ce"]

    close(run("mse"), np.array(-np.log(1e-7)))
    with pytest.raises(fs.SlicingError, match="no gradient.*from_logits"):
        run("ce")


@every_backend
def test_dice_loss_refuses_logits(backend):
    with pytest.raises(fs.SlicingError, match="DiceLoss.*outside 0 to 1.*sigmoid"):
        loss(fs.DiceLoss, backend, LOGITS, ONE_HOT)
