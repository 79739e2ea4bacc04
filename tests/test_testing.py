import dataclasses
import threading

import numpy as np
import pytest

import fe_slicing as fs
from tests import plugins_with_bugs as plugins
from tests.slicer.public_windows import Blend, FromScratch, Listed
from tests.slicer.test_plugins import Alternate, Shifted
from tests.support import Halves, Lazy, noise

X = noise(5, 7)
WINDOW = {"window_size": (3, 4), "overlap": 0.5}


@pytest.mark.parametrize(
    "slicer",
    [
        fs.AxisSlicer(1),
        fs.ConcatSlicer(2, slice="x", unslice="y"),
        *(fs.SlidingSlicer(**WINDOW, unslice_mode=rule) for rule in ("avg", "gaussian", "max", "vote", "crop")),
        fs.HaloSlicer((2, 2), 1, pad_mode="mirror"),
        fs.FlipSlicer((0, 1)),
        fs.NestedSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(1)),
        fs.ChainSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(1)),
        *(cls() for cls in (fs.MeanUnslicer, fs.SumUnslicer, fs.MaxUnslicer, fs.MinUnslicer)),
        fs.ConcatUnslicer("y"),
        fs.StackUnslicer("y", axis=1),
        fs.MaskedSlicer(fs.SlidingSlicer(**WINDOW), np.eye(2)),
        fs.PatchSlicer((2, 3), 4),
        fs.SlidingSlicer((2, 3), pad_mode="constant", fill=-1),
        fs.SlidingSlicer((5, 7), pad_mode="drop"),
        fs.SlidingSlicer((1, 2), pad_mode="partial", skip=np.all),
        fs.HaloSlicer((2, -1), 1, multiple=2),
        fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((3,), 2)),
        fs.DropUnslicer("y"),
        Halves(),
    ],
    ids=lambda slicer: type(slicer).__name__,
)
def test_every_built_in_passes(slicer):
    assert fs.check_slicer(slicer, X) is None


class Swapped(Halves):
    def _unslice_batch(self, slices, key):
        return fs.concat(slices[::-1])


class ChangesTheBatch(Halves):
    def _slice_batch(self, batch):
        batch *= 2
        return super()._slice_batch(batch / 2)


class ChangesThePieces(Halves):
    def _unslice_batch(self, slices, key):
        merged = fs.concat(slices)
        slices[0] *= 0
        return merged


class RemembersALength(Halves):
    half = None

    def _slice_batch(self, batch):
        self.half = self.half or len(batch) // 2
        return [batch[: self.half], batch[self.half :]]


class Disagrees(Alternate):
    _plan, _merger = Alternate._plan, Alternate._merger
    _slice_batch, _unslice_batch = Halves._slice_batch, Halves._unslice_batch


class HoldsALock(Halves):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class HoldsALambda(Halves):
    def __init__(self):
        super().__init__()
        self.join = lambda slices: slices


class NumpyOnly(Halves):
    def _unslice_batch(self, slices, key):
        return np.concatenate(fs.to_number(slices))


class CutsByFramework(Halves):
    def _slice_batch(self, batch):
        at = 1 if isinstance(batch, np.ndarray) else 2
        return [batch[:at], batch[at:]]


@pytest.mark.parametrize(
    ("cls", "rule"),
    [
        (Swapped, "round trip"),
        (ChangesTheBatch, "unchanged inputs"),
        (ChangesThePieces, "unchanged inputs"),
        (RemembersALength, "reuse"),
        (Disagrees, "hooks agree"),
        (HoldsALock, "pickling"),
        (HoldsALambda, "pickling"),
        (NumpyOnly, "backends agree"),
        (CutsByFramework, "backends agree"),
    ],
)
def test_each_rule_catches_a_broken_slicer(cls, rule):
    with pytest.raises(AssertionError, match=f'{cls.__name__} breaks the rule "{rule}"'):
        fs.check_slicer(cls(), X)


