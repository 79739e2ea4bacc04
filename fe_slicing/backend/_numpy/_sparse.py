"""SciPy's sparse arrays and matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._kinds import Kind, Sparse
from fe_slicing.backend._numpy._arrays import NUMPY


class _ScipySparse(Sparse):
    framework = "scipy"
    backend = NUMPY

    def entries(self, x: Any) -> tuple[np.ndarray, Tensor]:
        coo = x.tocoo()
        order = np.argsort(coo.coords[0], kind="stable")
        return np.stack(coo.coords, 1).astype(np.int64)[order], coo.data[order]

    def make(self, coordinates: np.ndarray, values: Tensor, shape: tuple[int, ...], like: Any) -> Any:
        if not shape:  # SciPy has no sparse scalar.
            return values.sum(dtype=values.dtype)
        cls = sparse.coo_matrix if sparse.isspmatrix(like) and len(shape) == 2 else sparse.coo_array
        made = cls((values, tuple(coordinates.T)), shape=shape, copy=True)
        return made.asformat(like.format) if len(shape) == 2 or (len(shape), like.format) == (1, "csr") else made

    def join(self, xs: Sequence[Any], stack: bool) -> Any:
        # SciPy's matrix classes are always 2-D, so a matrix of one row stands for a vector.
        are_rows = all(sparse.isspmatrix(x) and x.shape[0] == 1 for x in xs)
        return super().join(xs, stack and not are_rows)

    def put(self, x: Any, device: Any, floats: str | None, private: bool) -> Any:
        return x.copy() if private else x


_SPARSE = _ScipySparse()


def kind_of(x: Any) -> Kind | None:
    return _SPARSE if sparse.issparse(x) else None
