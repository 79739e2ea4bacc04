"""TensorFlow's sparse and ragged tensors, and tf.data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._kinds import Datasets, Kind, Ragged, Reader, Sparse, mark_ragged_row
from fe_slicing.backend._tensorflow._arrays import BACKEND


class _Castable(Kind):
    framework = "tf"

    def shape(self, x: Any) -> tuple[Any, ...]:
        return tuple(self.as_tensor(x).shape.as_list())

    def as_tensor(self, x: Any) -> Any:
        if isinstance(x, tf.compat.v1.ragged.RaggedTensorValue):
            return tf.RaggedTensor.from_nested_row_splits(x.flat_values, x.nested_row_splits)
        return tf.SparseTensor.from_value(x) if isinstance(x, tf.compat.v1.SparseTensorValue) else x

    def put(self, x: Any, device: Any, floats: str | None, private: bool) -> Any:
        x = self.as_tensor(x)
        return tf.cast(x, floats) if floats and x.dtype.is_floating and x.dtype.name != floats else x


class _TensorFlowSparse(_Castable, Sparse):
    backend = BACKEND

    def entries(self, x: Any) -> tuple[np.ndarray, Tensor]:
        x = tf.sparse.reorder(x) if x.shape.rank else x
        return x.indices.numpy(), x.values

    def make(self, coordinates: np.ndarray, values: Tensor, shape: tuple[int, ...], like: Any) -> Any:
        return tf.SparseTensor(coordinates, values, np.array(shape, np.int64))


class _TensorFlowRagged(_Castable, Ragged):
    def reader(self, x: Any) -> Reader:
        def read(index: int | slice) -> Any:
            rows = x[index]
            return rows if isinstance(rows, tf.RaggedTensor) else mark_ragged_row(rows, self)

        return read

    def join(self, xs: Sequence[Any], stack: bool) -> Any:
        joined = tf.concat(list(xs), 0)
        if not stack:
            return joined
        lengths, dtype = [x.shape[0] for x in xs], joined.row_splits.dtype
        if len(set(lengths)) == 1:
            return tf.RaggedTensor.from_uniform_row_length(joined, tf.constant(lengths[0], dtype), len(xs))
        return tf.RaggedTensor.from_row_lengths(joined, tf.constant(lengths, dtype))

    def from_rows(self, rows: Sequence[Tensor]) -> Any:
        lengths = tf.stack([tf.shape(row, tf.int64)[0] for row in rows])
        return tf.RaggedTensor.from_row_lengths(tf.concat(list(rows), 0), lengths)


class _TfData(Datasets):
    def owns(self, x: Any) -> bool:
        return isinstance(x, tf.data.Dataset)

    def is_batched(self, x: Any) -> bool:
        return True

    def declared_spec(self, x: Any, make: Callable[..., Any]) -> Any:
        def convert(spec: Any) -> Any:
            if isinstance(spec, tf.data.DatasetSpec):
                return make("dataset", None, _dataset_shape(spec), None, nest.map_leaves(convert, spec.element_spec))
            if not hasattr(spec, "shape"):
                return make("none", None, None, None)
            kinds = {tf.SparseTensorSpec: "sparse", tf.RaggedTensorSpec: "ragged"}
            shape = None if spec.shape.rank is None else tuple(spec.shape.as_list())
            return make(kinds.get(type(spec), "dense"), "tf", shape, spec.dtype)

        return nest.map_leaves(convert, x.element_spec)

    def iterate(self, x: Any) -> Iterator[Any]:
        specs = nest.leaves(x.element_spec)
        if not any(isinstance(spec, tf.RaggedTensorSpec | tf.data.DatasetSpec) for spec in specs):
            return iter(x)
        structure = nest.Structure(x.element_spec)
        return (structure.build(map(_known_form, specs, nest.leaves(element))) for element in x)


def _dataset_shape(spec: Any) -> tuple[Any, ...]:
    return tuple(spec._dataset_shape.as_list())  # TensorFlow has no public way to ask.


def _known_form(spec: Any, leaf: Any) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec) and isinstance(leaf, tf.Tensor):
        return mark_ragged_row(leaf, RAGGED)
    if not isinstance(spec, tf.data.DatasetSpec) or isinstance(leaf, tf.data.Dataset):
        return leaf
    # A batch of datasets cannot be indexed or iterated, so take it apart with `unbatch`.
    inner = list(DATASETS.iterate(tf.data.Dataset.from_tensors(leaf).unbatch()))
    return np.stack(inner) if isinstance(inner[0], np.ndarray) else np.fromiter(inner, object)


_SPARSE = _TensorFlowSparse()
RAGGED = _TensorFlowRagged()
DATASETS = _TfData()


def kind_of(x: Any) -> Kind | None:
    if isinstance(x, tf.SparseTensor | tf.compat.v1.SparseTensorValue):
        return _SPARSE
    return RAGGED if isinstance(x, tf.RaggedTensor | tf.compat.v1.ragged.RaggedTensorValue) else None
