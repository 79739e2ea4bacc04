"""HaloSlicer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.geometry._windows import ceil_div
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._options import per_axis, sizes
from fe_slicing.slicer._tiling import TilingSlicer


class HaloSlicer(TilingSlicer):
    """Tiles with the same result as the whole array, for a model that reaches at most `halo` cells.

    Each piece carries real neighbours around its core, and only the core is kept. Pieces at the borders
    move inward instead of being padded, so the model's own padding acts as it would on the whole.

    `halo`, `align` and `scale` take one number for all cut axes, or one entry per input axis. `pad_val`,
    `scale`, `out_axes` and `fill` also take a dict by key.

    Args:
        tile_size: The core: one entry for each input axis; -1 for an axis that is not cut.
        halo: How far the model's receptive field reaches on each side, in input cells.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        valid: The model itself takes `halo` cells off each side.
        pad_mode: "constant", "mirror" or "edge": treat the array as padded by `halo`, and keep its size.
        pad_val: The value of constant padding.
        align: The model's total stride. `tile_size` and, unless `valid`, `halo` round up to it.
        scale: Output cells for each input cell.
        out_axes: For each cut axis, where it lies in the output.
        skip: Takes the first key's piece, halo included, and returns True if the model should not see it.
        fill: The value of skipped cores; by default `pad_val`.

    Example:
        >>> def blur(x): return np.convolve(x, [1, 1, 1], mode="same")
        >>> fs.sliced(blur, fs.HaloSlicer((4,), halo=1))(np.arange(8))
        array([ 1,  3,  6,  9, 12, 15, 18, 13])
    """

    _fe_size_name = "tile_size"

    def __init__(
        self,
        tile_size: Sequence[int],
        halo: int | Sequence[int],
        slice: Keys = None,
        unslice: Keys = (),
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        valid: bool = False,
        pad_mode: str | None = None,
        pad_val: float | Mapping[Any, float] = 0.0,
        align: int | Sequence[int] = 1,
        scale: Any = 1,
        out_axes: Sequence[int] | Mapping[Any, Sequence[int]] | None = None,
        skip: Callable[[Any], Any] | None = None,
        fill: float | Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_tile = tile = sizes(tile_size, "tile_size")
        cut = [axis for axis, size in enumerate(tile) if size != -1]
        self._fe_configure(len(tile), cut, (), pad_val, scale, out_axes, skip, fill)
        self._fe_halo = per_axis(halo, "halo", len(tile), cut, lambda n: integer(n, "halo", 0), None)
        self._fe_align = per_axis(align, "align", len(tile), cut, lambda n: integer(n, "align", 1), None)
        self._fe_valid = bool(valid)
        self._fe_pad_mode = (
            pad_mode if pad_mode is None else choice(pad_mode, "pad_mode", ("constant", "mirror", "edge"))
        )
        for scales in self._fe_scale.values():
            for axis, factor in scales.items():
                if self._fe_align[axis] % factor.denominator:
                    raise SlicingError(
                        f"align={self._fe_align[axis]} times scale={factor} is not whole, so tiles would start between "
                        f"output cells. Give the model's total stride as align: a multiple of {factor.denominator}."
                    )
        if self.slice_inputs and self.unslice_inputs:
            self._fe_check_keys(self.slice_inputs, self.unslice_inputs)

    def _plan(self, context: PlanContext) -> Plan:
        lengths, padded = self._fe_lengths(context), self._fe_pad_mode is not None
        try:
            axes = {
                at: HaloAxis.place(
                    length, self._fe_tile[at], self._fe_halo[at], self._fe_align[at], self._fe_valid, padded
                )
                for at, length in lengths.items()
            }
        except SlicingError as error:
            raise SlicingError(f"key {next(iter(context.shapes))} has shape {context.shape}: {error}") from None
        return GridPlan(context, axes, (), self._fe_pad_mode or "constant", self._fe_pad_val)

    def _merger(self, context: MergeContext) -> Merger:
        if context.plan is not None and grid_of(context.plan) is None:
            self._fe_check_boxes(tiling_of(context.plan))
        margins = {at: ceil_div(halo, self._fe_align[at]) * self._fe_align[at] for at, halo in self._fe_halo.items()}
        return self._fe_canvas(context.plan, context, "crop", margins=margins)

    def _fe_check_boxes(self, boxes: Any) -> None:
        """A subclass's own windows count as tiles with their halos, of which the inner cells are kept."""
        if self._fe_valid or self._fe_pad_mode is not None:
            raise SlicingError("valid and pad_mode need the built-in tiles. Leave them out, or override _merger too.")
        for at, align in self._fe_align.items():
            if (boxes.starts[:, at] % align).any() or ((boxes.sizes[:, at] - boxes.shape[at]) % align).any():
                raise SlicingError(
                    f"its plan has a window that the model would not see as it sees the whole. On axis {at}, each must "
                    f"start on a multiple of align={align}, and have a length with the same remainder as the input's."
                )

    def _fe_check_joinable(self) -> None:
        if self._fe_halo.get(0):
            raise SlicingError(
                "HaloSlicer: slices_per_call joins pieces along axis 0, where this slicer has a halo, so the "
                "model would see across the joins. Add a batch axis, or use join='stack' or slices_per_call=1."
            )
