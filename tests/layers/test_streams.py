"""`layerwise(...).stream` against the whole call."""

import gc
import itertools
import tracemalloc

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fe_slicing as fs
from fe_slicing.layers import _rolling
from tests.layers.support import Module, equal, randn, ready, small_net
from tests.layers.test_torch_layers import LOCAL, OVER_SPACE, after_a_convolution, as_module
from tests.streams.chunking import chunks_of, delays, joined
from tests.support import KINDS, close, every_backend, noise

# These need the stream's end for their first cell, or were written for one length.
NEED_THE_LENGTH = {
    *(name for name in LOCAL if "circular" in name or "to a size" in name),
    *("adaptive pooling", "corners aligned", "by a fraction", "antialiased", "constants like the input"),
}
FOR_ONE_LENGTH = {"a weight for each cell", "pixel unshuffle", "cropping", "constants like the input"}
MOVED = {"stacking": -2, "swapped axes": 2, "channels last": 2, "einsum": 2}


def streamed(function, x, seed=0, axis=-1, out=None):
    chunks = map(torch.from_numpy, chunks_of(x.numpy(), seed, axis))
    return torch.cat(list(function.stream(chunks, axis)), axis if out is None else out)


def causal_net(dilations=(1, 2, 4, 8), chomps=False):
    def forward(x, *layers):
        for layer, n in zip(layers, dilations, strict=True):
            x = x + (layer(x)[..., : -2 * n] if chomps else layer(F.pad(x, (2 * n, 0)))).tanh()
        return x

    return ready(Module(forward, *(nn.Conv1d(3, 3, 3, dilation=n, padding=2 * n * chomps) for n in dilations)))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", [name for name in LOCAL if name not in NEED_THE_LENGTH | FOR_ONE_LENGTH])
def test_each_local_layer_streams(name):
    model, x = after_a_convolution(LOCAL[name]), randn(2, 2, 15, 83)
    equal(streamed(fs.layerwise(model), x, out=MOVED.get(name)), model(x))


@pytest.mark.parametrize("name", sorted(NEED_THE_LENGTH - FOR_ONE_LENGTH))
def test_a_layer_that_needs_the_length_is_refused(name):
    with pytest.raises(fs.SlicingError, match=r"is not known to work on a part of the stream|reduces along the stream"):
        streamed(fs.layerwise(after_a_convolution(LOCAL[name])), randn(2, 2, 15, 83))


@pytest.mark.parametrize("name", ["instance norm", "group norm", "squeeze and excitation", "standardising"])
def test_a_layer_that_reduces_along_the_stream_is_refused(name):
    with pytest.raises(fs.SlicingError, match="reduces along the stream"):
        streamed(fs.layerwise(after_a_convolution(OVER_SPACE[name])), randn(2, 2, 15, 83))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.cumsum(-1), "cumulative sum"),
        (lambda x: torch.stack([x[..., n] for n in range(x.shape[-1])], -1), "steps through its input"),
        (lambda x: torch.cat(x.split(4000, -1), -1), "steps through its input with split"),
        (Module(lambda x, layer: layer(x[0].T)[0], nn.GRU(1, 1).double()), "with gru, as a recurrent layer does"),
        (lambda x: x - x[..., :1], "sub is not known.*HaloSlicer.for_model"),
        (lambda x: torch.cat([x, x], -1), "cat is not known"),
        (lambda x: x[..., :5], "does not grow with the stream"),
        (lambda x: x[..., -5:], "is not known"),
        (lambda x: x[..., : x.shape[-1] // 2], "is not known"),
        (lambda x: x + torch.arange(x.shape[-1]), "as long as the whole stream"),
        (lambda x: (x, torch.ones(3)), "does not grow with the stream"),
        (lambda x: x / x.shape[-1], "the model's outputs depend on its input's length"),
    ],
)
def test_other_models_that_cannot_stream_are_refused(fn, message):
    with pytest.raises(fs.SlicingError, match=message):
        list(fs.layerwise(as_module(fn).eval()).stream(randn(1, 1, 9000).split(1000, -1)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(2, keepdim=True),
        lambda x: x.cumsum(2).flip(2),
        lambda x: F.pad(x, (0, 0, 3, 2), "circular"),
        lambda x: x[..., 3:-4] + torch.zeros(x.shape[-1] - 7),
        lambda x: F.pad(x, (9, 9, 0, 0), "reflect"),
    ],
)
def test_layers_may_do_anything_across_the_stream(fn):
    model, x = after_a_convolution(Module(fn)), randn(2, 2, 15, 83)
    equal(streamed(fs.layerwise(model), x), model(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cat([x.new_zeros(2, 4, 15, 6), x], -1),
        lambda x: torch.cat([torch.ones(2, 4, 15, 1), torch.zeros(2, 4, 15, 2), x], 3),
        lambda x: torch.cat([x[..., :1], x[..., 1:] - 0.97 * x[..., :-1]], -1),
        lambda x: torch.cat([x[..., :1].repeat(1, 1, 1, 3), x], -1),
        lambda x: torch.cat([x[..., 1:9].flip(-1), x], -1),
    ],
)
def test_padding_by_a_join_streams(fn):
    model = ready(nn.Sequential(after_a_convolution(Module(fn)), nn.Conv2d(4, 2, 3, 2)))
    for length in (5, 83):
        equal(streamed(fs.layerwise(model), x := randn(2, 2, 15, length)), model(x))


