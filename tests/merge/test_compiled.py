"""Whole jobs with the compiled loops and without, and the tensors that those loops must leave to torch."""

import contextlib
import functools
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fe_slicing as fs
from fe_slicing.kernels import _compiled as compiled
from fe_slicing.merge.canvas import _compiled as blending
from tests.merge.test_canvas import PAD_MODES, geometries
from tests.support import BACKENDS, close, every_backend, identity, naive_sliding, noise, run, same

needs_loops = pytest.mark.skipif(compiled.loops is None, reason="the compiled loops are not built")
blends = st.sampled_from(["avg", "gaussian", "hann"])
WINDOWS = fs.SlidingSlicer((-1, 64, 64), overlap=0.5, unslice_mode="gaussian")


def without_loops():
    return mock.patch.object(compiled, "loops", None)


@contextlib.contextmanager
def in_small_parts(page_cells):
    """Small jobs then turn pages and use threads, as large ones do."""
    with (
        mock.patch.object(blending, "_PAGE_CELLS", page_cells),
        mock.patch.object(compiled.Team, "threads_for", lambda self, cells: 3),
    ):
        yield


@pytest.mark.parametrize("setting", [without_loops, lambda: in_small_parts(40)], ids=["without", "with"])
@settings(max_examples=4 * settings().max_examples)
@given(geometries(most=16), st.sampled_from(BACKENDS), blends, st.integers(1, 40), st.booleans(), st.booleans())
def test_blends_match_the_naive_loop(setting, geometry, backend, rule, slices_per_call, finishes, is_channels_last):
    shape, window, strides, pad_mode = geometry
    x = noise(*shape, dtype="int32").astype("float32")

    def model(pieces):
        scores = pieces.cumsum(-1) % 4
        return np.stack([scores, -scores], -1 if is_channels_last else 1)

    slicer = fs.SlidingSlicer(
        [-1, *window],
        [0, *strides],
        pad_mode,
        5,
        unslice_mode=rule,
        fill=0,
        out_axes=tuple(range(2 - is_channels_last, 2 - is_channels_last + len(shape))),
        finish=(lambda scores: scores * 1) if finishes else None,
    )
    with setting():
        result = run(model, slicer, x[None], backend, slices_per_call=slices_per_call)
    expected = naive_sliding(lambda piece: piece.cumsum(-1) % 4, x, window, strides, pad_mode, rule, 5)
    close(result[0], np.stack([expected, -expected], -1 if is_channels_last else 0))


@needs_loops
@settings(max_examples=2 * settings().max_examples)
@given(
    st.sampled_from([((150, 301), (16, 32)), ((131, 263), (64, 96)), ((37, 45, 83), (16, 16, 24)), ((9001,), (900,))]),
    st.sampled_from(PAD_MODES),
    st.sampled_from([0.25, 0.5, 0.75]),
    st.sampled_from([1, 5, 64]),
    st.sampled_from(["float32", "float64"]),
    st.booleans(),
    st.data(),
)
def test_jobs_large_enough_for_threads_agree(sizes, pad_mode, overlap, slices_per_call, dtype, finishes, data):
    shape, window = sizes
    x = torch.from_numpy(noise(1, 3, *shape, dtype=dtype))
    order = [0, *data.draw(st.permutations(range(1, x.ndim)))]
    is_copied = data.draw(st.booleans())

    def model(pieces):
        scores = (pieces.cumsum(-1) + pieces.flip(2)).permute(order)
        return scores.contiguous() if is_copied else scores

    slicer = fs.SlidingSlicer(
        (-1, -1, *window),
        pad_mode=pad_mode,
        overlap=overlap,
        unslice_mode="gaussian",
        out_axes=tuple(order.index(axis) for axis in range(2, x.ndim)),
        finish=torch.neg if finishes else None,
    )
    tiled = fs.sliced(model, slicer, slices_per_call=slices_per_call)
    with without_loops():
        expected = tiled(x)
    close(tiled(x), expected, 1e-5 if dtype == "float32" else 1e-13)