def test_a_plugin_can_limit_the_backends_or_opt_out_of_the_round_trip():
    assert fs.check_slicer(NumpyOnly(), X, backends=["np"]) is None
    assert fs.check_slicer(Alternate(), X, backends="np") is None
    assert fs.check_slicer(Shifted((3, 4)), X, round_trip=False) is None
    with pytest.raises(fs.SlicingError, match="Unknown framework"):
        fs.check_slicer(Halves(), X, backends="numpy")


def planned(**members):
    """A slicer of rows 0:2 and 2:5, with these members in its plan."""
    plan = type("Own", (Listed,), members)
    return type("Own", (fs.Slicer,), {"_plan": lambda self, context: plan([((0, 2),), ((2, 5),)])})()


def misplaced(**fields):
    return planned(piece=lambda self, index: dataclasses.replace(fs.Plan.piece(self, index), **fields))


@pytest.mark.parametrize(
    ("slicer", "rule", "words"),
    [
        (planned(weight=lambda self, index: 1), "weights", r"\[14, 21\] cells, but weigh \[1., 1.\]"),
        (planned(weight=lambda self, index: -1), "weights", "0 or more"),
        (planned(weight=lambda self, index: np.nan), "weights", "finite"),
        (planned(cut=lambda self, array, index: array[index : index + 2]), "pieces", "`cut` gives others"),
        (misplaced(origin=(0, 0)), "pieces", "do not run from its origin"),
        (misplaced(origin=(0,)), "pieces", "an entry for each of 2 axes"),
        (misplaced(index=0), "pieces", "with that index"),
        (misplaced(axes=(1,)), "pieces", "not among its axes"),
        (misplaced(core=(slice(0, 5), slice(0, 7))), "pieces", "not within its window"),
        (misplaced(window=(slice(0, 9), slice(0, 7))), "pieces", "not within 0 to 5"),
        (misplaced(window=(slice(0, 5), slice(0, 7))), "pieces", r"but window\(0\) is"),
    ],
)
def test_a_plan_with_wrong_weights_or_pieces_is_caught(slicer, rule, words):
    for own in (slicer, fs.NestedSlicer(fs.FlipSlicer(1, slice="x", unslice=None), slicer)):
        with pytest.raises(AssertionError, match=f'Own breaks the rule "{rule}".*{words}'):
            fs.check_slicer(own, X, backends="np")


class Rows(fs.Slicer):
    def _plan(self, context):
        return self.plan([((0, 2),), ((2, 5),)])


class Equal(Listed):
    def weight(self, index):
        return 1


class Mirrored(Listed):
    def cut(self, array, index):
        return super().cut(array, index)[::-1]


class Transposed(Listed):
    def cut(self, array, index):
        return super().cut(array, index).T


def test_other_weights_can_be_meant_and_moved_cells_must_be_declared():
    (slicer := Rows()).plan = Equal
    assert fs.check_slicer(slicer, X, weights_by_size=False) is None
    slicer.plan = Mirrored
    with pytest.raises(AssertionError, match='rule "pieces".*Override `piece`'):
        fs.check_slicer(slicer, X, backends="np")
    slicer.plan = Transposed  # Its pieces still begin where their windows do.
    assert fs.check_slicer(slicer, X, backends="np") is None


class ByWholeInput(Blend):
    def add(self, index, value):
        if self.total is None:
            self.all_skipped(index, value)
        self.total[self.context.piece(index).window] += value
        self.weights[self.context.piece(index).window] += 1


class BlockFromZero(Blend):
    def result(self):
        return super().result() + self.context.block[0].start


class WithMerger(FromScratch):
    def _merger(self, context):
        return self.merger(context, np.positive, [])


@pytest.mark.parametrize(("merger", "rule"), [(ByWholeInput, "nesting"), (BlockFromZero, "blocks")])
def test_a_merger_that_is_right_only_on_the_whole_input_is_caught(merger, rule):
    (slicer := WithMerger((2, 4))).merger = merger
    with pytest.raises(AssertionError, match=f'breaks the rule "{rule}"'):
        fs.check_slicer(slicer, X, backends="np")