@pytest.mark.parametrize(
    "layers",
    [
        [Module(lambda x: x[..., 1:]), nn.Conv1d(1, 1, 3, dilation=32, padding=32)],
        [Module(lambda x: x[..., 2:]), nn.ConstantPad1d((1, 7), 0)],
        [Module(lambda x: x[..., :-1:2])],
        [Module(lambda x: F.pad(x, (12, 0))[..., :-2:3]), nn.Conv1d(1, 1, 3, 3, 3, padding_mode="reflect")],
        [nn.MaxPool1d(2)],
        [nn.MaxPool1d(3, 1, 1), nn.MaxPool1d(3, 2, 1, ceil_mode=True)],
        [nn.Conv1d(1, 2, 6, padding=5), Module(lambda x: x[..., :-5]), nn.ReLU(inplace=True)],
    ],
    ids=["crop, conv", "crop, pad", "crop with a step", "step, reflect", "max", "max, rounding up", "crop in place"],
)
def test_crops_and_pooling_on_one_axis(layers):
    model = ready(nn.Sequential(*layers))
    for length in (3, 50, 64, 65):
        x = randn(1, 1, length)
        equal(torch.cat(list(fs.layerwise(model).stream(x.split(1, -1))), -1), model(x))


@pytest.mark.parametrize(("size", "stride", "dilation", "bias"), [(1, 1, 1, True), (3, 1, 7, False), (4, 3, 2, True)])
def test_short_chunks_of_float32_are_convolved_as_matrices(size, stride, dilation, bias):
    layers = Module(lambda x: x.mT), nn.Conv1d(3, 4, size, stride, 2, dilation, bias=bias), nn.Conv1d(4, 2, 2)
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(2, 90, 3)
    equal(streamed(fs.layerwise(model), x, axis=1, out=-1), model(x), 1e-5)


def test_a_model_may_enlarge_its_input_as_a_vocoder_does():
    model, x = ready(nn.Sequential(nn.ConvTranspose1d(1, 512, 2, 2), nn.Upsample(scale_factor=256))), randn(1, 1, 3)
    equal(streamed(fs.layerwise(model), x), model(x))


def test_a_recurrent_layer_between_convolutions_runs_as_a_chain_of_streams():
    before, gru, after, x = causal_net(), nn.GRU(3, 3, batch_first=True).double(), causal_net(), randn(1, 3, 70)

    def step(x, state):
        y, state = gru(x.mT, state)
        return y.mT, state

    middle = fs.sliced(step, fs.ConcatSlicer(4, axis=-1), carry=torch.zeros(1, 1, 3).double())
    parts = fs.layerwise(after).stream(middle.stream(fs.layerwise(before).stream(x.split(3, -1))))
    equal(torch.cat(list(parts), -1), after(step(before(x), None)[0]))


def test_a_forgotten_axis_is_named():
    with pytest.raises(fs.SlicingError, match=r"shape \(1, 9, n\) for any n.*axis=1"):
        list(fs.layerwise(keras_net()).stream([noise(1, 9, 2)]))


@pytest.mark.parametrize("length", [1, 2, 9, 30, 31, 64, 257])
@pytest.mark.parametrize("axis", [0, 2, 3])
def test_a_u_net_streams_along_any_axis_at_any_length(axis, length):
    function, x = (
        fs.layerwise(small_net(channels=2)),
        randn(*(length if at == axis else n for at, n in enumerate((2, 1, 8, 7)))),
    )
    equal(streamed(function, x, length, axis), function(x))


