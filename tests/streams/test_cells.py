"""A stream's cells equal the call's, come as soon as they are final, and cost each piece one call."""

import itertools

import numpy as np
import pytest

import fe_slicing as fs
from tests.streams.chunking import chunks_of, delays, joined
from tests.support import KINDS, close, every_backend, identity, in_numpy, noise, same


def nosy(x):
    """Every cell depends on its whole piece and on its place there, so a piece that is cut wrongly shows."""
    return (x * 2 + x.mean(-1, keepdims=True) + np.arange(x.shape[-1]) / 10).astype(x.dtype)


def filtered(before, after, stride=1, valid=False):
    def model(x):
        x = x if valid else np.pad(x, [(0, 0), (before, after)])
        windows = np.lib.stride_tricks.sliding_window_view(x, before + after + 1, -1)
        return (windows @ np.linspace(1, 2, before + after + 1, dtype="float32"))[:, ::stride]

    return model


def windows(size=8, **options):
    return fs.SlidingSlicer((-1, size), **options)


def tiles(halo, size=6, **options):
    return fs.HaloSlicer((-1, size), (0, halo), **options)


def is_quiet(piece):
    return bool(fs.to_number(piece).mean() < 0.2)


CASES = {
    "windows": (nosy, windows()),
    **{mode: (nosy, windows(strides=3, unslice_mode=mode)) for mode in ("avg", "hann", "max", "crop", "first")},
    **{
        mode: (nosy, windows(strides=3, pad_mode=mode, unslice_mode="gaussian"))
        for mode in ("partial", "constant", "mirror", "edge")
    },
    "vote": (lambda x: (nosy(x) > 0.4).astype("int32"), windows(strides=2, unslice_mode="vote")),
    "sum": (nosy, windows(strides=3, unslice_mode="sum", pad_mode="partial")),
    "gaps": (nosy, windows(3, strides=7, fill=-1)),
    "padded gaps": (nosy, windows(3, strides=7, pad_mode="constant")),
    "grid": (lambda x: x.mean(-1), windows(strides=3, unslice_mode="grid")),
    "upsampled": (lambda x: nosy(x).repeat(3, -1), windows(strides=5, scale=3)),
    "downsampled": (lambda x: nosy(x)[:, ::2], windows(strides=4, scale=0.5, pad_mode="constant")),
    "transposed": (lambda x: nosy(x).T, windows(strides=3, out_axes=[0])),
    "finish": (nosy, windows(strides=3, finish=lambda x: x[:1] * 2)),
    "skip": (nosy, windows(4, strides=3, skip=is_quiet, fill=7)),
    "skip partial": (nosy, windows(4, skip=is_quiet, pad_mode="partial")),
    "two axes": (nosy, fs.SlidingSlicer((2, 8), strides=(1, 3))),
    "chunks": (nosy, fs.ConcatSlicer(5, axis=-1)),
    "frames": (nosy, fs.AxisSlicer(-1)),
    "flips": (nosy, fs.NestedSlicer(windows(strides=3), fs.FlipSlicer([1]))),
    "in rows": (nosy, fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((8,), strides=3))),
    "in chunks": (nosy, fs.NestedSlicer(fs.ConcatSlicer(12, axis=1), windows(strides=3))),
    "halo": (nosy, tiles(4)),
    "long halo": (nosy, tiles(9, size=2)),
    "future": (nosy, tiles((1, 7))),
    "causal": (filtered(13, 0), tiles((13, 0), size=4)),
    "lookahead": (filtered(9, 2), tiles((9, 2))),
    "causal skip": (nosy, tiles((7, 0), skip=is_quiet)),
    "strided": (filtered(3, 3, 4), tiles(3, size=8, align=4, scale=0.25)),
    "strided causal": (filtered(9, 0, 4), tiles((9, 0), size=8, align=4, scale=0.25)),
    "multiple": (nosy, tiles(3, multiple=4)),
    **{f"{mode} halo": (nosy, tiles((8, 3), size=2, pad_mode=mode)) for mode in ("constant", "mirror", "edge")},
    "padded valid": (filtered(5, 2, valid=True), tiles((5, 2), valid=True, pad_mode="mirror")),
    "valid multiple": (filtered(3, 2, valid=True), tiles((3, 2), valid=True, pad_mode="edge", multiple=4)),
}
NEED_A_LENGTH = {
    "drop": (nosy, windows(strides=3, pad_mode="drop")),
    "nopad": (nosy, windows(strides=3, pad_mode="nopad")),
    "valid": (filtered(5, 2, valid=True), tiles((5, 2), valid=True)),
    "strided valid": (filtered(2, 2, 2, valid=True), tiles(2, valid=True, align=2, scale=0.5, multiple=2)),
}


