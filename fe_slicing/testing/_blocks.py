"""The rule of `check_slicer` for `store` and `memory`: the blocks, put together, must equal a plain call's result.

An unslicer that sets `fills_block` is tested together with built-in slicers that cut for it. It need not work with
every slicer or on every axis, so a case is checked only if its plain call succeeds.
"""

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.engine._function import Function
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._sinks import Block, InMemory
from fe_slicing.engine._sweep import Sweep
from fe_slicing.geometry._reader import Data
from fe_slicing.merge._base import Merger
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._concat import ConcatSlicer
from fe_slicing.slicer._halo import HaloSlicer
from fe_slicing.slicer._keys import KeyedSlicer, for_one_key
from fe_slicing.slicer._sliding import SlidingSlicer
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._splits import Unfit
from fe_slicing.store._targets import Owned
from fe_slicing.testing._rules import Broken, agreement, case, compare, compare_ids
from fe_slicing.testing._skipping import knows_all_skipped
from fe_slicing.testing._trial import Trial

Model = Callable[[np.ndarray], np.ndarray]
_MOST_BLOCKS = 64
_MOST_AXES_AT_ONCE = 3


class _Called(NamedTuple):
    result: np.ndarray
    merger: Merger


def _marked(piece: np.ndarray) -> np.ndarray:
    """A model whose results disagree where pieces overlap, so that blending shows. Equal pieces get equal results."""
    if piece.dtype.kind not in "iufc":
        return piece
    return piece + piece.dtype.type(zlib.crc32(piece.tobytes()) % 3)


def check_blocks(trial: Trial) -> None:
    if trial.backend != "np" or trial.example.dtype.kind in "OSU" or not trial.streams:
        return
    if trial.cuts:
        keyed = for_one_key(trial.fresh(), trial.key)
        if not any(level.skips for level in keyed.parts):
            _check_sizes([keyed], trial.batch_of(trial.example), trial.key)
    elif leaf_merger(trial.merger(trial.cut())).fills_block:
        for axes in _groups_of_axes(trial):
            _check_unslicer(trial, axes)


def _check_sizes(
    slicers: Sequence[KeyedSlicer], batch: Data, key: Key, plain_call: Callable[[Model], _Called] | None = None
) -> None:
    """Blocks of several sizes must give the result of `plain_call`; or, without it, the result of a single block."""
    for model in (np.asarray, _marked):
        try:
            blocks = Blocks(Function(_for_key(model, batch, key), slicers), batch, "store")
            blocks.learn(1 << 30)
        except Unfit:  # `store` refuses this slicer, so it cannot give a wrong result.
            return
        expected = None if plain_call is None else plain_call(model).result
        for everything in _divisions(blocks):
            with case(f"in {len(everything)} block{'s' * (len(everything) > 1)} of `store` or `memory`"):
                result = _assembled(blocks, everything, key)
                expected = result if expected is None else expected
                (compare_ids if blocks.targets[key].renumbers else compare)(result, expected)
        # Skip `_marked`: adding to instance ids would turn the background into objects.
        if blocks.targets[key].renumbers:
            return


def _for_key(model: Model, batch: Data, key: Key) -> Callable[..., dict[Key, Any]]:
    positions = [name for name in batch if isinstance(name, int)]

    def call(*args: Any, **named: Any) -> dict[Key, Any]:
        return {key: model(named[key] if isinstance(key, str) else args[positions.index(key)])}

    return call


