"""Lazy arrays that have a shape and slicing but no dtype: nibabel's MINC and ECAT proxies, SciPy's netCDF variables."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import is_tensor_like, read
from fe_slicing.wrappers._base import Wrapper

_NOT_A_PROXY = ("dtype", "columns", "dataobj")  # `columns` marks a table, and `dataobj` a nibabel image.


class Typed:
    """Adds a dtype to a lazy array that has none, by reading its first cell."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape = array, tuple(map(int, array.shape))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.asarray(self._array[(slice(0, 1),) * len(self.shape)]).dtype.newbyteorder("=")

    def __getitem__(self, index: Any) -> np.ndarray:
        """A copy in native byte order. A view would keep a mapped file from being closed."""
        parts = index if isinstance(index, tuple) else (index,)
        cells = np.asarray(read(self._array, parts[:-1] if len(parts) > 1 and parts[-1] is ... else parts))
        return cells.astype(cells.dtype.newbyteorder("="))

    def __len__(self) -> int:
        return self.shape[0]


class ProxyWrapper(Wrapper):
    def owns(self, x: Any) -> bool:
        if not hasattr(type(x), "__getitem__") or isinstance(x, Mapping) or nest.is_nest(x) or is_tensor_like(x):
            return False
        return not any(hasattr(x, name) for name in _NOT_A_PROXY) and isinstance(getattr(x, "shape", 0), tuple | list)

    def unwrap(self, x: Any) -> Any:
        return Typed(x)


PROXIES = ProxyWrapper()
