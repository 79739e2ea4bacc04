"""`Sliced.store`, from checking its arguments to opening the result."""

import contextlib
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.config._traceable import arguments_of, describe
from fe_slicing.engine._auto import logger
from fe_slicing.engine._loop import progress_bar
from fe_slicing.engine._store._blocks import Blocks, check_storable
from fe_slicing.engine._store._budget import Budget, Sizes, in_words, parse_memory
from fe_slicing.engine._store._journal import FORMAT, VERSION, Journal
from fe_slicing.engine._store._sources import locations, overlaps
from fe_slicing.engine._store._writers import ArrayWriter, FileWriter, Work, check_shared
from fe_slicing.errors import SlicingError


def _is_path(out: Any) -> bool:
    return isinstance(out, str | os.PathLike)


def store(
    sliced: Any, out: Any, data: Mapping[Key, Any], memory: Any, client: Any, overwrite: bool, resume: bool
) -> Any:
    registry.refuse_under_tracing("store", dict(data))
    is_several = isinstance(out, Mapping | tuple | list) and not hasattr(out, "shape")
    outs: dict[Key, Any] = nest.children(out) if is_several else {0: out}
    budget, roles = parse_memory(memory), sliced._claims.roles(data)
    check_storable(roles)
    _check_outs(outs, data, client, resume)
    blocks = Blocks(sliced, roles, data)
    with contextlib.ExitStack() as stack:
        journals = {
            key: stack.enter_context(Journal(Path(path), overwrite, resume))
            for key, path in outs.items()
            if _is_path(path)
        }
        blocks.probe()
        if blocks.targets.keys() != outs.keys():
            raise SlicingError(
                f"The outputs are {list(blocks.targets)} (a bare output is 0), but store was given a place for "
                f"{list(outs)}. Give a dict with a path or an array for each."
            )
        _write(blocks, outs, journals, budget, client)
        for journal in journals.values():
            journal.publish()
    opened = {
        key: journals[key].format.open(journals[key].path) if key in journals else place for key, place in outs.items()
    }
    return nest.rebuilder(out)(opened) if is_several else opened[0]


def _check_outs(outs: Mapping[Key, Any], data: Mapping[Key, Any], client: Any, resume: bool) -> None:
    if client is not None:
        from fe_slicing.engine._store._cluster import check_client

        check_client(client)
    taken = [
        (f"the input {key!r}", leaf) for key, value in data.items() for leaf in nest.leaves(value) if is_array(leaf)
    ]
    for key, out in outs.items():
        if not _is_path(out):
            backend = registry.find(out)
            if not hasattr(out, "__setitem__") or (backend is not None and not backend.mutable):
                raise TypeError(
                    f"store writes to a path, or to an array that can be assigned to, but got a {type(out).__name__}."
                )
            if resume:
                raise SlicingError("resume needs a journal, which only a path has. Give a .zarr or .npy path.")
            if client is not None:
                check_shared(key, out)
        for name, other in taken:
            if _share_storage(out, other):
                raise SlicingError(f"The output {key!r} would be written over {name}. Give it a place of its own.")
        taken.append((f"the output {key!r}", out))


def _share_storage(a: Any, b: Any) -> bool:
    places = [[Path(x).resolve()] if _is_path(x) else locations(x) for x in (a, b)]
    if a is b or any(overlaps(*pair) for pair in itertools.product(*places)):
        return True
    backends = [registry.find(x) for x in (a, b)]
    views = [
        backend.to_numpy(x) for backend, x in zip(backends, (a, b), strict=True) if backend and backend._on_host(x)
    ]
    return len(views) == 2 and np.shares_memory(views[0], views[1])


def _write(blocks: Blocks, outs: Mapping[Key, Any], journals: Mapping[Key, Journal], memory: int, client: Any) -> None:
    arrays = {key: ArrayWriter(key, out, blocks.targets[key]) for key, out in outs.items() if key not in journals}
    plan, budget = _plan_record(blocks), Budget(blocks)
    if (sizes := _resumed_sizes(plan, journals, budget, memory)) is None:
        columns = [writer.units(blocks.targets[key]) for key, writer in arrays.items() if client is not None]
        units = [math.lcm(*(column[n] for column in columns)) for n in range(len(blocks.splits))]
        # A kill loses the blocks under way, and a cluster needs many to keep its workers evenly busy.
        sizes = budget.choose(memory, 1 / 32 if client is not None else 1 / 10 if journals else 1, units)
    _start_journals(blocks, journals, {"format": FORMAT, "version": VERSION, "plan": plan, "block": list(sizes)})
    extra = 100 * (budget.repeated(sizes) - 1)
    logger.info(
        "Blocks of up to %s. Their borders add %.0f%% to %d pieces.", in_words(budget.need(sizes)), extra, blocks.count
    )
    _run_missing(blocks, sizes, arrays, {key: j for key, j in journals.items() if not j.is_finished}, client)


