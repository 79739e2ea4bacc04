"""HaloSlicer.for_model."""

import contextlib
import copy
import json
import warnings
from fractions import Fraction

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal
from skimage import data, feature, morphology
from torch import nn

import fe_slicing as fs
from tests.slicer.test_halo import KERAS, TORCH, layer
from tests.support import Lazy, Recorder, close, noise, same

pytestmark = pytest.mark.filterwarnings("ignore:.*times the work of one whole call")
LAYERS = st.lists(
    st.tuples(st.sampled_from(["conv", "same stride", "pool", "up"]), st.sampled_from([1, 3, 5])),
    min_size=1,
    max_size=5,
)


def in_torch(layers):
    def model(x):
        for kind, size in layers:
            x = layer(kind, size, x)
        return x

    return model, lambda x: torch.tensor(x[None, None]), (-1, -1, 0)


def in_keras(layers):
    made = []
    for kind, size in layers:
        kernel = keras.initializers.Constant(np.linspace(-1, 2, size).reshape(-1, 1, 1))
        options = {"padding": "same", "use_bias": False, "kernel_initializer": kernel, "dtype": "float64"}
        if kind in ("conv", "same stride"):
            made.append(
                keras.layers.Conv1D(
                    1, size, 1 + (kind != "conv"), activation="tanh" if kind == "conv" else None, **options
                )
            )
        elif kind == "pool":  # TensorFlow has no average pooling in float64.
            made.append(keras.layers.Conv1D(1, 2, 2, **options | {"padding": "valid", "kernel_initializer": "ones"}))
        else:
            made.append(keras.layers.UpSampling1D(dtype="float64"))
    model = keras.Sequential([keras.Input((None, 1), dtype="float64"), *made])
    return model, lambda x: x[None, :, None], (-1, 0, -1)


def in_jax(layers):
    @jax.jit
    def model(x):
        for kind, size in layers:
            kernel = np.linspace(-1, 2, size)[None, None]
            if kind in ("conv", "same stride"):
                x = (
                    jnp.tanh(jax.lax.conv(x, kernel, (1,), "SAME"))
                    if kind == "conv"
                    else jax.lax.conv(x, kernel, (2,), "SAME")
                )
            else:
                x = jax.lax.conv(x, np.full((1, 1, 2), 0.5), (2,), "VALID") if kind == "pool" else x.repeat(2, -1)
        return x

    return model, lambda x: jnp.asarray(x[None, None]), (-1, -1, 0)


def check_drawn(build, layers, length, tile):
    model, given, size = build(layers)
    slicer = fs.HaloSlicer.for_model(model, given(noise(50, dtype="float64")), [n or tile for n in size])
    x = given(noise(length, dtype="float64", seed=1))
    close(fs.sliced(model, slicer)(x), model(x), 1e-10)

    cell, align = Fraction(1), 1
    for kind, _ in layers:
        cell *= {"conv": 1, "up": Fraction(1, 2)}.get(kind, 2)
        align = max(align, int(cell))
    assert (slicer.scale, slicer.multiple) == (1 / cell, 1) and align % slicer.align == 0
    if (less := slicer.halo - 2 * slicer.align) >= 0 and not slicer.valid:
        short = fs.HaloSlicer([n or 4 * slicer.halo for n in size], less, align=slicer.align, scale=slicer.scale)
        assert fs.sliced(model, short).verify(given(noise(12 * slicer.halo, dtype="float64"))) > 1e-10


@settings(max_examples=2 * settings().max_examples)
@given(LAYERS, st.integers(32, 300), st.integers(1, 40))
def test_drawn_models_in_torch(layers, length, tile):
    check_drawn(in_torch, layers, length, tile)


