"""What an Estimator adds for data-parallel training: what the ranks must agree on, and which samples each one takes."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.backend._random import process_rank
from fe_slicing.backend._registry import find
from fe_slicing.backend._rows import reader
from fe_slicing.backend._training import Ranks
from fe_slicing.config._filters import ever_scheduled
from fe_slicing.errors import SlicingError, warn
from fe_slicing.estimator._system import System, loggable
from fe_slicing.estimator._trace import Data, Trace, without_ds_id
from fe_slicing.network._ranks import rows_in

Batch = dict[str, Any]


class Share(NamedTuple):
    """Which samples one rank takes, out of `size` ranks.

    If the ranks step together (`is_joint`), each takes its part of every batch. Otherwise they take whole batches in
    turn.
    """

    rank: int
    size: int
    is_joint: bool

    def of(self, batches: Iterable[list[int]]) -> Iterator[list[int]]:
        if not self.is_joint:
            return itertools.islice(batches, self.rank, None, self.size)
        return (np.array_split(np.array(indices), self.size)[self.rank].tolist() for indices in batches)


ALONE = Share(0, 1, False)


def refuse_differences(ranks: Ranks, facts: Mapping[str, Any], remedy: str) -> None:
    first, *others = ranks.gather(facts)
    for rank, own in enumerate(others, 1):
        if names := [name for name in {**first, **own} if first.get(name) != own.get(name)]:
            raise SlicingError(
                f"The ranks differ in {names[0]}: rank 0 has {first.get(names[0])}, and rank {rank} has "
                f"{own.get(names[0])}. {remedy}"
            )


def checksum(value: Any) -> str:
    total = 0
    for leaf in nest.leaves(value):
        if find(leaf) is not None and not (array := snapshot(leaf)).dtype.hasobject:
            total = zlib.crc32(array.tobytes(), total)
    return f"{total:08x}"


def first_rows(batch: Mapping[str, Any], rows: int) -> Batch:
    length = rows_in(batch)

    def shortened(value: Any) -> Any:
        if nest.is_nest(value):
            return nest.rebuilder(value)({name: shortened(child) for name, child in nest.children(value).items()})
        has_rows = (is_array(value) or isinstance(value, list)) and shape_of(value)[:1] == (length,)
        return reader(value, 0)(slice(0, rows)) if has_rows else value

    return {key: shortened(value) for key, value in batch.items()}


def without_repeats(batches: Iterable[Batch], samples: int) -> Iterator[Batch]:
    """Keep only the first `samples` rows. A DistributedSampler pads a rank's share with other ranks' samples."""
    for batch in batches:
        if samples > 0:
            yield batch if rows_in(batch) <= samples else first_rows(batch, samples)
        samples -= rows_in(batch)


def in_step(batches: Iterator[Batch], ranks: Ranks, is_joint: bool, owner: object, name: str) -> Iterator[Batch | None]:
    """This rank's batches from a loader. If `is_joint`, a rank that runs out yields None until all have run out."""
    batch = next(batches, None)
    sums = ranks.gather(None if batch is None else checksum(batch))
    if len(sums) > len(set(sums)) == 1 and sums[0] not in (None, checksum(None)):
        warn(  # Only a warning, since the result still equals that of a single process.
            owner,
            ("same batch", name),
            f"{name} begins with the same batch on every rank, so they all do the same work. Give the loader a "
            "DistributedSampler, or pass the dataset itself.",
        )
    if all(own is None for own in sums):
        raise SlicingError(f"{name} is empty on every rank. Give it at least one sample, or leave it out.")
    while any(ranks.gather(batch is not None)) if is_joint else batch is not None:
        yield batch
        batch = next(batches, None)


def agree_on_run(system: System, settings: Mapping[str, Any], trains: bool) -> None:
    """Before the first step, check that all ranks have the same settings, and give them rank 0's shuffle seed."""
    ranks = system._ranks
    if not ranks.is_shared:
        if trains and process_rank() is not None and any(optimizers for _, _, optimizers in system._trained()):
            raise SlicingError(
                "This process is one of several, but no model is in DistributedDataParallel, so each process would "
                "train, log and save on its own. To train together, wrap the model inside the function that `build` "
                "gets. To train apart, wrap it too, with a process_group that has only this rank."
            )
        return
    traces = [type(own).__name__ for own in ever_scheduled(system.traces) if own._pools_itself or own.outputs]
    facts = {**settings, "epochs": system.total_epochs, "their metrics, schedules and savers": traces}
    refuse_differences(ranks, facts, "Give every rank the same Estimator: only rank 0 will log and save.")
    system.pipeline._seed = ranks.gather(system.pipeline._seed)[0]


def refuse_drift(system: System) -> None:
    """After each epoch's training, check that all ranks still have the same weights.

    The ranks share their gradients, but their weights drift apart if their optimizers differ.
    """
    sums = {
        f"the checksum of the weights of {model.model_name}": checksum(trainer.trained_weights(model, optimizer))
        for trainer, model, optimizers in (system._trained() if system.world_size > 1 else ())
        if optimizers and (optimizer := model.current_optimizer) is not None
    }
    remedy = "Give every rank the same optimizer and rates, and make any change to the weights on all of them."
    refuse_differences(system._ranks, sums, remedy)


def agree_on_outputs(system: System, trace: Trace, data: Data, has_gathered: bool) -> None:
    """Give every rank the trace's outputs from rank 0, so that later traces decide the same on all ranks.

    That would be wrong for a trace that has measured only its own rank's samples. So if a trace has inputs and has not
    called `gather`, outputs that differ between ranks are refused.
    """
    if system.world_size == 1 or trace._pools_itself or not trace.outputs:
        return
    keys = [key for key in data if without_ds_id(key) in trace.outputs]
    numbers: Batch = {key: own for key in keys if isinstance(own := loggable(data[key]), Real | np.ndarray)}
    first, *others = system._ranks.gather(numbers)
    for key, value in first.items():
        if trace.inputs and not has_gathered and any(key not in own or _differ(value, own[key]) for own in others):
            raise SlicingError(
                f"{type(trace).__name__} gives {key!r} another value on each rank, since each sees only its own "
                "samples. Pool the trace's totals with self.system.gather in on_epoch_end."
            )
        (data.write_with_log if key in data.read_logs() else data.write_without_log)(key, value)


def _differ(a: Any, b: Any) -> bool:
    if np.asarray(a).dtype.kind not in "biufc":
        return not np.array_equal(a, b)
    return np.shape(a) != np.shape(b) or not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)


def means_over(ranks: Ranks, values: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """The weighted mean of each key over all ranks. `values` holds this rank's (value, weight) for each key."""
    found: dict[str, list[Sequence[float]]] = {}
    for own in ranks.gather(values):
        for key, pair in own.items():
            found.setdefault(key, []).append(pair)
    counted = {key: np.array([pair for pair in pairs if pair[1]] or [(pairs[0][0], 1)]) for key, pairs in found.items()}
    with np.errstate(invalid="ignore"):
        return {key: pairs.prod(1).sum() / pairs[:, 1].sum() for key, pairs in counted.items()}
