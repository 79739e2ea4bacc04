"""NumpyDataset."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import integer, is_many
from fe_slicing.config._traceable import record_call, traceable
from fe_slicing.errors import MissingKeyError, SlicingError, blaming
from fe_slicing.slicer._options import fraction


@traceable()
class NumpyDataset:
    """A dataset whose samples are the rows of some arrays.

    Args:
        data: Arrays or lists of equal length, by key.

    Example:
        >>> fs.NumpyDataset({"x": np.eye(2), "name": ["a", "b"]})[1]
        {'x': array([0., 1.]), 'name': 'b'}
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        if not isinstance(data, Mapping) or not data:
            raise TypeError(
                f"data must be a dict of arrays, such as {{'x': x, 'y': y}}, but got a {type(data).__name__}."
            )
        lengths = {key: shape_of(list(value) if isinstance(value, tuple) else value)[:1] for key, value in data.items()}
        if len(set(lengths.values())) > 1 or () in lengths.values():
            raise SlicingError(f"every key needs one row for each sample, but their leading shapes are {lengths}.")
        self._data, [self._length] = dict(data), next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        if isinstance(index, str):
            raise TypeError(f"A NumpyDataset is indexed by sample, not by key. Write dataset[0][{index!r}].")
        return {key: value[index] for key, value in self._data.items()}

    def split(
        self, *fractions: float | int | Iterable[int], seed: int | None = None, stratify: str | None = None
    ) -> Self | list[Self]:
        """Move some samples out of this dataset into new ones. All keep their order, and no array is copied.

        Args:
            *fractions: For each new dataset, a share of this one, which is rounded up; a count; or the indices.
            seed: Of the draw. By default it follows `np.random.seed`. It is needed where a count comes last, after
                shares, since `split(0.2, 42)` looks like a share and a seed.
            stratify: A key whose values each new dataset is to have in the same proportions.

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
        self._data, self._length = {key: _Rows(value, rows) for key, value in self._data.items()}, len(rows)
        if type(self) is NumpyDataset:
            record_call(self, self._data)
        return self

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
            sizes[np.argsort(sizes - quotas, kind="stable")[: count - sizes.sum()]] += 1  # The largest remainders.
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
    """By key, the arrays of numbers that are known to be a NumpyDataset's samples, and are not lazy."""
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
    """Some rows of an array or a list, which may be too large to copy."""

    _whole: Any
    _rows: np.ndarray

    def __init__(self, whole: Any, rows: np.ndarray) -> None:
        self._whole, self._rows = (whole._whole, whole._rows[rows]) if isinstance(whole, _Rows) else (whole, rows)
        self.shape, self.dtype = (len(rows), *shape_of(whole)[1:]), getattr(whole, "dtype", object)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return self._whole[rows if rows.ndim else int(rows)]
