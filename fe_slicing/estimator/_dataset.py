"""NumpyDataset."""

from collections.abc import Mapping
from typing import Any

from fe_slicing.backend._places import shape_of
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import SlicingError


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
        return {key: value[index] for key, value in self._data.items()}
