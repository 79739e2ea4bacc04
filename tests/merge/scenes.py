"""Seeded scenes of objects, and models that report just what a piece shows of them."""

import numpy as np
from scipy import ndimage

import fe_slicing as fs

CLASSES = 3


def scene(shape, seed, objects=24):
    """Object k sets bit k in its box. Those of one class may touch, and those of different classes may overlap."""
    rng, cells = np.random.default_rng(seed), np.zeros(shape, "int32")
    for k in range(objects):
        sizes = rng.integers(1, np.array(shape) // (2 if k < CLASSES else 5) + 2)
        box = tuple(map(slice, low := rng.integers(0, np.array(shape) - sizes + 1), low + sizes))
        if not (cells[box] & sum(1 << other for other in range(k % CLASSES, k, CLASSES))).any():
            cells[box] |= 1 << k
    return cells


def detect(cells):
    """Rows of starts, stops, score and class, by falling score."""
    cells, rows = np.asarray(cells), []
    for k in range(31):
        if len(found := np.argwhere(cells >> k & 1)):
            rows.append([*found.min(0), *(found.max(0) + 1), 1 - k / 64, k % CLASSES])
    return np.array(rows, "float32").reshape(-1, 2 * cells.ndim + 2)


def as_dict(image):
    """As torchvision's detectors give them."""
    rows = detect(image)
    return {"boxes": rows[:, [1, 0, 3, 2]], "scores": rows[:, 4], "labels": rows[:, 5].astype("int32")}


def for_batch(images):
    return [as_dict(image[0]) for image in images]


def blobs(shape, seed=0, share=0.4):
    smooth = ndimage.uniform_filter(np.random.default_rng(seed).random(shape), 3)
    return smooth > np.quantile(smooth, 1 - share)


def label(mask):
    return ndimage.label(mask)[0]


def label_each(masks):
    return np.stack([label(mask) for mask in masks])


def segment(mask):
    """A box, as "ijij", and a mask of the piece's shape for each connected component."""
    ids, count = ndimage.label(mask)
    boxes = [[part.start for part in box] + [part.stop for part in box] for box in ndimage.find_objects(ids)]
    masks = ids == np.arange(1, count + 1).reshape(-1, *[1] * ids.ndim)
    return {"boxes": np.reshape(boxes, (-1, 2 * ids.ndim)).astype(int), "masks": masks}


def objects_in(record):
    """Each object's "ijij" box with its cropped mask, in order. The record's masks may be cropped or whole."""
    found = []
    for box, mask in zip(np.asarray(record["boxes"]).astype(int).tolist(), record["masks"], strict=True):
        cells = () if record["masks"].dtype == object else tuple(map(slice, box[: mask.ndim], box[mask.ndim :]))
        found.append((box, mask[cells].tolist()))
    return sorted(found)


def replaying(scene_of, slicer, unslicer, shape):
    """Merge the records that `scene_of` gives for each "xyxy" window."""
    image = np.broadcast_to(np.uint8(0), shape)
    windows = fs.sliced(np.sum, slicer).plan(image).windows
    answers = (scene_of((x.start, y.start, x.stop, y.stop)) for y, x in windows)
    return fs.sliced(lambda piece: next(answers), [slicer, unslicer])(image)
