"""Records that show a common mistake, the correct ones that look like them, and entries under their usual names."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import fe_slicing as fs
from tests.merge.test_boxes import BOX, merged, replayed
from tests.support import every_backend, run, same

WINDOWS, NONE = fs.SlidingSlicer((100, 100), overlap=0.25), np.zeros((0, 4))


def points(left, right=(), **options):
    answers = (np.reshape(own, (-1, 2)) if isinstance(own, list | tuple) else own for own in (left, right))
    slicers = [WINDOWS, fs.PointUnslicer(format="xy", **options)]
    return fs.sliced(lambda piece: next(answers), slicers)(np.zeros((100, 175)))


@pytest.mark.parametrize("spots", [[(10, 10)], [(10, 160)], [(10, 10), (50, 20), (60, 85), (70, 150)]])
def test_a_list_of_centroids_is_one_record(spots):
    def centroids(piece):
        ids, count = ndimage.label(piece)
        return ndimage.center_of_mass(piece, ids, range(1, count + 1))

    image = np.zeros((100, 175))
    for row, column in spots:
        image[row : row + 4, column : column + 4] = 1
    found = fs.sliced(centroids, [WINDOWS, fs.PointUnslicer(format="ij")])(image)
    assert sorted(map(tuple, np.asarray(found).tolist())) == centroids(image)


def test_points_need_a_format():
    with pytest.raises(TypeError, match="format"):
        fs.PointUnslicer()


@pytest.mark.parametrize(
    ("record", "format", "message"),
    [
        (BOX / 100, "xyxy", "look normalised"),
        (np.array([[0.5, 0.5, 0.2, 0.2], [0.9, 0.9, 0.3, 0.3]]), "cxcywh", "look normalised"),
        (np.array([[0, 0, 0.5, 1], [0, 0, 0, 0]], "float16"), "xywh", "look normalised"),
        (BOX * 20, "xyxy", "outside its piece"),
        (BOX * 8, "xyxy", "outside its piece"),
        (np.array([[60, 60, 80, 80]]), "xywh", "outside its piece"),
    ],
)
def test_boxes_that_do_not_count_cells_are_refused(record, format, message):
    with pytest.raises(fs.SlicingError, match=message):
        replayed([record, record], format=format)
    assert replayed([record, record], format=format, check=False).shape[1] == 4


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param([[0, 0, 1, 1]], NONE, [[0, 0, 1, 1]], id="the corner cell"),
        pytest.param([[0.2, 0.1, 1.3, 1.2]], NONE, [[0.2, 0.1, 1.3, 1.2]], id="about that cell"),
        pytest.param([[0.2, 0.2, 0.8, 0.8]], BOX, [[0.2, 0.2, 0.8, 0.8], [85, 10, 95, 20]], id="beside a larger one"),
        pytest.param([[-2, -2, 0.5, 3]], NONE, [[0, 0, 0.5, 3]], id="mostly outside the input"),
        pytest.param([[60, -4, 112, 108]], NONE, [[60, 0, 112, 100]], id="overhanging"),
        pytest.param([[40, 9, 150, 20]], [[-35, 9, 75, 20]], [[40, 9, 150, 20]], id="completed beyond its piece"),
        pytest.param([[0, 0, 0, 0], [9, 9, 9, 9]], NONE, [[0, 0, 0, 0], [9, 9, 9, 9]], id="boxes without size"),
    ],
)
def test_odd_boxes_that_are_right_are_kept(left, right, expected):
    assert merged(left, right) == expected


@every_backend
@pytest.mark.parametrize("padding", [0, -1])
@pytest.mark.parametrize("threshold", [0.5, None])
def test_rows_of_padding_are_dropped(backend, padding, threshold):
    def model(piece):
        record = {"boxes": np.full((3, 4), padding, "float32"), "labels": np.full(3, padding, "int32")}
        if piece[0, 0]:
            record["boxes"][0], record["labels"][0] = BOX, 7
        return record

    image, slicers = np.zeros((100, 175), "float32"), [WINDOWS, fs.BoxUnslicer(threshold=threshold)]
    assert run(model, slicers, image, backend)["boxes"].shape == (0, 4)
    image[0, 75] = 1
    found = run(model, slicers, image, backend)
    assert (found["boxes"].tolist(), found["labels"].tolist()) == ([[85, 10, 95, 20]], [7])


def test_points_that_are_padding_normalised_or_resized():
    assert points([[5, 6], [-1, -1], [-1, -1]]).tolist() == [[5, 6]]
    for left, right, message in [
        ([[5, 6], [0, 0], [0, 0]], [], "look like padding"),
        ([[0.3, 0.7]], [], "look normalised"),
        ([[0.5, 0.5]], [[0.5, 0.5]], "look normalised"),
        ([[50, 180]], [], "outside its piece"),
    ]:
        with pytest.raises(fs.SlicingError, match=message):
            points(left, right)
    assert points([[0.3, 0.7]], check=False).tolist() == [[0.3, 0.7]]


@pytest.mark.parametrize("point", [[0, 0], [0.0, 0.0], [0.5, 0.5], [1.2, 0.3]])
def test_a_point_in_the_corner_is_kept(point):
    assert points([point]).tolist() == [point]


def test_points_of_two_classes_in_the_corner_are_kept():
    record = {"points": np.zeros((2, 2)), "labels": np.array([1, 2])}
    assert points(record, record)["labels"].tolist() == [1, 2]


def one_place(first, second, **options):
    """Two pieces see the same box, with these other entries."""
    return replayed(
        [{"boxes": np.add(BOX, [70, 0, 70, 0]), **first}, {"boxes": BOX - [5, 0, 5, 0], **second}], **options
    )


@pytest.mark.parametrize("name", ["classes", "class_ids", "cls", "category_id", "pred_classes", "label", "classNames"])
@pytest.mark.parametrize("values", [np.array([1, 2]), np.array([1.0, 2.0]), np.array([[1], [2]]), ["cat", "dog"]])
def test_classes_under_their_usual_names_stay_apart(name, values):
    first, second = (
        {name: values[:1], "class_score": np.array([0.6])},
        {name: values[1:], "class_score": np.array([0.7])},
    )
    assert one_place(first, second)["class_score"].tolist() == [0.7, 0.6]
    assert len(one_place(first, {**second, name: values[:1]})["boxes"]) == 1
    assert one_place(first, second, labels=None)["class_score"].tolist() == [0.7]


def test_entries_that_may_be_classes_or_scores_must_be_named():
    for entries, message, options in [
        ({"class_probs": np.ones((1, 3))}, "may tell classes apart", {"labels": None}),
        ({"conf": np.ones(1), "iou_score": np.ones(1)}, "could be the scores", {"scores": "conf"}),
    ]:
        with pytest.raises(fs.SlicingError, match=message):
            one_place(entries, entries)
        assert len(one_place(entries, entries, **options)["boxes"]) == 1
    with pytest.raises(fs.SlicingError, match="entry 1 may tell classes apart"):
        replayed([(BOX, np.array([3]))] * 2, boxes=0)
    entries = {"class_id": np.array([3]), "class_name": ["cat"], "class_probs": np.ones((1, 3))}
    assert one_place(entries, entries)["class_name"] == ["cat"]


@pytest.mark.parametrize("name", ["keypoints", "pred_keypoints", "kpts", "landmarks", "points"])
@pytest.mark.parametrize("threshold", [0.5, None])
def test_keypoints_are_shifted_unasked(name, threshold):
    others = {"keypoints_scores": np.ones((1, 2)), "num_keypoints": np.array([2])}
    record = {"boxes": BOX, name: np.array([[[12, 13, 1], [14, 15, 0]]]), **others}
    found = replayed([record, record], threshold=threshold)
    assert found[name].tolist() == [[[12, 13, 1], [14, 15, 0]], [[87, 13, 1], [89, 15, 0]]]
    same(found["keypoints_scores"], np.ones((2, 2)))


def test_keypoints_in_a_network_and_a_nesting():
    class Detector(torch.nn.Linear):
        def forward(self, images):
            places = [image[0].nonzero().flip(1).float() for image in images]
            return [{"boxes": torch.hstack([xy, xy + 1]), "keypoints": xy[:, None] + 0.5} for xy in places]

    images = np.zeros((2, 1, 40, 40), "float32")
    images[1, 0, 29, 22] = 1
    inner = fs.HaloSlicer((-1, -1, 8, 8), 3, "x", None, pad_mode="mirror")
    slicer = fs.NestedSlicer(fs.SlidingSlicer((-1, -1, 24, 24), overlap=0.25, slice="x", unslice=None), inner)
    ops = [fs.ModelOp(fs.build(lambda: Detector(1, 1), None), inputs="x", outputs="found")]
    found = fs.Network(ops, slicers=[slicer, fs.BoxUnslicer("found")]).transform({"x": images}, "infer")["found"]
    assert [record["keypoints"].tolist() for record in found] == [[], [[[22.5, 29.5]]]]


def test_beside_points_keypoints_are_shifted_and_boxes_refused():
    record = {"points": np.array([[50, 6]]), "keypoints": np.array([[[51, 7]]])}
    assert points(record, record)["keypoints"].tolist() == [[[51, 7]], [[126, 7]]]
    with pytest.raises(fs.SlicingError, match="Use BoxUnslicer"):
        points(*[{**record, "boxes": BOX}] * 2)


@pytest.mark.parametrize(("name", "options"), [("masks", {"masks": None}), ("heat", {})])
def test_masks_that_are_not_named_are_refused_unless_the_piece_is_the_input(name, options):
    record = {"boxes": BOX, name: np.ones((1, 1, 100, 100))}
    with pytest.raises(fs.SlicingError, match=f"piece-sized mask.*masks='{name}'"):
        replayed([record, record], **options)
    same(replayed([record], shape=(100, 100), **options)[name], record[name])
    assert len(replayed([record, record], check=False, **options)[name]) == 2


def test_masks_within_their_boxes_follow_them_on_request_and_in_an_old_config():
    record = {"boxes": BOX, "masks": np.ones((1, 28, 28)), "embedding": np.ones((1, 100))}
    assert replayed([record, record], masks=None)["masks"].shape == (2, 28, 28)
    assert fs.from_config({"version": 1, "class": "fe_slicing.BoxUnslicer", "arguments": {}}) == fs.BoxUnslicer(
        masks=None
    )
