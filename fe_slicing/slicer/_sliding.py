"""SlidingSlicer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key, KeyPath, choice, integer, is_many, listed
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import may_overlap
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._plan import Plan, PlanContext, Shape
from fe_slicing.geometry._reader import ReadOptions
from fe_slicing.geometry._tapers import BLENDS, OWN_WEIGHTS, checked_weights
from fe_slicing.geometry._windows import PAD_MODES, PADDINGS, WindowAxis, check_scale
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.canvas._options import BY_DTYPE, MODES, OWNERS
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.slicer._options import ByKey, fraction, numbered, per_axis, sizes
from fe_slicing.slicer._surplus import Surplus, of_covering_windows
from fe_slicing.slicer._tiling import TilingSlicer
from fe_slicing.wrappers._base import ResultAxis, axis_through

_MOST_OVERLAP = Fraction(999, 1000)


class SlidingSlicer(TilingSlicer):
    """Slides a window over some axes, and blends the results where windows overlap.

    `pad_val`, `unslice_mode`, `unslice_shape`, `scale`, `out_axes`, `fill` and `finish` also take a dict by
    key, and all but `pad_val` by a path into a nested output, such as `("cls", 0)`. `strides`, `overlap` and `scale`
    take one number for all cut axes, or entries like the window's: by name, if it is.

    Args:
        window_size: One entry for each input axis; -1 for an axis that is not cut, and `...` for any number of those.
            Or a dict by the dimensions of a DataArray, and the result is then one too.
        strides: The distance between windows; by default the window's size. 0 leaves an axis uncut.
        pad_mode: What to do with a last window that would hang over the edge. "cover" ends it at the edge,
            and pads only an axis shorter than the window. That is the default, except where its overlap or padding
            would enter a sum or another reduction. "spread" covers too, and spaces all the windows evenly.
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

    _fe_size_name = "window_size"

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
        self._fe_pad_mode = "cover" if pad_mode is None else choice(pad_mode, "pad_mode", PAD_MODES)
        self._fe_is_pad_mode_named, self._fe_squeezes = pad_mode is not None, bool(squeeze_window)
        self._fe_shape = ByKey.parse(
            unslice_shape, "unslice_shape", lambda s: None if s is None else sizes(s, "unslice_shape", False), None
        )
        shared = {
            "pad_val": pad_val,
            "scale": scale,
            "out_axes": out_axes,
            "skip": skip,
            "fill": fill,
            "finish": finish,
        }
        self._fe_take(window_size, strides=strides, overlap=overlap, unslice_mode=unslice_mode, **shared)

    def _fe_parse(self, size: Sequence[Any], **arguments: Any) -> None:
        size, unslice_mode = sizes(size, "window_size"), arguments.pop("unslice_mode")
        self._fe_window = numbered(size)
        self._fe_strides = _strides(size, arguments.pop("strides"), arguments.pop("overlap"))
        squeezed = [axis for axis, length in self._fe_window.items() if length == 1 and self._fe_squeezes]
        self._fe_configure(size, list(self._fe_strides), squeezed, **arguments)
        self._fe_rule = ByKey.parse(unslice_mode, "unslice_mode", _rule, None)
        self._fe_weights = ByKey.parse(unslice_mode, "unslice_mode", _weights, None)
        self._fe_by_output += [self._fe_rule, self._fe_shape]
        self._fe_check_options()

    def _fe_check_options(self) -> None:
        for scales in self._fe_scale.values():
            for axis, scale in scales.items():
                check_scale(self._fe_window[axis], self._fe_strides[axis], scale)
        for option, neutral in ((self._fe_scale, self._fe_parse_scale(1)), (self._fe_out_axes, None)):
            is_for_grid = [self._fe_rule[key] == "grid" and value != neutral for key, value in option.named.items()]
            if any(is_for_grid) or (self._fe_rule.default == "grid" and option.default != neutral):
                raise SlicingError(f"{option.name} has no meaning for unslice_mode='grid'. Leave it out.")
        self._fe_check_named_keys()

    def _plan(self, context: PlanContext) -> Plan:
        lengths = self._fe_lengths(context)
        for label, shape in context.shapes.items():
            for axis, size in self._fe_window.items():
                if axis not in lengths and size not in (-1, shape[axis]):
                    raise SlicingError(
                        f"key {label} has shape {shape}, and a stride of 0 leaves axis {axis} uncut, but its window "
                        f"is {size}. Give that axis a window of -1, or a stride."
                    )
        try:
            axes = {
                at: WindowAxis.place(n, self._fe_window[at], self._fe_strides[at], self._fe_pad_mode)
                for at, n in lengths.items()
            }
        except SlicingError as error:
            raise SlicingError(f"key {next(iter(context.shapes))} has shape {context.shape}: {error}") from None
        for scales in self._fe_scale.named.values() or [self._fe_scale.default]:
            for at, placed in axes.items():
                placed.scaled(scales[at])
        paddings = dict.fromkeys(axes, self._fe_pad_mode) if self._fe_pad_mode in PADDINGS else None
        return GridPlan(context, axes, self._fe_squeezed, paddings, self._fe_pad_val)

    def _merger(self, context: MergeContext) -> Merger:
        path = (context.key, *context.path)
        plan = self._fe_plan_from_unslice_shape(path) if context.plan is None else context.plan
        rule = self._fe_rule[path]
        for surplus in self._fe_surpluses(plan) if rule == "sum" and plan is not None else ():
            if not surplus.is_padding:
                raise SlicingError(f"it {surplus.cause}, and the sum would count those twice. {surplus.remedy}")
        return self._fe_canvas(plan, context, rule, shape=self._fe_shape[path], weights=self._fe_weights[path])

    def _fe_surpluses(self, plan: Plan) -> Iterable[Surplus]:
        if self._fe_is_pad_mode_named or (grid := grid_of(plan)) is None or grid.has_halos:
            return ()
        return of_covering_windows(grid.axes, any(value != 0 for value in self._fe_pad_val.values()))

    def _fe_plan_from_unslice_shape(self, path: KeyPath) -> Plan | None:
        key, shape, scales = path[0], self._fe_shape[path], self._fe_scale[path]
        if shape is None or self._fe_names or self._fe_rule[path] == "grid":
            return None
        at = self._fe_out_axes[path] or self._fe_cut
        if any(not -len(shape) <= axis < len(shape) or shape[axis] == -1 for axis in at):
            return None
        lengths = {axis: math.ceil(shape[out] / scales[axis]) for axis, out in zip(self._fe_cut, at, strict=True)}
        whole = [1] * max(len(self._fe_window), len(shape) * (... in self._fe_size))
        for axis, size in self._fe_window.items():
            whole[axis] = lengths.get(axis, abs(size))
        return self._fe_plan(for_one_key(self, key), {key: np.broadcast_to(0, whole)}, ReadOptions())

    def _fe_blends(self, plan: Plan) -> bool:
        return any(rule not in (*OWNERS, "grid") for rule in self._fe_rule.values()) and may_overlap(plan)

    def _fe_averages(self, plan: Plan, key: Key) -> bool:
        return self._fe_blends(plan) and all(rule in BLENDS for rule in self._fe_rule.within(key))

    def _fe_row_scale(self, key: Key, rank: int | None) -> Fraction:
        return Fraction(1) if self._fe_rule[key] == "grid" else super()._fe_row_scale(key, rank)

    def _fe_makes_grid(self, path: KeyPath) -> bool:
        return self._fe_rule[path] == "grid"

    def _fe_result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """A cell of a grid lies at its window's centre."""
        if not self._fe_makes_grid(path):
            return super()._fe_result_axes(plan, path, shape)
        if (grid := grid_of(plan)) is None or shape[-len(grid.axes) :] != grid.counts:
            return None
        return {
            at: axis_through(
                source, np.array([axis.start(n) + (axis.size(n) - 1) / 2 for n in range(axis.count)]), axis.step
            )
            for at, (source, axis) in enumerate(grid.axes.items(), len(shape) - len(grid.axes))
        }


def _rule(mode: Any) -> str:
    if mode is None:
        return BY_DTYPE
    is_own = callable(mode) or is_many(mode) or len(getattr(mode, "shape", ())) > 0
    return OWN_WEIGHTS if is_own else str(choice(mode, "unslice_mode", MODES))


def _weights(mode: Any) -> Any:
    return None if mode is None or isinstance(mode, str) else mode if callable(mode) else checked_weights(mode)


def _strides(size: Sequence[Any], strides: Any, overlap: Any) -> dict[int, int]:
    """The stride of each cut axis."""
    window = numbered(size)
    sized = [axis for axis, length in window.items() if length != -1]
    if not listed(strides):
        shares = per_axis(0 if overlap is None else overlap, "overlap", size, sized, _overlap, 0)
        return {axis: max(1, math.floor(window[axis] * (1 - share))) for axis, share in shares.items()}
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
