"""Joining pieces for one call must not change what each of them gives."""

import keras
import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import skimage.data
import torch

import fe_slicing as fs
from tests.support import Recorder, close, every_backend, every_trainer, identity, in_numpy, noise, run, same

PHOTOGRAPH = skimage.data.camera().astype("float32")


def blur(x):
    return scipy.ndimage.uniform_filter(x, 5)


@every_backend
@pytest.mark.parametrize(
    ("model", "slicer", "x", "slices_per_call"),
    [
        (lambda t: t - t.mean(), fs.SlidingSlicer((4,)), np.arange(8.0), 2),
        (np.cumsum, fs.SlidingSlicer((4,)), np.arange(8.0), "auto"),
        (blur, fs.SlidingSlicer((256, 256)), PHOTOGRAPH, 4),
        (blur, fs.SlidingSlicer((64, 64)), np.pad(PHOTOGRAPH, ((128, 0), (0, 0))), 4),
        (lambda x: blur(x) > 128, fs.SlidingSlicer((256, 256), unslice_mode="crop"), PHOTOGRAPH, 2),
        (lambda x: scipy.special.softmax(x, 0), fs.SlidingSlicer((-1, 4, 4)), noise(3, 8, 8), 2),
        (lambda x: scipy.special.softmax(x, 1), fs.AxisSlicer(0), noise(4, 2, 3, 8, 8), 2),
        (blur, fs.AxisSlicer(2), noise(9, 9, 4), 2),
        (np.cumsum, fs.FlipSlicer(0), noise(5), 2),
        (blur, fs.NestedSlicer(fs.AxisSlicer(2), fs.SlidingSlicer((8, 8))), noise(16, 16, 2), 3),
    ],
)
def test_a_model_that_sees_across_the_join_is_refused(backend, model, slicer, x, slices_per_call):
    tiled = fs.sliced(in_numpy(model, backend), slicer, slices_per_call=slices_per_call)
    for _ in range(2):
        with pytest.raises(fs.SlicingError, match="slices_per_call changes the output 0.*join='stack'"):
            tiled(fs.to_tensor(x, backend))


@pytest.mark.parametrize("margin", [0, 48])
def test_store_refuses_it_too(margin, tmp_path):
    tiled = fs.sliced(blur, fs.SlidingSlicer((32, 32), overlap=0.25), slices_per_call=4)
    with pytest.raises(fs.SlicingError, match="slices_per_call changes"):
        tiled.store(tmp_path / "out.npy", np.pad(PHOTOGRAPH[100:196, 200:296], ((margin, 0), (0, 0))))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x - x.mean(),
        lambda x: x / x.sum(),
        lambda x: (x - x.min()) / (np.ptp(x) + 1e-6),
        lambda x: (x > x.mean()).astype("uint8"),
        lambda x: x + x[0],
    ],
)
@pytest.mark.parametrize("pad_calls", [False, True])
@pytest.mark.parametrize("data", ["alike", "blank ends"])
def test_mixing_is_seen_along_a_real_batch_axis_too(model, pad_calls, data):
    x = abs(noise(1, 1, 256, 1024)) + 1
    if data == "blank ends":
        x[..., :256] = x[..., -256:] = 1
    tiled = fs.sliced(model, fs.SlidingSlicer((..., 256, 256)), slices_per_call=4, pad_calls=pad_calls)
    with pytest.raises(fs.SlicingError, match="slices_per_call changes the output"):
        tiled(x)


def test_a_model_that_takes_only_batches_or_only_full_ones_is_checked():
    def model(x, sizes):
        assert x.ndim == 3 and len(x) in sizes
        return x - x.mean()

    for sizes in ((1, 2, 4), (4,)):
        with pytest.raises(fs.SlicingError, match="slices_per_call changes the output"):
            fs.sliced(model, fs.AxisSlicer(0), slices_per_call=4)(noise(4, 3, 3), sizes)


