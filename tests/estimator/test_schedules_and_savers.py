"""Learning rates, saved weights, TensorBoard, and the switches of `fit`."""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fe_slicing as fs
from tests.support import close, every_trainer, noise, same

DATA = {"x": noise(6, 1), "y": noise(6, 1, seed=1)}


def line(backend, optimizer="sgd", **options):
    if backend == "torch":
        model = fs.build(lambda: torch.nn.Linear(1, 1, bias=False), optimizer, model_name="line", **options)
        torch.nn.init.zeros_(model.weight)
        return model
    layers = [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    return fs.build(lambda: keras.Sequential(layers), optimizer, model_name="line", **options)


def weight(model):
    return fs.to_number(model.weight if isinstance(model, torch.nn.Module) else model.weights[0].value).item()


def estimator(model, traces, epochs=2, data=None, ops=None, **options):
    data = data or fs.NumpyDataset(DATA)
    ops = ops or [fs.ModelOp(model, "x", "p"), fs.MeanSquaredError(("p", "y"), "mse"), fs.UpdateOp(model, "mse")]
    return fs.Estimator(
        fs.Pipeline(data, data, batch_size=2), fs.Network(ops), epochs, traces=traces, **{"log_steps": None, **options}
    )


def descent(model, trace, **options):
    """The gradient is 1 at every step, so the weight ends at minus the sum of the rates."""
    ones = fs.NumpyDataset({"x": np.ones((6, 1), "float32")})
    options = {"data": ones, "ops": [fs.ModelOp(model, "x", "loss"), fs.UpdateOp(model, "loss")], **options}
    return estimator(model, trace, **options).fit("run").history["train"]


@pytest.mark.parametrize(
    ("options", "times", "rates"),
    [
        ({}, [1, 2, 4, 5, 8, 4_000_002], [0.8536, 0.5, 0, 0.8536, 0, 0.5]),
        ({"cycle_multiplier": 2}, [4, 8, 12, 20, 28, 29], [0, 0.5, 0, 0.5, 0, 0.9976]),
        ({"start": 4}, [1, 3, 4, 7], [1, 1, 0.8536, 0]),
        ({"start": 4, "warmup": True}, [1, 3, 5], [0.25, 0.75, 0.5]),
    ],
)
def test_cosine_decay(options, times, rates):
    close([fs.cosine_decay(time, 4, 1.0, 0, **options) for time in times], rates, 1e-4)
    assert fs.cosine_decay(10, 10, 0.1) == 1e-6


@every_trainer
@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_step_and_epoch_gets_its_rate(backend, is_mixed):
    model = line(backend, mixed_precision=is_mixed)
    history = descent(model, fs.LRScheduler(model, lambda step: step / 64), log_steps=2)
    assert (weight(model), history["line_lr"]) == (-21 / 64, {step: step / 64 for step in (1, 2, 4, 6)})
    model = line(backend, mixed_precision=is_mixed)
    descent(model, fs.LRScheduler(model, lambda epoch: epoch / 64))
    assert weight(model) == -9 / 64


@every_trainer
def test_a_schedule_follows_the_optimizer_and_keeps_to_its_dataset(backend):
    model = line(backend, fs.EpochScheduler({1: "sgd", 2: None, 3: "sgd"}))
    descent(model, fs.LRScheduler(model, lambda step: step), epochs=3)
    assert weight(model) == -(1 + 2 + 3 + 7 + 8 + 9)
    model, ones = line(backend), fs.NumpyDataset({"x": np.ones((2, 1), "float32")})
    descent(
        model,
        [fs.LRScheduler(model, lambda epoch: 1, "a"), fs.LRScheduler(model, lambda epoch: 10, "b")],
        data={"a": ones, "b": ones},
    )
    assert weight(model) == -22


def test_schedules_that_cannot_work():
    model = line("torch")
    for lr_fn in (lambda t: 1, lambda step, epoch: 1, 0.1, fs.cosine_decay):
        with pytest.raises(TypeError, match="named step or epoch"):
            fs.LRScheduler(model, lr_fn)
    with pytest.raises(fs.SlicingError, match="gave -1.0 for step 2"):
        descent(model, fs.LRScheduler(model, lambda step: 1 - step))
    with pytest.raises(fs.SlicingError, match="no optimizer"):
        fs.LRScheduler(line("torch", None), lambda step: 1)
    with pytest.raises(fs.SlicingError, match="cycle_length"):
        fs.cosine_decay(1, 0, 0.1)
    model = line("tf", lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)))
    with pytest.raises(fs.SlicingError, match="a schedule of its own"):
        descent(model, fs.LRScheduler(model, lambda step: 1))


