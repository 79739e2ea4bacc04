"""The merger of instance ids."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import to_number, to_tensor
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.objects._flips import agreed_ids, flipped_in
from fe_slicing.merge.objects._graphs import meeting
from fe_slicing.merge.objects._ids import NOWHERE, final_ids, ids_at_ends, pruned
from fe_slicing.merge.objects._layout import fits, layout_of
from fe_slicing.merge.objects._masks import refuse_mask, sign_of
from fe_slicing.merge.objects._pairing import Box, Seen, common, counted_from, matches
from fe_slicing.merge.objects._planes import counts_of
from fe_slicing.merge.objects._runs import compacted, contacts, renamed, run_starts, strips
from fe_slicing.merge.objects._seams import axis_without_overlap, is_empty, refuse_chain, windows_of, wrapping_axes

_EMPTY: dict[str, np.ndarray] = {
    **dict.fromkeys(("pieces", "cells", "samples"), np.zeros(0, np.int64)),
    **dict.fromkeys(("ran", "matches", "contacts", "exits"), np.zeros((0, 2), np.int64)),
    "strengths": np.zeros(0, np.float32),
    "signs": np.zeros(0, np.uint8),
}


class InstanceMerger(Merger):
    """Writes each core with ids of its own, and notes which of them match. A piece is kept until its last neighbour.

    Args:
        context: The key's context.
        threshold: As in InstanceUnslicer; and likewise `batch_axes` and `check`.
        resized: The same context in the output's cells, if the model is declared to scale or crop.
        cropped: The axes on which the model crops. Results do not overlap there, so ids are matched where they touch.

    Attributes:
        context: Whichever of the two contexts the first ids fit.
    """

    fills_block = renumbers = True

    def __init__(
        self,
        context: MergeContext,
        threshold: float,
        batch_axes: Sequence[int] | None,
        check: bool,
        resized: MergeContext | None,
        cropped: Sequence[int],
    ) -> None:
        self._resized, self._cropped = resized, cropped
        self._views: list[tuple[Piece, np.ndarray]] = []  # One piece's ids, and those of its flips.
        self.context, self._threshold, self._batch_axes, self._check = context, threshold, batch_axes, check
        self._columns = {name: [column] for name, column in _EMPTY.items()}
        self._held: dict[int, dict[int, Seen]] = {}  # By index and sample.
        self._table: dict[str, np.ndarray] = {}
        self._rows, self._like = 0, None

    def _start(self, index: int, value: Any) -> None:
        context, ids = self.context, to_number(value)
        if not isinstance(ids, np.ndarray) or not ids.ndim or ids.dtype.kind in "bcOSU":
            came = f"{ids.dtype} of shape {ids.shape}" if hasattr(ids, "dtype") else type(ids).__name__
            raise SlicingError(
                f"expected an array of ids, but got {came}. Return just the ids, such as scipy.ndimage.label(mask)[0]; "
                "for a dict, name their key in `unslice`."
            )
        refuse_chain(context, "ids")
        axes = context.piece(index).axes
        if self._resized is not None and not fits(ids.shape, context.piece_shape(index), axes):
            context = self.context = self._resized
        else:
            self._cropped = ()
        planes = self._plane_axes(windows := windows_of(context), axes)
        self._layout = layout = layout_of(ids.shape, context.piece_shape(index), axes, context.shape, self._batch_axes)
        self.out_axes, self._like = layout.cut, value
        spatial = [axis for axis, at in layout.cut.items() if at not in layout.batch]
        self._stack = next((axis for axis in planes if axis in spatial), None)
        if (axis := axis_without_overlap(context, windows, {*spatial} - {*self._cropped, self._stack})) is not None:
            raise SlicingError(
                f"the pieces do not overlap on axis {axis}, so their ids cannot be matched. Give the slicer an overlap "
                "or a halo there; or, if that axis holds independent samples, name it in batch_axes."
            )
        self._wrapping = wrapping_axes(context, spatial)
        windows[1][:, self._cropped] += 1  # Results that touch are neighbours too.
        is_upright = [not flipped_in(context.piece(other)) for other in context.indices]
        self._find_neighbours(np.array(context.indices)[is_upright], *windows[:, is_upright][:, :, list(axes) or [0]])
        self._has_flips = not all(is_upright)
        self._block = self._box(context.block)
        dtype = ids.dtype if ids.dtype.kind in "iu" and ids.dtype.itemsize >= 4 else np.dtype(np.int32)
        self._ids = np.zeros([part.stop - part.start for part in self._block], dtype)

    def _plane_axes(self, windows: np.ndarray, axes: Sequence[int]) -> list[int]:
        """The input's axes along which the model gets one plane at a time."""
        is_thin = (windows[1] - windows[0] <= 1).all(0)
        found = [at for at in axes if is_thin[at] and self.context.shape[at] > 1 and at not in self._cropped]
        if found and self._batch_axes is None:
            raise SlicingError(
                f"the pieces do not overlap on axis {found[0]}, which may be a stack of planes or a batch. To join the "
                "ids of neighbouring planes, pass batch_axes=(). If an axis holds independent samples, name it, as in "
                "batch_axes=0."
            )
        return found

    def _find_neighbours(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self._earlier: dict[int, list[int]] = defaultdict(list)
        self._last_use: dict[int, int] = {}
        for one, other in indices[np.array(meeting(starts, stops, np.zeros(len(starts), int)))].T.tolist():
            self._earlier[other].append(one)
            self._last_use[one] = max(other, self._last_use.get(one, other))

    def _box(self, window: Sequence[slice]) -> Box:
        """Cells of the input, as cells of the merged ids."""
        own = {at: window[axis] for axis, at in self._layout.cut.items()}
        return tuple(own.get(at, slice(0, length)) for at, length in enumerate(self._layout.shape))

    def all_skipped(self, index: int, sample: Any) -> None:
        self._start(index, sample)

    def add(self, index: int, value: Any) -> None:
        if self._like is None:
            self._start(index, value)
        piece, ids = self.context.piece(index), to_number(value)
        if not self._has_flips:
            return self._add_piece(piece, ids)
        if not (flipped := flipped_in(piece)):
            self._add_views()
        elif not self._views or not self._is_flip_of(self._views[0][0], piece):
            raise SlicingError(
                "the flips are outside the windows, so each flip's ids come from other pieces. Swap the levels, as in "
                "NestedSlicer(HaloSlicer(...), FlipSlicer(...))."
            )
        unflipped = np.flip(self._on_all_axes(piece, ids), tuple(self._layout.cut[axis] for axis in flipped))
        return self._views.append((piece, unflipped))

    def _is_flip_of(self, upright: Piece, piece: Piece) -> bool:
        """Whether both hold the same cells, with the same padding. An outer flip moves the padding to the other end."""
        lengths = self.context.piece_shape(piece.index)
        is_aligned = all(piece.origin[at] == upright.origin[at] + lengths[at] - 1 for at in flipped_in(piece))
        return is_aligned and piece.window == upright.window

    def _add_views(self) -> None:
        """Add the ids that the flips of the latest piece agree on."""
        if self._views:
            views, self._views = self._views, []
            self._add_piece(views[0][0], agreed_ids([ids for _, ids in views], self._layout.batch))

    def _add_piece(self, piece: Piece, values: np.ndarray) -> None:
        index, digest = piece.index, 0
        held = self._held[index] = {}
        for sample, ids, window, corner in () if is_empty(piece) else self._by_sample(piece, values):
            if seen := self._record_ids(
                index, sample, ids[counted_from(window, corner)], window, self._box(piece.core)
            ):
                held[sample], digest = seen, zlib.crc32(self._columns["cells"][-1].astype("<i8").tobytes(), digest)
                for earlier in self._earlier[index]:
                    if other := self._held.get(earlier, {}).get(sample):
                        self._match(other, seen)
                if self._wrapping:
                    self._note_exits(index, seen, ids, corner)
        self._columns["ran"].append(np.array([[index, digest]]))
        for done in [n for n in (index, *self._earlier.pop(index, ())) if self._last_use.get(n, n) <= index]:
            self._held.pop(done, None)

    def _by_sample(self, piece: Piece, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Box, list[int]]]:
        """For each sample: its number, the piece's ids, the box of its real cells, and where the ids begin."""
        layout, ids, window = self._layout, self._on_all_axes(piece, ids), self._box(piece.window)
        origin = {at: piece.origin[axis] for axis, at in layout.cut.items()}
        corner = [origin.get(at, 0) for at in range(ids.ndim)]
        for position in itertools.product(*(range(window[at].start, window[at].stop) for at in layout.batch)):
            one = {at: slice(n, n + 1) for at, n in zip(layout.batch, position, strict=True)}
            sample = int(np.ravel_multi_index(position, [layout.shape[at] for at in layout.batch])) if one else 0
            yield sample, ids, tuple(one.get(at, part) for at, part in enumerate(window)), corner

    def _on_all_axes(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        """The ids, checked, and reshaped to the rank of the merged ids."""
        if any(piece.window[at].step not in (None, 1) for at in piece.axes):
            raise SlicingError(f"piece {piece.index} is strided, at {piece.window}. Ids need windows without gaps.")
        expected = self._layout.piece_shape(self.context.piece_shape(piece.index))
        if [n for n in ids.shape if n != 1] != [n for n in expected if n != 1]:
            raise SlicingError(
                f"expected ids of shape {expected} for piece {piece.index}, but got {ids.shape}. Return an id for each "
                "of the piece's cells."
            )
        return ids.reshape(expected)

    def _note_exits(self, index: int, seen: Seen, ids: np.ndarray, corner: Sequence[int]) -> None:
        """Note where the objects of `seen` go on into wrapped padding. `ids` are the model's, and begin at `corner`."""
        wraps = {self._layout.cut[axis]: own for axis, own in self.context.wrapped(index, self._wrapping).items()}
        held = [wraps.get(at, range(part.start, part.stop)) for at, part in enumerate(seen.window)]
        padded = ids[counted_from(tuple(slice(own.start, own.stop) for own in held), corner)]
        values, cells = ids_at_ends(padded, held, self._layout.shape, wraps, beyond=1)
        if len(values):
            numbers = renamed(values, ids[counted_from(seen.window, corner)], seen.ids).astype(np.int64)
            self._columns["exits"].append(np.stack([numbers + seen.first_row - 1, cells], 1)[numbers > 0])

    def _record_ids(self, index: int, sample: int, ids: np.ndarray, window: Box, core: Box) -> Seen | None:
        """Give one sample's ids their rows in the table, and write the core. None if there is only background."""
        compact, firsts = compacted(ids)
        if not (count := len(firsts)):
            return None
        seen, columns = Seen(compact, window, core, self._rows, np.zeros(count + 1, bool)), self._columns
        self._rows += count
        columns["signs"].append(np.full(count, sign_of(ids, count), np.uint8))
        columns["pieces"].append(np.full(count, index))
        columns["cells"].append(self._in_whole(firsts, window))
        columns["samples"].append(np.full(count, sample))
        if self._rows > np.iinfo(self._ids.dtype).max:
            self._ids = self._ids.astype(np.int64)
        if (owned := common(core, window)) and (written := common(owned, self._block)):
            numbers = np.append(0, np.arange(seen.first_row, self._rows) + 1).astype(self._ids.dtype)
            self._ids[counted_from(written, [part.start for part in self._block])] = numbers.take(seen.within(written))
        if owned and self._threshold:
            seen.in_core[(flat := seen.within(owned).ravel())[run_starts(flat)]] = True
        if owned and self._threshold and count > 1 and self._is_ours(owned):
            to_next_core = tuple(slice(part.start, part.stop + 1) for part in owned)
            columns["contacts"].append(contacts(seen.within(to_next_core)) + seen.first_row - 1)
        return seen

    def _is_ours(self, box: Box) -> bool:
        """Several blocks may see this box. Only the block that has its first cell records its matches and contacts."""
        return all(own.start <= part.start < own.stop for part, own in zip(box, self._block, strict=True))

    def _in_whole(self, cells: np.ndarray, box: Box) -> np.ndarray:
        """Flat indices into a box, as flat indices into the whole result."""
        inner = np.unravel_index(cells, [part.stop - part.start for part in box])
        return np.ravel_multi_index([at + part.start for at, part in zip(inner, box, strict=True)], self._layout.shape)

    def _match(self, one: Seen, other: Seen) -> None:
        # Cropped results only touch. So move the earlier one by a cell, to compare the cells on both sides of the seam.
        for at in (self._layout.cut[axis] for axis in self._cropped):
            if (part := one.window[at]).stop == other.window[at].start:
                moved = slice(part.start + 1, part.stop + 1)
                one = one._replace(window=(*one.window[:at], moved, *one.window[at + 1 :]))
                break
        if (both := common(one.window, other.window)) is None or not self._is_ours(both):
            return
        rows, strengths = matches(one, other, both, self._threshold)
        if len(rows):
            self._columns["matches"].append(rows)
            self._columns["strengths"].append(strengths)

    def table(self) -> dict[str, np.ndarray]:
        return self._table

    def renumber(self, tables: Sequence[Mapping[str, np.ndarray]]) -> Sequence[np.ndarray]:
        lookups, is_alike = final_ids(tables, self._threshold)
        if self._check and not is_alike:
            raise SlicingError(
                "the model found other objects in a piece when it ran again for the next block, so objects on the "
                "blocks' borders may be split. Make the model deterministic, and resume a job with the model that "
                "began it. To accept such splits, pass check=False."
            )
        if self._check:
            refuse_mask(tables, lookups)
        return lookups

    def result(self) -> Any:
        self._add_views()
        self._held.clear()
        firsts = np.full(self._rows + 1, NOWHERE)
        for start, strip in strips(self._ids):
            starts = run_starts(strip)
            np.minimum.at(firsts, strip[starts], start + starts)
        is_shown = firsts != NOWHERE
        firsts[is_shown] = self._in_whole(firsts[is_shown], self._block)
        table = {name: np.concatenate(self._columns.pop(name)) for name in _EMPTY} | {"firsts": firsts[1:]}
        shape, held = self._layout.shape, [range(part.start, part.stop) for part in self._block]
        ids, cells = ids_at_ends(self._ids, held, shape, [self._layout.cut[axis] for axis in self._wrapping], beyond=0)
        self._table, lookup = pruned(table | {"ends": np.stack([ids.astype(np.int64) - 1, cells], 1)})
        if self._stack is not None:
            self._look_up(lookup)
            self._table |= counts_of(self._ids, self._block, shape, self._layout.cut[self._stack])
            lookup = np.arange(len(self._table["pieces"]) + 1)
        is_whole = self._ids.shape == shape  # There is no other block.
        self._look_up(self.renumber([self._table])[0][lookup] if is_whole else lookup)
        return to_tensor(self._ids, self._like)

    def _look_up(self, lookup: np.ndarray) -> None:
        lookup = lookup.astype(self._ids.dtype)
        for _, strip in strips(self._ids):
            strip[:] = lookup.take(strip)
