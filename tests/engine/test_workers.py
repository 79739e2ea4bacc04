"""Several threads call the model. Barriers and events, not clocks, show that they do."""

import contextlib
import contextvars
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import types

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import zarr
from torch.utils.flop_counter import FlopCounterMode

import fe_slicing as fs
from tests.support import Halves, Lazy, close, every_backend, identity, in_numpy, noise, same

PATIENCE = 30
WINDOWS = fs.SlidingSlicer((-1, 8, 6), overlap=0.5, unslice_mode="gaussian")
ROWS = fs.ConcatSlicer(1)


def uneven(x):
    """It depends on the whole piece, and its calls end out of order."""
    time.sleep(0.002 * (float(x.ravel()[0]) > 0.5))
    return x * x.std(axis=(-2, -1), keepdims=True)


def workers_alive():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fe_slicing-worker")]


class InPairs:
    """A model whose calls, after the first few, return only once another is under way."""

    def __init__(self, alone, fn=identity):
        self._alone, self._fn, self._barrier = alone, fn, threading.Barrier(2)

    def __call__(self, *args):
        if self._alone:
            self._alone -= 1
        else:
            self._barrier.wait(PATIENCE)
        return self._fn(*args)


@every_backend
@pytest.mark.parametrize("options", [{}, {"slices_per_call": 3}, {"slices_per_call": 4, "pad_calls": True}])
@pytest.mark.parametrize(
    "slicer",
    [
        WINDOWS,
        fs.SlidingSlicer((-1, 8, 6), 5, "partial", skip=lambda piece: bool(piece[0, 0, 0] > 1)),
        fs.MaskedSlicer(WINDOWS, np.eye(3)),
        fs.NestedSlicer(fs.HaloSlicer((-1, 8, 8), 1), fs.FlipSlicer(1)),
        [fs.ConcatSlicer(1, unslice=None), fs.MeanUnslicer()],
    ],
)
def test_results_equal_one_workers_bit_for_bit(backend, slicer, options):
    x, model = fs.to_tensor(noise(3, 21, 17), backend), in_numpy(uneven, backend)
    result = fs.sliced(model, slicer, workers=3, **options)(x)
    assert type(result) is type(x)
    same(result, fs.sliced(model, slicer, **options)(x))


@pytest.mark.parametrize("backend", ["np", "torch"])
@pytest.mark.parametrize(
    "model",
    [lambda x: (3 * fs.concat([x.swapaxes(1, 2)])).swapaxes(1, 2), lambda x: fs.concat([x, 3 * x], 2)[:, :, ::2]],
    ids=["transposed", "strided"],
)
def test_a_results_layout_changes_no_bit(backend, model):
    x = fs.to_tensor(noise(1, 40, 33), backend)
    same(fs.sliced(model, WINDOWS, workers=2)(x), fs.sliced(model, WINDOWS)(x))


def test_the_first_call_runs_alone_and_later_ones_together():
    tiled = fs.sliced(InPairs(alone=1), ROWS, workers=2)
    same(tiled(x := noise(9)), x)
    same(tiled(x[:2]), x[:2])
    assert not workers_alive()


def test_a_model_that_builds_itself_has_one_set_of_weights():
    x = noise(12, 3)
    for model, kind in ((keras.layers.Dense(2), tf.constant), (torch.nn.LazyLinear(2), torch.tensor)):
        close(fs.sliced(model, ROWS, workers=4)(kind(x)), model(kind(x)))


def test_few_pieces_are_in_flight_while_one_is_slow():
    x, ahead, others = Lazy(np.arange(50.0)), [], threading.Semaphore(0)

    def model(piece):
        if piece[0] == 1:
            assert all(others.acquire(timeout=PATIENCE) for _ in range(3))
            time.sleep(0.05)
            ahead.append(len(x.reads))
        elif piece[0]:
            others.release()
        return piece

    same(fs.sliced(model, ROWS, workers=2)(x), np.arange(50.0))
    assert ahead == [1 + 2 * 2]


def test_no_more_threads_call_the_model_than_were_asked_for():
    threads = set()
    fs.sliced(lambda x: threads.add(threading.get_ident()) or uneven(x), WINDOWS, workers=3)(noise(1, 40, 40))
    assert 1 <= len(threads) <= 3
    assert threading.get_ident() not in threads


def test_a_plugin_that_keeps_its_last_shape_is_merged_before_it_cuts_again():
    class Flat(fs.Slicer):
        def _slice_batch(self, batch):
            self.shape = batch.shape
            return list(batch.reshape(-1, 1))

        def _unslice_batch(self, slices, key):
            return np.concatenate(slices).reshape(self.shape)

    x = noise(5, 3)
    same(fs.sliced(np.negative, fs.NestedSlicer(fs.ConcatSlicer(2), Flat()), workers=3)(x), -x)
    same(fs.sliced(np.negative, Halves(), workers=3)(x), -x)