def test_a_group_whose_rate_is_a_tensor_keeps_its_ratio():
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.5}]
    model = line("torch", lambda weights: torch.optim.SGD([{"params": weights}, *groups], torch.tensor(0.25)))
    descent(model, fs.LRScheduler(model, lambda step: 1))
    assert weight(model) == -3  # Six steps at half the scheduled rate.


@every_trainer
def test_a_saved_model_and_optimizer_train_on_alike(backend, tmp_path):
    def train(model):
        np.random.seed(0)
        estimator(model, []).fit()
        return weight(model)

    train(model := line(backend, "adam"))
    path = fs.save_model(model, tmp_path / "new", save_optimizer=True)
    fs.load_model(with_state := line(backend, "adam"), path, load_optimizer=True)
    fs.load_model(without := line(backend, "adam"), path)
    assert (
        weight(model) == weight(without) == weight(line(backend, weights_path=path) if backend == "tf" else with_state)
    )
    assert train(model) == train(with_state) != train(without)
    with pytest.raises(FileNotFoundError, match="save_optimizer=True"):
        fs.load_model(model, fs.save_model(model, tmp_path, "bare"), load_optimizer=True)
    with pytest.raises(FileNotFoundError, match="no file"):
        fs.load_model(model, tmp_path)


@pytest.mark.parametrize(("optimizer", "mixed"), [("adamax", False), ("adam", True)])
def test_the_state_of_another_keras_optimizer_is_refused(optimizer, mixed, tmp_path):
    path = fs.save_model(line("tf", "adam"), tmp_path, save_optimizer=True)
    with pytest.raises(fs.SlicingError, match=r"is from Adam, but the model has (Adamax|Adam with a loss scale)\."):
        fs.load_model(line("tf", optimizer, mixed_precision=mixed), path, load_optimizer=True)


def test_version_1_of_a_keras_optimizers_file_still_opens_and_a_later_one_is_refused(tmp_path):
    path = fs.save_model(model := line("tf", "adam"), tmp_path)
    shutil.copy(Path(__file__).parents[1] / "data/optimizer_v1.npz", beside := tmp_path / "line_opt.npz")
    fs.load_model(model, path, load_optimizer=True)
    assert int(model.current_optimizer.iterations) == 6
    np.savez(beside, version=2)
    with pytest.raises(fs.SlicingError, match="format version 2"):
        fs.load_model(model, path, load_optimizer=True)


@every_trainer
def test_a_saver_keeps_its_latest_files_across_a_resume(backend, tmp_path):
    (stranger := tmp_path / "line_epoch_1.txt").touch()
    for epochs in (4, 7):
        model = line(backend)
        traces = [fs.RestoreWizard(tmp_path / "state"), saver := fs.ModelSaver(model, tmp_path, 2, 2)]
        descent(model, traces, epochs=epochs)
    assert sorted(path.name.partition(".")[0] for path in tmp_path.glob("line*")) == [
        f"line_epoch_{n}" for n in (1, 4, 6)
    ]
    fs.load_model(model, saver.model_paths[-1])
    close(weight(model), -0.18)
    assert stranger.exists()
    with pytest.raises(fs.SlicingError, match="overwrite each other's"):
        descent(model, [saver, fs.ModelSaver(line(backend), tmp_path)])