class FirstOfGroup(Blend):
    def add_group(self, indices, values, rows):
        for index in indices:
            self.add(index, values[0] if rows is None else values[:rows])


class Hoarder(Blend):
    def add(self, index, value):
        vars(self).setdefault("kept", []).append((index, value))

    def result(self):
        for index, value in self.kept:
            super().add(index, value)
        return super().result()


@pytest.mark.parametrize(
    ("merger", "rule"), [(FirstOfGroup, "groups"), (Hoarder, "borrowing"), (BlockFromZero, "blocks")]
)
def test_a_merger_is_checked_even_without_a_round_trip(merger, rule):
    (slicer := WithMerger((2, 4))).merger = merger
    with pytest.raises(AssertionError, match=f'breaks the rule "{rule}"'):
        fs.check_slicer(slicer, X, backends="np", round_trip=False)


class Edged(fs.SlidingSlicer):
    def _plan(self, context):
        edge = int(context.read("edge"))
        return Listed([((0, edge),), ((edge, None),)])


class Origins(fs.Merger):
    def __init__(self, context):
        self.context, self.found = context, []

    def add(self, index, value):
        self.found.append(self.context.piece(index).origin)

    def result(self):
        return np.array(self.found)


class OriginUnslicer(fs.Slicer):
    def _merger(self, context):
        return Origins(context)


def test_plans_that_read_and_unslicers_that_ask_for_pieces_can_be_checked():
    assert fs.check_slicer(OriginUnslicer(), X, backends="np") is None
    assert fs.check_slicer(Edged((2, -1)), X, batch={"edge": np.array(2)}) is None
    with pytest.raises(AssertionError, match="reads as `batch`"):
        fs.check_slicer(Edged((2, -1)), X)


EVEN = noise(6, 8)


def check(slicer, example=EVEN, **options):
    return fs.check_slicer(slicer, example, backends="np", **options)


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize("example", [EVEN, X, noise(4, 4, 4), noise(1, 9, 2, dtype="uint8")], ids=np.shape)
@pytest.mark.parametrize(
    "merger",
    [
        "Mean",
        "Careless",
        "Coverage",
        "TwoMaps",
        "Softmax",
        "ArgmaxOfFirst",
        "FirstAxisOnly",
        "Summary",
        "Cores",
        "Serials",
        "Borrows",
    ],
)
def test_correct_unslicers_pass(merger, example):
    assert check(plugins.Unslicer(getattr(plugins, merger)), example) is None


@pytest.mark.parametrize("example", [EVEN, noise(6, 5, dtype="int16"), noise(4, 4, dtype="float64")], ids=np.shape)
@pytest.mark.parametrize(
    ("slicer", "round_trip"),
    [
        *((plugins.Windows(merger), True) for merger in (plugins.Mean, plugins.Careless, plugins.Borrows)),
        *((plugins.Windows(merger), False) for merger in (plugins.Coverage, plugins.TwoMaps, plugins.Serials)),
        (plugins.Windows(plugins.Mean, slice="x", unslice="y"), True),
        (plugins.Unslicer(plugins.Mean, unslice="y"), True),
        *((cls(), True) for cls in (plugins.Pairs, plugins.Standardises, plugins.SortsRows, plugins.NeedsEvenLengths)),
    ],
    ids=repr,
)
def test_correct_slicers_pass(slicer, round_trip, example):
    assert check(slicer, example, round_trip=round_trip) is None


