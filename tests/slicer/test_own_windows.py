"""A plugin gets all that a built-in gets."""

import ast
import dataclasses
import inspect
from collections import Counter

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_slicing as fs
from tests.slicer import public_windows
from tests.slicer.public_windows import FromScratch, Listed, Spread, spread
from tests.store.test_results import check_stored, smallest_budget
from tests.support import KINDS, Halves, Lazy, Recorder, close, every_backend, identity, noise, run, same

RULES = ["avg", "gaussian", "hann", "sum", "max", "min", "vote", "crop"]


def uneven(piece):
    """Depends on where in its piece a cell lies, row by row of the first axis."""
    return piece + np.arange(piece[0].size, dtype=piece.dtype).reshape(piece.shape[1:]) % 3


def naive(fn, x, boxes, rule="avg", skip=None, fill=0, finish=identity):
    cells = {}
    for box in boxes:
        piece = x[tuple(slice(*span) for span in box)]
        if skip and skip(piece):
            continue
        result, size = fn(piece), np.array(piece.shape)
        for inner in np.ndindex(*piece.shape):
            off_centre = np.array(inner) - (size - 1) / 2
            weights = {
                "gaussian": np.exp(-0.5 * (off_centre / (size / 8)) ** 2).prod(),
                "hann": (np.cos(np.pi * off_centre / size) ** 2).prod(),
            }
            cell = tuple(span[0] + i for span, i in zip(box, inner, strict=True))
            cells.setdefault(cell, []).append((float(result[inner]), weights.get(rule, 1), (off_centre**2).sum()))
    merged = np.full(x.shape, float(fill))
    for cell, received in cells.items():
        values, weights, distances = zip(*received, strict=True)
        found = {
            "sum": sum(values),
            "max": max(values),
            "min": min(values),
            "crop": values[np.argmin(distances)],
            "vote": min(Counter(values).items(), key=lambda item: (-item[1], item[0]))[0],
        }
        merged[cell] = finish(found.get(rule, np.average(values, weights=weights)))
    return merged


def with_boxes(boxes, window=(-1, 4, 4), base=fs.SlidingSlicer, **options):
    return type("Boxed", (base,), {"_plan": lambda self, context: Listed(boxes)})(window, **options)


def is_low(piece):
    return fs.to_number(piece).mean() < -0.1


