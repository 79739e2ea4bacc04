"""A call reuses the plans of the one before, and nothing that could have changed."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import close, every_backend, in_numpy, noise, same

WINDOWS = fs.SlidingSlicer((8, 6), overlap=0.5, unslice_mode="gaussian")


def uneven(x):
    return x.cumsum(-1)


def test_a_warm_call_enters_few_functions():
    tiled, x, entered = fs.sliced(uneven, WINDOWS), noise(40, 50), set()
    tiled(x)
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code))
    try:
        tiled(x)
    finally:
        sys.setprofile(None)
    assert 100 < sum("fe_slicing" in code.co_filename for code in entered) <= 250


@every_backend
def test_other_shapes_dtypes_and_values_in_turn(backend):
    tiled = fs.sliced(model := in_numpy(uneven, backend), WINDOWS)
    for seed, (shape, dtype) in enumerate([((20, 21), "float32"), ((20, 21), "int32"), ((21, 20), "float32")] * 2):
        for x in fs.to_tensor([noise(*shape, dtype=dtype, seed=seed + more) for more in (0, 9)], backend):
            result, count = tiled(x), WINDOWS.minibatch_size
            same(result, fs.sliced(model, WINDOWS)(x))
            assert count == len(tiled.plan(x))


def test_outputs_may_change_from_call_to_call():
    slicer, x = fs.SlidingSlicer((-1, 4), 3), noise(3, 11)
    tiled = fs.sliced(lambda x, rows: x[:rows] if rows else {"all": x}, slicer)
    for rows in (1, 2, 0, 1):
        close(tiled(x, rows) if rows else tiled(x, rows)["all"], x[: rows or None])
    with pytest.raises(fs.SlicingError, match="returned None"):
        tiled = fs.sliced(lambda x, gives: x if gives else None, slicer)
        tiled(x, True), tiled(x, False)


def test_a_subclass_plans_each_call():
    class Growing(fs.ConcatSlicer):
        def _plan(self, context):
            plans.append(context.shape)
            return super()._plan(context)

    plans, tiled = [], fs.sliced(np.negative, Growing(2))
    tiled(np.ones(5)), tiled(np.ones(5))
    assert plans == [(5,), (5,)]


def test_no_data_is_kept_and_a_used_function_can_be_pickled():
    tiled, x = fs.sliced(uneven, WINDOWS), noise(20, 21)
    gc.disable()
    try:
        held = [weakref.ref(x), weakref.ref(tiled(x)), weakref.ref(tiled(x))]
        del x
        assert [own() for own in held] == [None] * 3
    finally:
        gc.enable()
    same(pickle.loads(pickle.dumps(tiled))(noise(20, 21)), tiled(noise(20, 21)))


def test_threads_share_the_plans_of_many_small_windows():
    tiled = fs.sliced(uneven, fs.SlidingSlicer((4, 4), 2, unslice_mode="hann"), slices_per_call=50, join="stack")
    inputs = [noise(300, 280, seed=seed) for seed in range(6)]
    expected = list(map(tiled, inputs))
    with ThreadPoolExecutor(3) as pool:
        for result, own in zip(pool.map(tiled, inputs), expected, strict=True):
            same(result, own)
