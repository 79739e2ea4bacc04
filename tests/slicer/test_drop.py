"""DropUnslicer."""

from collections import namedtuple

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import close, every_backend, noise, run, same


def model(x):
    return {"y": 2 * x, "level": x.mean(), "rest": {"any": [x[:1, :3], None]}}


@every_backend
@pytest.mark.parametrize("per_call", [1, 3])
def test_what_could_not_be_merged_is_discarded(backend, per_call):
    def model(x):
        return {"y": 2 * x, "level": x.mean()}

    x, slicers = noise(2, 20), [fs.SlidingSlicer((-1, 4)), fs.DropUnslicer("level")]
    found = run(model, slicers, x, backend, slices_per_call=per_call, join="concat")
    assert list(found) == ["y"]
    close(found["y"], 2 * x)


def test_other_containers_keep_their_places():
    Pair, slicers = namedtuple("Pair", "first second"), [fs.ConcatSlicer(2), fs.DropUnslicer(0)]
    found = fs.sliced(lambda x: Pair(x.sum(), x), slicers)(np.arange(5))
    assert found.first is None and found.second.tolist() == [0, 1, 2, 3, 4]


def test_verify_store_and_config():
    x, drop = noise(2, 20), fs.DropUnslicer(["level", "rest"])
    tiled = fs.sliced(model, [fs.SlidingSlicer((-1, 4)), fs.from_config(drop.get_config())])
    assert tiled.verify(x) == 0
    same(tiled.store({"y": np.zeros_like(x)}, x)["y"], 2 * x)


def test_a_weight_can_be_used_and_dropped():
    slicers = [fs.ConcatSlicer(2), fs.MeanUnslicer("mean", weight="n"), fs.DropUnslicer("n")]
    tiled = fs.sliced(lambda x: {"mean": x[x > 0].mean(), "n": (x > 0).sum()}, slicers)
    assert tiled(x := np.array([0.0, 1, 3, 5])) == {"mean": 3}
    assert tiled.verify(x) == 0


def test_beside_boxes():
    def detector(x):
        return {"boxes": np.array([[1.0, 1, 2, 2]]), "scores": np.ones(1), "features": x}

    slicers = [fs.SlidingSlicer((8, 8), 4), fs.BoxUnslicer(threshold=None), fs.DropUnslicer("features")]
    found = fs.sliced(detector, slicers)(np.zeros((8, 12)))
    assert {key: len(value) for key, value in found.items()} == {"boxes": 2, "scores": 2}


def test_in_a_network_and_by_hand():
    slicers = [fs.ConcatSlicer(2, slice="x", unslice="y"), fs.DropUnslicer("z")]
    network = fs.Network([fs.LambdaOp(lambda x: (x + 1, x.sum()), "x", ["y", "z"])], slicers=slicers)
    batch = {"x": np.arange(5)}
    assert list(network.transform(batch, "infer")) == ["x", "y"]
    assert network.predict_on_batch(batch["x"]).tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(KeyError, match="DropUnslicer discards it"), network("eval", desired_output_keys=["z"]):
        network.run_step(batch)
    pieces = [{**piece, "y": piece["x"], "z": 1} for piece in fs.forward_slicers(slicers, batch)]
    assert list(fs.reverse_slicers(slicers, pieces, batch)) == ["x", "y"]


def test_bad_input():
    with pytest.raises(fs.SlicingError, match="names no key"):
        fs.DropUnslicer(None)
    with pytest.raises(fs.SlicingError, match="DropUnslicer unslices 'levle'"):
        fs.sliced(model, [fs.ConcatSlicer(1), fs.DropUnslicer("levle")])(noise(2, 4))
    with pytest.raises(fs.SlicingError, match="discards every output"):
        fs.sliced(np.abs, [fs.ConcatSlicer(1), fs.DropUnslicer(0)])(noise(2, 4))
