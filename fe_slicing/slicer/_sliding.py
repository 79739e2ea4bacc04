"""SlidingSlicer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from fe_slicing.config._arguments import Key, KeyPath, choice, integer, is_many, listed
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import may_overlap
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._pace import Pace
from fe_slicing.geometry._plan import Plan, PlanContext, Shape
from fe_slicing.geometry._reader import ReadOptions, make_plan
from fe_slicing.geometry._tapers import BLENDS, OWN_WEIGHTS, checked_weights
from fe_slicing.geometry._windows import PAD_MODES, PADDINGS, WindowAxis, check_scale
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.canvas._options import BY_DTYPE, MODES, OWNERS
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._options import ByKey, fraction, numbered, per_axis, sizes
from fe_slicing.slicer._surplus import Surplus, window_surpluses
from fe_slicing.slicer._tiling import Tiling
from fe_slicing.wrappers._base import ResultAxis, axis_through

_MOST_OVERLAP = Fraction(999, 1000)


class SlidingSlicer(Slicer):
    """Slides a window over some axes, and blends the results where windows overlap.

    `pad_val`, `unslice_mode`, `unslice_shape`, `scale`, `out_axes`, `fill` and `finish` also take a dict by
    key, and all but `pad_val` by a path into a nested output, such as `("cls", 0)`. `strides`, `overlap` and `scale`
    take one number for all cut axes, or entries like the window's: by name, if the window is by name.

    Args:
        window_size: One entry for each input axis; -1 for an axis that is not cut, and `...` for any number of those.
            Or a dict by the dimensions of a DataArray, and the result is then one too.
        strides: The distance between windows; by default the window's size. 0 leaves an axis uncut.
        pad_mode: What to do with a last window that would hang over the edge. "cover" ends it at the edge,
            and pads only an axis shorter than the window. That is the default, except where its overlap or padding
            would enter a sum or another reduction. "spread" covers too, spaces all the windows evenly, and pads a
            short axis on both sides; "spread_end" pads that at its end.
            "nopad" moves it back, "drop" leaves it out, "partial" shortens it, and "constant", "mirror", "edge" and
            "wrap" pad it.
        pad_val: The value of constant padding.
        slice: The keys to cut. They must agree on the cut axes.
        unslice: The keys to merge.
        unslice_mode: "avg", "gaussian" or "hann" blend; "sum", "max" and "min" do as they say; "vote" takes
            the commonest label; "crop" gives each cell to the nearest window, and "first" to the earliest; "grid"
            keeps one value for each window. To blend with weights of your own, give a function from a window's length
            to its weights, or an array over the cut axes. By default floats get "avg", and integers and bools "crop".
        unslice_shape: The shape that the merged output must have, with -1 for any length.
        squeeze_window: Remove the axes whose window is 1 from each piece, and put them back afterwards.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        overlap: The share of a window that the next one repeats, instead of `strides`.
        scale: Output cells for each input cell.
        out_axes: For each cut axis, where it lies in the merged output.
        skip: Takes the first key's piece, and returns True if the model should not see it.
        fill: The value of cells that no piece covered, after `finish`; by default 0.
        finish: A cell-by-cell function, such as an argmax over channels, that is applied to each region as
            soon as it is complete, so that the blended scores never exist whole.

    Example:
        >>> windows = fs.SlidingSlicer((-1, 4), overlap=0.5, unslice_mode="gaussian")
        >>> fs.sliced(lambda x: 2 * x, windows)(np.arange(7.0)[None])
        array([[ 0.,  2.,  4.,  6.,  8., 10., 12.]])
    """

    _fe_declared: "_Windows"

    def __init__(
        self,
        window_size: Sequence[Any] | Mapping[str, int],
        strides: int | Sequence[int] | Mapping[str, int] = (),
        pad_mode: str | None = None,
        pad_val: float | Mapping[Any, float] = 0.0,
        slice: Keys = None,
        unslice: Keys = (),
        unslice_mode: Any = None,
        unslice_shape: Sequence[int] | Mapping[Any, Sequence[int]] | None = None,
        squeeze_window: bool = False,
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        overlap: float | Sequence[float] | Mapping[str, float] | None = None,
        scale: Any = 1,
        out_axes: Sequence[int] | Mapping[Any, Any] | None = None,
        skip: Callable[[Any], Any] | None = None,
        fill: float | Mapping[Any, float] | None = None,
        finish: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]] | None = None,
    ) -> None:
        if isinstance(mode, str) and mode in (*MODES, "constant"):
            raise SlicingError(f"mode is 'train', 'eval', 'test' or 'infer'. For {mode!r} blending, give unslice_mode.")
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_declared = _Windows.of(
            window_size,
            strides=strides,
            overlap=overlap,
            padding=pad_mode,
            squeeze_window=squeeze_window,
            unslice_mode=unslice_mode,
            unslice_shape=unslice_shape,
            pad_val=pad_val,
            scale=scale,
            out_axes=out_axes,
            skip=skip,
            fill=fill,
            finish=finish,
        )
        self._fe_declared.check_named_keys(self.slice_inputs, self.unslice_inputs)

    def _plan(self, context: PlanContext) -> Plan:
        own = self._fe_declared
        lengths = own.lengths(context)
        for label, shape in context.shapes.items():
            for axis, size in numbered(own.size).items():
                if axis not in lengths and size not in (-1, shape[axis]):
                    raise SlicingError(
                        f"key {label} has shape {shape}, and a stride of 0 leaves axis {axis} uncut, but its window "
                        f"is {size}. Give that axis a window of -1, or a stride."
                    )
        units = {at: math.lcm(*(scales[at].denominator for scales in own.scale.values())) for at in lengths}
        try:
            axes = {
                at: WindowAxis.place(n, own.size[at], own.strides[at], own.pad_mode or "cover", units[at])
                for at, n in lengths.items()
            }
        except SlicingError as error:
            raise SlicingError(f"key {next(iter(context.shapes))} has shape {context.shape}: {error}") from None
        for scales in own.scale.named.values() or [own.scale.default]:
            for at, placed in axes.items():
                placed.scaled(scales[at])
        paddings = dict.fromkeys(axes, own.pad_mode) if own.pad_mode in PADDINGS else None
        return GridPlan(context, axes, own.dropped_axes, paddings, own.pad_val)

    def _merger(self, context: MergeContext) -> Merger:
        own, path, plan = self._fe_declared, (context.key, *context.path), context.plan
        if plan is None and (shape := own.input_shape_for(path)) is not None:
            data = {context.key: np.broadcast_to(0, shape)}
            plan = make_plan(self._plan, type(self).__name__, data, data, ReadOptions())
        for surplus in own.surpluses(plan) if own.rule[path] == "sum" and plan is not None else ():
            if not surplus.is_padding:
                raise SlicingError(f"it {surplus.cause}, and the sum would count those twice. {surplus.remedy}")
        return own.canvas(self, plan, context, own.rule[path], shape=own.shape[path], weights=own.weights[path])


@dataclass(frozen=True, kw_only=True)
class _Windows(Tiling):
    """`rule` and `weights` are the two halves of `unslice_mode`, and `shape` is `unslice_shape`."""

    size_name = "window_size"
    strides: dict[int, int]
    pad_mode: str | None
    rule: ByKey
    weights: ByKey
    shape: ByKey

    @classmethod
    def parse(cls, size: Sequence[Any], **given: Any) -> Self:
        size, mode, pad_mode = sizes(size, "window_size"), given["unslice_mode"], given["padding"]
        strides = _strides(size, given["strides"], given["overlap"])
        squeezed = [axis for axis, length in numbered(size).items() if length == 1 and given["squeeze_window"]]
        return cls(
            **cls.shared(size, list(strides), squeezed, given),
            strides=strides,
            pad_mode=None if pad_mode is None else choice(pad_mode, "pad_mode", PAD_MODES),
            rule=ByKey.parse(mode, "unslice_mode", _rule, None),
            weights=ByKey.parse(mode, "unslice_mode", _weights, None),
            shape=ByKey.parse(given["unslice_shape"], "unslice_shape", _shape, None),
        )

    @property
    def by_output(self) -> list[ByKey]:
        return [*super().by_output, self.rule, self.shape]

    def __post_init__(self) -> None:
        for scales in self.scale.values():
            for axis, scale in scales.items():
                check_scale(self.size[axis], self.strides[axis], scale)
        for option, neutral in ((self.scale, dict.fromkeys(self.cut, 1)), (self.out_axes, None)):
            is_for_grid = [self.rule[key] == "grid" and value != neutral for key, value in option.named.items()]
            if any(is_for_grid) or (self.rule.default == "grid" and option.default != neutral):
                raise SlicingError(f"{option.name} has no meaning for unslice_mode='grid'. Leave it out.")

    def surpluses(self, plan: Plan) -> Iterable[Surplus]:
        if self.pad_mode is not None or (grid := grid_of(plan)) is None or grid.has_halos:
            return ()
        return window_surpluses(grid.axes, any(value != 0 for value in self.pad_val.values()))

    def pace(self, axis: int, sees_all: bool) -> Pace:
        if self.pad_mode in ("spread", "spread_end", "wrap"):
            raise SlicingError(
                f"pad_mode={self.pad_mode!r} needs the whole input, so it cannot be used in a stream. Leave it out, or "
                "use 'partial' or 'constant'."
            )
        if any(shape is not None and -1 not in shape for shape in self.shape.values()):
            raise SlicingError("unslice_shape fixes the output's length, which a stream does not have. Give that -1.")
        moves_back, window = self.pad_mode in (None, "cover", "nopad"), self.size[axis]
        return Pace(self.strides[axis], window, window, moves_back=moves_back, blends=True)

    def input_shape_for(self, path: KeyPath) -> list[int] | None:
        """The shape of an input that would give `unslice_shape`, for a merge by hand when nothing was cut."""
        shape, scales = self.shape[path], self.scale[path]
        if shape is None or self.names or self.rule[path] == "grid":
            return None
        at = self.out_axes[path] or self.cut
        if any(not -len(shape) <= axis < len(shape) or shape[axis] == -1 for axis in at):
            return None
        lengths = {axis: math.ceil(shape[out] / scales[axis]) for axis, out in zip(self.cut, at, strict=True)}
        whole = [1] * max(len(window := numbered(self.size)), len(shape) * (... in self.size))
        for axis, size in window.items():
            whole[axis] = lengths.get(axis, abs(size))
        return whole

    def blends(self, plan: Plan) -> bool:
        return any(rule not in (*OWNERS, "grid") for rule in self.rule.values()) and may_overlap(plan)

    def averages(self, plan: Plan, key: Key) -> bool:
        return self.blends(plan) and all(rule in BLENDS for rule in self.rule.within(key))

    def row_scale(self, key: Key, rank: int | None) -> Fraction:
        return Fraction(1) if self.rule[key] == "grid" else super().row_scale(key, rank)

    def makes_grid(self, path: KeyPath) -> bool:
        return self.rule[path] == "grid"

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """A cell of a grid lies at its window's centre."""
        if not self.makes_grid(path):
            return super().result_axes(plan, path, shape)
        if (grid := grid_of(plan)) is None or shape[-len(grid.axes) :] != grid.counts:
            return None
        return {
            at: axis_through(
                source, np.array([axis.start(n) + (axis.size(n) - 1) / 2 for n in range(axis.count)]), axis.step
            )
            for at, (source, axis) in enumerate(grid.axes.items(), len(shape) - len(grid.axes))
        }


