"""A checkpoint is resumed by the job that wrote it, and by no other."""

import os
import shutil
from functools import partial
from pathlib import Path

import keras
import monai
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import fe_slicing as fs
from tests.network.models import linear, sgd, weights_of
from tests.support import Lazy, every_trainer, noise, same

X, Y = noise(12, 3), noise(12, 2, seed=1)


def arrays(x=X, y=Y, **more):
    return fs.NumpyDataset({"x": x, "y": y, **more})


def listed(x=X, y=Y):
    return [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]


def mse():
    return fs.MeanSquaredError(("p", "y"), "loss")


def job(
    folder, epochs=2, data=None, held_out=None, loss=None, model=None, size=4, ops=(), traces=(), steps=None, **more
):
    model = model or linear("torch")
    losses = loss if isinstance(loss, list) else [loss or mse()]
    network = fs.Network([fs.ModelOp(model, "x", "p"), *losses, fs.UpdateOp(model, losses[-1].outputs[0])], **more)
    pipeline = fs.Pipeline(arrays() if data is None else data, held_out, batch_size=size, ops=ops)
    traces = [*traces, *([fs.RestoreWizard(folder)] if folder else [])]
    return fs.Estimator(pipeline, network, epochs, steps, traces=traces, log_steps=None)


def edited(array, row=7):
    array = array.copy()
    array[row, 0] += 0.5
    return array


class Indexed:
    def __init__(self, y=Y, length=12, jitter=int):
        self.y, self.length, self.jitter, self.reads = y, length, jitter, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return {"x": X[index % 12] + self.jitter(), "y": self.y[index % 12]}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def tf_data(y=Y):
    return tf.data.Dataset.from_tensor_slices({"x": X, "y": y}).shuffle(12).batch(4)


def monais(y):
    steps = [monai.transforms.EnsureTyped(("x", "y")), monai.transforms.RandGaussianNoised("y", 0.5)]
    return monai.data.Dataset(listed(y=y), monai.transforms.Compose(steps))


def unseedable():
    return np.random.default_rng().random()


def own_loss(fn):
    return fs.LambdaOp(fn, ("p", "y"), "loss")


def scaled(weight):
    return own_loss(lambda p, y: weight * ((p - y) ** 2).mean())


class Power(fs.TensorOp):
    def __init__(self, power, device="cpu"):
        super().__init__(("p", "y"), "loss")
        self.power = power

    def forward(self, data, state):
        return ((data[0] - data[1]).abs() ** self.power).mean()


def deep(activation):
    return fs.build(lambda: nn.Sequential(nn.Linear(3, 3), activation(), nn.Linear(3, 2)), "sgd")


def dense(activation):
    return fs.build(lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, activation)]), "sgd")


def entropy(**options):
    return {
        "data": arrays(y=np.arange(12) % 2),
        "loss": fs.CrossEntropy(("p", "y"), "loss", from_logits=True, **options),
    }


MANY_X, MANY_Y = noise(3000, 3), noise(3000, 2, seed=1)
ORDER = np.random.default_rng(0).permutation(3000)

