import io
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.estimator import training_run
from tests.estimator.test_estimator import estimator_for
from tests.estimator.training_run import make_estimator
from tests.network.models import linear, weights_of
from tests.support import every_trainer, same

DATA = Path(__file__).parents[1] / "data"


@every_trainer
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(backend, tmp_path):
    unbroken = make_estimator(backend, tmp_path / "a", 6, seed=0)
    history = unbroken.fit("run").history
    # Each restart has another seed, so whatever the checkpoint does not hold would show.
    for seed, kill in enumerate([("piece", "22"), ("write", "2"), ("rename", "6")]):
        command = [sys.executable, training_run.__file__, backend, tmp_path / "b", "6", str(seed), *kill]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    resumed = make_estimator(backend, tmp_path / "b", 6, seed=9)
    assert resumed.fit("run").history["eval"] == history["eval"]
    same(weights_of(resumed.network.models[0]), weights_of(unbroken.network.models[0]))
    assert resumed.system.global_step == 18
    assert resumed.network.slicers[0].cuts == unbroken.network.slicers[0].cuts
    assert (tmp_path / "b" / "log.csv").read_text() == (tmp_path / "a" / "log.csv").read_text()


def test_load_state_then_fit_goes_on_and_keeps_the_new_configuration(tmp_path):
    np.random.seed(0)
    whole = estimator_for(linear("torch", "adam"), epochs=3)
    whole.fit()
    np.random.seed(0)
    first = estimator_for(linear("torch", "adam"), epochs=1)
    first.fit()
    first.system.save_state(tmp_path)
    second = estimator_for(linear("torch", "adam"), epochs=3)
    second.system.load_state(tmp_path)
    second.fit()
    same(weights_of(second.network.models[0]), weights_of(whole.network.models[0]))
    smaller = fs.ConcatSlicer(1, slice=("x", "y"), unslice=None)
    estimator_for(linear("torch", "adam"), slicers=[smaller, fs.MeanUnslicer("mse")]).system.load_state(tmp_path)
    assert smaller == fs.ConcatSlicer(1, slice=("x", "y"), unslice=None)


@every_trainer
def test_the_first_format_still_opens(backend, tmp_path):
    shutil.copy(DATA / f"checkpoint_v1_{backend}.zip", tmp_path / "checkpoint.zip")
    model = linear(backend, "adam")
    estimator = estimator_for(model, [fs.RestoreWizard(tmp_path)], epochs=1)
    loss = estimator.fit("run").history["eval"]["mse"][3]
    assert estimator.test().history["test"]["mse"] == {3: pytest.approx(loss)}
    assert np.abs(weights_of(model) - weights_of(linear(backend))).min() > 0
    steps = model.optimizer.iterations.numpy() if backend == "tf" else model.optimizer.state[model.bias]["step"]
    assert steps == 5


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint was unpickled",)


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, **change(members)}.items():
            archive.writestr(name, content)


def pickled(members):
    file = io.BytesIO()
    np.save(file, np.array([Trap()]))
    return {"0.npy": file.getvalue()}


def flip_a_weight_bit(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(b"NUMPY") + 128] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "damaged"),
        (flip_a_weight_bit, "damaged"),
        (lambda path: torch.save({"a": Trap()}, path), "not a checkpoint of fe_slicing"),
        (lambda path: rewritten(path, pickled), "damaged"),
        (
            lambda path: rewritten(
                path, lambda m: {"state.json": json.dumps({**json.loads(m["state.json"]), "version": 4})}
            ),
            "version 4",
        ),
        (lambda path: path.rename(path.with_name("model.pt")), "another program's checkpoint"),
        (
            lambda path: estimator_for(linear("torch", "adam", outputs=5)).system.save_state(path.parent),
            r"other models.*\(5, 3\)",
        ),
        (
            lambda path: estimator_for(linear("torch", "sgd")).system.save_state(path.parent),
            "SGD where this Network has Adam",
        ),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_and_left_alone(tmp_path, damage, message):
    estimator_for(linear("torch", "adam"), [fs.RestoreWizard(tmp_path)], epochs=1).fit()
    damage(tmp_path / "checkpoint.zip")
    files, model = {path: path.read_bytes() for path in tmp_path.iterdir()}, linear("torch", "adam")
    with pytest.raises(fs.SlicingError, match=message):
        estimator_for(model, [fs.RestoreWizard(tmp_path)]).fit()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    same(weights_of(model), weights_of(linear("torch")))
