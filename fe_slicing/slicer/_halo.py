"""HaloSlicer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from fe_slicing.config._arguments import KeyPath, choice, integer, is_many
from fe_slicing.config._filters import Filter
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._halos import Halo, HaloAxis, halo_as_written, rounded_halo
from fe_slicing.geometry._pace import Pace
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.geometry._resizing import Resizing
from fe_slicing.geometry._windows import PADDINGS, ceil_div
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._options import as_written, from_start, numbered, per_axis, sizes, written_out
from fe_slicing.slicer._sized import with_names
from fe_slicing.slicer._surplus import Surplus, tile_surpluses
from fe_slicing.slicer._tiling import Tiling

PerAxis = int | Sequence[int] | Mapping[str, int]


class HaloSlicer(Slicer):
    """Tiles with the same result as the whole array, for a model that reaches at most `halo` cells.

    Each piece carries real neighbours around its core, and only the core is kept. Pieces at the borders
    move inward instead of being padded, so the model's own padding acts as it would on the whole.

    `for_model` measures the arguments that depend on the model. `halo`, `pad_mode`, `align`, `scale` and `multiple`
    take one value for all cut axes, or entries like the tile's. `pad_val`, `scale`, `out_axes`, `fill` and `finish`
    also take a dict by key, and all but `pad_val` by a path into a nested output.

    Args:
        tile_size: The core: one entry for each input axis; -1 for an axis that is not cut, and `...` for any number
            of those. Or a dict by the dimensions of a DataArray, and the result is then one too.
        halo: How far the model's receptive field reaches on each side, in input cells. An axis's entry may be a pair
            `(before, after)`, as in `halo=(0, (30, 0))` for a causal model.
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

    _fe_declared: "_Tiles"

    def __init__(
        self,
        tile_size: Sequence[Any] | Mapping[str, int],
        halo: int | Sequence[Any] | Mapping[str, Any],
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
        self._fe_declared = _Tiles.of(
            tile_size,
            halo=halo,
            valid=bool(valid),
            align=align,
            multiple=multiple,
            pad_mode=pad_mode,
            pad_val=pad_val,
            scale=scale,
            out_axes=out_axes,
            skip=skip,
            fill=fill,
            finish=finish,
        )
        self._fe_declared.check_named_keys(self.slice_inputs, self.unslice_inputs)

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

        with blaming(f"{cls.__name__}.for_model"):
            if taken := [name for name in MEASURED if name in options]:
                raise TypeError(f"it measures {taken[0]}. Leave that out, or call HaloSlicer itself.")
            found = fitted(HaloSlicer(tile_size, 0, **options), model, example)
        return cls(tile_size, **{**options, **found})

    @property
    def halo(self) -> Any:
        own = self._fe_declared
        return own.as_argument({at: halo_as_written(halo) for at, halo in own.halo.items()}, 0)

    @property
    def align(self) -> Any:
        return self._fe_declared.as_argument(self._fe_declared.align, 1)

    @property
    def multiple(self) -> Any:
        return self._fe_declared.as_argument(self._fe_declared.multiple, 1)

    @property
    def valid(self) -> bool:
        return self._fe_declared.valid

    @property
    def scale(self) -> Any:
        own = self._fe_declared

        def plain(scales: Mapping[int, Any]) -> Any:
            return own.as_argument({at: int(n) if n == int(n) else float(n) for at, n in scales.items()}, 1)

        named, default = {as_written(path): plain(n) for path, n in own.scale.named.items()}, plain(own.scale.default)
        return (named if default == 1 else {**named, ...: default}) if named else default

    def _plan(self, context: PlanContext) -> Plan:
        own, axes = self._fe_declared, {}
        for at, length in own.lengths(context).items():
            lengths, padded = (length, own.size[at], own.halo[at], own.align[at]), at in own.pad_modes
            try:
                axes[at] = HaloAxis.place(*lengths, own.valid, padded, own.multiple[at])
            except SlicingError as error:
                raise SlicingError(f"key {next(iter(context.shapes))} has shape {context.shape}: {error}") from None
        return GridPlan(context, axes, (), own.pad_modes, own.pad_val)

    def _merger(self, context: MergeContext) -> Merger:
        own = self._fe_declared
        if context.plan is not None and grid_of(context.plan) is None:
            own.check_boxes(tiling_of(context.plan))
        margins = {at: rounded_halo(halo, own.align[at]) for at, halo in own.halo.items()}
        rank = 1 if context.plan is None else len(tiling_of(context.plan).shape)
        return own.canvas(self, context.plan, context, "crop", margins=from_start(margins, rank))


@dataclass(frozen=True, kw_only=True)
class _Tiles(Tiling):
    """HaloSlicer's arguments, by cut axis. `pad_modes` has only the axes that are padded."""

    size_name = "tile_size"
    halo: dict[int, Halo]
    align: dict[int, int]
    multiple: dict[int, int]
    pad_modes: dict[int, str]
    valid: bool

    @classmethod
    def parse(cls, size: Sequence[Any], **given: Any) -> Self:
        size = sizes(size, "tile_size")
        shared = cls.shared(size, cut := [axis for axis, length in numbered(size).items() if length != -1], (), given)

        def by_axis(value: Any, name: str) -> dict[int, int]:
            return per_axis(value, name, size, cut, partial(integer, name=name, minimum=1), None)

        halo = _halos(given["halo"], size, cut)
        multiple = by_axis(1 if given["multiple"] is None else given["multiple"], "multiple")
        align = {at: math.lcm(n, multiple[at]) for at, n in by_axis(given["align"], "align").items()}
        modes = per_axis(given["pad_mode"], "pad_mode", size, cut, lambda mode: mode, None)
        pad_modes = {at: choice(mode, "pad_mode", PADDINGS) for at, mode in modes.items() if mode is not None}
        return cls(**shared, halo=halo, align=align, multiple=multiple, pad_modes=pad_modes, valid=given["valid"])

    def __post_init__(self) -> None:
        for axis, factor in (pair for scales in self.scale.values() for pair in scales.items()):
            if self.align[axis] % factor.denominator:
                raise SlicingError(
                    f"align={self.align[axis]} times scale={factor} is not whole, so tiles would start between "
                    f"output cells. Give the model's total stride as align: a multiple of {factor.denominator}."
                )

    def as_argument(self, by_axis: Mapping[int, Any], neutral: int) -> Any:
        """Values by cut axis, in the form in which a user would pass them."""
        value = written_out(by_axis, self.size, neutral)
        return with_names(value, self.layout) if self.layout else value

    def resizing_on(self, axis: int, path: KeyPath) -> tuple[Resizing, int]:
        cropped = self.halo[axis] if self.valid else (0, 0)
        return Resizing(self.scale[path][axis], cropped, (0, 0) if axis in self.pad_modes else cropped), self.align[
            axis
        ]

    def pace(self, axis: int, sees_all: bool) -> Pace:
        if (mode := self.pad_modes.get(axis)) == "wrap":
            raise SlicingError("pad_mode='wrap' needs the input's end first, so it cannot be used on a stream's axis.")
        align, multiple, is_padded = self.align[axis], self.multiple[axis], mode is not None
        before, after = self.halo[axis] if self.valid else rounded_halo(self.halo[axis], align)
        step = ceil_div(self.size[axis], align) * align
        unit = step + (ceil_div(before + after, align) * align if is_padded else before + after)
        tiles = HaloAxis.place(unit + 2 * step, step, (before, after), align, self.valid, is_padded, multiple)
        # The first tiles are moved inward, so they hold more than `after` cells beyond their cores. With a causal halo,
        # they do not wait for those cells. Otherwise they do, so that the model gets the same pieces as in a call.
        is_causal = before > after and not sees_all
        least = before + 1 if mode == "mirror" else 0 if is_padded or is_causal else tiles.window
        spare = align if sees_all and align > 1 and (self.valid or not after) else 0  # The last tile may grow.
        first, remainder = tiles.ideal_start(0), align if multiple < align else 1
        return Pace(step, tiles.window, unit, first, least, spare, moves_back=True, align=remainder)

    def surpluses(self, plan: Plan) -> Iterable[Surplus]:
        if (grid := grid_of(plan)) is None or not grid.has_halos:
            return ()
        return tile_surpluses(grid.axes, from_start(self.pad_modes, len(grid.shape)))

    def check_boxes(self, boxes: Any) -> None:
        """Check the windows of a subclass's own plan. Each counts as a tile with its halo, and its core is kept."""
        if self.valid or self.pad_modes or set(self.multiple.values()) != {1}:
            raise SlicingError(
                "multiple, valid and pad_mode need the built-in tiles. Leave them out, or override _merger too."
            )
        for at, align in self.align.items():
            if (boxes.starts[:, at] % align).any() or ((boxes.sizes[:, at] - boxes.shape[at]) % align).any():
                raise SlicingError(
                    f"its plan has a window that the model would not see as it sees the whole. On axis {at}, each must "
                    f"start on a multiple of align={align}, and have a length with the same remainder as the input's."
                )

    def check_joinable(self, rank: int) -> None:
        if any(any(self.halo.get(at, ())) for at in (0, -rank)):
            raise SlicingError(
                "HaloSlicer: slices_per_call joins pieces along axis 0, where this slicer has a halo, so the "
                "model would see across the joins. Add a batch axis, or use join='stack' or slices_per_call=1."
            )


def _halos(value: Any, size: Sequence[Any], cut: Sequence[int]) -> dict[int, Halo]:
    def sides(entry: Any) -> Halo:
        pair = list(entry) if is_many(entry) else [entry, entry]
        if len(pair) != 2:
            raise SlicingError(f"an axis's halo must be a number or a pair (before, after), but got {entry!r}.")
        return integer(pair[0], "halo", 0), integer(pair[1], "halo", 0)

    # Two numbers for one cut axis are probably its two sides. Taken as two axes, one of them would be lost.
    if len(cut) == 1 and is_many(value) and len(pair := tuple(value)) == 2 and not any(map(is_many, pair)):
        other = pair[1 - cut[0] % 2] if len(size) == 2 else None
        if ... not in pair and (len(size) != 2 or other not in (0, -1, None, pair[cut[0]])):
            sided = describe(written_out({cut[0]: pair}, size, 0))
            raise SlicingError(
                f"halo={pair} must be one number, or have one entry for each input axis, with 0 for an axis that is "
                f"not cut. For the two sides of the cut axis, give halo={sided}."
            )
    return per_axis(value, "halo", size, cut, sides, None)