def test_rows_that_only_happen_to_be_as_many_as_the_pieces_are_refused():
    x = np.zeros((4, 6))
    x[0, :3] = x[2, 4] = 1
    with pytest.raises(fs.SlicingError, match="cannot be split by piece"):
        fs.sliced(lambda b: np.argwhere(b)[:, 1], [fs.ConcatSlicer(1), fs.StackUnslicer()], slices_per_call=4)(x)
    for size in (2, 3):
        with pytest.raises(fs.SlicingError, match="cannot be split by piece|slices_per_call changes"):
            fs.sliced(lambda b: b.sum(0), [fs.ConcatSlicer(1), fs.SumUnslicer()], slices_per_call=size)(noise(6, size))


def test_the_check_is_made_once_and_not_under_a_join():
    model, x = Recorder(), noise(2, 8, 8)
    tiled = fs.sliced(model, fs.SlidingSlicer((-1, 4, 4)), slices_per_call=4)
    same(tiled(x), x)
    same(tiled(x), x)
    assert [shape[0] for shape in model.shapes] == [4, 2, 2, 8, 8]
    fs.sliced(model := Recorder(), fs.SlidingSlicer((-1, 4, 4)), slices_per_call=4, join="concat")(x)
    assert len(model.calls) == 1


def test_a_model_may_squeeze_a_batch_of_one():
    x = noise(4, 3)
    same(fs.sliced(lambda b: b[:, :1].squeeze(), fs.ConcatSlicer(1), slices_per_call=2)(x), x[:, 0])


def test_models_that_are_right_as_they_are_keep_working():
    x = torch.from_numpy(noise(6, 2, 9, 9))
    for model in (torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.BatchNorm2d(2).eval()):  # The second needs a batch.
        close(fs.sliced(model, fs.AxisSlicer(0), slices_per_call=4)(x), model(x))

    def rounds_by_batch_size(piece):
        return np.floor(piece + 1e-3 * len(piece))

    x = noise(200, 40)
    close(fs.sliced(rounds_by_batch_size, fs.SlidingSlicer((4, -1)), slices_per_call=2)(x), np.floor(x + 8e-3))


def test_the_check_changes_neither_a_random_stream_nor_running_statistics():
    def outcome(model, **options):
        torch.manual_seed(0)
        return fs.sliced(model, fs.SlidingSlicer((4, 4)), slices_per_call=2, gradients=True, **options)(x)

    x = torch.from_numpy(noise(8, 8))
    same(outcome(torch.rand_like), outcome(torch.rand_like, join="concat"))
    outcome(norm := torch.nn.BatchNorm1d(4))
    assert norm.num_batches_tracked == 2


def test_another_shape_alone_is_refused_until_join_says_which_is_meant():
    x = noise(4, 3, 5)
    with pytest.raises(fs.SlicingError, match=r"shape \(5,\), but alone with \(3,\)"):
        fs.sliced(lambda batch: batch.sum(1), fs.AxisSlicer(0), slices_per_call=2)(x)
    close(fs.sliced(lambda batch: batch.sum(1), fs.AxisSlicer(0), slices_per_call=2, join="stack")(x), x.sum(1))


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3, "auto"])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((8, 8, -1), 5, "partial", unslice_mode="hann"),
        fs.SlidingSlicer((8, 8, -1), skip=lambda piece: False),
        fs.HaloSlicer((6, 6, -1), 2),
        fs.NestedSlicer(fs.SlidingSlicer((8, 8, -1)), fs.FlipSlicer((0, 1))),
    ],
)
def test_stack_gives_bare_tiles_to_a_model_that_wants_batches(backend, slices_per_call, slicer):
    def model(batch):
        assert batch.ndim == 4
        return np.stack([blur(tile) for tile in batch])

    x = noise(19, 14, 3)
    close(run(model, slicer, x, backend, slices_per_call=slices_per_call, join="stack"), fs.sliced(blur, slicer)(x))


def test_stack_in_verify_store_and_with_per_sample():
    def model(batch, gain):
        return scipy.ndimage.uniform_filter(batch, (1, 3, 3)) * gain[:, None, None]

    x, gain = noise(13, 11), np.array(2.0)
    tiled = fs.sliced(model, fs.HaloSlicer((4, 4), 1), slices_per_call=3, join="stack", per_sample=1)
    assert tiled.verify(x, gain) < 1e-6
    close(tiled.store(np.empty(x.shape), x, gain), 2 * scipy.ndimage.uniform_filter(x, 3))
    assert fs.sliced(lambda batch: batch.cumsum(1), fs.AxisSlicer(0), join="stack").verify(x) == 0


