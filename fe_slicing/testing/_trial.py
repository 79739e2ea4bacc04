"""Cutting and merging one array as the engine does, with each step under the checker's control."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._functions import to_number, to_tensor
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import find
from fe_slicing.backend._rows import join
from fe_slicing.config._arguments import Key
from fe_slicing.geometry._piece import Piece
from fe_slicing.geometry._plan import Plan, for_shape
from fe_slicing.geometry._reader import Data, Reader, ReadOptions
from fe_slicing.merge._base import MergeContext, Merger, in_run, inside
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer import _plain as plain
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.testing._rules import as_array

READING = ReadOptions(gradients=False, skips=False, seed=lambda: (0,))  # The fixed seed makes a random plan repeatable.
Feed = Callable[[Merger, Sequence[int], Sequence[Any]], None]  # A way in which the engine hands results to a merger.


def one_by_one(merger: Merger, indices: Sequence[int], values: Sequence[Any], overwrites: bool = False) -> None:
    """Add the results singly. With `overwrites`, zero each one afterwards, like a model that reuses its buffer."""
    for index, value in zip(indices, values, strict=True):
        merger.add(index, value)
        if overwrites:
            _wipe(value)


def in_groups(
    merger: Merger, indices: Sequence[int], values: Sequence[Any], size: int, stacks: bool, overwrites: bool = False
) -> None:
    """Add the results in groups of up to `size` with the same shape, stacked or concatenated."""
    runs = itertools.groupby(range(len(values)), lambda position: (position // size, shape_of(values[position])))
    for (_, shape), run in runs:
        own, alike = zip(*((indices[position], values[position]) for position in run), strict=True)
        if find(alike[0]) is None:
            one_by_one(merger, own, alike, overwrites)
            continue
        rows = None if stacks or not shape else shape[0]
        merger.add_group(own, joined := join(alike, 0, rows is None), rows)
        if overwrites:
            _wipe(joined)


def _wipe(value: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = np.zeros((), value.dtype)
    elif isinstance(find(value), InPlaceBackend) and shape_of(value):
        value[...] = 0


class _Variants(Plan):
    """A stand-in plan for a slicer that only merges: three pieces, each of which covers the whole example."""

    def __len__(self) -> int:
        return 3

    def window(self, index: int) -> tuple[slice, ...]:
        return ()


class Cut(NamedTuple):
    """One array, cut.

    Attributes:
        slicer: The copy of the slicer that cut the array. The same copy must merge it.
        batch: The array, in the trial's framework.
        plan: None for a slicer that only merges.
        indices: The pieces that the slicer's masks keep.
        pieces: Those pieces, as NumPy.
    """

    slicer: Slicer
    batch: Any
    plan: Plan | None
    indices: list[int]
    pieces: list[np.ndarray]


@dataclass(frozen=True)
class Trial:
    """One slicer in one framework. `others` are the other keys that its plan reads."""

    slicer: Slicer
    example: np.ndarray
    others: Data
    backend: str

    @property
    def key(self) -> Key:
        return next(iter(self.slicer.unslice_inputs or self.slicer.slice_inputs), 0)

    @property
    def cuts(self) -> bool:
        return hooks.cut_style(self.slicer) is not None

    @property
    def merges(self) -> bool:
        return hooks.merge_style(self.slicer) is not None

    @property
    def streams(self) -> bool:
        """Whether the slicer uses only the streaming hooks, at every level."""
        levels = for_one_key(self.slicer, self.key).flattened
        return all({level.cut_style, level.merge_style} <= {None, hooks.STREAMING} for level in levels)

    @property
    def has_levels(self) -> bool:
        return bool(for_one_key(self.slicer, self.key).levels)

    def fresh(self) -> Slicer:
        return copy.deepcopy(self.slicer)

    def tensor(self, array: np.ndarray) -> Any:
        return to_tensor(array.copy(), self.backend)

    def batch_of(self, array: Any) -> dict[Key, Any]:
        return {self.key: array, **dict.fromkeys(self.slicer.slice_inputs, array), **self.others}

    def reader(self, slicer: Slicer, batch: Any) -> Reader:
        return plain.open_reader(for_one_key(slicer, self.key), self.batch_of(batch), READING)

    def cut(self, slicer: Slicer | None = None, array: np.ndarray | None = None) -> Cut:
        """Cut `array` with `slicer`. The defaults are the example and a fresh copy of the slicer."""
        slicer, array = self.fresh() if slicer is None else slicer, self.example if array is None else array
        batch, plan = self.tensor(array), None
        if self.cuts:
            reader = self.reader(slicer, batch)
            plan, found = reader.plan, {index: data[self.key] for index, data, _ in reader.pieces()}
        else:
            found = {shift: self.tensor(np.roll(array, shift)) for shift in range(3)}
        return Cut(slicer, batch, plan, list(found), [to_number(piece).copy() for piece in found.values()])

    def results(self, cut: Cut, marks: bool = True) -> list[Any]:
        """The pieces as a model's results.

        With `marks`, 0, 1 or 2 is added to each piece, so that overlapping results disagree and wrong blending shows.
        """
        if not marks or cut.pieces[0].dtype.kind not in "iufc":
            return list(map(self.tensor, cut.pieces))
        pairs = zip(cut.indices, cut.pieces, strict=True)
        return [self.tensor(np.asarray(piece + piece.dtype.type(index % 3))) for index, piece in pairs]

    def merger(self, cut: Cut, is_nested: bool = False, **options: Any) -> Merger:
        """`options` go to the MergeContext."""
        first_plan = cut.plan or for_shape(_Variants(), tuple(cut.batch.shape))
        context = in_run(MergeContext(key=self.key, count=len(first_plan), **options), first_plan)
        context = inside(context, _moved) if is_nested else context
        return plain.make_merger(for_one_key(cut.slicer, self.key), cut.plan, context)

    def merged(self, cut: Cut, values: Sequence[Any], feed: Feed = one_by_one, **options: Any) -> Any:
        feed(merger := self.merger(cut, **options), cut.indices, values)
        return merger.result()

    def round_trip(self, cut: Cut, **options: Any) -> np.ndarray:
        return as_array(self.merged(cut, self.results(cut, marks=False), **options))

    def outcome(self, cut: Cut, **options: Any) -> list[np.ndarray]:
        """A list of the pieces, followed by the merge of their `results`, all as NumPy."""
        if not self.merges:
            return cut.pieces
        return [*cut.pieces, as_array(self.merged(cut, self.results(cut), **options))]


def _moved(piece: Piece) -> Piece:
    """Shift a piece by one cell on each axis, as if the example were an outer piece of a larger input."""
    window, core = (
        tuple(slice(part.start + 1, part.stop + 1, part.step) for part in parts) for parts in (piece.window, piece.core)
    )
    return Piece(piece.index, piece.axes, window, tuple(start + 1 for start in piece.origin), core)