def test_the_plugins_use_public_names_alone():
    nodes = list(ast.walk(ast.parse(inspect.getsource(public_windows))))
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom)]
    members = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in members if node.attr.startswith("_")} == {"__init__"}
    assert {node.attr for node in members if getattr(node.value, "id", None) == "fs"} <= set(fs.__all__)


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 4])
def test_own_windows_get_groups_skipping_blending_and_finish(backend, slices_per_call):
    x, model = noise(2, 13, 11), Recorder(uneven)
    slicer = Spread((-1, 5, 4), unslice_mode="gaussian", skip=is_low, fill=-7, finish=lambda s: s * s)
    boxes = spread(x.shape, (-1, 5, 4))
    result = run(model, slicer, x, backend, slices_per_call=slices_per_call, join="concat")
    close(result, naive(uneven, x, boxes, "gaussian", is_low, -7, np.square))
    kept = sum(not is_low(x[window]) for window in Listed(boxes).windows)
    assert 0 < kept < len(boxes)
    assert [len(call) // 2 for call in model.calls] == np.diff([*range(0, kept, slices_per_call), kept]).tolist()


@every_backend
def test_a_merger_from_scratch_gets_groups_and_is_told_of_skipping(backend):
    x = noise(2, 13, 11)
    boxes, slicer = spread(x.shape, (-1, 5, 4)), FromScratch((-1, 5, 4), np.square)
    close(run(uneven, slicer, x, backend, slices_per_call=10, join="concat"), naive(uneven, x, boxes, finish=np.square))
    assert slicer.groups == [10, 10, 5]
    for skip in (is_low, lambda piece: True):
        beside = [FromScratch((-1, 5, 4), slice=0), Spread((-1, 5, 4), slice=1, unslice=None, skip=skip, fill=-7)]
        tensor = fs.to_tensor(x, backend)
        close(fs.sliced(lambda a, b: a * 2, beside)(tensor, tensor), naive(lambda a: a * 2, x, boxes, "avg", skip, -7))


@pytest.mark.parametrize("plugin", [Spread, FromScratch])
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_own_windows_nest_and_store(plugin, slices_per_call, tmp_path):
    x, window, options = noise(3, 23, 18), (-1, 5, 4), {"slices_per_call": slices_per_call, "join": "concat"}
    expected = naive(uneven, x, spread(x.shape, window), finish=np.square)
    slicer = plugin(window, finish=np.square)
    for own in (slicer, fs.NestedSlicer(fs.ConcatSlicer(2), slicer), fs.NestedSlicer(slicer, fs.ConcatSlicer(1))):
        tiled = fs.sliced(uneven, own, **options)
        close(tiled(x), expected)
        check_stored(tiled, x)
    tiled, lazy = fs.sliced(uneven, slicer, **options), Lazy(x)
    memory = smallest_budget(tiled, tmp_path / "a.zarr", Lazy(x))
    close(tiled.store(tmp_path / "a.zarr", lazy, memory=memory)[:], expected)
    assert max(lazy.reads) < x.size / 2
    fs.check_slicer(plugin(window), x, backends=None if plugin is Spread else "np")


@st.composite
def any_boxes(draw):
    shape = (2, draw(st.integers(2, 12)), draw(st.integers(2, 12)))

    def span(length):
        start = draw(st.integers(0, length - 1))
        return start, draw(st.integers(start + 1, min(length, start + 6)))

    return shape, [((0, 2), span(shape[1]), span(shape[2])) for _ in range(draw(st.integers(1, 9)))]


@settings(max_examples=3 * settings().max_examples)
@given(any_boxes(), st.sampled_from(RULES), st.sampled_from(list(KINDS)), st.booleans(), st.sampled_from([1, 3]))
def test_any_boxes_in_any_order_equal_a_naive_loop(geometry, rule, backend, skips, slices_per_call):
    (shape, boxes), skip = geometry, (lambda piece: fs.to_number(piece).sum() % 2 == 0) if skips else None
    x = (noise(*shape, dtype="int32") % 4).astype("int32" if rule == "vote" else "float32")
    slicer, options = with_boxes(boxes, unslice_mode=rule, skip=skip, fill=-7), {"slices_per_call": slices_per_call}
    close(run(uneven, slicer, x, backend, join="concat", **options), naive(uneven, x, boxes, rule, skip, -7))
    if backend == "np":
        check_stored(fs.sliced(uneven, slicer, join="concat", **options), x)


SCATTERED = [((0, 2), (4, 9), (1, 5)), ((0, 2), (0, 6), (0, 3)), ((0, 2), (2, 5), (2, 7)), ((0, 2), (7, 9), (4, 7))]


@pytest.mark.parametrize("rule", ["avg", "gaussian", "sum", "max", "crop"])
def test_own_boxes_can_be_traced_and_differentiated(rule):
    x, slicer = noise(2, 10, 7), with_boxes(SCATTERED, unslice_mode=rule, fill=3)
    expected = naive(np.sin, x, SCATTERED, rule, fill=3)
    close(jax.jit(fs.sliced(jax.numpy.sin, slicer))(x), expected)
    signature = [tf.TensorSpec((2, 10, 7))]
    close(tf.function(fs.sliced(tf.sin, slicer), input_signature=signature)(x), expected)
    tensor = torch.tensor(x, requires_grad=True)
    fs.sliced(torch.sin, slicer, gradients=True)(tensor).sum().backward()
    close(tensor.grad, naive(np.cos, x, SCATTERED, rule))


def test_own_boxes_are_scaled():
    x, boxes = noise(1, 9, 6), [((0, 1), (4, 8), (0, 6)), ((0, 1), (0, 6), (2, 6))]
    tiled = fs.sliced(lambda p: p.repeat(2, 1), with_boxes(boxes, scale=(1, 2, 1), fill=3))
    close(tiled(x), naive(identity, x, boxes, fill=3).repeat(2, 1))
    check_stored(tiled, x)


def test_a_halo_slicer_keeps_the_inner_cells_of_own_boxes():
    def blur(x):
        return np.convolve(x, [1, 2, 1], "same")

    x, slicer = noise(20), with_boxes([((8, 20),), ((0, 5),), ((3, 10),)], (4,), fs.HaloSlicer, halo=1)
    close(fs.sliced(blur, slicer)(x), blur(x))
    check_stored(fs.sliced(blur, slicer), x)


@pytest.mark.parametrize(
    ("slicer", "words"),
    [
        (with_boxes([((0, 8, 2),)], (4,)), "strided or flipped"),
        (with_boxes([((-2, 3),), ((2, 8),)], (4,)), "clip it at 0"),
        (with_boxes([((0, 4),), ((4, 8),)], (4,), unslice_mode="grid"), "needs the built-in grid"),
        (with_boxes([((0, 4),), ((3, 7),)], (4,), scale=0.5), "falls between output cells"),
        (with_boxes([((0, 5),), ((3, 8),)], (4,), fs.HaloSlicer, halo=1, valid=True), "need the built-in tiles"),
        (with_boxes([((0, 6),), ((3, 8),)], (4,), fs.HaloSlicer, halo=2, align=2), "a multiple of align"),
    ],
)
def test_what_own_boxes_cannot_have_is_refused(slicer, words):
    with pytest.raises(fs.SlicingError, match=words):
        fs.sliced(identity, slicer)(noise(8))


class Same(fs.SlidingSlicer):
    def _plan(self, context):
        return super()._plan(context)


class EveryOther(fs.SlidingSlicer):
    """Hands the cutting, padding included, to the built-in plan."""

    def _plan(self, context):
        whole = super()._plan(context)

        class Subset(fs.Plan):
            def __len__(self):
                return (len(whole) + 1) // 2

            def window(self, index):
                return whole.window(2 * index)

            def cut(self, array, index):
                return whole.cut(array, 2 * index)

        return Subset()


def test_a_plan_from_super_or_a_subset_of_it_can_be_stored():
    x = noise(18)
    check_stored(tiled := fs.sliced(np.cumsum, Same((4,), 2)), x)
    same(tiled(x), fs.sliced(np.cumsum, fs.SlidingSlicer((4,), 2))(x))
    model = Recorder(np.cumsum)
    tiled = fs.sliced(model, EveryOther((4,), pad_mode="constant", pad_val=9, fill=-1))
    close(tiled(x), naive(np.cumsum, x, [((0, 4),), ((8, 12),), ((16, 18),)], fill=-1))
    same(model.calls[-1], np.float32([x[16], x[17], 9, 9]))
    check_stored(tiled, x)


def test_a_resume_refuses_other_windows(tmp_path):
    x, path = noise(8), tmp_path / "a.zarr"
    fs.sliced(identity, with_boxes([((0, 4),), ((4, 8),)], (4,))).store(path, x)
    with pytest.raises(fs.SlicingError, match="windows"):
        fs.sliced(identity, with_boxes([((0, 4),), ((3, 7),)], (4,))).store(path, x, resume=True)


def test_store_refuses_a_merger_that_does_not_fill_its_block():
    class Whole(public_windows.Blend):
        def result(self):
            return np.zeros(40, "float32")

    for fills, words in ((False, "fills_block"), (True, "Cover just context.block")):
        merger = type("Own", (Whole,), {"fills_block": fills})
        slicer = type("Own", (FromScratch,), {"_merger": lambda self, context, m=merger: m(context, None, [])})((4,))
        with pytest.raises(fs.SlicingError, match=words):
            fs.sliced(identity, slicer).store(np.zeros(40), noise(40))


BUILT_INS = [
    (fs.SlidingSlicer, ((-1, 4),), {"overlap": 0.5, "pad_mode": "mirror"}),
    (fs.HaloSlicer, ((-1, 4), 1), {}),
    (fs.AxisSlicer, (0,), {}),
    (fs.ConcatSlicer, (2,), {}),
    (fs.FlipSlicer, (1,), {}),
]


@pytest.mark.parametrize(("cls", "args", "options"), BUILT_INS)
def test_an_empty_subclass_behaves_as_its_parent(cls, args, options):
    found = []
    for own in (cls, type("Mine", (cls,), {})):
        kinds, lazy = [], Lazy(noise(3, 9))
        skip = {"skip": lambda piece, kinds=kinds: bool(kinds.append(type(piece)))} if "skip" in cls.__doc__ else {}
        slicer = own(*args, slice="x", unslice="y", **options, **skip)
        model = fs.build(torch.nn.Tanh, None)
        network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=[slicer], slices_per_call=2)
        found.append((kinds, lazy.reads, network.transform({"x": lazy}, "infer")["y"].tolist()))
        assert set(kinds) == ({np.ndarray} if skip else set())
    assert found[0] == found[1]