def test_concat_joins_pieces_that_would_be_stacked():
    model, x = Recorder(), noise(4, 3, 5)
    same(fs.sliced(model, fs.AxisSlicer(0), slices_per_call=2, join="concat")(x), x)
    assert model.shapes == [(6, 5)] * 2
    with pytest.raises(fs.SlicingError, match="join must be one of"):
        fs.sliced(identity, fs.AxisSlicer(0), join="cat")


@every_trainer
def test_a_network_is_checked_and_takes_join(backend):
    model = torch.nn.Softmax(-2) if backend == "torch" else keras.layers.Softmax(-2)
    ops, x = [fs.LambdaOp(abs, "x", "a"), fs.ModelOp(model, "a", "y")], noise(8, 8)
    slicer = fs.SlidingSlicer((4, 4), slice="x", unslice="y")
    with pytest.raises(fs.SlicingError, match="slices_per_call changes the output 'y'"):
        fs.Network(ops, slicers=slicer, slices_per_call=2).transform({"x": x}, "infer")
    for slices_per_call in (1, 3):
        network = fs.Network(ops, slicers=slicer, slices_per_call=slices_per_call, join="stack")
        close(
            network.transform({"x": x}, "infer")["y"], fs.Network(ops, slicers=slicer).transform({"x": x}, "infer")["y"]
        )


def test_the_check_leaves_a_training_network_as_it_was():
    def trained(**options):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.Dropout().eval()]
        model = fs.build(lambda: torch.nn.Sequential(*layers), "sgd")
        ops = [
            fs.ModelOp(model, "x", "p"),
            fs.MeanSquaredError(("p", "x"), "e"),
            fs.UpdateOp(model, "e", merge_grad="batch"),
        ]
        slicers = [fs.AxisSlicer(0, "x", None), fs.MeanUnslicer("e")]
        fs.Network(ops, slicers=slicers, slices_per_call=2, **options).transform({"x": noise(4, 3)}, "train")
        assert [layer.training for layer in layers] == [True, True, False]
        return layers[0].weight

    same(trained(), trained(join="stack"))


@pytest.mark.parametrize(
    "record", [lambda v: {"value": v[None]}, lambda v: np.full((1, 4), v), lambda v: np.full(2, v)]
)
@pytest.mark.parametrize(
    ("size", "options"), [(2, {}), (1, {}), (1, {"slices_per_call": 2, "join": "concat"}), (1, {"slices_per_call": 2})]
)
def test_a_list_with_an_entry_for_each_sample_is_refused(record, size, options):
    slicers, x = [fs.ConcatSlicer(size), fs.StackUnslicer()], np.arange(4.0)
    refusal = "an entry for each of the call's.*dtype=object|cannot be split by piece|alone with \\(2,\\)"
    for model in (lambda x: list(map(record, x)), lambda x: {"found": list(map(record, x))}):
        with pytest.raises(fs.SlicingError, match=refusal):
            fs.sliced(model, slicers, **options)(x)
    slicers = [fs.ConcatSlicer(size, 0, "x", None), fs.StackUnslicer("y")]
    with pytest.raises(fs.SlicingError, match=refusal):
        fs.Network([fs.ModelOp(model, "x", "y")], slicers=slicers, **options).transform({"x": x}, "infer")


def test_a_list_of_outputs_may_be_as_long_as_a_piece():
    slicers, x = [fs.ConcatSlicer(2), fs.MeanUnslicer()], noise(4, 6)
    level, profile = fs.sliced(lambda x: [x.mean(), x.mean(0)], slicers)(x)
    close(level, x.mean())
    close(profile, x.mean(0))


def test_records_in_an_array_come_back_in_order_and_feature_maps_as_a_list():
    for slicers in ([fs.ConcatSlicer(2), fs.ConcatUnslicer()], fs.ConcatSlicer(3)):
        records = fs.sliced(lambda x: np.array([{"value": v} for v in x], dtype=object), slicers)(np.arange(4))
        assert [record["value"] for record in records] == [0, 1, 2, 3]
    fine, coarse = fs.sliced(lambda x: [x, x[:, ::2]], fs.ConcatSlicer(2))(x := noise(4, 6))
    same(fine, x)
    same(coarse, x[:, ::2])
