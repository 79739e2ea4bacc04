"""Boxes, spans and points in a stream."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import fe_slicing as fs
from fe_slicing.merge.objects._boxes import BoxMerger
from tests.streams.chunking import chunks_of
from tests.support import KINDS, every_backend, same


def belt(length, seed, height=40):
    """Rectangles, each with a value of its own. Some are longer than a window, and many touch."""
    rng, x = np.random.default_rng(seed), np.zeros((height, length), "int32")
    for number in range(1, length // 5):
        top, left, width = rng.integers(height - 4), rng.integers(length), rng.choice([4, 7, 12, 12, 70])
        if not (cells := x[top : top + rng.integers(4, 9), left : left + width]).any():
            cells[:] = number
    return x


def detect(piece, has_masks=False, jitter=0.0):
    piece = fs.to_number(piece)
    ids = np.unique(piece[piece > 0])
    spans = [ndimage.find_objects((piece == own).view("int8"))[0] for own in ids]
    boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in spans], "float32").reshape(-1, 4)
    record = {"boxes": boxes + np.float32(jitter * np.sin(piece.sum())), "scores": np.cos(ids, dtype="float32") ** 2}
    return record | ({"masks": piece == ids[:, None, None]} if has_masks else {})


def centres(piece):
    return np.argwhere(piece > 0) + 0.4 * np.sin(piece.sum())


def rows_of(*records):
    """The objects of some records, in a form that does not depend on their order."""
    tables = [own if isinstance(own, dict) else {"points": own} for own in map(fs.to_number, records)]
    rows = (row for table in tables for row in zip(*table.values(), strict=True))
    return sorted(str([np.round(np.array(entry, float), 3).tolist() for entry in row]) for row in rows)


SLICERS = {
    "windows": fs.SlidingSlicer((-1, 32), strides=20),
    "two axes": fs.SlidingSlicer((24, 32), overlap=0.5),
    "padded": fs.SlidingSlicer((-1, 32), overlap=0.75, pad_mode="constant"),
    "halo": fs.HaloSlicer((16, 16), 8),
    "causal": fs.HaloSlicer((-1, 16), (0, (20, 0))),
    "flips": fs.NestedSlicer(fs.SlidingSlicer((-1, 32), strides=20), fs.FlipSlicer([1])),
    "skip": fs.SlidingSlicer((24, 32), overlap=0.5, skip=lambda piece: not piece.any()),
}


@pytest.mark.parametrize("name", SLICERS)
@pytest.mark.parametrize(
    ("model", "options"),
    [({}, {}), ({"jitter": 0.8}, {}), ({"has_masks": True}, {}), ({"jitter": 2}, {"threshold": None})],
    ids=str,
)
def test_the_boxes_of_a_stream_are_those_of_the_call(name, model, options):
    function = fs.sliced(lambda piece: detect(piece, **model), [SLICERS[name], fs.BoxUnslicer(**options)])
    for length in (25, 72, 133, 208, 301):
        x = belt(length, length)
        assert rows_of(*function.stream(chunks_of(x, length))) == rows_of(function(x))


@pytest.mark.parametrize("name", [name for name in SLICERS if name != "flips"])
def test_the_points_of_a_stream_are_those_of_the_call(name):
    slicer = SLICERS[name] if name in ("two axes", "halo", "skip") else fs.SlidingSlicer((40, 32), strides=20)
    function = fs.sliced(centres, [slicer, fs.PointUnslicer(format="ij")])
    for length in (25, 72, 133, 208, 301):
        x = np.random.default_rng(length).random((40, length)) > 0.9
        assert rows_of(*function.stream(chunks_of(x, length))) == rows_of(function(x))


def words(piece):
    ids, starts, counts = np.unique(piece, return_index=True, return_counts=True)
    return {"boxes": np.stack([starts, starts + counts], 1), "text": [f"w{own}" for own in ids]}


def test_endless_words_without_pauses_come_once_in_order_and_soon():
    function, seen = fs.sliced(words, [fs.SlidingSlicer((100,), strides=60), fs.BoxUnslicer(format="ijij")]), 0

    def speech():
        nonlocal seen
        for seen in itertools.count(7, 7):
            yield np.arange(seen - 7, seen) // 13

    found = []
    for part in itertools.islice(function.stream(speech()), 300):
        assert seen - part["boxes"][:, 1].min() <= 100 + 2 * 13 + 7
        found += zip(part["text"], part["boxes"].tolist(), strict=True)
    assert found == [(f"w{n}", [13 * n, 13 * n + 13]) for n in range(len(found))]


@every_backend
def test_records_come_in_the_framework_of_the_chunks(backend):
    function, x = fs.sliced(detect, [SLICERS["windows"], fs.BoxUnslicer()]), belt(150, 0)
    parts = list(function.stream(fs.to_tensor(chunk, backend) for chunk in chunks_of(x, 0)))
    assert all(isinstance(part["boxes"], KINDS[backend]) for part in parts)
    assert rows_of(*parts) == rows_of(function(x))


def test_a_map_and_a_record_for_each_sample_come_together():
    def model(batch):
        return {"map": 2 * batch, "objects": [detect(sample) for sample in batch]}

    function = fs.sliced(model, [fs.SlidingSlicer((-1, 40, 32), strides=20), fs.BoxUnslicer("objects")])
    x = np.stack([belt(150, 0), belt(150, 1)])
    parts = list(function.stream(chunks_of(x, 0)))
    same(np.concatenate([part["map"] for part in parts], -1), 2 * x)
    for sample in range(2):
        assert rows_of(*(part["objects"][sample] for part in parts)) == rows_of(function(x)["objects"][sample])


def test_times_in_seconds_are_refused_but_a_lone_point_at_a_corner_is_not():
    slicers = [fs.SlidingSlicer((2000,), overlap=0.5), fs.BoxUnslicer(format="ijij")]
    with pytest.raises(fs.SlicingError, match="look like seconds"):
        list(fs.sliced(lambda x: np.array([[2.0, 3.5]]), slicers).stream([np.zeros(500)] * 20))
    x = np.zeros(200)
    x[[5, 100]] = 1
    function = fs.sliced(lambda x: np.argwhere(x) + 0.3, [fs.HaloSlicer((20,), 0), fs.PointUnslicer(format="ij")])
    assert rows_of(*function.stream(np.split(x, 50))) == rows_of(np.array([[5.3], [100.3]]))


def spans(piece):
    return {"boxes": np.flatnonzero(np.diff(piece > 0, prepend=False, append=False)).reshape(-1, 2)}


def test_first_objects_that_look_wrong_by_chance_wait_for_more():
    x = np.zeros(70_000)
    x[100:900] = x[16_500:16_900] = x[50_000:60_000] = 1
    function = fs.sliced(spans, [fs.SlidingSlicer((16_000,), strides=15_900), fs.BoxUnslicer(format="ijij")])
    assert rows_of(*function.stream(np.split(x, 70))) == rows_of(function(x))
    function = fs.sliced(lambda x: np.argwhere(x) + 0.3, [fs.HaloSlicer((20,), 0), fs.PointUnslicer(format="ij")])
    x = np.isin(np.arange(200), [0, 40, 110])
    assert rows_of(*function.stream(np.split(x, 50))) == rows_of(np.array([[0.3], [40.3], [110.3]]))


def test_a_very_long_object_comes_whole_and_is_not_matched_again_at_every_step(monkeypatch):
    matchings, reaches = [], BoxMerger.reaches
    monkeypatch.setattr(BoxMerger, "reaches", lambda *args: matchings.append(1) or reaches(*args))
    function = fs.sliced(spans, [fs.SlidingSlicer((100,), overlap=0.5), fs.BoxUnslicer(format="ijij")])
    parts = function.stream([np.ones(50)] * 800 + [np.zeros(50)] * 3)
    assert [part["boxes"].tolist() for part in parts] == [[[0, 40_000]]]
    assert len(matchings) < 300


class Starts(fs.Merger):
    def __init__(self, context):
        self.context, self.found = context, []

    def add(self, index, value):
        self.found.append(self.context.piece(index).origin[0])

    def result(self):
        return np.array(self.found)

    def all_skipped(self, index, sample):
        pass


class FinalStarts(Starts):
    def take_final(self, axis, stop):
        final, self.found = self.result(), []
        return final if len(final) else None


@pytest.mark.parametrize("merger", [Starts, FinalStarts])
def test_a_plugin_says_which_of_its_objects_are_final(merger):
    class Unslicer(fs.Slicer):
        takes_records = True

        def _merger(self, context):
            return merger(context)

    parts = fs.sliced(np.copy, [fs.SlidingSlicer((8,), strides=5), Unslicer()]).stream(chunks_of(np.ones(50), 0))
    if merger is Starts:
        with pytest.raises(fs.SlicingError, match=r"Implement Merger\.take_final"):
            list(parts)
    else:
        assert np.concatenate(list(parts)).tolist() == [*range(0, 41, 5), 42]
