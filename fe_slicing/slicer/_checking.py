"""Trying a HaloSlicer's arguments on a model: tiles against the whole."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._windows import ceil_div
from fe_slicing.probing._lengths import MOST_CELLS, Lengths
from fe_slicing.probing._probe import Outputs, Probe, Sizes, named
from fe_slicing.slicer._options import numbered, written_out

_MOST_CELLS_ON_ALL_AXES = 1 << 19
_MOST_TILES = 16
_MORE_TILES_IF_UNEVEN = 4
_MORE_ROUNDS = 4
_BROAD_CELLS = {True: 1 << 15, False: 1 << 17}  # By whether the reach is proven.
_GRAINS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Fit:
    """Arguments to try, by cut axis."""

    halo: Sizes
    align: Sizes
    multiple: Sizes
    valid: bool = False

    def grown(self, axes: Collection[int], times: int) -> "Fit":
        return replace(self, halo={at: n + times * self.align[at] * (at in axes) for at, n in self.halo.items()})

    def aligned(self, length: int, at: int) -> int:
        return ceil_div(length, self.align[at]) * self.align[at]


class Fault(NamedTuple):
    axes: Collection[int]
    cause: str


_Trial = tuple[Sizes, Sequence[np.ndarray]]  # The tile on each axis to cut, and the input.


class Check:
    """`given` is a plain HaloSlicer with the user's arguments. On the axes `proven`, values do not move the reach."""

    def __init__(self, given: Any, probe: Probe, lengths: Mapping[int, Lengths], proven: Collection[int]) -> None:
        self._given, self._probe, self._lengths, self.proven = given, probe, lengths, proven

    def by_axis(self, fit: Fit) -> dict[str, Any]:
        size = self._given._fe_size
        multiple = None if set(fit.multiple.values()) == {1} else written_out(fit.multiple, size, 1)
        halo, align = written_out(fit.halo, size, 0), written_out(fit.align, size, 1)
        return {"halo": halo, "align": align, "multiple": multiple, "valid": fit.valid}

    def by_output(self, path: KeyPath) -> dict[str, Any]:
        scales = {at: own.scales[path] for at, own in self._lengths.items()}
        scale = written_out({at: int(n) if n == int(n) else n for at, n in scales.items()}, self._given._fe_size, 1)
        rank, axes = self._probe.ranks[path], {at: own.out_axes[path] for at, own in self._lengths.items()}
        is_usual = self._given._fe_fits(rank) and all(at % rank == out for at, out in axes.items())
        return {"scale": scale, "out_axes": None if is_usual else tuple(n - rank * (at < 0) for at, n in axes.items())}

    def fault(self, fit: Fit) -> Fault | None:
        causes = (Fault(tile, cause) for tile, x in self._trials(fit) if (cause := self._difference(fit, tile, x)))
        return next(causes, None)

    def witnesses(self, fit: Fit, at: int) -> int:
        """How many of the broad inputs need the last of the halo on one axis."""
        less = fit.grown([at], -1)
        return sum(self._difference(less, *trial) is not None for trial in self._broad(less, at))

    def holds_on_more_inputs(self, fit: Fit, at: int) -> bool:
        """Whether the halo on one axis is also enough for several new rounds of broad inputs."""
        trials = (trial for _ in range(_MORE_ROUNDS) for trial in self._broad(fit, at))
        return all(self._difference(fit, *trial) is None for trial in trials)

    def _least(self, fit: Fit, at: int) -> tuple[int, int]:
        """A tile, and a length of three. The middle one has no more than its halo on either side."""
        tile = fit.aligned(max(fit.halo[at] + 1, self._lengths[at].thin[at]), at)
        return tile, self._lengths[at].at_least(3 * tile + fit.aligned(2 * fit.halo[at] * fit.valid, at))

    def _trials(self, fit: Fit) -> Iterator[_Trial]:
        noise, least = self._probe.noise, {at: self._least(fit, at) for at in self._lengths}
        for at, own in self._lengths.items():
            (tile, length), align, step = least[at], fit.align[at], own.step if fit.multiple[at] == 1 else 1
            for extra in sorted({n * step % align for n in (0, 1, 2, 3, align // step // 2 + 1, align // step - 1)}):
                # Resizing to an uneven length drifts along the axis. Over only three tiles, they may drift alike.
                more = _MORE_TILES_IF_UNEVEN * tile if extra else 0
                yield {at: tile}, noise(own.sizes(length + more + extra))
            tile = fit.aligned(self._given._fe_tile[at], at)
            length = own.at_least(fit.aligned(2 * tile + 2 * fit.halo[at] + 1, at))
            if length <= _MOST_TILES * tile and math.prod(own.sizes(length).values()) <= MOST_CELLS // 4:
                yield {at: tile}, noise(own.sizes(length))
            yield from self._broad(fit, at)
        sizes = {at: length for at, (_, length) in least.items()}
        if len(sizes) > 1 and math.prod(sizes.values()) <= _MOST_CELLS_ON_ALL_AXES:
            yield {at: tile for at, (tile, _) in least.items()}, noise(sizes)

    def _broad(self, fit: Fit, at: int) -> Iterator[_Trial]:
        """Many long borders, across the example's own values and blobs of all sizes, where a reach may show rarely."""
        (tile, length), cells = self._least(fit, at), _BROAD_CELLS[at in self.proven]
        others = [own for other, own in self._lengths.items() if other != at]
        room = cells // math.prod(own.thin[own.axis] for own in others)
        wanted = min(max(_MOST_TILES * tile, self._probe.sampled(at)), room if at in self.proven else 2 * room)
        length = self._lengths[at].at_least(max(length, fit.aligned(wanted, at)))
        side = int((cells / length) ** (1 / max(1, len(others))))
        sizes = {own.axis: own.at_least(side - side % fit.align[own.axis]) for own in others} | {at: length}
        tile = max(tile, fit.aligned(length // (_MOST_TILES if at in self.proven else 2 * _MOST_TILES), at))
        yield {at: tile}, self._probe.real(sizes)
        for number, grain in enumerate(() if at in self.proven else _GRAINS):
            yield {at: tile}, self._probe.blobs(sizes, grain)
            yield {at: tile + (number + 1) * fit.align[at]}, self._probe.real(sizes)

    def _difference(self, fit: Fit, tile: Sizes, arrays: Sequence[np.ndarray]) -> str | None:
        try:
            whole, tiled = (self._tiled(fit, tile, own, arrays) for own in ({}, tile))
        except SlicingError as error:
            return str(error).rstrip(".")
        found = self._probe.disagreement(whole, tiled)
        return found and f"for shape {arrays[0].shape}, {named(found[0])} {found[1]}"

    def _tiled(self, fit: Fit, padded: Collection[int], tile: Sizes, arrays: Sequence[Any]) -> Outputs:
        """An axis that has no tile is one piece."""
        given, found = self._given, {}
        sizes = (tile.get(at, 1 << 40) if at in self._lengths else -1 for at in numbered(given._fe_size))
        size = [n if n is ... else next(sizes) for n in given._fe_size]
        modes = {at: given._fe_pad_modes.get(at) if at in padded else None for at in self._lengths}
        options = {**self.by_axis(fit), "pad_mode": written_out(modes, size, None)}
        results: list[Outputs] = []
        for path in self._probe.ranks:
            slicer = type(given)(size, **options, **self.by_output(path))
            pieces = slicer.slice_batches(tuple(arrays))
            results = results or list(map(self._probe, pieces))
            found[path] = slicer._unslice_batch([result[path] for result in results], 0)
        return found
