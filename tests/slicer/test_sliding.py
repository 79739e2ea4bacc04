import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import Recorder, close, every_backend, identity, noise, run, same

# Measured by running FastEstimator 1.7.0 (https://github.com/fastestimator/fastestimator).
CASES = json.loads((Path(__file__).parents[1] / "data" / "fastestimator_sliding.json").read_text())["cases"]


def pooled(x):
    return x.reshape(*x.shape[:-2], x.shape[-2] // 2, 2, -1, 2).mean((-3, -1))


@every_backend
@pytest.mark.parametrize("case", CASES)
def test_fastestimator_cases(backend, case):
    x = np.arange(np.prod(case["shape"]), dtype="float32").reshape(case["shape"])
    arguments = {**case["args"], "fill": case["args"]["pad_val"]}  # FastEstimator fills gaps with its pad_val.
    slicer = fs.SlidingSlicer(slice="x", **arguments)
    pieces = slicer._slice_batch(fs.to_tensor(x, backend))
    found = [{"shape": list(p.shape), "first": p.flat[0], "last": p.flat[-1]} for p in map(fs.to_number, pieces)]
    assert found == case["pieces"]
    expected = np.reshape(case["merged"], case["shape"])
    close(slicer._unslice_batch([piece + 100 * i for i, piece in enumerate(pieces)], "x"), expected, 1e-6)
    offsets = iter(range(0, 10_000, 100))
    close(run(lambda piece: piece + next(offsets), fs.SlidingSlicer(**arguments), x, backend), expected, 1e-6)


@every_backend
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((10,), {"window_size": (4,)}),
        ((4, 4, 3), {"window_size": (4, 4, 1), "overlap": 0.25}),
        ((844, 1280), {"window_size": (256, 256), "strides": 128}),
    ],
)
def test_the_default_covers_every_cell(backend, shape, arguments):
    x = noise(*shape)
    close(run(identity, fs.SlidingSlicer(**arguments), x, backend), x)


@every_backend
@pytest.mark.parametrize(
    ("pad_mode", "seen"),
    [
        ("cover", [1, 2, 3, 0, 0]),
        ("mirror", [1, 2, 3, 2, 1]),
        ("edge", [1, 2, 3, 3, 3]),
        ("partial", [1, 2, 3]),
    ],
)
@pytest.mark.parametrize("stride", [1, 5, 9])
def test_a_window_longer_than_the_axis(backend, pad_mode, seen, stride):
    model = Recorder(lambda x: 2 * x)
    assert run(model, fs.SlidingSlicer((5,), stride, pad_mode), np.float32([1, 2, 3]), backend).tolist() == [
        2,
        4,
        6,
    ]
    assert [call.tolist() for call in model.calls] == [seen]


@every_backend
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((3,), (11,)),
        ((1, 2), (3, 7)),
        ((1, 5, 5, 3), (-1, 6, 9, -1)),
        ((1, 2, 3, 2, 1, 3), (-1, 3, 4, 3, 2, 7)),
    ],
)
def test_mirror_equals_padding_the_whole(backend, shape, window):
    x = noise(*shape, dtype="int64") + (0 if backend == "jax" else 2**60)
    [piece] = fs.SlidingSlicer(window, pad_mode="mirror")._slice_batch(fs.to_tensor(x, backend))
    assert (
        fs.to_number(piece).tolist()
        == np.pad(x, [(0, max(0, w - n)) for w, n in zip(window, shape, strict=True)], "reflect").tolist()
    )


@every_backend
def test_outputs_take_their_channels_from_the_model(backend):
    x, slicer = noise(2, 3, 9), fs.SlidingSlicer((-1, -1, 4), overlap=0.5)
    close(run(lambda p: p[:, :1], slicer, x, backend), x[:, :1])
    close(run(lambda p: p.repeat(3, 1), slicer, x[:, :1], backend), x[:, :1].repeat(3, 1))


@pytest.mark.parametrize("keys", [("image", "label"), ("label", "image")])
def test_keys_keep_their_own_channels_and_options(keys):
    batch = {"image": noise(3, 5), "label": noise(1, 5, dtype="uint8")}
    slicers = [fs.SlidingSlicer((-1, 4), 2, "constant", {"label": 255}, keys, unslice_mode={"label": "max"})]
    pieces = fs.forward_slicers(slicers, batch)
    assert (pieces[-1]["image"][0, -1], pieces[-1]["label"][0, -1]) == (0, 255)
    result = fs.reverse_slicers(slicers, pieces, batch)
    same(result["image"], batch["image"])
    same(result["label"], batch["label"])


