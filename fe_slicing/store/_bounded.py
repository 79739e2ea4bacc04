"""A plain call with `memory`: the blocks of `store`, put together in memory."""

import math
from collections.abc import Sequence
from typing import Any

from fe_slicing._files import working_directory
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._memory import check_fits_memory
from fe_slicing.backend._places import Place, dtype_of
from fe_slicing.backend._registry import backend_of, refuse_under_tracing
from fe_slicing.config._arguments import Key
from fe_slicing.engine._function import Function
from fe_slicing.engine._group import BatchReader
from fe_slicing.engine._run import progress_bar
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._unwrapping import unwrapped
from fe_slicing.store._blocks import Blocks, Owned, Results
from fe_slicing.store._budget import Budget
from fe_slicing.store._splits import check_streaming


def in_blocks(function: Function, given: Data, memory: int) -> Any:
    """What the function's plain call returns."""
    refuse_under_tracing("memory", dict(given))
    as_given = function.slicers_for(given)
    slicers, data = unwrapped(as_given, given)
    check_streaming(slicers, is_stored=False)
    blocks = Blocks(function, slicers, data, None, working_directory(), memory)
    # A device refuses a result that is too large by itself.
    if all(backend_of(result).is_on_host(result) for result in blocks.probe()[1].values()):
        check_fits_memory(sum(math.prod(own.shape) * dtypes.bits(own.dtype) // 8 for own in blocks.targets.values()))
    budget = Budget(blocks, 0, memory)
    sizes = budget.grown(budget.choose(memory, 1, [1] * len(blocks.splits)), memory)
    budget.adopt(sizes, memory)
    results = _joined(blocks, blocks.divided(sizes), budget.slab_bytes(sizes, memory))
    batch = BatchReader(as_given, given, ReadOptions(gradients=False, skips=False), plans=blocks.plans)
    owners = {id(bare): own for bare, own in zip(slicers, as_given, strict=True)}
    for key, result in results.items():
        results[key] = wrapped(batch, owners[id(blocks.owners[key])], key, blocks.home.put(result, ours=True))
    return blocks.keys.rebuilt(results)


def _joined(blocks: Blocks, everything: Sequence[Owned], slab_bytes: int) -> dict[Key, Any]:
    whole: dict[Key, Any] = {}
    tables: dict[Key, list[Any]] = {key: [] for key in blocks.renumbered}
    with progress_bar(len(everything), "block", blocks.function.progress) as show:

        def put(number: int, results: Results) -> None:
            for key, target in blocks.targets.items():
                values = blocks.taken(key, everything[number], results)
                if len(everything) == 1:
                    whole[key] = values
                    continue
                values = values if _is_in_place(values) and key not in tables else to_number(values)
                if key not in whole:
                    backend: Any = backend_of(values)
                    whole[key] = backend.buffer(target.shape, None, dtype_of(values), backend.device(values))
                whole[key][target.region(everything[number])] = Place.of(whole[key]).put(values, ours=True)
                if key in tables:
                    tables[key].append(results.tables.get(key, {}))
            show(number + 1)

        blocks.compute_each(list(enumerate(everything)), slab_bytes, put)
    for key, own in tables.items() if len(everything) > 1 else ():
        for owned, lookup in zip(everything, blocks.lookups(key, own), strict=True):
            region = blocks.targets[key].region(owned)
            whole[key][region] = lookup[whole[key][region]]
    return whole


def _is_in_place(values: Any) -> bool:
    return isinstance(backend_of(values), InPlaceBackend)