def test_origins_uncut_arguments_and_weights_go_with_their_pieces():
    def model(x, shift, counts, at):
        return {"y": x + shift + at, "loss": x.sum()}

    slicers = [fs.ConcatSlicer(2, slice=(0, "counts"), unslice="y"), fs.MeanUnslicer("loss")]
    x, counts = noise(9), np.arange(9)
    one, three = (
        fs.sliced(lambda *a, at, **k: model(*a, at=at[0], **k), slicers, origin="at", workers=n) for n in (1, 3)
    )
    for key, value in one(x, np.ones(1), counts=counts).items():
        same(three(x, np.ones(1), counts=counts)[key], value)


def test_a_change_to_a_large_uncut_tensor_reaches_no_other_call():
    barrier = threading.Barrier(2)

    def model(x, table):
        table += x[0]
        if x[0]:
            barrier.wait(PATIENCE)
        return table[:1].clone()

    x = torch.arange(7.0)
    same(fs.sliced(model, fs.ConcatSlicer(1, slice=0), workers=2)(x, torch.zeros(1 << 19)), x)


@pytest.mark.parametrize("backend", ["np", "torch"])
def test_each_thread_may_reuse_a_buffer_but_they_may_not_share_one(backend):
    def writing_to(holder):
        def model(x):
            holder.out = getattr(holder, "out", x)
            holder.out[...] = x + 1
            return holder.out

        return InPairs(alone=1, fn=model)

    x = fs.to_tensor(noise(21, 4), backend)
    same(fs.sliced(writing_to(threading.local()), ROWS, workers=2)(x), x + 1)
    with pytest.raises(fs.SlicingError, match="one buffer for all threads"):
        fs.sliced(writing_to(types.SimpleNamespace()), ROWS, workers=2)(x[:3])


def test_a_constant_output_is_no_shared_buffer():
    anchors = noise(1, 4)
    same(fs.sliced(InPairs(alone=1, fn=lambda x: anchors), ROWS, workers=2)(noise(5, 4)), anchors.repeat(5, 0))


FLAVOUR = contextvars.ContextVar("flavour", default="plain")


@contextlib.contextmanager
def flavoured():
    token = FLAVOUR.set("mint")
    yield
    FLAVOUR.reset(token)


@pytest.mark.parametrize(
    ("mode", "look"),
    [
        (flavoured, FLAVOUR.get),
        (lambda: np.errstate(divide="raise"), np.geterr),
        (torch.no_grad, torch.is_grad_enabled),
        (torch.inference_mode, torch.is_inference_mode_enabled),
        (lambda: torch.autocast("cpu", torch.bfloat16), lambda: (torch.eye(2) @ torch.eye(2)).dtype),
        (lambda: torch.autocast("cpu", torch.float16), lambda: (torch.eye(2) @ torch.eye(2)).dtype),
        (lambda: torch.device("meta"), lambda: torch.ones(1).device),
        (lambda: jax.enable_x64(True), lambda: jax.numpy.ones(1).dtype),
        (jax.disable_jit, lambda: jax.config.jax_disable_jit),
        (lambda: jax.default_matmul_precision("highest"), lambda: jax.config.jax_default_matmul_precision),
    ],
)
def test_the_callers_modes_reach_the_threads(mode, look):
    seen, outside = [], look()
    tiled = fs.sliced(lambda x: seen.append(look()) or x, ROWS, workers=2, gradients=True)
    with mode():
        inside = look()
        tiled(noise(4))
    tiled(noise(4))
    assert inside != outside
    assert seen == [inside] * 4 + [outside] * 4


def test_gradients_are_off_unless_asked_for_and_then_are_right():
    model, x = torch.nn.Conv1d(1, 1, 1), torch.tensor(noise(1, 1, 30), requires_grad=True)
    windows = fs.SlidingSlicer((-1, -1, 8), overlap=0.5)
    assert not fs.sliced(lambda x: x * torch.is_grad_enabled(), windows, workers=2)(x).any()
    found = fs.sliced(model, windows, workers=2, gradients=True)(x).square().sum()
    leaves = (x, model.weight)
    for pair in zip(*(torch.autograd.grad(loss, leaves) for loss in (found, model(x).square().sum())), strict=True):
        close(*pair)


def test_what_belongs_to_one_thread_is_refused():
    tiled, x = fs.sliced(lambda x: 2 * x, ROWS, workers=2, gradients=True), noise(3, 2)
    taped = tf.constant(x)
    attempts = {
        "tf records gradients": lambda: tiled(taped),
        "tf.function or jit": lambda: tf.function(tiled)(taped),
        "workers cannot work under": lambda: jax.grad(lambda x: tiled(x).sum())(x),
        "torch.func": lambda: torch.func.vmap(tiled)(torch.tensor(x)),
        "a checkpoint": lambda: fs.sliced(tiled, ROWS, recompute=True)(torch.tensor(x, requires_grad=True)),
        "recompute replays": lambda: fs.sliced(abs, ROWS, workers=2, recompute=True),
        "workers must be at least 1": lambda: fs.sliced(abs, ROWS, workers=0),
    }
    for message, attempt in attempts.items():
        with pytest.raises(fs.SlicingError, match=message):
            attempt()
    with FlopCounterMode(display=False), pytest.raises(fs.SlicingError, match="dispatch mode"):
        tiled(torch.tensor(x))


