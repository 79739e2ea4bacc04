"""The first step of every call: `resolve` works out what the slicers mean for this data, as a frozen Job."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import Place, is_lazy, is_tensor_like
from fe_slicing.config._arguments import Key
from fe_slicing.engine._masking import kept_pieces
from fe_slicing.engine._nodata import NoData, declarations_in
from fe_slicing.engine._pairing import refuse_drift
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._options import ByKey
from fe_slicing.slicer._plain import open_reader
from fe_slicing.slicer._unwrapping import unwrapped
from fe_slicing.sources._locations import pinned
from fe_slicing.sources._missing import refusing_holes


@dataclass(frozen=True, eq=False)
class Job:
    """What is to be cut, and how. It holds no results, and nothing about how far the work has come.

    Attributes:
        slicers: All that are on, unslicers too.
        given: The data as it came.
        data: The same, with the cut arrays bare of metadata and with absolute paths.
        cutters: The slicers that cut, with windows by position and without any level that has nothing to cut.
        numbers: For each slicer in `slicers` that cuts, its place among `cutters`.
        plans: One for each cutter. Side by side, pieces of the same index go into the same call.
        readers: One for each cutter.
        skippers: The levels that leave pieces out, by `skip` or by a mask.
        kept: For each piece, whether the masks keep it; or None if there is no mask.
        lazy_keys: The cut keys that hold a lazy array.
        reading: How pieces are read.
        join: "concat", "stack", or None to stack just the pieces that have lost axis 0.
        origin: The key under which the model gets its pieces' origins.
        nodata: What becomes of cells with no data, if an input may have any.
        memo: If later calls will reuse these plans, a dict for what else follows from the plans and shapes alone.
        carries: Whether the model's state is carried from piece to piece.
        offset: For a part of a stream, the stream's axis and the number of cells that came before the part.
    """

    slicers: Sequence[KeyedSlicer]
    given: Data
    data: Data
    cutters: Sequence[KeyedSlicer]
    numbers: dict[KeyedSlicer, int]
    plans: Sequence[Plan]
    readers: Sequence[Any]
    skippers: Sequence[KeyedSlicer]
    kept: np.ndarray | None
    lazy_keys: Sequence[Key]
    reading: ReadOptions
    join: str | None
    origin: str | None
    nodata: NoData | None = None
    memo: dict[Any, Any] | None = None
    carries: bool = False
    offset: tuple[int, int] = (0, 0)

    @property
    def ordered_by(self) -> str | None:
        """The name of whatever makes each piece's result depend on the piece before it, if anything does."""
        return "carry" if self.carries else next((o.name for own in self.cutters for o in own.reorderers), None)

    @property
    def may_skip(self) -> bool:
        """Whether `skip`, a mask or cells with no data may keep a piece from the model."""
        return bool(self.skippers) or self.nodata is not None

    @property
    def skips_by_value(self) -> bool:
        """Whether a piece has to be read to know if it runs."""
        return self.nodata is not None or any(level.skips for level in self.skippers)

    @cached_property
    def cut_by(self) -> dict[Key, Any]:
        """The reader of each cut key."""
        return {key: reader for reader in self.readers for key in reader.data}

    @cached_property
    def first_key(self) -> Key:
        return next(iter(self.cut_by))

    @cached_property
    def count(self) -> int:
        """How many pieces are read. If the masks keep none, one runs anyway to show the outputs' shapes."""
        return len(self.plans[0]) if self.kept is None else max(1, int(self.kept.sum()))

    @cached_property
    def place(self) -> Place:
        """Where the first cut input is."""
        return Place.of(next(filter(is_tensor_like, nest.leaves(self.data[self.first_key])), None))

    @cached_property
    def stacks(self) -> dict[Key, bool]:
        """For each cut key, whether its pieces are joined on a new axis."""
        if self.join is not None:
            return dict.fromkeys(self.cut_by, self.join == "stack")
        return {key: reader.loses_first_axis(key) for key, reader in self.cut_by.items()}

    def unmasked(self, indices: Sequence[int]) -> Sequence[int]:
        """Those of these pieces that the masks keep."""
        if self.kept is None:
            return indices
        if isinstance(indices, range):
            return (indices.start + np.flatnonzero(self.kept[indices.start : indices.stop])).tolist()
        return list(itertools.compress(indices, self.kept[list(indices)]))

    def reopened(self, data: Data, reading: ReadOptions) -> "Job":
        """The same job with new readers, on stand-ins for its arrays. A plain hook has cut already, and is kept."""
        readers = [
            open_reader(cutter, data, reading, self.plans[number]) if cutter.cuts_by_plan else self.readers[number]
            for number, cutter in enumerate(self.cutters)
        ]
        return replace(self, data=data, readers=readers, reading=reading)

    def with_data(self, data: Data, reading: ReadOptions) -> "Job":
        """The job for other arrays of the same types and shapes, if its plans follow from those alone."""
        job = replace(self, given=data).reopened(data, reading)
        for slicer in job.numbers:
            slicer.slicer.minibatch_size = job.count
        return job


