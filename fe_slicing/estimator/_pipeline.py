"""Pipeline."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.batching._collate import private
from fe_slicing.batching._streams import batch, iterate, unbatch
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import MODES, current, parse_ds_ids
from fe_slicing.config._schedules import Scheduler, ever
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import SlicingError, warn
from fe_slicing.estimator._workers import prefetched
from fe_slicing.network._network import checked_items, pass_over
from fe_slicing.network._ops import NumpyOp, Op, run_numpy_ops
from fe_slicing.network._predict import as_numpy


def _now(value: Any, epoch: int) -> Any:
    return value.get_current_value(epoch) if isinstance(value, Scheduler) else value


def _is_batched(source: Any) -> bool:
    datasets = registry.datasets_of(source)
    return datasets is not None and datasets.is_batched(source)


def _is_indexed(source: Any) -> bool:
    datasets = registry.datasets_of(source)
    return (
        hasattr(source, "__len__") and hasattr(source, "__getitem__") and not (datasets and datasets.is_stream(source))
    )


@traceable()
class Pipeline:
    """Turns datasets into batches. Training data is shuffled anew each epoch.

    Args:
        train_data: Anything with `len` and indexing whose samples are dicts; a DataLoader or
            `tf.data.Dataset` whose batches are dicts; a dict of those by `ds_id`; or a scheduler.
        eval_data: Likewise, for evaluating after each epoch.
        test_data: Likewise, for `Estimator.test`.
        batch_size: For datasets of samples: a number, a dict by mode, or a scheduler.
        ops: NumpyOps, which run on each sample.
        num_process: How many workers make batches ahead of time from indexed datasets. By default, none.

    Example:
        >>> data = fs.NumpyDataset({"x": np.arange(5)})
        >>> fs.Pipeline(data, batch_size=3, ops=[fs.LambdaOp(np.square, "x", "y")]).get_results()
        {'x': array([0, 1, 2]), 'y': array([0, 1, 4])}
    """

    def __init__(
        self,
        train_data: Any = None,
        eval_data: Any = None,
        test_data: Any = None,
        batch_size: Any = None,
        ops: Any = None,
        num_process: int | None = None,
    ) -> None:
        given = {"train": train_data, "eval": eval_data, "test": test_data}
        self.data = {mode: data for mode, data in given.items() if data is not None}
        self.ops = checked_items(ops, NumpyOp, "ops")
        self.batch_size, self.num_process = (
            batch_size,
            0 if num_process is None else integer(num_process, "num_process", 0),
        )
        sources = list(self._all_sources())
        for sizes in ever(batch_size):
            for size in sizes.values() if isinstance(sizes, Mapping) else [sizes]:
                integer(size, "batch_size", 1)
        if batch_size is None and not all(map(_is_batched, sources)):
            raise SlicingError("a dataset of samples needs a batch_size. Give one.")
        if sources and batch_size is not None and all(map(_is_batched, sources)):
            warn(self, "batch_size", "batch_size has no effect: a DataLoader or tf.data.Dataset does its own batching.")
        if sources and self.num_process and not any(map(_is_indexed, sources)):
            warn(self, "num_process", "num_process has no effect: only datasets that can be indexed are shared out.")
        self._seed = int(np.random.randint(2**31))  # So np.random.seed makes the shuffles repeatable.

    def _all_sources(self) -> Iterator[Any]:
        for mode, scheduled in self.data.items():
            for data in ever(scheduled):
                for ds_id, entry in data.items() if isinstance(data, Mapping) else [("", data)]:
                    if ds_id != "" and parse_ds_ids(ds_id) != {ds_id.removeprefix("!")}:
                        raise SlicingError(f"{mode}_data has the ds_id {ds_id!r}. A dataset's id cannot be negated.")
                    for source in ever(entry):
                        if isinstance(source, np.ndarray | str | Iterator) or not (
                            _is_indexed(source) or registry.datasets_of(source)
                        ):
                            raise TypeError(
                                f"{mode}_data needs a dataset that can be read once each epoch, but got a "
                                f"{type(source).__name__}. Wrap arrays in NumpyDataset({{'x': x, 'y': y}})."
                            )
                        yield source

    def _sources(self, mode: str, epoch: int) -> dict[str, Any]:
        data = _now(self.data.get(mode), epoch)
        by_id = {
            ds_id: _now(entry, epoch) for ds_id, entry in (data.items() if isinstance(data, Mapping) else [("", data)])
        }
        return {ds_id: source for ds_id, source in by_id.items() if source is not None}

    def _source(self, mode: str, epoch: int, ds_id: str) -> tuple[str, Any]:
        sources = self._sources(choice(mode, "mode", MODES), epoch)
        if not ds_id and len(sources) == 1:
            return next(iter(sources.items()))
        if ds_id not in sources:
            raise SlicingError(
                f"The Pipeline has no {mode} data with ds_id={ds_id!r} in epoch {epoch}; its ids are {list(sources)}."
            )
        return ds_id, sources[ds_id]

    def _size(self, mode: str, epoch: int) -> int:
        size = _now(self.batch_size, epoch)
        size = size.get(mode) if isinstance(size, Mapping) else size
        if size is None:
            raise SlicingError(f"The Pipeline has no batch_size for mode {mode!r} in epoch {epoch}. Give one.")
        return int(size)

    def _length(self, mode: str, epoch: int, ds_id: str) -> int | None:
        """The batches in one pass, if that is known."""
        source = self._source(mode, epoch, ds_id)[1]
        try:
            return len(source) if _is_batched(source) else -(-len(source) // self._size(mode, epoch))
        except TypeError:
            return None

    def _batches(
        self, mode: str, epoch: int, ds_id: str, shuffle: bool = False, steps: int | None = None, ahead: bool = True
    ) -> Iterator[dict[str, Any]]:
        """One pass; or exactly `steps` batches, starting over as often as that takes."""
        ds_id, source = self._source(mode, epoch, ds_id)
        ops = current(self.ops, mode, epoch, ds_id)
        prepare = partial(_prepared, ops, {"mode": mode, "epoch": epoch, "ds_id": ds_id})
        name = f"The {mode} data" + (f" {ds_id!r}" if ds_id else "")
        if not _is_indexed(source):
            size = None if _is_batched(source) else self._size(mode, epoch)
            return _passes(name, lambda: _streamed(source, size, prepare if ops or size else None), steps)
        seed, size = (self._seed, epoch, zlib.crc32(f"{mode} {ds_id}".encode())), self._size(mode, epoch)
        shuffler = np.random.default_rng(seed)

        def one_pass() -> Iterator[list[int]]:
            order = shuffler.permutation(len(source)) if shuffle else np.arange(len(source))
            return (order[start : start + size].tolist() for start in range(0, len(order), size))

        def make(indices: Sequence[int]) -> dict[str, Any]:
            return next(batch((prepare(source[index]) for index in indices), len(indices)))

        tasks = _passes(name, one_pass, steps)
        return prefetched(make, tasks, self.num_process, (*seed, 1)) if ahead and self.num_process else map(make, tasks)

    def get_results(
        self, mode: str = "train", epoch: int = 1, ds_id: str = "", num_steps: int = 1, shuffle: bool = False
    ) -> Any:
        """The first batch, or for `num_steps` above 1 a list of up to that many."""
        steps = integer(num_steps, "num_steps", 1)
        if shuffle and not _is_indexed(self._source(mode, epoch, ds_id)[1]):
            raise SlicingError("shuffle needs a dataset that can be indexed. Have the loader itself shuffle.")
        batches = list(itertools.islice(self._batches(mode, epoch, ds_id, shuffle, ahead=False), steps))
        return batches[0] if steps == 1 else batches


@pass_over.register
def _pass_over(pipeline: Pipeline, mode: str, epoch: int, ds_id: str) -> tuple[str, Iterator[dict[str, Any]]]:
    return pipeline._source(mode, epoch, ds_id)[0], pipeline._batches(mode, epoch, ds_id)


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"A Pipeline's data must yield dicts, such as {{'x': x, 'y': y}}, but gave a {type(value).__name__}."
        )
    return dict(value)


def _prepared(ops: Sequence[Op], state: Mapping[str, Any], sample: Any) -> dict[str, Any]:
    sample = _as_dict(sample)
    run_numpy_ops(ops, sample, dict(state), as_numpy)
    return sample


def _streamed(source: Any, size: int | None, prepare: Any) -> Iterator[dict[str, Any]]:
    if size is not None:
        return batch(map(prepare, iterate(source, "data")), size)
    batches = map(_as_dict, iterate(source, "data"))
    if prepare is None:
        return batches
    samples = ([nest.map_leaves(private, prepare(sample)) for sample in unbatch([one])] for one in batches)
    return (next(batch(rows, len(rows))) for rows in samples if rows)


def _passes(name: str, one_pass: Any, steps: int | None) -> Iterator[Any]:
    done = 0
    while True:
        before = done
        items: Iterable[Any] = one_pass()
        for item in itertools.islice(items, None if steps is None else steps - done):
            done += 1
            yield item
        if done == before:
            raise SlicingError(f"{name} is empty. Give it at least one sample, or leave it out.")
        if steps is None or done == steps:
            return