@pytest.mark.parametrize("chomps", [False, True])
def test_a_causal_network_has_no_delay_and_computes_each_cell_once(chomps, monkeypatch):
    model, x = causal_net(chomps=chomps), randn(1, 3, 70)
    equal(streamed(fs.layerwise(model), x), model(x))
    assert max(delays(fs.layerwise(model), x)) == 0
    computed, append, parts = [], _rolling.Rolling._append, fs.layerwise(model).stream(x.split(5, -1))
    next(parts)
    monkeypatch.setattr(_rolling.Rolling, "_append", lambda *args: computed.append(args[2].shape[-1]) or append(*args))
    assert len(list(itertools.islice(parts, 13))) == 13
    assert set(computed) == {5}


def test_the_delay_is_the_reach_into_the_future():
    model = ready(nn.Sequential(nn.Conv1d(1, 2, 5, padding=2), nn.Conv1d(2, 1, 3, padding=4, dilation=4)))
    assert max(delays(fs.layerwise(model), randn(1, 1, 40))) == 2 + 4


@every_backend
def test_chunks_of_any_framework_come_back_in_it(backend):
    model, x = causal_net().float(), noise(2, 3, 90)
    parts = list(fs.layerwise(model).stream(fs.to_tensor(chunk, backend) for chunk in chunks_of(x, 1)))
    assert all(isinstance(part, KINDS[backend]) for part in parts)
    close(joined(parts), model(torch.from_numpy(x)))


def test_several_inputs_and_outputs_with_a_finish():
    layers = nn.Conv1d(2, 4, 5, padding=2), nn.Conv1d(4, 1, 4, 4)
    model = ready(Module(lambda x, y, a, b: {"fine": a(x * y), "coarse": b(a(x)), "name": "net"}, *layers))
    x, y, finish = randn(1, 2, 77), randn(1, 1, 77), {"fine": lambda scores: scores.argmax(1, True)}
    parts = list(fs.layerwise(model, finish=finish).stream(zip(x.split(3, -1), y.split(3, -1), strict=True)))
    equal(torch.cat([part["fine"] for part in parts], -1), model(x, y)["fine"].argmax(1, True))
    equal(torch.cat([part["coarse"] for part in parts], -1), model(x, y)["coarse"])
    assert {part["name"] for part in parts} == {"net"}


def test_a_long_chunk_goes_through_in_bands_and_too_little_memory_is_refused():
    model, x = causal_net((1, 64)), randn(1, 3, 5000)
    parts = list(fs.layerwise(model, memory="100kB").stream([x]))
    equal(torch.cat(parts, -1), model(x))
    assert len(parts) > 10
    with pytest.raises(fs.SlicingError, match="too small for the rows"):
        list(fs.layerwise(model, memory="4kB").stream([x]))


def test_a_stream_of_ten_times_the_length_keeps_as_much():
    model, chunk = causal_net().float(), noise(1, 3, 512)
    parts, held = fs.layerwise(model).stream(itertools.repeat(chunk)), []
    next(parts)
    tracemalloc.start()  # It sees NumPy's chunks, and the Python object of each tensor.
    for count in (40, 360):
        assert sum(part.shape[-1] for part in itertools.islice(parts, count)) == 512 * count
        gc.collect()  # It empties Python's lists of free objects.
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] < 1.2 * held[0]


def keras_net(strides=1, padding="causal"):
    x = inputs = keras.Input((None, 2))
    for n in (1, 2, 4):
        x = keras.layers.Conv1D(3, 3, padding="causal", dilation_rate=n, activation="tanh")(x)
    return keras.Model(inputs, keras.layers.Conv1D(2, 3, strides, padding)(x))


@pytest.mark.parametrize(("strides", "padding", "length"), [(1, "same", 71), (2, "causal", 71), (2, "same", 70)])
def test_a_keras_model_streams(strides, padding, length):
    model, x = keras_net(strides, padding), noise(2, length, 2)
    close(joined(fs.layerwise(model).stream(chunks_of(x, 0, axis=1), axis=1), 1), model(x))


def test_padding_that_depends_on_the_length_is_refused_even_after_silence():
    x = np.concatenate([noise(1, 101, 2), np.zeros((1, 100, 2), "float32")], 1)
    with pytest.raises(fs.SlicingError, match="Pad the stream to a multiple of 2"):
        list(fs.layerwise(keras_net(2, "same")).stream(chunks_of(x, 0, axis=1), axis=1))


def test_no_mode_stays_on_between_the_parts_and_a_changed_chunk_is_refused():
    model = causal_net().requires_grad_(True)
    parts = fs.layerwise(model).stream([randn(1, 3, 5), randn(1, 4, 5)])
    assert not next(parts).requires_grad
    assert torch.is_grad_enabled()
    with pytest.raises(fs.SlicingError, match=r"Chunk 1 .* has shape \(1, 4, 5\)"):
        next(parts)