@pytest.mark.parametrize("name", CASES | NEED_A_LENGTH)
def test_a_stream_equals_the_call_at_every_length(name):
    function = fs.sliced(*(CASES | NEED_A_LENGTH)[name])
    for length in [*range(8 if name in NEED_A_LENGTH else 1, 44), 97]:
        x = noise(3, length, seed=length)
        close(joined(function.stream(chunks_of(x, length)), 0 if name == "transposed" else -1), function(x))


@every_backend
@pytest.mark.parametrize("name", ["hann", "crop", "vote", "grid", "skip", "chunks", "flips", "causal", "strided"])
def test_a_stream_equals_the_call_in_every_framework(name, backend):
    model, slicer = CASES[name]
    function, x = fs.sliced(in_numpy(model, backend), slicer), noise(3, 61)
    for seed in range(3):
        parts = list(function.stream(fs.to_tensor(chunk, backend) for chunk in chunks_of(x, seed)))
        assert all(isinstance(part, KINDS[backend]) for part in parts)
        close(joined(parts), function(fs.to_tensor(x, backend)))


@pytest.mark.parametrize(
    "options",
    [{"slices_per_call": 3}, {"slices_per_call": "auto"}, {"slices_per_call": 3, "pad_calls": True}, {"workers": 2}],
    ids=str,
)
@pytest.mark.parametrize("name", ["hann", "skip", "halo", "two axes"])
def test_options_of_the_call_work_in_a_stream(name, options):
    function, x = fs.sliced(*CASES[name], **options), noise(3, 2000)
    close(joined(function.stream(np.split(x, [5, 40, 41, 1900], -1))), function(x))


@pytest.mark.parametrize("name", ["hann", "partial", "gaps", "chunks", "flips", "halo", "long halo", "mirror halo"])
def test_the_model_gets_the_pieces_of_the_call_once_and_in_order(name):
    for length in (24, 30, 53):
        seen, x = [], noise(3, length)
        function = fs.sliced(lambda piece, seen=seen: seen.append(piece.tolist()) or piece, CASES[name][1])
        function(x)
        in_a_call, seen[:] = seen[:], []
        list(function.stream(chunks_of(x, 1)))
        assert seen == in_a_call


@pytest.mark.parametrize(
    ("slicer", "most"),
    [
        (tiles((30, 0), size=1), 0),
        (tiles((30, 0), size=4), 3),
        (tiles((30, 2), size=4), 5),
        (tiles(2, size=4, pad_mode="constant"), 5),
        (fs.ConcatSlicer(5, axis=1), 4),
        (fs.AxisSlicer(1), 0),
        (windows(strides=2, pad_mode="constant"), 7),
        (windows(strides=2), 8),
        (windows(), 8),
    ],
    ids=repr,
)
def test_cells_come_as_soon_as_they_are_final(slicer, most):
    assert max(delays(fs.sliced(identity, slicer), np.ones((1, 80)))) == most


