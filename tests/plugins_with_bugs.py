"""Correct plugins, and subclasses of them with one realistic bug each. They use public names only."""

import dataclasses
import itertools
import types

import numpy as np

import fe_slicing as fs
from tests.slicer.public_windows import Listed, spread


def within(context, piece):
    """Where a piece's cells lie in its result, and in the block."""
    source, target = [], []
    for window, origin, block in zip(piece.window, piece.origin, context.block, strict=True):
        start = max(window.start, block.start)
        stop = max(start, min(window.stop, block.stop))
        source.append(slice(start - origin, stop - origin))
        target.append(slice(start - block.start, stop - block.start))
    return tuple(source), tuple(target)


class Mean(fs.Merger):
    """The mean of the pieces in each cell, for a slicer or an unslicer."""

    fills_block = True

    def __init__(self, context):
        self.context, self.shape = context, [part.stop - part.start for part in context.block]
        self.total, self.counts = np.zeros(self.shape), np.zeros(self.shape)

    def piece(self, index):
        return (self.context.plan or self.context).piece(index)

    def places(self, index):
        return within(self.context, self.piece(index))

    def add(self, index, value):
        source, target = self.places(index)
        self.total[target] += value[source]
        self.counts[target] += 1

    def all_skipped(self, index, sample):
        pass

    def result(self):
        return np.where(self.counts > 0, self.total / np.maximum(self.counts, 1), self.context.fill)


class Unslicer(fs.Slicer):
    def __init__(self, merger, **keys):
        super().__init__(**keys)
        self.merger = merger

    def _merger(self, context):
        return self.merger(context)


class Windows(Unslicer):
    def _plan(self, context):
        return Listed(spread(context.shape, [min(length, 3) for length in context.shape]))


# Correct, though unusual.


class Careless(Mean):
    """It does not expect pieces to be skipped."""

    all_skipped = fs.Merger.all_skipped

    def result(self):
        return self.total / self.counts


class Coverage(Mean):
    def result(self):
        return self.counts


class TwoMaps(Mean):
    def result(self):
        self.out_axes = {axis: axis + 1 for axis in range(len(self.shape))}
        return np.stack([super().result(), self.counts])


class Softmax(Mean):
    def result(self):
        return (scores := np.exp(super().result())) / scores.sum(-1, keepdims=True)


class ArgmaxOfFirst(Mean):
    def result(self):
        self.out_axes = {axis: axis - 1 for axis in range(1, len(self.shape))}
        return super().result().argmax(0)


class Summary(Mean):
    fills_block = False

    def result(self):
        return {"mean": super().result(), "most": int(self.counts.max())}


class FirstAxisOnly(fs.Merger):
    fills_block = True

    def __init__(self, context):
        self.context, self.rows = context, context.block[0]
        self.highest = np.full((self.rows.stop - self.rows.start, *context.shape[1:]), -np.inf)

    def add(self, index, value):
        piece = self.context.piece(index)
        if set(piece.axes) - {0}:
            raise fs.SlicingError("Cut only axis 0.")
        (source, *_), (target, *_) = within(self.context, piece)
        self.highest[target] = np.maximum(self.highest[target], value[source])

    def result(self):
        return self.highest


class Cores(Mean):
    def places(self, index):
        piece = self.piece(index)
        return within(self.context, dataclasses.replace(piece, window=piece.core))


class Serials(Mean):
    """An id for each cell that is above 0."""

    renumbers = True

    def result(self):
        self.count = (marks := self.total > 0).sum()
        return marks.cumsum().reshape(marks.shape) * marks

    def table(self):
        return {"count": np.array([self.count])}

    def renumber(self, tables):
        stops = np.cumsum([table["count"][0] for table in tables])
        return [np.r_[0, start + 1 : stop + 1] for start, stop in itertools.pairwise([0, *stops])]


class Borrows(Mean):
    borrows = True

    def add_group(self, indices, values, rows):
        for index, value in zip(indices, values if rows is None else np.split(values, len(indices)), strict=True):
            self.add(index, value)


# Bugs in blocks.


