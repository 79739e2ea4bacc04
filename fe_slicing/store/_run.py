"""`Sliced.store`, from checking its arguments to opening the result."""

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fe_slicing import nest
from fe_slicing._files import back_in, local_path, working_directory
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._places import is_lazy
from fe_slicing.config._arguments import Key
from fe_slicing.engine._auto import logger
from fe_slicing.engine._function import Function
from fe_slicing.engine._run import progress_bar
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._unwrapping import unwrapped
from fe_slicing.sources._locations import pinned
from fe_slicing.store._blocks import Blocks, Owned
from fe_slicing.store._budget import Budget, Sizes
from fe_slicing.store._drafts import Drafts
from fe_slicing.store._journal import FORMAT, VERSION, Journal
from fe_slicing.store._labelled import labels_of
from fe_slicing.store._outputs import check_outputs
from fe_slicing.store._resuming import (
    forget_damaged,
    input_samples,
    plan_record,
    resumed_sizes,
    warn_of_changes,
)
from fe_slicing.store._splits import check_streaming
from fe_slicing.store._writers import ArrayWriter, FileWriter, Work, Written, checksum

_FOR_A_URL = "Make the array there with zarr.create_array, and pass that; or write locally, and copy the result."


def store(
    function: Function, out: Any, data: Mapping[Key, Any], budget: int, client: Any, overwrite: bool, resume: bool
) -> Any:
    registry.refuse_under_tracing("store", dict(data))
    is_several = isinstance(out, Mapping | tuple | list) and not hasattr(out, "shape")
    given: dict[Key, Any] = nest.children(out) if is_several else {0: out}
    outs = {
        key: local_path(place, _FOR_A_URL) if isinstance(place, str | os.PathLike) else pinned(place)
        for key, place in given.items()
    }
    slicers = function.slicers_for(data)
    labelling = partial(labels_of, slicers=slicers, data=data)
    slicers, data = unwrapped(slicers, data)
    check_streaming(slicers, is_stored=True)
    cut = {key for slicer in slicers for key in slicer.cuts}
    data = {key: nest.map_leaves(pinned, value) if key in cut else value for key, value in data.items()}
    has_relative_path = check_outputs(function, outs, data, overwrite, resume)
    blocks = Blocks(
        function, slicers, data, list(outs) or [0], working_directory() if has_relative_path else None, budget
    )
    pack = None if client is None else _packer(client, blocks, outs)
    with contextlib.ExitStack() as stack:
        journals = {
            key: stack.enter_context(Journal(path, overwrite, resume))
            for key, path in outs.items()
            if isinstance(path, Path)
        }
        for journal in journals.values():
            journal.declare()
        sizes, slab_bytes, arrays = _prepare(blocks, outs, journals, budget, client is not None, labelling)
        everything, unfinished = blocks.divided(sizes), {key: j for key, j in journals.items() if not j.is_finished}
        writers = {**arrays, **{key: FileWriter(j.format, j.data) for key, j in unfinished.items()}}
        drafts = {
            key: unfinished[key].drafts
            if key in unfinished
            else Drafts(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for key in blocks.renumbered
            if key in writers and len(everything) > 1
        }
        _run_missing(Work(blocks, writers, list(drafts)), everything, unfinished, drafts, slab_bytes, client, pack)
        for key, own in drafts.items():
            _write_renumbered(blocks, key, everything, own, writers[key], unfinished.get(key))
        for journal in journals.values():
            journal.publish()
    opened = {
        key: journals[key].format.result(journals[key].path) if key in journals else place
        for key, place in given.items()
    }
    return nest.rebuilder(out)(opened) if is_several else opened[0]


def _packer(client: Any, blocks: Blocks, outs: Mapping[Key, Any]) -> Callable[[Any], bytes]:
    """A function that pickles work for the client's workers. What they could not use is refused now."""
    from fe_slicing.store._cluster import check_client
    from fe_slicing.store._shipping import check_readable, check_shared, pickled, shares_our_process

    check_client(client)
    arrays = {key: out for key, out in outs.items() if not isinstance(out, Path)}
    for key, array in arrays.items():
        check_shared(key, array)
    is_local, directory, inputs = shares_our_process(client), working_directory(), nest.leaves(blocks.data)

    for leaf in inputs:
        check_readable(leaf)

    def pack(value: Any) -> bytes:
        with back_in(directory):
            return pickled(value, inputs, arrays.values(), is_local)

    pack([arrays, [leaf for leaf in inputs if is_lazy(leaf)]])
    return pack


def _prepare(
    blocks: Blocks,
    outs: Mapping[Key, Any],
    journals: Mapping[Key, Journal],
    memory: int,
    is_on_cluster: bool,
    labelling: Callable[[Blocks], dict[Key, Any]],
) -> tuple[Sizes, int, dict[Key, ArrayWriter]]:
    """Learn the outputs, choose the blocks and the size of slabs, and have every journal ready for them."""
    samples = input_samples(blocks) if journals else {}
    probed = blocks.probe()
    if blocks.targets.keys() != outs.keys():
        raise SlicingError(
            f"The outputs are {list(blocks.targets)} (a bare output is 0), but store was given a place for "
            f"{list(outs)}. Give a dict with a path or an array for each."
        )
    labels = labelling(blocks)
    arrays = {
        key: ArrayWriter(key, out, blocks.targets[key], labels.get(key), blocks.function.workers)
        for key, out in outs.items()
        if key not in journals
    }
    plan = plan_record(blocks, labels)
    budget = Budget(blocks, max((writer.working_bytes() for writer in arrays.values()), default=0), memory)
    if (sizes := resumed_sizes(plan, journals, budget, memory)) is None:
        columns = [writer.units(blocks.targets[key]) for key, writer in arrays.items() if is_on_cluster]
        units = [math.lcm(*(column[n] for column in columns)) for n in range(len(blocks.splits))]
        # A kill loses the blocks under way, and a cluster needs many to keep its workers evenly busy.
        sizes = budget.choose(memory, 1 / 32 if is_on_cluster else 1 / 10 if journals else 1, units)
    for key, journal in journals.items():
        target = blocks.targets[key]
        if journal.record is not None and not journal.is_finished:
            regions = list(map(target.region, blocks.divided(sizes)))
            damaged = journal.drafts.take_up(len(regions))
            if damaged := damaged + (forget_damaged(journal, regions) if journal.done or journal.drafts.done else 0):
                logger.warning("%d blocks of %s were damaged, and will be done again.", damaged, journal.path)
        if journal.done or journal.drafts.done or journal.is_finished:
            warn_of_changes(blocks, key, journal, samples, probed)
            continue
        block = list(target.shape)
        for (axis, _, step, _), size in zip(target.tracks, sizes, strict=True):
            block[axis] = size * step
        record = {"format": FORMAT, "version": VERSION, "plan": {**plan, "this output": repr(key)}}
        journal.start({**record, "block": list(sizes), "samples": samples}, target, block, labels.get(key))
    budget.adopt(sizes, memory)
    return sizes, budget.slab_bytes(sizes, memory), arrays


def _run_missing(
    work: Work,
    everything: Sequence[Owned],
    unfinished: Mapping[Key, Journal],
    drafts: Mapping[Key, Drafts],
    slab_bytes: int,
    client: Any,
    pack: Callable[[Any], bytes] | None,
) -> None:
    blocks = work.blocks
    kept = [
        drafts[key].done if key in drafts else unfinished[key].done if key in unfinished else () for key in work.writers
    ]
    missing = [(n, owned) for n, owned in enumerate(everything) if any(n not in own for own in kept)]
    done = itertools.count(len(everything) - len(missing) + 1)
    with progress_bar(
        len(everything), "block", blocks.function.progress, initial=len(everything) - len(missing)
    ) as show:

        def on_done(number: int, written: Written) -> None:
            for key, draft in written.drafts.items():
                drafts[key].save(number, draft)
            for key, value in written.checksums.items():
                unfinished[key].note(number, value)
            show(next(done))

        if pack is not None and missing:
            from fe_slicing.store._cluster import run_on_cluster

            run_on_cluster(client, pack(work), missing, on_done, blocks.function)
        else:
            work.run_here(missing, slab_bytes, on_done)


def _write_renumbered(
    blocks: Blocks, key: Key, everything: Sequence[Owned], drafts: Drafts, writer: Any, journal: Journal | None
) -> None:
    """An earlier run's block stands only if it has these very ids: a draft that was done again may move them all."""
    lookups = blocks.lookups(key, [drafts.load(number).table for number in range(len(everything))])
    with progress_bar(len(everything), "block", blocks.function.progress) as show, back_in(blocks.directory):
        for number, (owned, lookup) in enumerate(zip(everything, lookups, strict=True)):
            values = drafts.load(number).cells(lookup)
            crc = 0 if journal is None else checksum(values)
            if journal is None or journal.done.get(number) != crc:
                writer.write(blocks.targets[key].region(owned), values)
                if journal is not None:
                    journal.note(number, crc)
            show(number + 1)
