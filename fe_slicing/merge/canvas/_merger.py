"""The merger for windows and tiles: it sweeps one axis, and hands on rows as soon as they are finished."""

import contextlib
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Place, Workspace, along, as_tensor, shape_of
from fe_slicing.backend._registry import is_traced
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._tapers import BLENDS, taper
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger
from fe_slicing.merge._joins import Output
from fe_slicing.merge.canvas._compiled import CompiledBlend, is_compilable
from fe_slicing.merge.canvas._finishing import Finisher, Reached
from fe_slicing.merge.canvas._frame import Frame, Run
from fe_slicing.merge.canvas._layered import Earliest, Nearest, Vote
from fe_slicing.merge.canvas._options import BY_DTYPE, OWNERS, CanvasOptions, Extent, box_frame, grid_frame
from fe_slicing.merge.canvas._rules import Blend, BlendWithZeros, Combine, ExactMean, Rule

# Rows are finished in slabs of about this many cells, which bounds the temporaries of `finish`.
_SLAB_CELLS_ON_HOST = 1 << 21
_SLAB_CELLS_ON_DEVICE = 1 << 26


def _may_be_zero(weights: Any, frame: Frame) -> bool:
    if not callable(weights):
        return weights is not None and not weights.all()
    return not frame.is_grid or not all(taper(weights, track.windows.window).all() for track in frame.tracks)


