"""What SlidingSlicer and HaloSlicer share: their per-key arguments, and where the cut axes lie in an output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from fe_slicing.config._arguments import Key, KeyPath, integer, listed
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._plan import Plan, Shape, input_shape
from fe_slicing.geometry._resizing import Resizing
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.canvas._merger import CanvasMerger
from fe_slicing.merge.canvas._options import CanvasOptions
from fe_slicing.slicer._options import ByKey, fraction, from_start, function, number, numbered, per_axis
from fe_slicing.slicer._overrides import note_built_in
from fe_slicing.slicer._sized import Sized
from fe_slicing.wrappers._base import ResultAxis


def _scales(size: Sequence[Any], cut: Sequence[int], squeezed: Sequence[int], value: Any) -> dict[int, Fraction]:
    scales = per_axis(value, "scale", size, cut, partial(fraction, name="scale"), 1)
    if min(scales.values()) <= 0:
        raise SlicingError(f"scale must be above 0, but got {value!r}.")
    squeezed = [axis for axis in cut if axis in squeezed]
    if len(listed(value)) > 1 and any(scales[axis] != 1 for axis in squeezed):
        raise SlicingError(f"scale={value!r} resizes a squeezed axis, which the model never sees. Give it 1.")
    return {**scales, **dict.fromkeys(squeezed, Fraction(1))}


def _out_axes(cut: Sequence[int], value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    axes = tuple(integer(axis, "Each entry of out_axes") for axis in listed(value))
    if len(axes) != len(cut) or len(set(axes)) != len(axes):
        raise SlicingError(f"out_axes={value!r} must give a different axis for each of the cut axes {list(cut)}.")
    return axes


@dataclass(frozen=True, kw_only=True)
class Tiling(Sized):
    """The fields are the slicers' arguments of the same names. A scale has an entry for each cut axis."""

    is_tiling: bool = True
    plans_by_shape: bool = True
    pad_val: ByKey
    fill: ByKey
    scale: ByKey
    out_axes: ByKey
    finish: ByKey

    @classmethod
    def shared(cls, size: Sequence[Any], cut: Sequence[int], squeezed: Sequence[int], given: Any) -> dict[str, Any]:
        """The fields that windows and tiles share, from a dict of the `given` arguments."""
        if not cut:
            raise SlicingError(f"{cls.size_name} cuts no axis. Give a size for at least one.")
        parsers: dict[str, tuple[Callable[[Any], Any], Any]] = {  # Each with its default.
            "pad_val": (partial(number, name="pad_val"), 0.0),
            "fill": (lambda value: None if value is None else number(value, "fill"), None),
            "scale": (partial(_scales, size, cut, squeezed), 1),
            "out_axes": (partial(_out_axes, cut), None),
            "finish": (partial(function, name="finish"), None),
        }
        by_key = {name: ByKey.parse(given[name], name, *parser) for name, parser in parsers.items()}
        if paths := [path for path in by_key["pad_val"].named if path[1:]]:
            raise TypeError(f"pad_val takes keys, but got the path {paths[0]}. Pass that array under a key of its own.")
        skip = function(given["skip"], "skip")
        return {"size": size, "cut": tuple(cut), "dropped_axes": tuple(squeezed), "skip": skip, **by_key}

    @property
    def by_output(self) -> list[ByKey]:
        """The arguments that may have an entry for each output."""
        return [self.fill, self.scale, self.out_axes, self.finish]

    def check_named_keys(self, cut: Sequence[Key], merged: Sequence[Key]) -> None:
        """Do as much of `check_keys` as the constructor can. Keys that are not named are known only in a call."""
        if cut and merged:
            self.check_keys(cut, merged)
        elif cut:
            self._refuse_finish()

    def _refuse_finish(self) -> None:
        if any(finish is not None for finish in self.finish.values()):
            raise SlicingError("finish would never run, since this slicer merges no output. Name one in `unslice`.")

    def output_axes(
        self, path: KeyPath, input_rank: int, cut: Sequence[int], shape: Shape
    ) -> tuple[Sequence[int], Sequence[int]]:
        """Where the axes that a plan cuts lie in the merged output, and which of its axes a result of `shape` lacks."""
        declared = self.out_axes[path]
        if declared is None:
            if not self.fits(rank := len(shape) + len(self.dropped_axes)):
                raise SlicingError(
                    f"expected a result of rank {input_rank - len(self.dropped_axes)}, like the piece, but got "
                    f"shape {shape}. Say where the cut axes lie with out_axes. For one value per piece, use "
                    "SlidingSlicer's unslice_mode='grid', or MeanUnslicer. For a detector, add a BoxUnslicer with no "
                    "key, which takes the boxes and their scores together."
                )
            moved = {axis % input_rank: axis % rank for axis in numbered(self.size)}
            if rank != input_rank and (others := sorted(set(cut) - set(moved))):
                raise SlicingError(
                    f"its plan cuts the axes {others}, which a result of another rank may lack. Give them a size."
                )
            return [moved.get(axis, axis) for axis in cut], [axis % rank for axis in self.dropped_axes]
        rank = len(shape) + sum(axis in self.dropped_axes for axis in self.cut)
        axes = [axis % rank for axis in declared if -rank <= axis < rank]
        if len(set(axes)) != len(declared):
            raise SlicingError(
                f"out_axes={declared} does not fit a result of shape {shape}. Name distinct axes that it has."
            )
        places = dict(zip(self.cut, axes, strict=True))
        moved = {axis % input_rank: at for axis, at in places.items()}
        if others := sorted(set(cut) - set(moved)):
            raise SlicingError(
                f"its plan cuts the axes {others}, for which out_axes has no entry. Give them a {self.size_name}."
            )
        return [moved[axis] for axis in cut], [at for axis, at in places.items() if axis in self.dropped_axes]

    def locate(self, context: MergeContext, axis: int, shape: Shape) -> tuple[int, Fraction]:
        """Where a cut axis of the input lies in a result of this shape, and the result's scale on it."""
        path, rank = (context.key, *context.path), len(context.shape)
        [at], inserted = self.output_axes(path, rank, [axis], shape)
        return at - sum(own < at for own in inserted), from_start(self.scale[path], rank)[axis]

    def canvas(self, slicer: Any, plan: Plan | None, context: MergeContext, mode: str, **options: Any) -> Merger:
        if plan is None:
            raise SlicingError(
                "there is no shape to merge into, because this slicer has cut nothing. Give it a `slice` key that "
                "is present; by hand, cut first or pass original_data."
            )
        path, rank, input_rank = (context.key, *context.path), tiling_of(plan).rank, len(tiling_of(plan).shape)
        expected = (input_rank if ... in self.size else len(self.size)) - len(self.dropped_axes)
        if rank not in (None, expected):
            raise SlicingError(
                f"its plan cuts pieces of rank {rank}, but {self.size_name} and squeeze_window ask for rank "
                f"{expected}. Give one entry for each input axis, and have its `cut` drop just the squeezed ones."
            )
        fill, output_axes = self.resolve_fill(path, context.fill), partial(self.output_axes, path, input_rank)
        scales = from_start(self.scale[path], input_rank)
        own = CanvasOptions(slicer, mode, fill, scales, output_axes, finish=self.finish[path], **options)
        note_built_in(context)
        return CanvasMerger(own, plan, context)

    def fill_for(self, key: Key | KeyPath) -> Any:
        return 0 if self.fill[key] is None else self.fill[key]

    def given_fill(self, path: KeyPath) -> Any:
        return self.fill[path]

    def pad_for(self, key: Key) -> Any:
        return self.pad_val[key]

    def finish_for(self, path: KeyPath) -> Callable[[Any], Any] | None:
        return self.finish[path]

    def resolve_fill(self, key: Key | KeyPath, skippers_fill: Any) -> Any:
        """A slicer that skips nothing, and was given no fill, takes that of the slicer that does skip."""
        return skippers_fill if self.skip is None and self.fill[key] is None else self.fill_for(key)

    def row_scale(self, key: Key, rank: int | None) -> Fraction:
        first = 0 if rank is None or 0 in self.cut else -rank - len(self.dropped_axes)
        return self.scale[key].get(first, Fraction(1))

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """A result's cells are spread evenly over the input, except for the border that a `valid` model crops."""
        whole, found = input_shape(plan), {}
        cut = [axis % len(whole) for axis in self.cut]
        try:
            places, _ = self.output_axes(path, len(whole), cut, shape[len(self.dropped_axes) :])
        except SlicingError:  # A subclass has merged the results in a way of its own.
            return {}
        for axis, source, at in zip(self.cut, cut, places, strict=True):
            (scale, _, lost), slack = self.resizing_on(axis, path)
            is_placed = abs(shape[at] - (whole[source] - sum(lost)) * scale) < max(Fraction(1), slack * scale)
            grid = (float(lost[0] + (1 / scale - 1) / 2), float(1 / scale)) if is_placed else ()
            found[at] = ResultAxis(shape[at], source, *grid)
        return found

    def resizing_on(self, axis: int, path: KeyPath) -> tuple[Resizing, int]:
        """How an output is scaled and cropped on one cut axis, and by how many cells a model may round the length."""
        return Resizing(self.scale[path][axis]), 0

    def resizing(self, path: KeyPath) -> dict[int, Resizing]:
        found = {at: self.resizing_on(at, path)[0] for at in self.cut}
        return {at: own for at, own in found.items() if own != Resizing(Fraction(1)) and self.out_axes[path] is None}

    def moved_axes(self, path: KeyPath, rank: int, axes: Sequence[int], shape: Shape) -> Sequence[int] | None:
        if self.out_axes[path] is None and len(shape) == rank:
            return axes if self.resizing(path) else None
        if self.makes_grid(path) or (self.out_axes[path] is None and ... not in self.size):
            return None
        if self.dropped_axes or not self.fits(rank) or not {at % rank for at in self.cut}.issuperset(axes):
            raise SlicingError(
                f"a result of shape {shape} has another layout than its piece, so flips can be undone only on axes "
                "that the windows cut, and only if none is squeezed. Flip those axes, or flip inside the model."
            )
        return self.output_axes(path, rank, axes, shape)[0]

    def check_keys(self, cut: Sequence[Key], merged: Sequence[Key], ids: Sequence[Key] = ()) -> None:
        self.pad_val.check_keys(cut, "For the cells of an output that no piece covers, give fill.")
        for option in self.by_output:
            padded = [key for key, *_ in self.pad_val.named]  # One dict may serve as both pad_val and fill.
            option.check_keys([*merged, *(padded if option is self.fill else ids if option is self.scale else ())])
        if not merged and not ids and set(self.scale.default.values()) != {1}:
            raise SlicingError(
                "scale would have no effect, since this slicer merges no output. An unslicer "
                "of boxes or points counts cells of the input, so undo any resizing in the model, and leave scale out."
            )
        if not merged:
            self._refuse_finish()

    def check_paths(self, paths: Sequence[KeyPath]) -> None:
        for option in self.by_output:
            option.check_paths(paths)