def _divisions(blocks: Blocks) -> Iterator[list[Owned]]:
    """The divisions into blocks to try: one block, two and three along each axis, and the smallest possible blocks."""
    counts, seen = [split.axis.count for split in blocks.splits], []
    for parts in (1, 2, 3, max(counts, default=1)):
        sizes = [-(-count // parts) for count in counts]
        if sizes not in seen and (parts <= 2 or math.prod(min(parts, count) for count in counts) <= _MOST_BLOCKS):
            seen.append(sizes)
            yield blocks.divided(sizes)


def _assembled(blocks: Blocks, everything: Sequence[Owned], key: Key) -> np.ndarray:
    # Each block gets its own copy of the job, as on a cluster or after a resume.
    results = [_copied(blocks).compute(owned) for owned in everything]
    values = [result.values[key] for result in results]
    if (target := blocks.targets[key]).renumbers and len(everything) > 1:
        tables = [_checked_table(result.tables.get(key, {})) for result in results]
        values = list(map(np.take, _copied(blocks).lookups(key, tables), values))
    whole = np.zeros(target.shape, target.dtype)
    for owned, own in zip(everything, values, strict=True):
        whole[target.region(owned)] = own
    return whole


def _copied(blocks: Blocks) -> Blocks:
    with contextlib.suppress(TypeError):  # A plan that cannot be copied still works in one process.
        return copy.deepcopy(blocks, {id(value): value for value in blocks.job.data.values()})
    return blocks


def _checked_table(table: Any) -> Any:
    if not isinstance(table, Mapping) or any(np.asarray(entry).dtype.kind not in "biufc" for entry in table.values()):
        raise Broken(f"`table` must return a dict of arrays of numbers, which a file can hold, but returned {table!r}")
    return table


def _check_unslicer(trial: Trial, axes: list[int]) -> None:
    """Check the unslicer with built-in slicers that cut these axes.

    If it gives the example back from pieces without padding, it must also do so from padded pieces.
    """
    example, window, core = trial.example, _size(trial, axes, 2, 2), _size(trial, axes, 3, 1)
    unpadded = [
        *([_chunks(trial, axes[0])] if len(axes) == 1 else []),
        SlidingSlicer(window, unslice=None, overlap=0.5, pad_mode="partial"),
        SlidingSlicer(window, unslice=None, overlap=0.25, pad_mode="cover"),
        HaloSlicer(core, 1, unslice=None),
    ]
    padded = [SlidingSlicer(window, unslice=None, pad_mode="edge"), HaloSlicer(core, 1, unslice=None, pad_mode="edge")]
    results = [_check_beside(trial, cutter) for cutter in unpadded]
    gives_example = all(x is not None and x.shape == example.shape and agreement(x, example).all() for x in results)
    for cutter in padded:
        if (result := _check_beside(trial, cutter)) is not None and gives_example:
            with case(f"beside {cutter!r}, whose pieces begin at piece.origin and hold padding"):
                compare(result, example)
    if gives_example and knows_all_skipped(trial.merger(trial.cut())):
        _check_fill(trial, axes[0])


def _keyed(trial: Trial, cutter: Slicer) -> list[KeyedSlicer]:
    return [KeyedSlicer(cutter, (trial.key,), ()), KeyedSlicer(trial.fresh(), (), (trial.key,))]


def _plain_call(trial: Trial, cutter: Slicer, model: Model) -> _Called:
    batch, sink = {trial.key: trial.example}, InMemory()
    function = Function(_for_key(model, batch, trial.key), _keyed(trial, cutter))
    job = function.resolve(batch)
    Sweep(Pieces(job), function.model_for(job), [Block(None, (), range(job.count))], sink).run()
    return _Called(np.array(sink.values[trial.key]), leaf_merger(sink.mergers.by_key[trial.key]))


def _attempt(trial: Trial, cutter: Slicer, model: Model = np.asarray) -> _Called | None:
    with contextlib.suppress(Exception):
        return _plain_call(trial, cutter, model)
    return None


def _check_beside(trial: Trial, cutter: Slicer) -> np.ndarray | None:
    """Returns the result of a plain call, or None if the unslicer does not work beside this slicer."""
    called = _attempt(trial, cutter)
    if called is None or (not called.merger.renumbers and _attempt(trial, cutter, _marked) is None):
        return None
    with case(f"beside {cutter!r}"):
        _check_sizes(_keyed(trial, cutter), {trial.key: trial.example}, trial.key, partial(_plain_call, trial, cutter))
    return called.result


def _groups_of_axes(trial: Trial) -> list[list[int]]:
    """The sets of axes to cut: each axis alone, and then several together.

    If the unslicer works on no single axis, try the last two and the last three axes together.
    """
    if axes := _axes_to_cut(trial):
        return [[axis] for axis in axes] + ([axes[-_MOST_AXES_AT_ONCE:]] if len(axes) > 1 else [])
    axes = [axis for axis, length in enumerate(trial.example.shape) if length > 1]
    return [axes[-count:] for count in range(2, min(len(axes), _MOST_AXES_AT_ONCE) + 1)]


def _axes_to_cut(trial: Trial) -> list[int]:
    """The axes that can be cut singly and that the unslicer's result keeps.

    If the unslicer mixes values along just one of several such axes, as a softmax does, that is taken for the channel
    axis and left out.
    """
    shape, out_axes, works = trial.example.shape, {}, False
    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        if (called := _attempt(trial, _chunks(trial, axis))) is None:
            continue
        works, declared = True, called.merger.out_axes
        if declared and axis in declared:
            out_axes[axis] = declared[axis]
        elif not declared and called.result.shape[axis : axis + 1] == (shape[axis],):
            out_axes[axis] = axis
    if works and not out_axes:
        raise Broken(
            "its merger sets fills_block, but its result keeps the length of no axis that was cut. Cover "
            "context.block, and set out_axes if the axes move"
        )
    mixed = [axis for axis in out_axes if _mixes(trial, axis, out_axes)]
    return [axis for axis in out_axes if [axis] != mixed or len(out_axes) == 1]


def _mixes(trial: Trial, axis: int, out_axes: Mapping[int, int]) -> bool:
    """Whether changing the input at position 0 of the axis changes the result at other positions."""
    example, cutter = trial.example, _chunks(trial, axis)
    before = _attempt(trial, cutter)
    if before is None or before.merger.renumbers or not 0 <= out_axes[axis] < before.result.ndim:
        return False
    for value in (example.min(), example.max()):
        changed = example.copy()
        np.moveaxis(changed, axis, 0)[0] = value
        after = _attempt(replace(trial, example=changed), cutter)
        if after is None or after.result.shape != before.result.shape:
            continue
        if not np.moveaxis(agreement(after.result, before.result), out_axes[axis], 0)[1:].all():
            return True
    return False


def _size(trial: Trial, axes: Collection[int], parts: int, least: int) -> tuple[int, ...]:
    """A window that cuts the example into about this many parts along each of the axes."""
    return tuple(max(least, -(-n // parts)) if axis in axes else -1 for axis, n in enumerate(trial.example.shape))


def _chunks(trial: Trial, axis: int) -> Slicer:
    return ConcatSlicer(_size(trial, [axis], 3, 1)[axis], unslice=None, axis=axis)


def _check_fill(trial: Trial, axis: int) -> None:
    """The merger must write the fill where pieces were skipped, as `store` does for a block that is wholly skipped."""
    size = _size(trial, [axis], 3, 1)
    first = trial.example[tuple(slice(None if length == -1 else length) for length in size)]
    cutter = SlidingSlicer(size, unslice=None, pad_mode="partial", skip=partial(np.array_equal, first), fill=1)
    if (called := _attempt(trial, cutter)) is not None:
        with case("in the cells of a skipped piece, which should get context.fill"):
            compare(called.result[tuple(map(slice, first.shape))], np.ones(first.shape))
