"""Which way is better, and runs that must not end normally."""

import keras
import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.estimator.test_estimator import Scripted
from tests.network.models import linear, weights_of
from tests.support import every_trainer, noise, same

X = noise(16, 1, 8)
MASKS = fs.NumpyDataset({"x": X, "y": (X > 0.5) * 1.0})


class OwnDice(fs.Dice):
    def __init__(self):
        super().__init__("y", "p", output_name="own")
        self.outputs.append("distance")


class OwnLoss(fs.MeanSquaredError):
    pass


def watched(watcher):
    torch.manual_seed(0)
    model = fs.build(
        lambda: torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1), torch.nn.Sigmoid()), lambda w: torch.optim.Adam(w, 0.3)
    )
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.LambdaOp(lambda p, y: (p - y).abs().mean(), ("p", "y"), "trained"),
        fs.LambdaOp(torch.mean, "p", "level"),
        fs.DiceLoss(("p", "y"), "flipped"),
        fs.LambdaOp(torch.neg, "flipped", "flipped"),
        fs.UpdateOp(model, "trained"),
    ]
    traces = [
        watcher := watcher(model),
        fs.Dice("y", "p", output_name="overlap", channel_mapping={0: "spot"}),
        fs.Accuracy("y", "p"),
        OwnDice(),
        Scripted(*range(6), key="val_loss"),
    ]
    pipeline = fs.Pipeline(MASKS, {"a": MASKS}, batch_size=8)
    network = fs.Network(ops, pops=OwnLoss(("p", "y"), "mse", mode="eval"))
    estimator = fs.Estimator(pipeline, network, 6, traces=traces, log_steps=None, monitor_names=["mse", "level"])
    return estimator, watcher


def watcher_of(is_saver, folder, key, *direction):
    if is_saver:
        return lambda model: fs.BestModelSaver(model, folder, key, *direction)
    return lambda model: fs.from_config(fs.EarlyStopping(key, 0, 9, *direction).get_config())


@pytest.mark.parametrize("is_saver", [False, True])
@pytest.mark.parametrize(
    ("key", "direction", "best"),
    [
        *((key, (), max) for key in ("overlap", "overlap_spot", "overlap_spot|a", "accuracy", "own")),
        *((key, (), min) for key in ("trained", "trained|a", "mse")),
        ("overlap", ("min",), min),
        ("level", ("max",), max),
    ],
)
def test_the_direction_follows_our_losses_and_metrics(is_saver, key, direction, best, tmp_path):
    estimator, watcher = watched(watcher_of(is_saver, tmp_path, key, *direction))
    values = estimator.fit("run").history["eval"][key].values()
    assert watcher.best == best(values)
    assert min(values) < max(values)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("is_saver", [False, True])
@pytest.mark.parametrize("key", ["level", "flipped", "val_loss", "distance"])
def test_any_other_key_needs_a_direction(key, is_saver, warmup, tmp_path):
    estimator, _ = watched(watcher_of(is_saver, tmp_path, key))
    with pytest.raises(fs.SlicingError, match=f"Give {'save_best_mode' if is_saver else 'compare'}='max'"):
        estimator.fit(warmup=warmup)
    assert estimator.system.global_step == 0


DATA = fs.NumpyDataset({"x": noise(8, 3), "y": noise(8, 2, seed=1)})
SPOILED = fs.NumpyDataset({"x": noise(8, 3), "y": np.where(np.arange(8)[:, None] == 3, np.nan, noise(8, 2))})


def estimator_for(model, ops=None, held_out=DATA, traces=(), epochs=2, trainable=True, **options):
    ops = [fs.UpdateOp(model, "mse")] if ops is None else ops
    ops = [fs.ModelOp(model, "x", "p", trainable=trainable), fs.MeanSquaredError(("p", "y"), "mse"), *ops]
    pipeline = fs.Pipeline(DATA, held_out, batch_size=4)
    return fs.Estimator(pipeline, fs.Network(ops, **options), epochs, traces=traces, log_steps=None)


@every_trainer
def test_nan_in_every_evaluation_is_an_error_also_when_resumed(backend, tmp_path):
    for _ in range(2):
        with pytest.raises(fs.SlicingError, match="'mse' was nan in all 2 evaluations"):
            estimator_for(linear(backend), held_out=SPOILED, traces=fs.RestoreWizard(tmp_path)).fit()


