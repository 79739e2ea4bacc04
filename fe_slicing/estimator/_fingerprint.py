"""Reading enough of a dataset to recognise it when a run is resumed, however large or random it is."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._places import is_array, is_lazy, shape_of
from fe_slicing.batching._streams import iterate, unbatch
from fe_slicing.estimator._dataset import arrays_in_memory
from fe_slicing.estimator._sketch import Projection, Sketch, count_sketch, differ, project, sketches
from fe_slicing.estimator._sources import is_batched, is_indexed, is_list_of_samples

# These limits decide which samples are read. Changing one needs a new version of the checkpoint format.
_MOST_WHOLE, _SOME, _MOST_LISTED = 256, 32, 10_000  # Samples.
_MOST_IN_ARRAY, _MOST_IN_PASS, _MOST_IN_LEAF = 2**28, 2**24, 2**22  # Cells.

Fingerprint = dict[str, Sketch]


@dataclass(frozen=True)
class Reading:
    """How to read a dataset for its fingerprint.

    Attributes:
        prepare: Runs the Pipeline's ops on a sample.
        reseed: Puts every random generator that can be reached into one fixed state.
        keys: The keys that anything reads. If there are none, all keys count.
        text_keys: The keys whose text counts. Other text is usually a path, which changes when the data is moved.
        opens_lists: Whether an item that is a list of samples is read sample by sample, as a Pipeline reads it.
    """

    prepare: Callable[[Any], Any]
    reseed: Callable[[], None]
    keys: Collection[str]
    text_keys: Collection[str]
    opens_lists: bool = False

    def samples_in(self, item: Any) -> list[Any]:
        return item if self.opens_lists and is_list_of_samples(item) else [item]

    def prepared(self, item: Any) -> Any:
        samples = self.samples_in(item)
        return list(map(self.prepare, samples)) if samples is item else self.prepare(item)


def fingerprint(source: Any, reading: Reading, passes: int = 2) -> Fingerprint:
    """Sketches of a dataset, by name.

    The samples are read `passes` times. Whatever differs between the passes is random, and is left out.
    """
    data = getattr(source, "dataset", source) if is_batched(source) else source
    reading = replace(reading, opens_lists=data is source and is_indexed(data))
    found: Fingerprint = {}
    # Errors are left for training to report, since here they may come from bypassing the loader: its sampler may use
    # keys that are not integers, and the Pipeline's ops may rely on its collate function.
    with contextlib.suppress(Exception):
        found.update(_of_loader(source))
        if is_indexed(data):
            found["the number of samples"] = count_sketch(len(data))
            found.update(_named("the values of", stored := _stored(data, reading)))
            indices, which = _chosen(len(data), stored)
            found.update(_steady(_of_indices(data, indices, which, reading) for _ in range(passes)))
        elif is_batched(data) or _starts_over(data, reading):
            found.update(_steady(_of_stream(data, reading) for _ in range(passes)))
    return found


def first_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    return next((name for name in saved if name in current and differ(saved[name], current[name])), None)


def _named(prefix: str, projections: Mapping[str, Projection]) -> Fingerprint:
    return {f"{prefix} {name}": sketch for name, sketch in sketches(projections).items()}


def _steady(passes: Iterator[Fingerprint]) -> Fingerprint:
    found = next(passes)
    for other in passes:
        found = {name: own for name, own in found.items() if name in other and not differ(own, other[name])}
    return found


def _of_loader(source: Any) -> Fingerprint:
    """A sketch of the sampler's indices, since the folds of a cross-validation often differ in nothing else."""
    sampler = getattr(source, "sampler", None) if is_batched(source) else None
    indices: Any = getattr(sampler, "indices", sampler)
    if not isinstance(indices, list | tuple | range) and not is_array(indices):
        return {}
    if not all(hasattr(index, "__index__") for index in indices[:1]):
        return {}
    return _named("the indices of", {"the sampler": project(np.asarray(indices))})


