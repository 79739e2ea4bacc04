"""The kinds of data that a Pipeline reads."""

from collections.abc import Mapping
from typing import Any

from fe_slicing.backend import _registry as registry


def is_batched(source: Any) -> bool:
    """Whether the source yields batches, as a DataLoader or a `tf.data.Dataset` does."""
    datasets = registry.datasets_of(source)
    return datasets is not None and datasets.is_batched(source)


def is_indexed(source: Any) -> bool:
    datasets = registry.datasets_of(source)
    return (
        hasattr(source, "__len__") and hasattr(source, "__getitem__") and not (datasets and datasets.is_stream(source))
    )


def is_list_of_samples(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and all(isinstance(sample, Mapping) for sample in item)
