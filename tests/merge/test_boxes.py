"""BoxUnslicer and PointUnslicer."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fe_slicing as fs
from benchmarks import scenes as crowds
from tests.merge.scenes import as_dict, detect, for_batch, scene
from tests.support import KINDS, Lazy, every_backend, in_numpy, run, same

WINDOWS, BATCHED = fs.SlidingSlicer((16, 16), overlap=0.25), fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.25)
IMAGE = scene((37, 45), 0)
IMAGES = np.stack([IMAGE, 0 * IMAGE, scene((37, 45), 1)])[:, None]


def same_records(actual, expected):
    assert type(actual) is type(expected) and len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True) if isinstance(actual, list) else [(actual, expected)]:
        assert list(ours) == list(theirs)
        for name in theirs:
            same(ours[name], theirs[name])


def replayed(answers, slicer=None, shape=(100, 175), **options):
    """Two windows side by side, which share the columns 75 to 100."""
    answers = iter(answers)
    slicers = [slicer or fs.SlidingSlicer((100, 100), overlap=0.25), fs.BoxUnslicer(**options)]
    return fs.sliced(lambda piece: next(answers), slicers)(np.zeros(shape))


def merged(left, right, **options):
    return replayed([np.array(left, float), np.array(right, float)], **options).tolist()


def test_three_blobs_come_back_as_three_boxes():
    image, boxes = np.zeros((8, 20)), [[5, 1, 7, 3], [10, 5, 14, 7], [17, 1, 19, 3]]
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 1

    def blobs(tile):
        return [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(ndimage.label(tile)[0])]

    assert sorted(fs.sliced(blobs, [fs.SlidingSlicer((8, 8), overlap=0.5), fs.BoxUnslicer()])(image).tolist()) == boxes


@pytest.mark.parametrize("slices_per_call", [1, 2, 4])
def test_tiles_with_two_no_one_and_one_box(slices_per_call):
    image = np.zeros((1, 1, 8, 26), "int32")
    for k, column in enumerate((1, 3, 15, 22)):
        image[..., 2:4, column] = 1 << k
    slicers = [fs.SlidingSlicer((-1, -1, 8, 8), overlap=0.25), fs.BoxUnslicer()]
    [found] = fs.sliced(for_batch, slicers, slices_per_call=slices_per_call)(image)
    assert found["boxes"].tolist() == [[column, 2, column + 1, 4] for column in (1, 3, 15, 22)]


@st.composite
def tilings(draw):
    rank = draw(st.integers(1, 3))
    shape = [draw(st.integers(4, (120, 40, 16)[rank - 1])) for _ in range(rank)]
    window = [draw(st.integers(max(3, length // 4), length + 2)) for length in shape]
    skip = draw(st.sampled_from([None, lambda piece: not piece.any()]))
    if draw(st.booleans()):
        pad_mode = draw(st.sampled_from([None, "constant"]))
        return shape, fs.HaloSlicer(window, draw(st.integers(1, 3)), pad_mode=pad_mode, skip=skip)
    strides = [draw(st.integers(size // 2, size - 1)) for size in window]
    pad_mode = draw(st.sampled_from(["cover", "partial", "constant", *["nopad"] * min(map(int.__le__, window, shape))]))
    return shape, fs.SlidingSlicer(window, strides, pad_mode, skip=skip)


@given(tilings(), st.integers(0, 999), st.sampled_from([0, 2, 24, 24]), st.sampled_from([1, 3]))
def test_boxes_equal_the_whole_inputs(tiling, seed, objects, slices_per_call):
    cells, slicers = scene(tiling[0], seed, objects), [tiling[1], fs.BoxUnslicer(format="ijij")]
    tiled = fs.sliced(lambda batch: list(map(detect, batch)), slicers, slices_per_call=slices_per_call, join="stack")
    same(tiled(cells), detect(cells))


@given(tilings(), st.integers(0, 999), st.sampled_from([0, 0.02, 0.3]), st.sampled_from([1, 3]))
def test_points_equal_the_whole_inputs(tiling, seed, share, slices_per_call):
    marks, slicers = np.random.default_rng(seed).random(tiling[0]) < share, [tiling[1], fs.PointUnslicer(format="ij")]
    options = {"slices_per_call": slices_per_call, "join": "stack"}
    found = fs.sliced(lambda batch: list(map(np.argwhere, batch)), slicers, **options)(marks)
    assert found.shape[1] == marks.ndim and sorted(found.tolist()) == np.argwhere(marks).tolist()


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 4, "auto"])
@pytest.mark.parametrize(
    "slicer",
    [
        BATCHED,
        fs.SlidingSlicer((1, 1, 16, 16), (1, 1, 12, 12)),
        fs.HaloSlicer((-1, -1, 12, 12), 2, pad_mode="constant", skip=lambda piece: not fs.to_number(piece).any()),
        fs.NestedSlicer(fs.ConcatSlicer(2), BATCHED),
        fs.NestedSlicer(fs.SlidingSlicer((-1, -1, 30, 30), overlap=0.2), BATCHED),
        fs.NestedSlicer(BATCHED, fs.FlipSlicer((2, 3))),
    ],
    ids=["windows", "single samples", "halos", "chunks", "windows twice", "flips"],
)
def test_batches_of_images(backend, slices_per_call, slicer):
    tiled = fs.sliced(in_numpy(for_batch, backend), [slicer, fs.BoxUnslicer()], slices_per_call=slices_per_call)
    found = tiled(fs.to_tensor(IMAGES, backend))
    assert all(isinstance(entry, KINDS[backend]) for record in found for entry in record.values())
    same_records(found, for_batch(IMAGES))


@every_backend
def test_points_in_each_framework(backend):
    def centres(image):
        return {"points": np.argwhere(image == 1)[:, ::-1].astype("float32") + 0.5}

    found = run(centres, [WINDOWS, fs.PointUnslicer(format="xy")], IMAGE, backend)["points"]
    assert sorted(found.tolist()) == sorted(centres(IMAGE)["points"].tolist()) != []


def test_a_sliced_detector_inside_another():
    inner = fs.sliced(as_dict, [WINDOWS, fs.BoxUnslicer()])
    same_records(fs.sliced(inner, [fs.SlidingSlicer((30, 30), overlap=0.2), fs.BoxUnslicer()])(IMAGE), as_dict(IMAGE))


@pytest.mark.parametrize("channels", [-1, 3])
def test_a_lazy_picture_with_its_channels_last(channels):
    picture = Lazy(np.dstack([IMAGE] * 3))
    slicers = [fs.SlidingSlicer((16, 16, channels), overlap=0.25), fs.BoxUnslicer()]
    same_records(fs.sliced(lambda tile: as_dict(tile[..., 0]), slicers)(picture), as_dict(IMAGE))
    assert max(picture.reads) < IMAGE.size * 3


def test_when_every_piece_is_skipped():
    slicers = [fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.25, skip=lambda piece: True), fs.BoxUnslicer()]
    same_records(fs.sliced(for_batch, slicers)(IMAGES), for_batch(0 * IMAGES))


@pytest.mark.parametrize(("are_ellipses", "noise", "least"), [(False, 0, 1), (False, 1.5, 0.99), (True, 1.5, 0.99)])
def test_crowds_of_one_class_that_overlap_and_nest(are_ellipses, noise, least):
    boxes, rng = crowds.crowd(0), np.random.default_rng(0)

    def seen(piece, at):
        top, left = at[0]
        return crowds.seen_in((left, top, left + 256, top + 256), boxes, rng, are_ellipses, noise)

    tiled = fs.sliced(seen, [fs.SlidingSlicer((256, 256), overlap=0.25), fs.BoxUnslicer()], origin="at")
    assert crowds.f1(tiled(np.zeros(crowds.SHAPE, "uint8")), boxes) >= least


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param([[80, 9, 90, 20, 0.6]], [[5, 10, 16, 20, 0.7]], [[80, 10, 91, 20, 0.7]], id="the best whole one"),
        pytest.param([[80, 9, 100, 20, 0.9]], [[5, 10, 40, 20, 0.6]], [[80, 10, 115, 20, 0.6]], id="whole over cut"),
        pytest.param([[50, 9, 100, 20, 0.9]], [[0, 10, 40, 21, 0.6]], [[50, 9, 115, 21, 0.9]], id="fragments unite"),
        pytest.param([[96, 28, 100, 32, 0.9]], [[21, 10, 61, 50, 0.6]], [[96, 10, 136, 50, 0.6]], id="a round cap"),
        pytest.param([[50, 9, 97, 20, 0.9]], [[0, 9, 40, 20, 0.6]], [[50, 9, 115, 20, 0.9]], id="a little short"),
        pytest.param([[50, 9, 95, 20, 0.6]], [[0, 9, 60, 20, 0.9]], [[50, 9, 95, 20, 0.6]], id="far too long"),
        pytest.param(
            [[80, 9, 90, 20, 0.9], [80, 9, 90, 21, 0.8]],
            [],
            [[80, 9, 90, 20, 0.9], [80, 9, 90, 21, 0.8]],
            id="one piece's stay apart",
        ),
        pytest.param(
            [[80, 9, 95, 40, 0.9]],
            [[8, 12, 14, 18, 0.8]],
            [[80, 9, 95, 40, 0.9], [83, 12, 89, 18, 0.8]],
            id="whole ones that disagree",
        ),
        pytest.param(
            [[80, 9, 90, 20, 0.9, 1]],
            [[5, 9, 15, 20, 0.8, 2]],
            [[80, 9, 90, 20, 0.9, 1], [80, 9, 90, 20, 0.8, 2]],
            id="two classes",
        ),
    ],
)
def test_the_rule(left, right, expected):
    assert merged(left, right) == expected


def test_a_fragment_that_is_too_long_does_not_lead_from_one_object_to_the_next():
    first, bridge, second = [[80, 9, 100, 20, 0.9]], [[0, 9, 100, 20, 0.5]], [[5, 9, 25, 20, 0.8]]
    found = replayed([np.array(boxes) for boxes in (first, bridge, second)], shape=(100, 250))
    assert found[:, 4].tolist() == [0.9, 0.8]


def test_threshold_and_labels():
    left, right = [[80, 0, 90, 10, 0.5, 1]], [[5, 4, 15, 10, 0.75, 2]]  # Their IoU is 0.6.
    assert len(merged(left, right, labels=None, threshold=0.6)) == 1
    assert len(merged(left, right, labels=None, threshold=0.61)) == 2
    assert merged(left, left, threshold=None) == [left[0], [155, 0, 165, 10, 0.5, 1]]


@pytest.mark.parametrize(
    ("format", "left", "right", "expected"),
    [
        ("xywh", [50, 10, 50, 20], [0, 10, 40, 20], [50, 10, 65, 20]),
        ("cxcywh", [75, 20, 50, 20], [20, 20, 40, 20], [82.5, 20, 65, 20]),
        ("ijij", [10, 50, 30, 100], [10, 0, 30, 40], [10, 50, 30, 115]),
    ],
)
def test_formats(format, left, right, expected):
    assert merged([left], [right], format=format) == [expected]


def test_other_entries_follow_and_named_points_are_shifted():
    def record(box, name):
        tips = np.array([[[box[0], box[1], 1], [box[2], box[3], 0]]])
        return {"rects": np.array([box]), "tips": tips, "names": [name], "extents": np.array([box])}

    found = replayed([record([9, 9, 20, 20], "a"), record([40, 9, 50, 20], "b")], boxes="rects", points="tips")
    assert found["names"] == ["a", "b"] and found["extents"][1].tolist() == [40, 9, 50, 20]
    assert found["rects"][1].tolist() == [115, 9, 125, 20] and found["tips"][1].tolist() == [[115, 9, 1], [125, 20, 0]]


def test_a_named_tuple_keeps_its_type():
    record = collections.namedtuple("Record", ["boxes", "scores", "labels"])
    found = fs.sliced(lambda tile: record(**as_dict(tile)), [WINDOWS, fs.BoxUnslicer()])(IMAGE)
    same_records(found._asdict(), as_dict(IMAGE))


@pytest.mark.parametrize(("dtype", "wide"), [("uint8", "int64"), ("float16", "float32"), ("int32", "int32")])
def test_coordinates_get_a_dtype_that_holds_them(dtype, wide):
    answers = [np.zeros((0, 4), dtype)] * 39 + [np.array([[50, 10, 60, 20]], dtype)]
    same(replayed(answers, shape=(100, 3025)), np.array([[2975, 10, 2985, 20]], wide))


def test_boxes_are_clipped_and_those_in_the_padding_dropped():
    slicer = fs.SlidingSlicer((100, 100), overlap=0.25, pad_mode="mirror")
    right = [[50, -3, 80, 20], [70, 50, 80, 60]]
    assert merged([], right, slicer=slicer, shape=(100, 140)) == [[125, 0, 140, 20]]


def test_beside_a_dense_output():
    def model(images):
        return {"map": images + 1, "found": for_batch(images)}

    result = fs.sliced(model, [fs.HaloSlicer((-1, -1, 12, 12), 2), fs.BoxUnslicer("found")], slices_per_call=3)(IMAGES)
    same(result["map"], IMAGES + 1)
    same_records(result["found"], for_batch(IMAGES))


def test_verify_goes_by_objects_in_any_order():
    assert fs.sliced(lambda x: detect(x)[::-1], [WINDOWS, fs.BoxUnslicer(format="ijij")]).verify(IMAGE) == 0
    assert fs.sliced(as_dict, [WINDOWS, fs.BoxUnslicer(threshold=None)]).verify(IMAGE) == np.inf


@pytest.mark.parametrize("slices_per_call", [1, 4])
def test_in_a_network(slices_per_call):
    class Detector(torch.nn.Linear):
        def forward(self, images):
            return fs.to_tensor(for_batch(images.numpy()), "torch")

    ops = [fs.ModelOp(fs.build(lambda: Detector(1, 1), None), inputs="x", outputs="found")]
    slicers = [fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.25, slice="x", unslice=None), fs.BoxUnslicer("found")]
    network = fs.Network(ops, slicers=slicers, slices_per_call=slices_per_call)
    same_records(network.transform({"x": IMAGES}, "infer")["found"], for_batch(IMAGES))


def test_by_hand():
    slicers = [fs.SlidingSlicer((16, 16), overlap=0.25, slice="x", unslice=None), fs.BoxUnslicer("found")]
    results = [{"found": as_dict(piece["x"])} for piece in fs.forward_slicers(slicers, {"x": IMAGE})]
    same_records(fs.reverse_slicers(slicers, results, {"x": IMAGE})["found"], as_dict(IMAGE))


BOX = np.array([[10.0, 10, 20, 20]])


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"boxes": BOX, "scores": np.ones(2)}, {}, "lengths .* a row for each object"),
        (BOX * [1, np.nan, 1, 1], {}, "NaN or infinity for piece 0"),
        ({"boxes": BOX, "scores": np.array([np.nan])}, {}, "a score has NaN"),
        ({"bboxes": BOX}, {}, "no entry 'boxes', only .'bboxes'."),
        ({"boxes": BOX}, {"scores": "conf"}, "`scores` names the entry 'conf'"),
        ({"boxes": BOX, "count": 1}, {}, "'count' should be an array"),
        (BOX[:, :3], {}, "needs a row of 4"),
        (BOX[None], {}, "return a list with a record for each sample"),
        (BOX[:, ::-1], {}, "ends before it starts"),
        (np.array([[10, 10, 20, 20, 3, 0.9]]), {}, "then the score, then the class"),
        (None, {}, "returned None"),
    ],
)
def test_malformed_records_are_refused(record, options, message):
    with pytest.raises(fs.SlicingError, match=message):
        replayed([record, record], **options)


def test_one_record_for_several_pieces_is_refused():
    with pytest.raises(fs.SlicingError, match="should be a list with as many"):
        fs.sliced(lambda x: as_dict(x[0, 0]), [BATCHED, fs.BoxUnslicer()], slices_per_call=2)(IMAGES[:1])


def test_what_cannot_be_placed_is_refused():
    with pytest.raises(fs.SlicingError, match="axis 0 is cut too"):
        fs.sliced(lambda x: BOX, [fs.SlidingSlicer((4, 30, 30), overlap=0.5), fs.BoxUnslicer()])(np.zeros((9, 40, 40)))
    with pytest.raises(fs.SlicingError, match="a plain call with `memory` gives it"):
        fs.sliced(as_dict, [WINDOWS, fs.BoxUnslicer()]).store(np.zeros(3), IMAGE)
    with pytest.raises(fs.SlicingError, match="cannot make up the records"):
        fs.check_slicer(fs.BoxUnslicer(), BOX)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "yxyx"},
        {"threshold": 50},
        {"threshold": 10**400},
        {"threshold": "1"},
        {"points": "boxes"},
        {"check": "no"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises((fs.SlicingError, TypeError), match=next(iter(options))):
        fs.BoxUnslicer(**options)


@pytest.mark.parametrize(
    "slicer",
    [
        fs.BoxUnslicer("y", format="xywh", points=("a", "b"), threshold=None),
        fs.PointUnslicer(format="ij"),
        fs.InstanceUnslicer(batch_axes=(), check=False),
    ],
)
def test_configs(slicer):
    assert fs.from_config(slicer.get_config()) == slicer


def test_coordinates_for_an_axis_that_is_not_cut_are_refused():
    volume, points = np.zeros((8, 40, 40)), fs.PointUnslicer(format="ij")
    volume[2, 30, 25] = 1
    assert fs.sliced(np.argwhere, [fs.HaloSlicer((8, 16, 16), 2), points])(volume).tolist() == [[2, 30, 25]]
    scored = fs.sliced(lambda x: np.argwhere(x.any(0)) @ np.eye(2, 3), [fs.HaloSlicer((-1, 16, 16), 2), points])
    assert scored(volume).tolist() == [[30, 25, 0]]
    assert scored(np.roll(volume, (-30, -25), (1, 2))).tolist() == [[0, 0, 0]]
    with pytest.raises(fs.SlicingError, match=r"for the axes \[0, 1, 2\]"):
        fs.sliced(np.argwhere, [fs.HaloSlicer((-1, 16, 16), 2), points])(volume)


def test_a_list_of_images_is_not_joined():
    images = [IMAGES[0], IMAGES[2]]
    slicers = [fs.SlidingSlicer((-1, 16, 16), overlap=0.25), fs.BoxUnslicer()]
    same_records(fs.sliced(for_batch, slicers)(images), for_batch(images))
    with pytest.raises(fs.SlicingError, match="Stack the images"):
        fs.sliced(for_batch, slicers, slices_per_call=2, join="concat")(images)


@pytest.mark.parametrize("model", [lambda x: for_batch(x)[:2], lambda x: as_dict(x[0, 0])])
def test_too_few_records_for_a_batch_are_refused(model):
    with pytest.raises(fs.SlicingError, match="seems to hold 3 samples"):
        fs.sliced(model, [BATCHED, fs.BoxUnslicer()])(IMAGES)


def test_a_scale_that_no_box_follows_is_refused():
    with pytest.raises(fs.SlicingError, match="scale"):
        merged(BOX, BOX, slicer=fs.SlidingSlicer((100, 100), overlap=0.25, scale=2))


def one_box_twice(piece):
    start = 40 - piece[0, 0]
    return {"boxes": np.array([[start, 9, start + 10, 19]]), "scores": np.array([0.9]), "mean": piece.mean()[None]}


def test_scores_that_are_merged_apart_from_their_boxes_are_refused():
    def beside(model, image, windows, *keys, **options):
        return fs.sliced(model, [windows, fs.BoxUnslicer("boxes", **options), fs.ConcatUnslicer(keys)])(image)

    with pytest.raises(fs.SlicingError, match="Key 'scores' has a row for each object of 'boxes'"):
        beside(as_dict, IMAGE, WINDOWS, "scores", "labels")
    with pytest.raises(fs.SlicingError, match="Key 'area' has a row for each object"):
        beside(lambda x: {"boxes": (found := as_dict(x))["boxes"], "area": found["scores"]}, IMAGE, WINDOWS, "area")
    image, windows = np.tile(np.arange(96.0), (64, 1)), fs.SlidingSlicer((64, 64), overlap=0.5)
    with pytest.raises(fs.SlicingError, match="Key 'scores'"):
        beside(one_box_twice, image, windows, "scores", "mean")
    only_shifted = beside(one_box_twice, image, windows, "scores", "mean", threshold=None)
    assert len(only_shifted["boxes"]) == len(only_shifted["scores"]) == 2


def test_a_row_for_each_piece_may_stand_beside_boxes():
    def model(x):
        return {"boxes": as_dict(x)["boxes"], "label": np.array([x.any()])}

    found = fs.sliced(model, [WINDOWS, fs.BoxUnslicer("boxes"), fs.ConcatUnslicer("label")])(IMAGE)
    assert len(found["label"]) == len(fs.sliced(as_dict, WINDOWS).plan(IMAGE))