def test_a_jax_gradient_through_the_models_own_values_is_refused():
    def loss(weight):
        return fs.sliced(lambda x: weight * x, ROWS, workers=2, gradients=True)(jax.numpy.ones(3)).sum()

    with pytest.raises((fs.SlicingError, jax.errors.UnexpectedTracerError)):
        jax.grad(loss)(2.0)


def test_running_statistics_are_not_updated_from_threads():
    with pytest.raises(fs.SlicingError, match="training mode.*workers=1"):
        fs.sliced(torch.nn.BatchNorm1d(1), fs.ConcatSlicer(2), workers=2, gradients=True)(torch.rand(4, 1))


def test_an_exception_stops_the_others_and_names_the_earliest_piece():
    begun, has_failed = [], threading.Event()

    def model(x):
        begun.append(int(x[0]))
        if x[0] == 3:  # It fails later than piece 4.
            has_failed.wait(PATIENCE)
            time.sleep(0.05)
        if x[0] in (3, 4):
            has_failed.set()
            raise ZeroDivisionError(f"at {x[0]}")
        return x

    tiled = fs.sliced(model, ROWS, workers=2)
    with pytest.raises(ZeroDivisionError, match=r"at 3\n.*piece 3 of 50 .*\[3:4\]"):
        tiled(np.arange(50))
    assert sorted(begun) == [0, 1, 2, 3, 4]
    assert not workers_alive()
    same(tiled(np.arange(3)), np.arange(3))


def test_ctrl_c_stops_them_all_and_names_the_piece():
    begun = []

    def model(x):
        begun.append(x[0])
        if x[0] == 5:
            time.sleep(0.5)  # The caller has nothing left to do but wait for this.
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        return x

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            fs.sliced(model, ROWS, workers=2)(np.arange(50))
    finally:
        signal.signal(signal.SIGINT, before)
    assert "piece 5 of 50" in raised.value.__notes__[0]
    assert max(begun) <= 8
    assert not workers_alive()


@pytest.mark.parametrize("skip", [None, lambda piece: piece[0, 0] > 1])
def test_auto_divides_the_groups_in_flight(skip):
    def model(x):
        if len(x) > 5:
            raise MemoryError
        return 2 * x

    slicer, x = fs.SlidingSlicer((1, -1), skip=skip), noise(1500, 2)
    same(fs.sliced(model, slicer, slices_per_call="auto", join="concat", workers=2)(x), fs.sliced(model, slicer)(x))


TF_DEVICES = """
import numpy as np, tensorflow as tf, fe_slicing as fs
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.device("CPU:1"):
    print(fs.sliced(lambda x: x + int(tf.identity(0.0).device[-1]), fs.ConcatSlicer(1), workers=2)(np.zeros(3, int)))
"""


def test_a_tensorflow_device_scope_reaches_the_threads():
    assert subprocess.check_output([sys.executable, "-c", TF_DEVICES], text=True).strip() == "[1 1 1]"


def test_the_progress_bar_ends_full(capsys):
    fs.sliced(uneven, WINDOWS, workers=2, progress=True)(noise(1, 20, 18))
    assert "20/20" in capsys.readouterr().err


def test_it_can_be_pickled_and_configured():
    tiled = fs.sliced(np.negative, ROWS, workers=2, memory="1MB")
    same(tiled(x := noise(4)), pickle.loads(pickle.dumps(tiled))(x))
    inferer = fs.from_config(fs.Inferer(ROWS, workers=2).get_config())
    same(inferer(noise(5), InPairs(alone=1)), noise(5))


def test_in_store_they_work_across_blocks_of_one_piece(tmp_path):
    x = zarr.create_array(tmp_path / "in.zarr", data=noise(9, 4), chunks=(2, 4))
    result = fs.sliced(InPairs(alone=1), ROWS, workers=2).store(tmp_path / "out.zarr", x)
    assert result.chunks == (1, 4)
    same(result[:], x[:])


def test_a_store_that_fails_keeps_the_blocks_before_and_resumes(tmp_path):
    x, path, begun = np.arange(40.0), tmp_path / "out.npy", []

    def failing(piece):
        if piece[0] == 30:
            raise ZeroDivisionError
        return -piece

    with pytest.raises(ZeroDivisionError, match="piece 30 of 40"):
        fs.sliced(failing, ROWS, workers=3).store(path, x)
    result = fs.sliced(lambda piece: begun.append(int(piece[0])) or -piece, ROWS, workers=2).store(path, x, resume=True)
    same(np.asarray(result), -x)
    assert len(begun) < 16


@pytest.mark.parametrize("slicer", [WINDOWS, fs.MaskedSlicer(WINDOWS, np.eye(5))])
def test_a_stored_result_equals_one_workers(tmp_path, slicer):
    x = zarr.create_array(tmp_path / "in.zarr", data=noise(2, 45, 37), chunks=(2, 10, 10))
    one, three = (fs.sliced(uneven, slicer, workers=n).store(tmp_path / f"{n}.zarr", x) for n in (1, 3))
    same(three[:], one[:])
