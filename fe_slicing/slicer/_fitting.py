"""`HaloSlicer.for_model`: from a model's measurements to a slicer's arguments, checked against the model."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._registry import refuse_under_tracing, trainer_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._halos import Halo
from fe_slicing.geometry._windows import ceil_div
from fe_slicing.probing._lengths import MOST_CELLS, Lengths, lengths_on, thin_sizes
from fe_slicing.probing._probe import ModelFailed, Outputs, Probe, Sizes, arguments_in, named
from fe_slicing.probing._reach import Reach, reach_on, stride_on
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._options import as_written, numbered, written_out
from fe_slicing.slicer._sized import with_names
from fe_slicing.slicer._unwrapping import unwrapped

MEASURED = ("halo", "valid", "scale", "out_axes")
_ENOUGH_WITNESSES = 3
_MOST_COLOURS = 4
_LONGEST_STRIDE = {1: 1 << 18, 2: 1 << 12, 3: 1 << 10}  # By the number of cut axes.
_MOST_CELLS_ON_ALL_AXES = 1 << 19
_MOST_TILES = 16
_MORE_TILES_IF_UNEVEN = 4
_MORE_ROUNDS = 4
_BROAD_CELLS = {True: 1 << 15, False: 1 << 17}  # By whether the reach is proven.
_GRAINS = (2, 4, 8, 16, 32)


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
    data, cuts = arguments_in(example, given.slice_inputs)
    [keyed], bare = unwrapped([KeyedSlicer(given, tuple(cuts), ())], data)
    given, tiles = keyed.slicer, keyed.slicer._fe_declared
    probe = Probe(model, bare, cuts, tiles.cut, given.unslice_inputs)
    if misfits := [own.shape for own in probe.inputs if not tiles.fits(len(own.shape))]:
        raise SlicingError(
            f"example has shape {misfits[0]}, but tile_size has {len(numbered(tiles.size))} entries. Give one for "
            "each axis, with -1 for an axis that is not cut, or `...` for any number of those."
        )
    _refuse_long_strides(tiles.align)
    try:
        keeping_state = trainer.keeping_state(model) if trainer else contextlib.nullcontext()
        with keeping_state, TrainingMode(model, gradients=False, workers=1, can_train=False).watching():
            return _as_given(_measured(given, probe), given)
    except SlicingError as error:
        *others, last = (probe.inputs[0].shape[at] for at in probe.axes)
        if others and last <= _MOST_COLOURS < min(others) // 4:
            hint = f"tile_size cuts an axis of length {last}. If that holds channels, give it -1: (64, 64, -1)."
            error.args = (f"{error} {hint}",)
        raise


def _refuse_long_strides(aligns: Sizes) -> None:
    most = _LONGEST_STRIDE[min(3, len(aligns))]
    for at, align in aligns.items():
        if align > most:
            raise SlicingError(
                f"align and multiple make tiles start every {align} cells on axis {at}, and the most that can be "
                f"checked is {most}. Leave them out, so that they are measured."
            )


def _measured(given: Any, probe: Probe) -> dict[str, Any]:
    """The first inputs may be too thin for the model, so a few widths are tried."""
    failures = []
    for thin in itertools.islice(thin_sizes(probe), 4):
        try:
            return _Fitting(given, probe, thin).arguments()
        except ModelFailed as error:
            failures.append(error)
    raise SlicingError(f"{failures[0]}.") from failures[0].__cause__


def _as_given(found: dict[str, Any], given: Any) -> dict[str, Any]:
    """The measured arguments in the form of `tile_size`: by name, if that was given by name."""
    if not (layout := given._fe_declared.layout):
        return found
    cut = [name for name, size in zip(layout, given._fe_declared.size, strict=True) if size not in (..., -1)]
    return {name: with_names(value, cut if name == "out_axes" else layout) for name, value in found.items()}


@dataclass(frozen=True)
class _Fit:
    """Arguments to try, by cut axis. `sides` replaces `halo` on the axes where one side needs far less."""

    halo: Sizes
    align: Sizes
    multiple: Sizes
    valid: bool = False
    sides: Mapping[int, Halo] = field(default_factory=dict)

    def grown(self, axes: Collection[int], times: int) -> "_Fit":
        return replace(self, halo={at: n + times * self.align[at] * (at in axes) for at, n in self.halo.items()})

    def aligned(self, length: int, at: int) -> int:
        return ceil_div(length, self.align[at]) * self.align[at]


class _Fault(NamedTuple):
    axes: Collection[int]
    cause: str


_Trial = tuple[Sizes, Sequence[np.ndarray]]  # The tile on each axis to cut, and the input.


class _Check:
    """Compares tiles with the whole. On the `proven` axes, the reach is known not to depend on the values."""

    def __init__(self, given: Any, probe: Probe, lengths: Mapping[int, Lengths], proven: Collection[int]) -> None:
        self._kind, self._given = type(given), given._fe_declared
        self._probe, self._lengths, self.proven = probe, lengths, proven

    def by_axis(self, fit: _Fit) -> dict[str, Any]:
        size = self._given.size
        multiple = None if set(fit.multiple.values()) == {1} else written_out(fit.multiple, size, 1)
        halo, align = written_out({**fit.halo, **fit.sides}, size, 0), written_out(fit.align, size, 1)
        return {"halo": halo, "align": align, "multiple": multiple, "valid": fit.valid}

    def by_output(self, path: KeyPath) -> dict[str, Any]:
        scales = {at: own.scales[path] for at, own in self._lengths.items()}
        scale = written_out({at: int(n) if n == int(n) else n for at, n in scales.items()}, self._given.size, 1)
        rank, axes = self._probe.ranks[path], {at: own.out_axes[path] for at, own in self._lengths.items()}
        is_usual = self._given.fits(rank) and all(at % rank == out for at, out in axes.items())
        return {"scale": scale, "out_axes": None if is_usual else tuple(n - rank * (at < 0) for at, n in axes.items())}

    def fault(self, fit: _Fit) -> _Fault | None:
        causes = (_Fault(tile, cause) for tile, x in self._trials(fit) if (cause := self._difference(fit, tile, x)))
        return next(causes, None)

    def witnesses(self, fit: _Fit, at: int) -> int:
        """How many of the broad inputs fail if the halo on one axis is one step smaller."""
        less = fit.grown([at], -1)
        return sum(self._difference(less, *trial) is not None for trial in self._broad(less, at))

    def holds_on_more_inputs(self, fit: _Fit, at: int) -> bool:
        """Whether the halo on one axis is also enough for several new rounds of broad inputs."""
        trials = (trial for _ in range(_MORE_ROUNDS) for trial in self._broad(fit, at))
        return all(self._difference(fit, *trial) is None for trial in trials)

    def _least(self, fit: _Fit, at: int) -> tuple[int, int]:
        """The smallest useful tile, and an input length for three tiles, so that the middle one touches no edge."""
        tile = fit.aligned(max(fit.halo[at] + 1, self._lengths[at].thin[at]), at)
        return tile, self._lengths[at].at_least(3 * tile + fit.aligned(2 * fit.halo[at] * fit.valid, at))

    def _trials(self, fit: _Fit) -> Iterator[_Trial]:
        noise, least = self._probe.noise, {at: self._least(fit, at) for at in self._lengths}
        for at, own in self._lengths.items():
            (tile, length), align, step = least[at], fit.align[at], own.step if fit.multiple[at] == 1 else 1
            for extra in sorted({n * step % align for n in (0, 1, 2, 3, align // step // 2 + 1, align // step - 1)}):
                # Resizing to an uneven length drifts along the axis. Over only three tiles, they may drift alike.
                more = _MORE_TILES_IF_UNEVEN * tile if extra else 0
                yield {at: tile}, noise(own.sizes(length + more + extra))
            tile = fit.aligned(self._given.size[at], at)
            length = own.at_least(fit.aligned(2 * tile + 2 * fit.halo[at] + 1, at))
            if length <= _MOST_TILES * tile and math.prod(own.sizes(length).values()) <= MOST_CELLS // 4:
                yield {at: tile}, noise(own.sizes(length))
            yield from self._broad(fit, at)
        sizes = {at: length for at, (_, length) in least.items()}
        if len(sizes) > 1 and math.prod(sizes.values()) <= _MOST_CELLS_ON_ALL_AXES:
            yield {at: tile for at, (tile, _) in least.items()}, noise(sizes)

    def _broad(self, fit: _Fit, at: int) -> Iterator[_Trial]:
        """Large inputs with many tile borders, to catch a reach that rarely shows: the example's values, and blobs."""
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

    def _difference(self, fit: _Fit, tile: Sizes, arrays: Sequence[np.ndarray]) -> str | None:
        try:
            whole, tiled = (self._tiled(fit, tile, own, arrays) for own in ({}, tile))
        except SlicingError as error:
            return str(error).rstrip(".")
        found = self._probe.disagreement(whole, tiled)
        return found and f"for shape {arrays[0].shape}, {named(found[0])} {found[1]}"

    def _tiled(self, fit: _Fit, padded: Collection[int], tile: Sizes, arrays: Sequence[Any]) -> Outputs:
        """The model's outputs, run tile by tile. An axis with no entry in `tile` is not divided."""
        given, found = self._given, {}
        sizes = (tile.get(at, 1 << 40) if at in self._lengths else -1 for at in numbered(given.size))
        size = [n if n is ... else next(sizes) for n in given.size]
        modes = {at: given.pad_modes.get(at) if at in padded else None for at in self._lengths}
        options = {**self.by_axis(fit), "pad_mode": written_out(modes, size, None)}
        results: list[Outputs] = []
        for path in self._probe.ranks:
            slicer = self._kind(size, **options, **self.by_output(path))
            pieces = slicer.slice_batches(tuple(arrays))
            results = results or list(map(self._probe, pieces))
            found[path] = slicer._unslice_batch([result[path] for result in results], 0)
        return found


