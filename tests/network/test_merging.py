"""Cutting a batch gives the whole batch's update, or is refused before anything changes."""

import random

import keras
import monai
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional

import fe_slicing as fs
from tests.estimator.test_ranks import torchrun
from tests.network import refusing_ranks
from tests.network.models import linear, sgd, weights_of
from tests.support import Recorder, close, every_trainer, noise, same

ROWS = {"x": noise(7, 3), "y": noise(7, 2, seed=1)}
IMAGES = {"x": noise(4, 2, 8, 8), "y": (noise(4, 8, 8, seed=1) > np.linspace(-1, 2, 8) + np.c_[:4][:, None] / 2) * 1}
KEYS = {"slice": ("x", "y"), "unslice": None}
CLASS_WEIGHTS = torch.tensor([1.0, 9.0])


def train(model, loss, slicer=None, batch=ROWS, update=None, **options):
    ops = [fs.ModelOp(model, "x", "p"), *(loss if isinstance(loss, list) else [loss])]
    slicers = slicer and [slicer, fs.MeanUnslicer("loss")]
    network = fs.Network([*ops, fs.UpdateOp(model, "loss", **update or {})], slicers=slicers, **options)
    with network("train", desired_output_keys="loss"):
        network.run_step(batch)
    return weights_of(model)


def mse():
    return fs.MeanSquaredError(("p", "y"), "loss")


def own(fn):
    return fs.LambdaOp(fn, ("p", "y"), "loss")


def refused(match, model, *args, **options):
    before = weights_of(model)
    with pytest.raises(fs.SlicingError, match=match):
        train(model, *args, **options)
    same(weights_of(model), before)


@every_trainer
@pytest.mark.parametrize("per_call", [1, 2, "auto"])
def test_by_default_a_slicer_leaves_the_update_as_it_is(backend, per_call):
    whole = train(linear(backend, "adam"), mse())
    close(train(linear(backend, "adam"), mse(), fs.ConcatSlicer(2, **KEYS), slices_per_call=per_call), whole)


def test_the_default_is_kept_in_a_config():
    assert fs.UpdateOp(linear("torch"), "loss").get_config()["arguments"]["merge_grad"] is None


def normalising(backend, frozen=False):
    if backend == "torch":
        model = nn.Sequential(nn.BatchNorm1d(3).train(not frozen), linear(backend))
    else:
        model = keras.Sequential(
            [keras.Input((3,)), keras.layers.BatchNormalization(trainable=not frozen), *linear(backend).layers]
        )
    return fs.build(lambda: model, sgd(backend))


@every_trainer
def test_batch_norm_in_several_calls_needs_a_choice(backend):
    refused("batch norm.*merge_grad='batch'.*merge_grad=1", normalising(backend), mse(), fs.ConcatSlicer(4, **KEYS))
    start = weights_of(normalising(backend))
    for merge_grad in ("batch", 1):
        found = train(normalising(backend), mse(), fs.ConcatSlicer(4, **KEYS), update={"merge_grad": merge_grad})
        assert abs(found - start).max() > 1e-3


@every_trainer
def test_batch_norm_that_is_frozen_or_sees_the_whole_batch_needs_none(backend):
    whole = train(normalising(backend), mse())
    close(train(normalising(backend), mse(), fs.ConcatSlicer(7, **KEYS)), whole)
    close(train(normalising(backend), mse(), fs.ConcatSlicer(1, **KEYS), slices_per_call=7), whole)
    close(
        train(normalising(backend, True), mse(), fs.ConcatSlicer(2, **KEYS)), train(normalising(backend, True), mse())
    )