def test_nan_in_some_evaluations_is_none(tmp_path):
    saver = fs.BestModelSaver(model := linear("torch"), tmp_path)
    held_out = fs.RepeatScheduler([SPOILED, DATA])
    losses = estimator_for(model, held_out=held_out, traces=saver, epochs=3).fit("run").history["eval"]["mse"]
    assert saver.best == losses[4]


@pytest.mark.parametrize("is_saver", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_watched_value_that_is_never_a_number_is_an_error(is_saver, value, tmp_path):
    traces = [Scripted(value, value), watcher_of(is_saver, tmp_path, "score", "min")(model := linear("torch"))]
    with pytest.raises(fs.SlicingError, match="no epoch was the best"):
        estimator_for(model, traces=traces).fit()


def test_a_metric_of_nan_is_an_error_but_a_class_that_never_occurs_is_not():
    def fit(prediction):
        data = fs.NumpyDataset({"y": np.zeros((2, 4, 1)), "p": np.full((2, 4, 1), prediction)})
        pipeline = fs.Pipeline(data, data, batch_size=2)
        return fs.Estimator(pipeline, fs.Network([]), 1, traces=fs.Dice("y", "p"), log_steps=None).fit("run")

    assert np.isnan(fit(0.0).history["eval"]["Dice"][1])
    with pytest.raises(fs.SlicingError, match="'Dice' was nan"):
        fit(np.nan)


@every_trainer
@pytest.mark.parametrize("mode", [None, "test"])
def test_a_network_that_cannot_update_is_refused_before_the_first_step(backend, mode):
    model = linear(backend)
    estimator = estimator_for(model, [fs.UpdateOp(model, "mse", mode=mode)] if mode else [])
    with pytest.raises(fs.SlicingError, match="would update no weight"):
        estimator.fit()
    assert estimator.system.global_step == 0


def test_an_update_in_evaluation_counts():
    estimator_for(model := linear("torch"), [fs.UpdateOp(model, "mse", mode="eval")]).fit()
    assert (weights_of(model) != weights_of(linear("torch"))).all()


def with_statistics(backend):
    if backend == "torch":
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    return keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()])


IDLE = {
    "another dataset": lambda backend: estimator_for(model := linear(backend), [fs.UpdateOp(model, "mse", ds_id="b")]),
    "a later epoch": lambda backend: estimator_for(
        model := linear(backend), [fs.EpochScheduler({3: fs.UpdateOp(model, "mse")})]
    ),
    "a later optimizer": lambda backend: estimator_for(linear(backend, fs.EpochScheduler({3: "sgd"}))),
    "only statistics change": lambda backend: estimator_for(
        fs.build(lambda: with_statistics(backend), "sgd"), [fs.LambdaOp(abs, "p", "size")]
    ),
}


@every_trainer
@pytest.mark.parametrize("name", IDLE)
def test_a_run_that_has_updated_nothing_is_an_error(backend, name):
    with pytest.raises(fs.SlicingError, match="took 4 steps, and updated no weight"):
        IDLE[name](backend).fit()


class Nudge(fs.Trace):
    """Trains by itself, once."""

    def on_epoch_end(self, data):
        model = self.system.network.models[0]
        if self.system.epoch_idx == 2 and isinstance(model, torch.nn.Module):
            model.bias.data += 1
        elif self.system.epoch_idx == 2:
            model.weights[1].assign_add(np.ones(2, "float32"))


@every_trainer
def test_a_trace_may_train_by_itself_and_the_finished_run_be_resumed(backend, tmp_path):
    for _ in range(2):
        estimator_for(model := linear(backend), [], traces=[Nudge(mode="train"), fs.RestoreWizard(tmp_path)]).fit()
        same(weights_of(model)[-2:], weights_of(linear(backend))[-2:] + 1)


def test_a_model_that_is_declared_frozen_may_feed_a_trace():
    for model, trainable in [(linear("torch"), False), (torch.nn.Linear(3, 2), True)]:
        (estimator := estimator_for(model, [], traces=Scripted(1, 2), trainable=trainable)).fit()
        assert estimator.system.global_step == 4