@settings(max_examples=settings().max_examples // 6)
@given(LAYERS, st.integers(32, 300), st.integers(1, 40))
@pytest.mark.parametrize("build", [in_keras, in_jax])
def test_drawn_models_in_keras_and_jax(build, layers, length, tile):
    with jax.enable_x64(True):
        check_drawn(build, layers, length, tile)


def check_like_by_hand(model, x, size, by_hand):
    slicer = fs.HaloSlicer.for_model(model, x, size)
    assert fs.sliced(model, slicer).verify(x) < 1e-10
    expected = {"align": 1, "scale": 1, "valid": False, **by_hand}
    assert slicer.halo <= -(-expected.pop("halo") // slicer.align) * slicer.align
    assert {name: getattr(slicer, name) for name in expected} == expected
    return slicer


@pytest.mark.parametrize("name", TORCH)
def test_torch_models(name):
    make, arguments, tile, (shape, _) = TORCH[name]
    torch.manual_seed(0)
    check_like_by_hand(make().double(), noise(1, 2, *shape, dtype="float64"), (..., *[tile] * len(shape)), arguments)


@pytest.mark.parametrize("name", KERAS)
def test_keras_models(name):
    make, arguments, tile, (shape, *_) = KERAS[name]
    keras.utils.set_random_seed(0)
    size = (-1, *[tile] * len(shape), -1)
    slicer = check_like_by_hand(make("float64"), noise(1, *shape, 2, dtype="float64"), size, arguments)
    assert slicer.multiple == (8 if name == "unet" else 1)


@pytest.mark.parametrize(
    ("model", "halo"),
    [
        (lambda x: ndimage.gaussian_filter(x, (2, 1)), (8, 4)),
        (lambda x: ndimage.uniform_filter(x, 9), 4),  # A running sum, which carries NaN to the end.
        (lambda x: signal.fftconvolve(x, np.ones((7, 5)), "same"), (3, 2)),
        (lambda x: ndimage.median_filter(x, 5), 2),
        (lambda x: ndimage.grey_opening(x, 7), 6),
        (lambda x: ndimage.binary_dilation(x > 2.5, iterations=4), 4),
        (lambda x: ndimage.convolve(x, np.eye(25), mode="constant"), 12),
        (lambda x: ndimage.convolve1d(x, np.r_[1, np.zeros(199), 1], 1, mode="constant"), (0, 100)),
        (lambda x: ndimage.sobel(np.asarray_chkfinite(x)), 1),
    ],
)
def test_scipy_filters_get_the_least_halo(model, halo):
    x = noise(90, 290, dtype="float64")
    slicer = fs.HaloSlicer.for_model(model, x, (32, 32))
    assert (slicer.halo, slicer.align) == (halo, 1)
    assert fs.sliced(model, slicer).verify(x) < 1e-10


class Faint(nn.Module):
    """Its deep path is far below rounding. With `swallows`, NaN does not get through it either."""

    def __init__(self, swallows):
        super().__init__()
        self.deep, self.swallows = nn.Conv1d(1, 1, 5, padding=2), swallows

    def forward(self, x):
        pooled = nn.functional.avg_pool1d(x.nan_to_num() if self.swallows else x, 16, ceil_mode=True)
        return x + 1e-12 * self.deep(pooled).repeat_interleave(16, -1)[..., : x.shape[-1]]


@pytest.mark.parametrize("swallows", [False, True])
def test_a_faint_path_counts(swallows):
    slicer = fs.HaloSlicer.for_model(Faint(swallows), noise(1, 1, 99), (..., 256))
    assert (slicer.halo, slicer.align) == (32, 16)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(1, 1, 4),
        lambda: nn.AvgPool1d(7, 2, 2),
        lambda: nn.Conv1d(1, 1, 3, padding=1, dilation=5),
        lambda: nn.Conv1d(1, 1, 400, 320),
        lambda: nn.ConvTranspose1d(1, 1, 5, 2),
        lambda: nn.ConvTranspose1d(1, 1, 5),
        lambda: nn.Sequential(nn.Conv1d(1, 1, 5), nn.Conv1d(1, 1, 7, padding=3)),
        lambda: nn.Sequential(nn.ConstantPad1d((8, 0), 0), nn.Conv1d(1, 1, 9)),
        lambda: nn.Sequential(nn.AvgPool1d(3), nn.Conv1d(1, 1, 3, padding=1), nn.Upsample(None, 2, "linear")),
    ],
)
def test_models_that_change_lengths_are_exact_at_every_length(make):
    model = make().double()
    tiled = fs.sliced(model, fs.HaloSlicer.for_model(model, noise(1, 1, 500), (..., 700)))
    for length in (2801, 2803, 2879, 2880, 2881, 2959, 2960):
        assert tiled.verify(noise(1, 1, length, dtype="float64")) < 1e-10


