from fractions import Fraction

import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fe_slicing as fs
from tests.support import Recorder, close, every_backend, identity, noise, run


class UNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.below = UNet(depth - 1) if depth else None

    def forward(self, x):
        x = torch.tanh(self.down(x))
        if self.below is None:
            return x
        coarse = self.below(nn.functional.max_pool2d(x, 2, ceil_mode=True))
        return self.up(x + nn.functional.interpolate(coarse, scale_factor=2)[..., : x.shape[2], : x.shape[3]])


def keras_net(rank, dtype, *layers):
    return keras.Sequential([keras.Input((None,) * rank + (2,), dtype=dtype), *layers])


def keras_unet(dtype):
    def level(x, depth):
        x = keras.layers.Conv2D(2, 3, padding="same", activation="tanh", dtype=dtype)(x)
        if not depth:
            return x
        coarse = level(keras.layers.MaxPool2D(dtype=dtype)(x), depth - 1)
        return keras.layers.Add(dtype=dtype)([x, keras.layers.Conv2DTranspose(2, 2, 2, dtype=dtype)(coarse)])

    image = keras.Input((None, None, 2), dtype=dtype)
    return keras.Model(image, level(image, 3))


def conv(rank, dtype, size=3, **options):
    return getattr(keras.layers, f"Conv{rank}D")(2, size, activation="tanh", dtype=dtype, **options)


# name: (model from dtype, slicer arguments, tile, sizes)
PLANES = [(37, 53), (7, 9)]
TORCH = {
    "padded": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 5, padding=2, padding_mode="reflect")
        ),
        {"halo": 3},
        10,
        PLANES,
    ),
    "valid": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Conv2d(3, 1, 5)),
        {"halo": 3, "valid": True},
        10,
        PLANES,
    ),
    "super": (
        lambda: nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.PixelShuffle(4), nn.Conv2d(1, 1, 3, padding=1)),
        {"halo": 2, "scale": 4},
        10,
        PLANES,
    ),
    "unet": (lambda: UNet(3), {"halo": 29, "align": 8}, 20, [(157, 131), (7, 9)]),
    "dilated": (
        lambda: nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=d, dilation=d) for d in (1, 2, 4, 8, 16))),
        {"halo": 31},
        1000,
        [(20_011,), (50,)],
    ),
    "volume": (
        lambda: nn.Sequential(nn.Conv3d(2, 2, 3, padding=1), nn.Tanh(), nn.Conv3d(2, 1, 3, padding=1)),
        {"halo": 2},
        6,
        [(13, 17, 19), (3, 4, 5)],
    ),
}
KERAS = {
    "padded": (
        lambda t: keras_net(2, t, conv(2, t, padding="same"), conv(2, t, 5, padding="same")),
        {"halo": 3},
        10,
        PLANES,
    ),
    "valid": (lambda t: keras_net(2, t, conv(2, t), conv(2, t, 5)), {"halo": 3, "valid": True}, 10, PLANES),
    "super": (
        lambda t: keras_net(
            2, t, conv(2, t, padding="same"), keras.layers.Conv2DTranspose(1, 8, 4, padding="same", dtype=t)
        ),
        {"halo": 2, "scale": 4},
        10,
        PLANES,
    ),
    "unet": (keras_unet, {"halo": 22, "align": 8}, 20, [(104, 88), (8, 16)]),
    "strided": (
        lambda t: keras_net(2, t, *(conv(2, t, strides=2, padding="same") for _ in range(2))),
        {"halo": 6, "align": 4, "scale": 0.25},
        10,
        [(37, 54), (51, 40), (3, 5)],
    ),
    "dilated": (
        lambda t: keras_net(1, t, *(conv(1, t, padding="same", dilation_rate=d) for d in (1, 2, 4, 8))),
        {"halo": 15},
        1000,
        [(10_007,), (50,)],
    ),
    "volume": (
        lambda t: keras_net(3, t, conv(3, t, padding="same")),
        {"halo": 1},
        6,
        [(13, 9, 14), (3, 4, 5)],
    ),
}