class _Fitting:
    """Measures the model on inputs of the size `thin`, and searches for arguments that pass the check."""

    def __init__(self, given: Any, probe: Probe, thin: Sizes) -> None:
        self._given, self._probe = given._fe_declared, probe
        self._lengths = {at: lengths_on(probe, thin, at) for at in probe.axes}
        for path in probe.ranks:
            if len({own.out_axes[path] for own in self._lengths.values()}) < len(thin):
                raise SlicingError(f"{named(path)} has the cut axes flattened into one. Reshape it to a map.")
        self._reach: dict[int, Reach] = {}
        self._align = {at: self._measure(own) for at, own in self._lengths.items()}
        self._multiple = {at: math.lcm(own.multiple, self._given.multiple[at]) for at, own in self._lengths.items()}
        self._check = _Check(given, probe, self._lengths, [at for at, own in self._reach.items() if own.is_proven])

    def _measure(self, lengths: Lengths) -> int:
        """Store one axis's reach, and return its stride. The reach is measured from a border that a tile can have."""
        at, tile = lengths.axis, self._given.size[lengths.axis]
        self._reach[at] = reach_on(self._probe, lengths, lengths.unit, tile)
        stride = stride_on(self._probe, lengths, self._reach[at])
        if self._reach[at].border % stride:
            self._reach[at] = reach_on(self._probe, lengths, stride, tile)
        return math.lcm(stride, self._given.align[at])

    def arguments(self) -> dict[str, Any]:
        self._check_wrapping()
        found = self._check.by_axis(fit := self._exact())
        self._refuse_stretching(fit, found)
        self._refuse_moving_reach(fit, found)
        found = self._check.by_axis(fit := self._narrowed(fit))
        self._warn_of_waste(fit, found)
        each = {path: self._check.by_output(path) for path in self._probe.ranks}
        return found | {
            name: _by_path({path: own[name] for path, own in each.items()}) for name in ("scale", "out_axes")
        }

    def _check_wrapping(self) -> None:
        wrapping, modes = {at for at, reach in self._reach.items() if reach.wraps}, self._given.pad_modes
        wrapped = {at for at, mode in modes.items() if mode == "wrap"}
        needed = {at: "wrap" if at in wrapping else None for at in self._reach}
        right = describe(written_out(needed, self._given.size, None))
        if missing := sorted(wrapping - wrapped):
            raise SlicingError(
                f"one end of axis {missing[0]} changes the output at the other, as under circular padding, and a tile "
                f"would wrap onto itself. If the data is periodic, pass pad_mode={right}. Otherwise have the model pad "
                "in another way."
            )
        if wrapping and wrapped - wrapping:
            _warn(
                f"pad_mode wraps the axes {sorted(wrapped)}, and the model only {sorted(wrapping)}, so the borders "
                f"will differ from the model's own. For its result, pass pad_mode={right}."
            )

    def _exact(self) -> _Fit:
        """The first arguments that pass the check."""
        losses = {at: own.loss for at, own in self._lengths.items()}
        if max(losses.values()) > 0 and not any(reach.forward for reach in self._reach.values()):
            halves = {at: ceil_div(max(0, loss), 2) for at, loss in losses.items()}
            if self._check.fault(fit := _Fit(halves, self._align, self._multiple, valid=True)) is None:
                return fit
        halo, align = {}, {}
        for at, stride in self._align.items():
            # A slicer lets a result be longer by less than `align`, and shorter by up to `halo` if `align` is above 1.
            align[at] = ceil_div(max(1 - losses[at], 2 * (losses[at] > 0)) or 1, stride) * stride
            halo[at] = ceil_div(max(self._reach[at].furthest, losses[at]), align[at]) * align[at]
        faults: list[_Fault] = []
        for multiple in [self._multiple, *([align] * (self._multiple != align))]:
            if (found := self._grown(_Fit(halo, align, multiple), faults)) is not None:
                return found
        raise SlicingError(
            f"no halo made tiles equal the whole on the axes {list(faults[0].axes)}: {faults[0].cause}. Blend windows "
            "with SlidingSlicer(..., overlap=0.5, unslice_mode='gaussian')."
        )

    def _grown(self, fit: _Fit, faults: list[_Fault]) -> _Fit | None:
        """Thin inputs hide the reach of a slanting kernel or a rank filter, so the halo is raised until it passes."""
        least, times = dict(fit.halo), {at: iter((1, 1, 2, 4, 8, 16)) for at in fit.halo}
        while (fault := self._check.fault(fit)) is not None:
            faults.append(fault)
            if not (step := min(next(times[at], 0) for at in fault.axes)):
                return None
            least.update({at: fit.halo[at] + fit.align[at] for at in fault.axes if len(fault.axes) == 1})
            fit = fit.grown(fault.axes, step)
        for at in least:
            smaller = (fit.grown([at], n) for n in range((least[at] - fit.halo[at]) // fit.align[at], 0))
            fit = next((own for own in smaller if self._check.fault(own) is None), fit)
        return fit

    def _narrowed(self, fit: _Fit) -> _Fit:
        """Shorten one side of a halo if the reach there is shorter by over a stride, as a causal model's is."""
        for at, reach in () if fit.valid else self._reach.items():
            halo, short = fit.halo[at], fit.aligned(min(reach.forward, reach.back), at)
            if halo - short <= fit.align[at] or halo > fit.aligned(reach.furthest, at):
                continue  # A halo that had to grow shows that the measured reach is too short.
            own = replace(fit, sides={**fit.sides, at: (halo, short) if reach.forward > reach.back else (short, halo)})
            if self._check.fault(own) is None and (reach.is_proven or self._check.holds_on_more_inputs(own, at)):
                fit = own
        return fit

    def _warn_of_waste(self, fit: _Fit, found: Mapping[str, Any]) -> None:
        tiles = {at: fit.aligned(n, at) for at, n in self._given.cut_sizes().items()}
        both = {at: sum(fit.sides.get(at, (halo, halo))) for at, halo in fit.halo.items()}
        if (work := math.prod(1 + both[at] / tile for at, tile in tiles.items())) > max(4, 2 ** len(tiles)):
            _warn(
                f"with halo={found['halo']}, tiles of {tuple(tiles.values())} do {work:.3g} times the work of one "
                f"whole call. Tiles of {tuple(max(n, 8 * fit.halo[at]) for at, n in tiles.items())} would waste "
                "little, if they fit in memory; or blend with SlidingSlicer, which is not exact."
            )

    def _refuse_stretching(self, fit: _Fit, found: Mapping[str, Any]) -> None:
        if fit.multiple != self._multiple:
            raise SlicingError(
                f"the model tiles exactly only at multiples of {found['multiple']}, as one does that resizes to the "
                "size of its input or of a skip connection. At other sizes it stretches its result, which no tile can "
                f"copy. Pass multiple={found['multiple']}: at those sizes the result is the model's own, and any other "
                "input counts as padded at its end to the next multiple."
            )

    def _refuse_moving_reach(self, fit: _Fit, found: Mapping[str, Any]) -> None:
        """Refuse a reach that depends on the values. If it is fixed, many inputs need all the halo, or none more."""
        for at, halo in fit.halo.items():
            if not halo or fit.valid or at in self._check.proven:
                continue
            witnesses = self._check.witnesses(fit, at)
            has_grown = halo > fit.aligned(self._reach[at].furthest, at)
            if witnesses >= _ENOUGH_WITNESSES:
                continue
            if has_grown or (witnesses and not self._check.holds_on_more_inputs(fit, at)):
                raise SlicingError(
                    f"the model's reach on axis {at} depends on the values: a few inputs needed all of "
                    f"halo={found['halo']}, and other data may need more. If it ends in an argmax or a threshold, "
                    "measure it without that step, and pass the step as `finish`. If you know its limit, call "
                    "HaloSlicer with that halo. A step that follows shapes, such as filling holes or thinning, has no "
                    "limit: run it on the merged result."
                )


def _warn(message: str) -> None:
    warn(None, None, f"HaloSlicer.for_model: {message}")


def _by_path(values: Mapping[KeyPath, Any]) -> Any:
    """One value if all outputs agree."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    return {as_written(path): value for path, value in values.items()}
