"""Instance ids in `store`: block by block, on a cluster, and across a kill."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fe_slicing as fs
from fe_slicing.config._arguments import parse_memory
from fe_slicing.store._file_sink import FileWriter
from tests.merge.scenes import blobs, label, label_each
from tests.merge.test_boxes import tilings
from tests.merge.test_instances import EXACT, MASK, MASKS, TILES, watershed
from tests.slicer.public_windows import Listed
from tests.store.test_cluster import client  # noqa: F401
from tests.store.test_results import smallest_budget
from tests.store.test_resume import both_formats, contents
from tests.support import Lazy, Recorder, same

LARGER = blobs((96, 96), share=0.5)
JOB = """
import sys, numpy as np, fe_slicing as fs
from scipy import ndimage
def model(x):
    print(flush=True)
    return ndimage.label(x)[0]
tiled = fs.sliced(model, [fs.HaloSlicer((8, 8), 1), fs.InstanceUnslicer(threshold=0)])
tiled.store(sys.argv[1], np.load(sys.argv[2]), resume=True)
"""


def check_stored(tiled, x):
    """In the smallest blocks, in middling ones, and in one."""
    out = np.empty_like(expected := tiled(x))
    smallest = smallest_budget(tiled, out, Lazy(x))
    for memory in (smallest, 2 * parse_memory(smallest), "1GB"):
        out[...] = 77
        same(tiled.store(out, Lazy(x), memory=memory), expected)


@given(tilings(), st.integers(0, 999), st.sampled_from([0, 0.1, 0.5]), st.sampled_from([0, 0.5]))
def test_stored_ids_equal_those_in_memory(tiling, seed, share, threshold):
    check_stored(fs.sliced(label, [tiling[1], fs.InstanceUnslicer(threshold=threshold)]), blobs(tiling[0], seed, share))


def test_objects_that_the_pieces_disagree_on():
    mask = np.kron(blobs((20, 24), share=0.6), np.ones((8, 8), bool))
    check_stored(fs.sliced(watershed, [fs.HaloSlicer((32, 32), 6), fs.InstanceUnslicer()]), mask)


@pytest.mark.parametrize(
    ("slicer", "model"),
    [
        (fs.HaloSlicer((-1, 8, 8), 1), label_each),
        (fs.ConcatSlicer(1), label_each),
        (fs.NestedSlicer(fs.ConcatSlicer(2), fs.HaloSlicer((-1, 8, 8), 1)), label_each),
        (fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((9, 9), 8)), label),
        (fs.NestedSlicer(fs.HaloSlicer((-1, 16, 16), 1), fs.HaloSlicer((-1, 8, 8), 1)), label_each),
    ],
)
def test_batches_and_nestings(slicer, model):
    tiled = fs.sliced(model, [slicer, fs.InstanceUnslicer(threshold=0, batch_axes=0)])
    same(tiled(MASKS), label_each(MASKS))
    check_stored(tiled, MASKS)


def test_channels_first_that_the_model_drops():
    check_stored(fs.sliced(lambda x: label(x[0]), [fs.HaloSlicer((-1, 8, 8), 1), EXACT]), MASKS)


def test_beside_another_output(tmp_path):
    tiled = fs.sliced(lambda x: {"ids": label(x), "gaps": ~x}, [TILES, fs.InstanceUnslicer("ids", threshold=0)])
    result = tiled.store({"ids": tmp_path / "ids.zarr", "gaps": tmp_path / "gaps.npy"}, LARGER)
    same(result["ids"][...], label(LARGER))
    same(np.array(result["gaps"]), ~LARGER)


def test_on_a_cluster(client, tmp_path):  # noqa: F811
    tiled = fs.sliced(lambda x: ndimage.label(x)[0], [TILES, EXACT])
    own = zarr.create_array(tmp_path / "own.zarr", shape=LARGER.shape, dtype="uint16", chunks=(16, 24))
    same(tiled.store(tmp_path / "out.zarr", LARGER, client=client)[...], label(LARGER))
    same(tiled.store(own, LARGER, client=client)[...], label(LARGER).astype("uint16"))


@both_formats
def test_kills_at_random_moments(tmp_path, name):
    unbroken, resumed, rng, out = Recorder(label), Recorder(label), random.Random(0), tmp_path / "killed" / name
    fs.sliced(unbroken, [TILES, EXACT]).store(tmp_path / name, LARGER)
    np.save(tmp_path / "mask.npy", LARGER)
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", JOB, out, tmp_path / "mask.npy"], stdout=subprocess.PIPE) as job:
            for _ in range(rng.randrange(40, 110)):
                job.stdout.readline()
            time.sleep(rng.random() / 100)
            job.kill()
    same(np.array(fs.sliced(resumed, [TILES, EXACT]).store(out, LARGER, resume=True)[...]), label(LARGER))
    assert contents(out) == contents(tmp_path / name)
    assert len(resumed.calls) < len(unbroken.calls)
    assert os.listdir(out.parent) == [name]


def interrupted_while_writing(out, monkeypatch):
    real, room = FileWriter.write, iter(range(5))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(FileWriter, "write", lambda *arguments: (next(room), real(*arguments)))
        fs.sliced(label, [TILES, EXACT]).store(out, LARGER)
    return out.with_name(f"{out.name}.partial") / "drafts"


@both_formats
@pytest.mark.parametrize("damage", ["none", "lost", "cut short", "a wrong byte"])
def test_a_resume_runs_the_model_only_for_drafts_that_are_damaged(tmp_path, monkeypatch, name, damage):
    draft, resumed = interrupted_while_writing(tmp_path / name, monkeypatch) / "2.npz", Recorder(label)
    raw = draft.read_bytes()
    at = raw.index(b"ids.npy") + 170
    changed = {"cut short": raw[:at], "a wrong byte": raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]}
    draft.unlink() if damage == "lost" else draft.write_bytes(changed.get(damage, raw))
    same(np.array(fs.sliced(resumed, [TILES, EXACT]).store(tmp_path / name, LARGER, resume=True)[...]), label(LARGER))
    assert len(resumed.calls) <= 13 if damage == "none" else 13 < len(resumed.calls) < 50  # The checks take 13.


def test_a_resume_with_another_model_or_other_data_is_refused(tmp_path, monkeypatch):
    interrupted_while_writing(out := tmp_path / "out.npy", monkeypatch)
    edited = LARGER.copy()
    edited[-1, -1] ^= True  # Its block has a draft, and is not written yet.
    for _ in ("unfinished", "finished"):
        with pytest.raises(fs.SlicingError, match="come out differently"):
            fs.sliced(lambda x: label(~x), [TILES, EXACT]).store(out, LARGER, resume=True)
        with pytest.raises(fs.SlicingError, match="holds other values"):
            fs.sliced(label, [TILES, EXACT]).store(out, edited, resume=True)
        same(np.array(fs.sliced(label, [TILES, EXACT]).store(out, LARGER, resume=True)), label(LARGER))


def test_an_overwrite_takes_no_draft_of_the_job_before(tmp_path, monkeypatch):
    interrupted_while_writing(out := tmp_path / "out.npy", monkeypatch)
    same(np.array(fs.sliced(label, [TILES, EXACT]).store(out, ~LARGER, overwrite=True)), label(~LARGER))


def test_the_first_format_of_drafts_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "drafts_v1", tmp_path, dirs_exist_ok=True)
    mask, model = np.array([1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0]), Recorder(label)
    tiled = fs.sliced(model, [fs.HaloSlicer((4,), 1), EXACT])  # The fixture has three of its four blocks.
    same(np.array(tiled.store(tmp_path / "out.npy", mask, resume=True)), label(mask))
    assert len(model.calls) < 10


def test_a_draft_from_the_future_is_refused_and_kept(tmp_path, monkeypatch):
    np.savez(draft := interrupted_while_writing(tmp_path / "out.npy", monkeypatch) / "0.npz", version=2)
    with pytest.raises(fs.SlicingError, match="has version 2"):
        fs.sliced(label, [TILES, EXACT]).store(tmp_path / "out.npy", LARGER, resume=True)
    assert np.load(draft)["version"] == 2


def test_a_model_that_does_not_repeat_itself_is_refused():
    calls, out = itertools.count(), np.empty(MASK.shape, "int32")
    tiled = fs.sliced(lambda x: label(x ^ (next(calls) % 7 == 0)), [TILES, EXACT])
    with pytest.raises(fs.SlicingError, match="Make the model deterministic"):  # This budget has tiles run again.
        tiled.store(out, MASK, memory=smallest_budget(tiled, out, MASK))


def test_an_array_that_cannot_hold_the_ids_is_refused():
    with pytest.raises(fs.SlicingError, match="uint8 array cannot hold"):
        fs.sliced(label, [TILES, EXACT]).store(np.zeros((40, 40), "uint8"), np.indices((40, 40)).sum(0) % 2)


def regrow_interned_strings():
    """pathlib interns names. Python rebuilds its table of those now and then, which would count as our memory."""
    tracemalloc.start()
    for number in range(3_000_000):
        sys.intern(f"name {number}")
        if tracemalloc.get_traced_memory()[1] > 100_000:
            break
    tracemalloc.stop()


@pytest.mark.parametrize("slicer", [fs.HaloSlicer((128, 128), 8), fs.SlidingSlicer((128, 128), overlap=0.5)])
def test_memory_stays_within_the_budget_and_a_table(tmp_path, slicer):
    mask = np.kron(blobs((128, 128), share=0.2), np.ones((16, 16), bool))
    tiled = fs.sliced(label, [slicer, EXACT])
    tiled.store(tmp_path / "imports.npy", mask[:300, :300])
    regrow_interned_strings()
    tracemalloc.start()
    try:
        ids = tiled.store(tmp_path / "out.npy", Lazy(mask), memory="3MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    same(np.array(ids), label(mask))
    assert peak < 3e6 + 1000 * ids.max() < ids.nbytes / 4


class Serials(fs.Merger):
    """A plugin that numbers the cells that are not 0, through all blocks."""

    fills_block = renumbers = True

    def __init__(self, context):
        [self.block], self.context = context.block, context
        self.marks = np.zeros(context.shape, bool)

    def add(self, index, value):
        self.marks[self.context.plan.piece(index).window] = value

    def result(self):
        return np.cumsum(self.marks[self.block]) * self.marks[self.block]

    def table(self):
        return {"count": self.marks[self.block].sum(keepdims=True)}

    def renumber(self, tables):
        stops = np.cumsum([table["count"][0] for table in tables])
        return [np.r_[0, start + 1 : stop + 1] for start, stop in itertools.pairwise([0, *stops])]


class SerialSlicer(fs.Slicer):
    def _plan(self, context):
        return Listed([[(at, min(at + 5, context.shape[0]))] for at in range(0, context.shape[0], 5)])

    def _merger(self, context):
        return Serials(context)


def test_a_plugin_can_renumber():
    marks = blobs((43,))
    same(fs.sliced(np.copy, SerialSlicer())(marks), np.cumsum(marks) * marks)
    check_stored(fs.sliced(np.copy, SerialSlicer()), marks)
    assert fs.check_slicer(SerialSlicer(), marks, backends="np", round_trip=False) is None