def check_exact(model, slicer, x, slices_per_call):
    result = fs.sliced(model, slicer, slices_per_call=slices_per_call)(x)
    whole = fs.to_number(model(fs.to_tensor(x, "torch" if isinstance(model, nn.Module) else "tf")))
    assert (result.shape, result.dtype) == (whole.shape, x.dtype)
    assert np.abs(result - whole).max() <= (1e-10 if x.dtype == "float64" else 1e-5 * np.abs(whole).max())


@pytest.mark.parametrize(("dtype", "slices_per_call"), [("float64", 1), ("float64", 5), ("float32", 3)])
@pytest.mark.parametrize("name", TORCH)
def test_torch_models_tile_exactly(name, dtype, slices_per_call):
    make, arguments, tile, sizes = TORCH[name]
    torch.manual_seed(0)
    model = make().to(getattr(torch, dtype))
    for size in sizes:
        check_exact(
            model,
            fs.HaloSlicer((-1, -1, *[tile] * len(size)), **arguments),
            noise(2, 2, *size, dtype=dtype),
            slices_per_call,
        )


@pytest.mark.parametrize(("dtype", "slices_per_call"), [("float64", 5), ("float32", 1)])
@pytest.mark.parametrize("name", KERAS)
def test_keras_models_tile_exactly(name, dtype, slices_per_call):
    make, arguments, tile, sizes = KERAS[name]
    keras.utils.set_random_seed(0)
    model = make(dtype)
    for size in sizes:
        check_exact(
            model,
            fs.HaloSlicer((-1, *[tile] * len(size), -1), **arguments),
            noise(2, *size, 2, dtype=dtype),
            slices_per_call,
        )


