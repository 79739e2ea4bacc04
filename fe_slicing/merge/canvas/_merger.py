"""The merger for pieces on a grid: it sweeps one axis, and hands on rows as soon as they are finished."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Place, Workspace, as_tensor, shape_of
from fe_slicing.backend._registry import is_traced
from fe_slicing.errors import SlicingError, settled, warn
from fe_slicing.geometry._grid import Grid
from fe_slicing.geometry._tapers import BLENDS, AxisWeights
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._output import Output
from fe_slicing.merge.canvas._compiled import CompiledBlend, is_compilable
from fe_slicing.merge.canvas._finishing import Finisher
from fe_slicing.merge.canvas._frame import Frame
from fe_slicing.merge.canvas._layered import Nearest, Vote
from fe_slicing.merge.canvas._rules import Blend, Combine, ExactMean, Rule
from fe_slicing.merge.canvas._runs import Run, find_runs

# Rows are finished in slabs of about this many cells, which bounds the temporaries of `finish`.
_SLAB_CELLS_ON_HOST = 1 << 21
_SLAB_CELLS_ON_DEVICE = 1 << 26


@dataclass(frozen=True)
class Recipe:
    """How one key is merged. `frame` lays the output out, given the shape of the first result.

    `owner` is the slicer, for which checks and warnings come once. `is_chosen` says that the user named the mode.
    """

    frame: Callable[[Shape], Frame]
    mode: str
    fill: Any
    finish: Callable[[Tensor], Tensor] | None = None
    shape: Shape | None = None
    owner: object = None
    is_chosen: bool = True


def _rule_for(
    mode: str, frame: Frame, workspace: Workspace, sample: Tensor, may_skip: bool, may_be_whole: bool
) -> Rule:
    if mode == "nearest":
        return Nearest(frame, workspace)
    if mode == "vote":
        return Vote(frame, workspace, may_skip)
    if mode == "avg" and dtypes.is_exact(workspace.dtype):
        return ExactMean(frame, workspace, may_skip)
    if mode in BLENDS:
        blend = CompiledBlend if is_compilable(workspace, sample) else Blend
        return blend(
            [AxisWeights(track.windows, mode) for track in frame.tracks], frame, workspace, may_skip, may_be_whole
        )
    op = {"sum": "add", "crop": "set", "grid": "set"}.get(mode, mode)
    return Combine(op, frame, workspace, may_skip, may_be_whole)


class CanvasMerger(Merger):
    _borrows = True

    def __init__(self, recipe: Recipe, context: MergeContext) -> None:
        self._recipe, self._context = recipe, context
        self._rule: Rule | None = None
        self._output: Output | None = None
        self._done = 0
        self._checked: Shape | None = None

    def _start(self, value: Tensor) -> Rule:
        recipe, context = self._recipe, self._context
        self._workspace = workspace = Workspace(value, context._gradients)
        if dtypes.kind(workspace.dtype) == "O":
            raise SlicingError(f"windows of dtype {workspace.dtype} cannot be merged. Use StackUnslicer.")
        self._whole = frame = recipe.frame(shape_of(value))
        if recipe.finish is None:
            self._check_declared(frame.shape)
        if isinstance(context.plan, Grid) and context.plan.block is not None:
            context._placed(context.plan.block, zip(frame.axes, frame.tracks, strict=True), frame.inserted)
            frame = frame.restricted(context.plan.parts)
        self._frame, self._axis = frame, frame.axes[frame.sweep]
        may_be_whole = recipe.finish is None and workspace.resting_device(context._home) == workspace.device
        self._rule = _rule_for(recipe.mode, frame, workspace, value, context.may_skip, may_be_whole)
        self._finish = recipe.finish and Finisher(recipe.finish, recipe.owner, workspace, frame.axes, context)
        is_doubtful = not recipe.is_chosen and "labels" not in settled(recipe.owner) and not is_traced(value)
        if is_doubtful and isinstance(self._rule, ExactMean):
            self._rule.on_disagreement(self._warn_of_labels)
        self._slab_cells = (
            _SLAB_CELLS_ON_HOST if workspace.in_place and workspace.origin.is_on_host(value) else _SLAB_CELLS_ON_DEVICE
        )
        return self._rule

    def _warn_of_labels(self) -> None:
        warn(
            self._recipe.owner,
            "labels",
            f"{type(self._recipe.owner).__name__}, key {self._context.key!r}: overlapping windows give different "
            f"values of dtype {self._workspace.dtype}, and the default unslice_mode takes their mean, which is no label. "
            "For labels pass unslice_mode='vote' or 'crop'. If the mean is meant, pass 'avg'.",
        )

    def add(self, index: int, value: Tensor) -> None:
        rule = self._rule or self._start(value := as_tensor(value))
        value = self._workspace.take(value)
        if isinstance(rule, CompiledBlend) and not self._context.may_skip:
            self._add_stretches(rule, range(index, index + 1), value[None])
        else:
            self._place(rule, index, value)

    def _add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        rule = self._rule or self._start(values[0] if rows is None else values[:rows])
        values = self._workspace.take(values)
        if rows is not None:
            values = self._workspace.backend.reshape(values, (len(indices), rows, *shape_of(values)[1:]))
        if isinstance(indices, range) and isinstance(rule, CompiledBlend) and not self._context.may_skip:
            self._add_stretches(rule, indices, values)
        elif isinstance(indices, range) and rule.takes_runs:
            self._add_runs(rule, indices, values)
        else:
            for position, index in enumerate(indices):
                self._place(rule, index, values[position])

    def _add_stretches(self, rule: CompiledBlend, indices: range, values: Tensor) -> None:
        frame, shape = self._frame, tuple(values.shape)[1:]
        for own, stretch in rule.corners.split(indices):
            if stretch is not None:
                if shape != self._checked:  # The windows of all stretches have one shape.
                    frame.check(frame.locate(own.start), shape)
                    self._checked = shape
                if rule.whole is None:
                    self._advance(rule, int(stretch.page.corners[stretch.rows.start, self._axis]))
                if rule.add_stretch(stretch, values, indices):
                    continue
            for index in own:
                self._place(rule, index, values[index - indices.start])

    def _add_runs(self, rule: Rule, indices: range, values: Tensor) -> None:
        for index, run in find_runs(self._frame, indices, math.prod(values.shape[1:])):
            first = index - indices.start
            self._place(rule, index, values[first] if run is None else values[first : first + run.windows], run)

    def _place(self, rule: Rule, index: int, value: Tensor, run: Run | None = None) -> None:
        frame, leading = self._frame, () if run is None else (slice(None),)
        slots = frame.locate(index)
        frame.check(slots, self._workspace.backend.shape(value)[len(leading) :])
        if rule.whole is None:
            self._advance(rule, slots[frame.sweep].target.start)
        if frame.inserted:
            value = value[(*leading, *frame.unsqueeze())]
        if any(slot.is_cropped for slot in slots):
            if any(slot.target.start == slot.target.stop for slot in slots):
                return
            value = value[(*leading, *frame.index([slot.source for slot in slots]))]
        if run is None:
            rule.add(slots, value)
        else:
            rule.add_run(slots, run, value)

    def _learn(self, index: int, value: Tensor) -> None:
        self._start(value := as_tensor(value))
        self._frame.check(self._frame.locate(index), shape_of(value))

    def _advance(self, rule: Rule, stop: int) -> None:
        """Finish the rows before `stop`, which no later piece touches."""
        while self._done < stop:
            start, end = self._done, stop
            if self._workspace.in_place:
                row = math.prod(self._frame.shape) // self._frame.shape[self._axis]
                ring_end = start - start % rule.rows + rule.rows
                end = min(stop, ring_end, start + max(1, self._slab_cells // max(1, row)))
            self._emit(rule, start, end)
            rule.release(start, end)
            self._done = end

    def _emit(self, rule: Rule, start: int, stop: int) -> None:
        workspace = self._workspace
        received = rule.received(start, stop) if rule.has_holes else None
        slab = rule.values(start, stop, received)
        covered = None if received is None else received > 0
        if (
            covered is not None
            and not workspace.backend.is_traced(covered)
            and workspace.backend.to_numpy(covered).all()
        ):
            covered = None
        if self._finish is not None:
            is_whole = shape_of(slab) == self._whole.shape
            slab = self._finish(slab if covered is None else _filled(workspace, slab, covered, 0), is_whole)
        else:
            slab = workspace.give(slab)
        output = self._output or self._start_output(slab)
        slab = self._out_workspace.take(slab)
        self._check_slab(slab)
        output.write(
            start,
            stop,
            slab if covered is None else _filled(self._out_workspace, slab, covered, self._recipe.fill),
        )

    def _start_output(self, slab: Tensor) -> Output:
        self._out_workspace = Workspace(slab, self._context._gradients)
        self._out_shape = self._with_whole_axis(shape_of(slab))
        self._check_declared(
            tuple(self._whole.shape[a] if a in self._whole.axes else n for a, n in enumerate(self._out_shape))
        )
        self._output = Output(self._out_workspace, self._out_shape, self._axis, self._context._home)
        return self._output

    def _check_declared(self, shape: Shape) -> None:
        declared = self._recipe.shape
        if declared is not None and (
            len(declared) != len(shape)
            or any(want not in (-1, have) for want, have in zip(declared, shape, strict=True))
        ):
            raise SlicingError(
                f"unslice_shape is {declared}, but the pieces merge to {shape}. Give -1 for a length that varies, "
                "such as the batch's, or leave unslice_shape out."
            )

    def _with_whole_axis(self, shape: Shape) -> Shape:
        return (*shape[: self._axis], self._frame.shape[self._axis], *shape[self._axis + 1 :])

    def _check_slab(self, slab: Tensor) -> None:
        if self._with_whole_axis(shape_of(slab)) != self._out_shape:
            raise SlicingError(
                f"finish gave shape {shape_of(slab)} for one region of an output of shape {self._out_shape}. "
                "It must work cell by cell, with the same channels for every region."
            )

    def result(self) -> Tensor:
        rule: Any = self._rule
        if rule.whole is not None:
            return self._workspace.give(rule.whole)
        self._advance(rule, self._frame.shape[self._axis])
        output: Any = self._output
        return output.result()


def _filled(workspace: Workspace, slab: Tensor, covered: Tensor, fill: Any) -> Tensor:
    dtype = workspace.backend.dtype(slab)
    covered = Place(workspace.backend, workspace.device).put(covered)
    return workspace.backend.where(covered, slab, workspace.scalar(dtypes.representable(fill, dtype, "fill"), dtype))
