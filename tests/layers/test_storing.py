"""layerwise's `store` and `lazy`, its temporary files, and its memory."""

import gc
import os
import platform
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import torch
import zarr
from torch import nn

import fe_slicing as fs
from tests.layers.support import Module, passes_in, plan_of, randn, ready, small_net
from tests.support import Lazy, close, same

either_norm = pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
any_budget = pytest.mark.parametrize("memory", ["2GB", "400kB", "70kB"])


def with_two_outputs(norm=nn.BatchNorm2d):
    return ready(
        Module(lambda x, net, head: {"fine": (y := net(x)), "coarse": head(y)}, small_net(norm), nn.Conv2d(3, 2, 3, 2))
    )


@any_budget
@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_store_writes_the_calls_result(tmp_path, name, memory):
    model, x = small_net(nn.InstanceNorm2d), randn(2, 1, 60, 90)
    run = fs.layerwise(model, finish=lambda scores: scores.argmax(1, True).byte())
    same(run.store(tmp_path / name, x, memory=memory)[...], model(x).argmax(1, True).byte())
    assert os.listdir(tmp_path) == [name]


@any_budget
def test_several_outputs_go_to_paths_and_arrays(tmp_path, memory):
    model, x = with_two_outputs(), randn(1, 1, 60, 90)
    out = {"fine": np.zeros((1, 3, 60, 90), "float32"), "coarse": tmp_path / "coarse.zarr"}
    result = fs.layerwise(model, memory=memory).store(out, x)
    assert result["fine"] is out["fine"]
    for key, expected in model(x).items():
        close(result[key][...], expected, 1e-6)


def test_store_loses_nothing_of_the_callers(tmp_path):
    run, x = fs.layerwise(small_net(), memory="200kB"), randn(1, 1, 60, 50).numpy()
    source = zarr.create_array(tmp_path / "x.zarr", data=x)
    first = run.store(path := tmp_path / "out.zarr", source)[...]
    for message, call in {
        "written over the input": lambda: run.store(tmp_path / "x.zarr", source, overwrite=True),
        "Pass overwrite=True": lambda: run.store(path, x),
        "holds other values": lambda: run.store(path, -x, resume=True),
        "the plan differs": lambda: fs.sliced(abs, fs.ConcatSlicer(1)).store(path, x, resume=True),
        r"has shape \(1, 3, 60, 50\)": lambda: run.store(np.zeros((1, 3, 60, 51)), x),
        r"The outputs are \[0\]": lambda: run.store({"scores": path}, x),
    }.items():
        with pytest.raises(fs.SlicingError, match=message):
            call()
    same(run.store(path, x, resume=True)[...], first)
    same(source[...], x)
    fs.sliced(abs, fs.ConcatSlicer(1)).store(path, x, overwrite=True)
    with pytest.raises(fs.SlicingError, match="made by a sliced function"):
        run.store(path, x, resume=True)
    same(run.store(path, x, overwrite=True)[...], first)
    assert sorted(os.listdir(tmp_path)) == ["out.zarr", "x.zarr"]


