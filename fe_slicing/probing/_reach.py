"""Measuring a model's receptive field (its *reach*) and its total stride along one axis.

One end of a long, thin input is overwritten, and the outputs that change are noted. Two kinds of value are written.

*Mild* values come from the example's range. Any model accepts them, but a weak effect is lost to rounding.

*Wild* values survive even small weights. They are NaN, and huge numbers for the layers that swallow NaN. But a running
sum or a Fourier transform spreads them along the whole axis. In that case the reach is taken from the mild values,
provided that their effect ends sharply.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._places import along
from fe_slicing.errors import SlicingError
from fe_slicing.probing._lengths import MOST_CELLS, Lengths
from fe_slicing.probing._probe import ModelFailed, Outputs, Probe, along_only, gaps, largest

# By the number of cut axes: a length at which no dilated kernel is likely to miss the input, and the longest to try.
_AMPLE = {1: (1 << 13, 1 << 17), 2: (1 << 10, 1 << 12), 3: (1 << 8, 1 << 10)}
_CLIFF = 30
_UNDIMINISHED = 1e6
_MORE_ROUNDS = 2
_SLOW_SECONDS = 0.2
_FORWARD, _BACK = True, False
_MOST_TRIED = 48


class Reach(NamedTuple):
    """A receptive field on one axis, in input cells. It is measured from a border at a multiple of the given unit.

    Attributes:
        forward: How far after the border the outputs depend on cells before it.
        back: How far before the border the outputs depend on cells after it.
        border: The position of the border that `forward` was measured from.
        length: A length that the model takes, at least five times the reach.
        is_proven: Whether a wild value was still NaN or huge at the full reach, as it is in a neural network.
        wraps: Whether a change at one end of the input also changes the output at the other end.
        wild: The wild values whose effect stayed within the reach.
    """

    forward: int
    back: int
    border: int
    length: int
    is_proven: bool
    wraps: bool
    wild: Sequence[float]

    @property
    def furthest(self) -> int:
        return max(self.forward, self.back)


class _Change(NamedTuple):
    """The effect of overwriting one end of the input. Distances count from the border of the overwritten cells."""

    is_forward: bool
    value: float  # A level from 0 to 1, NaN, or an infinity for a huge number.
    changed: float
    # The distance to the furthest output that changed by more than rounding; `changed` counts any change.
    clearly: float
    has_cliff: bool  # The clear change ends sharply.
    comes_round: bool  # Outputs changed at the far end of the axis, but not in between.
    is_undiminished: bool  # The furthest change is NaN, or huge.

    @property
    def is_wild(self) -> bool:
        return not math.isfinite(self.value)


def _overwritten(probe: Probe, arrays: Sequence[np.ndarray], axis: int, cells: slice, value: float) -> list[np.ndarray]:
    copies = [array.copy() for array in arrays]
    for own, array in zip(probe.inputs, copies, strict=True):
        if math.isfinite(value) or not own.is_exact:
            mark = own.values(value) if math.isfinite(value) else np.sign(value) * own.huge
            array[along(axis % array.ndim, cells)] = mark
    return copies


class _Line:
    """Experiments on inputs of one length. Wrap-around is told apart from a long reach only at the longest length."""

    def __init__(self, probe: Probe, lengths: Lengths, length: int, unit: int, is_last: bool) -> None:
        self._probe, self._lengths, self._is_last, self._sizes = probe, lengths, is_last, lengths.sizes(length)
        self.length, self.quarter, self.limit = length, length // 4 // unit * unit, length / 5
        self.seconds = math.inf

    def on_noise(self, values: Sequence[float]) -> Iterator[_Change]:
        return self._changes(self._probe.noise(self._sizes), values)

    def on_plains(self) -> Iterator[_Change]:
        """Try flat and sloping backgrounds. A rank filter or a distance transform shows its full reach only there."""
        at = self._lengths.axis
        ramp = np.linspace(0.1, 0.9, self.length)
        for levels in (np.zeros(1), np.ones(1), ramp, ramp[::-1]):

            def spread(shape: tuple[int, ...], levels: Any = levels) -> np.ndarray:
                return levels.reshape(-1, *[1] * (len(shape) - at % len(shape) - 1))

            with contextlib.suppress(ModelFailed):
                yield from self._changes(self._probe.made(self._sizes, spread), (1, 0))

    def _called(self, arrays: Sequence[np.ndarray]) -> Outputs:
        start, outputs = time.perf_counter(), self._probe(arrays)
        self.seconds = min(self.seconds, time.perf_counter() - start)
        return outputs

    def _changes(self, arrays: Sequence[np.ndarray], values: Sequence[float]) -> Iterator[_Change]:
        before = self._called(arrays)
        for value, is_forward in itertools.product(values, (_FORWARD, _BACK)):
            border = self.quarter if is_forward else 3 * self.quarter
            cells = slice(0, border) if is_forward else slice(border, None)
            try:
                after = self._called(_overwritten(self._probe, arrays, self._lengths.axis, cells, value))
            except ModelFailed:
                if math.isfinite(value):
                    raise
                continue  # The model may reject NaN and huge values.
            yield self._compared(before, after, border, is_forward, value)

    def _compared(self, before: Outputs, after: Outputs, border: int, is_forward: bool, value: float) -> _Change:
        changed = clearly = -math.inf
        has_cliff = comes_round = is_undiminished = False
        for path, scale in self._lengths.scales.items():
            if before[path].shape != after[path].shape:
                raise SlicingError("the shape of the model's output depends on the values. Return a map of the input.")
            size = largest(before[path], after[path]) if math.isfinite(value) else largest(before[path])
            effect = along_only(gaps(before[path], after[path]), self._lengths.out_axes[path]) / size
            cells = (np.arange(len(effect)) + is_forward) * scale.denominator / scale.numerator
            distance = cells - border if is_forward else border - cells
            is_clear, is_far = effect > self._probe.tolerances[path], distance > self.length / 2
            if self._is_last and is_clear[is_far].any() and not is_clear[(distance > self.limit) & ~is_far].any():
                comes_round = True
                effect, distance, is_clear = effect[~is_far], distance[~is_far], is_clear[~is_far]
            if (end := distance[effect > 0].max(initial=-math.inf)) > changed:
                changed, is_undiminished = end, effect[distance == end][0] > _UNDIMINISHED
            if (end := distance[is_clear].max(initial=-math.inf)) > clearly:
                clearly = end
                has_cliff = effect[distance == end][0] > _CLIFF * effect[distance > end].max(initial=0)
        return _Change(is_forward, value, changed, clearly, has_cliff, comes_round, is_undiminished)

    def extent(self, change: _Change) -> float:
        return change.changed if change.is_wild or change.changed <= self.limit else change.clearly

    def holds(self, change: _Change) -> bool:
        return self.extent(change) <= self.limit

    def furthest(self, changes: Sequence[_Change], is_forward: bool) -> list[_Change]:
        """The changes that reached furthest in one direction, among those that stayed within the limit."""
        own = [change for change in changes if change.is_forward == is_forward and self.holds(change)]
        return [change for change in own if self.extent(change) == max(map(self.extent, own))]

    def is_proven(self, changes: Sequence[_Change]) -> bool:
        ways = (self.furthest(changes, way) for way in (_FORWARD, _BACK))
        return all(any(change.is_wild and change.is_undiminished for change in own) for own in ways)


def reach_on(probe: Probe, lengths: Lengths, unit: int, tile: int) -> Reach:
    """Measure the reach, doubling the input's length until the reach fits. A larger `tile` allows longer inputs."""
    ample, longest = _AMPLE[min(3, len(probe.axes))]
    room = MOST_CELLS * lengths.thin[lengths.axis] // math.prod(lengths.thin.values())
    longest, target, before = min(max(longest, 8 * tile), room), 64, math.inf
    ample = max(ample, min(2 * tile, longest // 2, 8 * ample))
    while target < max(16 * unit, lengths.thin[lengths.axis]):
        target *= 2
    while True:
        line = _Line(probe, lengths, lengths.at_least(target), unit, is_last := 2 * target > longest)
        changes = _until_one_escapes(line, line.on_noise((1, 0)))
        if all(map(line.holds, changes)) and (target >= ample or is_last):
            changes += _in_full(probe, line, changes, is_last)
            if all(map(line.holds, changes)):
                break
        # Stop early if time grows about quadratically, as with attention, which could not run at the longest length.
        is_slowing = line.seconds > max(_SLOW_SECONDS, 3.2 * before)
        if is_last or (is_slowing and not changes[-1].is_wild and not line.holds(changes[-1])):
            _refuse_unless_sharp(line, changes, lengths.axis)
            break
        target, before = 2 * target, line.seconds
    furthest = [line.furthest(changes, is_forward) for is_forward in (_FORWARD, _BACK)]
    extents = [line.extent(own[0]) for own in furthest]
    if extents == [-math.inf] * 2:
        raise ModelFailed(
            "the model's output never changed with its input, so its reach cannot be seen. Give an example whose "
            "values have the range of real data"
        )
    forward, back = (math.ceil(max(extent, 0)) for extent in extents)
    # Ignore wild values here. Shifted-window attention masks the cells that wrap around, but wild values pass the mask.
    wraps = any(change.comes_round and not change.is_wild for change in changes)
    escaped = {change.value for change in changes if not line.holds(change)}  # A set finds math.nan by identity.
    wild = dict.fromkeys(change.value for change in changes if change.is_wild and change.value not in escaped)
    return Reach(forward, back, line.quarter, line.length, line.is_proven(changes), wraps, list(wild))


def _until_one_escapes(line: _Line, changes: Iterator[_Change]) -> list[_Change]:
    found = []
    for change in changes:
        found.append(change)
        if not line.holds(change):
            break
    return found


def _in_full(probe: Probe, line: _Line, mild: Sequence[_Change], is_last: bool) -> list[_Change]:
    """Try wild values. Unless they prove the reach, try more backgrounds too."""
    wild = line.on_noise(() if all(own.is_exact for own in probe.inputs) else (math.nan, math.inf, -math.inf))
    found = list(wild) if is_last else _until_one_escapes(line, wild)
    if not all(map(line.holds, found)) and not (is_last and _ends_sharply(line, [*mild, *found])):
        return found
    if line.is_proven([*mild, *found]):
        return found
    rounds = (change for _ in range(_MORE_ROUNDS) for change in line.on_noise((1, 0)))
    return found + _until_one_escapes(line, itertools.chain(line.on_plains(), rounds))


def _ends_sharply(line: _Line, changes: Sequence[_Change]) -> bool:
    """Whether the effect of mild values ends sharply, in each direction in which a change passed the limit."""
    mild = [change for change in changes if not change.is_wild]
    ways = {change.is_forward for change in changes if not line.holds(change)}
    return all(any(change.has_cliff for change in line.furthest(mild, way)) for way in ways)


def _refuse_unless_sharp(line: _Line, changes: Sequence[_Change], axis: int) -> None:
    escaped = [change for change in changes if not line.holds(change)]
    if all(change.is_wild for change in escaped):
        if _ends_sharply(line, changes):
            return
        seen = math.ceil(max(0, *(change.clearly for change in changes if not change.is_wild)))
        raise SlicingError(
            f"the model cannot be tiled exactly: on axis {axis}, a cell's effect fades without ever ending, as in a "
            f"recurrent layer, a recursive filter or a spline. Here it fell to rounding within {seen} cells, so "
            "HaloSlicer with a larger halo may do: check that with `verify` on real data. Or blend with SlidingSlicer."
        )
    raise SlicingError(
        f"the model cannot be tiled exactly: on axis {axis}, a cell changes outputs more than {int(line.limit)} "
        "cells away. Instance, group or layer norm over space, batch norm in training mode, attention, global "
        "pooling and recurrent layers all do that. For a torch or Keras network with norms or global pooling, "
        "layerwise(model) gives the whole call's result. Otherwise blend windows of the size that it was trained on, "
        "with SlidingSlicer(..., overlap=0.5, unslice_mode='gaussian')."
    )


def stride_on(probe: Probe, lengths: Lengths, reach: Reach) -> int:
    """The model's total stride: the least shift of its input that only shifts its outputs.

    The effect of deep layers may be too weak for noise to reveal their stride, so a wild spike is shifted too.
    """
    axis, length, unit = lengths.axis, reach.length, lengths.unit
    noise, spike = probe.noise(lengths.sizes(length)), slice(length // 2 + 1, length // 2 + 2)
    inputs = [noise, *(_overwritten(probe, noise, axis, spike, value) for value in reach.wild)]
    outputs = list(map(probe, inputs))
    most = length // 8 // unit
    powers = [1 << n for n in range(most.bit_length())]
    others = [n for n in range(3, most + 1) if n not in powers]
    others = sorted(others[:_MOST_TRIED] + [n for n in others[_MOST_TRIED:] if 3 * 5 * 4096 % n == 0])
    least = None
    for shift in (unit * n for n in powers + others):
        agree = (
            _is_shifted(
                probe, lengths, reach, shift, before, probe([np.roll(x, shift, axis) for x in arrays]), outputs[0]
            )
            for arrays, before in zip(inputs, outputs, strict=True)
        )
        if next(agree):
            least = least or shift
            if all(agree):
                return shift
    if least is None:
        raise SlicingError(
            f"the model cannot be tiled exactly: no shift of up to {most * unit} cells on axis {axis} merely shifts "
            "its output, as with position embeddings, or resizing with align_corners=True or to a given size. Blend "
            "windows with SlidingSlicer(..., overlap=0.5, unslice_mode='gaussian'). A model that takes its position "
            "as an argument can get it through `origin`, under a HaloSlicer made by hand."
        )
    return least


def _is_shifted(
    probe: Probe, lengths: Lengths, reach: Reach, shift: int, before: Outputs, after: Outputs, usual: Outputs
) -> bool:
    """Whether `after` is `before` shifted, away from the ends. The tolerance grows with the values near a spike."""
    margin = reach.furthest + shift
    for path, scale in lengths.scales.items():
        at = lengths.out_axes[path]
        cells = np.arange(math.ceil(margin * scale), int((reach.length - margin - shift) * scale))
        cells = cells[cells + int(shift * scale) < before[path].shape[at]]
        one, other = before[path].take(cells, at), after[path].take(cells + int(shift * scale), at)
        sizes = along_only(np.where(np.isfinite(one), np.abs(one * 1.0), 0), at).clip(largest(usual[path]))
        if (along_only(gaps(one, other), at) > probe.tolerances[path] * sizes).any():
            return False
    return True