def cut_keys(slicers: Sequence[KeyedSlicer], data: Data) -> list[Key]:
    return [key for slicer in slicers for key in slicer.cuts if key in data]


def resolve(
    slicers: Sequence[KeyedSlicer],
    given: Data,
    reading: ReadOptions,
    join: str | None = None,
    origin: str | None = None,
    nodata: ByKey | None = None,
) -> Job:
    """Take the metadata off, plan, apply the masks, and refuse what cannot work. At least one slicer must cut.

    `nodata` is that argument of `sliced`. A caller that gives None has cells with no data refused.
    """
    cutting = [slicer for slicer in slicers if slicer.cuts_any(given)]
    declared = given
    given, missing = (given, {}) if nodata is None else declarations_in(cutting, given, nodata)
    cutters, data = unwrapped([slicer.among(given) for slicer in cutting], given)
    holes = None
    if missing:
        holes, data = NoData.of(missing, slicers, declared, data)
        reading = replace(reading, bound_for=None, for_skip=holes.filled_in)  # The pieces are looked at on the host.
    lazy_keys = [key for key in cut_keys(cutters, data) if any(map(is_lazy, nest.leaves(data[key])))]
    if lazy_keys:
        data = {**data, **{key: nest.map_leaves(pinned, data[key]) for key in lazy_keys}}
        data |= {key: nest.map_leaves(refusing_holes, data[key]) for key in lazy_keys if key not in missing}
    skippers = [level for cutter in cutters for level in cutter.parts if level.skips or level.masks]
    if is_masked := bool(skippers) and any(level.masks for level in skippers):
        reading = replace(reading, bound_for=None)  # What is sent ahead to a device would hold the pieces left out.
    _check_turns(slicers, origin)
    readers = [open_reader(cutter, data, reading) for cutter in cutters]
    plans = [reader.plan for reader in readers]
    if len(readers) > 1:
        _check_side_by_side(cutters, readers)
    for cutter, plan in zip(cutters, plans, strict=True) if skippers else ():
        _check_skippers(cutter.with_plans(plan), [level for level in skippers if level.skips])
    kept = kept_pieces(cutters, plans, data) if is_masked and reading.masks else None
    numbers = dict(zip(cutting, itertools.count()))
    cut = cutters, numbers, plans, readers, skippers, kept, lazy_keys
    job = Job(slicers, given, data, *cut, reading, join, origin, holes)
    for slicer in cutting:
        slicer.slicer.minibatch_size = job.count
    return job


def _check_side_by_side(cutters: Sequence[KeyedSlicer], readers: Sequence[Any]) -> None:
    if len({reader.count for reader in readers}) > 1:
        made = ", ".join(f"{reader.name} cuts {list(reader.data)} into {reader.count}" for reader in readers)
        raise SlicingError(
            f"Slicers in one list run side by side and must make equal numbers of pieces, but {made}. "
            "Adjust their sizes, or use NestedSlicer to run one inside the other."
        )
    for (one, reader), (other, theirs) in itertools.combinations(zip(cutters, readers, strict=True), 2):
        refuse_drift(one, reader.plan, other, theirs.plan)


def _check_skippers(levels: Sequence[tuple[KeyedSlicer, Plan]], skippers: Sequence[KeyedSlicer]) -> None:
    for level, plan in levels[:-1]:
        skippers = [other for other in skippers if all(other.slicer is not part.slicer for part in level.parts)]
        if skippers and level.declared.blends(plan):
            raise SlicingError(
                f"NestedSlicer: {skippers[0].name} skips inner pieces, and the outer {level.name} would blend their "
                "fill into cells that were computed. Give skip to the outer level, or swap the levels."
            )
        if skippers and level.declared.may_blend(plan):
            raise SlicingError(
                f"NestedSlicer: {skippers[0].name} skips inner pieces, and the outer {level.name} has pieces that "
                "overlap, so its merger would get their fill beside cells that were computed. Give skip to the outer "
                "level, or swap the levels. If that merger tells the fill apart, put the inner slicer in a `sliced` of "
                "its own."
            )


def _check_turns(slicers: Sequence[KeyedSlicer], origin: str | None) -> None:
    """Refuse whatever would go by the place of a turned piece's cells."""
    for slicer in (slicer for slicer in slicers if any(part.declared.turns for part in slicer.parts)):
        outers = (level for part in slicer.parts for level in part.cutters[:-1])
        if any(part.declared.turns for level in outers for part in level.parts):
            raise SlicingError(
                "NestedSlicer: no slicer can cut inside a FlipSlicer with turns. Put the turns innermost, as in "
                "NestedSlicer(windows, FlipSlicer(..., turns=True))."
            )
        if needs := next((own.name for own in slicers if own.needs_places), origin and f"origin={origin!r}"):
            raise SlicingError(f"{needs} can follow flips, but not quarter turns. Leave turns out of the FlipSlicer.")
