"""The rule of `check_slicer` for `store` and `memory`: blocks must make up the result of a plain call."""

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.engine._function import Function
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer, for_one_key
from fe_slicing.store._blocks import Blocks, Owned, Results
from fe_slicing.testing._rules import Broken, case, compare, compare_ids
from fe_slicing.testing._trial import Trial

Model = Callable[[np.ndarray], np.ndarray]
_MOST_BLOCKS = 64


def unchanged(piece: np.ndarray) -> np.ndarray:
    return piece


def marked(piece: np.ndarray) -> np.ndarray:
    """A model whose results disagree where pieces overlap, so that blending shows. Equal pieces get equal results."""
    if piece.dtype.kind not in "iufc":
        return piece
    return piece + piece.dtype.type(zlib.crc32(piece.tobytes()) % 3)


def check_own_blocks(trial: Trial) -> None:
    """For a slicer that both cuts and merges."""
    keyed, batch = for_one_key(trial.fresh(), trial.key), trial.batch_of(trial.example)
    if trial.streams and not any(level.skips for level in keyed.flattened()):
        check_blocks([keyed], batch, trial.key)


def check_blocks(
    slicers: Sequence[KeyedSlicer], batch: Data, key: Key, plain_call: Callable[[Model], np.ndarray] | None = None
) -> None:
    """Blocks of several sizes must give what `plain_call` does, or else what one block of everything does."""
    for model in (unchanged, marked):
        try:
            blocks = Blocks(Function(for_key(model, batch, key), slicers), slicers, batch, [key], None)
        except SlicingError:  # `store` refuses it, so it gives no wrong result there.
            return
        blocks.probe()
        expected = None if plain_call is None else plain_call(model)
        for everything in _divisions(blocks):
            with case(f"in {len(everything)} block{'s' * (len(everything) > 1)} of `store` or `memory`"):
                result = _assembled(blocks, everything, batch, key)
                expected = result if expected is None else expected
                (compare_ids if blocks.renumbered else compare)(result, expected)
        if blocks.renumbered:  # Marks would turn the background into objects.
            return


def for_key(model: Model, batch: Data, key: Key) -> Callable[..., dict[Key, Any]]:
    positions = [name for name in batch if isinstance(name, int)]

    def call(*args: Any, **named: Any) -> dict[Key, Any]:
        return {key: model(named[key] if isinstance(key, str) else args[positions.index(key)])}

    return call


def _divisions(blocks: Blocks) -> Iterator[list[Owned]]:
    """One block; two and three along each axis; and the smallest that there can be."""
    counts, seen = [split.axis.count for split in blocks.splits], []
    for parts in (1, 2, 3, max(counts, default=1)):
        sizes = [-(-count // parts) for count in counts]
        if sizes not in seen and (parts <= 2 or math.prod(min(parts, count) for count in counts) <= _MOST_BLOCKS):
            seen.append(sizes)
            yield blocks.divided(sizes)


def _assembled(blocks: Blocks, everything: Sequence[Owned], batch: Data, key: Key) -> np.ndarray:
    # Each block gets its own copy of the job, as on a cluster or after a resume.
    results: list[Results] = [_copied(blocks).compute(owned, batch) for owned in everything]
    values = [blocks.taken(key, owned, result) for owned, result in zip(everything, results, strict=True)]
    tables = [result.tables.get(key, {}) for result in results]
    if blocks.renumbered and len(everything) > 1:
        for table in tables:
            _check_table(table)
        values = list(map(np.take, _copied(blocks).lookups(key, tables), values))
    target = blocks.targets[key]
    whole = np.zeros(target.shape, target.dtype)
    for owned, own in zip(everything, values, strict=True):
        whole[target.region(owned)] = own
    return whole


def _copied(blocks: Blocks) -> Blocks:
    with contextlib.suppress(TypeError):  # A plan that cannot be copied still works in one process.
        return copy.deepcopy(blocks, {id(value): value for value in blocks.data.values()})
    return blocks


def _check_table(table: Any) -> None:
    if not isinstance(table, Mapping) or any(np.asarray(entry).dtype.kind not in "biufc" for entry in table.values()):
        raise Broken(f"`table` must return a dict of arrays of numbers, which a file can hold, but returned {table!r}")
