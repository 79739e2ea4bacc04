"""`HaloSlicer.for_model`: from a model's measurements to a slicer's arguments, checked against the model."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fe_slicing.backend._registry import refuse_under_tracing, trainer_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._windows import ceil_div
from fe_slicing.probing._lengths import MOST_CELLS, Lengths, lengths_on, thin_sizes
from fe_slicing.probing._probe import ModelFailed, Outputs, Probe, Sizes, gaps, largest, named
from fe_slicing.probing._reach import Reach, reach_on
from fe_slicing.probing._stride import stride_on
from fe_slicing.slicer._options import numbered, written_out

MEASURED = ("halo", "valid", "scale", "out_axes")
_MOST_CELLS_ON_ALL_AXES = 1 << 19
_MOST_REAL_TILES = 16


@dataclass(frozen=True)
class _Fit:
    """Arguments to try, by cut axis."""

    halo: Sizes
    align: Sizes
    multiple: Sizes
    valid: bool = False

    def grown(self, axes: Collection[int], times: int) -> "_Fit":
        return replace(self, halo={at: n + times * self.align[at] * (at in axes) for at, n in self.halo.items()})


class _Fault(NamedTuple):
    axes: Collection[int]
    cause: str


def fitted(given: Any, model: Callable[..., Any], example: Any) -> dict[str, Any]:
    """The arguments that depend on the model. `given` is a plain HaloSlicer with all the others."""
    if not callable(model):
        raise TypeError(f"it takes the model first and an example second, but got {type(model).__name__} first.")
    refuse_under_tracing("measuring a model", example)
    trainer = trainer_of(model)
    if trainer is not None and trainer.is_left_in_training(model):
        raise SlicingError(
            f"{type(model).__name__} is in train mode and has dropout or batch norm, so its tiles would not agree. "
            "Call model.eval() first."
        )
    probe = Probe(model, example, list(given._fe_tile), given.slice_inputs, given.unslice_inputs)
    if misfits := [own.shape for own in probe.inputs if not given._fe_fits(len(own.shape))]:
        raise SlicingError(
            f"example has shape {misfits[0]}, but tile_size has {len(numbered(given._fe_size))} entries. Give one for "
            "each axis, with -1 for an axis that is not cut, or `...` for any number of those."
        )
    failures = []
    with trainer.keeping_state(model) if trainer else contextlib.nullcontext():
        for thin in itertools.islice(thin_sizes(probe), 3):  # A model may fail on inputs that are long and thin.
            try:
                return _Fitting(given, probe, thin).arguments()
            except ModelFailed as error:
                failures.append(error)
    raise SlicingError(f"{failures[0]}.") from failures[0].__cause__


class _Fitting:
    def __init__(self, given: Any, probe: Probe, thin: Sizes) -> None:
        self._given, self._probe, self._thin = given, probe, thin
        self._lengths = {at: lengths_on(probe, thin, at) for at in probe.axes}
        self._paths = list(probe.ranks)
        for path in self._paths:
            if len({own.out_axes[path] for own in self._lengths.values()}) < len(thin):
                raise SlicingError(f"{named(path)} has the cut axes flattened into one. Reshape it to a map.")
        self._reach: dict[int, Reach] = {}
        self._is_stretched = False  # Whether it is exact only at multiples, though it takes other lengths.
        self._align = {at: self._measure(own) for at, own in self._lengths.items()}

    def _measure(self, lengths: Lengths) -> int:
        """Notes the reach, and returns the stride. The reach counts from borders that tiles can have."""
        at, given = lengths.axis, self._given
        tile, wraps = given._fe_tile[at], given._fe_pad_modes.get(at) == "wrap"
        self._reach[at] = reach_on(self._probe, lengths, lengths.unit, tile, wraps)
        stride = stride_on(self._probe, lengths, self._reach[at])
        if self._reach[at].length // 4 // lengths.unit * lengths.unit % stride:
            self._reach[at] = reach_on(self._probe, lengths, stride, tile, wraps)
        return math.lcm(stride, given._fe_align[at])

    def arguments(self) -> dict[str, Any]:
        fit = self._exact()
        self._warn(fit)
        found = {**self._by_axis(fit), "scale": _by_path({path: self._scale(path) for path in self._paths})}
        return {**found, "out_axes": _by_path({path: self._out_axes(path) for path in self._paths})}

    def _by_axis(self, fit: _Fit) -> dict[str, Any]:
        size = self._given._fe_size
        multiple = None if set(fit.multiple.values()) == {1} else written_out(fit.multiple, size, 1)
        halo, align = written_out(fit.halo, size, 0), written_out(fit.align, size, 1)
        return {"halo": halo, "align": align, "multiple": multiple, "valid": fit.valid}

    def _scale(self, path: KeyPath) -> Any:
        scales = {at: own.scales[path] for at, own in self._lengths.items()}
        return written_out({at: int(n) if n == int(n) else n for at, n in scales.items()}, self._given._fe_size, 1)

    def _out_axes(self, path: KeyPath) -> tuple[int, ...] | None:
        rank, axes = self._probe.ranks[path], {at: own.out_axes[path] for at, own in self._lengths.items()}
        is_usual = self._given._fe_fits(rank) and all(at % rank == out for at, out in axes.items())
        return None if is_usual else tuple(out - rank * (at < 0) for at, out in axes.items())

    def _exact(self) -> _Fit:
        """The first arguments that pass the check."""
        multiple = {at: math.lcm(own.multiple, self._given._fe_multiple[at]) for at, own in self._lengths.items()}
        losses = {at: own.loss for at, own in self._lengths.items()}
        if max(losses.values()) > 0 and not any(reach.forward for reach in self._reach.values()):
            halves = {at: ceil_div(max(0, loss), 2) for at, loss in losses.items()}
            if self._fault(fit := _Fit(halves, self._align, multiple, valid=True)) is None:
                return fit
        halo, align = {}, {}
        for at, stride in self._align.items():
            # A slicer lets a result be longer by less than `align`, and shorter by up to `halo` if `align` is above 1.
            align[at] = ceil_div(max(1 - losses[at], 2 * (losses[at] > 0)) or 1, stride) * stride
            halo[at] = ceil_div(max(*self._reach[at][:2], losses[at]), align[at]) * align[at]
        faults: list[_Fault] = []
        for fit in [_Fit(halo, align, multiple), *([_Fit(halo, align, align)] * (multiple != align))]:
            if (found := self._grown(fit, faults)) is not None:
                self._is_stretched = found.multiple != multiple
                return found
        raise SlicingError(
            f"no halo made tiles equal the whole on the axes {list(faults[0].axes)}: {faults[0].cause}. Blend windows "
            "with SlidingSlicer(..., overlap=0.5, unslice_mode='gaussian')."
        )

    def _grown(self, fit: _Fit, faults: list[_Fault]) -> _Fit | None:
        """Thin inputs hide the reach of a slanting kernel, so the halo is raised until it passes."""
        if (fault := self._fault(fit)) is None:
            return fit
        for times in (1, 2, 4, 8, 16):
            faults.append(fault)
            axes = fault.axes
            if (fault := self._fault(fit.grown(axes, times))) is None:
                smaller = (fit.grown(axes, n) for n in range(1, times))
                return next((own for own in smaller if self._fault(own) is None), fit.grown(axes, times))
            fit = fit.grown(axes, times)
        return None

    def _fault(self, fit: _Fit) -> _Fault | None:
        for axes, tile, sizes in self._trials(fit):
            try:
                cause = self._difference(fit, axes, tile, sizes)
            except SlicingError as error:
                cause = str(error).rstrip(".")
            if cause is not None:
                return _Fault(axes, cause)
        return None

    def _trials(self, fit: _Fit) -> Iterator[tuple[Collection[int], Sizes, Sizes]]:
        """The axes to cut, the tile on each, and the input's size. A middle tile has no more than its halo."""
        tiles, sizes = {}, {}
        for at, own in self._lengths.items():
            halo, align = fit.halo[at], fit.align[at]
            tiles[at] = ceil_div(max(halo + 1, self._thin[at]), align) * align
            sizes[at] = own.at_least(3 * tiles[at] + ceil_div(2 * halo * fit.valid, align) * align)
            step = own.step if fit.multiple[at] == 1 else 1
            for extra in sorted({n * step % align for n in (0, 1, 2, 3, align // step // 2 + 1, align // step - 1)}):
                yield [at], {at: tiles[at]}, own.sizes(sizes[at] + extra)
            real = ceil_div(self._given._fe_tile[at], align) * align
            length = own.at_least(ceil_div(2 * real + 2 * halo, align) * align + align)
            if length <= _MOST_REAL_TILES * real and math.prod(own.sizes(length).values()) <= MOST_CELLS // 4:
                yield [at], {at: real}, own.sizes(length)
        if len(sizes) > 1 and math.prod(sizes.values()) <= _MOST_CELLS_ON_ALL_AXES:
            yield list(sizes), tiles, sizes

    def _difference(self, fit: _Fit, axes: Collection[int], tile: Sizes, sizes: Sizes) -> str | None:
        arrays = self._probe.noise(sizes)
        whole, tiled = (self._tiled(fit, axes, own, arrays) for own in ({}, tile))
        for path, value in whole.items():
            if value.shape != tiled[path].shape:
                return f"{named(path)} has shape {tiled[path].shape} from tiles, and {value.shape} from the whole"
            if (gap := gaps(value, tiled[path]).max()) > self._probe.tolerances[path] * largest(value):
                return f"for shape {arrays[0].shape}, {named(path)} differs by {gap:.2g}"
        return None

    def _tiled(self, fit: _Fit, padded: Collection[int], tile: Sizes, arrays: Sequence[Any]) -> Outputs:
        """An axis that has no tile is one piece."""
        given, axes, found = self._given, iter(numbered(self._given._fe_size)), {}
        size = [
            n if n is ... else tile.get(at, 1 << 40) if (at := next(axes)) in self._thin else -1 for n in given._fe_size
        ]
        modes = {at: given._fe_pad_modes.get(at) if at in padded else None for at in self._thin}
        options = {**self._by_axis(fit), "pad_mode": written_out(modes, size, None)}
        results: list[Outputs] = []
        for path in self._paths:
            slicer = type(given)(size, **options, scale=self._scale(path), out_axes=self._out_axes(path))
            pieces = slicer.slice_batches(tuple(arrays))
            results = results or list(map(self._probe, pieces))
            found[path] = slicer._unslice_batch([result[path] for result in results], 0)
        return found

    def _warn(self, fit: _Fit) -> None:
        start, tiles = (
            "HaloSlicer.for_model:",
            {at: ceil_div(n, fit.align[at]) * fit.align[at] for at, n in self._given._fe_tile.items()},
        )
        found, work = self._by_axis(fit), math.prod(1 + 2 * fit.halo[at] / tile for at, tile in tiles.items())
        if work > max(4, 2 ** len(tiles)):
            warn(
                None,
                None,
                f"{start} with halo={found['halo']}, tiles of {tuple(tiles.values())} do {work:.3g} times the work of "
                f"one whole call. Tiles of {tuple(max(n, 8 * fit.halo[at]) for at, n in tiles.items())} would waste "
                "little, if they fit in memory; or blend with SlidingSlicer, which is not exact.",
            )
        if self._is_stretched:
            warn(
                None,
                None,
                f"{start} the model tiles exactly only at multiples of {found['multiple']}, as one does that resizes "
                "to the size of a skip connection. At other sizes, the result is that of the input padded to one, "
                f"and differs a little from the model's on the input itself. Pass multiple={found['multiple']} to "
                "accept that.",
            )
        if unsettled := [at for at, reach in self._reach.items() if not reach.is_settled]:
            warn(
                None,
                None,
                f"{start} on the axes {unsettled}, the reach that was seen depends on the values, so real data may "
                f"need more than halo={found['halo']}. If the model ends in an argmax or a threshold, measure it "
                "without that, and pass that step as `finish`. Check with `verify` on real data.",
            )


def _by_path(values: Mapping[KeyPath, Any]) -> Any:
    """One value if all outputs agree."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    return {path if path[1:] else path[0]: value for path, value in values.items()}