def _shape(value: Any) -> tuple[int, ...] | None:
    return None if value is None else sizes(value, "unslice_shape", False)


def _rule(mode: Any) -> str:
    if mode is None:
        return BY_DTYPE
    is_own = callable(mode) or is_many(mode) or len(getattr(mode, "shape", ())) > 0
    return OWN_WEIGHTS if is_own else str(choice(mode, "unslice_mode", MODES))


def _weights(mode: Any) -> Any:
    return None if mode is None or isinstance(mode, str) else mode if callable(mode) else checked_weights(mode)


def _strides(size: Sequence[Any], strides: Any, overlap: Any) -> dict[int, int]:
    """The stride of each cut axis."""
    sized = [axis for axis, length in numbered(size).items() if length != -1]
    if not listed(strides):
        shares = per_axis(0 if overlap is None else overlap, "overlap", size, sized, _overlap, 0)
        return {axis: max(1, math.floor(size[axis] * (1 - share))) for axis, share in shares.items()}
    if overlap is not None:
        raise SlicingError("strides and overlap say the same thing. Give only one of them.")
    lowest = 0 if is_many(strides) else 1
    steps = per_axis(strides, "strides", size, sized, lambda n: integer(n, "A stride", lowest), None)
    return {axis: step for axis, step in steps.items() if step}


def _overlap(value: Any) -> Fraction:
    share = fraction(value, "overlap")
    if not 0 <= value < 1:
        raise SlicingError(f"overlap must be at least 0 and below 1, but got {value!r}. For half a window, give 0.5.")
    if share > _MOST_OVERLAP:
        raise SlicingError(f"overlap={value!r} is above the limit of 0.999. For windows that are denser, give strides.")
    return share
