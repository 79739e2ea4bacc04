"""A slicer together with the keys that it cuts and merges in one call."""

import itertools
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
from fe_slicing.geometry._nested import cutting_levels
from fe_slicing.geometry._plan import Plan, Shape, geometry_of, input_shape, levels_of
from fe_slicing.geometry._resizing import Resizing
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.slicer._hooks import STREAMING, cut_style, is_overridden, merge_style
from fe_slicing.wrappers._registry import wrapper_of


@dataclass(eq=False)
class KeyedSlicer:
    """All that the rest of the package knows of a slicer. It is worked out once, and never changed: use `replace`.

    Attributes:
        slicer: The slicer, for its hooks.
        cuts: The keys that it cuts.
        merges: The keys that it merges.
        levels: The slicers that are nested within it, and are on.
        links: The slicers that it runs one after the other, and are on. Together they count as one level.
        mask: Stands in for the slicer's own mask, if that had to be matched to the input by name.
        reorderers: The SourceUnslicers beside it. It merges their keys, after they have reordered the results.
        declared: What the slicer declares about itself.
        cut_style: Which hook it cuts through, or None; and `merge_style`, likewise.
        takes_the_rest: Whether, in `sliced`, it merges the outputs that no slicer names.
        needs_places: Whether it is an unslicer that may ask where the pieces lie.
        cuts_by_plan: Whether it and all the levels within it cut through `_plan`.
        plans_by_shape: Whether arrays of the same shapes are sure to get the same plan.
        axis_names: The dimensions that its levels' windows are given by, until they are placed on axes.
    """

    slicer: Any
    cuts: tuple[Key, ...]
    merges: tuple[Key, ...]
    levels: tuple["KeyedSlicer", ...] = ()
    links: tuple["KeyedSlicer", ...] = ()
    mask: Any = field(default=None, repr=False)
    reorderers: tuple["KeyedSlicer", ...] = ()

    def __post_init__(self) -> None:
        slicer = self.slicer
        self.name: str = type(slicer).__name__
        self.declared: Declaration = slicer._fe_declared
        self.cut_style, self.merge_style = cut_style(slicer), merge_style(slicer)
        self.has_own_merger = is_overridden(slicer, "_merger")
        self.can_cut = self.cut_style is not None
        self.streams = self.cut_style == self.merge_style == STREAMING
        self.takes_the_rest: bool = slicer._fe_takes_the_rest or any(o.takes_the_rest for o in self.reorderers)
        self.needs_places = self.declared.needs_plan and not self.can_cut
        self.skips, self.masks = self.declared.skip is not None, self.declared.mask is not None
        self.mask_key = self.declared.mask if isinstance(self.declared.mask, Key) else None
        self.cuts_by_plan: bool = all(keyed.cut_style == STREAMING for keyed in self.flattened)
        self.plans_by_shape = self.cuts_by_plan and self.declared.plans_by_shape and not is_overridden(slicer, "_plan")
        self.takes_records: bool = bool(self.leading[-1].slicer.takes_records)
        self.axis_names: list[Hashable] = list(dict.fromkeys(n for own in self.parts for n in own.declared.names))

    @property
    def flattened(self) -> list["KeyedSlicer"]:
        """Itself and all the levels within it, outermost first."""
        return [self, *(keyed for level in self.levels for keyed in level.flattened)]

    @property
    def cutters(self) -> list["KeyedSlicer"]:
        """The levels that do the cutting, outermost first."""
        return [keyed for keyed in self.flattened if not keyed.levels]

    @property
    def parts(self) -> list["KeyedSlicer"]:
        """Itself and every slicer within it, in levels and in links."""
        return [self, *(keyed for inner in (*self.levels, *self.links) for keyed in inner.parts)]

    @property
    def leading(self) -> list["KeyedSlicer"]:
        """Like `cutters`, with each chain's first link in place of the chain. All links give results of one form."""
        return [keyed for level in self.cutters for keyed in (level.links[0].leading if level.links else [level])]

    def within(self, change: Callable[["KeyedSlicer"], "KeyedSlicer"], **fields: Any) -> "KeyedSlicer":
        """A copy with `change` applied to each level and link, and with other `fields`."""
        return replace(self, levels=tuple(map(change, self.levels)), links=tuple(map(change, self.links)), **fields)

    def cutting(self, keys: Iterable[Key]) -> "KeyedSlicer":
        """A copy in which every level that names no keys to cut takes `keys`, or the keys of the level around it."""
        cuts = self.cuts or tuple(keys)
        return self.within(lambda inner: inner.cutting(cuts), cuts=cuts)

    def cuts_any(self, present: Collection[Key]) -> bool:
        return any(key in present for key in self.cuts)

    def among(self, present: Collection[Key]) -> "KeyedSlicer":
        """The slicer without the keys that are absent, and without any level that is then left with none."""
        levels = tuple(level.among(present) for level in self.levels if level.cuts_any(present))
        cuts, links = tuple(key for key in self.cuts if key in present), tuple(own.among(present) for own in self.links)
        return replace(self, cuts=cuts, levels=levels, links=links) if self.levels or cuts != self.cuts else self

    def with_plans(self, plan: Plan) -> list[tuple["KeyedSlicer", Plan]]:
        """Each level that cuts, with its plan for the first piece. A level with its own plain hook stays whole."""
        return list(zip(self._planning(), (inner for inner, _ in levels_of(plan)), strict=True))

    def with_leading_plans(self, plan: Plan) -> list[tuple["KeyedSlicer", Plan]]:
        """Like `with_plans`, with each chain's first link in place of the chain."""
        found = []
        for level, own in self.with_plans(plan):
            links = geometry_of(own).links
            found += level.links[0].with_leading_plans(links[0]) if links else [(level, own)]
        return found

    def _planning(self) -> list["KeyedSlicer"]:
        is_whole = not self.levels or self.cut_style != STREAMING
        return [self] if is_whole else [keyed for level in self.levels for keyed in level._planning()]

    def require(self, keys: Iterable[Key], present: Collection[Key]) -> None:
        if missing := [key for key in keys if key not in present]:
            raise MissingKeyError(
                f"{self.name}: the key {missing[0]!r} is to be sliced, but the keys present are {list(present)}. "
                "Correct `slice`, or add that key."
            )

    def is_skipped(self, piece: Any) -> bool:
        refuse_under_tracing(f"{self.name}: skip", piece)
        skip: Any = self.declared.skip
        verdict = skip(nest.map_leaves(lambda leaf: Place().put(as_tensor(leaf), private=True), piece))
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
            return self.declared.mask
        if self.mask_key not in data:
            raise MissingKeyError(f"mask={self.mask_key!r}, but the keys present are {list(data)}. Add that key.")
        return checked_mask(data[self.mask_key])

    def blenders(self, plan: Plan, key: Key, with_plugins: bool) -> tuple[str | None, str | None]:
        """The names of the first level that blends results, and of the first that averages them even if integers."""
        levels = [(level.name, level.declared, its_plan) for level, its_plan in self.with_plans(plan)]
        mixing = (name for name, own, its in levels if own.blends(its) or (with_plugins and own.may_blend(its)))
        return next(mixing, None), next((name for name, own, its in levels if own.averages(its, key)), None)

    def resizing(self, plan: Plan, path: KeyPath) -> dict[int, Resizing]:
        """How an output's cells differ from the input's, by the input's axis. The outermost level to say so counts."""
        for level, (_, piece, axes) in zip(self._planning(), cutting_levels(plan, 0), strict=False):
            if found := level.declared.resizing(path):
                return {axes[at % len(piece.window)]: own for at, own in found.items()}
        return {}

    def axes_to_unflip(self, path: KeyPath, rank: int, axes: Sequence[int], shape: Shape) -> Sequence[int] | None:
        """Where flipped axes lie in a result of this shape, if a level of this nesting declares the result's layout."""
        outside_flips = itertools.takewhile(lambda level: level.declared.cut_sizes(), self.leading)
        if any(level.declared.makes_grid(path) for level in outside_flips):
            return ()  # One value for a whole window does not move with a flip.
        declared = (level.declared.moved_axes(path, rank, axes, shape) for level in reversed(self.leading))
        return next((places for places in declared if places is not None), None)

    def check_joinable(self, plan: Plan) -> None:
        for level, its_plan in self.with_plans(plan):
            for part in level.parts:
                part.declared.check_joinable(len(input_shape(its_plan)))

    def finishes(self, path: KeyPath) -> list[Callable[[Any], Any]]:
        """The `finish` of each level, in the order in which they are applied."""
        return [finish for level in reversed(self.leading) if (finish := level.declared.finish_for(path))]

    def row_scale(self, key: Key, rank: int | None = None) -> Fraction:
        """The model's own output is merged by the innermost level, so that level's scale applies."""
        return self.leading[-1].declared.row_scale(key, rank)

    def fill(self, key: Key | KeyPath, skippers: Sequence["KeyedSlicer"]) -> Any:
        """The value of an output's cells where every piece is left out."""
        level = next((level for level in self.leading if level.declared.is_tiling), self.leading[-1])
        return level.declared.resolve_fill(key, skipped_fill(skippers, key))


