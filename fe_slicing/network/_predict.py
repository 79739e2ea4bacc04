"""Turning what `predict_on_batch` is given into a batch, and its outputs into NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, as_tensor, is_tensor_like
from fe_slicing.errors import SlicingError


def as_batch(x: Any, keys: Sequence[str]) -> dict[str, Any]:
    if (datasets := registry.datasets_of(x)) is not None:
        x = _inputs_of(next(datasets.iterate(x), None), keys)
    if isinstance(x, Mapping):
        return {key: _array(value) for key, value in x.items()}
    is_one_array = not isinstance(x, list | tuple) or (len(keys) == 1 and not nest.is_nest(list(x)))
    values = [x] if is_one_array else list(x)
    if len(values) != len(keys):
        raise SlicingError(
            f"predict_on_batch needs {len(keys)} input(s), for the keys {list(keys)}, but got {len(values)}. "
            "Pass a list in that order, or a dict. If some of those are labels, give the ops and slicers that read "
            "them mode='!infer'."
        )
    return {key: _array(value) for key, value in zip(keys, values, strict=True)}


def _inputs_of(batch: Any, keys: Sequence[str]) -> Any:
    """The inputs in a dataset's batch, which may be (inputs, targets) or (inputs, targets, weights), as in Keras."""
    if batch is None:
        raise SlicingError("predict_on_batch got an empty dataset. Pass one that has a batch.")
    is_tuple = isinstance(batch, list | tuple) and 1 <= len(batch) <= 3
    return batch[0] if is_tuple and (nest.is_nest(batch[0]) or len(keys) == 1) else batch


def _array(value: Any) -> Any:
    if isinstance(value, tuple) and not nest.is_nest(list(value)):
        value = list(value)
    return nest.map_leaves(lambda leaf: leaf if leaf is None or is_tensor_like(leaf) else as_tensor(leaf), value)


def as_numpy(value: Any) -> Any:
    return nest.map_leaves(lambda leaf: Place(NUMPY).put(leaf, private=True), value)