class BlockStartsAtZero(Mean):
    def places(self, index):
        source, target = super().places(index)
        return source, tuple(slice(0, part.stop - part.start) for part in target) if self.is_moved else target

    @property
    def is_moved(self):
        return any(part.start for part in self.context.block)


class CropsOnlyThePiecesEnd(Mean):
    def places(self, index):
        source, target = super().places(index)
        pairs = zip(source, self.piece(index).window, self.piece(index).origin, strict=True)
        return tuple(slice(w.start - o, w.start - o + s.stop - s.start) for s, w, o in pairs), target


class ForgetsTheLastAxisOffset(Mean):
    def places(self, index):
        block = (*self.context.block[:-1], slice(0, self.shape[-1]))
        return within(types.SimpleNamespace(block=block), self.piece(index))


class ReturnsTheWhole(Mean):
    def __init__(self, context):
        super().__init__(context)
        self.total, self.counts = np.zeros((2, *context.shape))

    def places(self, index):
        return tuple(slice(0, part.stop - part.start) for part in self.piece(index).window), self.piece(index).window


class DropsPiecesThatStartOutside(Mean):
    def add(self, index, value):
        if all(w.start >= b.start for w, b in zip(self.piece(index).window, self.context.block, strict=True)):
            super().add(index, value)


class CountsItsOwnIndices(Mean):
    seen = 0

    def add(self, index, value):
        source, target = self.places(self.seen)
        self.total[target] += np.resize(value, self.total[target].shape) if index != self.seen else value[source]
        self.counts[target] += 1
        self.seen += 1


class WaitsForPieceZero(Mean):
    def add(self, index, value):
        if index == 0:
            self.dtype = value.dtype
        super().add(index, value.astype(self.dtype))


class DividesByThePiecesSeen(Mean):
    def result(self):
        return self.total / len(self.context.indices)


class ScalesByTheBlocksMaximum(Mean):
    def result(self):
        return (mean := super().result()) / np.abs(mean).max()


class IgnoresPaddingBefore(Mean):
    def piece(self, index):
        piece = super().piece(index)
        return dataclasses.replace(piece, origin=tuple(part.start for part in piece.window))


class DtypeByValues(Mean):
    def result(self):
        return super().result().astype("float32" if self.context.block[0].start else "float64")


class NoOutAxes(Mean):
    def result(self):
        return np.stack([super().result(), self.counts])


class SwappedOutAxes(Mean):
    def result(self):
        self.out_axes = {0: 2, 1: 1}
        return np.stack([super().result(), self.counts])


class IdsStartOverInEachBlock(Serials):
    def renumber(self, tables):
        return [np.arange(table["count"][0] + 1) for table in tables]


class BackgroundIsRenumbered(Serials):
    def renumber(self, tables):
        return [np.r_[max(0, lookup[-1] - len(lookup) + 1), lookup[1:]] for lookup in super().renumber(tables)]


class RenumbersFromItsOwnState(Serials):
    def renumber(self, tables):
        return super().renumber([{"count": [self.count]}] * len(tables))


class TableOfObjects(Serials):
    def table(self):
        return {**super().table(), "ids": {1, 2}}


class ForgetsToSayItRenumbers(Serials):
    renumbers = False


# Bugs under skipping.


class IgnoresFill(Mean):
    def result(self):
        return self.total / np.maximum(self.counts, 1)


class NanWhereSkipped(Mean):
    def result(self):
        return self.total / self.counts


class AllSkippedAddsTheSample(Mean):
    def all_skipped(self, index, sample):
        self.add(index, sample)


class AllSkippedGivesOnePiece(Mean):
    sample = None

    def all_skipped(self, index, sample):
        self.sample = sample

    def result(self):
        return super().result() if self.sample is None else np.full_like(self.sample, self.context.fill)


class FailsWithoutAPiece(Mean):
    def add(self, index, value):
        self.dtype = value.dtype
        super().add(index, value)

    def result(self):
        return super().result().astype(self.dtype)


class GroupsHaveNoGaps(Mean):
    def add_group(self, indices, values, rows):
        super().add_group(range(indices[0], indices[0] + len(indices)), values, rows)


# Bugs in groups, borrowing and state.


class OneRowEach(Mean):
    def add_group(self, indices, values, rows):
        for position, index in enumerate(indices):
            self.add(index, values[position] if rows is None else values[position : position + rows])


