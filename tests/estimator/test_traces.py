import numpy as np
import pytest
import torch

import fe_slicing as fs

ONE_HOT = np.eye(4, dtype=int)
PADDED = ONE_HOT * [[1], [1], [1], [0]]
TAGS = np.array([[0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
MAP = np.array([[0, 2, 2], [1, 1, 0]])


def measured(cls, truth, prediction, batch_size=4, **options):
    data = fs.NumpyDataset({"y": np.asarray(truth), "p": np.asarray(prediction)})
    pipeline, trace = fs.Pipeline(test_data=data, batch_size=batch_size), cls("y", "p", output_name="score", **options)
    return (
        fs.Estimator(pipeline, fs.Network([]), 1, traces=trace, log_steps=None).test("run").history["test"]["score"][0]
    )


@pytest.mark.parametrize(
    ("truth", "prediction", "options", "expected"),
    [
        (ONE_HOT, ONE_HOT[[1, 2, 3, 0]], {"channel_axis": 1}, 0),
        (ONE_HOT * 1.0, (ONE_HOT * 200 + 9).astype("uint8"), {"channel_axis": -1}, 1),
        (ONE_HOT * 0.6 + 0.1, ONE_HOT[[0, 1, 3, 2]], {"from_logits": True}, 0.5),
        (PADDED, ONE_HOT[[0, 2, 1, 0]], {"channel_axis": -1}, 1 / 3),
        (PADDED, ONE_HOT[[0, 2, 1, 0]] * 1.0, {}, 1 / 3),
        (PADDED, [0, 2, 1, 0], {}, 1 / 3),
        (TAGS, TAGS, {}, 1),
        (ONE_HOT, [0, 1, 2, 0], {}, 0.75),
        (ONE_HOT, [[0], [1], [2], [0]], {}, 0.75),
        ([0, 1, 2, 0], ONE_HOT * 7, {}, 0.75),
        ([0, 1, 2, 0], [0, 1, 2, 3], {}, 0.75),
        ([0, 1, 0, 1], [-3, 3, -2, 5], {"from_logits": True}, 1),
        ([0, 1, 0, 1], [0.2, 0.6, 0.7, 0.9], {}, 0.75),
        (MAP, MAP.clip(0, 1), {}, 4 / 6),
        (ONE_HOT, ONE_HOT[[0, 1, 3, 2], :, None], {}, 0.75),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_accuracy_tells_scores_from_class_numbers(truth, prediction, options, expected, batch_size):
    assert measured(fs.Accuracy, truth, prediction, batch_size, **options) == expected


@pytest.mark.parametrize(
    ("truth", "prediction", "message"),
    [
        (ONE_HOT, ONE_HOT, "give channel_axis"),
        (ONE_HOT * 0.6 + 0.1, ONE_HOT, "give channel_axis"),
        (TAGS, TAGS * 0.9, "not one-hot"),
        (MAP, MAP * 1.0, "not one-hot"),
        ([0, 255], [0.1, 0.9], "not all 0 or 1"),
        ([0, 1], [-2.0, 2.0], "from_logits"),
    ],
)
def test_accuracy_does_not_guess(truth, prediction, message):
    with pytest.raises(fs.SlicingError, match=message):
        measured(fs.Accuracy, truth, prediction)


@pytest.mark.parametrize("cls", [fs.Accuracy, fs.Dice])
def test_a_model_that_has_diverged_gets_no_score(cls):
    assert np.isnan(measured(cls, ONE_HOT[None], np.full((1, 4, 4), np.nan)))


def fit(*traces):
    data = fs.NumpyDataset({"level": np.ones(2)})
    fs.Estimator(fs.Pipeline(data, data, data, batch_size=2), fs.Network([]), 2, traces=traces, log_steps=None).fit()


def test_two_savers_may_not_share_a_file(tmp_path):
    models = fs.build(lambda: [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)], "sgd", model_name="twin")
    with pytest.raises(fs.SlicingError, match="overwrite each other"):
        fit(*(fs.BestModelSaver(model, tmp_path, "level", "min") for model in models))
    with pytest.raises(fs.SlicingError, match="overwrite each other"):
        fit(*(fs.BestModelSaver(models[0], tmp_path, "level", way) for way in ("min", "max")))
    fit(
        *(
            fs.BestModelSaver(model, tmp_path, "level", "min", weights_name=name)
            for model, name in zip(models, "ab", strict=True)
        )
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pt", "b.pt"]


@pytest.mark.parametrize("mode", ["test", None, ("train", "eval")])
def test_early_stopping_watches_one_mode_of_training(mode):
    with pytest.raises(fs.SlicingError, match="Give 'train' or 'eval'"):
        fit(fs.EarlyStopping("level", mode=mode))


def test_dice_takes_a_mask_that_rounding_has_pushed_past_1():
    assert measured(fs.Dice, ONE_HOT[None] * (1 + 2e-7), ONE_HOT[None]) == pytest.approx(1)


def test_dice_of_two_maps_of_class_numbers_asks_for_scores():
    with pytest.raises(fs.SlicingError, match="Give the prediction as scores"):
        measured(fs.Dice, MAP[..., None], MAP[..., None])


def test_dice_takes_byte_scores_beside_a_mask_that_rounding_has_lifted_above_1():
    truth, scores = (MAP[..., None] > 0) * 1.0001, (MAP[..., None] * 100).astype("uint8")
    assert measured(fs.Dice, truth, scores, threshold=50) == pytest.approx(1, abs=1e-3)


MASK = np.array([[[1.0], [0.0], [1.0]]])


@pytest.mark.parametrize("scores", [0.8 * MASK - 0.4, 3 * MASK - 1, MASK + 0.7, np.uint8([[[200], [9], [255]]])])
def test_dice_refuses_scores_that_are_no_probabilities(scores):
    with pytest.raises(fs.SlicingError, match="from_logits=True.*give threshold"):
        measured(fs.Dice, MASK, scores)


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        (0.8 * MASK - 0.4, {"from_logits": True}, 1),
        (0.8 * MASK - 0.4, {"threshold": 0}, 1),
        (0.8 * MASK - 0.4, {"threshold": 0.5}, 0),
        (np.uint8(255 * MASK), {}, 1),
        (MASK > 0, {}, 1),
        (MASK * 1.0002 - 0.0001, {}, 1),
    ],
)
def test_dice_takes_masks_probabilities_and_declared_scores(scores, options, expected):
    assert measured(fs.Dice, MASK, scores, **options) == expected


def test_a_config_keeps_that_dice_was_given_no_threshold():
    assert fs.from_config(fs.Dice("y", "p").get_config()).get_config()["arguments"]["threshold"] is None