class CanvasMerger(Merger):
    """Merges windows or tiles into one array. In a block of `store`, it numbers the block's pieces from 0."""

    borrows = fills_block = True

    def __init__(self, options: CanvasOptions, plan: Plan, context: MergeContext) -> None:
        self._options, self._context = options, context
        self._tiling = whole = tiling_of(plan)
        self._part: Any = whole.restricted(context._level_region) if context._region else whole
        self._is_grid = grid_of(plan) is not None
        self._has_holes = context.may_skip or not self._is_grid
        self._mode = self._mode_for(is_exact=False)
        self._rule: Any = None  # A Rule, from the first result on.
        self._output: Any = None  # An Output, from the first finished rows on.
        self._done = 0
        self._checked: Shape | None = None

    def _mode_for(self, is_exact: bool) -> str:
        mode = self._options.mode
        if self._tiling.has_halos:
            return "crop"
        if mode == BY_DTYPE:
            mode = "crop" if is_exact else "avg"
        # Which window supplies a cell is known in advance only if the windows form a grid and none is skipped.
        if mode in OWNERS and self._has_holes:
            return "nearest" if mode == "crop" else "earliest"
        return mode

    def _fe_needs(self, width: int) -> BlockNeeds:
        weights, tiling, rule = self._options.weights, self._tiling, self._rule
        is_map = isinstance(weights, np.ndarray)
        is_counted = not self._is_grid or is_map or isinstance(rule, BlendWithZeros)
        layers = {"vote": 5, "nearest": 3, "earliest": 3}.get(self._mode)
        copies = layers * tiling.depth if layers else 1 + is_counted
        # Bytes for blending: the taper and the total weights at both ends of an axis, in float64, and the normalised
        # weights of each window near an end.
        blended = tiling.whole_axes if self._mode in BLENDS else ()
        tapers = sum(axis.window * (20 + width * min(32, 2 * axis.depth)) for axis in blended)
        return BlockNeeds(
            overlaps=self._mode != "grid" and not tiling.has_halos,
            sweeps=self._is_grid,
            copies=copies if rule is None or rule.whole is None else 0,
            fixed_bytes=2 * weights.nbytes if is_map else int(tapers * max(self._options.scales.values())),
        )

    def _start(self, index: int, value: Tensor) -> None:
        """Lay the output out, from the first result to arrive."""
        options, context = self._options, self._context
        self._workspace = workspace = Workspace(value, context.gradients)
        if dtypes.kind(workspace.dtype) == "O":
            raise SlicingError(f"windows of dtype {workspace.dtype} cannot be merged. Use StackUnslicer.")
        self._mode = self._mode_for(dtypes.is_exact(workspace.dtype))
        if self._mode == "vote" and context._averaged_by is not None:
            raise SlicingError(
                f"unslice_mode='vote' gives labels, and the outer {context._averaged_by} would average them. Give that "
                "level unslice_mode='vote' too."
            )
        frame, extents = self._framed(index, shape_of(value))
        context._placed(extents, frame.inserted)
        self._frame, self._axis = frame, frame.swept_axis
        self._whole_lengths = {axis: length for axis, _, _, length in extents}
        if options.finish is None:
            self._check_declared(frame.shape)
        may_be_whole = options.finish is None and workspace.resting_device(context._destination) == workspace.device
        self._rule = self._rule_for(value, may_be_whole)
        finish, lengths = options.finish, self._whole_lengths
        self._finish = None if finish is None else Finisher(finish, options.owner, workspace, lengths, context)
        is_on_host = workspace.in_place and workspace.origin.is_on_host(value)
        self._slab_cells = _SLAB_CELLS_ON_HOST if is_on_host else _SLAB_CELLS_ON_DEVICE
        may_be_sparse = context.may_skip and is_on_host and not context.gradients and context._blended_by is None
        self._reached = Reached(frame) if may_be_sparse else None

    def _rule_for(self, sample: Tensor, may_be_whole: bool) -> Rule:
        mode, weights, frame, workspace = self._mode, self._options.weights, self._frame, self._workspace
        if mode in ("nearest", "earliest"):
            return (Nearest if mode == "nearest" else Earliest)(frame, workspace)
        if _may_be_zero(weights, frame):
            return BlendWithZeros(weights, frame, workspace, may_skip=True, may_be_whole=False)
        if isinstance(weights, np.ndarray):
            return Blend(weights, frame, workspace, self._has_holes, may_be_whole)
        if mode == "vote":
            return Vote(frame, workspace, self._has_holes)
        if mode == "avg" and dtypes.is_exact(workspace.dtype):
            return ExactMean(frame, workspace, self._has_holes)
        if mode in BLENDS:
            blend = CompiledBlend if frame.is_grid and is_compilable(workspace, sample) else Blend
            return blend(mode if weights is None else weights, frame, workspace, self._has_holes, may_be_whole)
        op = {"sum": "add", "crop": "set", "first": "set", "grid": "set"}.get(mode, mode)
        return Combine(op, frame, workspace, self._has_holes, may_be_whole)

    def _framed(self, index: int, shape: Shape) -> tuple[Frame, list[Extent]]:
        """A frame depends only on the plan and the result's shape, so a later call of the same job can reuse it."""
        options, context = self._options, self._context
        memo = context._memo if context._memo is not None and options.weights is None else {}
        if (found := memo.get(name := (context.key, context.path, self._mode))) is not None and found[0] == shape:
            return found[1:]
        if self._is_grid:
            frame, extents = grid_frame(options, self._mode, self._part, shape)
        else:
            frame, extents = box_frame(options, self._mode, self._part, shape, context._level_region)
        frame.check(frame.locate(self._part.position_of(index)), shape)  # Catch a wrong scale before allocating.
        memo[name] = shape, frame, extents
        return frame, extents

    def add(self, index: int, value: Tensor) -> None:
        if self._rule is None:
            self._start(index, value := as_tensor(value))
        value = self._workspace.take(value)
        index = index if self._part is self._tiling else self._part.position_of(index)
        if isinstance(self._rule, CompiledBlend) and not self._has_holes:
            self._add_stretches(range(index, index + 1), value[None])
        else:
            self._place(index, value)

    def add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        if self._rule is None:
            self._start(indices[0], values[0] if rows is None else values[:rows])
        values = self._workspace.take(values)
        if rows is not None:
            values = self._workspace.backend.reshape(values, (len(indices), rows, *shape_of(values)[1:]))
        if self._part is not self._tiling:
            first, last = map(self._part.position_of, (indices[0], indices[-1]))
            is_run = last - first == len(indices) - 1
            indices = range(first, last + 1) if is_run else list(map(self._part.position_of, indices))
        if isinstance(indices, range) and isinstance(self._rule, CompiledBlend) and not self._has_holes:
            self._add_stretches(indices, values)
        elif isinstance(indices, range) and self._rule.takes_runs:
            for index, run in self._frame.find_runs(indices, math.prod(values.shape[1:])):
                first = index - indices.start
                self._place(index, values[first] if run is None else values[first : first + run.windows], run)
        else:
            for position, index in enumerate(indices):
                self._place(index, values[position])

    def _add_stretches(self, indices: range, values: Tensor) -> None:
        """Blend each stretch of regular windows in one compiled call, and the other windows one by one."""
        rule, frame, shape = self._rule, self._frame, tuple(values.shape)[1:]
        for own, stretch in rule.corners.split(indices):
            if stretch is not None:
                if shape != self._checked:  # The windows of all stretches have one shape.
                    frame.check(frame.locate(own.start), shape)
                    self._checked = shape
                if rule.whole is None:
                    self._advance(int(stretch.page.corners[stretch.rows.start, self._axis]))
                if rule.add_stretch(stretch, values, indices):
                    continue
            for index in own:
                self._place(index, values[index - indices.start])

    def _place(self, index: int, value: Tensor, run: Run | None = None) -> None:
        rule, frame, leading = self._rule, self._frame, () if run is None else (slice(None),)
        slots = frame.locate(index)
        frame.check(slots, self._workspace.backend.shape(value)[len(leading) :])
        if rule.whole is None:
            self._advance(frame.finished_before(index, slots))
        if frame.inserted:
            value = value[(*leading, *frame.unsqueeze)]
        if any(slot.is_cropped for slot in slots):
            if any(slot.target.start == slot.target.stop for slot in slots):
                return
            value = value[(*leading, *frame.index([slot.source for slot in slots]))]
        if self._reached is not None:
            self._reached.note(slots)
        if run is None:
            rule.add(slots, value)
        else:
            rule.add_run(slots, run, value)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self._start(index, as_tensor(sample))

    def _advance(self, stop: int) -> None:
        """Finish the rows before `stop`, which no later piece touches."""
        while self._done < stop:
            start, end = self._done, stop
            if self._workspace.in_place:
                row = math.prod(self._frame.shape) // self._frame.shape[self._axis]
                ring_end = start - start % self._frame.rows + self._frame.rows
                end = min(stop, ring_end, start + max(1, self._slab_cells // max(1, row)))
            # The first rows are always finished in full, since they show the output's shape and dtype.
            if self._reached is None or self._output is None or self._output.cells is None:
                slab = self._finished(start, end)
                self._output.write(slice(start, end), slab)
                self._rule.release(start, end)
                del slab
            else:
                self._write_reached(self._reached, start, end)
            self._done = end

    def _write_reached(self, reached: Reached, start: int, stop: int) -> None:
        rows = self._output.cells[along(self._axis, slice(start, stop))]
        for columns, is_reached in reached.divided(start, stop):
            if is_reached:
                self._rule.keep_to(columns)
                rows[columns] = self._finished(start, stop, columns)
                self._rule.release(start, stop)
            elif self._options.fill != 0:
                rows[columns] = dtypes.representable(self._options.fill, self._out_workspace.dtype, "fill")

    def _finished(self, start: int, stop: int, columns: Window = ()) -> Tensor:
        """The final values of these rows: after `finish`, and with the fill in the cells that no piece covered."""
        rule, workspace, backend = self._rule, self._workspace, self._workspace.backend
        received = rule.received(start, stop) if rule.has_holes else None
        slab = rule.values(start, stop, received)
        covered = None if received is None else received > 0
        if covered is not None and self._looks_for_gaps(covered) and backend.to_numpy(covered).all():
            covered = None
        if covered is not None and self._context._blended_by is not None and self._context._note is None:
            self._refuse_blended_gaps(covered)
        if self._finish is not None:
            scores = slab if covered is None else _filled(workspace, slab, covered, 0)
            slab = self._finish(scores, partial(self._place_of, start, columns))
        else:
            slab = workspace.give(slab)
        if self._output is None:
            self._start_output(slab)
        slab = self._out_workspace.take(slab)
        self._check_slab(slab, columns)
        return slab if covered is None else _filled(self._out_workspace, slab, covered, self._options.fill)

    def _looks_for_gaps(self, covered: Tensor) -> bool:
        """Whether to check if every cell is covered.

        On an accelerator the check makes the host wait. So after the first rows it is made there only if a gap could be
        an error.
        """
        backend = self._workspace.backend
        if backend.is_traced(covered):
            return False
        if self._output is not None and self._context._blended_by is None and not backend.is_on_host(covered):
            with contextlib.suppress(SlicingError):
                dtypes.representable(self._options.fill, self._out_workspace.dtype, "fill")
                return False
        return True

    def _refuse_blended_gaps(self, covered: Tensor) -> None:
        if not (is_traced(covered) or self._context._has_nodata) or self._frame.has_gaps:
            raise SlicingError(
                f"its windows leave cells uncovered, and the outer {self._context._blended_by} would mix their fill "
                "with values that other pieces computed. Cover every cell, as the default pad_mode does, and give any "
                "skip to the outer level. Or swap the levels, or have the outer pieces not overlap."
            )

    def _place_of(self, start: int, columns: Window, position: Sequence[int]) -> str:
        """Where a cell of the finished rows lies in the whole input, in words."""
        offsets = {**{axis: part.start or 0 for axis, part in enumerate(columns)}, self._axis: start}
        cell = [part.start for part in self._context.block] if self._context._region else [0] * len(self._tiling.shape)
        cut = list(self._tiling.axes) or list(self._options.scales)
        for at, axis, own in zip(cut, self._frame.axes, position, strict=True):
            step = self._tiling.axes[at].step if self._mode == "grid" else 1 / self._options.scales.get(at, Fraction(1))
            cell[at] += int((own + offsets.get(axis, 0)) * step)
        window = tuple(slice(at, at + 1) for at in cell)
        piece = Piece(0, tuple(cut), window, tuple(cell), window)
        with contextlib.suppress(SlicingError):  # An outer level need not say where its pieces lie.
            piece = piece if self._context._to_whole is None else self._context._to_whole(piece)
        places = (str(at) if axis in piece.axes else ":" for axis, at in enumerate(piece.origin))
        return f"at [{', '.join(places)}] of the input"

    def _start_output(self, slab: Tensor) -> None:
        self._out_workspace = Workspace(slab, self._context.gradients)
        self._out_shape = self._with_whole_axis(shape_of(slab))
        self._check_declared(self._out_shape)
        blank = None if self._reached is None else 0  # Zeros cost nothing until they are written.
        self._output = Output(self._out_workspace, self._out_shape, self._axis, self._context._destination, blank)

    def _check_declared(self, shape: Shape) -> None:
        declared = self._options.shape
        shape = tuple(self._whole_lengths.get(axis, length) for axis, length in enumerate(shape))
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

    def _check_slab(self, slab: Tensor, columns: Window) -> None:
        expected = list(self._out_shape)
        if columns:
            expected[len(columns) - 1] = columns[-1].stop - columns[-1].start
        if self._with_whole_axis(shape_of(slab)) != tuple(expected):
            raise SlicingError(
                f"finish gave shape {shape_of(slab)} for one region of an output of shape {self._out_shape}. "
                "It must work cell by cell, with the same channels for every region."
            )

    def result(self) -> Tensor:
        if self._rule.whole is not None:
            return self._workspace.give(self._rule.whole)
        self._advance(self._frame.shape[self._axis])
        if self._output is None:  # A block of `store` may have no rows.
            self._finished(0, 0)
        if self._finish is not None:
            self._finish.flush()
        return self._output.result()


def _filled(workspace: Workspace, slab: Tensor, covered: Tensor, fill: Any) -> Tensor:
    dtype = workspace.backend.dtype(slab)
    covered = Place(workspace.backend, workspace.device).put(covered)
    return workspace.backend.where(covered, slab, workspace.scalar(dtypes.representable(fill, dtype, "fill"), dtype))
