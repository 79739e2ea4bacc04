"""Running out of device memory."""

import itertools

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.device.support import DEVICE, convolution, measuring, room_for, simulated_only

pytestmark = simulated_only
X = np.random.default_rng(0).normal(size=(1, 2, 64, 96))
WINDOW = (-1, -1, 16, 16)
SLICERS = {
    "windows": fs.SlidingSlicer(WINDOW, overlap=0.5),
    "a finish that overwrites": fs.SlidingSlicer(WINDOW, overlap=0.5, finish=lambda s: s.mul_(2).softmax(1)),
    "sums": fs.SlidingSlicer(WINDOW, overlap=0.5, unslice_mode="sum"),
    "flips": fs.NestedSlicer(fs.SlidingSlicer(WINDOW), fs.FlipSlicer((2, 3))),
    "a mean": [fs.ConcatSlicer(1, axis=2, unslice=()), fs.MeanUnslicer(0)],
}


@pytest.mark.parametrize("slack", [1.02, 1.6, 2.5, 4])
@pytest.mark.parametrize("name", SLICERS)
def test_auto_survives_wherever_one_piece_does(name, slack):
    model = convolution(2, 8).to(DEVICE)
    with measuring() as cost:
        expected = fs.sliced(model, SLICERS[name], join="concat")(X)
    with room_for(slack * cost.peak):
        result = fs.sliced(model, SLICERS[name], slices_per_call="auto", join="concat")(X)
    np.testing.assert_allclose(result, expected, atol=1e-12)


def failing_once(at):
    """A `finish` that runs out of memory on one of the real regions."""
    calls = []

    def finish(scores):
        calls.extend([None] * (scores.shape[-1] > 8))
        if len(calls) == at:
            calls.append(None)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return scores

    finish.calls = calls
    return finish


def with_a_total(model):
    return lambda x: {"map": (y := model(x)), "total": y.sum((1, 2, 3))}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("sink", ["plain", "memory", "store", "lazy"])
def test_a_late_failure_in_a_merge_counts_no_piece_twice(sink, workers, tmp_path, caplog):
    x, model = torch.tensor(X).repeat(1, 1, 6, 1), convolution().to(DEVICE)

    def run(finish, size):
        slicers = [fs.SlidingSlicer(WINDOW, 8, finish=finish, unslice="map")]
        slicers.append(fs.DropUnslicer("total") if sink in ("store", "lazy") else fs.ConcatUnslicer("total"))
        options = {"memory": "20MB"} if sink == "memory" else {}
        tiled = fs.sliced(with_a_total(model), slicers, slices_per_call=size, device=DEVICE, workers=workers, **options)
        if sink == "store":
            return tiled.store({"map": tmp_path / f"{size}.npy"}, x)
        return {"map": np.asarray(tiled.lazy(x)["map"])} if sink == "lazy" else tiled(x)

    result, expected = run(failing_once(38), "auto"), run(None, 1)
    assert "Out of memory" in caplog.text
    for key in expected:
        np.testing.assert_allclose(result[key], expected[key], atol=1e-10)


def test_a_model_with_state_is_refused_before_its_pieces_run_twice():
    position = itertools.count()

    def running(x):
        return x + next(position)

    slicer = fs.SlidingSlicer(WINDOW, finish=failing_once(1))
    with pytest.raises(fs.SlicingError, match="keeps state"):
        fs.sliced(running, slicer, slices_per_call="auto", join="concat", device=DEVICE)(torch.tensor(X))


def test_auto_gives_up_where_one_piece_does_not_fit():
    tiled = fs.sliced(convolution(2, 8).to(DEVICE), SLICERS["windows"], slices_per_call="auto")
    with room_for(60_000), pytest.raises(torch.OutOfMemoryError, match="Bound that with `memory`"):
        tiled(X)


def test_a_batch_whose_merge_fails_is_trained_on_once(caplog):
    batch = {"x": X.repeat(2, 2), "y": np.zeros((1, 3, 128, 96))}

    def trained(finish, size):
        net = fs.build(convolution, "sgd")
        ops = [fs.ModelOp(net, "x", "p"), fs.MeanSquaredError(("p", "y"), "loss"), fs.UpdateOp(net, "loss")]
        slicers = [fs.SlidingSlicer(WINDOW, slice=("x", "y"), unslice="p", finish=finish), fs.MeanUnslicer("loss")]
        fs.Network(ops, slicers=slicers, slices_per_call=size, device=DEVICE).transform(batch, "train")
        return net.weight.detach().cpu()

    torch.testing.assert_close(trained(failing_once(1), "auto"), trained(None, 1))
    assert "Out of memory" in caplog.text
