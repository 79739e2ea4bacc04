"""Putting an input's metadata back on a result, by working out where each axis of the result lies in the input."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._base import Shape
from fe_slicing.backend._places import dtype_of, shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine import _marking as marking
from fe_slicing.engine._job import Job
from fe_slicing.engine._nodata import Holes
from fe_slicing.errors import blaming
from fe_slicing.geometry._plan import Plan, input_shape
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._unwrapping import first_part
from fe_slicing.sources._described import space_of
from fe_slicing.wrappers._base import ResultAxis, applies, declaring, rewrapped
from fe_slicing.wrappers._labels import dims_of, in_order_of
from fe_slicing.wrappers._registry import parts_of, wrapper_of
from fe_slicing.wrappers._space import Space


def wrapped(job: Job, owner: KeyedSlicer, key: Key, result: Any, holes: Mapping[int, Holes] | None = None) -> Any:
    """One merged output, wrapped like the cut input of the same key, or else like its slicer's first input.

    `holes` are those of the pieces that ran. Without them, the result only declares its nodata.
    """
    if job.data is job.given or owner.takes_records:
        return result
    declared: dict[KeyPath, Any] = {}
    if job.nodata is not None:
        result = _with_holes(job, owner, key, result, holes, declared)
    number = job.numbers.get(owner)
    cutter, reader = job.cutters[number or 0], job.readers[number or 0]
    first = next(iter(reader.data))
    like = first_part(job.given[first])
    if isinstance(key, str) and key in reader.data:
        own, shape = first_part(job.given[key]), shape_of(first_part(job.data[key]))
        if dims_of(own) == dims_of(like) and len(shape) == len(input_shape(reader.plan)):
            like, first = in_order_of(own, like), key
    wrapper = wrapper_of(like)
    if wrapper is None or not applies(wrapper, any(level.declared.layout for level in cutter.parts)):
        return result
    levels, source = _levels(job, owner, first), shape_of(first_part(job.data[first]))
    parts = (part for name in reader.data for part in parts_of(job.given[name]))
    inputs = [part for part in parts if wrapper_of(part) is wrapper]

    def one(steps: KeyPath, leaf: Any) -> Any:
        leaf = wrapper.unwrap(leaf) if wrapper_of(leaf) is wrapper else leaf  # It describes only a piece.
        axes = None if find(leaf) is None else result_axes(levels, (key, *steps), source, shape_of(leaf))
        if axes is not None and job.nodata is not None:
            return declaring(wrapper, wrapper.wrap(leaf, like, axes), declared.get(steps))
        return leaf if axes is None else rewrapped(wrapper, leaf, like, inputs, axes)

    structure = nest.Structure(result)
    with blaming(f"{owner.name}, key {key!r}"):
        return structure.build(map(one, structure.steps(), structure.leaves(result)))


def _with_holes(
    job: Job, owner: KeyedSlicer, key: Key, result: Any, holes: Mapping[int, Holes] | None, declared: dict[KeyPath, Any]
) -> Any:
    """The output with its holes marked. `declared` gets each array's nodata value."""

    def one(steps: KeyPath, leaf: Any) -> Any:
        path, shape = (key, *steps), shape_of(leaf)
        if find(leaf) is None or (axes := axes_in_input(job, owner, path, shape)) is None:
            return leaf
        marker = marking.marker_for(job, owner, path, dtype_of(leaf), shape)
        declared[steps] = marker.declared
        if holes is not None:
            found = marking.holes_at(job, holes.values(), axes, (slice(None),) * len(shape))
            leaf, declared[steps] = marking.in_memory(job, leaf, found, marker)
        return leaf

    structure = nest.Structure(result)
    with blaming(f"{owner.name}, key {key!r}"):
        return structure.build(map(one, structure.steps(), structure.leaves(result)))


def axes_in_input(job: Job, owner: KeyedSlicer, path: KeyPath, shape: Shape) -> list[ResultAxis] | None:
    """Where each axis of an output array lies in the first input that its slicer cuts; or None if nowhere."""
    reader = job.readers[job.numbers.get(owner, 0)]
    return result_axes(_levels(job, owner, next(iter(reader.data))), path, input_shape(reader.plan), shape)


def _levels(job: Job, owner: KeyedSlicer, key: Key) -> list[tuple[KeyedSlicer, Plan]]:
    """The levels of a cutter that cut this key, with their plans. An unslicer has the first cutter's plan."""
    if (number := job.numbers.get(owner)) is None:
        return [(owner, job.plans[0])]
    levels = job.cutters[number].with_leading_plans(job.plans[number])
    return [(level, plan) for level, plan in levels if key in level.cuts]


def input_space(job: Job, number: int = 0) -> Space:
    """Where the cells lie of the first input that a cutter cuts."""
    plan, first = job.plans[number], next(iter(job.readers[number].data))
    space = space_of(first_part(job.given[first]), len(input_shape(plan)))
    return space.cut_along(plan.piece(0).axes)


def result_axes(
    levels: Sequence[tuple[KeyedSlicer, Plan]], path: KeyPath, source: Shape, result: Shape
) -> list[ResultAxis] | None:
    """None if the result has no place in the input. Where two levels cut the same axis, the outer one decides."""
    ins, outs, found = list(range(len(source))), list(range(len(result))), dict[int, Any]()
    for level, plan in levels:
        placed: Any = level.declared.result_axes(plan, path, tuple(result[at] for at in outs))
        if placed is None:
            return None
        for at, axis in placed.items():
            found.setdefault(outs[at], replace(axis, source=ins[axis.source]))
        if level.declared.makes_grid(path):
            break
        dropped = {at % len(ins) for at in level.declared.dropped_axes}
        outs = [own for at, own in enumerate(outs) if at not in placed or placed[at].source not in dropped]
        ins = [own for at, own in enumerate(ins) if at not in dropped]
    ins = sorted(set(range(len(source))) - {axis.source for axis in found.values()})
    for at, own in _paired([at for at in range(len(result)) if at not in found], ins, result, source).items():
        found[at] = ResultAxis(result[at], own, *((0.0, 1.0) if result[at] == source[own] else ()))
    for at, axis in found.items():
        found[at] = replace(axis, is_unchanged=(axis.start, axis.step, axis.length) == (0, 1, source[axis.source]))
    return [found.get(at, ResultAxis(length)) for at, length in enumerate(result)]


def _paired(outs: Sequence[int], ins: Sequence[int], result: Shape, source: Shape) -> dict[int, int]:
    """Match the uncut axes of a result with the input's, in order. If their numbers differ, go by their lengths."""
    if len(outs) == len(ins):
        return dict(zip(outs, ins, strict=True))
    count = min(len(outs), len(ins))
    options = [
        {(out, at) for out, at in zip(some, others, strict=True) if result[out] == source[at]}
        for some, others in itertools.product(itertools.combinations(outs, count), itertools.combinations(ins, count))
    ]
    best = max(map(len, options))
    return dict(set.intersection(*(pairs for pairs in options if len(pairs) == best)))
