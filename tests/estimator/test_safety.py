"""A run that diverges keeps its checkpoint, and one that is resumed goes on as if it had never stopped."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.ao import quantization
from torch.utils import data as loading

import fe_slicing as fs
from tests.network.models import linear, weights_of
from tests.support import close, every_trainer, noise, same

DATA = fs.NumpyDataset({"x": noise(8, 3), "y": noise(8, 2, seed=1)})


def estimator_for(model, epochs, traces=(), spoil=(), source=DATA, middle=(), **options):
    ops = [fs.ModelOp(model, "x", "p"), fs.MeanSquaredError(("p", "y"), "mse"), *middle, fs.UpdateOp(model, "mse")]
    pipeline = fs.Pipeline(source, DATA, batch_size=4, ops=spoil)
    return fs.Estimator(pipeline, fs.Network(ops), epochs, traces=traces, log_steps=None, **options)


def from_epoch_3(fn, key):
    return [fs.EpochScheduler({3: fs.LambdaOp(fn, key, key, mode="train")})]


NAN_DATA = from_epoch_3(lambda x: x * np.nan, "x")


@every_trainer
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spoil": NAN_DATA}, "'mse' became nan at step 5, in epoch 3, and .* no longer finite"),
        ({"middle": from_epoch_3(lambda loss: loss + np.nan, "mse")}, "'mse' became nan at step 5.*any step"),
        (
            {"middle": from_epoch_3(lambda e: (e - e) ** 0.5, "mse"), "train_steps_per_epoch": 1},
            "gradient was not finite",
        ),
    ],
)
def test_a_run_that_diverges_stops_and_keeps_its_checkpoint(backend, tmp_path, options, message):
    with pytest.raises(fs.SlicingError, match=message):
        estimator_for(linear(backend), 4, fs.RestoreWizard(tmp_path), **options).fit()
    resumed = estimator_for(model := linear(backend), 4)
    resumed.system.load_state(tmp_path)
    assert resumed.system.epoch_idx == 2
    assert np.isfinite(weights_of(model)).all()


@every_trainer
def test_a_step_that_the_loss_scaler_skips_is_no_error_until_all_are(backend):
    model = linear(backend, mixed_precision=True)
    estimator_for(model, 4, spoil=NAN_DATA).fit()
    assert np.isfinite(weights_of(model)).all()
    with pytest.raises(fs.SlicingError, match="no loss scale has cured"):
        estimator_for(model, 3, spoil=NAN_DATA, train_steps_per_epoch=30).fit()


def test_a_batch_with_no_target_trains_nothing_and_logs_nan():
    def fit(*targets):
        model, batches = linear("torch"), [{"x": noise(2, 3), "y": torch.tensor(y)} for y in targets]
        loss = fs.LambdaOp(torch.nn.CrossEntropyLoss(), ("p", "y"), "e")
        network = fs.Network([fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "e")])
        estimator = fs.Estimator(fs.Pipeline(loading.DataLoader(batches, None)), network, 2, log_steps=1)
        return estimator.fit("run").history["train"]["e"], weights_of(model)

    losses, weights = fit([-100, -100], [0, 1])
    assert np.isnan(list(losses.values())).tolist() == [True, False, True, False]
    same(weights, fit([0, 1])[1])


def test_a_trace_that_stops_on_nan_ends_the_run_quietly_and_unsaved(tmp_path):
    class Stop(fs.Trace):
        def on_batch_end(self, data):
            self.system.stop_training = bool(data["mse"].isnan())

    estimator_for(linear("torch"), 4, [Stop("mse", mode="train"), fs.RestoreWizard(tmp_path)], NAN_DATA).fit()
    estimator_for(model := linear("torch"), 4).system.load_state(tmp_path)
    assert np.isfinite(weights_of(model)).all()


class Schedule(fs.Trace):
    def __init__(self, model, make, is_late=False):
        super().__init__(mode="train")
        self.make = lambda: [make(model.current_optimizer)]
        self.schedulers = None if is_late else self.make()

    def on_begin(self, data):
        self.schedulers = self.schedulers or self.make()

    def on_batch_end(self, data):
        self.schedulers[0].step()


class Jitter(fs.NumpyOp):
    def __init__(self):
        super().__init__("x", "x", mode="train")
        self.rng = np.random.default_rng(0)

    def forward(self, data, state):
        return data + self.rng.normal(size=3)


def scheduled(make, is_late=False):
    return lambda: {"model": (model := linear("torch")), "traces": [Schedule(model, make, is_late)]}


def sampled():
    sampler = loading.RandomSampler(DATA, generator=torch.Generator().manual_seed(0))
    return {
        "model": linear("torch"),
        "source": loading.DataLoader(DATA, batch_sampler=loading.BatchSampler(sampler, 4, False)),
    }


def quantized():
    torch.manual_seed(0)
    model = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(3, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return {"model": fs.build(lambda: quantization.prepare_qat(model), "sgd")}


def with_a_weight_outside():
    gain = torch.nn.Parameter(torch.ones(()))
    model = linear("torch", lambda weights: torch.optim.Adam([*weights, gain], 0.1))
    return {"model": model, "middle": [fs.LambdaOp(lambda loss: loss * gain**2 - gain, "mse", "mse")]}


SCHEDULERS = torch.optim.lr_scheduler
RUNS = {
    "step schedule": scheduled(lambda optimizer: SCHEDULERS.MultiStepLR(optimizer, [3, 5, 6], 0.3)),
    "one cycle": scheduled(lambda optimizer: SCHEDULERS.OneCycleLR(optimizer, 0.3, total_steps=9)),
    "schedule made on begin": scheduled(lambda optimizer: SCHEDULERS.LambdaLR(optimizer, lambda n: 0.7**n), True),
    "batch sampler": sampled,
    "generator in an op": lambda: {"model": linear("torch"), "spoil": [Jitter()]},
    "quantization": quantized,
    "weight outside": with_a_weight_outside,
}


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_as_an_unbroken_one(name, by_hand, tmp_path):
    def run(epochs, folder, resumes=False):
        np.random.seed(0)
        options = RUNS[name]()
        wizard = [] if by_hand and resumes else [fs.RestoreWizard(folder)]
        estimator = estimator_for(epochs=epochs, **{**options, "traces": [*options.get("traces", ()), *wizard]})
        if not wizard:
            estimator.system.load_state(folder)
        estimator.fit()
        return weights_of(options["model"])

    run(2, tmp_path / "broken")
    same(run(4, tmp_path / "broken", True), run(4, tmp_path / "whole"))


def test_a_scheduler_that_is_made_too_late_to_be_restored_is_refused(tmp_path):
    class Late(Schedule):
        on_epoch_begin, on_begin = Schedule.on_begin, fs.Trace.on_begin

    def run(epochs, **options):
        traces = [Late(model := linear("torch"), SCHEDULERS.ConstantLR, True), fs.RestoreWizard(tmp_path)]
        return estimator_for(model, epochs, traces).fit("run", **options).history["eval"]["mse"]

    assert run(1) == run(1)
    with pytest.raises(fs.SlicingError, match=r"Late 0.schedulers.0.*on_begin"):
        run(2)
    assert len(run(2, allow_changes=True)) == 2


def test_what_a_trace_makes_anew_each_epoch_needs_no_restoring(tmp_path):
    class Fresh(fs.Trace):
        def on_epoch_begin(self, data):
            self.rng = np.random.default_rng(self.system.epoch_idx)

    for epochs in (2, 3):
        (estimator := estimator_for(linear("torch"), epochs, [Fresh(), fs.RestoreWizard(tmp_path)])).fit()
    assert estimator.system.global_step == 6


def test_the_second_format_still_opens(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data" / "checkpoint_v2_torch.zip", tmp_path / "checkpoint.zip")
    options = RUNS["step schedule"]()
    estimator_for(epochs=4, **options).system.load_state(tmp_path)
    assert options["traces"][0].schedulers[0].last_epoch == 4
    close(np.array(options["model"].current_optimizer.param_groups[0]["lr"]), np.array(0.03))


def test_eval_log_steps_can_name_no_step(capsys):
    pipeline = fs.Pipeline(DATA, DATA, batch_size=4)
    fs.Estimator(pipeline, fs.Network([]), 1, eval_log_steps=[-1]).fit()
    assert "eval: batch" not in capsys.readouterr().out


def test_a_worker_that_dies_gets_a_clear_error():
    parent = os.getpid()
    die = fs.LambdaOp(lambda x: x if os.getpid() == parent else os._exit(1), "x", "x")
    estimator = fs.Estimator(fs.Pipeline(DATA, batch_size=4, ops=die, num_process=1), fs.Network([]), 1, log_steps=None)
    with pytest.raises(fs.SlicingError, match="worker of the Pipeline died.*num_process=0"):
        estimator.fit()


def test_a_log_with_a_long_cell_can_be_added_to(tmp_path):
    class Note(fs.Trace):
        def on_epoch_end(self, data):
            data.write_with_log("note", "a" * 200_000)

    limit = csv.field_size_limit()
    for _ in range(2):
        traces = [Note(outputs="note"), fs.CSVLogger(tmp_path / "log.csv")]
        fs.Estimator(fs.Pipeline(DATA, batch_size=4), fs.Network([]), 1, traces=traces, log_steps=None).fit()
    assert (tmp_path / "log.csv").read_text().count("a" * 200_000) == 2
    assert csv.field_size_limit() == limit


def test_a_piece_of_no_weight_that_is_nan_at_every_step_does_not_spoil_training():
    def fit(rows):
        model, batch = linear("torch"), {"x": noise(4, 3)[:rows], "y": torch.tensor([0, 1, -100, -100])[:rows]}
        ops = [
            fs.ModelOp(model, "x", "p"),
            fs.LambdaOp(torch.nn.CrossEntropyLoss(), ("p", "y"), "e"),
            fs.LambdaOp(lambda y: (y >= 0).sum(), "y", "n"),
            fs.UpdateOp(model, "e", merge_grad="batch", weight="n"),
        ]
        network = fs.Network(ops, slicers=[fs.ConcatSlicer(2, slice=("x", "y"), unslice=None), fs.MeanUnslicer("e")])
        fs.Estimator(fs.Pipeline(loading.DataLoader([batch], None)), network, 2, log_steps=None).fit()
        return weights_of(model)

    close(fit(4), fit(2))
