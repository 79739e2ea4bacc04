"""Boxes beside SAHI's merging, and instance ids beside dask-image's `label`."""

import itertools
import tempfile
from pathlib import Path

import dask.array
import dask_image.ndmeasure
import numpy as np
import zarr
from sahi.postprocess.combine import GreedyNMMPostprocess, NMMPostprocess, NMSPostprocess
from sahi.prediction import ObjectPrediction
from scipy import ndimage

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds
from benchmarks.scenes import SHAPE, crowd, f1, seen_in

WINDOWS = fs.SlidingSlicer((256, 256), overlap=0.25)
SAHI_DEFAULT = (GreedyNMMPostprocess, 0.5, "IOS")
SAHI_SETTINGS = list(
    itertools.product((GreedyNMMPostprocess, NMMPostprocess, NMSPostprocess), (0.1, 0.3, 0.5, 0.7, 0.9), ("IOS", "IOU"))
)


class Detections:
    """Each window's boxes, found beforehand, so that both libraries get the same and only merging is timed."""

    def __init__(self, shape, detect, slicer=WINDOWS):
        self.image, self.slicer = np.broadcast_to(np.uint8(0), shape), slicer
        windows = fs.sliced(np.sum, slicer).plan(self.image).windows
        self.found = [detect((x.start, y.start, x.stop, y.stop)) for y, x in windows]
        self.corners = [(x.start, y.start) for y, x in windows]

    def ours(self, **options):
        """The whole sliced call: cutting the windows and shifting the boxes count too."""
        answers = iter(self.found)
        return fs.sliced(lambda window: next(answers), [self.slicer, fs.BoxUnslicer(**options)])(self.image)

    def for_sahi(self):
        shifted = (boxes[:, :4] + np.tile(corner, 2) for boxes, corner in zip(self.found, self.corners, strict=True))
        pairs = zip(np.vstack(list(shifted)).tolist(), np.vstack(self.found)[:, 4:].tolist(), strict=True)
        return [ObjectPrediction(box, int(label), "object", score=score) for box, (score, label) in pairs]


def sahi(predictions, setting=SAHI_DEFAULT):
    kind, threshold, metric = setting
    return kind(threshold, metric, class_agnostic=False)(list(predictions))  # It writes merged boxes into the list.


def of_crowd(seed, **options):
    boxes, rng = crowd(seed), np.random.default_rng(seed)
    return Detections(SHAPE, lambda window: seen_in(window, boxes, rng, **options))


def beside_sahi(scenes):
    """Our mean and worst F1, and SAHI's by default and at its best. A scene is our F1, and SAHI's for any setting."""
    ours, theirs = zip(*scenes, strict=True)
    means = {setting: np.mean([score(setting) for score in theirs]) for setting in SAHI_SETTINGS}
    kind, threshold, metric = best = max(means, key=means.get)
    figures = (np.mean(ours), min(ours), means[SAHI_DEFAULT], means[best])
    return *(f"{one:.3f}" for one in figures), f"{kind.__name__.removesuffix('Postprocess')}, {metric} {threshold}"


def _in_crowd(seed, **options):
    scene = of_crowd(seed, **options)
    predictions = scene.for_sahi()

    def theirs(setting):
        return f1(np.array([one.bbox.to_xyxy() for one in sahi(predictions, setting)]), crowd(seed))

    return f1(scene.ours(), crowd(seed)), theirs


def accuracy():
    header("F1, mean of 10 crowds", "ours", "our worst", "SAHI's default", "SAHI's best", "which is")
    for are_ellipses, noise in itertools.product((False, True), (0, 1.5)):
        name = f"{'ellipses' if are_ellipses else 'rectangles'}, {f'sides up to {noise} off' if noise else 'exact'}"
        row(name, *beside_sahi(_in_crowd(seed, are_ellipses=are_ellipses, noise=noise) for seed in range(10)))


def field(side):
    """`side` by `side` objects of 8 to 30 cells, about 20 cells apart, so that many overlap."""
    rng = np.random.default_rng(0)
    low = 20 * np.stack(np.meshgrid(range(side), range(side)), -1) + rng.integers(0, 10, (side, side, 2))
    boxes = np.concatenate([low, low + rng.integers(8, 31, low.shape)], -1).astype(float)

    def detect(window):
        left, top, right, bottom = (cell // 20 for cell in window)
        return seen_in(window, boxes[max(0, top - 2) : bottom + 1, max(0, left - 2) : right + 1].reshape(-1, 4), rng)

    return Detections((20 * side + 20,) * 2, detect)


def merging():
    header("objects", "boxes", "ours, s", "SAHI, s", "SAHI / ours")
    for objects, scene in ((253, of_crowd(0)), (70**2, field(70)), (200**2, field(200))):
        predictions = scene.for_sahi()
        time = seconds({"ours": scene.ours, "SAHI": lambda predictions=predictions: sahi(predictions)})
        row(objects, len(predictions), time["ours"], time["SAHI"], time.ratio("SAHI", "ours"))


def blobs(shape):
    smooth = ndimage.uniform_filter(np.random.default_rng(0).random(shape, "float32"), 9)
    return smooth > np.quantile(smooth[::7], 0.8)


def labeller(tile):
    slicers = [fs.HaloSlicer(tile, halo=1), fs.InstanceUnslicer(threshold=0)]
    return fs.sliced(lambda piece: ndimage.label(piece)[0], slicers)


def labelling():
    header("mask", "tile", "objects", "ours, s", "dask-image, s", "dask-image / ours", "SciPy whole, s")
    for shape, tile in (((4096, 4096), (1024, 1024)), ((4096, 4096), (2048, 2048)), ((256,) * 3, (128,) * 3)):
        mask, ours = blobs(shape), labeller(tile)
        contenders = {
            "ours": lambda mask=mask, ours=ours: ours(mask),
            "dask": lambda mask=mask, tile=tile: dask_image.ndmeasure.label(
                dask.array.from_array(mask, tile, name=False)
            )[0].compute(scheduler="synchronous"),
            "whole": lambda mask=mask: ndimage.label(mask)[0],
        }
        np.testing.assert_array_equal(ids := ours(mask), contenders["whole"]())
        time = seconds(contenders, rounds=3)
        sizes = ("x".join(map(str, own)) for own in (shape, tile))
        row(*sizes, int(ids.max()), time["ours"], time["dask"], time.ratio("dask", "ours"), time["whole"])


def storing(folder):
    header('store, memory="64MB"', "result, MB", "objects", "s", "extra MB")
    patch = blobs((4096, 4096))
    for side in (2, 4):
        source = zarr.create_array(folder / f"{side}.zarr", data=np.tile(patch, (side, side)), chunks=(1024, 1024))
        out, memory = folder / f"ids{side}.zarr", []

        def run(source=source, out=out, memory=memory):
            memory.append(extra_megabytes(lambda: labeller((512, 512)).store(out, source, memory="64MB")))

        time = seconds({"ours": run}, rounds=1, warm_up=False)["ours"]
        ids = dask.array.from_zarr(out)
        row("x".join(map(str, source.shape)), round(ids.nbytes / 1e6), int(ids.max().compute()), time, round(memory[0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part in (accuracy, merging, labelling, lambda: storing(Path(temporary))):
            part()
            print()
