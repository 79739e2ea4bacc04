"""Pipeline."""

import itertools
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._random import process_rank
from fe_slicing.batching._collate import private
from fe_slicing.batching._streams import batch, batched, iterate, unbatch
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import MODES, current, parse_ds_ids
from fe_slicing.config._schedules import Scheduler, ever
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import SlicingError, warn
from fe_slicing.estimator._dataset import NumpyDataset
from fe_slicing.estimator._generators import generators_in, with_own_draws
from fe_slicing.estimator._limits import MOST_SAMPLES, MOST_WORKERS, bounded
from fe_slicing.estimator._ready_batches import ListLengths, own_samples
from fe_slicing.estimator._sharing import ALONE, Share, checksum, without_repeats
from fe_slicing.estimator._sources import is_batched, is_indexed
from fe_slicing.estimator._workers import prefetched
from fe_slicing.network._network import checked_items, pass_over
from fe_slicing.network._ops import NumpyOp, Op, run_numpy_ops
from fe_slicing.network._predict import as_numpy
from fe_slicing.network._ranks import rows_in

_ONE_SHAPE = "Give the Pipeline batch_size=1, or an op that crops or pads each sample to one shape."
_ONE_SHAPE_IN_LIST = "Each list of samples is one batch. Add an op that crops or pads each sample to one shape."
_ABOUT_LISTS = (
    " A list of samples is a batch only in an indexed dataset whose items are all lists. Pass such a dataset itself, "
    "without a DataLoader."
)


def _now(value: Any, epoch: int) -> Any:
    return value.get_current_value(epoch) if isinstance(value, Scheduler) else value


