"""A model's total stride on one axis: the least shift of its input that only shifts its outputs."""

import math

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.probing._lengths import Lengths
from fe_slicing.probing._probe import Outputs, Probe, along_only, gaps, largest
from fe_slicing.probing._reach import Reach, overwritten

_MOST_TRIED = 48


def stride_on(probe: Probe, lengths: Lengths, reach: Reach) -> int:
    """A deep path may be too faint for noise to show its stride, so a wild spike is shifted too."""
    axis, length, unit = lengths.axis, reach.length, lengths.unit
    noise, spike = probe.noise(lengths.sizes(length)), slice(length // 2 + 1, length // 2 + 2)
    inputs = [noise, *(overwritten(probe, noise, axis, spike, value) for value in reach.wild)]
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
    """Away from the ends. Beside a spike, rounding is in proportion to the values at that position."""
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
