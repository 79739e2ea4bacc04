"""Keras's masks on a Network's outputs.

A mask is an attribute of a tensor, and survives neither tracing nor merging. So it leaves a step as an output of its
own, is merged beside its key, and is attached to the result again.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.engine._outputs import Outputs
from fe_slicing.errors import SlicingError
from fe_slicing.network._losses import Loss
from fe_slicing.network._ops import Op
from fe_slicing.slicer._concat import AxisSlicer, ConcatSlicer
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._unslicers import ConcatUnslicer

_PREFIX = "mask: "  # A user's key cannot contain a colon, so these keys never clash with one.


def mask_key(key: str) -> str:
    return f"{_PREFIX}{key}"


def mask_for_merging(x: Any) -> Tensor | None:
    """The tensor's mask with as many axes as the tensor, so that the two are joined alike."""
    if (mask := keras_layers.mask_of(x)) is None:
        return None
    shape = shape_of(mask)
    return backend_of(mask).reshape(mask, (*shape, *[1] * (len(shape_of(x)) - len(shape))))


def mask_owners(owners: Mapping[Any, KeyedSlicer]) -> dict[str, KeyedSlicer]:
    """For each mask's key, the slicer that merges it. Only slicers that put pieces end to end can merge masks."""
    return {mask_key(key): owner for key, owner in owners.items() if all(map(_only_joins, owner.cutters))}


def _only_joins(level: KeyedSlicer) -> bool:
    return type(level.slicer) in (AxisSlicer, ConcatSlicer, ConcatUnslicer)


def masks_attached(outputs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Remove the masks from the outputs, and attach each to its tensor again, in the shape that Keras uses."""
    results = {key: value for key, value in outputs.items() if not str(key).startswith(_PREFIX)}
    for key, value in results.items() if len(results) < len(outputs) else ():
        if (mask := outputs.get(mask_key(key))) is not None:
            backend, shape = backend_of(mask), shape_of(mask)
            shape = shape[:-1] if shape[1:] and shape[-1] == 1 else shape
            keras_layers.with_mask(value, backend.cast(backend.reshape(mask, shape), "bool"))
    return results


def refuse_lost_masks(outputs: Outputs, merged: Collection[Any], pops: Sequence[Op]) -> None:
    for op in pops:
        if not isinstance(op, Loss) or getattr(op, "ignore_index", None) is not None:
            continue
        if (key := mask_key(op.inputs[0])) in outputs.keys and key not in merged:
            raise SlicingError(
                f"{type(op).__name__} in pops reads {op.inputs[0]!r}, which has a Keras mask, but its slicer cannot "
                "merge masks, so the padding would count. Move the loss to ops, or mark the padding with ignore_index. "
                "To count every cell, drop the mask with LambdaOp(lambda p: 1 * p, ...)."
            )