def _run_missing(
    blocks: Blocks, sizes: Sizes, arrays: Mapping[Key, ArrayWriter], unfinished: Mapping[Key, Journal], client: Any
) -> None:
    work = Work(blocks, {**arrays, **{key: FileWriter(j.path, j.data) for key, j in unfinished.items()}})
    everything = list(
        itertools.product(*(split.blocks(size) for split, size in zip(blocks.splits, sizes, strict=True)))
    )
    missing = [
        (n, owned) for n, owned in enumerate(everything) if arrays or any(n not in j.done for j in unfinished.values())
    ]
    done = itertools.count(len(everything) - len(missing) + 1)
    with progress_bar(
        len(everything), "block", blocks.sliced._progress, initial=len(everything) - len(missing)
    ) as show:

        def on_done(number: int) -> None:
            for journal in unfinished.values():
                journal.note(number)
            show(next(done))

        if client is not None and missing:
            from fe_slicing.engine._store._cluster import run_on_cluster

            run_on_cluster(client, work, missing, on_done)
        else:
            work.run_here(missing, on_done)


def _start_journals(blocks: Blocks, journals: Mapping[Key, Journal], record: Mapping[str, Any]) -> None:
    for key, journal in journals.items():
        if journal.record is None:
            target = blocks.targets[key]
            block = list(target.shape)
            for (axis, _, step, _), size in zip(target.tracks, record["block"], strict=True):
                block[axis] = size * step
            journal.start(
                {**record, "plan": {**record["plan"], "this output": repr(key)}}, target.shape, target.dtype, block
            )


def _resumed_sizes(
    plan: Mapping[str, str], journals: Mapping[Key, Journal], budget: Budget, memory: int
) -> Sizes | None:
    found = set()
    for key, journal in journals.items():
        if journal.record is None:
            continue
        then, now = journal.record["plan"], {**plan, "this output": repr(key)}
        if changes := [
            f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
            for name in {**then, **now}
            if then.get(name) != now.get(name)
        ]:
            raise SlicingError(
                f"Cannot resume {journal.path}, because the plan differs: {'; '.join(changes)}. Restore that, or pass "
                "overwrite=True, without resume, to start again."
            )
        if not journal.is_finished:
            found.add(tuple(journal.record["block"]))
    if len(found) > 1:
        raise SlicingError(
            "Cannot resume: these outputs were begun by different jobs. Pass overwrite=True, without resume."
        )
    if not found:
        return None
    if (need := budget.need(sizes := found.pop())) > memory:
        raise SlicingError(
            f"The job was begun with blocks that need {in_words(need)}. Resume it with at least "
            f"memory={in_words(need)!r}."
        )
    return sizes


def _plan_record(blocks: Blocks) -> dict[str, str]:
    """All that decides which values go where, apart from the model and the data, as readable text."""
    record = {}
    for number, role in enumerate(level for top in blocks.roles for level in top.cutters()):
        record[f"slicer {number}"] = role.name
        record.update(
            {f"slicer {number}'s {name}": _stable(value) for name, value in arguments_of(role.slicer).items()}
        )
    for key in blocks.cut_keys:
        for path, leaf in zip(
            nest.Structure(blocks.data[key]).paths(repr(key)), nest.leaves(blocks.data[key]), strict=True
        ):
            record[f"input {path}"] = "None" if leaf is None else f"{dtype_of(leaf)} of shape {shape_of(leaf)}"
    record.update(
        {f"output {key!r}": f"{target.dtype} of shape {target.shape}" for key, target in blocks.targets.items()}
    )
    return record


def _stable(value: Any) -> str:
    """Text that is the same in every process, and for a list as for a tuple. A function is vouched for."""
    if callable(value):
        return "a function"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {_stable(item)}" for key, item in value.items())) + "}"
    if isinstance(value, np.ndarray | np.generic):
        return _stable(value.tolist())
    if isinstance(value, list | tuple | range | set):
        items = map(_stable, value)
        return "(" + ", ".join(sorted(items) if isinstance(value, set) else items) + ")"
    return repr(int(value)) if isinstance(value, float) and value.is_integer() else describe(value)