class Columns(fs.Slicer):
    def _slice_batch(self, batch):
        return [batch[:, i] for i in range(batch.shape[1])]

    def _unslice_batch(self, slices, key):
        return np.stack(slices, 1)


class Rows(fs.Slicer):
    def _slice_batch(self, batch):
        return list(batch)

    def _unslice_batch(self, slices, key):
        return np.stack(slices)


@pytest.mark.parametrize(("slicer", "shape"), [(Columns(), (8, 3)), (Rows(), (2, 4, 3))])
def test_values_never_decide_how_pieces_join(slicer, shape):
    blank = noise(4, 4, 3)
    blank[0] = blank[:, 0] = 0
    for x in (noise(4, 4, 3), blank, np.zeros((4, 4, 3))):
        same(fs.sliced(model := Recorder(), slicer, slices_per_call=2)(x), x)
        assert set(model.shapes) - {(4, 3)} == {shape}  # The check of joining also runs single pieces.


def test_open_windows_weigh_by_their_sizes():
    class Cut(fs.Slicer):
        def _plan(self, context):
            return Listed(self.boxes)

    for at in (4, 2, -1):
        (slicer := Cut()).boxes = [((None, at),), ((at, None),)]
        close(fs.sliced(np.mean, [slicer, fs.MeanUnslicer()])(np.arange(8.0)), np.array(3.5))


