"""Which input lengths a model accepts, and the lengths of its outputs."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.probing._probe import ModelFailed, Probe, Sizes, named

MOST_CELLS = 1 << 23  # The limit for a test input, on the product of its cut axes' lengths.
_LONG_WAY = 1 << 18
_Shapes = dict[KeyPath, tuple[int, ...]]


@dataclass(frozen=True)
class Lengths:
    """A model's lengths on one cut axis.

    Attributes:
        axis: The cut axis.
        thin: A small length for each cut axis, at which the model runs.
        step: On `axis`, the model accepts the length in `thin` plus any multiple of this.
        out_axes: Where the axis lies in each output.
        scales: Output cells for each input cell, for each output.
        loss: How many input cells the model crops off, measured at a length where rounding loses no further cells.
    """

    axis: int
    thin: Sizes
    step: int
    out_axes: dict[KeyPath, int]
    scales: dict[KeyPath, Fraction]
    loss: int

    @property
    def multiple(self) -> int:
        return 1 if self.thin[self.axis] % self.step else self.step

    @property
    def unit(self) -> int:
        """Every tile must start on a multiple of this, judging by lengths alone. The total stride may be larger."""
        return math.lcm(self.step, *(scale.denominator for scale in self.scales.values()))

    def at_least(self, length: int) -> int:
        """The smallest length from `length` on that the model is known to accept."""
        length = max(length, self.thin[self.axis])
        return length + (self.thin[self.axis] - length) % self.step

    def sizes(self, length: int) -> Sizes:
        return {**self.thin, self.axis: length}


def thin_sizes(probe: Probe) -> Iterator[Sizes]:
    """Small sizes that the model takes, the smallest first. It raises if there are none."""
    least, example = 256 if len(probe.axes) == 1 else 8, probe.inputs[0].shape
    sides = [least * factor for factor in (1, 2, 4, 8, 16, 32, 64, 3, 6, 12, 7, 15, 21, 45)]
    failure, any_taken = None, False
    for sizes in [*(dict.fromkeys(probe.axes, side) for side in sides), {at: example[at] for at in probe.axes}]:
        if math.prod(sizes.values()) > MOST_CELLS // 4:
            continue
        try:
            first = probe(arrays := probe.noise(sizes))
        except ModelFailed as error:
            failure = error
            continue
        if any(value.size == 0 for value in first.values()):
            continue
        if found := probe.disagreement(probe(arrays), first):
            raise SlicingError(
                f"{named(found[0])} differs from call to call on one input, so no tiling can equal it. Turn off "
                "dropout and other randomness, as with model.eval()."
            )
        any_taken = True
        yield sizes
    if not any_taken:
        raise SlicingError(
            f"the model takes no small input like the example: {failure or 'its outputs are empty'}. Check that "
            "model(example) runs, with the batch axis if it needs one."
        ) from failure


def lengths_on(probe: Probe, thin: Sizes, axis: int) -> Lengths:
    @cache
    def shapes(length: int) -> _Shapes:
        arrays = probe.made({**thin, axis: length}, lambda shape: 0.5)
        return {path: value.shape for path, value in probe(arrays).items()}

    first, step = thin[axis], _step(shapes, thin[axis], axis)
    out_axes, scales, losses = {}, {}, []
    for path in shapes(first):
        out_axes[path], far = _followed(shapes, path, first, step, axis)

        def returned(length: int, path: KeyPath = path) -> int:
            return shapes(length)[path][out_axes[path]]

        low, high = (_next_jump(returned, start, step) for start in (first, far))
        scale = Fraction(returned(high) - returned(low), high - low)
        if 1 not in scale.as_integer_ratio():  # A ratio such as 160/441 can only be measured on a long input.
            far = max(far, first + _LONG_WAY * first // math.prod(thin.values()) // step * step)
            high = _next_jump(returned, far, step)
            scale = _simplest(returned(high) - returned(low), high - low)
        scales[path] = scale
        losses.append(math.ceil(high - returned(high) / scale))
    return Lengths(axis, thin, step, out_axes, scales, max(losses, key=abs))


def _step(shapes: Callable[[int], _Shapes], first: int, axis: int) -> int:
    """The smallest step between accepted lengths. Each is tested on several lengths, since one may pass by chance."""
    divisors = {n for n in range(1, min(first, 4096) + 1) if first % n == 0}
    for step in sorted(divisors | {2**n for n in range(8)}):
        try:
            for times in (1, 2, 3, 4, 7, 8):
                shapes(first + times * step)
        except ModelFailed as error:
            failure = error
        else:
            return step
    raise ModelFailed(
        f"the model seems to take only the length {first} on axis {axis} ({failure}), and tiles with halos vary in "
        "length. Let it take any length, or use SlidingSlicer with windows of its size"
    ) from failure


def _followed(shapes: Callable[[int], _Shapes], path: KeyPath, first: int, step: int, axis: int) -> tuple[int, int]:
    """The axis of an output that grows with a cut axis, and an input length at which it has grown."""
    for times in (4, 32):
        far = first + max(times * first // step, 1) * step
        before, after = shapes(first)[path], shapes(far)[path]
        grown = [at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b]
        if len(grown) == 1 and len(before) == len(after) and after[grown[0]] > before[grown[0]]:
            return grown[0], far
        if grown:
            break
    raise SlicingError(
        f"{named(path)} has shape {before} for a length of {first} on axis {axis}, and {after} for {far}, so it is no "
        "map that tiles could fill. If there are other outputs, name them in `unslice`, and merge or drop this one "
        "with an unslicer. For a classifier, use SlidingSlicer with unslice_mode='grid'."
    )


def _next_jump(returned: Callable[[int], int], start: int, step: int) -> int:
    """The first length after `start` for which the output is longer."""
    high = 1
    while returned(start + high * step) <= returned(start):
        if high * step > 64 * start:
            raise SlicingError(f"the output stops growing at a length of {start}. Use SlidingSlicer with such windows.")
        high *= 2
    lengths = range(start, start + high * step, step)
    return start + step * bisect_right(lengths, returned(start), lo=high // 2 + 1, key=returned)


def _simplest(gained: int, added: int) -> Fraction:
    """The simplest fraction near `gained / added` whose error is under one input cell or one output cell."""
    exact = Fraction(gained, added)
    near = map(exact.limit_denominator, range(1, 1025))
    return next((scale for scale in near if scale and abs(scale * added - gained) < max(1, float(scale))), exact)