def layer(kind, size, x):
    kernel = torch.linspace(-1, 2, size, dtype=torch.float64)[None, None]
    if kind == "conv":
        return torch.tanh(nn.functional.conv1d(x, kernel, padding=size // 2))
    if kind == "same stride":  # TensorFlow's padding, which depends on whether the length is odd.
        total = max(size - (x.shape[-1] % 2 or 2), 0)
        return nn.functional.conv1d(nn.functional.pad(x, (total // 2, total - total // 2)), kernel, stride=2)
    return nn.functional.avg_pool1d(x, 2) if kind == "pool" else x.repeat_interleave(2, -1)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(
        st.tuples(st.sampled_from(["conv", "same stride", "pool", "up"]), st.sampled_from([1, 3, 5])),
        min_size=1,
        max_size=5,
    ),
    st.integers(32, 300),
    st.integers(1, 40),
    st.sampled_from([1, 4]),
    st.sampled_from([None, "constant", "mirror", "edge"]),
)
def test_drawn_models_tile_exactly(layers, length, tile, slices_per_call, pad_mode):
    def model(x):
        for kind, size in layers:
            x = layer(kind, size, x)
        return x

    cell, align, reach = Fraction(1), 1, Fraction(0)
    for kind, size in layers:
        reach += cell * {"conv": size // 2, "same stride": size // 2 + 1, "pool": 1, "up": 1}[kind]
        cell *= {"conv": 1, "up": Fraction(1, 2)}.get(kind, 2)
        align = max(align, int(cell))
    halo = -(-int(reach + 1) // align) * align
    x = noise(1, 1, length, dtype="float64")
    slicer = fs.HaloSlicer((-1, -1, tile), halo, align=align, scale=1 / cell, pad_mode=pad_mode)
    if pad_mode is None:
        expected = model(torch.tensor(x))
    else:
        padded = np.pad(x, [(0, 0), (0, 0), (halo, halo)], pad_mode.replace("mirror", "reflect"))
        expected = model(torch.tensor(padded))[..., int(halo / cell) : -int(halo / cell)]
    close(fs.sliced(model, slicer, slices_per_call=slices_per_call)(torch.tensor(x)), expected, 1e-10)


@given(st.integers(8, 99), st.integers(1, 20), st.sampled_from([1, 2, 3]), st.sampled_from([None, "mirror"]))
def test_valid_strided_models_tile_exactly(length, tile, stride, pad_mode):
    def model(x):
        return np.convolve(x, [1.0, -2, 3, 4, 5], "valid")[::stride]

    x = noise(length, dtype="float64")
    slicer = fs.HaloSlicer((tile,), 2, valid=True, align=stride, scale=Fraction(1, stride), pad_mode=pad_mode)
    close(fs.sliced(model, slicer)(x), model(np.pad(x, 2, "reflect") if pad_mode else x), 1e-10)


@every_backend
def test_known_values(backend):
    x = np.arange(12, dtype="int32")
    blurred = run(lambda p: np.convolve(p, np.ones(3, "int32"), "same"), fs.HaloSlicer((4,), 1), x[:8], backend)
    assert blurred.tolist() == [1, 3, 6, 9, 12, 15, 18, 13]
    assert (
        run(lambda p: p[1:-1], fs.HaloSlicer((4,), 1, valid=True, pad_mode="constant"), x, backend).tolist()
        == x.tolist()
    )


@every_backend
def test_skip_fill_and_out_axes(backend):
    x = np.arange(24, dtype="float32").reshape(2, 12)
    slicer = fs.HaloSlicer((-1, 4), 1, out_axes=(0,), skip=lambda piece: piece[0, 0] == 3, fill=-1)
    assert run(lambda p: p[0], slicer, x, backend).tolist() == [0, 1, 2, 3, -1, -1, -1, -1, 8, 9, 10, 11]


def test_pieces_are_aligned_and_congruent():
    model = Recorder()
    fs.sliced(model, fs.HaloSlicer((10,), 3, align=4))(np.arange(103))
    assert {(call[0] % 4, len(call)) for call in model.calls} == {(0, 12 + 2 * 4 + 103 % 4)}


def test_verify_reports_a_halo_that_is_too_small():
    torch.manual_seed(0)
    model, x = TORCH["padded"][0]().double(), noise(1, 2, 30, 30, dtype="float64")
    assert fs.sliced(model, fs.HaloSlicer((-1, -1, 8, 8), 3)).verify(x) < 1e-12
    assert fs.sliced(model, fs.HaloSlicer((-1, -1, 8, 8), 2)).verify(x) > 1e-3


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("model", [lambda p: p[1:-1], lambda p: p.repeat(2), lambda p: p[::2]])
def test_an_undeclared_size_change_is_refused(model, length):
    with pytest.raises(fs.SlicingError, match="HaloSlicer, key 0: .*scale.*valid=True"):
        fs.sliced(model, fs.HaloSlicer((8,), 2))(noise(length))


def test_bad_input():
    with pytest.raises(fs.SlicingError, match="multiple of 4"):
        fs.HaloSlicer((8,), 2, scale=0.25, align=2)
    with pytest.raises(fs.SlicingError, match="key 0.*leaves nothing"):
        fs.sliced(identity, fs.HaloSlicer((8,), 2, valid=True))(noise(4))
    with pytest.raises(fs.SlicingError, match="see across the joins"):
        fs.sliced(identity, fs.HaloSlicer((8,), 2), slices_per_call=2)(noise(40))


@pytest.mark.parametrize(
    "options", [{}, {"scale": 1 / 8, "align": 8, "valid": True}, {"scale": 1 / 8, "align": 8, "pad_mode": "edge"}]
)
def test_a_strided_model_without_padding_is_not_told_to_give_up_its_context(options):
    with pytest.raises(fs.SlicingError, match="leave valid and pad_mode out, and give a halo as long as the context"):
        fs.sliced(lambda x: np.convolve(x, np.ones(10), "valid")[::8], fs.HaloSlicer((64,), 16, **options))(noise(400))


@pytest.mark.parametrize("length", [40, 41])
@pytest.mark.parametrize("pad_mode", [None, "edge"])
def test_align_does_not_hide_that_a_model_said_to_be_valid_pads(length, pad_mode):
    slicer = fs.HaloSlicer((8,), 1, valid=True, align=4, pad_mode=pad_mode)
    with pytest.raises(fs.SlicingError, match="should come back with length"):
        fs.sliced(lambda x: np.convolve(x, [1, 1, 1], "same"), slicer)(noise(length))


@pytest.mark.parametrize("valid", [True, False])
def test_align_does_not_hide_a_crop_other_than_the_declared_one(valid):
    with pytest.raises(fs.SlicingError, match="should come back with length"):
        fs.sliced(lambda x: x[1:-1], fs.HaloSlicer((8,), 2, valid=valid, align=4, pad_mode="edge"))(noise(40))
