"""`Sliced.store`, from checking its arguments to opening the result."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fe_slicing import nest
from fe_slicing._files import local_path
from fe_slicing.engine._function import Function
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._options import as_written
from fe_slicing.sources._locations import pinned
from fe_slicing.store._arrays import ArrayWriter
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._budget import Budget, Division
from fe_slicing.store._file_sink import FileSink
from fe_slicing.store._journal import Journal
from fe_slicing.store._labelled import labels_of
from fe_slicing.store._outputs import check_outputs, check_path
from fe_slicing.store._resuming import Recorder, resumed_sizes
from fe_slicing.store._targets import Name

_FOR_A_URL = "Make the array there with zarr.create_array, and pass that; or write locally, and copy the result."


def store(function: Function, out: Any, data: Data, budget: int, client: Any, overwrite: bool, resume: bool) -> Any:
    blocks, given = Blocks(function, data, "store"), _named_places(out, ())
    places = {name: _place(place) for name, place in given.items()}
    check_outputs(places, blocks.job.data, overwrite, resume)
    paths = {name: place for name, place in places.items() if isinstance(place, Path)}
    arrays = {name: place for name, place in places.items() if name not in paths}
    cluster = None
    if client is not None:
        from fe_slicing.store._cluster import Cluster

        cluster = Cluster(client, blocks, arrays)
    with contextlib.ExitStack() as stack:
        journals = {name: stack.enter_context(Journal(path, overwrite, resume)) for name, path in paths.items()}
        for journal in journals.values():
            journal.declare()
        recorder = Recorder(blocks, journals, budget) if journals else None
        blocks.learn(budget)
        labels = labels_of(blocks)
        _check_names(blocks, places)
        writers = {name: ArrayWriter(blocks, name, array, labels.get(name)) for name, array in arrays.items()}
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
        sink.finish()
        for name, journal in journals.items():
            journal.publish(labels.get(name))
    opened = {name: journal.format.result(journal.path, labels.get(name)) for name, journal in journals.items()}
    return _rebuilt(out, (), {**given, **opened})


def _is_several(out: Any) -> bool:
    return isinstance(out, Mapping | tuple | list) and not hasattr(out, "shape")


def _named_places(out: Any, path: tuple[Any, ...]) -> dict[Name, Any]:
    """The paths and arrays in `out`, by the names of their outputs."""
    if not _is_several(out):
        return {as_written(path or (0,)): out}
    return {
        name: own
        for step, part in nest.children(out).items()
        for name, own in _named_places(part, (*path, step)).items()
    }


def _rebuilt(out: Any, path: tuple[Any, ...], opened: Mapping[Name, Any]) -> Any:
    if not _is_several(out):
        return opened[as_written(path or (0,))]
    return nest.rebuilder(out)({step: _rebuilt(own, (*path, step), opened) for step, own in nest.children(out).items()})


def _place(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return pinned(given)
    check_path(path := local_path(given, _FOR_A_URL))
    return path.absolute()


def _check_names(blocks: Blocks, places: Mapping[Name, Any]) -> None:
    if blocks.targets.keys() != places.keys():
        raise SlicingError(
            f"The outputs are {list(blocks.targets)} (a bare output is 0), but store was given a place for "
            f"{list(places)}. Give a dict with a path or an array for each."
        )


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
