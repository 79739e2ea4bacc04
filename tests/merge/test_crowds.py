"""Thousands of boxes in a piece, which overlap each other."""

import tracemalloc

import numpy as np
import pytest

import fe_slicing as fs
from fe_slicing.merge.objects import _matching, _trees
from tests.support import same


def corners(kind, count, rank, rng):
    """In cells of the whole input, which has 224 on each axis."""
    if kind == "scattered":
        return np.hstack(np.sort(rng.uniform(0, 224, (2, count, rank)), 0))
    if kind == "small":
        return np.hstack([low := rng.uniform(0, 200, (count, rank)), low + rng.uniform(2, 24, low.shape)])
    return np.repeat([[100.0, 120.0]], rank, 1) + rng.uniform(0, 3 * (kind == "piled"), (count, 2 * rank))


def merged(kind, count, rank=2, classes=1, seed=0, **options):
    """Each piece finds boxes of its own. Along an axis, two windows share the cells 96 to 128."""
    rng = np.random.default_rng(seed)

    def model(piece, at):
        boxes = (corners(kind, count, rank, rng) - np.tile(at[0], 2)).clip(-1, 129)
        boxes = boxes[(boxes[:, rank:] > boxes[:, :rank] + 1).all(1)]
        return np.column_stack([boxes, rng.random(len(boxes)), rng.integers(classes, size=len(boxes))])

    slicers = [fs.SlidingSlicer((128,) * rank, overlap=0.25), fs.BoxUnslicer(format="ijij", **options)]
    return fs.sliced(model, slicers, origin="at")(np.broadcast_to(np.uint8(0), (224,) * rank))


@pytest.mark.parametrize("threshold", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    ("kind", "count", "rank", "classes"),
    [
        ("scattered", 12, 1, 1),
        ("scattered", 150, 2, 1),
        ("scattered", 40, 3, 2),
        ("small", 300, 1, 3),
        ("small", 1500, 2, 1),
        ("piled", 80, 2, 1),
        ("equal", 60, 2, 2),
    ],
)
def test_the_search_in_crowds_gives_what_listing_all_pairs_gives(monkeypatch, kind, count, rank, classes, threshold):
    results = []
    for is_crowded in (True, False):
        monkeypatch.setattr(_matching, "is_crowded", lambda rule, answer=is_crowded: answer)
        results.append(merged(kind, count, rank, classes, threshold=threshold))
    same(*results)


@pytest.mark.parametrize("kind", ["scattered", "small", "piled", "equal"])
def test_work_and_memory_grow_about_as_the_boxes_do(monkeypatch, kind):
    judge, work, peaks = _trees.Forest._may_match, [], []

    def counted(forest, a, *others):
        work[-1] += len(a)
        return judge(forest, a, *others)

    monkeypatch.setattr(_trees.Forest, "_may_match", counted)
    for count in (1250, 5000):
        work.append(0)
        tracemalloc.start()
        try:
            merged(kind, count, rank=1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert 0 < work[1] < 8 * work[0]  # Looking at all pairs would take 16 times as much.
    assert peaks[1] < min(5 * peaks[0], 100e6)
