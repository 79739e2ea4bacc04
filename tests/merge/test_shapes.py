"""Objects that an upright box describes badly: slanted ones, rotated boxes, corners and keypoints; and words."""

import numpy as np
import pytest
import shapely

import fe_slicing as fs
from benchmarks import scenes
from tests.merge.scenes import replaying, segment
from tests.merge.test_boxes import replayed
from tests.support import close, every_backend, run

WINDOWS, ROTATED = fs.SlidingSlicer((256, 256), overlap=0.25), fs.BoxUnslicer(format="xywhr")


@pytest.mark.parametrize(("slope", "offset"), [(1, 50), (-1, 280), (0.4, 90), (3, -300)])
def test_a_slanted_line_is_one_upright_box(slope, offset):
    y, x = np.mgrid[:300, :300]
    line = abs(y - slope * x - offset) < 5
    slicers = [fs.SlidingSlicer((128, 128), overlap=0.25), fs.BoxUnslicer(format="ijij")]
    assert fs.sliced(lambda piece: segment(piece)["boxes"], slicers)(line).tolist() == segment(line)["boxes"].tolist()


@pytest.mark.parametrize("noise", [0, 1.5])
def test_ships_as_rotated_boxes(noise):
    ships, rng = scenes.Ships(7), np.random.default_rng(0)
    found = replaying(lambda at: scenes.rotated_rows(ships.seen_in(at, rng, noise)), WINDOWS, ROTATED, scenes.SHAPE)
    assert scenes.shape_f1(scenes.polygons_of(found), ships.polygons, 0.5 if noise else 0.9) >= 0.99
    assert (found[:, 2] >= found[:, 3]).all()
    assert (abs(found[:, 4]) <= np.pi / 2).all()


def parts_in(window, rows):
    parts = shapely.intersection(scenes.polygons_of(rows), shapely.box(*window))
    return shapely.transform(parts[shapely.area(parts) > 0], lambda points: points - window[:2])


CROSS = np.array([[300, 250, 500, 20, np.pi / 4], [300, 250, 500, 20, -np.pi / 4]])


def test_crossed_rotated_boxes_stay_two():
    found = replaying(lambda window: scenes.rotated_rows(parts_in(window, CROSS)), WINDOWS, ROTATED, (500, 600))
    close(found[np.argsort(-found[:, 4])], CROSS)


@pytest.mark.parametrize("seed", range(30))
def test_the_upright_box_of_a_triangle_does_not_widen_its_object(seed):
    rng = np.random.default_rng(seed)
    bar = np.array([[*rng.uniform(130, 270, 2), 200, 30, rng.uniform(-1.5, 1.5)]])
    windows = fs.SlidingSlicer((128, 128), overlap=0.25)
    found = replaying(lambda window: scenes.rotated_rows(parts_in(window, bar)), windows, ROTATED, (400, 400))
    assert scenes.shape_f1(scenes.polygons_of(found), scenes.polygons_of(bar), 0.9) == 1


@pytest.mark.parametrize(("name", "options"), [("corners", {}), ("quad", {"points": "quad"})])
def test_corners_decide_what_is_one_object_and_are_united(name, options):
    def detect(window):
        parts = parts_in(window, CROSS)
        corners = shapely.get_coordinates(scenes.polygons_of(scenes.rotated_rows(parts))).reshape(-1, 5, 2)[:, :4]
        return {"boxes": shapely.bounds(parts), name: corners.reshape(-1, 8)}

    found = replaying(detect, WINDOWS, fs.BoxUnslicer(**options), (500, 600))
    outlines = shapely.polygons(found[name].reshape(2, 4, 2))
    assert scenes.shape_f1(outlines, scenes.polygons_of(CROSS), 0.999) == 1
    assert shapely.is_ccw(shapely.get_exterior_ring(outlines)).all()  # As the model gave them.


def smallest_rectangle(mask):
    y, x = np.nonzero(np.asarray(mask))
    cells = np.array([shapely.union_all(shapely.box(x, y, x + 1, y + 1))] if len(x) else [], object)
    return np.column_stack([scenes.rotated_rows(cells), np.full((len(cells), 2), [0.9, 3])]).astype("float32")


@every_backend
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((40, 40), overlap=0.25),
        fs.HaloSlicer((30, 30), 5, pad_mode="constant"),
        fs.NestedSlicer(fs.SlidingSlicer((40, 40), overlap=0.25), fs.FlipSlicer((0, 1))),
    ],
    ids=["windows", "padded", "flips"],
)
def test_a_rotated_box_with_its_score_and_class(backend, slicer):
    y, x = np.mgrid[:70, :100]
    mask = shapely.contains_xy(scenes.polygons_of(np.array([[50, 35, 90, 12, 0.5]]))[0], x + 0.5, y + 0.5)
    [found], [whole] = run(smallest_rectangle, [slicer, ROTATED], mask, backend), smallest_rectangle(mask)
    np.testing.assert_allclose(found[:4], whole[:4], atol=1)
    np.testing.assert_allclose(found[4:], whole[4:], atol=0.02)