@pytest.mark.parametrize("kind", [plugins.Unslicer, plugins.Windows], ids=name_of)
@pytest.mark.parametrize(
    ("merger", "rule"),
    [
        (plugins.BlockStartsAtZero, "blocks"),
        (plugins.CropsOnlyThePiecesEnd, "blocks"),
        (plugins.ForgetsTheLastAxisOffset, "blocks"),
        (plugins.ReturnsTheWhole, "blocks"),
        (plugins.DropsPiecesThatStartOutside, "blocks"),
        (plugins.CountsItsOwnIndices, "blocks|skipping"),
        (plugins.WaitsForPieceZero, "skipping"),
        (plugins.DividesByThePiecesSeen, "blocks"),
        (plugins.ScalesByTheBlocksMaximum, "blocks"),
        (plugins.DtypeByValues, "blocks"),
        (plugins.NoOutAxes, "blocks"),
        (plugins.SwappedOutAxes, "blocks"),
        (plugins.IdsStartOverInEachBlock, "blocks"),
        (plugins.BackgroundIsRenumbered, "blocks"),
        (plugins.RenumbersFromItsOwnState, "blocks"),
        (plugins.TableOfObjects, "blocks"),
        (plugins.ForgetsToSayItRenumbers, "blocks"),
        (plugins.FailsWithoutAPiece, "skipping"),
        (plugins.OneRowEach, "groups"),
        (plugins.KeepsABorrowedGroup, "borrowing"),
        (plugins.WeighsInPlace, "unchanged inputs"),
    ],
    ids=name_of,
)
def test_a_bug_in_a_merger_is_caught_in_a_slicer_and_in_an_unslicer(merger, rule, kind):
    with pytest.raises(AssertionError, match=f'breaks the rule "({rule})"'):
        check(kind(merger), round_trip=False)


@pytest.mark.parametrize(
    ("slicer", "rule"),
    [
        (plugins.Unslicer(plugins.IgnoresPaddingBefore), "blocks"),
        (plugins.Unslicer(plugins.NanWhereSkipped), "blocks"),
        (plugins.Unslicer(plugins.IgnoresFill), "blocks"),
        (plugins.CountsIdsOnTheSlicer(None), "blocks"),
        (plugins.Windows(plugins.IgnoresFill), "skipping"),
        (plugins.Windows(plugins.NanWhereSkipped), "skipping"),
        (plugins.Windows(plugins.AllSkippedAddsTheSample), "skipping"),
        (plugins.Windows(plugins.AllSkippedGivesOnePiece), "skipping"),
        (plugins.Windows(plugins.GroupsHaveNoGaps), "skipping"),
        (plugins.SharesOneBuffer(plugins.Mean), "several outputs"),
        (plugins.KeepsThePlan(plugins.Mean), "reuse"),
        (plugins.CachesItsPieces(plugins.Mean), "reuse"),
        (plugins.PadsWithoutSaying(), "pieces"),
        (plugins.LosesTheRemainder(), "round trip"),
        (plugins.KeepsThePadding(), "round trip"),
        (plugins.TakesTheInputsDtype(), "round trip"),
        (plugins.AddsToTheInput(), "round trip"),
        (plugins.HalfPrecision(), "round trip"),
        (plugins.ForgetsAfterOneOutput(), "several outputs"),
        (plugins.ReusesItsResult(), "reuse"),
    ],
    ids=repr,
)
def test_a_bug_that_a_plain_round_trip_hides_is_caught(slicer, rule):
    with pytest.raises(AssertionError, match=f'breaks the rule "{rule}"'):
        check(slicer)


def test_a_list_may_be_the_example():
    assert check(Halves(), [1.0, 2.0, 3.0]) is None


def test_it_leaves_the_random_state_alone():
    np.random.seed(0)
    check(fs.PatchSlicer((2, 3), 4))
    check(plugins.Unslicer(plugins.Mean))
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_absurd_arguments_are_refused_before_any_work():
    huge = Lazy(np.broadcast_to(0.0, (10**5, 10**5)))
    for example in (huge, np.ones((0, 3)), "text", {"x": X}):
        with pytest.raises(fs.SlicingError, match="one array of 1 to 4,000,000 cells"):
            check(Halves(), example)
    assert huge.reads == []
    for slicer in (fs.SlidingSlicer((2, 2), 1), fs.SlidingSlicer((900, 900), 2)):
        with pytest.raises(fs.SlicingError, match="up to 10,000 with 100,000,000 cells"):
            check(slicer, np.ones((1000, 1000)))
    with pytest.raises(fs.SlicingError, match="at least one backend"):
        fs.check_slicer(Halves(), X, backends=[])
    with pytest.raises(TypeError, match="batch must be a dict"):
        check(Halves(), batch=X)