def test_unslice_shape():
    x = noise(3, 9)
    close(fs.sliced(identity, fs.SlidingSlicer((-1, 4), unslice_shape=(-1, 9)))(x), x)
    with pytest.raises(fs.SlicingError, match=r"unslice_shape is \(4, 9\).*\(3, 9\)"):
        fs.sliced(identity, fs.SlidingSlicer((-1, 4), unslice_shape=(4, 9)))(x)
    never_cut = fs.SlidingSlicer((-1, 4), unslice="y", unslice_shape=(-1, 9))
    close(never_cut._unslice_batch([x[:, :4], x[:, 4:8], x[:, 5:]], "y"), x)


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 4])
def test_squeeze_window(backend, slices_per_call):
    x, model = noise(2, 3, 5, 7), Recorder(lambda p: p[:, :1].repeat(2, -1))
    slicer = fs.SlidingSlicer((-1, -1, 1, 4), squeeze_window=True, scale=2)
    close(run(model, slicer, x, backend, slices_per_call=slices_per_call, join="concat"), x[:, :1].repeat(2, -1))
    assert model.shapes[0] == (2 * slices_per_call, 3, 4)


@every_backend
def test_out_axes(backend):
    x = noise(2, 3, 9, 7)
    window = {"window_size": (-1, -1, 4, 3), "overlap": 0.5, "unslice_mode": "gaussian"}
    close(run(lambda p: p.sum(1), fs.SlidingSlicer(**window, out_axes=(1, 2)), x, backend), x.sum(1))
    close(run(np.transpose, fs.SlidingSlicer(**window, out_axes=(1, -4)), x, backend), x.T)
    planes = fs.SlidingSlicer((-1, -1, 1, 4), squeeze_window=True, out_axes=(1, 2))
    close(run(lambda p: p.sum(1), planes, x, backend, slices_per_call=3), x.sum(1))


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 4])
def test_mixed_outputs_each_follow_their_own_rule(backend, slices_per_call):
    def model(x):
        return {"a": x + 1, "b": pooled(x), "vector": x.max((2, 3)), "level": x.mean((1, 2, 3))}

    x = noise(1, 1, 8, 8)
    slicers = [
        fs.SlidingSlicer((-1, -1, 4, 4), 2, scale={"b": Fraction(1, 2)}, unslice_mode={"vector": "grid"}),
        fs.MaxUnslicer("level"),
    ]
    result = run(model, slicers, x, backend, slices_per_call=slices_per_call)
    windows = np.lib.stride_tricks.sliding_window_view(x, (4, 4), (2, 3))[:, :, ::2, ::2]
    assert list(result) == ["a", "b", "vector", "level"]
    close(result["a"], x + 1)
    close(result["b"], pooled(x))
    close(result["vector"], windows.max((4, 5)))
    close(result["level"], windows.mean((4, 5)).max((1, 2, 3)))


def test_scale_with_an_odd_length():
    x = noise(7, 9)
    with pytest.raises(fs.SlicingError, match="between output cells.*pad_mode='constant'"):
        fs.sliced(pooled, fs.SlidingSlicer((4, 4), 2, scale=0.5))(x)
    close(
        fs.sliced(pooled, fs.SlidingSlicer((4, 4), 2, "edge", scale=0.5))(x),
        pooled(np.pad(x, (0, 1), "edge")),
    )


@every_backend
def test_an_undeclared_size_change_names_both_remedies(backend):
    with pytest.raises(fs.SlicingError, match=r"SlidingSlicer, key 0: .*\(6,\).*\(4,\).*scale.*HaloSlicer"):
        run(lambda p: p[1:-1], fs.SlidingSlicer((6,), 4), noise(12), backend)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_size": (0,)}, "at least 1, or -1"),
        ({"window_size": (-1,)}, "cuts no axis"),
        ({"window_size": (4,), "overlap": 1}, "below 1"),
        ({"window_size": (4,), "overlap": 0.5, "strides": 2}, "only one"),
        ({"window_size": (4, 4), "strides": (1, 2, 3)}, "each of the 2"),
        ({"window_size": (4,), "pad_mode": "circular"}, "pad_mode must be one of"),
        ({"window_size": (4,), "unslice_mode": "median"}, "unslice_mode must be one of"),
        ({"window_size": (6,), "strides": 3, "scale": 0.25}, "try window 8 and stride 4"),
        ({"window_size": (-1, 4), "scale": (2, 2)}, "not cut"),
        ({"window_size": (4,), "unslice_mode": "grid", "scale": 2}, "no meaning"),
        ({"window_size": (4,), "slice": "x", "fill": {"z": 1}}, r"entry for \['z'\]"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fs.SlicingError, match=f"SlidingSlicer.*{message}"):
        fs.SlidingSlicer(**arguments)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": noise(8), "y": noise(8)}, r"key 'x' has shape \(8,\).*2 entries"),
        ({"x": noise(2, 8), "y": noise(2, 9)}, "'x' and 'y'.*differ on cut axis 1"),
        ({"x": noise(2, 0), "y": noise(2, 0)}, "key 'x'.*empty on cut axis 1"),
        ({"x": np.float32(1), "y": noise(2, 8)}, "key 'x' is a scalar"),
        ({"x": noise(2, 8), "z": 1}, r"key 'y'.*present are \['x', 'z'\]"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(fs.SlicingError, match=f"SlidingSlicer.*{message}"):
        fs.forward_slicers([fs.SlidingSlicer((-1, 4), slice=("x", "y"))], batch)
