"""`Sliced.store`, from checking its arguments to opening the result."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from fe_slicing.engine._function import Function
from fe_slicing.engine._wrapping import input_space
from fe_slicing.geometry._reader import Data
from fe_slicing.store._arrays import ArrayWriter
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._budget import Budget, Division
from fe_slicing.store._file_sink import FileSink
from fe_slicing.store._journal import Journal
from fe_slicing.store._labelled import labels_of
from fe_slicing.store._places import Places
from fe_slicing.store._remote import journal_for
from fe_slicing.store._resuming import Recorder, resumed_sizes
from fe_slicing.store._targets import Name


def store(
    function: Function, out: Any, data: Data, budget: int, client: Any, overwrite: bool, resume: bool, job: str | None
) -> Any:
    blocks, places = Blocks(function, data, "store"), Places(out)
    places.check(blocks.job.data, overwrite, resume, job)
    places.check_spaces(input_space(blocks.job))
    paths, arrays = places.paths, places.arrays
    cluster = None
    if client is not None:
        from fe_slicing.store._cluster import Cluster

        cluster = Cluster(client, blocks, arrays)
    with contextlib.ExitStack() as stack:
        journals = {name: stack.enter_context(journal_for(path, overwrite, resume)) for name, path in paths.items()}
        for journal in journals.values():
            journal.check_job(job)
            journal.declare()
        recorder = Recorder(blocks, journals, budget, job) if journals else None
        blocks.learn(budget)
        labels = labels_of(blocks)
        places.check_names(blocks.targets)
        writers = {
            name: ArrayWriter(name, blocks.targets[name], array, labels.get(name), function.workers)
            for name, array in arrays.items()
        }
        if recorder:
            recorder.check_plans(labels)
        if cluster:
            blocks.check_any_order("a cluster runs blocks side by side", "Leave client out.")
        division = _division(blocks, journals, writers, budget, cluster is not None)
        if recorder:
            recorder.open_journals(division.sizes, labels)
        sink = FileSink(blocks, division.sizes, journals, writers, recorder.sums if recorder else None, stack)
        if 0 < len(sink.missing) < len(blocks.divided(division.sizes)):
            blocks.check_any_order("a resume starts part of the way through", "Start again with overwrite=True.")
        if cluster and sink.missing:
            cluster.run(sink)
        else:
            blocks.sweep(sink.missing, division.depth, sink)
        blocks.drop_slabs()  # Free memory for renumbering and publishing.
        sink.finish()
        for name, journal in journals.items():
            journal.publish(blocks.targets[name], labels.get(name))
    opened = {
        name: own.format.result(own.path, blocks.targets[name], labels.get(name)) for name, own in journals.items()
    }
    return places.with_opened(opened)


def _division(
    blocks: Blocks, journals: Mapping[Name, Journal], writers: Mapping[Name, ArrayWriter], memory: int, on_cluster: bool
) -> Division:
    budget = Budget(blocks, memory, max((writer.working_bytes() for writer in writers.values()), default=0))
    if (sizes := resumed_sizes(journals)) is not None:
        division = budget.with_sizes(sizes)
    elif on_cluster:  # A cluster needs many blocks to keep its workers evenly busy.
        units = [writer.units() for writer in writers.values()]
        division = budget.choose(1 / 32, [math.lcm(*(own[n] for own in units)) for n in range(len(blocks.splits))])
    else:  # A killed job loses its unfinished blocks, so a job that can be resumed gets smaller ones.
        division = budget.choose(1 / 10 if journals else 1)
    budget.adopt(Division(division.sizes, 0) if on_cluster else division)
    return division