def counting(**members):
    class Count(fs.Merger):
        def __init__(self):
            self.seen = []

        def add(self, index, value):
            self.seen.append(index)

        def result(self):
            return np.array(len(self.seen))

    merger = type("Count", (Count,), members)
    return type("Counter", (fs.Slicer,), {"_merger": lambda self, context: merger()})()


@pytest.mark.parametrize("nests", [False, True])
def test_a_merger_is_told_that_every_piece_was_skipped(nests):
    windows, told = fs.SlidingSlicer((4,), skip=lambda piece: True), []
    windows = fs.NestedSlicer(fs.ConcatSlicer(4), windows) if nests else windows
    assert fs.sliced(np.sum, [windows, counting()])(np.ones(8)) == 0
    unslicer = counting(all_skipped=lambda self, index, sample: told.append(sample.shape))
    assert fs.sliced(identity, [windows, unslicer])(np.ones(8)) == 0
    assert told == [(4,)]


def test_a_merger_that_needs_a_piece_is_refused_when_none_ran():
    unslicer = counting(add=lambda self, index, value: self.seen.append(value), result=lambda self: self.seen[-1])
    with pytest.raises(fs.SlicingError, match="every piece was skipped.*all_skipped"):
        fs.sliced(np.exp, [fs.SlidingSlicer((4,), skip=lambda piece: True), unslicer])(np.ones(8))


@pytest.mark.parametrize("borrows", [False, True])
def test_a_merger_borrows_only_if_it_asks(borrows):
    made, got = [], []
    unslicer = counting(borrows=borrows, add=lambda self, index, value: got.append(value))
    fs.sliced(lambda x: made.append(x + 1) or made[-1], [fs.ConcatSlicer(2), unslicer])(np.ones(4))
    assert [np.shares_memory(a, b) for a, b in zip(made, got, strict=True)] == [borrows] * 2


