"""What SlidingSlicer and HaloSlicer share: their per-key arguments, and where the cut axes lie in an output."""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from fe_slicing.config._arguments import Key, KeyPath, integer, listed
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._plan import Plan, Shape, input_shape
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.canvas._merger import CanvasMerger
from fe_slicing.merge.canvas._options import CanvasOptions
from fe_slicing.slicer._options import ByKey, fraction, from_start, function, number, numbered, per_axis
from fe_slicing.slicer._overrides import note_built_in
from fe_slicing.slicer._sized import SizedSlicer
from fe_slicing.wrappers._base import ResultAxis


class TilingSlicer(SizedSlicer):
    _fe_tiles = True

    def _fe_configure(
        self,
        size: Sequence[Any],
        cut: Sequence[int],
        squeezed: Sequence[int],
        pad_val: Any,
        scale: Any,
        out_axes: Any,
        skip: Any,
        fill: Any,
        finish: Any,
    ) -> None:
        """Axes after a `...` in `size` are negative, here and in every option that is given by axis."""
        if not cut:
            raise SlicingError(f"{self._fe_size_name} cuts no axis. Give a size for at least one.")
        self._fe_size, self._fe_cut, self._fe_squeezed = size, tuple(cut), tuple(squeezed)
        self._fe_skip = function(skip, "skip")
        self._fe_pad_val = ByKey.parse(pad_val, "pad_val", partial(number, name="pad_val"), 0.0)
        self._fe_fill = ByKey.parse(fill, "fill", lambda value: None if value is None else number(value, "fill"), None)
        self._fe_scale = ByKey.parse(scale, "scale", self._fe_parse_scale, 1)
        self._fe_out_axes = ByKey.parse(out_axes, "out_axes", self._fe_parse_out_axes, None)
        self._fe_finish = ByKey.parse(finish, "finish", partial(function, name="finish"), None)
        self._fe_by_output = [self._fe_fill, self._fe_scale, self._fe_out_axes, self._fe_finish]
        if paths := [path for path in self._fe_pad_val.named if path[1:]]:
            raise TypeError(f"pad_val takes keys, but got the path {paths[0]}. Pass that array under a key of its own.")

    def _fe_check_named_keys(self) -> None:
        """As far as that can be done before a call."""
        if self.slice_inputs and self.unslice_inputs:
            self._fe_check_keys(self.slice_inputs, self.unslice_inputs)
        elif self.slice_inputs:
            self._fe_refuse_finish()

    def _fe_refuse_finish(self) -> None:
        if any(finish is not None for finish in self._fe_finish.values()):
            raise SlicingError("finish would never run, since this slicer merges no output. Name one in `unslice`.")

    def _fe_parse_scale(self, value: Any) -> dict[int, Fraction]:
        scales = per_axis(value, "scale", self._fe_size, self._fe_cut, partial(fraction, name="scale"), 1)
        if min(scales.values()) <= 0:
            raise SlicingError(f"scale must be above 0, but got {value!r}.")
        squeezed = [axis for axis in self._fe_cut if axis in self._fe_squeezed]
        if len(listed(value)) > 1 and any(scales[axis] != 1 for axis in squeezed):
            raise SlicingError(f"scale={value!r} resizes a squeezed axis, which the model never sees. Give it 1.")
        return {**scales, **dict.fromkeys(squeezed, Fraction(1))}

    def _fe_parse_out_axes(self, value: Any) -> tuple[int, ...] | None:
        if value is None:
            return None
        axes = tuple(integer(axis, "Each entry of out_axes") for axis in listed(value))
        if len(axes) != len(self._fe_cut) or len(set(axes)) != len(axes):
            raise SlicingError(
                f"out_axes={value!r} must give a different axis for each of the cut axes {list(self._fe_cut)}."
            )
        return axes

    def _fe_output_axes(
        self, path: KeyPath, input_rank: int, cut: Sequence[int], shape: Shape
    ) -> tuple[Sequence[int], Sequence[int]]:
        """Where the axes that a plan cuts lie in the merged output, and which of its axes a result of `shape` lacks."""
        declared = self._fe_out_axes[path]
        if declared is None:
            if not self._fe_fits(rank := len(shape) + len(self._fe_squeezed)):
                raise SlicingError(
                    f"expected a result of rank {input_rank - len(self._fe_squeezed)}, like the piece, but got "
                    f"shape {shape}. Say where the cut axes lie with out_axes. For one value per piece, use "
                    "SlidingSlicer's unslice_mode='grid', or MeanUnslicer. For a detector, add a BoxUnslicer with no "
                    "key, which takes the boxes and their scores together."
                )
            moved = {axis % input_rank: axis % rank for axis in numbered(self._fe_size)}
            if rank != input_rank and (others := sorted(set(cut) - set(moved))):
                raise SlicingError(
                    f"its plan cuts the axes {others}, which a result of another rank may lack. Give them a size."
                )
            return [moved.get(axis, axis) for axis in cut], [axis % rank for axis in self._fe_squeezed]
        rank = len(shape) + sum(axis in self._fe_squeezed for axis in self._fe_cut)
        axes = [axis % rank for axis in declared if -rank <= axis < rank]
        if len(set(axes)) != len(declared):
            raise SlicingError(
                f"out_axes={declared} does not fit a result of shape {shape}. Name distinct axes that it has."
            )
        places = dict(zip(self._fe_cut, axes, strict=True))
        moved = {axis % input_rank: at for axis, at in places.items()}
        if others := sorted(set(cut) - set(moved)):
            raise SlicingError(
                f"its plan cuts the axes {others}, for which out_axes has no entry. Give them a {self._fe_size_name}."
            )
        return [moved[axis] for axis in cut], [at for axis, at in places.items() if axis in self._fe_squeezed]

    def _fe_canvas(self, plan: Plan | None, context: MergeContext, mode: str, **options: Any) -> Merger:
        if plan is None:
            raise SlicingError(
                "there is no shape to merge into, because this slicer has cut nothing. Give it a `slice` key that "
                "is present; by hand, cut first or pass original_data."
            )
        path, rank, input_rank = (context.key, *context.path), tiling_of(plan).rank, len(tiling_of(plan).shape)
        expected = (input_rank if ... in self._fe_size else len(self._fe_size)) - len(self._fe_squeezed)
        if rank not in (None, expected):
            raise SlicingError(
                f"its plan cuts pieces of rank {rank}, but {self._fe_size_name} and squeeze_window ask for rank "
                f"{expected}. Give one entry for each input axis, and have its `cut` drop just the squeezed ones."
            )
        fill, output_axes = self._fe_resolve_fill(path, context.fill), partial(self._fe_output_axes, path, input_rank)
        scales = from_start(self._fe_scale[path], input_rank)
        own = CanvasOptions(self, mode, fill, scales, output_axes, finish=self._fe_finish[path], **options)
        note_built_in(context)
        return CanvasMerger(own, plan, context)

    def _fe_fill_for(self, key: Key | KeyPath) -> Any:
        return 0 if self._fe_fill[key] is None else self._fe_fill[key]

    def _fe_finish_of(self, path: KeyPath) -> Callable[[Any], Any] | None:
        return self._fe_finish[path]

    def _fe_resolve_fill(self, key: Key | KeyPath, skippers_fill: Any) -> Any:
        """A slicer that skips nothing, and was given no fill, takes that of the slicer that does skip."""
        return skippers_fill if self._fe_skip is None and self._fe_fill[key] is None else self._fe_fill_for(key)

    def _fe_row_scale(self, key: Key, rank: int | None) -> Fraction:
        first = 0 if rank is None or 0 in self._fe_cut else -rank - len(self._fe_squeezed)
        return self._fe_scale[key].get(first, Fraction(1))

    def _fe_dropped_axes(self) -> Sequence[int]:
        return self._fe_squeezed

    def _fe_result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """A result's cells divide the input's extent evenly, less what a valid model takes off."""
        whole, found = input_shape(plan), {}
        cut = [axis % len(whole) for axis in self._fe_cut]
        try:
            places, _ = self._fe_output_axes(path, len(whole), cut, shape[len(self._fe_squeezed) :])
        except SlicingError:  # A subclass has merged them in a way of its own.
            return {}
        for axis, source, at in zip(self._fe_cut, cut, places, strict=True):
            scale, (lost, slack) = self._fe_scale[path][axis], self._fe_loss(axis)
            is_placed = abs(shape[at] - (whole[source] - 2 * lost) * scale) < max(1, slack * scale)
            grid = (float(lost + (1 / scale - 1) / 2), float(1 / scale)) if is_placed else ()
            found[at] = ResultAxis(shape[at], source, *grid)
        return found

    def _fe_loss(self, axis: int) -> tuple[int, int]:
        """The input cells without an output at each end, and by how many a model may round the rest."""
        return 0, 0

    def _fe_check_keys(self, cut: Iterable[Key], merged: Iterable[Key]) -> None:
        merged = list(merged)
        self._fe_pad_val.check_keys(cut, "For the cells of an output that no piece covers, give fill.")
        for option in self._fe_by_output:
            # One dict may serve as both pad_val and fill.
            option.check_keys([*merged, *(key for key, *_ in self._fe_pad_val.named if option is self._fe_fill)])
        if not merged and set(self._fe_scale.default.values()) != {1}:
            raise SlicingError(
                f"{type(self).__name__}: scale would have no effect, since this slicer merges no output. An unslicer "
                "of objects counts cells of the input, so undo any resizing in the model, and leave scale out."
            )
        if not merged:
            self._fe_refuse_finish()

    def _fe_check_paths(self, paths: Sequence[KeyPath]) -> None:
        for option in self._fe_by_output:
            option.check_paths(paths)