def curves(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


class Crash(fs.Trace):
    def on_epoch_end(self, data):
        data.write_with_log("note", "text")
        if self.system.epoch_idx == 2 and self.inputs:
            raise ZeroDivisionError


def test_tensorboards_reader_sees_one_run_across_a_resume(tmp_path):
    def fit(crashes):
        model = line("torch")
        traces = [
            fs.TensorBoard(tmp_path, 2),
            fs.LRScheduler(model, lambda step: step / 64),
            fs.RestoreWizard(tmp_path / "state"),
        ]
        return estimator(model, [*traces, Crash("x" if crashes else None)], 3, log_steps=2).fit("run").history

    with pytest.raises(ZeroDivisionError):
        fit(True)
    history, train, held_out = fit(False), curves(tmp_path / "train"), curves(tmp_path / "eval")
    assert (set(train), set(held_out)) == ({"mse", "mse/epoch", "line_lr"}, {"mse"})
    for key in ("mse", "line_lr"):
        np.testing.assert_allclose(train[key], list(history["train"][key].items()), 1e-6)
    np.testing.assert_allclose(held_out["mse"], list(history["eval"]["mse"].items()), 1e-6)
    assert [step for step, _ in train["mse/epoch"]] == [3, 6, 9]


def test_tensorboard_loads_no_framework(tmp_path):
    code = """
import sys, numpy as np, fe_slicing as fs
pipeline, board = fs.Pipeline(fs.NumpyDataset({"x": np.ones(2)})), fs.TensorBoard(sys.argv[1], "epoch")
fs.Estimator(pipeline, fs.Network([]), 1, traces=board, monitor_names="x", log_steps=None).fit()
print({"tensorflow", "torch"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout == "set()\n"
    assert curves(tmp_path / "train") == {"x": [(2, 1)]}


def test_without_warmup_nothing_is_read_ahead_of_its_step():
    reads = []

    class Noting(fs.NumpyDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    estimator(line("torch"), [], 1, Noting(DATA)).fit(warmup=False)
    assert len(reads) == 12


def test_without_warmup_a_model_is_still_built_for_its_checkpoint(tmp_path):
    for epochs in (1, 2):
        model = fs.build(lambda: keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros"), "sgd")
        ops, ones = (
            [fs.ModelOp(model, "x", "loss"), fs.UpdateOp(model, "loss")],
            fs.NumpyDataset({"x": np.ones((2, 1))}),
        )
        estimator(model, fs.RestoreWizard(tmp_path), epochs, ones, ops).fit(warmup=False)
    close(weight(model), -0.02)


def test_eager_runs_a_step_on_values_and_trains_alike():
    def train(eager):
        np.random.seed(0)
        model, seen = line("tf"), []
        model.layers[-1].activation = lambda p: seen.append(tf.executing_eagerly()) or p
        ops = [
            fs.ModelOp(model, "x", "p"),
            fs.MeanSquaredError(("p", "y"), "mse"),
            fs.UpdateOp(model, "mse", merge_grad=2),
        ]
        estimator(model, [], ops=ops).fit(eager=eager)
        return weight(model), set(seen)

    (one, in_graph), (other, eagerly) = train(False), train(True)
    assert (in_graph, eagerly) == ({False}, {True})
    close(one, other)


@pytest.mark.parametrize(("backend", "expected"), [("torch", torch.device("cpu")), ("tf", None), ("np", None)])
def test_an_op_is_built_once_for_the_models_framework(backend, expected):
    class Offset(fs.TensorOp):
        def build(self, framework, device=None):
            calls.append((framework, device))
            self.offset = fs.to_tensor(np.ones(1, "float32"), framework)

        def forward(self, data, state):
            return data + self.offset

    class Other(fs.TensorOp):
        def build(self, input_shape):
            raise ZeroDivisionError

    calls, op = [], Offset("p", "q")
    ops = [
        fs.ModelOp(np.zeros_like if backend == "np" else line(backend), "x", "p"),
        fs.RepeatScheduler([op, op]),
        Other(),
    ]
    same(fs.Network(ops).transform(DATA, "eval")["q"], np.ones((6, 1), "float32"))
    assert calls == [(backend, expected)]


def test_a_tensorflow_strategy_is_refused():
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope():
        with pytest.raises(fs.SlicingError, match="tf.distribute strategy"):
            line("tf")
        model = line("tf", None)
    with pytest.raises(fs.SlicingError, match="tf.distribute strategy"):
        fs.build(lambda: model, "sgd")
