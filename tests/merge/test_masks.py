"""A mask for each box."""

import re
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fe_slicing as fs
from benchmarks import scenes
from tests.merge.scenes import blobs, objects_in, replaying, segment
from tests.merge.test_boxes import BOX, replayed
from tests.support import Lazy, every_backend, in_numpy, same

MASKS, WINDOWS = fs.BoxUnslicer(format="ijij"), fs.SlidingSlicer((16, 16), overlap=0.25)
SLICERS = [
    WINDOWS,
    fs.SlidingSlicer((16, 12), (13, 9), "constant"),
    fs.SlidingSlicer((16, 12), (13, 9), "partial"),
    fs.HaloSlicer((12, 12), 2),
    fs.HaloSlicer((12, 12), 3, pad_mode="constant"),
    fs.NestedSlicer(WINDOWS, fs.FlipSlicer((0, 1))),
    fs.NestedSlicer(fs.SlidingSlicer((24, 24), overlap=0.25), WINDOWS),
    fs.ChainSlicer(WINDOWS, fs.SlidingSlicer((99, 99), pad_mode="partial")),
]


@given(st.sampled_from(SLICERS), st.integers(0, 999), st.sampled_from([0.1, 0.3, 0.45]))
def test_each_mask_equals_the_whole_pictures(slicer, seed, share):
    mask = blobs((37, 45), seed, share)
    assert objects_in(fs.sliced(segment, [slicer, MASKS])(mask)) == objects_in(segment(mask))


@pytest.mark.parametrize(("shape", "window"), [((200,), (32,)), ((20, 22, 24), (12, 12, 12))])
def test_masks_on_other_numbers_of_axes(shape, window):
    mask = blobs(shape, share=0.15)
    found = fs.sliced(segment, [fs.SlidingSlicer(window, overlap=0.25), MASKS])(mask)
    assert objects_in(found) == objects_in(segment(mask))


@pytest.mark.parametrize("noise", [0, 1.5])
def test_ships_that_cross_or_lie_side_by_side(noise):
    ships, rng = scenes.Ships(7), np.random.default_rng(0)
    found = replaying(
        lambda window: scenes.masked_record(ships.seen_in(window, rng, noise), (256, 256)),
        fs.SlidingSlicer((256, 256), overlap=0.25),
        fs.BoxUnslicer(),
        scenes.SHAPE,
    )
    assert scenes.shape_f1(scenes.outlines_of(found["boxes"], found["masks"]), ships.polygons) >= 0.99
    if not noise:
        assert objects_in(found) == sorted((box, crop.tolist()) for box, crop in map(scenes.crop_of, ships.polygons))


def like_mask_r_cnn(image):
    record = segment(np.asarray(image)[0] > 0.5)
    boxes = record["boxes"][:, [1, 0, 3, 2]] + [0.25, 0.25, -0.25, -0.25]
    count, masks = len(boxes), record["masks"][:, None] * 0.8 + 0.1
    return {
        "boxes": boxes.astype("float32"),
        "labels": np.ones(count, "int32"),
        "scores": np.ones(count, "float32"),
        "masks": masks.astype("float32"),
    }


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_soft_masks_of_a_batch_come_back_as_numpy_crops(backend, slices_per_call):
    images = np.stack([blobs((1, 30, 40), 1, 0.2), np.zeros((1, 30, 40))]).astype("float32")
    model = in_numpy(lambda batch: list(map(like_mask_r_cnn, batch)), backend)
    slicers = [fs.SlidingSlicer((-1, -1, 16, 16), overlap=0.25), fs.BoxUnslicer()]
    found, empty = fs.sliced(model, slicers, slices_per_call=slices_per_call)(fs.to_tensor(images, backend))
    assert (empty["masks"].dtype, empty["masks"].shape) == (object, (0,))
    assert {(type(mask), mask.dtype.name) for mask in found["masks"]} == {(np.ndarray, "float32")}
    assert {mask.max() for mask in found["masks"]} == {np.float32(0.9)}
    crops = np.fromiter((mask > 0.5 for mask in found["masks"]), object)
    boxes = fs.to_number(found["boxes"]).round()[:, [1, 0, 3, 2]]
    assert objects_in({"boxes": boxes, "masks": crops}) == objects_in(segment(images[0, 0]))