# Each takes 0 for the first run and 1 for the second.
OTHER = {
    "one cell": lambda n: {"data": arrays(y=[Y, edited(Y)][n])},
    "one cell of many": lambda n: {"data": arrays([MANY_X, edited(MANY_X, 1234)][n], MANY_Y), "steps": 3},
    "labels moved": lambda n: {"data": arrays(y=np.roll(Y, n, 0))},
    "more samples": lambda n: {"data": arrays(X[: 8 + n], Y[: 8 + n])},
    "another split": lambda n: {"data": arrays().split(0.7, seed=n)},
    "tensors": lambda n: {"data": arrays(torch.tensor(X) + n)},
    "a list": lambda n: {"data": listed(y=[Y, edited(Y)][n])},
    "lazy": lambda n: {"data": arrays(Lazy([X, edited(X)][n]))},
    "too large to read": lambda n: {"data": Indexed(Y + n, 10**6), "steps": 3},
    "under random transforms": lambda n: {"data": Indexed(Y + n, jitter=unseedable)},
    "MONAI": lambda n: {"data": monais(Y + n)},
    "a loader": lambda n: {"data": DataLoader(Indexed(Y + n), 4, shuffle=True), "size": None},
    "another fold": lambda n: {
        "data": DataLoader(arrays(), 4, sampler=SubsetRandomSampler(range(n, 8 + n))),
        "size": None,
    },
    "a stream": lambda n: {"data": Stream(partial(listed, y=Y + n))},
    "tf.data": lambda n: {"data": tf_data(Y + n), "size": None, "model": linear("tf")},
    "a second dataset": lambda n: {"data": {name: arrays() for name in "ab"[: 1 + n]}},
    "an epoch that is over": lambda n: {"data": fs.EpochScheduler({1: arrays(), 2: arrays(y=Y + n)})},
    "evaluation": lambda n: {"held_out": arrays(y=Y + n)},
    "a Pipeline's op": lambda n: {"ops": [fs.LambdaOp(np.negative, "y", "y")] * n},
    "another loss": lambda n: {"loss": [mse(), own_loss(nn.L1Loss())][n]},
    "another of torch's losses": lambda n: {"loss": own_loss([nn.MSELoss(), nn.L1Loss()][n])},
    "its reduction": lambda n: {"loss": own_loss(nn.MSELoss(reduction=["mean", "sum"][n]))},
    "its code": lambda n: {"loss": own_loss([lambda p, y: (p - y).mean(), lambda p, y: (p + y).mean()][n])},
    "its closure": lambda n: {"loss": scaled(1 + n)},
    "an op's argument": lambda n: {"loss": Power(1 + n)},
    "class weights": lambda n: entropy(class_weights={n: 3}),
    "a torch layer": lambda n: {"model": deep([nn.ReLU, nn.Tanh][n])},
    "a Keras activation": lambda n: {"model": dense(["relu", "tanh"][n])},
    "the rate": lambda n: {"model": linear("torch", sgd("torch", 0.1 + n))},
}


@pytest.mark.parametrize("name", OTHER)
def test_another_job_is_refused_and_nothing_changes(name, tmp_path):
    job(tmp_path, **OTHER[name](0)).fit()
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for epochs in (2, 3):
        estimator = job(tmp_path, epochs, **OTHER[name](1))
        before = weights_of(estimator.network.models[0])
        with pytest.raises(fs.SlicingError, match=r"from another job.*fit\(allow_changes=True\)"):
            estimator.fit()
        same(weights_of(estimator.network.models[0]), before)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert job(tmp_path, 3, **OTHER[name](0)).fit("run").history["train"]["resumed_after_epoch"]


class Annealing(fs.Trace):
    weight = 1.0

    def on_epoch_end(self, data):
        Annealing.weight /= 2
        self.system.network.ops[1].fn.weight = Annealing.weight


class Weighted:
    def __init__(self):
        self.weight = Annealing.weight

    def __call__(self, p, y):
        return self.weight * ((p - y) ** 2).mean()


def shared_iterator():
    samples = iter(listed() * 3)
    return Stream(lambda: samples)


def shuffled():
    order = np.random.default_rng().permutation(12)
    return listed(X[order], Y[order])