class Skip(nn.Module):
    def __init__(self, stretches=False):
        super().__init__()
        self.down, self.stretches = nn.Conv2d(1, 1, 5, 4, 2).double(), stretches

    def forward(self, x):
        size = {"size": x.shape[2:]} if self.stretches else {"scale_factor": 4}
        return x + nn.functional.interpolate(self.down(x), mode="bilinear", **size)


def test_an_odd_size_no_longer_crashes_the_model():
    model, x = Skip(), torch.tensor(noise(1, 1, 61, 75, dtype="float64"))
    slicer = fs.HaloSlicer.for_model(model, x, (-1, -1, 16, 16))
    assert slicer.multiple == 4
    close(fs.sliced(model, slicer)(x), model(nn.functional.pad(x, (0, 1, 0, 3)))[..., :61, :75], 1e-10)
    assert fs.sliced(model, slicer).verify(x) < 1e-10
    planes = fs.NestedSlicer(fs.AxisSlicer(0), fs.HaloSlicer((-1, 16, 16), 8, multiple=4, pad_val=2))
    assert fs.sliced(lambda x: model(x.reshape(-1, 1, *x.shape[-2:])).reshape(x.shape), planes).verify(x) < 1e-10


def test_a_model_that_is_exact_only_at_multiples_needs_them_named():
    model, x = Skip(True), torch.tensor(noise(1, 1, 132, 144, dtype="float64"))
    for options in ({}, {"multiple": 2}):
        with pytest.raises(fs.SlicingError, match="only at multiples of 4.*Pass multiple=4"):
            fs.HaloSlicer.for_model(model, x, (..., 64, 64), **options)
    tiled = fs.sliced(model, fs.HaloSlicer.for_model(model, x, (..., 64, 64), multiple=4))
    close(tiled(x), model(x), 1e-10)
    odd = x[..., :131, :141]
    close(tiled(odd), model(nn.functional.pad(odd, (0, 3, 0, 1)))[..., :131, :141], 1e-10)


def resized_back(stride, mode, rounds_up=False):
    def model(x):
        pooled = nn.functional.avg_pool2d(x, stride, ceil_mode=rounds_up)
        return x + nn.functional.interpolate(pooled, x.shape[2:], mode=mode)

    return model


@pytest.mark.parametrize(
    "model",
    [
        resized_back(2, "nearest-exact"),
        resized_back(2, "nearest-exact", True),
        resized_back(2, "bicubic"),
        resized_back(3, "nearest"),
        resized_back(4, "nearest"),
        resized_back(4, "nearest-exact"),
        resized_back(8, "nearest"),
    ],
)
def test_resizing_back_to_the_inputs_length_is_refused(model):
    with pytest.raises(fs.SlicingError, match="only at multiples|to a given size"):
        fs.HaloSlicer.for_model(model, torch.tensor(noise(1, 1, 64, 64)), (..., 32, 32))


@pytest.mark.parametrize("rounds_up", [False, True])
def test_resizing_back_is_accepted_where_it_is_exact_at_every_length(rounds_up):
    model = resized_back(2, "nearest", rounds_up)
    tiled = fs.sliced(model, fs.HaloSlicer.for_model(model, torch.tensor(noise(1, 1, 64, 64)), (..., 32, 32)))
    for shape in ((101, 102), (67, 1001)):
        close(tiled(x := torch.tensor(noise(1, 1, *shape))), model(x))


def test_a_strided_model_without_padding_is_given_advice_that_keeps_its_context():
    encoder, mixer = nn.Conv1d(1, 2, 400, 320), nn.Conv1d(2, 1, 9, padding=4)
    model, x = nn.Sequential(encoder, mixer).double(), torch.tensor(noise(1, 1, 16_123, dtype="float64"))
    for options in ({}, {"scale": 1 / 320}):
        with pytest.raises(fs.SlicingError, match="total stride as align, and a halo as long as the context") as caught:
            fs.sliced(model, fs.SlidingSlicer((..., 3200), **options))(x)
        assert "valid" not in str(caught.value)
    close(fs.sliced(model, fs.HaloSlicer((..., 3200), 1600, align=320, scale=1 / 320))(x), model(x), 1e-10)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(2, 1, batch_first=True)

    def forward(self, x):
        cells = x.flatten(2).mT
        return x + self.attend(cells, cells, cells)[0].mT.reshape(x.shape)