def checked_mask(mask: Any) -> Any:
    mask = as_tensor(mask) if isinstance(mask, list | tuple) else mask
    if not is_array(mask) and (wrapper := wrapper_of(mask)) is not None:
        wrapper.axis_names(mask)  # Raises for an xarray Dataset.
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
    masks = {level.mask_key for slicer in slicers for level in slicer.parts if level.mask_key is not None}
    return masks - {key for slicer in slicers for key in slicer.cuts}


def skipped_fill(skippers: Sequence[KeyedSlicer], key: Key | KeyPath) -> Any:
    """The fill of the first slicer that skips pieces, for an output whose own slicer has no fill."""
    return skippers[0].declared.fill_for(key) if skippers else 0


def slicers_in(item: Any) -> tuple[Any, ...]:
    """The slicers within a NestedSlicer, a MaskedSlicer or a ChainSlicer, and none for anything else."""
    declared = getattr(item, "_fe_declared", Declaration)
    return (*declared.levels, *declared.links)


def with_keys(slicers: Iterable[Any], mode: str | None = None, ds_id: str | None = None) -> list[KeyedSlicer]:
    """The slicers that are on for a mode and dataset, with the keys that they name. None leaves them all on."""
    found = []
    for slicer in slicers:
        if isinstance(slicer, type):
            raise TypeError(f"Expected a Slicer, but got the class {slicer.__name__}. Call it: {slicer.__name__}(...).")
        if not hasattr(slicer, "_fe_declared"):
            raise TypeError(f"Expected a Slicer, but got {slicer!r}.")
        inner = tuple(with_keys(slicers_in(slicer), mode, ds_id))
        if (mode is not None and not is_on(slicer, mode, ds_id)) or (slicers_in(slicer) and not inner):
            continue
        keyed = _keyed(slicer, tuple(slicer.slice_inputs), tuple(slicer.unslice_inputs), inner)
        if len(inner) == 1:  # The one level replaces the nesting, unless the nesting has its own hooks or a mask.
            level = replace(inner[0].cutting(keyed.cuts), merges=keyed.merges)
            is_needed = keyed.masks or not keyed.streams or is_overridden(slicer, "_plan", "_merger")
            keyed = replace(keyed, cuts=level.cuts, levels=(level,)) if is_needed else level
        found.append(keyed)
    return _with_reorderers(found)