@traceable()
class Pipeline:
    """Turns datasets into batches. Training data is shuffled anew each epoch.

    Args:
        train_data: Anything with `len` and indexing whose items are samples (dicts), or lists of samples that each
            make one batch; a DataLoader or `tf.data.Dataset` whose batches are dicts; a dict of such datasets by
            `ds_id`; or a scheduler.
        eval_data: The data for evaluating after each epoch, in the same forms.
        test_data: The data for `Estimator.test`, in the same forms.
        batch_size: For datasets of single samples: a number, a dict by mode, or a scheduler. With several ranks, it is
            the total over all ranks. Without it, samples come one at a time, as they are, with no batch axis.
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
            0 if num_process is None else bounded(num_process, "num_process", 0, MOST_WORKERS),
        )
        sources = list(self._all_sources())
        sizes = [
            bounded(size, "batch_size", 1, sys.maxsize)
            for own in ever(batch_size)
            for size in (own.values() if isinstance(own, Mapping) else [own])
        ]
        self._has_only_loaders = bool(sizes) and all(map(is_batched, sources))
        for source in sources if self._has_only_loaders and process_rank() is None else ():
            if (stated := getattr(source, "batch_size", None)) not in (None, *sizes):
                raise _ignored_size(stated)
        if sources and self.num_process and not any(map(is_indexed, sources)):
            warn(self, "num_process", "num_process has no effect: only datasets that can be indexed are shared out.")
        self._list_lengths = ListLengths()
        self._seed = int(np.random.randint(2**31))  # So np.random.seed makes the shuffles repeatable.

    def _all_sources(self, modes: Collection[str] = MODES) -> Iterator[Any]:
        for mode, scheduled in self.data.items():
            for data in ever(scheduled) if mode in modes else ():
                for ds_id, entry in data.items() if isinstance(data, Mapping) else [("", data)]:
                    if not isinstance(ds_id, str):
                        raise SlicingError(
                            f"{mode}_data has the ds_id {ds_id!r}. Name each dataset with a string, or give a single "
                            "dataset without a dict."
                        )
                    if ds_id != "" and parse_ds_ids(ds_id) != {ds_id.removeprefix("!")}:
                        raise SlicingError(f"{mode}_data has the ds_id {ds_id!r}. A dataset's id cannot be negated.")
                    for source in ever(entry):
                        if isinstance(source, np.ndarray | str | Iterator) or not (
                            is_indexed(source) or registry.datasets_of(source)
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

    def _stated_size(self, mode: str, epoch: int) -> Any:
        size = _now(self.batch_size, epoch)
        return size.get(mode) if isinstance(size, Mapping) else size

    def _size(self, mode: str, epoch: int, share: Share = ALONE) -> int:
        if self.batch_size is None:
            return share.size if share.is_joint else 1
        if (size := self._stated_size(mode, epoch)) is None:
            raise SlicingError(f"The Pipeline has no batch_size for mode {mode!r} in epoch {epoch}. Give one.")
        return int(size)

    def _list_length(self, source: Any, mode: str, epoch: int, share: Share) -> int:
        """With a `batch_size`, a dataset counts as one of single samples until a batch fails, to save an extra read.

        Ranks must agree from the start, so with several of them the dataset is always asked.
        """
        return self._list_lengths.of(source, may_read=share.size > 1 or self._stated_size(mode, epoch) is None)

    def _items_per_batch(self, source: Any, mode: str, epoch: int, share: Share = ALONE) -> int:
        return 1 if self._list_length(source, mode, epoch, share) else self._size(mode, epoch, share)

    def _makes_batches(self, source: Any) -> bool:
        return is_batched(source) or bool(self._list_lengths.of(source))

    def _gives_samples(self, mode: str, epoch: int, ds_id: str) -> bool:
        """Whether the data comes as single samples, with no batch axis."""
        return self.batch_size is None and not self._makes_batches(self._source(mode, epoch, ds_id)[1])

    def _refuse_unused_size(self, length: int, mode: str, epoch: int) -> None:
        """For a dataset of lists. `batch_size` must either repeat their length, or be of use to another dataset."""
        if self._stated_size(mode, epoch) in (None, length):
            return
        is_by_mode = isinstance(_now(self.batch_size, epoch), Mapping)
        if all(map(self._makes_batches, self._all_sources([mode] if is_by_mode else MODES))):
            raise SlicingError(
                f"batch_size would have no effect: each item of the {mode} data is a list of samples, which is one "
                f"batch, and the first has {length}. Leave batch_size out, or have the dataset return single samples."
            )

    def _length(self, mode: str, epoch: int, ds_id: str, steps: int | None = None, share: Share = ALONE) -> int | None:
        """How many batches `_batches` gives, or None if that is not known."""
        source = self._source(mode, epoch, ds_id)[1]
        try:
            size = 1 if steps or is_batched(source) else self._items_per_batch(source, mode, epoch, share)
            total = steps or -(-len(source) // size)
        except TypeError:
            return None
        return len(range(share.rank, total, share.size)) if is_indexed(source) and not share.is_joint else total

    def _preparer(self, mode: str, epoch: int, ds_id: str) -> tuple[list[Op], Callable[[Any], dict[str, Any]]]:
        ops = current(self.ops, mode, epoch, ds_id)
        return ops, partial(_prepared, ops, {"mode": mode, "epoch": epoch, "ds_id": ds_id})

    def _batches(
        self,
        mode: str,
        epoch: int,
        ds_id: str,
        shuffle: bool = False,
        steps: int | None = None,
        ahead: bool = True,
        share: Share = ALONE,
    ) -> Iterator[Any]:
        """The batches of one pass over the data; or exactly `steps` batches, starting over as often as that takes.

        Indexed data is divided among the ranks, as `share` says. Where the ranks train on one batch together and this
        rank gets none of its rows, None stands for the batch. With `ahead`, any workers make the batches.
        """
        ds_id, source = self._source(mode, epoch, ds_id)
        ops, prepare = self._preparer(mode, epoch, ds_id)
        name = f"The {mode} data" + (f" {ds_id!r}" if ds_id else "")
        seed = (self._seed, epoch, zlib.crc32(f"{mode} {ds_id}".encode()))
        own_seed = (*seed, 1 + share.rank)  # Ranks must draw different numbers even if all got the same seed.
        if not is_indexed(source):
            if ops and share.size > 1:
                prepare = with_own_draws(prepare, own_seed, list(generators_in({"ops": ops}).values()))
            size = None if is_batched(source) or self.batch_size is None else self._size(mode, epoch)
            one_stream = partial(_streamed, source, size, prepare, bool(ops), epoch, share)
            if self._has_only_loaders and (expected := self._stated_size(mode, epoch)):
                one_stream = partial(_of_size, one_stream, source, {expected, expected // share.size})
            return _passes(name, one_stream, steps, share.size > 1)
        bounded(len(source), f"The number of samples in {name[0].lower()}{name[1:]}", 0, MOST_SAMPLES)
        size, shuffler = self._items_per_batch(source, mode, epoch, share), np.random.default_rng(seed)
        if list_length := self._list_length(source, mode, epoch, share):
            self._refuse_unused_size(list_length, mode, epoch)
        elif share.is_joint and size < share.size:
            warn(
                self,
                "idle ranks",
                f"batch_size counts the rows of all ranks, so with {size} of them and {share.size} ranks, some ranks "
                f"never get a row. Give at least {share.size}: each rank batches only its own rows, so one each may "
                "differ in shape.",
            )

        def one_pass() -> Iterator[list[int]]:
            order = shuffler.permutation(len(source)) if shuffle else np.arange(len(source))
            return (order[start : start + size].tolist() for start in range(0, len(order), size))

        def make(indices: Sequence[int]) -> dict[str, Any] | None:
            if list_length:
                rows = own_samples(source[indices[0]], indices[0], share)
                return next(batched(map(prepare, rows), len(rows), remedy=_ONE_SHAPE_IN_LIST), None)
            samples = (prepare(source[index]) for index in indices)
            if self.batch_size is None or not indices:
                return next(samples, None)
            return next(batched(samples, len(indices), remedy=_ONE_SHAPE))

        tasks = _passes(name, one_pass, steps)
        # Ranks that train together all read each list, and divide its samples.
        if not (list_length and share.is_joint):
            tasks = share.of(tasks)
        has_workers = ahead and self.num_process
        batches: Iterator[Any] = map(make, tasks)
        if has_workers or share.size > 1:
            generators = list(generators_in({"data": source, "ops": ops}).values())
            if has_workers:
                batches = prefetched(make, tasks, self.num_process, own_seed, generators)
            else:
                batches = map(with_own_draws(make, own_seed, generators), tasks)
        again = partial(self._batches, mode, epoch, ds_id, shuffle, steps, ahead, share)
        return batches if list_length else self._list_lengths.or_else(source, batches, again)

    def _facts(self, mode: str, epoch: int, ds_id: str) -> dict[str, Any] | None:
        """What all ranks must agree on in order to divide an indexed dataset among them. None for other data."""
        if not is_indexed(source := self._source(mode, epoch, ds_id)[1]):
            return None
        size = self._items_per_batch(source, mode, epoch)
        facts: dict[str, Any] = {f"the length of the {mode} data": len(source), "batch_size": size}
        if type(source) is NumpyDataset and len(source):  # Any other dataset may be random, or slow to read.
            samples = [source[index] for index in np.linspace(0, len(source) - 1, 5).astype(int).tolist()]
            facts[f"the checksum of some {mode} samples"] = checksum(samples)
        return facts

    def transform(self, data: Mapping[str, Any], mode: str, epoch: int = 1, ds_id: str = "") -> dict[str, Any]:
        """Run the ops on a copy of one sample, and return the result as a batch of one, even without `batch_size`.

        Example:
            >>> fs.Pipeline(ops=[fs.LambdaOp(np.square, "x", "y")]).transform({"x": np.arange(3)}, "infer")["y"]
            array([[0, 1, 4]])
        """
        _, prepare = self._preparer(choice(mode, "mode", MODES), integer(epoch, "epoch", 1), ds_id)
        return next(batch([prepare(data)], 1))

    def get_results(
        self, mode: str = "train", epoch: int = 1, ds_id: str = "", num_steps: int = 1, shuffle: bool = False
    ) -> Any:
        """The first batch, or for `num_steps` above 1 a list of up to that many.

        Example:
            >>> pairs = [[{"x": 1}, {"x": 2}], [{"x": 3}, {"x": 4}]]  # Each list of samples is one batch.
            >>> fs.Pipeline(pairs).get_results(num_steps=2)
            [{'x': array([1, 2])}, {'x': array([3, 4])}]
        """
        steps, epoch = bounded(num_steps, "num_steps", 1, sys.maxsize), integer(epoch, "epoch", 1)
        if shuffle and not is_indexed(self._source(mode, epoch, ds_id)[1]):
            raise SlicingError("shuffle needs a dataset that can be indexed. Have the loader itself shuffle.")
        batches = list(itertools.islice(self._batches(mode, epoch, ds_id, shuffle, ahead=False), steps))
        return batches[0] if steps == 1 else batches


@pass_over.register
def _pass_over(pipeline: Pipeline, mode: str, epoch: int, ds_id: str) -> tuple[str, Iterator[dict[str, Any]]]:
    return pipeline._source(mode, epoch, ds_id)[0], pipeline._batches(mode, epoch, ds_id)


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        is_several = isinstance(value, list) and value and isinstance(value[0], Mapping)
        raise TypeError(
            f"A Pipeline's data must yield dicts, such as {{'x': x, 'y': y}}, but gave a {type(value).__name__}."
            + _ABOUT_LISTS * bool(is_several)
        )
    return dict(value)


def _prepared(ops: Sequence[Op], state: Mapping[str, Any], sample: Any) -> dict[str, Any]:
    sample = _as_dict(sample)
    run_numpy_ops(ops, sample, dict(state), as_numpy)
    return sample


def _streamed(
    source: Any, size: int | None, prepare: Any, has_ops: bool, epoch: int, share: Share
) -> Iterator[dict[str, Any]]:
    datasets: Any = registry.datasets_of(source)
    datasets.set_epoch(source, epoch)
    if not is_batched(source):
        singles = map(prepare, iterate(source, "data"))
        return singles if size is None else batched(singles, size, remedy=_ONE_SHAPE)
    batches: Iterator[dict[str, Any]] = map(_as_dict, iterate(source, "data"))
    if share.size > 1 and (own := datasets.own_samples(source)) is not None:
        batches = without_repeats(batches, own)
    if not has_ops:
        return batches
    samples = ([nest.map_leaves(private, prepare(sample)) for sample in unbatch([one])] for one in batches)
    return (next(batch(rows, len(rows))) for rows in samples if rows)


def _ignored_size(actual: object) -> SlicingError:
    return SlicingError(
        f"batch_size would have no effect: a DataLoader or tf.data.Dataset does its own batching, and this one gives "
        f"{actual} rows. Batch the data there, and leave batch_size out."
    )


def _of_size(one_pass: Callable[[], Iterator[Any]], source: Any, sizes: set[int]) -> Iterator[Any]:
    """A loader's batches. It raises if the Pipeline's `batch_size` contradicts their size. The last may be smaller."""
    if (stated := getattr(source, "batch_size", None)) not in (None, *sizes):
        raise _ignored_size(stated)
    first = 0
    for number, one in enumerate(one_pass()):
        first = first or rows_in(one)
        if stated is None and first not in sizes and (number or first > max(sizes)):
            raise _ignored_size(first)
        yield one


def _passes(name: str, one_pass: Any, steps: int | None, may_be_empty: bool = False) -> Iterator[Any]:
    done = 0
    while True:
        before = done
        items: Iterable[Any] = one_pass()
        for item in itertools.islice(items, None if steps is None else steps - done):
            done += 1
            yield item
        if done == before and may_be_empty:  # This rank has no data, but other ranks may have some.
            return
        if done == before:
            raise SlicingError(f"{name} is empty. Give it at least one sample, or leave it out.")
        if steps is None or done == steps:
            return