def recurrent(x):
    return torch.tensor(signal.lfilter([1], [1, -0.5], x.numpy()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.InstanceNorm2d(2), "Instance, group or layer norm.*SlidingSlicer"),
        (nn.GroupNorm(1, 2), "cannot be tiled exactly"),
        (Attention(), "attention.*SlidingSlicer"),
        (lambda x: x * torch.sigmoid(0.01 * x.mean()), "global pooling"),
        (recurrent, "fades without ever ending.*recurrent.*larger halo"),
        (lambda x: ndimage.distance_transform_edt(x > 0), "cannot be tiled exactly"),
        (nn.Conv2d(2, 1, 3, padding=1, padding_mode="circular"), "circular padding.*pad_mode='wrap'"),
        (nn.Upsample(None, 2, "bilinear", True), "align_corners=True.*SlidingSlicer"),
        (lambda x: x + torch.arange(x.shape[-1]), "position embeddings.*origin"),
        (lambda x: x / x.shape[-1], "no halo made tiles equal the whole"),
        (lambda x: x + torch.rand(()), "differs from call to call"),
        (nn.BatchNorm2d(2), r"train mode.*model.eval\(\)"),
        (nn.AdaptiveAvgPool2d(1), "no map that tiles could fill.*'grid'"),
        (nn.Flatten(2), "flattened"),
        (nn.Conv2d(3, 1, 1), "takes no small input like the example.*channels"),
        (lambda x: x + torch.ones(20, 20), "only the length 20.*SlidingSlicer"),
        (torch.zeros_like, "never changed"),
    ],
)
def test_refusals_name_the_remedy(model, message):
    with pytest.raises(fs.SlicingError, match=f"HaloSlicer.for_model: .*{message}"):
        fs.HaloSlicer.for_model(model, torch.tensor(noise(1, 2, 20, 20)), (-1, -1, 16, 16))


def test_circular_padding_tiles_with_wrap():
    model, x = nn.Conv2d(1, 1, 5, padding=2, padding_mode="circular"), noise(1, 1, 40, 51)
    assert fs.sliced(model, fs.HaloSlicer.for_model(model, x, (..., 16, 16), pad_mode="wrap")).verify(x) < 1e-5


def test_a_globe_is_told_which_axis_to_wrap():
    def model(x):
        return ndimage.convolve1d(ndimage.convolve1d(x, np.ones(5), 0), np.ones(3), 1, mode="wrap")

    with pytest.raises(fs.SlicingError, match=r"pass pad_mode=\(None, 'wrap'\)"):
        fs.HaloSlicer.for_model(model, x := noise(40, 51), (16, 16))
    with pytest.warns(fs.SlicingWarning, match=r"pass pad_mode=\(None, 'wrap'\)"):
        fs.HaloSlicer.for_model(model, x, (16, 16), pad_mode="wrap")
    assert fs.sliced(model, fs.HaloSlicer.for_model(model, x, (16, 16), pad_mode=(None, "wrap"))).verify(x) == 0


def test_shifted_windows_that_mask_what_comes_round_need_no_wrap():
    def model(x):
        weights = np.r_[1e-30, np.ones(len(x) - 1)]
        return x + weights * np.roll(x, 1)

    assert fs.HaloSlicer.for_model(model, noise(99, dtype="float64"), (16,)).halo == 1


@pytest.mark.parametrize(
    ("model", "halo"),
    [
        (lambda x: ndimage.binary_opening(x, np.ones((5, 5))), 4),
        (lambda x: ndimage.binary_closing(x, np.ones((7, 7))), 6),
        (lambda x: ndimage.binary_erosion(x, iterations=6), 6),
    ],
)
def test_morphology_of_a_real_picture(model, halo):
    x = data.camera()[:301, :277] > 100
    slicer = fs.HaloSlicer.for_model(model, x, (64, 64))
    assert (slicer.halo, fs.sliced(model, slicer).verify(x)) == (halo, 0)