def test_a_value_for_each_window_comes_at_once():
    stream = fs.sliced(lambda x: x.sum(-1), windows(strides=2, unslice_mode="grid")).stream
    counter = itertools.count(1)
    same(next(stream(np.full((1, 1), n) for n in counter)), np.array([[36]]))
    assert next(counter) == 9


def test_several_outputs_keep_their_structure():
    def model(x):
        return {"map": (nosy(x), None), "half": nosy(x)[:, ::2], "level": x.max(-1), "mean": x.mean(), "junk": 1}

    slicer = windows(strides=4, scale={"half": 0.5}, unslice_mode={"level": "grid"})
    function = fs.sliced(model, [slicer, fs.StackUnslicer("mean"), fs.DropUnslicer("junk")])
    x = noise(3, 70)
    parts, whole = list(function.stream(chunks_of(x, 0))), function(x)
    assert all(part.keys() == whole.keys() and part["map"][1] is None for part in parts)
    close(joined(part["map"][0] for part in parts), whole["map"][0])
    for key in ("half", "level", "mean"):
        close(joined(part[key] for part in parts), whole[key])


def test_lists_are_joined_by_a_concat_unslicer():
    function = fs.sliced(lambda x: [str(n) for n in x if n % 3], [fs.ConcatSlicer(4), fs.ConcatUnslicer()])
    parts = list(function.stream(chunks_of(np.arange(30), 0)))
    assert list(itertools.chain(*parts)) == list(function(np.arange(30))) == [str(n) for n in range(30) if n % 3]


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_chunk_may_hold_several_inputs(as_dict):
    x, y = noise(3, 50), noise(1, 50, seed=1)
    slicer = windows(strides=3, slice=["x", "y"], unslice=0) if as_dict else windows(strides=3)
    function, pairs = fs.sliced(lambda x, y: nosy(x * y), slicer), zip(chunks_of(x, 0), chunks_of(y, 0), strict=True)
    parts = function.stream({"y": b, "x": a} if as_dict else (a, b) for a, b in pairs)
    close(joined(parts), function(x=x, y=y) if as_dict else function(x, y))


def test_a_stream_may_run_along_the_first_axis():
    function, x = fs.sliced(nosy, fs.SlidingSlicer((6, 4), overlap=0.5)), noise(45, 11)
    close(joined(function.stream(chunks_of(x, 0, axis=0), axis=0), 0), function(x))


def test_origins_count_from_the_start_of_the_stream():
    function = fs.sliced(lambda x, at: x + at[0, 1] + np.arange(x.shape[1]), tiles(2), origin="at")
    same(joined(function.stream(chunks_of(np.zeros((1, 90)), 0))), np.arange(90.0)[None])


@pytest.mark.parametrize("name", ["hann", "partial", "downsampled", "grid", "halo", "causal", "valid"])
def test_cells_with_no_data_come_back_as_in_the_call(name):
    function, x = fs.sliced(*(CASES | NEED_A_LENGTH)[name], nodata=np.nan), noise(3, 91)
    x[:, :20] = x[:, 33] = x[:, 50:65] = np.nan
    for length in (91, 64):
        close(joined(function.stream(chunks_of(x[:, :length], 0))), function(x[:, :length]))


def test_a_source_may_reuse_its_buffer_and_a_reader_may_overwrite_a_part():
    function, x, buffer = fs.sliced(nosy, windows(strides=3)), noise(3, 60), np.empty((3, 5), "float32")

    def source():
        for chunk in np.split(x, 12, -1):
            buffer[:] = chunk
            yield buffer

    parts = []
    for part in function.stream(source()):
        parts.append(part.copy())
        part[:] = np.nan
    close(joined(parts), function(x))


def test_a_subclass_may_make_the_merger():
    class Own(fs.SlidingSlicer):
        def _merger(self, context):
            return super()._merger(context)

    function, x = fs.sliced(nosy, Own((-1, 8), strides=3)), noise(3, 50)
    close(joined(function.stream(chunks_of(x, 0))), function(x))
