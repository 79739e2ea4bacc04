"""A plain call with `memory`: a sweep whose blocks are put together in memory."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._memory import check_fits_memory
from fe_slicing.backend._places import Place, dtype_of, is_lazy
from fe_slicing.backend._registry import backend_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import Group
from fe_slicing.engine._mergers import Mergers
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._runner import Runner
from fe_slicing.engine._sinks import Block
from fe_slicing.engine._sweep import Model, progress_bar
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._hooks import STREAMING
from fe_slicing.store._blocks import Blocks, held
from fe_slicing.store._budget import Budget
from fe_slicing.store._splits import BOUNDED
from fe_slicing.store._targets import Name, Owned


def in_blocks(function: Runner, data: Data, memory: int) -> tuple[Model, dict[Key, Any]]:
    """Run the job within `memory`. Returns the model, and the outputs in the form that `sweep_into_memory` gives."""
    blocks = Blocks(function, data, BOUNDED)
    blocks.learn(memory)
    # An accelerator raises its own out-of-memory error, so only the host is checked.
    if all(is_lazy(x) or backend_of(x).is_on_host(x) for x in blocks.cut_leaves):
        check_fits_memory(sum(target.nbytes for target in blocks.targets.values()))
    budget = Budget(blocks, memory)
    budget.adopt(division := budget.choose())
    everything = blocks.divided(division.sizes)
    others = _Unblocked(blocks, is_in_order=len({owned[division.depth :] for owned in everything}) == 1)
    with progress_bar(len(everything), "block", function.progress) as show:
        sink = _MemorySink(blocks, everything, show)
        blocks.sweep(everything, division.depth, sink, others.add if blocks.unblocked else None)
    results = {**blocks.rebuilt(sink.arrays()), **others.results()}
    job, owners = blocks.job, blocks.owners
    return blocks.model, {key: wrapped(job, owners[key], key, own, sink.holes) for key, own in results.items()}


class _MemorySink:
    def __init__(self, blocks: Blocks, everything: list[Owned], show: Callable[[int], Any]) -> None:
        self._blocks, self._everything, self._show = blocks, everything, show
        self.holes: dict[int, Any] = {}
        self._arrays: dict[Name, Any] = {}
        self._tables: dict[Owned, dict[Name, Any]] = {}

    def write(self, block: Block, values: dict[Key, Any], mergers: Mergers) -> None:
        results = self._blocks.results(block, values, mergers)
        self._tables[block.name] = results.tables
        self.holes.update(mergers.holes)
        self._show(len(self._tables))
        if len(self._everything) == 1:
            self._arrays = results.values
            return
        for name, target in self._blocks.targets.items():
            part = results.values[name]
            part = part if isinstance(backend_of(part), InPlaceBackend) and not target.renumbers else to_number(part)
            if name not in self._arrays:
                backend: Any = backend_of(part)
                self._arrays[name] = backend.buffer(target.shape, None, dtype_of(part), backend.device(part))
            self._arrays[name][target.region(block.name)] = Place.of(self._arrays[name]).put(part, ours=True)

    def arrays(self) -> dict[Name, Any]:
        """The whole outputs, with their final ids."""
        for name, target in self._blocks.targets.items():
            if target.renumbers and len(self._everything) > 1:
                lookups = self._blocks.lookups(name, [self._tables[owned].get(name, {}) for owned in self._everything])
                for region, lookup in zip(map(target.region, self._everything), lookups, strict=True):
                    self._arrays[name][region] = lookup[self._arrays[name][region]]
        return {name: self._blocks.home.put(array, ours=True) for name, array in self._arrays.items()}


class _Unblocked:
    """Merges the outputs that have no blocks, such as boxes or a mean. Their mergers get each piece once, in order.

    With several sweeps, pieces may come twice and out of order. Repeats are dropped. A built-in sum, mean, max or min
    is fed at once, since order does not matter to it. Results for other mergers are held, and added in order at the
    end.
    """

    def __init__(self, blocks: Blocks, is_in_order: bool) -> None:
        owners, job = blocks.unblocked, blocks.job
        self._waiting_keys = [
            key
            for key, owner in owners.items()
            if not is_in_order
            and (owner.declared.reduction in (None, "concat") or owner.has_own_merger or owner.merge_style != STREAMING)
        ]
        now = {key: owner for key, owner in owners.items() if key not in self._waiting_keys}
        self._now = Mergers(job, now, home=blocks.home)
        self._later = Mergers(job, {key: owners[key] for key in self._waiting_keys}, home=blocks.home)
        weights = {owners[key].declared.weight_key for key in self._waiting_keys}
        self._kept_keys = [key for key in blocks.owners if key in self._waiting_keys or key in weights]
        self._seen = None if is_in_order else np.zeros(len(job.plans[0]), bool)
        self._last = -1
        self._waiting: dict[int, tuple[Group, Outputs]] = {}

    def add(self, group: Group, outputs: Outputs) -> None:
        if self._seen is None:  # Even in order, pieces come again if "auto" runs out of memory in a merge.
            first, self._last = bisect_right(group.indices, self._last), max(self._last, group.indices[-1])
            return self._now.add(group, outputs, slice(first, len(group))) if first < len(group) else None
        apart = {key: group.apart(outputs, key) for key in self._kept_keys}
        for member, index in enumerate(group.indices):
            if not self._seen[index]:
                self._seen[index] = True
                self._now.add(group, outputs, slice(member, member + 1))
                if apart:
                    weights = {key: [values[member]] for key, values in outputs.weights.items()}
                    own = Outputs({key: [values[member]] for key, values in apart.items()}, {}, weights)
                    self._waiting[index] = held(group, own, [member])
        return None

    def results(self) -> dict[Key, Any]:
        with differentiable(False):
            for index in sorted(self._waiting):
                self._later.add(*self._waiting.pop(index))
            return {**self._now.results(), **self._later.results()}
