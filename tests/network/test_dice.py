"""Dice from logits and class numbers, and losses on the merged batch."""

import keras
import monai
import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import close, every_backend, every_trainer, noise

LOGITS, CLASSES = 3 * noise(2, 3, 6, 5), noise(2, 6, 5, dtype="int64") % 3


def theirs(truth, **options):
    loss = monai.losses.DiceLoss(smooth_nr=0, smooth_dr=1e-6, **options)
    return loss(torch.tensor(LOGITS), torch.tensor(truth)) - 1


@every_backend
@pytest.mark.parametrize("truth", [CLASSES, CLASSES[:, None], CLASSES.astype("uint8"), CLASSES.astype("float32")])
def test_class_numbers_take_a_softmax_and_masks_a_sigmoid(backend, truth):
    def ours(prediction, truth, **options):
        return fs.DiceLoss(("p", "y"), "loss", channel_axis=1, **options).forward(
            fs.to_tensor([prediction, truth], backend), {}
        )

    expected = theirs(CLASSES[:, None], softmax=True, to_onehot_y=True)
    close(ours(LOGITS, truth, from_logits=True), expected)
    close(ours(torch.tensor(LOGITS).softmax(1).numpy(), truth), expected)
    masks = (noise(2, 3, 6, 5, seed=1) > 0).astype(truth.dtype)
    close(ours(LOGITS, masks, from_logits=True), theirs(masks, sigmoid=True))


@every_backend
@pytest.mark.parametrize("stranger", [3, -1, 0.5])
def test_a_class_that_has_no_channel_is_refused(backend, stranger):
    truth = np.where(CLASSES == 2, stranger, CLASSES).astype("float32")
    with pytest.raises(fs.SlicingError, match="classes 0 to 2"):
        fs.DiceLoss(("p", "y"), "loss", channel_axis=1, from_logits=True).forward(
            fs.to_tensor([LOGITS, truth], backend), {}
        )


def test_extreme_logits_give_finite_gradients():
    for truth in (CLASSES, np.ones_like(LOGITS)):
        logits = torch.tensor(1e4 * LOGITS, requires_grad=True)
        fs.DiceLoss(("p", "y"), "loss", from_logits=True).forward([logits, torch.tensor(truth)], {}).backward()
        assert logits.grad.isfinite().all()


def measured(truth, **options):
    pipeline = fs.Pipeline(test_data=fs.NumpyDataset({"p": LOGITS, "y": truth}), batch_size=1)
    dice = fs.Dice("y", "p", channel_axis=1, channel_mapping={2: "lesion"}, **options)
    history = fs.Estimator(pipeline, fs.Network([]), 1, traces=dice, log_steps=None).test("run").history["test"]
    return [history["Dice"][0], history["Dice_lesion"][0]]


def test_the_metric_equals_monais():
    def expected(inside, masks):
        scores = monai.metrics.compute_dice(torch.as_tensor(inside), torch.as_tensor(masks))
        return [scores.mean().item(), scores[:, 2].mean().item()]

    masks, highest = (own[:, None] == np.arange(3)[:, None, None] for own in (CLASSES, LOGITS.argmax(1)))
    close(measured(CLASSES, from_logits=True), expected(highest, masks))
    close(measured(CLASSES[:, None]), expected(highest, masks))
    close(measured(CLASSES, from_logits=True, threshold=0.9), expected(torch.tensor(LOGITS).softmax(1) > 0.9, masks))
    close(measured(masks, from_logits=True), expected(LOGITS > 0, masks))
    with pytest.raises(fs.SlicingError, match="threshold is a probability"):
        fs.Dice("y", "p", 0, from_logits=True)


@every_trainer
def test_losses_in_pops_score_the_merged_batch_with_the_models_layout(backend):
    is_torch = backend == "torch"
    model = (
        torch.nn.Conv2d(3, 3, 1)
        if is_torch
        else keras.Sequential([keras.Input((None, None, 3)), keras.layers.Dense(3)])
    )
    x, window = (LOGITS, (-1, -1, 4, 3)) if is_torch else (LOGITS.transpose(0, 2, 3, 1), (-1, 4, 3, -1))
    losses = [
        fs.DiceLoss(("p", "y"), "dice", from_logits=True),
        fs.CrossEntropy(("p", "y"), "ce", from_logits=True, class_weights={1: 3}),
        fs.MeanSquaredError(("p", "x"), "mse"),
    ]
    whole = fs.Network([fs.ModelOp(model, "x", "p"), *losses]).transform({"x": x, "y": CLASSES}, "eval")
    network = fs.Network([fs.ModelOp(model, "x", "p")], losses, fs.SlidingSlicer(window, slice="x", unslice="p"))
    pipeline = fs.Pipeline(test_data=fs.NumpyDataset({"x": x, "y": CLASSES}), batch_size=2)
    history = fs.Estimator(pipeline, network, 1, log_steps=None).test("run").history["test"]
    for key in ("dice", "ce", "mse"):
        close(history[key][0], whole[key])


def test_cross_entropy_names_the_predictions_own_shape():
    loss = fs.CrossEntropy(("p", "y"), "ce", from_logits=True, channel_axis=1)
    with pytest.raises(fs.SlicingError, match=r"shape \(2, 3, 4\), but the truth has \(2, 5\).*give it \(2, 1, 4\)"):
        loss.forward([np.zeros((2, 3, 4)), np.zeros((2, 5), int)], {})
