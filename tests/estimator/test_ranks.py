"""Data-parallel training, on two real processes that torchrun starts."""

import csv
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.estimator import ranks_run
from tests.support import close, same
from tests.test_docs import ROOT, code_of

pytestmark = pytest.mark.xdist_group("ranks")


def torchrun(folder, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **variables}
    command += [f"--master-port={port}", *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def launch(folder, *jobs, **variables):
    """Each job's results by rank, or None if the run died."""
    done = torchrun(folder, ranks_run.__file__, folder, *jobs, **variables)
    if "KILL_AT" in variables:
        assert "SIGKILL" in done.stderr, done.stderr
        return None
    assert done.returncode == 0, done.stderr
    return {job: [pickle.loads((folder / f"{job}.{rank}.pickle").read_bytes()) for rank in (0, 1)] for job in jobs}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    return launch(folder, *ranks_run.EQUAL, *ranks_run.DOUBTFUL, *ranks_run.ALIKE, "seeded alike", "long")


@pytest.mark.parametrize("job", ranks_run.EQUAL)
def test_two_ranks_train_and_measure_as_one_process_does(results, job):
    (first, second), alone = results[job], ranks_run.outcome(job)
    same(first["weights"], second["weights"])
    np.testing.assert_allclose(first["weights"], alone["weights"], rtol=0, atol=1e-6)
    assert np.abs(alone["weights"][-3:] - ranks_run.weights(ranks_run.net())[-3:]).max() > 1e-3
    if job == "by hand":
        return
    assert first["history"] == second["history"]
    assert first["history"].keys() == alone["history"].keys()
    for key in (key for key in alone["history"] if (job, key) != ("loaders", "eval loss")):  # That goes by its batches.
        close(first["history"][key], alone["history"][key])
    for mode, ids in alone["ids"].items():
        assert sorted(first["ids"][mode] + second["ids"][mode]) == sorted(ids)
    assert (bool(first["printed"]), second["printed"]) == (True, "")


@pytest.mark.parametrize("job", [*ranks_run.ALIKE, "long"])
def test_ranks_that_differ_in_their_work_stay_equal(results, job):
    first, second = results[job]
    same(first["weights"], second["weights"])
    assert np.isfinite(first["weights"]).all()


def test_there_is_one_exchange_for_each_step(results):
    assert [own["exchanges"] for own in results["exchanges"]] == [[27] * 6] * 2


def test_a_sampler_is_told_the_epoch(results):
    assert [own["epochs"] for own in results["loaders"]] == [[2, 2]] * 2


def test_one_rank_stops_them_all_and_the_longest_loader_counts(results):
    assert [len(own["history"]["train loss"]) for own in results["stopped"]] == [4, 4]
    assert [len(own["ids"]["train"]) for own in results["loaders of other lengths"]] == [6, 18]


@pytest.mark.parametrize("kind", ["indexed", "loader"])
def test_ranks_that_are_seeded_alike_draw_apart(results, kind):
    first, second = results["seeded alike"]
    for name in ("python", "numpy", "torch", "held", "patches"):
        draws = first[f"{kind} {name}"] + second[f"{kind} {name}"]
        assert len(set(draws)) == len(draws) >= 8, name
    assert first[f"{kind} afterwards"] == second[f"{kind} afterwards"] == random.Random(0).random()


def test_ranks_that_are_seeded_alike_drop_out_apart(results):
    first, second = results["dropout"]
    assert len({*first["masks"], *second["masks"]}) == 8
    assert first["afterwards"] == second["afterwards"]


def test_ranks_in_groups_of_their_own_train_apart(results):
    assert [len(own["ids"]["train"]) for own in results["apart"]] == [22, 22]


def test_a_saved_file_is_whole_on_whichever_rank_saves_it(results):
    for own in results["saved by hand"]:
        same(own["loaded"], own["weights"])
        assert own["files"] == ["net.pt", "net_opt.pt"]


def test_a_trace_can_pool_its_totals(results):
    assert [own["history"]["eval count"] for own in results["pooled"]] == [[7], [7]]


@pytest.mark.parametrize(
    ("job", "message"),
    {
        "gathered alone": "SlicingError: system.gather was called only on the ranks [0]",
        "idle ranks": "SlicingWarning: batch_size counts the rows of all ranks",
        "not pooled": "SlicingError: Count gives 'count' another value on each rank",
        "not wrapped": "SlicingError: This process is one of several",
        "one loader for all": "SlicingWarning: The train data begins with the same batch on every rank",
        "other shards": "is from another job. The train data differs",
        "other rates": "SlicingError: The ranks differ in the checksum of the weights of net",
        "other lengths": "the length of the train data: rank 0 has 8, and rank 1 has 9",
        "other splits": "split with one seed",
        "other savers": "Give every rank the same Estimator",
        "one unwrapped": "plain is trained beside a model in DistributedDataParallel",
        "a part wrapped": "only a part of it",
        "static graph": "static_graph",
        "fully_shard": "FSDP and the like cannot be trained here",
        "FullyShardedDataParallel": "FSDP and the like cannot be trained here",
        "damaged": "damaged 0/checkpoint.zip is damaged",
    }.items(),
)
def test_what_would_go_wrong_is_said_on_every_rank(results, job, message):
    assert [message in own for own in results[job]] == [True, True], results[job]


def test_only_rank_0_writes_and_its_weights_load_without_the_wrapper(results, folder):
    assert not (folder / "rank 1").exists()
    names = {"state", "board", "record", "log.csv", "net_best_loss.pt", "net_epoch_3.pt", "net_epoch_4.pt"}
    assert {path.name for path in (folder / "rank 0").iterdir()} == names
    fs.load_model(model := ranks_run.net(5), folder / "rank 0/net_best_loss.pt")
    same(ranks_run.weights(model), results["long"][1]["weights"])


def test_a_run_that_is_killed_ends_as_an_unbroken_one(results, folder, tmp_path):
    launch(tmp_path, "long", KILL_AT="8")
    resumed = launch(tmp_path, "long", SEED="1")["long"]
    for ours, theirs in zip(resumed, results["long"], strict=True):
        same(ours["weights"], theirs["weights"])
        assert (ours["history"].pop("train resumed_after_epoch"), ours["history"]) == ([2], theirs["history"])
    for name in ("net_epoch_4.pt", "net_epoch_3.pt"):
        torch.testing.assert_close(*(torch.load(own / "rank 0" / name) for own in (tmp_path, folder)), rtol=0, atol=0)
    logs = [list(csv.reader((own / "rank 0/log.csv").read_text().splitlines())) for own in (tmp_path, folder)]
    assert logs[0] == logs[1]


def test_a_checkpoint_of_two_ranks_still_opens_in_one_process(tmp_path, monkeypatch):
    (tmp_path / "rank 0/state").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data/checkpoint_v2_ranks.zip", tmp_path / "rank 0/state/checkpoint.zip")
    best = fs.build(lambda: ranks_run.net(0, torch.nn.Dropout), None)  # The fixture lacks its run's best weights.
    fs.save_model(best, tmp_path / "rank 0", "net_best_loss")
    monkeypatch.setattr(ranks_run, "FOLDER", tmp_path, raising=False)
    history = ranks_run.outcome("long")["history"]
    assert (history["train resumed_after_epoch"], len(history["eval loss"])) == ([2], 4)


def test_the_manuals_script_runs_on_two_ranks(tmp_path):
    [code] = code_of(ROOT / "docs/distributed.md")
    (tmp_path / "train.py").write_text(f"{code}os._exit(0)\n")  # For the reason that ranks_run.py gives.
    done = torchrun(tmp_path, "train.py")
    assert (done.returncode, "SlicingWarning" in done.stderr) == (0, False), done.stderr
    assert done.stdout.count("eval: step 45") == 1