@needs_loops
@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_the_usual_job_uses_the_loops(backend, slices_per_call):
    x = fs.to_tensor(noise(8, 128, 128), backend)
    with mock.patch.object(compiled, "loops", mock.Mock(wraps=compiled.loops)) as spy:
        result = fs.sliced(identity, WINDOWS, slices_per_call=slices_per_call, join="concat")(x)
    close(result, x)
    assert spy.blend.call_count == spy.copy.call_count + spy.gather.call_count == 9 // slices_per_call


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("slices_per_call", [1, 4])
@pytest.mark.parametrize(
    "odd",
    [
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.view(x.dtype.newbyteorder().newbyteorder()),
        lambda x: np.asfortranarray(x),
        lambda x: x[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
        lambda x: torch.complex(*[torch.tensor(-np.array(x, "float32"))] * 2).conj().imag,
    ],
    ids=["unaligned", "swapped", "with its byte order spelled out", "fortran", "reversed", "lazily negated"],
)
def test_inputs_and_outputs_in_odd_memory(odd, slices_per_call):
    x = noise(8, 100, 130)
    tiled = fs.sliced(lambda pieces: odd(fs.to_number(pieces)), WINDOWS, slices_per_call=slices_per_call)
    close(tiled(odd(x)), x)


def test_pieces_of_a_lazily_conjugated_tensor():
    x = torch.complex(*torch.from_numpy(noise(2, 8, 100, 130))).conj()
    for slices_per_call in (1, 4):
        close(fs.sliced(identity, WINDOWS, slices_per_call=slices_per_call)(x), x)


def test_a_piece_keeps_the_memory_format_of_its_input():
    def model(piece):
        assert piece.is_contiguous(memory_format=torch.channels_last)
        return piece

    x = torch.from_numpy(noise(1, 8, 100, 130)).to(memory_format=torch.channels_last)
    close(fs.sliced(model, fs.SlidingSlicer((-1, -1, 64, 64), overlap=0.5))(x), x)


def test_the_input_a_reused_output_and_the_result_can_still_grow():
    x, reused = torch.randn(8, 100, 130), torch.empty(0)
    for slices_per_call in (1, 2, 4):
        tiled = fs.sliced(lambda p: torch.mul(p, 2, out=reused.resize_(0)), WINDOWS, slices_per_call=slices_per_call)
        torch.testing.assert_close(tiled(x), 2 * x)
    assert tiled(x).resize_(9, 100, 130).shape == x.resize_(9, 100, 130).shape


@pytest.mark.parametrize("slices_per_call", [1, 7])
def test_finish_may_move_the_memory_that_it_or_the_model_gave(slices_per_call):
    x, outputs = torch.from_numpy(noise(1, 150, 170)), []

    def finish(slab):
        outputs[-1].share_memory_()
        return slab.share_memory_()

    slicer = fs.SlidingSlicer((-1, 64, 64), overlap=0.5, finish=finish)
    close(fs.sliced(lambda piece: outputs.append(piece) or piece, slicer, slices_per_call=slices_per_call)(x), x)


@pytest.mark.parametrize("slices_per_call", [1, 4])
def test_a_zarr_input_blends(tmp_path, slices_per_call):
    x = noise(2, 150, 170)
    stored = zarr.create_array(tmp_path / "x.zarr", data=x)
    close(fs.sliced(np.tanh, WINDOWS, slices_per_call=slices_per_call)(stored), np.tanh(x))


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import multiprocessing, numpy as np, torch, fe_slicing as fs
class First(torch.nn.Module):
    def forward(self, x):
        return x[:1]
torch.set_num_threads(2)
tiled, x = fs.sliced(First(), fs.SlidingSlicer((-1, 64, 64))), np.ones((16, 128, 128), "float32")
tiled(x)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(tiled, [x]).get(100).sum())
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) == 128 * 128


def test_a_dispatch_mode_sees_the_blend():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **kwargs or {})

    with Watcher():
        fs.sliced(identity, WINDOWS)(torch.ones(8, 128, 128))
    assert seen.count(torch.ops.aten.addcmul_.default) == 9


class Wrapper(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def dual(fn, a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(a, b))).tangent


@pytest.mark.parametrize("slices_per_call", [1, 4])
@pytest.mark.parametrize(
    "through",
    [
        dual,
        lambda fn, a, b: torch.func.jvp(fn, (a,), (b,))[1],
        lambda fn, a, b: torch.func.grad(lambda t: (t * fn(b)).sum())(a),
        lambda fn, a, b: make_fx(Wrapper(fn))(a)(b),
        lambda fn, a, b: torch.export.export(Wrapper(fn), (a,)).module()(b),
    ],
    ids=["dual", "jvp", "constant under grad", "make_fx", "export"],
)
@pytest.mark.parametrize("finishes", [False, True])
def test_torch_sees_every_operation_where_it_is_watching(through, slices_per_call, finishes):
    a, b = torch.from_numpy(noise(2, 8, 100, 130))
    double = functools.partial(torch.mul, other=2)
    windows = fs.SlidingSlicer((-1, 64, 64), overlap=0.5, finish=double) if finishes else WINDOWS
    close(through(fs.sliced(identity if finishes else double, windows, slices_per_call=slices_per_call), a, b), 2 * b)


def test_a_traced_job_starts_from_zeros_each_time_however_large():
    x = torch.ones(1, 2100, 4100)
    windows = fs.SlidingSlicer((-1, 2100, 2100), pad_mode="cover", unslice_mode="sum")
    traced = make_fx(Wrapper(fs.sliced(identity, windows)))(x)
    same(traced(x)[0, 0, [0, 2050, -1]], np.float32([1, 2, 1]))
