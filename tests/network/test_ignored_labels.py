"""`ignore_index` in Dice, and PatchSlicer's `ignore_index` and `classes`."""

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import close, every_backend, noise, same

TRUTH = noise(2, 30, dtype="int64") % 3
IS_IGNORED = np.arange(30) % 4 == 1
LOGITS = noise(2, 3, 30)


def with_ignored(form, label):
    """The truth with some cells ignored, and the truth without those cells at all."""
    truth = TRUTH if form == "numbers" else np.moveaxis(np.eye(3, dtype="int64")[TRUTH], -1, 1)
    return np.where(IS_IGNORED, label, truth), truth[..., ~IS_IGNORED]


def loss_of(prediction, truth, **options):
    return fs.DiceLoss(("p", "y"), "loss", channel_axis=1, from_logits=True, **options).forward([prediction, truth], {})


@every_backend
@pytest.mark.parametrize("soft_dice", [False, True])
@pytest.mark.parametrize("label", [-1, 255])
@pytest.mark.parametrize("form", ["numbers", "masks"])
def test_an_ignored_label_does_not_change_the_loss(backend, form, label, soft_dice):
    truth, rest = with_ignored(form, label)
    logits = np.where(IS_IGNORED, np.float32("nan"), LOGITS)
    loss = loss_of(*fs.to_tensor((logits, truth), backend), ignore_index=label, soft_dice=soft_dice)
    close(loss, loss_of(LOGITS[..., ~IS_IGNORED], rest, soft_dice=soft_dice))


@pytest.mark.parametrize("form", ["numbers", "masks"])
def test_nor_its_gradient(form):
    truth, rest = map(torch.tensor, with_ignored(form, 3))
    logits, others = (torch.tensor(own, requires_grad=True) for own in (LOGITS, LOGITS[..., ~IS_IGNORED]))
    loss_of(logits, truth, ignore_index=3).backward()
    loss_of(others, rest).backward()
    assert not logits.grad[..., IS_IGNORED].any()
    close(logits.grad[..., ~IS_IGNORED], others.grad)


@pytest.mark.parametrize("form", ["numbers", "masks"])
def test_nor_the_metric(form):
    def score(prediction, truth, **options):
        pipeline = fs.Pipeline(test_data=fs.NumpyDataset({"y": truth, "p": prediction}), batch_size=1)
        dice = fs.Dice("y", "p", channel_axis=1, from_logits=True, **options)
        return (
            fs.Estimator(pipeline, fs.Network([]), 1, traces=dice, log_steps=None)
            .test("run")
            .history["test"]["Dice"][0]
        )

    truth, rest = with_ignored(form, 255)
    expected = score(LOGITS[..., ~IS_IGNORED], rest)
    assert 0 < expected < 1
    assert score(np.where(IS_IGNORED, np.nan, LOGITS), truth, ignore_index=255) == pytest.approx(expected)


def patches(labels, count, **options):
    slicer = fs.PatchSlicer((8, 8), count, slice=("x", "y"), foreground="y", seed=0, **options)
    return fs.forward_slicers([slicer], {"x": np.ones(labels.shape), "y": labels})


def test_a_class_of_one_cell_in_ten_thousand_comes_in_its_share():
    labels = np.zeros((300, 300), "uint8")
    labels[:100], labels[200:203, 200:203] = 1, 2
    assert (labels == 2).mean() == 1e-4
    drawn = [piece["y"] for piece in patches(labels, 600, classes=(1, 2, 7), share=2 / 3)]
    assert 200 <= sum((own == 2).any() for own in drawn) <= 203
    assert sum((own == 1).any() for own in drawn) >= 200
    assert sum((piece["y"] == 2).any() for piece in patches(labels, 600, share=2 / 3)) < 5


def test_one_patch_for_each_batch_takes_the_classes_in_turn():
    labels = np.zeros((100, 100), "uint8")
    labels[:20], labels[90, 90] = 1, 2
    slicer = fs.PatchSlicer((8, 8), 1, slice="y", foreground="y", share=1, classes=(1, 2), seed=0)
    assert 80 < sum(fs.forward_slicers([slicer], {"y": labels})[0]["y"].max() == 2 for _ in range(200)) < 120


def test_the_ignored_label_is_no_foreground_and_pads_the_labels():
    labels = np.zeros((5, 200), "int16")
    labels[:, :150], labels[2, 190] = -1, 4
    for piece in patches(labels, 20, ignore_index=-1, share=1):
        assert (piece["y"] == 4).any()
        same(piece["y"][5:], np.full((3, 8), -1, "int16"))
        assert not piece["x"][5:].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.PatchSlicer((2,), 1, classes=[1]), "Name the key"),
        (lambda: fs.PatchSlicer((2,), 1, foreground="y", classes=[]), "at least one"),
        (lambda: fs.PatchSlicer((2,), 1, foreground="y", classes=[1, 9], ignore_index=9), "not ignore_index"),
        (lambda: patches(np.ones((5, 9), "uint8"), 1, ignore_index=-1), "ignore_index=-1 does not fit"),
        (lambda: loss_of(LOGITS, with_ignored("numbers", 255)[0]), "leave out with ignore_index"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        make()
