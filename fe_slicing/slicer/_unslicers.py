"""Slicers that only merge. They run beside a slicer that cuts."""

from dataclasses import replace

from fe_slicing.config._arguments import Key, integer, key
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._joins import JoinMerger
from fe_slicing.merge._keyed import Discard
from fe_slicing.merge._reductions import MeanMerger, ReduceMerger
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._concat import Join
from fe_slicing.slicer._declaration import Declaration


class _Unslicer(Slicer):
    def __init__(self, unslice: Keys = None, mode: Filter = None, ds_id: Filter = None) -> None:
        super().__init__(slice=None, unslice=unslice, mode=mode, ds_id=ds_id)


class MeanUnslicer(_Unslicer):
    """Averages the pieces' results by weight. If the pieces do not overlap, a mean of means is the whole mean.

    A piece weighs what its `weight` key says; else, for a built-in loss, its number of valid targets; else, for a
    loss whose UpdateOp has a `weight`, that; else its unpadded size. A piece of weight 0 adds nothing, even if
    its value is NaN.

    Args:
        unslice: The keys to merge. None, for `sliced` only, means every output that nobody names.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        weight: An output or input key with each piece's weight: one number, or one for each cell.

    Example:
        >>> fs.sliced(np.mean, [fs.ConcatSlicer(2), fs.MeanUnslicer()])(np.array([1.0, 2.0, 6.0]))
        array(3.)
    """

    def __init__(
        self, unslice: Keys = None, mode: Filter = None, ds_id: Filter = None, *, weight: Key | None = None
    ) -> None:
        super().__init__(unslice, mode, ds_id)
        weight_key = None if weight is None else key(weight, "weight")
        self._fe_declared = Declaration(needs_plan=False, reduction="mean", weight_key=weight_key)

    def _merger(self, context: MergeContext) -> Merger:
        return MeanMerger(context)


class SumUnslicer(_Unslicer):
    """Adds the pieces' results, in float32 or wider, or in the framework's widest integer.

    Example:
        >>> fs.sliced(np.max, [fs.ConcatSlicer(1), fs.SumUnslicer()])(np.array([200, 200], np.uint8))
        array(400)
    """

    _fe_declared = Declaration(needs_plan=False, reduction="sum")

    def _merger(self, context: MergeContext) -> Merger:
        return ReduceMerger("add", context)


class MaxUnslicer(_Unslicer):
    """Takes the largest of the pieces' results, cell by cell.

    Example:
        >>> fs.sliced(np.sum, [fs.ConcatSlicer(2), fs.MaxUnslicer()])(np.array([1, 2, 3, 4]))
        array(7)
    """

    _fe_declared = Declaration(needs_plan=False, reduction="maximum")

    def _merger(self, context: MergeContext) -> Merger:
        return ReduceMerger("max", context)


class MinUnslicer(_Unslicer):
    """Takes the smallest of the pieces' results, cell by cell.

    Example:
        >>> fs.sliced(np.sum, [fs.ConcatSlicer(2), fs.MinUnslicer()])(np.array([1, 2, 3, 4]))
        array(3)
    """

    _fe_declared = Declaration(needs_plan=False, reduction="minimum")

    def _merger(self, context: MergeContext) -> Merger:
        return ReduceMerger("min", context)


class DropUnslicer(_Unslicer):
    """Discards outputs, which then cost no memory. A dict loses those entries, and any other container gets None.

    Args:
        unslice: The keys to discard.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> def model(x): return {"double": 2 * x, "features": np.outer(x, x)}
        >>> fs.sliced(model, [fs.ConcatSlicer(2), fs.DropUnslicer("features")])(np.arange(3))
        {'double': array([0, 2, 4])}
    """

    _fe_declared = Declaration(needs_plan=False, drops=True)

    def __init__(self, unslice: Keys, mode: Filter = None, ds_id: Filter = None) -> None:
        super().__init__(unslice, mode, ds_id)
        if not self.unslice_inputs:
            raise SlicingError(f"unslice={unslice!r} names no key. Name the outputs to discard.")

    def _merger(self, context: MergeContext) -> Merger:
        return Discard()


class _JoinUnslicer(_Unslicer):
    _fe_declared = Join(needs_plan=False)

    def __init__(self, unslice: Keys = None, axis: int = 0, mode: Filter = None, ds_id: Filter = None) -> None:
        super().__init__(unslice, mode, ds_id)
        self._fe_declared = replace(self._fe_declared, axis=integer(axis, "axis"))


class ConcatUnslicer(_JoinUnslicer):
    """Joins the pieces' results along an existing axis, on which their lengths may differ.

    Rows that stand for cells are refused beside overlap or padding that you have not asked for, since cells would
    come twice. A SlidingSlicer with `pad_mode="partial"` has neither.

    Example:
        >>> fs.sliced(lambda x: x[x > 1], [fs.ConcatSlicer(2), fs.ConcatUnslicer()])(np.arange(5))
        array([2, 3, 4])
    """

    _fe_declared = Join(needs_plan=False, reduction="concat")

    def _merger(self, context: MergeContext) -> Merger:
        return JoinMerger(self._fe_declared.axis, False, context)


class StackUnslicer(_JoinUnslicer):
    """Stacks the pieces' results on a new axis, with one entry for each piece that ran.

    Example:
        >>> fs.sliced(np.sum, [fs.ConcatSlicer(2), fs.StackUnslicer()])(np.arange(5))
        array([1, 5, 4])
    """

    _fe_declared = Join(needs_plan=False, stacks=True)

    def _merger(self, context: MergeContext) -> Merger:
        return JoinMerger(self._fe_declared.axis, True, context)
