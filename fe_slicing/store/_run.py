"""`Sliced.store`, from checking its arguments to opening the result."""

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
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
from fe_slicing.store._checksums import checksum
from fe_slicing.store._coordinates import check_storable
from fe_slicing.store._drafts import Drafts
from fe_slicing.store._inputs import Inspector
from fe_slicing.store._journal import FORMAT, VERSION, Journal
from fe_slicing.store._keeping import Rounding, check_rounding
from fe_slicing.store._labelled import labels_of
from fe_slicing.store._limits import check_path
from fe_slicing.store._outputs import check_outputs
from fe_slicing.store._plans import plan_record
from fe_slicing.store._resuming import Identity, Probed, SameJob, check_plan, forget_damaged, resumed_sizes
from fe_slicing.store._splits import check_streaming
from fe_slicing.store._writers import ArrayWriter, FileWriter, Work, Written

_FOR_A_URL = "Make the array there with zarr.create_array, and pass that; or write locally, and copy the result."


def store(
    function: Function, out: Any, data: Mapping[Key, Any], budget: int, client: Any, overwrite: bool, resume: bool
) -> Any:
    registry.refuse_under_tracing("store", dict(data))
    is_several = isinstance(out, Mapping | tuple | list) and not hasattr(out, "shape")
    given: dict[Key, Any] = nest.children(out) if is_several else {0: out}
    outs = {key: _place(place) for key, place in given.items()}
    slicers = function.slicers_for(data)
    labelling = partial(labels_of, slicers=slicers, data=data)
    slicers, data = unwrapped(slicers, data)
    check_streaming(slicers, is_stored=True)
    cut = {key for slicer in slicers for key in slicer.cuts}
    data = {key: nest.map_leaves(pinned, value) if key in cut else value for key, value in data.items()}
    has_relative_path = check_outputs(outs, data, overwrite, resume)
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
        inspector = Inspector(budget, blocks.directory, function)
        identity = Identity(blocks, inspector) if journals else None
        probed = _probe(blocks, outs)
        labels = labelling(blocks)
        arrays = {
            key: ArrayWriter(key, place, blocks.targets[key], labels.get(key), function.workers)
            for key, place in outs.items()
            if key not in journals
        }
        plan = _checked_plan(blocks, journals, labels)
        sizes, slab_bytes = _sizes(blocks, journals, arrays, budget, client is not None)
        everything = blocks.divided(sizes)
        if identity is not None:
            now = {"block": list(sizes), **identity.record()}
            same_job = SameJob(blocks, everything, inspector, now, probed)
            damaged = _check_earlier_work(blocks, everything, journals, same_job)
            _open_journals(blocks, journals, damaged, plan, now, labels)
        _write_all(blocks, everything, journals, arrays, slab_bytes, client, pack)
        for key, journal in journals.items():
            journal.publish(labels.get(key))
    opened = {
        key: journals[key].format.result(journals[key].path, labels.get(key)) if key in journals else place
        for key, place in given.items()
    }
    return nest.rebuilder(out)(opened) if is_several else opened[0]