def test_a_rotated_box_is_clipped_to_where_padding_begins():
    rows = np.array([[4, 12, 8, 4, 0], [1, 5, 1.5, 4, 0]])  # The second lies wholly in the padding.
    slicers = [fs.HaloSlicer((20, 20), 2, pad_mode="mirror"), ROTATED]
    close(fs.sliced(lambda piece: rows, slicers)(np.zeros((20, 20))), np.array([[3.0, 10, 6, 4, 0]]))


def test_a_rotated_boxs_mask_spans_the_upright_box_around_it():
    record = {"boxes": np.array([[20, 30, 10, 4, np.pi / 2]]), "masks": np.ones((1, 100, 100), bool)}
    assert [mask.shape for mask in replayed([record, record], format="xywhr")["masks"]] == [(10, 4)] * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [([20, 20, 10, 4, 45], "look like degrees"), ([20, 20, 10, 4], "a row of 5"), ([20, 20, -1, 4, 0], "ends before")],
)
def test_rotated_boxes_that_are_refused(rows, message):
    with pytest.raises(fs.SlicingError, match=message):
        replayed([np.array([rows], float)] * 2, format="xywhr")


@pytest.mark.parametrize(
    ("unseen_left", "unseen_right"),
    [([99, 20, 0], [0, 20, 0]), ([0, 0], [0, 0]), ([np.nan] * 2, [-1, -1]), ([100, 20], [0, 20])],
    ids=["visibility", "zeros", "marked", "at the edge"],
)
def test_each_keypoint_comes_from_the_fragment_that_saw_it(unseen_left, unseen_right):
    seen = [1] * (len(unseen_left) - 2)
    left = {"boxes": np.array([[30, 10, 100, 30]]), "keypoints": np.array([[[35, 20, *seen], unseen_left]])}
    right = {"boxes": np.array([[0, 10, 70, 30]]), "keypoints": np.array([[unseen_right, [65, 22, *seen]]])}
    assert replayed([left, right])["keypoints"].tolist() == [[[35, 20, *seen], [140, 22, *seen]]]


def test_keypoints_go_by_their_scores_which_follow_them():
    left = {"boxes": [[30, 10, 100, 30]], "keypoints": [[[35, 20, 1], [90, 9, 1]]], "keypoints_scores": [[9.0, -3]]}
    right = {"boxes": [[0, 10, 70, 30]], "keypoints": [[[9, 9, 1], [65, 22, 1]]], "keypoints_scores": [[-2.0, 7]]}
    found = replayed([{name: np.array(own) for name, own in record.items()} for record in (left, right)])
    assert found["keypoints"].tolist() == [[[35, 20, 1], [140, 22, 1]]]
    assert found["keypoints_scores"].tolist() == [[9, 7]]


@pytest.mark.parametrize("seed", range(8))
def test_words_come_once_though_their_times_jitter(seed):
    sound, rng = np.zeros(3000, int), np.random.default_rng(seed)
    for word in range(1, 100):
        sound[30 * word - 20 : 30 * word - 20 + rng.integers(2, 24)] = word

    def hear(x):
        words = np.unique(x[x > 0])
        spans = np.array([np.flatnonzero(x == word)[[0, -1]] + [0, 1] for word in words])
        return {
            "boxes": (spans + rng.integers(-2, 3, (len(spans), 1))).clip(0, len(x)),
            "text": [f"w{n}" for n in words],
        }

    slicers = [fs.SlidingSlicer((300,), overlap=1 / 3), fs.BoxUnslicer(format="ijij")]
    assert sorted(fs.sliced(hear, slicers)(sound)["text"]) == sorted(f"w{word}" for word in range(1, 100))
    assert len(fs.sliced(lambda x: hear(x)["boxes"], slicers)(sound)) == 99


def test_text_counts_as_a_class_except_in_a_fragment():
    def texts(left, right, **options):
        records = ({"boxes": np.array([box]), "text": np.array([text])} for box, text in (left, right))
        return replayed(records, **options)["text"].tolist()

    ours, theirs = ([80, 10, 95, 20], "cat"), ([5, 10, 20, 20], "car")
    assert texts(ours, theirs) == ["cat", "car"]
    assert texts(ours, theirs, labels=None) == ["cat"]
    assert texts(ours, ([5, 10, 20, 20], " Cat,")) == ["cat"]
    for options in ({}, {"labels": "text"}):
        assert texts(([80, 10, 100, 20], "car"), ([5, 10, 40, 20], "carpet"), **options) == ["carpet"]


def test_an_id_for_each_detection_is_no_class():
    records = ({"boxes": np.array([[x, 10, x + 15, 20]]), "detection_id": [f"id{x}"]} for x in (80, 5))
    assert replayed(records)["detection_id"] == ["id80"]


def test_times_in_seconds_are_refused():
    slicers = [fs.SlidingSlicer((480_000,), overlap=1 / 6), fs.BoxUnslicer(format="ijij")]
    with pytest.raises(fs.SlicingError, match="look like seconds"):
        fs.sliced(lambda piece: np.array([[27.0, 28]]), slicers)(np.zeros(960_000, "int8"))
