"""A subclass's hooks are called whatever it subclasses, and `finish` stays."""

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import close, identity, noise, same

X = noise(2, 12)


def positive(scores):
    return scores > 0


def windows(**options):
    return fs.SlidingSlicer((-1, 4), **options)


NESTINGS = [
    (fs.NestedSlicer, lambda **options: (fs.ConcatSlicer(1), windows(**options))),
    (fs.NestedSlicer, lambda **options: (fs.FlipSlicer(0, mode="train"), windows(**options))),
    (fs.MaskedSlicer, lambda **options: (windows(**options), np.ones(3))),
    (fs.MaskedSlicer, lambda **options: (fs.NestedSlicer(fs.ConcatSlicer(1), windows(**options)), np.ones((2, 3)))),
]
BASES = [*NESTINGS, (fs.SlidingSlicer, None), (fs.HaloSlicer, None)]


def made(cls, arguments, **options):
    if arguments is not None:
        return cls(*arguments(**options))
    return cls((-1, 4), **options, **({"halo": 0} if issubclass(cls, fs.HaloSlicer) else {}))


class Negating(fs.Merger):
    def __init__(self, merger):
        self.merger = merger

    def add(self, index, value):
        self.merger.add(index, -value)

    def result(self):
        return self.merger.result()


class Pasting(fs.Merger):
    def __init__(self, context):
        self.context, self.cells = context, np.zeros(context.shape, "float32")

    def add(self, index, value):
        self.cells[self.context.plan.window(index)] = -value

    def result(self):
        return self.cells


@pytest.mark.parametrize(("base", "arguments"), BASES)
@pytest.mark.parametrize("calls_super", [True, False])
def test_merger_is_called_and_finish_is_applied_once(base, arguments, calls_super):
    class Own(base):
        def _merger(self, context):
            return Negating(super()._merger(context)) if calls_super else Pasting(context)

    same(fs.sliced(identity, made(Own, arguments))(X), -X)
    same(fs.sliced(identity, made(Own, arguments, finish=lambda s: s + 1))(X), 1 - X)
    result = fs.sliced(lambda x: {"y": [x, 2 * x, x]}, made(Own, arguments, finish={("y", 1): positive}))(X)
    same(result["y"][0], -X)
    same(result["y"][1], X < 0)


@pytest.mark.parametrize("calls_super", [True, False])
def test_so_it_is_under_a_plain_hook(calls_super):
    class Own(fs.SlidingSlicer):
        def _unslice_batch(self, slices, key):
            return super()._unslice_batch(slices, key) if calls_super else fs.concat(slices, 1)

    same(fs.sliced(identity, Own((-1, 4), finish=lambda s: s + 1))(X), X + 1)


def test_finish_gets_the_framework_of_the_model_and_its_checks():
    class Own(fs.SlidingSlicer):
        def _merger(self, context):
            return Pasting(context)

    close(fs.sliced(torch.nn.Identity(), Own((-1, 4), finish=torch.sigmoid))(X), 1 / (1 + np.exp(X)))
    with pytest.raises(fs.SlicingError, match=r"NaN at \[5\]"):
        fs.sliced(identity, Own((-1, 4), finish=positive))(np.where(np.arange(12) == 5, np.nan, X))


@pytest.mark.parametrize(("base", "arguments"), NESTINGS)
def test_plan_is_called(base, arguments):
    class Own(base):
        def _plan(self, context):
            seen.append((context.shape, len(plan := super()._plan(context))))
            return plan

    seen = []
    same(fs.sliced(identity, made(Own, arguments))(X), X)
    assert seen == [(X.shape, len(fs.sliced(identity, made(base, arguments)).plan(X)))]


class FirstRow(fs.Plan):
    def __len__(self):
        return 1

    def window(self, index):
        return slice(0, 1), slice(0, 12)


def test_another_plan_is_used_for_one_level_and_refused_for_two():
    def own(base):
        return type("Own", (base,), {"_plan": lambda self, context: FirstRow()})

    same(fs.sliced(identity, own(fs.MaskedSlicer)(windows(), np.ones((2, 3))))(X), X * np.float32([[1], [0]]))
    with pytest.raises(fs.SlicingError, match="override _plan in a level"):
        fs.sliced(identity, own(fs.NestedSlicer)(fs.ConcatSlicer(1), windows()))(X)


@pytest.mark.parametrize(("base", "arguments"), BASES)
def test_a_merger_that_cannot_fill_a_block_is_refused_by_store(base, arguments):
    class Own(base):
        def _merger(self, context):
            return Pasting(context)

    with pytest.raises(fs.SlicingError, match="Own"):
        fs.sliced(identity, made(Own, arguments)).store(np.empty_like(X), X)
