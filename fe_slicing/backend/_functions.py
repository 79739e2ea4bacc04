"""Array functions that work in every framework, for writing slicers and ops."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, as_tensor, is_tensor_like, shape_of
from fe_slicing.backend._registry import backend_of, common_backend, find, kind_of, named
from fe_slicing.errors import SlicingError


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise SlicingError(f"axis {axis} does not exist at rank {rank}. Choose an axis that does.")
    return operator.index(axis) % rank


def _axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))
    return [resolve_axis(one, rank) for one in (axis if isinstance(axis, Sequence) else [axis])]


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type):
        return str(np.dtype(dtype).name)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def get_shape(tensor: Tensor) -> Shape:
    """The shape of a tensor or a lazy array, as a tuple.

    Example:
        >>> fs.get_shape(np.ones((2, 3)))
        (2, 3)
    """
    return shape_of(tensor if is_tensor_like(tensor) else as_tensor(tensor))


def zeros_like(tensor: Tensor, dtype: Any = None) -> Tensor:
    """Zeros of the tensor's shape, framework and device, in its dtype unless `dtype` names another.

    Example:
        >>> fs.zeros_like(np.ones(2), dtype="int32")
        array([0, 0], dtype=int32)
    """
    tensor = as_tensor(tensor)
    backend = backend_of(tensor)
    zeros = backend.xp.zeros_like(tensor)
    return zeros if dtype is None else backend.cast(zeros, _dtype_name(dtype))


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one framework along an existing axis.

    Example:
        >>> fs.concat([np.array([1]), np.array([2, 3])])
        array([1, 2, 3])
    """
    if len(tensors) == 0:
        raise SlicingError("concat needs at least one tensor.")
    tensors = [as_tensor(tensor) for tensor in tensors]
    backend = common_backend(tensors)
    names = sorted({backend.dtype(tensor) for tensor in tensors})
    if any(dtypes.may_bend(one, other) for one in names for other in names):
        raise SlicingError(f"concat got the dtypes {names}, and joining them could round integers. Cast them to one.")
    return backend.concat(tensors, resolve_axis(axis, len(shape_of(tensors[0]))))


def reduce_mean(tensor: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all. It is summed in float32 or wider; integers give a float.

    Example:
        >>> fs.reduce_mean(np.array([[200, 200], [1, 2]], np.uint8), axis=1)
        array([200. ,   1.5], dtype=float32)
    """
    if isinstance(tensor, list | tuple) and tensor and all(find(item) for item in tensor):
        tensor = common_backend(tensor).stack(tensor, 0)
    tensor = as_tensor(tensor)
    backend = backend_of(tensor)
    shape, dtype, device = backend.shape(tensor), backend.dtype(tensor), backend.device(tensor)
    axes = _axes(axis, len(shape))
    wide = backend.cast(
        tensor, backend.supported_dtype("float64", device) if dtypes.is_exact(dtype) else dtypes.sum_dtype(dtype)
    )
    lengths = [shape[one] for one in axes]
    # A traced length is only known when the graph runs.
    count = backend.sum(zeros_like(wide) + 1, axes, keepdims) if None in lengths else math.prod(lengths)
    result = backend.sum(wide, axes, keepdims) / count
    return backend.cast(result, backend.supported_dtype(dtypes.mean_dtype(dtype), device))


def expand_dims(tensor: Tensor, axis: int = 1) -> Tensor:
    """Insert an axis of length 1.

    Example:
        >>> fs.expand_dims(np.ones(3)).shape
        (3, 1)
    """
    tensor = as_tensor(tensor)
    return tensor[(slice(None),) * resolve_axis(axis, len(shape_of(tensor)) + 1) + (None,)]


def squeeze(tensor: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Remove the given axes, which must have length 1, or every axis of length 1.

    Example:
        >>> fs.squeeze(np.ones((1, 3, 1)), axis=0).shape
        (3, 1)
    """
    tensor = as_tensor(tensor)
    shape = shape_of(tensor)
    axes = [a for a, length in enumerate(shape) if length == 1] if axis is None else _axes(axis, len(shape))
    if any(shape[one] != 1 for one in axes):
        raise SlicingError(f"Cannot squeeze axis {axis} of shape {shape}: only a length of 1 can be removed.")
    return tensor[(*(0 if one in axes else slice(None) for one in range(len(shape))), ...)]


def to_tensor(data: Any, target_type: Any) -> Any:
    """Convert an array, or each array in a nest, to a framework.

    None, sparse and ragged tensors stay as they are, and so do strings where the framework has none.

    Args:
        data: A tensor, Python numbers, or a nest of those.
        target_type: "np", "torch", "tf", "jax", the name of a registered backend; or a tensor, for its framework and
            device.

    Example:
        >>> fs.to_tensor({"x": [1, 2]}, "torch")
        {'x': tensor([1, 2])}
    """
    like = None if isinstance(target_type, str) else find(target_type)
    target = like or named(target_type)
    place = Place(target) if like is None else Place.of(target_type)

    def convert(leaf: Any) -> Any:
        if leaf is None or kind_of(leaf) is not None:
            return leaf
        tensor = as_tensor(leaf)
        if find(tensor) is NUMPY and not target._holds(tensor):
            return leaf
        return place.put(tensor)

    return nest.map_leaves(convert, data)


def to_number(data: Any) -> Any:
    """Convert an array, or each array in a nest, to NumPy on the host.

    Example:
        >>> fs.to_number(fs.to_tensor([1, 2], "torch"))
        array([1, 2])
    """
    return to_tensor(data, "np")