class KeepsABorrowedGroup(Borrows):
    def __init__(self, context):
        super().__init__(context)
        self.waiting = []

    def add_group(self, *group):
        self.waiting.append(group)

    def result(self):
        for group in self.waiting:
            super().add_group(*group)
        return super().result()


class WeighsInPlace(Borrows):
    def add(self, index, value):
        value *= 2
        super().add(index, value / 2)


class SharesOneBuffer(Windows):
    """Its mergers accumulate in one array for each shape."""

    def _merger(self, context):
        merger = super()._merger(context)
        merger.total = vars(self).setdefault("buffers", {}).setdefault(tuple(merger.shape), merger.total)
        merger.total[...] = 0
        return merger


class KeepsThePlan(Windows):
    def _plan(self, context):
        self.last = super()._plan(context)
        return self.last

    def _merger(self, context):
        merger = super()._merger(context)
        merger.piece = self.last.piece
        return merger


class CountsIdsOnTheSlicer(Unslicer):
    """It hands out ids from a counter, which other processes do not share."""

    def _merger(self, context):
        merger, counter = Serials(context), vars(self).setdefault("counter", [0])
        numbered = merger.result

        def result():
            ids, first = numbered(), counter[0] if any(part.start for part in context.block) else 0
            counter[0] = first + merger.count
            return np.where(ids > 0, ids + first, 0)

        merger.renumbers, merger.result = False, result
        return merger


class CachedCuts(Listed):
    def cut(self, array, index):
        return vars(self).setdefault("cuts", {}).setdefault(index, super().cut(array, index))


class CachesItsPieces(Windows):
    def _plan(self, context):
        return CachedCuts(spread(context.shape, [min(length, 3) for length in context.shape]))


class EdgePadded(Listed):
    def cut(self, array, index):
        return np.pad(super().cut(array, index), 1, "edge")


class PadsWithoutSaying(fs.Slicer):
    def _plan(self, context):
        return EdgePadded([((0, 3),), ((3, None),)])


# The plain hooks.


class Pairs(fs.Slicer):
    """It keeps the batch, as the plain hooks may."""

    def _slice_batch(self, batch):
        self.batch = batch
        return [batch[start : start + 2] for start in range(0, len(batch), 2)]

    def _unslice_batch(self, slices, key):
        return np.concatenate(slices)


class Standardises(Pairs):
    def _slice_batch(self, batch):
        self.mean = batch.mean()
        return super()._slice_batch(batch - self.mean)

    def _unslice_batch(self, slices, key):
        return np.concatenate(slices) + self.mean


class SortsRows(Pairs):
    def _slice_batch(self, batch):
        self.order = batch[:, 0].argsort()
        return super()._slice_batch(batch[self.order])

    def _unslice_batch(self, slices, key):
        return np.concatenate(slices)[self.order.argsort()]


class NeedsEvenLengths(Pairs):
    def _slice_batch(self, batch):
        return np.split(batch, 2)


class LosesTheRemainder(Pairs):
    def _slice_batch(self, batch):
        return [batch[start : start + 2] for start in range(0, len(batch) - 1, 2)]


class KeepsThePadding(Pairs):
    def _slice_batch(self, batch):
        return super()._slice_batch(np.pad(batch, [(0, len(batch) % 2), (0, 0)]))


class TakesTheInputsDtype(Pairs):
    def _unslice_batch(self, slices, key):
        return np.concatenate(slices).astype(self.batch.dtype)


class AddsToTheInput(Pairs):
    def _unslice_batch(self, slices, key):
        return np.maximum(self.batch, np.concatenate(slices))


class HalfPrecision(Pairs):
    def _unslice_batch(self, slices, key):
        return np.concatenate(slices).astype("float16")


class ForgetsAfterOneOutput(Pairs):
    def _unslice_batch(self, slices, key):
        return np.concatenate(slices)[: len(vars(self).pop("batch"))]


class ReusesItsResult(Pairs):
    def _unslice_batch(self, slices, key):
        merged = np.concatenate(slices)
        result = vars(self).setdefault("results", {}).setdefault(merged.shape, merged)
        result[...] = merged
        return result
