"""The GPU benchmark, on the CPU, so that no device time goes on a typo."""

import multiprocessing
import os
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from benchmarks.gpu_measure import Job, first_call, measure

FAKE_JOBS = """
import os
import time

is_spoiled = False

def start(options):
    return "no device"

def run(options, name, place, seconds):
    global is_spoiled
    if name == "crashes":
        os._exit(7)
    if name == "hangs":
        time.sleep(1000)
    if name in ("raises", "spoils"):
        is_spoiled = name == "spoils"
        raise ValueError("a | typo\\nand more")
    return [os.getpid(), seconds, *["-"] * 9], name != "disagrees"

def clear(options):
    if is_spoiled:
        raise RuntimeError("spoiled")
"""


def table(text):
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return [dict(zip(rows[0], cells, strict=True)) for cells in rows[2:]]


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}  # On busy cores, threads wait for each other at every tiny call.
    return subprocess.run(line, cwd=Path(__file__).parents[1], env=alone, capture_output=True, text=True)


def test_every_job_runs_and_agrees_at_toy_sizes():
    done = command("--toy", "--device", "cpu", "--seconds", "3000")  # So that a busy machine loses no row.
    assert done.returncode == 0, done.stdout + done.stderr
    assert "SlicingWarning" not in done.stderr
    rows = table(done.stdout)
    expected = [(name, place) for name, places in gpu.SHARES.items() for place in places]
    assert [(row["job"], row["input"]) for row in rows] == expected
    assert expected[0] == ("segresnet-105", "host")
    for row in rows:
        for column in ("model alone, s", "peer, s", "ours, s", "ours / peer", "ours / model", "rounds"):
            assert float(row[column]) > 0, row
        assert row["agreement"].startswith("error ") or row["agreement"].endswith("% of labels"), row
        assert row["peer, GiB"] == row["ours, GiB"] == "-"


def test_a_failed_job_costs_only_its_own_row(tmp_path, monkeypatch, capfd):
    (tmp_path / "fake_gpu_jobs.py").write_text(FAKE_JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    names = ["first", "raises", "second", "spoils", "third", "crashes", "hangs", "disagrees", "last"]
    shares = {name: {"host": 1 if name == "hangs" else 50} for name in names}
    before, start = multiprocessing.active_children(), time.monotonic()
    failed = gpu.run_all("fake_gpu_jobs", shares, Namespace(seconds=100))
    assert time.monotonic() - start < 100
    assert set(multiprocessing.active_children()) <= set(before)
    assert failed == [f"{name} (host)" for name in ("raises", "spoils", "crashes", "hangs", "disagrees")]

    out, err = capfd.readouterr()
    said = {row["job"]: row["model alone, s"] for row in table(out)}
    assert list(said) == names
    assert said["raises"] == said["spoils"] == "FAILED: ValueError: a / typo"
    assert said["crashes"] == "FAILED: the process ended with status 7"
    assert said["hangs"].startswith("FAILED: killed after")
    assert "Traceback" in err and "and more" in err
    assert said["first"] == said["second"] != said["third"] != said["last"]  # Which process ran them.
    seconds = {row["job"]: row["peer"] for row in table(out)}
    assert float(seconds["first"]) < 13 < float(seconds["last"])  # Unused time has passed on.


@pytest.mark.parametrize(("arguments", "message"), [(["typo"], "Unknown job"), (["--seconds", "0.01"], "killed after")])
def test_a_run_that_cannot_start_says_why(arguments, message):
    done = command(*arguments, "--toy", "--device", "cpu")
    assert done.returncode != 0
    assert message in done.stderr


def measured(peer, ours, seconds=100):
    cells, passed = measure(Job("tiny", list, "peer", peer, ours), "cpu", time.monotonic() + seconds)
    return dict(zip(gpu.COLUMNS[2:], cells, strict=True)), passed


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([1, 2], [1, 3]), ([1.0, 2.0], [1.0, 2.1]), ([1.0, torch.nan], [1.0, 2.0]), ([1.0], [1.0, 1.0]), ([1, 1], [1, 1])],
)
def test_results_that_differ_or_show_nothing_fail(ours, theirs):
    row, passed = measured(lambda: torch.tensor(theirs), lambda: torch.tensor(ours))
    assert not passed
    assert row["agreement"].startswith("FAILED")


def test_ours_is_reported_if_only_the_peer_runs_out_of_memory():
    def too_big():
        raise torch.OutOfMemoryError

    row, passed = measured(too_big, lambda: torch.ones(2))
    assert passed
    assert row["ours, s"] > 0
    assert (row["peer, s"], row["peer, GiB"], row["agreement"]) == ("-", "out of memory", "not checked")
    with pytest.raises(torch.OutOfMemoryError):
        measured(lambda: torch.ones(2), too_big)


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 0), (1000, 7)])
def test_rounds_adapt_to_the_time_left(seconds, rounds):
    row, passed = measured(lambda: torch.ones(2), lambda: torch.ones(2), seconds)
    assert passed
    assert row["rounds"] == rounds
    assert row["ours / model"] > 0


def test_device_memory_is_the_rise_of_the_peak(monkeypatch):
    figures = {"memory_allocated": 1, "max_memory_allocated": 3, "memory_reserved": 2, "max_memory_reserved": 5}
    for name, gibibytes in (figures | {"synchronize": 0, "reset_peak_memory_stats": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda gibibytes=gibibytes: gibibytes * 2**30)
    assert first_call(list, "cuda", None)[2] == "2.00 (3.00 reserved)"
    assert first_call(list, "cuda", lambda: 2**29)[2] == "at most 2.50"