KILLED = """
import os, signal, sys, numpy as np, torch, fe_slicing as fs
from fe_slicing.layers._executor import Executor
from tests.layers.support import small_net
torch.manual_seed(0)
folder, left, read = sys.argv[1], [int(sys.argv[2])], Executor._read
def counted(*args):
    left[0] -= 1
    return read(*args) if left[0] else os.kill(os.getpid(), signal.SIGKILL)
Executor._read = counted
run = fs.layerwise(small_net(torch.nn.InstanceNorm2d), memory="200kB")
run.store(f"{folder}/out.zarr", np.load(f"{folder}/x.npy"), resume=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_store_starts_again_and_leaves_no_temporary_files(tmp_path, monkeypatch):
    from fe_slicing.layers._executor import Executor

    model, x, reads, read = small_net(nn.InstanceNorm2d), randn(1, 1, 200, 40), [], Executor._read
    np.save(tmp_path / "x.npy", x.numpy())
    (temporary := tmp_path / "temporary").mkdir()
    assert plan_of(model, x, memory="200kB").in_files
    monkeypatch.setattr(Executor, "_read", lambda *args: reads.append(0) or read(*args))
    run = fs.layerwise(model, memory="200kB")
    run.store(np.zeros((1, 3, 200, 40)), x)
    for count in (len(reads) // 2, len(reads) - 5):
        job = [sys.executable, "-c", KILLED, str(tmp_path), str(count)]
        assert subprocess.run(job, env={**os.environ, "TMPDIR": str(temporary)}).returncode == -signal.SIGKILL
        assert not (tmp_path / "out.zarr").exists()
        assert not [path for path in temporary.rglob("*") if path.is_file()]
    with pytest.raises(fs.SlicingError, match="unfinished job"):
        run.store(tmp_path / "out.zarr", x)
    close(run.store(tmp_path / "out.zarr", x, resume=True)[...], model(x), 1e-9)
    assert sorted(os.listdir(tmp_path)) == ["out.zarr", "temporary", "x.npy"]


@pytest.fixture
def files(monkeypatch):
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(make()) or made[-1])
    return made


def test_temporary_files_are_closed_after_an_error_and_with_a_lazy_result(files):
    def failing(scores):
        return scores if scores.shape[-1] == 2 else 1 / 0

    model, x = small_net(nn.InstanceNorm2d), randn(1, 1, 200, 40)
    with pytest.raises(ZeroDivisionError) as held:
        fs.layerwise(model, memory="200kB", finish=failing)(x)
    assert held and files and all(file.closed for file in files)
    result = fs.layerwise(model, memory="200kB").lazy(x)
    result[0, 0, 5]
    assert not all(file.closed for file in files)
    del result
    gc.collect()
    assert all(file.closed for file in files)


def test_a_lack_of_disk_is_refused_at_the_start(tmp_path, monkeypatch):
    run, x = fs.layerwise(small_net(nn.InstanceNorm2d), memory="200kB"), Lazy(randn(1, 1, 200, 40).numpy())
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=10**5))
    for call in (run, run.lazy, lambda x: run.store(tmp_path / "out.zarr", x)):
        with pytest.raises(fs.SlicingError, match="temporary files.*Set TMPDIR"):
            call(x)
    assert max(x.reads) == 1 and not os.listdir(tmp_path)


def test_a_huge_lazy_input_is_planned_without_making_it():
    x = np.broadcast_to(np.float64(1), (1, 1, 300_000, 200_000))
    result = fs.layerwise(model := small_net(), memory="50MB").lazy(Lazy(x))
    assert result.shape == (1, 3, 300_000, 200_000)
    close(result[..., -10:, -10:], model(torch.ones(1, 1, 40, 40).double())[..., -10:, -10:], 1e-9)


@any_budget
@either_norm
def test_lazy_results_answer_any_index(norm, memory):
    model, x, rng = with_two_outputs(norm), randn(2, 1, 60, 90), random.Random(0)
    results, expected = fs.layerwise(model, memory=memory).lazy(x), fs.to_number(model(x))

    def part(length):
        start = rng.randrange(length)
        return rng.choice([slice(None), start, slice(start, rng.randint(start, length), rng.choice([1, 1, 3]))])

    for key in rng.choices(list(results), k=25):
        index = tuple(map(part, results[key].shape))
        close(results[key][index], expected[key][index], 1e-9)
    with ThreadPoolExecutor(3) as pool:
        close(np.stack(list(pool.map(lambda row: results["fine"][:, :, row], range(60))), 2), expected["fine"], 1e-9)
    close(dask.array.from_array(results["coarse"], results["coarse"].chunks).compute(), expected["coarse"], 1e-9)


def test_stages_read_in_order_compute_each_row_once():
    first, second, x = (
        small_net(),
        ready(nn.Sequential(nn.Conv2d(3, 8, 5, padding=2), nn.GroupNorm(2, 8))),
        randn(1, 1, 400, 30),
    )
    stage = fs.layerwise(first, memory="400kB")
    source = Lazy(x.numpy())
    close(fs.layerwise(second, memory="400kB")(stage.lazy(source)), second(first(x)), 1e-9)
    assert sum(source.reads) == x.numel() + 1
    source = Lazy(x.numpy())
    windows = fs.sliced(np.tanh, fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.5), memory="100kB")
    close(windows(stage.lazy(source)), first(x).tanh(), 1e-9)
    assert sum(source.reads) < 1.1 * x.numel()


def test_a_wide_picture_is_cut_into_columns_and_a_deep_network_into_passes():
    deep = ready(nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=4, dilation=4) for _ in range(8))))
    x = randn(1, 4, 150, 150)
    [one] = passes_in(plan_of(deep, x, memory="700kB"))
    several = passes_in(plan_of(deep, x, memory="100kB"))
    assert one.layout.repeat == 1 and len(several) > 1
    assert 1 < max(step.layout.repeat for step in several) <= 1.5
    close(fs.layerwise(deep, memory="100kB")(x), deep(x), 1e-9)


MEASURED = """
import sys, numpy as np, torch, zarr, fe_slicing as fs
from benchmarks.measure import extra_megabytes
from tests.layers.support import small_net
folder, norm = sys.argv[1:]
run = fs.layerwise(small_net(getattr(torch.nn, norm), 16).float(), memory="60MB")
for n, shape in enumerate([(600, 500), (600, 500), (6000, 500), (1200, 2500)]):
    x = zarr.create_array(f"{folder}/x{n}.zarr", data=np.random.rand(1, 1, *shape).astype("f"), chunks=(1, 1, 256, 256))
    print(extra_megabytes(lambda: run.store(f"{folder}/out{n}.zarr", x)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
@pytest.mark.parametrize("norm", ["BatchNorm2d", "InstanceNorm2d"])
def test_memory_holds_at_ten_times_the_length_and_for_a_wide_picture(tmp_path, norm):
    """The first run loads torch.export. The longest input's whole call takes over 1 GB."""
    _, *used = map(float, subprocess.check_output([sys.executable, "-c", MEASURED, str(tmp_path), norm]).split())
    assert max(used) < 1.2 * 60
