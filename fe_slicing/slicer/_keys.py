"""Which keys each slicer cuts and merges in one run. Other rooms see a slicer only through this."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import Place, as_tensor, dtype_of, is_array, refuse_mask, shape_of
from fe_slicing.backend._registry import refuse_under_tracing
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.config._filters import is_on
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.geometry._plan import Plan, Shape, input_shape, levels_of
from fe_slicing.slicer._surplus import Surplus
from fe_slicing.wrappers._base import ResultAxis
from fe_slicing.wrappers._registry import wrapper_of


@dataclass(frozen=True)
class KeyedSlicer:
    """A slicer with its keys resolved. `levels` holds the slicers within it that are on.

    `mask` stands in for its own, if that had to be matched to the input by name.
    """

    slicer: Any
    cuts: tuple[Key, ...]
    merges: tuple[Key, ...]
    levels: tuple["KeyedSlicer", ...] = ()
    mask: Any = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return type(self.slicer).__name__

    def cutting(self, keys: Iterable[Key]) -> "KeyedSlicer":
        """With `keys` to cut wherever it names none of its own."""
        cuts = self.cuts or tuple(keys)
        return replace(self, cuts=cuts, levels=tuple(level.cutting(cuts) for level in self.levels))

    def cuts_any(self, present: Collection[Key]) -> bool:
        return any(key in present for key in self.cuts)

    def among(self, present: Collection[Key]) -> "KeyedSlicer":
        """Without the levels whose keys are all absent."""
        levels = tuple(level.among(present) for level in self.levels if level.cuts_any(present))
        return replace(self, levels=levels) if self.levels else self

    def flattened(self) -> list["KeyedSlicer"]:
        return [self, *(keyed for level in self.levels for keyed in level.flattened())]

    def cutters(self) -> list["KeyedSlicer"]:
        """The levels that do the cutting, outermost first."""
        return [keyed for keyed in self.flattened() if not keyed.levels]

    def with_plans(self, plan: Plan) -> list[tuple["KeyedSlicer", Plan]]:
        """Each level that cuts, with its plan for the first piece. A level with its own plain hook stays whole."""
        return list(zip(self._planning(), (inner for inner, _ in levels_of(plan)), strict=True))

    def _planning(self) -> list["KeyedSlicer"]:
        is_whole = not self.levels or not self.slicer._fe_cuts_by_plan()
        return [self] if is_whole else [keyed for level in self.levels for keyed in level._planning()]

    def require(self, keys: Iterable[Key], present: Collection[Key]) -> None:
        if missing := [key for key in keys if key not in present]:
            raise MissingKeyError(
                f"{self.name}: the key {missing[0]!r} is to be sliced, but the keys present are {list(present)}. "
                "Correct `slice`, or add that key."
            )

    def is_skipped(self, piece: Any) -> bool:
        refuse_under_tracing(f"{self.name}: skip", piece)
        verdict = self.slicer._fe_skip(nest.map_leaves(lambda leaf: Place().put(as_tensor(leaf), private=True), piece))
        if verdict is None or any(length != 1 for length in shape_of(verdict)):
            raise TypeError(
                f"{self.name}: skip must return one bool, but returned {verdict!r}. Reduce it with all or any."
            )
        if (kind := dtype_of(verdict) if hasattr(verdict, "dtype") else type(verdict).__name__) != "bool":
            raise SlicingError(
                f"{self.name}: skip must return a bool, but returned a value of type {kind}, which could mean "
                "either answer. Return a comparison that is True for a piece to leave out, such as piece.sum() == 0."
            )
        return bool(verdict)

    def mask_in(self, data: Mapping[Key, Any]) -> Any:
        if self.mask is not None:
            return self.mask
        if self.mask_key is None:
            return self.slicer._fe_mask
        if self.mask_key not in data:
            raise MissingKeyError(f"mask={self.mask_key!r}, but the keys present are {list(data)}. Add that key.")
        return checked_mask(data[self.mask_key])

    # What the slicer declares. `Slicer` explains each.

    @property
    def can_cut(self) -> bool:
        return self.slicer._fe_can_cut()

    @property
    def streams(self) -> bool:
        return self.slicer._fe_streams()

    @property
    def cuts_by_plan(self) -> bool:
        return all(level.slicer._fe_cuts_by_plan() for level in self.flattened())

    @property
    def takes_the_rest(self) -> bool:
        return self.slicer._fe_takes_the_rest

    @property
    def takes_records(self) -> bool:
        return bool(self.cutters()[-1].slicer.takes_records)

    @property
    def needs_places(self) -> bool:
        """Whether it is an unslicer that may ask where the pieces lie."""
        return self.slicer._fe_needs_plan and not self.can_cut

    @property
    def skips(self) -> bool:
        return self.slicer._fe_skip is not None

    @property
    def masks(self) -> bool:
        return self.slicer._fe_mask is not None

    @property
    def mask_key(self) -> Key | None:
        return self.slicer._fe_mask if isinstance(self.slicer._fe_mask, Key) else None

    @property
    def min_share(self) -> float:
        return self.slicer._fe_min_share

    @property
    def drops(self) -> bool:
        return self.slicer._fe_drops

    @property
    def is_tiling(self) -> bool:
        return self.slicer._fe_tiles

    @property
    def reduction(self) -> str | None:
        return self.slicer._fe_reduction

    @property
    def join_axis(self) -> int:
        return self.slicer._fe_axis

    @property
    def weight_key(self) -> Key | None:
        return self.slicer._fe_weight_key

    @property
    def count_differences(self) -> Callable[[Any, Any], int] | None:
        return self.slicer._fe_count_differences

    @property
    def axis_names(self) -> list[Hashable]:
        """The names that its levels have windows for, until `by_position` has placed them."""
        return list(dict.fromkeys(name for level in self.cutters() for name in level.slicer._fe_names))

    @property
    def was_named(self) -> bool:
        return any(level.slicer._fe_layout for level in self.cutters())

    @property
    def dropped_axes(self) -> Sequence[int]:
        return self.slicer._fe_dropped_axes()

    def by_position(self, layout: Sequence[Any], rank: int) -> "KeyedSlicer":
        return replace(self, slicer=self.slicer._fe_by_position(layout, rank))

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        return self.slicer._fe_result_axes(plan, path, shape)

    def makes_grid(self, path: KeyPath) -> bool:
        return self.slicer._fe_makes_grid(path)

    def blends(self, plan: Plan) -> bool:
        return self.slicer._fe_blends(plan)

    def may_blend(self, plan: Plan) -> bool:
        return self.slicer._fe_may_blend(plan)

    def blenders(self, plan: Plan, key: Key, with_plugins: bool) -> tuple[str | None, str | None]:
        """The name of a level that mixes results in one cell, and of one that takes their mean even of integers."""
        levels = self.with_plans(plan)
        mixing = (own.name for own, its in levels if own.blends(its) or (with_plugins and own.may_blend(its)))
        return next(mixing, None), next((own.name for own, its in levels if own.slicer._fe_averages(its, key)), None)

    def surpluses(self, plan: Plan) -> Iterable[Surplus]:
        return self.slicer._fe_surpluses(plan)

    def check_options(self, merged: Iterable[Key]) -> None:
        self.slicer._fe_check_keys(self.cuts, merged)

    def check_joinable(self, plan: Plan) -> None:
        for level, its_plan in self.with_plans(plan):
            for part in level.flattened():
                part.slicer._fe_check_joinable(len(input_shape(its_plan)))

    def finishes(self, path: KeyPath) -> list[Callable[[Any], Any]]:
        """In the order in which they are applied."""
        return [finish for level in reversed(self.cutters()) if (finish := level.slicer._fe_finish_of(path))]

    def row_scale(self, key: Key, rank: int | None = None) -> Fraction:
        """The model's own output is merged by the innermost level, so that level's scale applies."""
        return self.cutters()[-1].slicer._fe_row_scale(key, rank)

    def own_fill(self, key: Key, default: Any) -> Any:
        return self.slicer._fe_resolve_fill(key, default)

    def fill(self, key: Key, skippers: Sequence["KeyedSlicer"]) -> Any:
        """What the cells of a block get in which every piece is skipped."""
        level = next((level for level in self.cutters() if level.is_tiling), self.cutters()[-1])
        return level.own_fill(key, skipped_fill(skippers, key))


def checked_mask(mask: Any) -> Any:
    mask = as_tensor(mask) if isinstance(mask, list | tuple) else mask
    if not is_array(mask) and (wrapper := wrapper_of(mask)) is not None:
        wrapper.axis_names(mask)  # It refuses what is no array.
        mask = wrapper.unwrap(mask)
    refuse_mask(mask)
    if not is_array(mask) or dtypes.kind(dtype_of(mask)) not in "biuf":
        came = f"an array of {dtype_of(mask)}" if is_array(mask) else f"a {type(mask).__name__}"
        raise TypeError(f"mask must be an array of bools or numbers, or the key of one, but got {came}.")
    if not shape_of(mask) or 0 in shape_of(mask):
        raise SlicingError(f"the mask has shape {shape_of(mask)}. Give it at least one cell on each cut axis.")
    return mask


def mask_keys(slicers: Sequence[KeyedSlicer]) -> set[Key]:
    """The keys that are masks, and are not also cut for the model."""
    masks = {level.mask_key for slicer in slicers for level in slicer.flattened() if level.mask_key is not None}
    return masks - {key for slicer in slicers for key in slicer.cuts}


def skippers_among(slicers: Iterable[KeyedSlicer]) -> list[KeyedSlicer]:
    """Those that leave pieces out, by `skip` or by a mask."""
    return [level for slicer in slicers for level in slicer.flattened() if level.skips or level.masks]


def skipped_fill(skippers: Sequence[KeyedSlicer], key: Key) -> Any:
    """What stands in for a skipped piece in an output whose own slicer has no say in that."""
    return skippers[0].slicer._fe_fill_for(key) if skippers else 0


def is_overridden(slicer: Any, *hooks: str) -> bool:
    """Whether any of these hooks is a user's own."""
    return any(not str(getattr(getattr(slicer, hook), "__module__", "")).startswith("fe_slicing.") for hook in hooks)