@pytest.mark.parametrize(
    "model", [morphology.skeletonize, ndimage.binary_fill_holes, lambda x: feature.canny(x * 1.0, 2)]
)
def test_steps_that_follow_shapes_do_not_pass_in_silence(model):
    x = ~data.horse()
    with contextlib.suppress(fs.SlicingError):
        assert fs.sliced(model, fs.HaloSlicer.for_model(model, x, (64, 64))).verify(x) == 0


@pytest.mark.parametrize("depth", [2, 5, 8])
def test_a_network_that_ends_in_an_argmax_is_not_refused(depth):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.ReLU()) for _ in range(depth)]
    scores = nn.Sequential(nn.Conv2d(1, 4, 1), *layers, nn.Conv2d(4, 3, 1, bias=False)).double()
    x = torch.tensor(noise(1, 1, 90, 70, dtype="float64"))
    slicer = fs.HaloSlicer.for_model(lambda x: scores(x).argmax(1, keepdim=True), x, (..., 32, 32))
    assert slicer.halo == depth


def test_a_reach_that_moves_with_the_values_is_refused():
    def grown(x):
        return ndimage.binary_propagation(x > 0.97, mask=x > 0.8)

    with pytest.raises(fs.SlicingError, match="depends on the values.*call HaloSlicer with that halo"):
        fs.HaloSlicer.for_model(grown, np.random.default_rng(0).random((200, 200)), (64, 64))


def test_resampling_by_an_uneven_ratio():
    def model(x):
        return signal.resample_poly(x, 160, 441)

    slicer = fs.HaloSlicer.for_model(model, x := noise(20_011, dtype="float64"), (4410,))
    assert (slicer.halo, slicer.align, slicer.scale) == (441, 441, 160 / 441)
    assert fs.sliced(model, slicer).verify(x) < 1e-10


def test_colours_that_are_cut_are_pointed_out_if_the_model_fails():
    x = noise(50, 50, 3)
    same(fs.sliced(np.abs, fs.HaloSlicer.for_model(np.abs, x, (..., 16, 16)))(x), np.abs(x))
    with pytest.raises(fs.SlicingError, match="for_model: .*cuts an axis of length 3"):
        fs.HaloSlicer.for_model(lambda x: x @ np.eye(3), x, (..., 16, 16))


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 3)), nn.InstanceNorm1d(4, track_running_stats=True)
    )
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), np.random.get_state()[1].copy())
    with pytest.raises(fs.SlicingError):
        fs.HaloSlicer.for_model(model, noise(1, 4, 50), (..., 32))
    for name, value in model.state_dict().items():
        same(value, before[name])
    same(torch.get_rng_state(), states[0])
    same(np.random.get_state()[1], states[1])
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def test_probes_are_small_in_three_dimensions():
    volume = Lazy(np.broadcast_to(noise(1, 1, 900), (900, 900, 900)))
    model = Recorder(lambda x: ndimage.gaussian_filter(x, 2))
    assert fs.HaloSlicer.for_model(model, volume, (128, 128, 128)).halo == 8
    assert max(call.size for call in model.calls) < 128**3 / 50
    assert sum(volume.reads) < 128**3 / 4


def test_wasteful_tiles_are_warned_of():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fs.HaloSlicer.for_model(lambda x: ndimage.gaussian_filter(x, 2), noise(9, 9), (32, 32))
    with pytest.warns(fs.SlicingWarning, match=r"halo=8, tiles of \(8, 8\) do 9 times the work.*\(64, 64\)"):
        fs.HaloSlicer.for_model(lambda x: ndimage.gaussian_filter(x, 2), noise(9, 9), (8, 8))