class Rolls(fs.Plan):
    def __init__(self, length):
        self._fe_length = length

    def __len__(self):
        return 2

    def window(self, index):
        return (np.roll(np.arange(self._fe_length), 2 * index),)

    def weight(self, index):
        return 1


class Unroll(fs.Merger):
    total = 0

    def add(self, index, value):
        self.total = self.total + np.roll(value, -2 * index, 0) / 2

    def result(self):
        return self.total


class Roll(fs.Slicer):
    def _plan(self, context):
        return Rolls(context.shape[0])

    def _merger(self, context):
        return Unroll()


def test_pieces_that_are_no_boxes_work_without_saying_where_they_lie():
    fs.check_slicer(Roll(), x := noise(7), backends="np")
    close(fs.sliced(np.negative, fs.NestedSlicer(Roll(), fs.SlidingSlicer((4,))))(x), -x)
    with pytest.raises(fs.SlicingError, match="does not say where"):
        fs.sliced(lambda x, at: x, Roll(), origin="at")(x)


@pytest.mark.parametrize("slicer", [Roll(), Halves(), FromScratch((4,))], ids=repr)
def test_joining_a_plugins_pieces_is_checked(slicer):
    close(fs.sliced(np.negative, slicer, slices_per_call=2)(x := noise(8)), -x)
    with pytest.raises(fs.SlicingError, match="slices_per_call changes the output"):
        fs.sliced(np.cumsum, slicer, slices_per_call=2)(x)