def levels_in(item: Any) -> tuple[Any, ...]:
    """The slicers within a NestedSlicer or a MaskedSlicer, and none for anything else."""
    return getattr(item, "_fe_levels", ())


def with_keys(slicers: Iterable[Any], mode: str | None = None, ds_id: str | None = None) -> list[KeyedSlicer]:
    """The slicers that are on for a mode and dataset, with the keys that they name. None leaves them all on."""
    found = []
    for slicer in slicers:
        if isinstance(slicer, type):
            raise TypeError(f"Expected a Slicer, but got the class {slicer.__name__}. Call it: {slicer.__name__}(...).")
        if not hasattr(slicer, "_fe_levels"):
            raise TypeError(f"Expected a Slicer, but got {slicer!r}.")
        levels = tuple(with_keys(slicer._fe_levels, mode, ds_id))
        if (mode is not None and not is_on(slicer, mode, ds_id)) or (slicer._fe_levels and not levels):
            continue
        keyed = KeyedSlicer(slicer, tuple(slicer.slice_inputs), tuple(slicer.unslice_inputs), levels)
        if len(levels) == 1:  # That level stands for the nesting, unless that has hooks of its own, or a mask.
            level = replace(levels[0].cutting(keyed.cuts), merges=keyed.merges)
            is_needed = keyed.masks or not slicer._fe_streams() or is_overridden(slicer, "_plan", "_merger")
            keyed = replace(keyed, cuts=level.cuts, levels=(level,)) if is_needed else level
        found.append(keyed)
    return found