def test_several_inputs_and_outputs():
    def model(image, prior, gain):
        x = ndimage.uniform_filter(image, (1, 3, 3)).sum(0) + gain * ndimage.maximum_filter(prior, 9)
        return {"levels": [x[::2, ::2], x[::4, ::4]], "last": np.stack([x, x], -1), "mean": x.mean()}

    args = noise(3, 50, 60, dtype="float64"), noise(50, 60, dtype="float64"), 2.0
    with pytest.raises(fs.SlicingError, match="the output 'mean' has shape.*name them in `unslice`"):
        fs.HaloSlicer.for_model(model, args, (..., 16, 16))
    slicer = fs.HaloSlicer.for_model(model, args, (..., 16, 16), unslice=["levels", "last"])
    assert slicer.scale == {("levels", 0): 0.5, ("levels", 1): 0.25, "last": 1}
    assert fs.sliced(model, [slicer, fs.DropUnslicer("mean")]).verify(*args) < 1e-10
    named = dict(zip(("image", "prior", "gain"), args, strict=True))
    slicer = fs.HaloSlicer.for_model(model, named, (..., 16, 16), slice=["image", "prior"], unslice=["levels", "last"])
    slicer = fs.from_config(json.loads(json.dumps(slicer.get_config())))
    assert fs.sliced(model, [slicer, fs.DropUnslicer("mean")]).verify(**named) < 1e-10


def test_in_a_network_with_other_options():
    class Mine(fs.HaloSlicer):
        pass

    def model(x):
        return ndimage.maximum_filter1d(x, 5), x[:, ::2]

    x = noise(3, 70)
    finish = {"a": lambda scores: scores.argmax(0, keepdims=True)}
    slicer = Mine.for_model(model, x, (-1, 16), slice="x", unslice=["a", "b"], finish=finish, align=3)
    assert (type(slicer), slicer.align, slicer.halo) == (Mine, 6, 6)
    found = fs.Network([fs.ModelOp(model, "x", ["a", "b"])], slicers=[slicer]).transform({"x": x}, "infer")
    same(found["a"], model(x)[0].argmax(0, keepdims=True))
    same(found["b"], model(x)[1])


def test_token_ids_stay_in_their_range():
    embed, conv = nn.Embedding(100, 2), nn.Conv1d(2, 2, 7, padding=3)
    slicer = fs.HaloSlicer.for_model(
        lambda ids: conv(embed(ids).mT), torch.tensor(noise(1, 999, dtype="int64")), (-1, 64)
    )
    assert (slicer.halo, slicer.get_config()["arguments"]["out_axes"]) == (3, {"$tuple": [2]})


def test_bad_input():
    with pytest.raises(TypeError, match="it measures halo"):
        fs.HaloSlicer.for_model(np.abs, noise(9), (4,), halo=3)
    with pytest.raises(TypeError, match="model first"):
        fs.HaloSlicer.for_model(noise(9), np.abs, (4,))
    with pytest.raises(TypeError, match="example must be an array"):
        fs.HaloSlicer.for_model(np.abs, (1, 3, 64, 64), (..., 4))
    with pytest.raises(fs.SlicingError, match=r"shape \(2, 9, 9\), but tile_size has 2 entries"):
        fs.HaloSlicer.for_model(np.abs, noise(2, 9, 9), (4, 4))


@pytest.mark.parametrize(
    ("shape", "tile", "options", "limit"),
    [
        ((9, 9), (4, 4), {"align": 10**9}, "the most that can be checked is 4096"),
        ((9,), (4,), {"multiple": 10**12}, "the most that can be checked is 262144"),
        ((10**6, 3, 512, 512), (..., 64, 64), {}, "the limit is 65,536"),
        ((2,) * 12, (2,) * 12, {}, "at most 6"),
    ],
)
def test_absurd_arguments_are_refused_before_any_call(shape, tile, options, limit):
    with pytest.raises(fs.SlicingError, match=limit):
        fs.HaloSlicer.for_model(model := Recorder(), np.broadcast_to(0.0, shape), tile, **options)
    assert model.calls == []


def test_a_huge_tile_is_measured_on_small_inputs():
    model = Recorder(lambda x: ndimage.gaussian_filter(x, 1))
    assert fs.HaloSlicer.for_model(model, noise(9, 9), (10**9, 10**9)).halo == 4
    assert max(call.size for call in model.calls) < 1 << 19
