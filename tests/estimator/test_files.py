"""A run replaces its own files, and keeps those of every other run."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import fe_slicing as fs
from tests.estimator.test_estimator import Scripted, estimator_for
from tests.estimator.test_safety import RUNS
from tests.estimator.test_safety import estimator_for as estimator_of_fixture
from tests.network.models import linear, sgd, weights_of
from tests.support import every_trainer, same


class Killed(Exception):
    pass


class Notes(fs.Trace):
    """Notes the weights after each epoch. It can end the run when the savers have written, and the wizard has not."""

    def __init__(self, dies_in=None):
        super().__init__(mode="train")
        self.weights, self.dies_in = {}, lambda: dies_in

    def _after_epoch(self):
        self.weights[self.system.epoch_idx] = weights_of(self.system.network.models[0])
        if self.system.epoch_idx == self.dies_in():
            raise Killed


def run(folder, scores, wizard=None, backend="torch", rate=0.1, dies_in=None, frequency=1, allows=False, **options):
    model, notes = linear(backend, sgd(backend, rate), model_name="net"), Notes(dies_in)
    traces = [
        Scripted(),
        saver := fs.BestModelSaver(model, folder, "score", "max", **options),
        fs.ModelSaver(model, folder, max_to_keep=2),
        fs.CSVLogger(folder / "log.csv"),
        fs.Traceability(folder),
        notes,
        fs.RestoreWizard(wizard, frequency) if wizard else None,
    ]
    traces[0].on_epoch_end = lambda data: data.write_with_log("score", scores[notes.system.epoch_idx - 1])
    estimator_for(model, traces, epochs=len(scores), log_steps=None).fit(allow_changes=allows)
    return model, saver, notes.weights


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def loaded(path):
    return weights_of(linear("torch", weights_path=path))


@every_trainer
def test_later_runs_keep_every_file_of_the_earlier_ones(backend, tmp_path):
    kept = {}
    for rate in (0.1, 0.2, 0.3):
        model, saver, _ = run(tmp_path, [1, 2, 3], backend=backend, rate=rate)
        now = contents(tmp_path)
        assert now.pop("log.csv").startswith(kept.pop("log.csv", b""))
        assert set(kept.values()) <= set(now.values())
        same(weights_of(linear(backend, weights_path=saver.model_path)), weights_of(model))
        kept = contents(tmp_path)
    stems = ["net_best_score", "net_epoch_2", "net_epoch_3", "traceability"]
    expected = {"log", *(stem + end for stem in stems for end in ("", "_earlier_1", "_earlier_2"))}
    assert {name.partition(".")[0] for name in kept} == expected


@pytest.mark.parametrize(("dies_in", "frequency"), [(1, 1), (3, 1), (3, 4)])
def test_a_run_that_is_killed_after_saving_leaves_no_copies(dies_in, frequency, tmp_path):
    run(tmp_path / "whole", [1, 2, 3, 4])
    for _ in range(2):
        with pytest.raises(Killed):
            run(tmp_path / "broken", [1, 2, 3, 4], tmp_path / "state", dies_in=dies_in, frequency=frequency)
    for _ in range(2):
        run(tmp_path / "broken", [1, 2, 3, 4], tmp_path / "state", frequency=frequency)
    assert contents(tmp_path / "broken").keys() == contents(tmp_path / "whole").keys()
    assert len((tmp_path / "broken/log.csv").read_text().splitlines()) == 9


def test_a_best_that_is_newer_than_the_checkpoint_is_not_replaced_by_a_worse_one(tmp_path):
    with pytest.raises(Killed):
        run(tmp_path / "out", [1, 9], tmp_path / "state", dies_in=2)
    best = loaded(tmp_path / "out/net_best_score.pt")
    model, _, _ = run(tmp_path / "out", [1, 2, 3], tmp_path / "state", load_best_final=True)
    same(weights_of(model), best)


def test_a_resumed_run_finds_its_best_after_another_run_has_used_the_folder(tmp_path):
    out = tmp_path / "out"
    _, _, weights = run(out, [5, 1], tmp_path / "state")
    run(out, [7, 8], rate=0.2)
    others = contents(out)
    model, saver, _ = run(out, [5, 1, 2, 2], tmp_path / "state", load_best_final=True)
    same(weights_of(model), weights[1])
    assert Path(saver.model_path).name == "net_best_score_earlier_1.pt"
    model, saver, _ = run(out, [5, 1, 2, 2, 6], tmp_path / "state")
    same(loaded(out / "net_best_score.pt"), weights_of(model))
    assert set(others.values()) <= set(contents(out).values())


def test_a_resumed_run_whose_best_is_gone_says_so_or_saves_the_next_best(tmp_path):
    run(tmp_path / "out", [5, 1], tmp_path / "state")
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(fs.SlicingError, match="cannot load the best weights"):
        run(tmp_path / "out", [5, 1], tmp_path / "state", load_best_final=True)
    with pytest.raises(fs.SlicingError, match="with score 5, were in .*gone.*allow_changes"):
        run(tmp_path / "out", [5, 1, 2, 3, 1], tmp_path / "state")
    _, saver, weights = run(tmp_path / "out", [5, 1, 2, 3, 1], tmp_path / "state", allows=True)
    assert saver.best == 3
    same(loaded(saver.model_path), weights[4])


def test_a_resumed_saver_that_watches_something_else_starts_afresh(tmp_path):
    for epochs, way in [(2, "min"), (3, "max")]:
        saver = fs.BestModelSaver(model := linear("torch", model_name="net"), tmp_path / "out", "score", way)
        traces = [saver, Scripted(9, 9, 1), fs.RestoreWizard(tmp_path / "state")]
        estimator_for(model, traces, epochs=epochs).fit()
    assert (saver.best, sorted(contents(tmp_path / "out"))) == (1, ["net_best_score.pt", "net_best_score_earlier_1.pt"])


@every_trainer
def test_an_optimizer_stays_with_its_weights(backend, tmp_path):
    estimator_for(model := linear(backend, "adam", model_name="net"), log_steps=None).fit()
    path = fs.save_model(model, tmp_path, "net_best_mse", save_optimizer=True)
    estimator_for(other := linear(backend, "adam", model_name="net"), [fs.BestModelSaver(other, tmp_path)]).fit()
    with pytest.raises(FileNotFoundError, match="save_optimizer=True"):
        fs.load_model(other, path, load_optimizer=True)
    fs.load_model(other, path.replace("_mse", "_mse_earlier_1"), load_optimizer=True)
    same(weights_of(other), weights_of(model))
    fs.save_model(model, tmp_path, "last", save_optimizer=True)
    with pytest.raises(FileNotFoundError, match="save_optimizer=True"):
        fs.load_model(model, fs.save_model(model, tmp_path, "last"), load_optimizer=True)
    assert len(list(tmp_path.glob("last_earlier_1_opt.*"))) == 1


def test_save_state_keeps_another_runs_checkpoint(tmp_path):
    for epochs in (1, 2):
        (estimator := estimator_for(linear("torch"), epochs=epochs)).fit()
        estimator.system.save_state(tmp_path)
        estimator.system.save_state(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.zip", "checkpoint_earlier_1.zip"]
    estimator.system.load_state(tmp_path / "checkpoint_earlier_1.zip")
    assert estimator.system.epoch_idx == 1


def test_resuming_the_second_format_replaces_its_checkpoint(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/checkpoint_v2_torch.zip", tmp_path / "checkpoint.zip")
    options = RUNS["step schedule"]()
    estimator = estimator_of_fixture(options["model"], 4, [*options["traces"], fs.RestoreWizard(tmp_path)])
    assert list(estimator.fit("run").history["train"]["resumed_after_epoch"].values()) == [2]
    assert os.listdir(tmp_path) == ["checkpoint.zip"]


def test_a_new_run_does_not_hide_an_earlier_ones_curves(tmp_path):
    for _ in range(2):
        estimator_for(linear("torch"), [fs.TensorBoard(tmp_path)], epochs=1).fit()
    folders = sorted(str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("events.*"))
    assert folders == ["earlier_1/eval", "earlier_1/train", "eval", "train"]


def test_a_list_of_written_files_from_the_future_is_refused_and_a_damaged_one_is_not(tmp_path):
    run(tmp_path / "out", [1], tmp_path / "state")
    (listing := tmp_path / "state/written_files.json").write_text('{"version": 2}')
    with pytest.raises(fs.SlicingError, match="format version 2"):
        run(tmp_path / "out", [1, 2], tmp_path / "state")
    listing.write_text("{")
    run(tmp_path / "out", [1, 2], tmp_path / "state")
    # Only the last record is newer than the checkpoint, which knows the other files.
    assert {path.stem for path in tmp_path.rglob("*earlier*")} == {"traceability_earlier_1"}


@pytest.mark.skipif(os.name != "posix", reason="Only POSIX can sync a folder.")
def test_a_folder_is_synced_after_each_rename(tmp_path, monkeypatch):
    unsynced, renamed, replace, fsync = set(), set(), os.replace, os.fsync

    def noting_replace(source, target):
        replace(source, target)
        unsynced.add(Path(target).parent.stat().st_ino)
        renamed.add(Path(target))

    def noting_fsync(descriptor):
        fsync(descriptor)
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            unsynced.discard(status.st_ino)
        else:
            assert not unsynced

    monkeypatch.setattr(os, "replace", noting_replace)
    monkeypatch.setattr(os, "fsync", noting_fsync)
    run(tmp_path / "out", [1, 2])
    model, _, _ = run(tmp_path / "out", [1, 2], tmp_path / "state", rate=0.2)
    fs.save_model(model, tmp_path / "by hand", save_optimizer=True)
    assert not unsynced
    assert {path for path in tmp_path.rglob("*") if path.is_file()} <= renamed


DATA = fs.NumpyDataset({"x": np.ones(2)})


def estimator(epochs=1, **options):
    return fs.Estimator(fs.Pipeline(DATA, batch_size=1), fs.Network([]), epochs, log_steps=None, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: estimator(10**12), "limit of 1,000,000"),
        (lambda: estimator(train_steps_per_epoch=10**30), "limit of 1,000,000,000"),
        (lambda: estimator(eval_steps_per_epoch=10**12), "limit of 1,000,000,000"),
        (lambda: estimator(eval_log_steps=range(10**12)), "limit of 1,000,000"),
        (lambda: fs.Pipeline(DATA, num_process=10**5), "limit of 512"),
        (lambda: fs.Pipeline(DATA, batch_size=10**30), "above the limit"),
        (lambda: fs.Pipeline(DATA).get_results(num_steps=10**30), "above the limit"),
        (lambda: fs.Pipeline(DATA).get_results(epoch=-1), "at least 1"),
        (
            lambda: fs.Pipeline(fs.NumpyDataset({"x": np.broadcast_to(0, 10**13)})).get_results(),
            "limit of 1,000,000,000",
        ),
        (lambda: fs.EarlyStopping(min_delta=np.inf), "must be finite"),
        (lambda: fs.EarlyStopping(baseline=np.nan), "is NaN"),
        (lambda: fs.Dice("y", "p", np.nan), "must be finite"),
        (lambda: fs.BestModelSaver(linear("torch"), "out", weights_name="a" * 999), "limit is 200 bytes"),
        (lambda: fs.ModelSaver(linear("torch"), "a" * 999), "limit is 255 bytes"),
        (lambda: fs.save_model(linear("torch"), __file__), "it is a file"),
        (lambda: fs.RestoreWizard(Path(__file__, "state")), "it is a file"),
        (lambda: fs.CSVLogger(Path(__file__).parent), "Name a file"),
    ],
)
def test_absurd_arguments_are_refused_at_once(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        make()


def test_the_most_epochs_need_no_look_at_each():
    class Counting(fs.RepeatScheduler):
        epochs = frozenset()

        def get_current_value(self, epoch):
            self.epochs |= {epoch}
            return super().get_current_value(epoch)

    stop = fs.EarlyStopping("x", compare="min", mode="train")
    estimator(10**6, traces=[stop, scheduler := Counting([None] * 3), fs.EpochScheduler({500: None})]).fit()
    assert scheduler.epochs == {1, 2, 3, 500, 501, 502}
