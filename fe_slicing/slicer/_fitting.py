"""`HaloSlicer.for_model`: from a model's measurements to a slicer's arguments, checked against the model."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._registry import refuse_under_tracing, trainer_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._windows import ceil_div
from fe_slicing.probing._lengths import Lengths, lengths_on, thin_sizes
from fe_slicing.probing._probe import ModelFailed, Probe, Sizes, arguments_in, named
from fe_slicing.probing._reach import Reach, reach_on
from fe_slicing.probing._stride import stride_on
from fe_slicing.slicer._checking import Check, Fault, Fit
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._names import with_names
from fe_slicing.slicer._options import as_written, numbered, written_out
from fe_slicing.slicer._unwrapping import unwrapped

MEASURED = ("halo", "valid", "scale", "out_axes")
_ENOUGH_WITNESSES = 3
_MOST_COLOURS = 4
_LONGEST_STRIDE = {1: 1 << 18, 2: 1 << 12, 3: 1 << 10}  # By the number of cut axes.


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
    given = keyed.slicer
    probe = Probe(model, bare, cuts, list(given._fe_tile), given.unslice_inputs)
    if misfits := [own.shape for own in probe.inputs if not given._fe_fits(len(own.shape))]:
        raise SlicingError(
            f"example has shape {misfits[0]}, but tile_size has {len(numbered(given._fe_size))} entries. Give one for "
            "each axis, with -1 for an axis that is not cut, or `...` for any number of those."
        )
    _refuse_long_strides(given)
    try:
        keeping_state = trainer.keeping_state(model) if trainer else contextlib.nullcontext()
        with keeping_state, TrainingMode(model, gradients=False, workers=1).watching():
            return _as_given(_measured(given, probe), given)
    except SlicingError as error:
        *others, last = (probe.inputs[0].shape[at] for at in probe.axes)
        if others and last <= _MOST_COLOURS < min(others) // 4:
            hint = f"tile_size cuts an axis of length {last}. If that holds channels, give it -1: (64, 64, -1)."
            error.args = (f"{error} {hint}",)
        raise


def _refuse_long_strides(given: Any) -> None:
    for at, align in given._fe_align.items():
        most = _LONGEST_STRIDE[min(3, len(given._fe_align))]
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
    """By name, if the tile was."""
    if not (layout := given._fe_layout):
        return found
    cut = [name for name, size in zip(layout, given._fe_size, strict=True) if size not in (..., -1)]
    return {name: with_names(value, cut if name == "out_axes" else layout) for name, value in found.items()}


class _Fitting:
    def __init__(self, given: Any, probe: Probe, thin: Sizes) -> None:
        self._given, self._probe = given, probe
        self._lengths = {at: lengths_on(probe, thin, at) for at in probe.axes}
        for path in probe.ranks:
            if len({own.out_axes[path] for own in self._lengths.values()}) < len(thin):
                raise SlicingError(f"{named(path)} has the cut axes flattened into one. Reshape it to a map.")
        self._reach: dict[int, Reach] = {}
        self._align = {at: self._measure(own) for at, own in self._lengths.items()}
        self._multiple = {at: math.lcm(own.multiple, given._fe_multiple[at]) for at, own in self._lengths.items()}
        self._check = Check(given, probe, self._lengths, [at for at, own in self._reach.items() if own.is_proven])

    def _measure(self, lengths: Lengths) -> int:
        """Notes the reach, and returns the stride. The reach counts from borders that tiles can have."""
        at, tile = lengths.axis, self._given._fe_tile[lengths.axis]
        self._reach[at] = reach_on(self._probe, lengths, lengths.unit, tile)
        stride = stride_on(self._probe, lengths, self._reach[at])
        if self._reach[at].border % stride:
            self._reach[at] = reach_on(self._probe, lengths, stride, tile)
        return math.lcm(stride, self._given._fe_align[at])

    def arguments(self) -> dict[str, Any]:
        self._check_wrapping()
        found = self._check.by_axis(fit := self._exact())
        self._refuse_stretching(fit, found)
        self._refuse_moving_reach(fit, found)
        self._warn_of_waste(fit, found)
        each = {path: self._check.by_output(path) for path in self._probe.ranks}
        return found | {
            name: _by_path({path: own[name] for path, own in each.items()}) for name in ("scale", "out_axes")
        }

    def _check_wrapping(self) -> None:
        wrapping, modes = {at for at, reach in self._reach.items() if reach.wraps}, self._given._fe_pad_modes
        wrapped = {at for at, mode in modes.items() if mode == "wrap"}
        needed = {at: "wrap" if at in wrapping else None for at in self._reach}
        right = describe(written_out(needed, self._given._fe_size, None))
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

    def _exact(self) -> Fit:
        """The first arguments that pass the check."""
        losses = {at: own.loss for at, own in self._lengths.items()}
        if max(losses.values()) > 0 and not any(reach.forward for reach in self._reach.values()):
            halves = {at: ceil_div(max(0, loss), 2) for at, loss in losses.items()}
            if self._check.fault(fit := Fit(halves, self._align, self._multiple, valid=True)) is None:
                return fit
        halo, align = {}, {}
        for at, stride in self._align.items():
            # A slicer lets a result be longer by less than `align`, and shorter by up to `halo` if `align` is above 1.
            align[at] = ceil_div(max(1 - losses[at], 2 * (losses[at] > 0)) or 1, stride) * stride
            halo[at] = ceil_div(max(self._reach[at].furthest, losses[at]), align[at]) * align[at]
        faults: list[Fault] = []
        for multiple in [self._multiple, *([align] * (self._multiple != align))]:
            if (found := self._grown(Fit(halo, align, multiple), faults)) is not None:
                return found
        raise SlicingError(
            f"no halo made tiles equal the whole on the axes {list(faults[0].axes)}: {faults[0].cause}. Blend windows "
            "with SlidingSlicer(..., overlap=0.5, unslice_mode='gaussian')."
        )

    def _grown(self, fit: Fit, faults: list[Fault]) -> Fit | None:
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

    def _warn_of_waste(self, fit: Fit, found: Mapping[str, Any]) -> None:
        tiles = {at: fit.aligned(n, at) for at, n in self._given._fe_tile.items()}
        if (work := math.prod(1 + 2 * fit.halo[at] / tile for at, tile in tiles.items())) > max(4, 2 ** len(tiles)):
            _warn(
                f"with halo={found['halo']}, tiles of {tuple(tiles.values())} do {work:.3g} times the work of one "
                f"whole call. Tiles of {tuple(max(n, 8 * fit.halo[at]) for at, n in tiles.items())} would waste "
                "little, if they fit in memory; or blend with SlidingSlicer, which is not exact."
            )

    def _refuse_stretching(self, fit: Fit, found: Mapping[str, Any]) -> None:
        if fit.multiple != self._multiple:
            raise SlicingError(
                f"the model tiles exactly only at multiples of {found['multiple']}, as one does that resizes to the "
                "size of its input or of a skip connection. At other sizes it stretches its result, which no tile can "
                f"copy. Pass multiple={found['multiple']}: at those sizes the result is the model's own, and any other "
                "input counts as padded at its end to the next multiple."
            )

    def _refuse_moving_reach(self, fit: Fit, found: Mapping[str, Any]) -> None:
        """A fixed reach is needed in full by many inputs, or else is exceeded by none."""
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