def _stored(data: Any, reading: Reading) -> dict[str, Projection]:
    """Projections of all the samples, before any op, by key. Only data that is in memory is read in full."""
    if type(data) in (list, tuple):
        if len(data) > _MOST_LISTED or any(is_lazy(leaf) for sample in data for leaf in nest.leaves(sample)):
            return {}
        projections, count = _of_samples(data, reading, _MOST_IN_ARRAY)
        return projections if count == len(data) else {}
    found = {}
    for key, array in arrays_in_memory(data).items():
        cells = math.prod(shape_of(array)[1:])
        if (key in reading.keys or not reading.keys) and 0 < cells * len(data) <= _MOST_IN_ARRAY:
            step = max(1, _MOST_IN_LEAF // cells)
            parts = (snapshot(array[start : start + step]) for start in range(0, len(data), step))
            found[repr(key)] = Projection.joined(list(map(project, parts)))
    return found


def _chosen(length: int, stored: Mapping[str, Projection]) -> tuple[list[int], str]:
    """Which samples to read, and a name for that choice. Where possible, a shuffled dataset gives the same samples."""
    orders = {
        name: np.argsort(own.sums, kind="stable") for name, own in sorted(stored.items()) if len(own.sums) == length
    }
    if length <= _MOST_WHOLE:
        return next(iter(orders.values()), np.arange(length)).tolist(), "all"
    for name, order in orders.items():
        # Take the lowest sums, since extreme values are the least likely to tie. Tied samples could change places.
        if (np.diff(stored[name].sums[order[: _SOME + 1]]) > stored[name].slacks.max()).all():
            return order[:_SOME].tolist(), f"the lowest in {name}"
    return [index * (length - 1) // (_SOME - 1) for index in range(_SOME)], "evenly spaced"


def _of_indices(data: Any, indices: list[int], which: str, reading: Reading) -> Fingerprint:
    def samples() -> Iterator[Any]:
        for index in indices:
            reading.reseed()
            yield reading.prepared(data[index])

    projections, count = _of_samples(samples(), reading, _MOST_IN_PASS)
    return _named(f"{count} samples ({which}), in", projections)


def _stream(data: Any, reading: Reading) -> Iterator[Any]:
    reading.reseed()
    items = iterate(data, "data")
    return iter(unbatch(items) if is_batched(data) else items)


def _starts_over(data: Any, reading: Reading) -> bool:
    """Whether each pass begins with the same sample. If not, training would miss the samples read here."""
    first, second = (sketches(_of_samples([next(_stream(data, reading))], reading, 0)[0]) for _ in range(2))
    return first_difference(first, second) is None


def _of_stream(data: Any, reading: Reading) -> Fingerprint:
    samples = map(reading.prepare, itertools.islice(_stream(data, reading), _MOST_WHOLE))
    projections, count = _of_samples(samples, reading, _MOST_IN_PASS)
    return {"the length of the stream": count_sketch(count), **_named("the first samples, in", projections)}


def _of_samples(samples: Iterable[Any], reading: Reading, most_cells: int) -> tuple[dict[str, Projection], int]:
    """Projections by key, and the number of samples read. Reading stops once the samples have `most_cells` cells."""
    parts, cells, count = defaultdict[str, list[Projection]](list), 0, 0
    for sample in samples:
        count += 1
        for name, array in (pair for own in reading.samples_in(sample) for pair in _arrays(own, reading)):
            parts[name].append(project(array[None]))
            cells += array.size
        if cells >= most_cells:
            break
    return {name: Projection.joined(own) for name, own in parts.items()}, count


def _arrays(sample: Any, reading: Reading) -> Iterator[tuple[str, np.ndarray]]:
    has_keys = isinstance(sample, Mapping) and any(key in reading.keys for key in sample)
    for key, value in sample.items() if isinstance(sample, Mapping) else [("sample", sample)]:
        for number, leaf in enumerate(nest.leaves(value) if key in reading.keys or not has_keys else ()):
            array = _as_array(leaf)
            if array is not None and (array.dtype.kind in "biufc" or (key in reading.text_keys and _is_text(array))):
                yield f"{key!r}" + (f", part {number}" if number else ""), array


def _is_text(array: np.ndarray) -> bool:
    return all(isinstance(item, str | bytes) for item in array.flat)


def _as_array(leaf: Any) -> np.ndarray | None:
    """The leaf in NumPy, or None if NumPy cannot hold it. A large array is cropped to its middle."""
    try:
        if not is_array(leaf):
            return np.asarray(leaf) if isinstance(leaf, Number | np.generic | str | bytes | list) else None
        shape = shape_of(leaf)
        sizes = list(shape)
        while math.prod(sizes) > _MOST_IN_LEAF:
            sizes[sizes.index(max(sizes))] //= 2
        middle = tuple(slice((n - size) // 2, (n + size) // 2) for n, size in zip(shape, sizes, strict=True))
        return snapshot(leaf if sizes == list(shape) else leaf[middle])
    except (TypeError, ValueError):
        return None
