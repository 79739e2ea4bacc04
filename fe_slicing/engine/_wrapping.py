"""The exit for wrapped arrays: where each axis of a result lies in the input, for its wrapper to go by."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._base import Shape
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine._group import BatchReader
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._plan import Plan, input_shape
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._unwrapping import first_part
from fe_slicing.wrappers._base import ResultAxis, applies, rewrapped
from fe_slicing.wrappers._labels import dims_of, in_order_of
from fe_slicing.wrappers._registry import parts_of, wrapper_of


def wrapped(batch: BatchReader, owner: KeyedSlicer, key: Key, result: Any) -> Any:
    """One merged output, in the kind of its slicer's first input; or of its own key, if that is cut too."""
    if batch.data is batch.given or owner.takes_records:
        return result
    number = batch.number_of(owner)
    cutter, reader = batch.cutters[number or 0], batch.readers[number or 0]
    first = next(iter(reader.data))
    like = first_part(batch.given[first])
    if isinstance(key, str) and key in reader.data:
        own, shape = first_part(batch.given[key]), shape_of(first_part(batch.data[key]))
        if dims_of(own) == dims_of(like) and len(shape) == len(input_shape(reader.plan)):
            like, first = in_order_of(own, like), key
    wrapper = wrapper_of(like)
    if wrapper is None or not applies(wrapper, cutter.was_named):
        return result
    levels = [(owner, reader.plan)] if number is None else cutter.with_plans(reader.plan)
    levels = [(level, plan) for level, plan in levels if number is None or first in level.cuts]
    source = shape_of(first_part(batch.data[first]))
    parts = (part for name in reader.data for part in parts_of(batch.given[name]))
    inputs = [part for part in parts if wrapper_of(part) is wrapper]

    def one(steps: KeyPath, leaf: Any) -> Any:
        leaf = wrapper.unwrap(leaf) if wrapper_of(leaf) is wrapper else leaf  # What the model put on is a piece's.
        axes = None if find(leaf) is None else result_axes(levels, (key, *steps), source, shape_of(leaf))
        return leaf if axes is None else rewrapped(wrapper, leaf, like, inputs, axes)

    structure = nest.Structure(result)
    try:
        return structure.build(map(one, structure.steps(), structure.leaves(result)))
    except SlicingError as error:
        blame(error, f"{owner.name}, key {key!r}")
        raise


def result_axes(
    levels: Sequence[tuple[KeyedSlicer, Plan]], path: KeyPath, source: Shape, result: Shape
) -> list[ResultAxis] | None:
    """None for a result that lies nowhere. An outer level declares all that inner ones do to the axes that it cuts."""
    ins, outs, found = list(range(len(source))), list(range(len(result))), dict[int, ResultAxis]()
    for level, plan in levels:
        placed: Any = level.result_axes(plan, path, tuple(result[at] for at in outs))
        if placed is None:
            return None
        for at, axis in placed.items():
            found.setdefault(outs[at], replace(axis, source=ins[axis.source]))
        if level.makes_grid(path):
            break
        dropped = {at % len(ins) for at in level.dropped_axes}
        outs = [own for at, own in enumerate(outs) if at not in placed or placed[at].source not in dropped]
        ins = [own for at, own in enumerate(ins) if at not in dropped]
    ins = sorted(set(range(len(source))) - {axis.source for axis in found.values()})
    for at, own in _paired([at for at in range(len(result)) if at not in found], ins, result, source).items():
        found[at] = ResultAxis(result[at], own, *((0.0, 1.0) if result[at] == source[own] else ()))
    axes = [found.get(at, ResultAxis(length)) for at, length in enumerate(result)]
    return [
        replace(
            axis,
            is_unchanged=axis.source is not None
            and (axis.start, axis.step, axis.length) == (0, 1, source[axis.source]),
        )
        for axis in axes
    ]


def _paired(outs: Sequence[int], ins: Sequence[int], result: Shape, source: Shape) -> dict[int, int]:
    """The axes that no slicer places keep their order. If some are added or lost, their lengths must tell which."""
    if len(outs) == len(ins):
        return dict(zip(outs, ins, strict=True))
    count = min(len(outs), len(ins))
    options = [
        {(out, at) for out, at in zip(some, others, strict=True) if result[out] == source[at]}
        for some, others in itertools.product(itertools.combinations(outs, count), itertools.combinations(ins, count))
    ]
    best = max(map(len, options))
    return dict(set.intersection(*(pairs for pairs in options if len(pairs) == best)))
