"""Lazy batching and unbatching."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._rows import reader
from fe_slicing.batching import _checks as checks
from fe_slicing.batching._collate import PAD_THEM, Collator, private
from fe_slicing.batching._spec import declared_spec, leading_length
from fe_slicing.errors import SlicingError

_END = object()


def iterate(source: Any, name: str) -> Iterator[Any]:
    if (datasets := registry.datasets_of(source)) is not None:
        return datasets.iterate(source)
    if isinstance(source, Mapping | str | bytes) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise TypeError(f"{name} must be an iterable, but got a {type(source).__name__}. Put a single one in a list.")
    return iter(source)


def _with_arrays_of_datasets(value: Any) -> Any:
    """Turn each list of datasets into an array of objects, so that it counts as a batch, as a list of numbers does."""
    if not nest.is_nest(value):
        return value
    entries = {name: _with_arrays_of_datasets(child) for name, child in nest.children(value).items()}
    if isinstance(value, list) and all(map(registry.datasets_of, value)):
        return np.fromiter(value, object)
    is_deeper = isinstance(value, list) and all(isinstance(item, list) for item in value)
    if is_deeper and all(isinstance(item, np.ndarray) and item.dtype == object for item in entries.values()):
        return np.stack(list(entries.values()))
    return nest.rebuilder(value)(entries)


class Rows:
    """A checked copy of one batch, which is consumed from its first row on. `left` counts the rows that remain."""

    def __init__(self, batch: Any) -> None:
        if any(registry.datasets_of(leaf) for leaf in nest.leaves(batch)):
            batch = _with_arrays_of_datasets(batch)
        self.structure = nest.Structure(batch)
        self.leaves = [private(leaf) for leaf in nest.leaves(batch)]
        by_path = zip(self.structure.paths(), self.leaves, strict=True)
        length = leading_length({path: shape_of(leaf) for path, leaf in by_path if leaf is not None})
        if length is None:
            raise SlicingError("Cannot unbatch a batch that holds only None: it has no length. Give it a tensor too.")
        self.left = self._length = length

    def elements(self) -> Iterator[Any]:
        build = self.structure.build
        for row in zip(*map(self._column, self.leaves), strict=True):
            self.left -= 1
            yield build(row)

    def _column(self, leaf: Any) -> Iterator[Any]:
        indices = range(self._length - self.left, self._length)
        if leaf is None:
            return repeat(None, len(indices))
        if isinstance(leaf, np.ndarray | list):
            return iter(leaf[indices.start :])
        return map(reader(leaf, 0), indices)

    @property
    def is_dense(self) -> bool:
        return all(leaf is None or registry.find(leaf) is not None for leaf in self.leaves)

    def take(self, count: int) -> Any:
        """The next `count` rows, as a batch."""
        start = self._length - self.left
        self.left -= count
        return self.structure.build(None if leaf is None else leaf[start : start + count] for leaf in self.leaves)


class Unbatched(Iterator[Any]):
    """What `unbatch` returns. For speed, `batch` takes whole ranges of rows from it instead of single elements."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._rows: Rows | None = None
        self._elements: Iterator[Any] | None = None

    def current(self) -> Rows | None:
        """The first batch that has rows left."""
        while self._rows is None or not self._rows.left:
            if (batch := next(self._batches, _END)) is _END:
                return None
            self._rows, self._elements = Rows(batch), None
        return self._rows

    def __next__(self) -> Any:
        if (rows := self.current()) is None:
            raise StopIteration
        if self._elements is None:
            self._elements = rows.elements()
        return next(self._elements)

    def take(self, rows: Rows, count: int) -> Any:
        self._elements = None
        return rows.take(count)


def unbatch(batches: Iterable[Any]) -> Iterator[Any]:
    """Lazily split each batch along its first axis. A leaf that is None is repeated.

    Args:
        batches: Any iterable of batches: a list, a generator, a `tf.data.Dataset`, a DataLoader.

    Raises:
        SlicingError: For a scalar leaf, or leaves of unequal lengths. If the source declares its spec, this call raises
            it. Otherwise it comes when the batch is read.

    Example:
        >>> list(fs.unbatch([{"name": ["a", "b"], "x": np.eye(2)}]))
        [{'name': 'a', 'x': array([1., 0.])}, {'name': 'b', 'x': array([0., 1.])}]
    """
    if (spec := declared_spec(batches)) is not None:
        spec.unbatch()
    return Unbatched(iterate(batches, "batches"))


def batch(elements: Iterable[Any], size: int, *, drop_remainder: bool = False, pad_value: Any = None) -> Iterator[Any]:
    """Lazily stack elements into batches. Containers keep their type, and leaves their framework.

    Python numbers become NumPy arrays; Python strings and datasets become NumPy arrays of objects.

    Args:
        elements: Any iterable of elements with one structure.
        size: The elements in a batch.
        drop_remainder: Leave out a last batch that is smaller.
        pad_value: Pad each leaf with this value at the end of each axis, to the largest shape in its batch. Give one
            value, or a nest with a value for each leaf of an element.

    Example:
        >>> next(fs.batch([[1, 2], [], [3]], 3, pad_value=0))
        array([[1, 2],
               [0, 0],
               [3, 0]])
    """
    size = checks.count(size, "size")
    source = iterate(elements, "elements")
    if isinstance(source, Unbatched) and pad_value is None:
        return _rebatched(source, size, drop_remainder)
    return batched(source, size, drop_remainder, pad_value)


def batched(
    source: Iterator[Any], size: int, drop_remainder: bool = False, pad_value: Any = None, remedy: str = PAD_THEM
) -> Iterator[Any]:
    if (first := next(source, _END)) is _END:
        return
    collator = Collator(first, pad_value, remedy)
    rows = map(collator.row, chain([first], source))
    del first
    while (taken := list(islice(rows, size))) and not (drop_remainder and len(taken) < size):
        yield collator.stack(taken)


def _rebatched(source: Unbatched, size: int, drop_remainder: bool) -> Iterator[Any]:
    if (rows := source.current()) is None or not rows.is_dense:
        yield from batched(source, size, drop_remainder)
        return
    collator = Collator(rows.structure.build(rows.leaves))
    while True:
        chunks, count = [], 0
        while count < size and (rows := source.current()) is not None:
            taken = min(size - count, rows.left)
            chunks.append(collator.structure.leaves(source.take(rows, taken)))
            count += taken
        if not count or (drop_remainder and count < size):
            return
        yield collator.concat(chunks)