def _place(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return pinned(given)
    check_path(path := local_path(given, _FOR_A_URL))
    return path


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


def _probe(blocks: Blocks, outs: Mapping[Key, Any]) -> Probed:
    probed = blocks.probe()
    if blocks.targets.keys() != outs.keys():
        raise SlicingError(
            f"The outputs are {list(blocks.targets)} (a bare output is 0), but store was given a place for "
            f"{list(outs)}. Give a dict with a path or an array for each."
        )
    return probed


def _checked_plan(
    blocks: Blocks, journals: Mapping[Key, Journal], labels: Mapping[Key, Any]
) -> dict[Key, dict[str, str]]:
    """The plan that each journal records. One that has an earlier job must have the same."""
    shared = plan_record(blocks, labels) if journals else {}
    plans = {key: {**shared, "this output": repr(key)} for key in journals}
    for key, journal in journals.items():
        if key in labels and journal.path.suffix != ".npy":
            check_storable(key, labels[key])
        if journal.record is not None:
            check_plan(journal, journal.record, plans[key], blocks)
    return plans


def _sizes(
    blocks: Blocks, journals: Mapping[Key, Journal], arrays: Mapping[Key, ArrayWriter], memory: int, is_on_cluster: bool
) -> tuple[Sizes, int]:
    """The size of the blocks, and the bytes of a slab."""
    budget = Budget(blocks, max((writer.working_bytes() for writer in arrays.values()), default=0), memory)
    if (sizes := resumed_sizes(journals, budget, memory)) is None:
        columns = [writer.units(blocks.targets[key]) for key, writer in arrays.items() if is_on_cluster]
        units = [math.lcm(*(column[n] for column in columns)) for n in range(len(blocks.splits))]
        # A kill loses the blocks under way, and a cluster needs many to keep its workers evenly busy.
        sizes = budget.choose(memory, 1 / 32 if is_on_cluster else 1 / 10 if journals else 1, units)
    budget.adopt(sizes, memory)
    return sizes, budget.slab_bytes(sizes, memory)


def _check_earlier_work(
    blocks: Blocks, everything: Sequence[Owned], journals: Mapping[Key, Journal], same_job: SameJob
) -> dict[Key, int]:
    """Refuse work that another job did. Returns how many blocks of each output are damaged."""
    damaged = {}
    for key, journal in journals.items():
        regions = list(map(blocks.targets[key].region, everything))
        damaged[key] = journal.divide(regions) + (forget_damaged(journal, regions) if journal.done else 0)
        if journal.record is not None and journal.usable():
            same_job.check(key, journal, journal.record)
    return damaged


def _open_journals(
    blocks: Blocks,
    journals: Mapping[Key, Journal],
    damaged: Mapping[Key, int],
    plans: Mapping[Key, Mapping[str, str]],
    now: Mapping[str, Any],
    labels: Mapping[Key, Any],
) -> None:
    """Have each unfinished journal ready for more blocks."""
    for key, journal in ((key, journal) for key, journal in journals.items() if not journal.is_finished):
        if damaged[key]:
            logger.warning("%d blocks of %s were damaged, and will be done again.", damaged[key], journal.path)
        if journal.usable():
            journal.go_on()
        else:
            block = list((target := blocks.targets[key]).shape)
            for (axis, _, step, _), size in zip(target.tracks, now["block"], strict=True):
                block[axis] = size * step
            record = {"format": FORMAT, "version": VERSION, "plan": plans[key], **now}
            journal.start(record, target, block, labels.get(key))
        blocks.notes_reads |= journal.version > 2


def _write_all(
    blocks: Blocks,
    everything: Sequence[Owned],
    journals: Mapping[Key, Journal],
    arrays: Mapping[Key, ArrayWriter],
    slab_bytes: int,
    client: Any,
    pack: Callable[[Any], bytes] | None,
) -> None:
    unfinished = {key: journal for key, journal in journals.items() if not journal.is_finished}
    writers = {**arrays, **{key: FileWriter(own.format, own.data) for key, own in unfinished.items()}}
    with contextlib.ExitStack() as stack:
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


def _run_missing(
    work: Work,
    everything: Sequence[Owned],
    unfinished: Mapping[Key, Journal],
    drafts: Mapping[Key, Drafts],
    slab_bytes: int,
    client: Any,
    pack: Callable[[Any], bytes] | None,
) -> None:
    blocks, roundings = work.blocks, dict[Key, list[Rounding]]()
    kept = [
        drafts[key].done if key in drafts else unfinished[key].done if key in unfinished else () for key in work.writers
    ]
    missing = [(n, owned) for n, owned in enumerate(everything) if any(n not in own for own in kept)]
    done = itertools.count(len(everything) - len(missing) + 1)
    with progress_bar(
        len(everything), "block", blocks.function.progress, initial=len(everything) - len(missing)
    ) as show:

        def on_done(number: int, written: Written) -> None:
            for key, values in written.unwritten.items():
                work.write_one(key, blocks.targets[key].region(everything[number]), values, written)
            for journal in unfinished.values():
                journal.note_read(number, written.read)
            for key, draft in written.drafts.items():
                drafts[key].save(number, draft)
            for key, value in written.checksums.items():
                unfinished[key].note(number, value)
            for key, rounding in written.roundings.items():
                roundings.setdefault(key, []).append(rounding)
            show(next(done))

        if pack is not None and missing:
            from fe_slicing.store._cluster import run_on_cluster

            run_on_cluster(client, pack(_for_cluster(work, client)), missing, on_done, blocks.function)
        else:
            work.run_here(missing, slab_bytes, on_done)
    for key, own in roundings.items():
        check_rounding(key, own)


def _for_cluster(work: Work, client: Any) -> Work:
    """The blocks of a mapped file share pages, which a network file system does not keep alike on several machines."""
    from fe_slicing.store._shipping import shares_our_machine

    mapped = [key for key, writer in work.writers.items() if writer.is_mapped]
    if not mapped or shares_our_machine(client):
        return work
    return replace(work, writers={k: own for k, own in work.writers.items() if k not in mapped}, handed_back=mapped)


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