def _with_reorderers(slicers: list[KeyedSlicer]) -> list[KeyedSlicer]:
    """Hand each SourceUnslicer and its keys to the first slicer that cuts, which is the one that blends them."""
    reorderers = tuple(own for own in slicers if own.declared.reorders and own.merge_style == STREAMING)
    if not reorderers or (cutter := next((own for own in slicers if own.can_cut), None)) is None:
        return slicers
    if len(cutter.cutters) > 1 or not all(own.declared.is_tiling and own.streams for own in cutter.cutters):
        raise SlicingError(
            f"{reorderers[0].name} needs a SlidingSlicer or a HaloSlicer as the first slicer beside it, but got "
            f"{cutter.name}. Put any other level into an outer sliced(...), with this function as its model."
        )
    claims = [key for own in reorderers for key in own.merges or [None]]  # None stands for all the other outputs.
    if len(set(claims)) < len(claims):
        raise SlicingError("Two SourceUnslicers would reorder the same output. Give each its own keys, or remove one.")
    merges = tuple(dict.fromkeys([*cutter.merges, *(key for own in reorderers for key in own.merges)]))

    def joined(level: KeyedSlicer) -> KeyedSlicer:
        return level.within(joined, merges=merges, reorderers=reorderers)

    return [joined(own) if own is cutter else own for own in slicers if own not in reorderers]


def for_one_key(slicer: Any, key: Key) -> KeyedSlicer:
    """The slicer, with every level cutting and merging just `key`, whatever keys it was given."""
    return _keyed(slicer, (key,), (key,), tuple(for_one_key(inner, key) for inner in slicers_in(slicer)))


def _keyed(slicer: Any, cuts: tuple[Key, ...], merges: tuple[Key, ...], inner: tuple[KeyedSlicer, ...]) -> KeyedSlicer:
    """`inner` are a chain's links, or else levels. A chain with just one slicer on is a nesting of one level."""
    is_chain = slicer._fe_declared.links and len(inner) > 1
    return KeyedSlicer(slicer, cuts, merges, () if is_chain else inner, inner if is_chain else ())


def check_side_by_side(slicers: Sequence[KeyedSlicer]) -> None:
    for field_name, verb, remedy in (
        ("cuts", "sliced", "To cut a key twice over, use NestedSlicer."),
        ("merges", "unsliced", "Give each key one unslicer: `unslice` defaults to the `slice` keys."),
    ):
        owners: dict[Key, str] = {}
        for slicer in slicers:
            for key in getattr(slicer, field_name):
                if key in owners:
                    raise SlicingError(f"Key {key!r} is {verb} twice, by {owners[key]} and {slicer.name}. {remedy}")
                owners[key] = slicer.name
    merging = next((slicer for slicer in slicers if slicer.merges), None)
    if merging is not None and not any(slicer.cuts for slicer in slicers):
        raise SlicingError(
            f"{merging.name} unslices {list(merging.merges)}, but nothing is sliced. Add a slicer that cuts, "
            "or give both the same mode and ds_id."
        )
