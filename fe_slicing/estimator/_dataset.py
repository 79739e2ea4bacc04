"""NumpyDataset."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self, overload

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import find
from fe_slicing.batching._streams import batch
from fe_slicing.config._arguments import integer, is_many
from fe_slicing.config._traceable import record_call, traceable
from fe_slicing.errors import MissingKeyError, SlicingError, blaming
from fe_slicing.slicer._options import fraction


@traceable()
class NumpyDataset:
    """A dataset whose samples are the rows of some arrays.

    `dataset[3]` is a sample. `dataset["x"]` is a whole column, as a new array. A column that was given as a list comes
    back as a new list, unless it holds NumPy arrays of one shape. `dataset["x"] = values` replaces or adds a column.
    That changes neither the arrays that the dataset was made from, nor any dataset that was split from it.

    Args:
        data: Arrays or lists of equal length, by key.

    Example:
        >>> data = fs.NumpyDataset({"x": np.eye(2), "name": ["a", "b"]})
        >>> data[1]
        {'x': array([0., 1.]), 'name': 'b'}
        >>> data["x"] = data["x"] - data["x"].mean()
        >>> data[1]
        {'x': array([-0.5,  0.5]), 'name': 'b'}
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        if not isinstance(data, Mapping) or not data:
            raise TypeError(
                f"data must be a dict of arrays, such as {{'x': x, 'y': y}}, but got a {type(data).__name__}."
            )
        lengths = {key: _leading_shape(value) for key, value in data.items()}
        if len(set(lengths.values())) > 1 or () in lengths.values():
            raise SlicingError(f"every key needs one row for each sample, but their leading shapes are {lengths}.")
        self._data, [self._length] = dict(data), next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: str) -> Any: ...

    def __getitem__(self, index: int | str) -> Any:
        if not isinstance(index, str):
            return {key: value[index] for key, value in self._data.items()}
        if index not in self._data:
            raise MissingKeyError(f"The dataset has no column {index!r}. Its keys are {list(self._data)}.")
        return _whole_column(self._data[index], len(self))

    def __setitem__(self, key: str, values: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(
                "A NumpyDataset takes whole columns, since assigning one sample would write to your arrays. Read the "
                "column with dataset['x'], change its row, and assign it back."
            )
        if (shape := _leading_shape(values)) != (len(self),):
            came = f"{shape[0]} rows" if shape else f"a single {type(values).__name__}"
            raise SlicingError(
                f"The column {key!r} needs an array or a list with a row for each of the {len(self)} samples, but got "
                f"{came}."
            )
        self._set_columns({**self._data, key: list(values) if isinstance(values, list | range) else values})

    def split(
        self, *fractions: float | int | Iterable[int], seed: int | None = None, stratify: str | None = None
    ) -> Self | list[Self]:
        """Move some samples out of this dataset into new ones. The samples keep their order, and no array is copied.

        Args:
            *fractions: For each new dataset, one of: a share of this dataset, which is rounded up; a count of
                samples; or their indices.
            seed: The seed for drawing the samples. By default the draw follows `np.random.seed`. A seed is required
                when a count follows shares, since `split(0.2, 42)` looks like a share and a seed.
            stratify: A key, such as a class label. Its values keep their proportions in each new dataset.

        Returns:
            The new dataset, or a list if there are several.

        Example:
            >>> train = fs.NumpyDataset({"x": np.arange(10)})
            >>> held_out, test = train.split(0.25, 2, seed=0)
            >>> len(train), len(held_out), len(test)
            (5, 3, 2)
        """
        with blaming(f"{type(self).__name__}.split"):
            parts = self._drawn(fractions, seed, stratify)
        made = [copy.copy(self)._keep(rows) for rows in parts]
        self._keep(np.setdiff1d(np.arange(len(self)), np.concatenate(parts)))
        return made if len(made) > 1 else made[0]

    def _keep(self, rows: np.ndarray) -> Self:
        self._set_columns({key: _Rows(value, rows) for key, value in self._data.items()})
        self._length = len(rows)
        return self

    def _set_columns(self, columns: dict[str, Any]) -> None:
        self._data = columns
        if type(self) is NumpyDataset:  # Keep repr and get_config true. A subclass may take other arguments.
            record_call(self, columns)

    def _drawn(self, fractions: Sequence[Any], seed: int | None, stratify: str | None) -> list[np.ndarray]:
        if not fractions:
            raise SlicingError("it needs a share, a count or some indices, as in split(0.2).")
        *shares, last = fractions
        if seed is None and shares and isinstance(last, Integral) and all(isinstance(own, float) for own in shares):
            raise SlicingError(
                f"{last} could be a seed, or the size of one more dataset. For a seed, write seed={last}. For a size, "
                "give a seed as well."
            )
        given = {at: _indices(own, len(self)) for at, own in enumerate(fractions) if is_many(own)}
        counts = {at: _count(own, len(self)) for at, own in enumerate(fractions) if at not in given}
        taken = np.concatenate([np.zeros(0, int), *given.values()])
        if len(np.unique(taken)) < len(taken):
            raise SlicingError("an index is given twice. Give each sample to one dataset.")
        if len(taken) + sum(counts.values()) > len(self):
            raise SlicingError(
                f"that would take {len(taken) + sum(counts.values())} of {len(self)} samples. Take fewer."
            )
        if not counts:
            if seed is not None or stratify is not None:
                raise SlicingError("indices leave nothing to draw. Leave seed and stratify out.")
            return list(given.values())
        rng = np.random.default_rng(np.random.randint(2**31) if seed is None else integer(seed, "seed", 0))
        free = rng.permutation(np.setdiff1d(np.arange(len(self)), taken))
        strata = [free] if stratify is None else self._strata(free, stratify)
        for at, count in counts.items():
            quotas = count * np.array([len(own) for own in strata]) / sum(map(len, strata))
            sizes = quotas.astype(int)
            # Rounding down leaves some samples over. They come from the strata with the largest remainders.
            sizes[np.argsort(sizes - quotas, kind="stable")[: count - sizes.sum()]] += 1
            given[at] = np.sort(np.concatenate([own[:size] for own, size in zip(strata, sizes, strict=True)]))
            strata = [own[size:] for own, size in zip(strata, sizes, strict=True)]
        return [given[at] for at in range(len(fractions))]

    def _strata(self, rows: np.ndarray, key: str) -> list[np.ndarray]:
        if key not in self._data:
            raise MissingKeyError(f"stratify={key!r}, but the keys are {list(self._data)}. Name one of those.")
        found: dict[Any, list[int]] = {}
        for row in rows.tolist():
            found.setdefault(str(np.asarray(to_number(self._data[key][row])).tolist()), []).append(row)
        if len(found) == len(rows) > 1:
            raise SlicingError(
                f"stratify={key!r} has another value in every sample, so there are no proportions to keep. Name a key "
                "with one class for each sample, such as whether it holds the object."
            )
        return [np.array(own) for own in found.values()]


def _leading_shape(column: Any) -> tuple[Any, ...]:
    """The number of rows in a tuple, or () for a value that has no rows."""
    return (len(column),) if isinstance(column, tuple | range) else shape_of(column)[:1]


def _whole_column(column: Any, length: int) -> Any:
    """A new array or list with all the rows. A lazy array is read into memory."""
    whole = column._whole if isinstance(column, _Rows) else column
    if isinstance(whole, np.ndarray):
        return whole.copy() if column is whole else column[:]
    rows = [column[index] for index in range(length)]  # One by one, as not every lazy array takes a list of indices.
    if len(set(map(shape_of, rows))) != 1:
        return rows
    if isinstance(whole, list | tuple | range):
        return np.stack(rows) if all(type(row) is np.ndarray for row in rows) else rows
    return next(batch(rows, length))


def _count(value: Any, length: int) -> int:
    if isinstance(value, Integral):
        return integer(value, "A count", 1)
    if not 0 < (share := fraction(value, "A share")) < 1:
        raise SlicingError(f"a share must lie between 0 and 1, but got {value!r}. For a count, give an integer.")
    return math.ceil(share * length)


def _indices(values: Iterable[Any], length: int) -> np.ndarray:
    indices = [integer(value, "An index") for value in itertools.islice(values, length + 1)]
    if not indices or not -length <= min(indices) <= max(indices) < length:
        raise SlicingError(f"give at least one index, and only of the {length} samples.")
    return np.array(indices, int) % length


def arrays_in_memory(dataset: Any) -> dict[str, Any]:
    """A NumpyDataset's columns of numbers that are in memory. Empty for any dataset with a `__getitem__` of its own."""
    if not isinstance(dataset, NumpyDataset) or type(dataset).__getitem__ is not NumpyDataset.__getitem__:
        return {}
    found = {}
    for key, value in dataset._data.items():
        whole = value._whole if isinstance(value, _Rows) else value
        if isinstance(whole, list | tuple) and all(isinstance(item, Real) for item in whole):
            found[key] = np.array([value[index] for index in range(len(dataset))], float)
        elif isinstance(whole, np.ndarray):
            found.update({key: value} if whole.dtype.kind in "biufc" and not np.ma.isMaskedArray(whole) else {})
        elif (backend := find(whole)) is not None and backend.name == "torch":
            found[key] = value
    return found


class _Rows:
    """A view of some rows of an array or a list. The whole may be too large to copy."""

    _whole: Any
    _rows: np.ndarray

    def __init__(self, whole: Any, rows: np.ndarray) -> None:
        self._whole, self._rows = (whole._whole, whole._rows[rows]) if isinstance(whole, _Rows) else (whole, rows)
        self.shape, self.dtype = (len(rows), *shape_of(whole)[1:]), getattr(whole, "dtype", object)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return self._whole[rows if rows.ndim else int(rows)]