def for_one_key(slicer: Any, key: Key) -> KeyedSlicer:
    """Every level cuts and merges just `key`, whatever keys it was given."""
    return KeyedSlicer(slicer, (key,), (key,), tuple(for_one_key(level, key) for level in slicer._fe_levels))


def check_side_by_side(slicers: Sequence[KeyedSlicer]) -> None:
    for verb, remedy, keys in (
        ("sliced", "To cut a key twice over, use NestedSlicer.", [keyed.cuts for keyed in slicers]),
        (
            "unsliced",
            "Give each key one unslicer: `unslice` defaults to the `slice` keys.",
            [keyed.merges for keyed in slicers],
        ),
    ):
        owners: dict[Key, str] = {}
        for slicer, its_keys in zip(slicers, keys, strict=True):
            for key in its_keys:
                if key in owners:
                    raise SlicingError(f"Key {key!r} is {verb} twice, by {owners[key]} and {slicer.name}. {remedy}")
                owners[key] = slicer.name
    merging = next((slicer for slicer in slicers if slicer.merges), None)
    if merging is not None and not any(slicer.cuts for slicer in slicers):
        raise SlicingError(
            f"{merging.name} unslices {list(merging.merges)}, but nothing is sliced. Add a slicer that cuts, "
            "or give both the same mode and ds_id."
        )
