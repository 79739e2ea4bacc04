"""HaloSlicer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.geometry._windows import PADDINGS, ceil_div
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._names import with_names
from fe_slicing.slicer._options import as_written, from_start, numbered, per_axis, sizes, written_out
from fe_slicing.slicer._surplus import Surplus, of_halo_tiles
from fe_slicing.slicer._tiling import TilingSlicer

PerAxis = int | Sequence[int] | Mapping[str, int]


class HaloSlicer(TilingSlicer):
    """Tiles with the same result as the whole array, for a model that reaches at most `halo` cells.

    Each piece carries real neighbours around its core, and only the core is kept. Pieces at the borders
    move inward instead of being padded, so the model's own padding acts as it would on the whole.

    `for_model` measures the arguments that depend on the model. `halo`, `pad_mode`, `align`, `scale` and `multiple`
    take one value for all cut axes, or entries like the tile's. `pad_val`, `scale`, `out_axes`, `fill` and `finish`
    also take a dict by key, and all but `pad_val` by a path into a nested output.

    Args:
        tile_size: The core: one entry for each input axis; -1 for an axis that is not cut, and `...` for any number
            of those. Or a dict by the dimensions of a DataArray, and the result is then one too.
        halo: How far the model's receptive field reaches on each side, in input cells.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        valid: The model itself takes `halo` cells off each side.
        pad_mode: "constant", "mirror", "edge" or "wrap": treat the array as padded by `halo`, and keep its size.
        pad_val: The value of constant padding.
        align: The model's total stride. `tile_size` and, unless `valid`, `halo` round up to it.
        scale: Output cells for each input cell.
        out_axes: For each cut axis, where it lies in the output.
        skip: Takes the first key's piece, halo included, and returns True if the model should not see it.
        fill: The value of skipped cores; by default 0.
        finish: A cell-by-cell function, such as an argmax over channels, that is applied region by region.
        multiple: For a model that takes only such lengths. The array counts as padded at its end to a multiple, by
            `pad_mode` or else with `pad_val`, and the result is cropped back. `align` rounds up to it.

    Attributes:
        halo, align, scale, valid, multiple: In the form that the arguments have, and as one number where the cut axes
            agree.

    Example:
        >>> def blur(x): return np.convolve(x, [1, 1, 1], mode="same")
        >>> fs.sliced(blur, fs.HaloSlicer((4,), halo=1))(np.arange(8))
        array([ 1,  3,  6,  9, 12, 15, 18, 13])
    """

    _fe_size_name = "tile_size"

    def __init__(
        self,
        tile_size: Sequence[Any] | Mapping[str, int],
        halo: PerAxis,
        slice: Keys = None,
        unslice: Keys = (),
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        valid: bool = False,
        pad_mode: str | Sequence[Any] | Mapping[str, Any] | None = None,
        pad_val: float | Mapping[Any, float] = 0.0,
        align: PerAxis = 1,
        scale: Any = 1,
        out_axes: Sequence[int] | Mapping[Any, Any] | None = None,
        skip: Callable[[Any], Any] | None = None,
        fill: float | Mapping[Any, float] | None = None,
        finish: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]] | None = None,
        multiple: PerAxis | None = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_valid = bool(valid)
        shared = {
            "pad_val": pad_val,
            "scale": scale,
            "out_axes": out_axes,
            "skip": skip,
            "fill": fill,
            "finish": finish,
        }
        self._fe_take(tile_size, halo=halo, align=align, multiple=multiple, pad_mode=pad_mode, **shared)

    def _fe_parse(self, size: Sequence[Any], **arguments: Any) -> None:
        size = sizes(size, "tile_size")
        halo, align, multiple, pad_mode = map(arguments.pop, ("halo", "align", "multiple", "pad_mode"))
        self._fe_tile = {axis: length for axis, length in numbered(size).items() if length != -1}
        self._fe_configure(size, cut := list(self._fe_tile), (), **arguments)

        def whole(value: Any, name: str, least: int) -> dict[int, int]:
            return per_axis(value, name, size, cut, partial(integer, name=name, minimum=least), None)

        self._fe_halo = whole(halo, "halo", 0)
        self._fe_multiple = whole(1 if multiple is None else multiple, "multiple", 1)
        self._fe_align = {at: math.lcm(n, self._fe_multiple[at]) for at, n in whole(align, "align", 1).items()}
        self._fe_pad_modes = _pad_modes(pad_mode, size, cut)
        for scales in self._fe_scale.values():
            for axis, factor in scales.items():
                if self._fe_align[axis] % factor.denominator:
                    raise SlicingError(
                        f"align={self._fe_align[axis]} times scale={factor} is not whole, so tiles would start between "
                        f"output cells. Give the model's total stride as align: a multiple of {factor.denominator}."
                    )
        self._fe_check_named_keys()

    @classmethod
    def for_model(
        cls, model: Callable[..., Any], example: Any, tile_size: Sequence[Any] | Mapping[str, int], **options: Any
    ) -> Self:
        """Measure a model by calling it on small inputs, and return a slicer that has been checked to be exact.

        Args:
            model: Any callable, which is called as `sliced` would call it, and is left as it was.
            example: An input of any size, lazy or not. It gives the kind, the dtype, the uncut axes and the range of
                values. For several arguments give a tuple, or a dict of the keywords that `slice` names.
            tile_size: As for the class.
            **options: Its other arguments. `halo`, `valid`, `scale` and `out_axes` are measured; so are `align` and
                `multiple`, which round up to any that you give.

        Raises:
            SlicingError: If the model cannot be tiled exactly. The message says why, and what to use.

        Example:
            >>> def smooth(x): return np.convolve(x, np.ones(7), mode="same")[::2]
            >>> tiles = fs.HaloSlicer.for_model(smooth, np.zeros(100), (32,))
            >>> tiles.halo, tiles.align, tiles.scale
            (4, 2, 0.5)
        """
        from fe_slicing.slicer._fitting import MEASURED, fitted  # Most programs never need it, and it is not small.

        try:
            if taken := [name for name in MEASURED if name in options]:
                raise TypeError(f"it measures {taken[0]}. Leave that out, or call HaloSlicer itself.")
            found = fitted(HaloSlicer(tile_size, 0, **options), model, example)
        except (SlicingError, TypeError) as error:
            blame(error, f"{cls.__name__}.for_model")
            raise
        return cls(tile_size, **{**options, **found})

    @property
    def halo(self) -> Any:
        return self._fe_written(self._fe_halo, 0)

    @property
    def align(self) -> Any:
        return self._fe_written(self._fe_align, 1)

    @property
    def multiple(self) -> Any:
        return self._fe_written(self._fe_multiple, 1)

    @property
    def valid(self) -> bool:
        return self._fe_valid

    @property
    def scale(self) -> Any:
        def plain(scales: Mapping[int, Any]) -> Any:
            return self._fe_written({at: int(n) if n == int(n) else float(n) for at, n in scales.items()}, 1)

        named = {as_written(path): plain(scales) for path, scales in self._fe_scale.named.items()}
        return named or plain(self._fe_scale.default)

    def _fe_written(self, by_axis: Mapping[int, Any], neutral: int) -> Any:
        value = written_out(by_axis, self._fe_size, neutral)
        return with_names(value, self._fe_layout) if self._fe_layout else value

    def _fe_loss(self, axis: int) -> tuple[int, int]:
        return self._fe_halo[axis] * (self._fe_valid and axis not in self._fe_pad_modes), self._fe_align[axis]

    def _plan(self, context: PlanContext) -> Plan:
        axes, lengths = {}, self._fe_lengths(context)
        try:
            for at, length in lengths.items():
                tile, halo, align, padded = (
                    self._fe_tile[at],
                    self._fe_halo[at],
                    self._fe_align[at],
                    at in self._fe_pad_modes,
                )
                axes[at] = HaloAxis.place(length, tile, halo, align, self._fe_valid, padded, self._fe_multiple[at])
        except SlicingError as error:
            raise SlicingError(f"key {next(iter(context.shapes))} has shape {context.shape}: {error}") from None
        return GridPlan(context, axes, (), self._fe_pad_modes, self._fe_pad_val)

    def _merger(self, context: MergeContext) -> Merger:
        if context.plan is not None and grid_of(context.plan) is None:
            self._fe_check_boxes(tiling_of(context.plan))
        margins = {at: ceil_div(halo, self._fe_align[at]) * self._fe_align[at] for at, halo in self._fe_halo.items()}
        rank = 1 if context.plan is None else len(tiling_of(context.plan).shape)
        return self._fe_canvas(context.plan, context, "crop", margins=from_start(margins, rank))

    def _fe_surpluses(self, plan: Plan) -> Iterable[Surplus]:
        if (grid := grid_of(plan)) is None or not grid.has_halos:
            return ()
        return of_halo_tiles(grid.axes, from_start(self._fe_pad_modes, len(grid.shape)))

    def _fe_check_boxes(self, boxes: Any) -> None:
        """A subclass's own windows count as tiles with their halos, of which the inner cells are kept."""
        if self._fe_valid or self._fe_pad_modes or set(self._fe_multiple.values()) != {1}:
            raise SlicingError(
                "multiple, valid and pad_mode need the built-in tiles. Leave them out, or override _merger too."
            )
        for at, align in self._fe_align.items():
            if (boxes.starts[:, at] % align).any() or ((boxes.sizes[:, at] - boxes.shape[at]) % align).any():
                raise SlicingError(
                    f"its plan has a window that the model would not see as it sees the whole. On axis {at}, each must "
                    f"start on a multiple of align={align}, and have a length with the same remainder as the input's."
                )

    def _fe_check_joinable(self, rank: int) -> None:
        if self._fe_halo.get(0) or self._fe_halo.get(-rank):
            raise SlicingError(
                "HaloSlicer: slices_per_call joins pieces along axis 0, where this slicer has a halo, so the "
                "model would see across the joins. Add a batch axis, or use join='stack' or slices_per_call=1."
            )


def _pad_modes(value: Any, size: Sequence[Any], cut: Sequence[int]) -> dict[int, str]:
    """For the axes that are padded."""
    entries = per_axis(value, "pad_mode", size, cut, lambda mode: mode, None)
    return {at: choice(mode, "pad_mode", PADDINGS) for at, mode in entries.items() if mode is not None}
