"""What SlidingSlicer and HaloSlicer share: their per-key arguments, and where the cut axes lie in an output."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from fe_slicing.config._arguments import Key, integer, listed
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._grid import cut_lengths
from fe_slicing.geometry._plan import PlanContext, Shape
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._options import ByKey, fraction, function, number, per_axis

_PADDING_BYTES = 24  # For each cell of a padded axis: its position, its source, and a temporary.


class TilingSlicer(Slicer):
    _fe_size_name: str
    _fe_tiles = True

    def _configure(
        self,
        rank: int,
        cut: Sequence[int],
        squeezed: Sequence[int],
        pad_val: Any,
        scale: Any,
        out_axes: Any,
        skip: Any,
        fill: Any,
    ) -> None:
        if not cut:
            raise SlicingError(f"{self._fe_size_name} cuts no axis. Give a size for at least one.")
        self._fe_rank, self._fe_cut, self._fe_squeezed = rank, tuple(cut), tuple(squeezed)
        self._fe_skip = function(skip, "skip")
        self._fe_pad_val = ByKey.parse(pad_val, "pad_val", partial(number, name="pad_val"), 0.0)
        self._fe_fill = ByKey.parse(fill, "fill", lambda value: None if value is None else number(value, "fill"), None)
        self._fe_scale = ByKey.parse(scale, "scale", self._parse_scale, 1)
        self._fe_out_axes = ByKey.parse(out_axes, "out_axes", self._parse_out_axes, None)
        self._fe_by_output = [self._fe_fill, self._fe_scale, self._fe_out_axes]

    def _parse_scale(self, value: Any) -> dict[int, Fraction]:
        scales = per_axis(value, "scale", self._fe_rank, self._fe_cut, partial(fraction, name="scale"), 1)
        if min(scales.values()) <= 0:
            raise SlicingError(f"scale must be above 0, but got {value!r}.")
        squeezed = [axis for axis in self._fe_cut if axis in self._fe_squeezed]
        if len(listed(value)) > 1 and any(scales[axis] != 1 for axis in squeezed):
            raise SlicingError(f"scale={value!r} resizes a squeezed axis, which the model never sees. Give it 1.")
        return {**scales, **dict.fromkeys(squeezed, Fraction(1))}

    def _parse_out_axes(self, value: Any) -> tuple[int, ...] | None:
        if value is None:
            return None
        axes = tuple(integer(axis, "Each entry of out_axes") for axis in listed(value))
        if len(axes) != len(self._fe_cut) or len(set(axes)) != len(axes):
            raise SlicingError(
                f"out_axes={value!r} must give a different axis for each of the cut axes {list(self._fe_cut)}."
            )
        return axes

    def _lengths(self, context: PlanContext) -> dict[int, int]:
        for label, shape in context.shapes.items():
            if len(shape) != self._fe_rank:
                raise SlicingError(
                    f"key {label} has shape {shape}, but {self._fe_size_name} has {self._fe_rank} entries. Give one "
                    "entry for each axis, batch and channels too, with -1 for an axis that is not cut."
                )
        return dict(zip(self._fe_cut, cut_lengths(context.shapes, self._fe_cut), strict=True))

    def _output_axes(self, key: Key, shape: Shape) -> tuple[Sequence[int], Sequence[int]]:
        """Where the cut axes lie in the merged output, and which of its axes a result of `shape` lacks."""
        declared = self._fe_out_axes[key]
        if declared is None:
            if len(shape) != self._fe_rank - len(self._fe_squeezed):
                raise SlicingError(
                    f"expected a result of rank {self._fe_rank - len(self._fe_squeezed)}, like the piece, but got "
                    f"shape {shape}. Say where the cut axes lie with out_axes. For one value per piece, use "
                    "SlidingSlicer's unslice_mode='grid', or MeanUnslicer."
                )
            return self._fe_cut, self._fe_squeezed
        rank = len(shape) + sum(axis in self._fe_squeezed for axis in self._fe_cut)
        axes = [axis % rank for axis in declared if -rank <= axis < rank]
        if len(set(axes)) != len(declared):
            raise SlicingError(
                f"out_axes={declared} does not fit a result of shape {shape}. Name distinct axes that it has."
            )
        return axes, [at for at, axis in zip(axes, self._fe_cut, strict=True) if axis in self._fe_squeezed]

    def _no_plan(self) -> SlicingError:
        return SlicingError(
            "there is no shape to merge into, because this slicer has cut nothing. Give it a `slice` key that "
            "is present; by hand, cut first or pass original_data."
        )

    def _fill_for(self, key: Key) -> Any:
        return self._fe_pad_val[key] if self._fe_fill[key] is None else self._fe_fill[key]

    def _may_lack_batch(self, rank: int) -> bool:
        return 0 in self._fe_cut or len(self._fe_cut) == self._fe_rank - 1

    def _warn_of_fill(self, key: Key, is_cut: bool) -> None:
        is_for_this_output = key in self._fe_pad_val.named and not is_cut
        if self._fe_fill[key] is None and self._fe_pad_val[key] != 0 and not is_for_this_output:
            warn(
                self,
                "fill",
                f"{type(self).__name__}, key {key!r}: where pieces are skipped, the output gets "
                f"pad_val={self._fe_pad_val[key]}, which is a value of the input, and may make no sense as a score or "
                "a label. Say what those cells should get with fill.",
            )

    def _fill_among_others(self, key: Key, theirs: Any) -> Any:
        """A slicer that skips nothing, and was given no fill, takes that of the slicer that does skip."""
        is_unset = self._fe_skip is None and self._fe_fill[key] is None and self._fe_pad_val[key] == 0
        return theirs if is_unset else self._fill_for(key)

    def _bytes_along_axes(self, plan: Any, width: int) -> int:
        return _PADDING_BYTES * sum(axis.size(0) for axis in plan.whole_axes) if plan.overhangs else 0

    def _row_scale(self, key: Key) -> Fraction:
        return self._fe_scale[key].get(0, Fraction(1))

    def _check_keys(self, cut: Iterable[Key], merged: Iterable[Key]) -> None:
        merged = list(merged)
        self._fe_pad_val.check_keys([*cut, *merged])
        for option in self._fe_by_output:
            option.check_keys(merged)