SAME = {
    "rounding": lambda n: {"data": arrays(np.nextafter(X, X + n))},
    "another dtype": lambda n: {"data": arrays((X.astype("float64") / 3).astype(["float64", "float32"][n]))},
    "another order": lambda n: {"data": arrays(np.roll(X, n, 0), np.roll(Y, n, 0))},
    "many in another order": lambda n: {
        "data": arrays(*(own[ORDER] if n else own for own in (MANY_X, MANY_Y))),
        "steps": 3,
    },
    "NaN in a key that nothing reads": lambda n: {"data": arrays(note=np.full(12, [1, np.nan][n]))},
    "moved files": lambda n: {
        "data": fs.NumpyDataset({"x": [f"/disk{n}/{row}" for row in range(12)], "y": Y}),
        "ops": fs.LambdaOp(lambda path: X[int(os.path.basename(path))], "x", "x"),
    },
    "a list for arrays": lambda n: {"data": [arrays(), listed()][n]},
    "a loader for arrays": lambda n: {"data": [arrays(), DataLoader(arrays(), 4, shuffle=True)][n]},
    "a global generator": lambda n: {"data": Indexed(jitter=np.random.rand)},
    "a held generator": lambda n: {"data": Indexed(jitter=np.random.default_rng().random)},
    "an unseedable generator": lambda n: {"data": Indexed(jitter=unseedable)},
    "a rare transform": lambda n: {"data": Indexed(jitter=lambda: unseedable() < 0.2)},
    "a random op": lambda n: {"ops": fs.LambdaOp(lambda x: x + torch.rand(3).numpy(), "x", "x")},
    "a stream that shuffles": lambda n: {"data": Stream(shuffled)},
    "a stream that never starts over": lambda n: {"data": shared_iterator(), "steps": 3},
    "tf.data": lambda n: {"data": tf_data(), "size": None, "model": linear("tf")},
    "batches": lambda n: {"size": 4 - n},
    "pieces": lambda n: {"slicers": [fs.ConcatSlicer(3 - n, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")]},
    "a later epoch": lambda n: {"data": fs.EpochScheduler({1: arrays(), 3: arrays(y=Y + n)})},
    "evaluation added": lambda n: {"held_out": [None, arrays()][n]},
    "a measure added": lambda n: {"loss": [*[fs.LambdaOp(torch.mean, "p", "level")] * n, mse()]},
    "a renamed loss": lambda n: {"loss": fs.MeanSquaredError(("p", "y"), ["loss", "mse"][n])},
    "renamed variables": lambda n: {"loss": own_loss([lambda p, y: (p - y).mean(), lambda a, b: (a - b).mean()][n])},
    "another device": lambda n: {"loss": Power(2, ["cpu", "cpu:0"][n])},
    "an annealed weight": lambda n: {"loss": own_loss(Weighted()), "traces": [Annealing()]},
    "a schedule added": lambda n: {
        "model": (model := linear("torch")),
        "traces": [fs.LRScheduler(model, lambda epoch: 0.01)] * n,
    },
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_job_is_resumed(name, tmp_path):
    job(tmp_path, **SAME[name](0)).fit()
    estimator = job(tmp_path, 3, **SAME[name](1))
    assert list(estimator.fit("run").history["train"]["resumed_after_epoch"].values()) == [2]
    assert estimator.system.epoch_idx == 3


def test_little_of_a_large_dataset_is_read(tmp_path):
    job(tmp_path, data=(data := Indexed(length=10**6)), steps=1).fit()
    assert data.reads == 4 + 2 * 32 + 2 * 4  # The check before the first step, two passes, and two steps.


@every_trainer
def test_reading_the_data_leaves_the_draws_as_they_were(backend, tmp_path):
    def trained(folder):
        np.random.seed(0)
        rng, model = np.random.default_rng(0), linear(backend)
        job(folder, data=Indexed(jitter=lambda: np.random.rand() + rng.random()), model=model).fit()
        return weights_of(model)

    same(trained(tmp_path), trained(None))


def test_allow_changes_goes_on_and_the_new_job_is_then_the_checkpoints(tmp_path):
    job(tmp_path).fit()
    (estimator := job(tmp_path, 3, arrays(y=-Y))).fit(allow_changes=True)
    assert estimator.system.global_step == 9
    job(tmp_path, 4, arrays(y=-Y)).fit()
    with pytest.raises(fs.SlicingError, match="another job"):
        job(tmp_path, 5).fit()


def test_a_checkpoint_that_is_loaded_by_hand_is_compared_by_fit_and_not_by_test(tmp_path):
    (first := job(None)).fit()
    first.system.save_state(tmp_path)
    second = job(None, 3, arrays(y=-Y))
    second.pipeline.data["test"] = arrays()
    second.system.load_state(tmp_path)
    assert second.test("run").history["test"]["loss"]
    with pytest.raises(fs.SlicingError, match="that was loaded is from another job"):
        second.fit()


def test_a_run_that_diverged_in_its_first_epoch_starts_afresh_with_a_lower_rate(tmp_path):
    with pytest.raises(fs.SlicingError, match="no longer finite"):
        job(tmp_path, model=linear("torch", sgd("torch", 1e30))).fit()
    job(tmp_path, model=(model := linear("torch"))).fit()
    assert model.optimizer.param_groups[0]["lr"] == 0.1
    assert os.listdir(tmp_path) == ["checkpoint.zip"]


def test_the_third_format_still_opens_and_knows_its_job_and_its_files(tmp_path):
    def run(folder, **options):
        saver = fs.BestModelSaver(model := linear("torch", model_name="net"), folder)
        return job(folder, 3, held_out=arrays(), model=model, traces=[saver], **options).fit("run").history

    shutil.copytree(Path(__file__).parents[1] / "data/checkpoint_v3", folder := tmp_path / "run")
    with pytest.raises(fs.SlicingError, match="train data differs"):
        run(folder, data=arrays(y=edited(Y)))
    with pytest.raises(fs.SlicingError, match="trained through MeanSquaredError"):
        run(folder, loss=Power(2))
    assert list(run(folder)["train"]["resumed_after_epoch"].values()) == [1]
    assert sorted(os.listdir(folder)) == ["checkpoint.zip", "net_best_loss.pt", "written_files.json"]


class Warming(fs.Trace):
    def __init__(self, rate, ramp=(1.0,)):
        super().__init__(mode="train")
        self.half, self.ramp, self.epochs, self.token = rate / 2, torch.tensor(ramp), 0, os.urandom(8).hex()

    def on_epoch_end(self, data):
        self.epochs += 1


def test_new_arguments_of_an_own_trace_take_effect_and_its_state_goes_on(tmp_path):
    job(tmp_path, 1, traces=[first := Warming(2)]).fit()
    job(tmp_path, 2, traces=[alike := Warming(2)]).fit()
    assert (alike.epochs, alike.token) == (2, first.token)
    job(tmp_path, 3, traces=[other := Warming(6)]).fit()
    assert (other.epochs, other.half, other.token) == (3, 3, first.token)
    job(tmp_path, 4, traces=[last := Warming(6, (2.0,))]).fit()
    assert (last.epochs, last.half, last.ramp.item()) == (4, 3, 2)


def test_a_changed_op_that_is_allowed_runs_with_its_new_setting(tmp_path):
    class Scale(fs.TensorOp):
        def __init__(self, factor):
            super().__init__("loss", "scaled")
            self.factor = factor

        def forward(self, data, state):
            return data * self.factor

    job(tmp_path, 1, loss=[mse(), Scale(1.0)]).fit()
    job(tmp_path, 1, model=(before := linear("torch")), loss=[mse(), Scale(1.0)]).fit()
    job(tmp_path, 2, model=(after := linear("torch")), loss=[mse(), Scale(0.0)]).fit(allow_changes=True)
    same(weights_of(after), weights_of(before))


def test_a_run_that_stopped_early_goes_on_with_more_patience(tmp_path):
    def last_epoch(patience, **options):
        stop = [] if patience is None else [fs.EarlyStopping(min_delta=1e6, patience=patience)]
        (run := job(tmp_path, 9, held_out=arrays(), traces=stop)).fit(**options)
        return run.system.epoch_idx

    assert [last_epoch(1), last_epoch(1), last_epoch(1, allow_changes=True)] == [2, 2, 2]
    assert [last_epoch(3), last_epoch(None)] == [4, 9]


def test_a_run_that_an_own_trace_stopped_goes_on_only_when_that_is_allowed(tmp_path):
    class Stop(fs.Trace):
        def on_epoch_end(self, data):
            self.system.stop_training = True

    for traces, allows, expected in (([Stop()], False, 1), ([], False, 1), ([], True, 3)):
        (run := job(tmp_path, 3, traces=traces)).fit(allow_changes=allows)
        assert run.system.epoch_idx == expected


@every_trainer
def test_a_scheduler_may_set_another_rate_whatever_the_optimizer_was_made_with(backend, tmp_path):
    job(tmp_path, 1, model=(first := linear(backend, sgd(backend, 0.1)))).fit()
    second = linear(backend, sgd(backend, 0.01))
    job(tmp_path, 2, model=second, traces=[fs.LRScheduler(second, lambda epoch: 0)]).fit()
    same(weights_of(second), weights_of(first))