def test_logits_turn_at_zero():
    def logits(piece):
        return {**(record := segment(piece)), "masks": np.where(record["masks"], 0.25, -8.0)}

    found = fs.sliced(logits, [WINDOWS, MASKS])(mask := blobs((37, 45)))
    assert set(np.concatenate([crop.ravel() for crop in found["masks"]])) == {0.25, -8}
    crops = np.fromiter((crop > 0 for crop in found["masks"]), object)
    assert objects_in({**found, "masks": crops}) == objects_in(segment(mask))


def test_a_crop_spans_its_box_even_where_that_overhangs_the_piece():
    nothing = {"boxes": BOX[:0], "masks": np.zeros((0, 100, 100))}
    found = replayed([{"boxes": np.array([[90.5, -1, 103.2, 7.9]]), "masks": np.ones((1, 100, 100))}, nothing])
    assert found["boxes"].tolist() == [[90.5, 0, 103.2, 7.9]]
    same(found["masks"][0], np.pad(np.ones((8, 10)), ((0, 0), (0, 4))))


def test_crops_are_taken_too_so_one_call_can_be_the_model_of_another():
    inner, mask = fs.sliced(segment, [WINDOWS, MASKS]), blobs((50, 60), share=0.3)
    found = fs.sliced(inner, [fs.SlidingSlicer((32, 32), overlap=0.25), MASKS])(mask)
    assert objects_in(found) == objects_in(segment(mask))


def test_masks_that_are_only_shifted_and_under_another_name():
    record = {"boxes": BOX, "pred_masks": np.eye(100)[None]}
    found = replayed([record, record], masks="pred_masks", threshold=None)
    assert found["boxes"][:, 0].tolist() == [10, 85]
    same(np.stack(found["pred_masks"]), np.stack([np.eye(10)] * 2))


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (np.ones((1, 28, 28)), {}, r"shape \(28, 28\), for a piece of shape \(100, 100\).*masks=None"),
        (np.ones((1, 3, 100, 100)), {}, "resize it in the model"),
        (np.ones((1, 50, 50)), {"check": False}, "resize it in the model"),
        (np.ones(1), {}, "resize it in the model"),
        (np.ones((100, 100)), {}, "a row for each object"),
        (np.full((1, 100, 100), np.nan), {}, "has NaN"),
        (np.eye(100)[None, ::-1], {}, "lie wholly outside their boxes"),
        (np.ones((1, 2)), {"masks": "outlines"}, "`masks` names the entry 'outlines'"),
    ],
)
def test_masks_that_do_not_fit_are_refused(masks, options, message):
    with pytest.raises(fs.SlicingError, match=message):
        replayed([{"boxes": BOX, "masks": masks}] * 2, **options)


def test_verify_sees_the_masks():
    def shrinks_in_pieces(piece):
        record = segment(piece)
        record["masks"][:, 5, 5] = len(piece) > 16
        return record

    mask = np.zeros((30, 30), bool)
    mask[2:9, 2:9] = True
    assert fs.sliced(segment, [WINDOWS, MASKS]).verify(blobs((30, 30))) == 0
    assert fs.sliced(shrinks_in_pieces, [WINDOWS, MASKS]).verify(mask) == 1


def test_memory_follows_the_objects_and_not_the_pieces():
    slide = np.zeros((1024, 1024), bool)
    slide[::32, ::32] = True
    tracemalloc.start()
    found = fs.sliced(segment, [fs.SlidingSlicer((128, 128), overlap=0.25), MASKS])(Lazy(slide))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found["masks"]) == 1024
    assert peak < 1024 * 128 * 128 / 4


def test_the_manuals_first_example(monkeypatch):
    """torchvision's wheels do not load beside a CPU build of torch, so a model with Mask R-CNN's outputs stands in."""
    picture = torch.zeros(3, 900, 1500, dtype=torch.uint8)
    picture[:, 100:850, 580:820] = picture[:, 20:40, 30:50] = 255
    model = types.SimpleNamespace(eval=lambda: lambda images: fs.to_tensor(list(map(like_mask_r_cnn, images)), "torch"))
    detection = types.SimpleNamespace(maskrcnn_resnet50_fpn=lambda weights, box_score_thresh: model)
    io = types.SimpleNamespace(decode_image=lambda path, mode: picture)
    monkeypatch.setitem(
        sys.modules, "torchvision", types.SimpleNamespace(io=io, models=types.SimpleNamespace(detection=detection))
    )
    page, names = (Path(__file__).parents[2] / "docs" / "objects.md").read_text(), {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(names["found"]["boxes"]) == 2
    same(names["covered"], picture[0] > 0)