class FreezesItself(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_frozen_batch_norm_stays_frozen_after_an_evaluation(by_hand):
    model = (
        normalising("torch", True) if by_hand else fs.build(lambda: FreezesItself(*normalising("torch")).eval(), "sgd")
    )
    for _ in range(2):
        train(model, mse(), fs.ConcatSlicer(2, **KEYS))
        assert model.training and model[1].training and model[0].num_batches_tracked == 0
        fs.Network([fs.ModelOp(model, "x", "p")]).transform(ROWS, "eval")


def test_a_part_that_two_models_share_trains_again_after_an_evaluation():
    shared = nn.Dropout()
    network = fs.Network([fs.ModelOp(nn.Sequential(shared), "x", key) for key in "ab"])
    for mode in ("train", "eval", "train"):
        found = network.transform(ROWS, mode)
        assert [bool((found[key] == 0).any()) for key in "ab"] == [mode == "train"] * 2


def test_batch_norm_that_the_step_would_switch_on_is_refused():
    refused("batch norm", model := normalising("torch").eval(), mse(), fs.ConcatSlicer(4, **KEYS))
    assert not any(part.training for part in model.modules())


@every_trainer
def test_an_op_that_needs_the_new_weights_gets_them_or_is_refused(backend):
    def after(size, **update):
        model = linear(backend)
        ops = [fs.ModelOp(model, "x", "p"), mse(), fs.UpdateOp(model, "loss", **update), fs.ModelOp(model, "x", "q")]
        slicers = size and fs.ConcatSlicer(size, slice=("x", "y"), unslice="q")
        return fs.Network(ops, slicers=slicers).transform(ROWS, "train")["q"], weights_of(model)

    for size, update in ((7, {}), (2, {"defer": True})):
        for ours, whole in zip(after(size, **update), after(None, **update), strict=True):
            close(ours, whole)
    with pytest.raises(fs.SlicingError, match="new weights.*defer=True"):
        after(2)


def segmenter(*middle, is_zero=False, **options):
    torch.manual_seed(0)
    model = fs.build(lambda: nn.Sequential(nn.Conv2d(2, 2, 1), *middle), sgd("torch"), **options)
    for weight in model.parameters() if is_zero else ():
        nn.init.zeros_(weight)
    return model


def overall_dice(p, y):
    return -2 * (p[:, 1].sigmoid() * y).sum() / (p[:, 1].sigmoid() + y).sum()


CUTS = {
    "rows": lambda: fs.ConcatSlicer(3, **KEYS),
    "columns": lambda: fs.ConcatSlicer(3, -1, **KEYS),
    "windows": lambda: fs.SlidingSlicer((..., 4, 5), pad_mode="partial", **KEYS),
    "nested": lambda: fs.NestedSlicer(fs.ConcatSlicer(2, **KEYS), fs.ConcatSlicer(4, -1, **KEYS)),
}
NO_MEANS = {
    "class weights": lambda: own(nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    "in a ModelOp": lambda: fs.ModelOp(nn.CrossEntropyLoss(CLASS_WEIGHTS), ("p", "y"), "loss"),
    "ignored labels": lambda: own(nn.CrossEntropyLoss(ignore_index=1)),
    "a sum": lambda: own(nn.CrossEntropyLoss(reduction="sum")),
    "a root": lambda: own(lambda p, y: ((p[:, 0] - y) ** 2).mean().sqrt()),
    "dice of all": lambda: own(overall_dice),
    "a scaled built-in": lambda: [
        fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=1),
        fs.LambdaOp(lambda loss: 2 * loss, "loss", "loss"),
    ],
}
MEANS = {
    "torch's": lambda: own(nn.CrossEntropyLoss(label_smoothing=0.1)),
    "for each cell": lambda: own(lambda p, y: functional.cross_entropy(p, y, CLASS_WEIGHTS, reduction="none").mean()),
    "in place": lambda: [fs.LambdaOp(lambda p: p.mul_(2), "p", "p"), own(nn.CrossEntropyLoss())],
    "two built-ins": lambda: [
        fs.CrossEntropy(("p", "y"), "a", from_logits=True, class_weights={1: 9}),
        fs.MeanSquaredError(("p", "x"), "b"),
        fs.LambdaOp(torch.add, ("a", "b"), "loss"),
    ],
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("loss", NO_MEANS)
def test_a_loss_that_is_no_mean_over_its_targets_is_refused(loss, cut):
    refused("`weight`", segmenter(is_zero=True), NO_MEANS[loss](), CUTS[cut](), IMAGES)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("loss", MEANS)
def test_a_mean_passes_and_is_exact(loss, cut):
    close(train(segmenter(), MEANS[loss](), CUTS[cut](), IMAGES), train(segmenter(), MEANS[loss](), None, IMAGES))


@pytest.mark.parametrize(
    "options", [{"slices_per_call": 2}, {"update": {"merge_grad": 2}}, {"update": {"merge_grad": "batch"}}]
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_check_holds_with_dropout_joined_calls_and_mixed_precision(options, is_mixed):
    model = segmenter(nn.Dropout(), mixed_precision=is_mixed)
    refused("`weight`", model, NO_MEANS["class weights"](), fs.ConcatSlicer(1, **KEYS), IMAGES, **options)
    before = weights_of(model)
    assert (train(model, MEANS["torch's"](), fs.ConcatSlicer(1, **KEYS), IMAGES, **options) != before).all()


def test_a_loss_that_compares_samples_is_refused():
    loss = own(lambda p, y: functional.cross_entropy(p @ y.T, torch.arange(len(p))))
    refused("`weight`", linear("torch"), loss, fs.ConcatSlicer(4, **KEYS))


def test_a_keras_loss_is_checked_too():
    loss, batch = keras.losses.SparseCategoricalCrossentropy, {**ROWS, "y": np.array([0, 0, 0, 1, 1, 0, 1])}
    for wrong in (loss(True, ignore_class=1), loss(True, reduction="sum")):
        refused("`weight`", linear("tf"), fs.LambdaOp(wrong, ("y", "p"), "loss"), fs.ConcatSlicer(3, **KEYS), batch)
    right = fs.LambdaOp(loss(True), ("y", "p"), "loss")
    close(train(linear("tf"), right, fs.ConcatSlicer(3, **KEYS), batch), train(linear("tf"), right, None, batch))
    inexact = own(lambda p, y: tf.sqrt(tf.reduce_mean((p - y) ** 2)))
    refused("`weight`", linear("tf"), inexact, fs.ConcatSlicer(3, **KEYS))


@pytest.mark.parametrize("is_ours", [False, True])
def test_dice_is_exact_over_rows_and_refused_over_cells(is_ours):
    theirs = monai.losses.DiceCELoss(softmax=True, to_onehot_y=True)
    loss = fs.DiceLoss(("p", "y"), "loss", from_logits=True) if is_ours else own(lambda p, y: theirs(p, y[:, None]))
    close(train(segmenter(), loss, CUTS["rows"](), IMAGES), train(segmenter(), loss, None, IMAGES))
    refused("Dice", segmenter(), loss, CUTS["windows"](), IMAGES)
    one = fs.LambdaOp(lambda: 1.0, outputs="one")
    found = train(segmenter(), [loss, one], CUTS["windows"](), IMAGES, {"weight": "one"})
    assert (found != weights_of(segmenter())).all()


def smooth(p, y):
    return functional.cross_entropy(p, y) + p.diff(dim=-1).abs().mean() + p.diff(dim=-2).abs().mean()


@pytest.mark.parametrize(
    ("loss", "slicer"),
    [
        (own(overall_dice), fs.PatchSlicer((..., 4, 4), 3, ("x", "y"))),
        (fs.DiceLoss(("p", "y"), "loss", from_logits=True), fs.SlidingSlicer((..., 5, 5), overlap=0.5, **KEYS)),
        (own(nn.CrossEntropyLoss()), fs.SlidingSlicer((..., 5, 5), pad_mode="mirror", **KEYS)),
        (own(nn.CrossEntropyLoss()), fs.SlidingSlicer((..., 5, 5), pad_mode="cover", **KEYS)),
        (own(lambda p, y: functional.cross_entropy(p[..., 1:-1], y[..., 1:-1])), fs.HaloSlicer((..., 3), 1, **KEYS)),
        (own(smooth), fs.SlidingSlicer((..., 4, 4), **KEYS)),
        (own(lambda p, y: functional.cross_entropy(p + torch.randn_like(p), y)), CUTS["rows"]()),
        (own(lambda p, y: functional.cross_entropy(p, y) * random.choice([1, 2])), fs.ConcatSlicer(1, **KEYS)),
        (own(lambda p, y: functional.cross_entropy(p.reshape(2, 2, 64), y.reshape(2, 64))), fs.ConcatSlicer(2, **KEYS)),
    ],
)
def test_ordinary_calls_pass_and_train_as_they_do_unchecked(loss, slicer):
    def seeded(ops, update):
        random.seed(0), np.random.seed(0)
        return train(segmenter(), ops, slicer, IMAGES, update), random.random(), torch.rand(()).item()

    checked, unchecked = seeded(loss, None), seeded([loss, fs.LambdaOp(lambda: 1.0, outputs="one")], {"weight": "one"})
    assert checked[1:] == unchecked[1:]
    close(checked[0], unchecked[0], 2e-2)  # Pieces of unequal sizes are weighted otherwise.
    assert abs(checked[0] - weights_of(segmenter())).max() > 1e-3


def test_only_the_first_batch_is_checked_and_the_model_is_not_called_for_it():
    model, loss, calls = linear("torch"), Recorder(functional.mse_loss), []
    model.register_forward_hook(lambda *_: calls.append(1))
    ops = [fs.ModelOp(model, "x", "p"), own(loss), fs.UpdateOp(model, "loss")]
    network = fs.Network(ops, slicers=[fs.ConcatSlicer(2, **KEYS), fs.MeanUnslicer("loss")])
    network.transform(ROWS, "train")
    assert len(calls) == 4
    loss.calls.clear()
    network.transform(ROWS, "train", epoch=2)
    assert len(loss.calls) == 4


@pytest.mark.parametrize("is_nested", [False, True])
def test_padding_and_overlap_that_nobody_asked_for_are_refused(is_nested):
    def run(window, update=None, **options):
        slicer = fs.SlidingSlicer((..., window), **KEYS, **options)
        slicer = fs.NestedSlicer(fs.ConcatSlicer(3, **KEYS), slicer) if is_nested else slicer
        model, loss = segmenter(), fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=-1)
        ops = [fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "loss", **update or {})]
        with fs.Network(ops, slicers=slicer)("train", desired_output_keys=()) as network:
            network.run_step(IMAGES)
        return weights_of(model)

    whole = run(8)
    for window, update, match in ((9, None, "pads"), (9, {"merge_grad": "batch"}, "pads"), (5, None, "count twice")):
        with pytest.raises(fs.SlicingError, match=f"{match}.*pad_mode='partial'"):
            run(window, update)
        close(run(window, update, pad_mode="partial"), whole)
    close(run(4), whole)
    close(run(9, pad_val={"y": -1}), whole)
    same(run(5, {"merge_grad": "batch"}), run(5, pad_mode="cover"))


def test_a_refusal_that_one_rank_finds_is_raised_on_all(tmp_path):
    done = torchrun(tmp_path, refusing_ranks.__file__)
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        lines = (tmp_path / f"{rank}.txt").read_text().splitlines()
        for line, expected in zip(lines[:-1], ["batch norm", "`weight`", "`weight`"], strict=True):
            assert expected in line
        assert lines[-1] == "trained"


@every_trainer
def test_unequal_pieces_of_a_plain_hook_give_the_whole_update(backend):
    class Chunks(fs.Slicer):
        def _slice_batch(self, batch):
            return [batch[:6], batch[6:]]

    loss = own(lambda p, y: fs.reduce_mean((p - y) ** 2))
    close(train(linear(backend), loss, Chunks(**KEYS)), train(linear(backend), loss))


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_a_loss_is_reported_with_the_weight_that_it_is_trained_with(mode, slices_per_call):
    model, batch = linear("torch"), {"x": ROWS["x"], "y": np.array([0, 0, 0, 1, 1, 0, 0])}
    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    expected = loss(model(torch.tensor(batch["x"])), torch.tensor(batch["y"])).item()
    mass = fs.LambdaOp(lambda y: CLASS_WEIGHTS[y].sum(), "y", "mass")
    ops = [fs.ModelOp(model, "x", "p"), own(loss), mass, fs.UpdateOp(model, "loss", weight="mass")]
    slicers = [fs.ConcatSlicer(2, **KEYS), fs.MeanUnslicer("loss")]
    network = fs.Network(ops, slicers=slicers, slices_per_call=slices_per_call)
    assert float(network.transform(batch, mode)["loss"]) == pytest.approx(expected)


def test_a_torch_model_needs_a_function_of_its_parameters_for_an_optimizer():
    with pytest.raises(TypeError, match="must take the parameters and return a torch optimizer"):
        fs.build(lambda: nn.Linear(1, 1), lambda: keras.optimizers.SGD())