def test_an_inner_skip_under_a_plugin_that_overlaps_is_refused():
    inner, x = fs.SlidingSlicer((2,), skip=lambda piece: not piece.any(), fill=-9), np.float32([0, 0, 1, 1, 1, 1, 1, 1])
    for outer in (Roll(), FromScratch((4,))):
        with pytest.raises(fs.SlicingError, match="get their fill beside"):
            fs.sliced(identity, fs.NestedSlicer(outer, inner))(x)
    for outer in (FromScratch((8,)), Halves(), fs.SlidingSlicer((4,), 2, unslice_mode="crop")):
        assert fs.sliced(identity, fs.NestedSlicer(outer, inner))(x).tolist() == [-9, -9, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("outer", [fs.SlidingSlicer((6,), 2), FromScratch((6,)), fs.FlipSlicer(0)], ids=repr)
def test_gaps_that_an_outer_level_blends_are_refused(outer):
    for inner in (fs.SlidingSlicer((4,), pad_mode="drop"), with_boxes([((0, 2),), ((3, 6),)], (4,))):
        with pytest.raises(fs.SlicingError, match="leave cells uncovered"):
            fs.sliced(identity, fs.NestedSlicer(outer, inner))(np.ones(10))
    same(fs.sliced(identity, fs.NestedSlicer(outer, Spread((4,))))(x := np.ones(10, "float32")), x)
    apart = fs.NestedSlicer(fs.ConcatSlicer(5), fs.SlidingSlicer((4,), pad_mode="drop"))
    assert fs.sliced(identity, apart)(x).tolist() == [1, 1, 1, 1, 0] * 2


def planned_by(plan, window=(4,), base=fs.SlidingSlicer, **options):
    return type("Own", (base,), {"_plan": lambda self, context: plan})(window, **options)


class Cored(Listed):
    def piece(self, index):
        return dataclasses.replace(super().piece(index), core=(slice(*[(0, 3), (3, 9)][index]),))


@every_backend
def test_a_core_of_the_plans_own_is_what_is_kept(backend):
    x, plan = np.arange(1.0, 11), Cored([((0, 7),), ((3, 10),)])
    for slicer, last in ((planned_by(plan, unslice_mode="crop"), 4), (planned_by(plan, base=fs.HaloSlicer, halo=1), 0)):
        assert run(lambda piece: piece * 0 + piece[0], slicer, x, backend).tolist() == [1] * 3 + [4] * 6 + [last]
        check_stored(fs.sliced(lambda piece: piece * 0 + piece[0], slicer), x)


class Flipping(Listed):
    def cut(self, array, index):
        return super().cut(array, index)[:: -1 if index else 1]


class Padding(Listed):
    def cut(self, array, index):
        return np.pad(super().cut(array, index), (1 - index, index))


class PaddingAndSaying(Padding):
    def piece(self, index):
        return dataclasses.replace(super().piece(index), origin=([-1, 5][index],))


def test_a_cut_that_moves_cells_must_say_so():
    x, boxes = noise(10), [((0, 5),), ((5, 10),)]
    for plan in (Flipping, Padding):
        with pytest.raises(fs.SlicingError, match="moves the cells"):
            fs.sliced(identity, planned_by(plan(boxes)))(x)
    same(fs.sliced(identity, planned_by(PaddingAndSaying(boxes)))(x), x)
    check_stored(fs.sliced(identity, planned_by(PaddingAndSaying(boxes))), x)


def test_windows_side_by_side_that_show_other_places_are_refused():
    x, keys = noise(10), {"slice": 1, "unslice": None}
    for first, second, words in (
        (fs.SlidingSlicer((5,), slice=0), with_boxes([((5, 10),), ((0, 5),)], (4,), **keys), "same order"),
        (fs.SlidingSlicer((4,), slice=0), fs.SlidingSlicer((4,), pad_mode="constant", **keys), "same pad_mode"),
    ):
        with pytest.raises(fs.SlicingError, match=words):
            fs.sliced(np.subtract, [first, second])(x, x)
    for boxes, other in (([((0, 7),), ((3, 10),)], x), ([((0, 10),), ((10, 20),)], noise(20))):
        same(fs.sliced(lambda a, b: a, [fs.SlidingSlicer((5,), slice=0), with_boxes(boxes, (4,), **keys)])(x, other), x)


class Weave(fs.Merger):
    fills_block = True

    def __init__(self, context):
        self.plan, self.cells = context.plan, np.r_[context.block[0]]
        self.woven = np.zeros(len(self.cells), "float32")

    def add(self, index, value):
        own = np.r_[self.plan.piece(index).window[0]]
        self.woven[np.isin(self.cells, own)] = value[np.isin(own, self.cells)]

    def result(self):
        return self.woven


class Phases(fs.Slicer):
    def _plan(self, context):
        return Listed([((start + phase, start + 6, 2),) for start in range(0, context.shape[0], 6) for phase in (0, 1)])

    def _merger(self, context):
        return Weave(context)


def test_a_merger_of_its_own_can_store_strided_windows():
    fs.check_slicer(Phases(), x := noise(24), backends="np")
    check_stored(fs.sliced(np.cumsum, Phases()), x)


def test_pieces_that_a_plain_hook_has_reordered_or_taken_from_a_nesting_weigh_as_their_sizes():
    class Uneven(FromScratch):
        def _plan(self, context):
            return Listed([((0, 1),), ((1, 4),)])

    class Reversed(Uneven):
        def _slice_batch(self, batch):
            return super()._slice_batch(batch)[::-1]

    class Copied(fs.NestedSlicer):
        def _slice_batch(self, batch):
            return [piece.copy() for piece in super()._slice_batch(batch)]

    for slicer, x in (
        (Reversed((4,)), [6.0, 0, 0, 0]),
        (Copied(fs.ConcatSlicer(4), fs.ConcatSlicer(3)), [0.0, 0, 0, 6]),
    ):
        assert fs.sliced(np.mean, [slicer, fs.MeanUnslicer()])(np.array(x)) == np.mean(x)


def test_pieces_of_a_plain_hook_that_do_not_make_up_the_input_weigh_the_same():
    class Scales(fs.Slicer):
        def _slice_batch(self, batch):
            return [batch, batch[::4]]

    assert fs.sliced(np.mean, [Scales(), fs.MeanUnslicer()])(np.array([4.0, 0, 0, 0])) == 2.5
