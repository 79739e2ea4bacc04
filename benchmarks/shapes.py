"""Masks, rotated boxes and a pass over the whole picture beside SAHI's merging; dense nuclei; and very many objects."""

import tempfile
import time
from pathlib import Path

import numpy as np
import shapely
import zarr
from sahi.prediction import ObjectPrediction
from scipy import ndimage

import fe_slicing as fs
from benchmarks import scenes
from benchmarks.measure import extra_megabytes, header, row
from benchmarks.objects import WINDOWS, Detections, beside_sahi, field, sahi
from benchmarks.scenes import SHAPE

SEEDS = range(5)
COLUMNS = ("ours", "our worst", "SAHI's default", "SAHI's best", "which is")


def _for_sahi(scene, outlines_in):
    """Each object with its exact outline, as SAHI takes masks and rotated boxes. `outlines_in` takes a record."""
    predictions = []
    for record, corner in zip(scene.found, scene.corners, strict=True):
        for outline, score in zip(outlines_in(record), record["scores"], strict=True):
            rings = [(np.array(part.exterior.coords) + corner).ravel().tolist() for part in shapely.get_parts(outline)]
            shifted = {"segmentation": rings, "score": score, "full_shape": list(SHAPE)}
            predictions.append(ObjectPrediction(category_id=0, category_name="ship", **shifted))
    return predictions


def _outlines(predictions):
    rings = ([np.reshape(ring, (-1, 2)) for ring in one.mask.segmentation] for one in predictions)
    return np.array([shapely.union_all(shapely.make_valid([*map(shapely.Polygon, own)])) for own in rings])


def _scored(record, rng):
    return {**record, "scores": rng.uniform(0.5, 1, len(record["boxes"]))}


def _with_masks(seed, noise):
    ships, rng = scenes.Ships(seed), np.random.default_rng(seed)
    scene = Detections(SHAPE, lambda at: _scored(scenes.masked_record(ships.seen_in(at, rng, noise), (256, 256)), rng))

    def outlines_in(record):
        crops = [
            mask[box[1] : box[3], box[0] : box[2]] for box, mask in zip(record["boxes"], record["masks"], strict=True)
        ]
        return scenes.outlines_of(record["boxes"], crops)

    found, predictions = scene.ours(), _for_sahi(scene, outlines_in)
    if not noise:
        ours = sorted((box.tolist(), crop.tolist()) for box, crop in zip(found["boxes"], found["masks"], strict=True))
        np.testing.assert_equal(ours, sorted((box, crop.tolist()) for box, crop in map(scenes.crop_of, ships.polygons)))
    score = scenes.shape_f1(scenes.outlines_of(found["boxes"], found["masks"]), ships.polygons)
    return score, lambda setting: scenes.shape_f1(_outlines(sahi(predictions, setting)), ships.polygons)


def _with_angles(seed, noise):
    ships, rng = scenes.Ships(seed), np.random.default_rng(seed)
    scene = Detections(SHAPE, lambda at: _scored({"boxes": scenes.rotated_rows(ships.seen_in(at, rng, noise))}, rng))
    predictions = _for_sahi(scene, lambda record: scenes.polygons_of(record["boxes"]))

    def theirs(setting):
        return scenes.shape_f1(shapely.oriented_envelope(_outlines(sahi(predictions, setting))), ships.polygons)

    return scenes.shape_f1(scenes.polygons_of(scene.ours(format="xywhr")["boxes"]), ships.polygons), theirs


def ships():
    header(f"F1, mean of {len(SEEDS)} crowds of ships", *COLUMNS)
    for name, run in (("masks", _with_masks), ("rotated boxes", _with_angles)):
        for noise in (0, 1.5):
            row(f"{name}, {f'up to {noise} off' if noise else 'exact'}", *beside_sahi(run(n, noise) for n in SEEDS))


def _with_whole_pass(seed, least_share):
    boxes, rng = scenes.all_sizes(seed), np.random.default_rng(seed)
    chain = fs.ChainSlicer(WINDOWS, fs.SlidingSlicer(SHAPE))
    scene = Detections(SHAPE, lambda window: scenes.seen_shrunk(window, boxes, rng, least_share), chain)
    predictions = scene.for_sahi()

    def theirs(setting):
        return scenes.f1(np.array([one.bbox.to_xyxy() for one in sahi(predictions, setting)]), boxes)

    return scenes.f1(scene.ours(), boxes), theirs


def sizes():
    header(f"F1, mean of {len(SEEDS)} crowds of all sizes", *COLUMNS)
    for name, least_share in (("whole objects", 1), ("parts of 30% or more", 0.3), ("any part", 0)):
        row(f"the detector finds {name}", *beside_sahi(_with_whole_pass(seed, least_share) for seed in SEEDS))


def nuclei():
    halos = (4, 6, 8, 12, 16)
    header("ids for 10,000 nuclei", "tile", *(f"halo {halo}" for halo in halos))
    for tile in ((100, 100), (44, 44, 44)):
        counts = []
        for halo in halos:
            seeds, model = scenes.nuclei(10_000, len(tile))
            counts.append(int(fs.sliced(model, [fs.HaloSlicer(tile, halo), fs.InstanceUnslicer()])(seeds).max()))
        row("x".join(map(str, seeds.shape)), "x".join(map(str, tile)), *counts)


def _slide(path, side):
    """A Zarr array with `side` by `side` discs of 8 to 20 cells, 24 cells apart."""
    y, x = np.mgrid[:24, :24] - 11.5
    discs = np.hypot(y, x) < np.random.default_rng(0).uniform(4, 10, (side, side, 1, 1))
    return zarr.create_array(
        path, data=np.roll(discs.swapaxes(1, 2).reshape(24 * side, -1), 5, (0, 1)), chunks=(512, 512)
    )


def _measured(call):
    results, start = [], time.perf_counter()
    memory = extra_megabytes(lambda: results.append(call()))
    return results[0], time.perf_counter() - start, memory


def scaling(folder):
    header("objects", "merged", "s without the model", "µs an object", "extra MB", "bytes an object")
    for side in (100, 316, 1000):
        found, seconds, memory = _measured(field(side).ours)
        row("boxes", len(found), seconds, *_each(seconds, memory, len(found)))
    for side in (32, 100, 316):
        slide, in_model = _slide(folder / f"{side}.zarr", side), []

        def segment(tile, in_model=in_model):
            start, (ids, count) = time.perf_counter(), ndimage.label(tile)
            boxes = [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(ids)]
            record = {"boxes": np.reshape(boxes, (-1, 4)), "masks": ids == np.arange(1, count + 1)[:, None, None]}
            in_model.append(time.perf_counter() - start)
            return record

        found, seconds, memory = _measured(
            lambda at=slide, model=segment: fs.sliced(model, [WINDOWS, fs.BoxUnslicer()])(at)
        )
        np.testing.assert_equal(count := len(found["masks"]), ndimage.label(slide[:])[1])
        row("masks on a lazy slide", count, seconds - sum(in_model), *_each(seconds - sum(in_model), memory, count))


def _each(seconds, memory, count):
    return round(1e6 * seconds / count), round(memory), round(1e6 * memory / count)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part in (ships, sizes, nuclei, lambda: scaling(Path(temporary))):
            part()
            print()
