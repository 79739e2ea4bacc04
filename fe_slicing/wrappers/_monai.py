"""MONAI's MetaTensor."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._registry import find
from fe_slicing.errors import warn
from fe_slicing.wrappers._base import ResultAxis, Wrapper

_MOST_CHANNELS = 4


class MonaiWrapper(Wrapper):
    def owns(self, x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", ()))

    def unwrap(self, x: Any) -> Any:
        return x.as_tensor()

    def wrap(self, result: Any, like: Any, axes: Sequence[ResultAxis]) -> Any:
        spatial = _spatial_axes(like)
        by_source = {axis.source: axis for axis in axes}
        if find(result) is not find(like) or not by_source.keys() >= set(spatial):
            return result  # Such as class scores, which lie nowhere.
        own = [by_source[at] for at in spatial]
        if cause := _misfit(like, spatial, axes):
            warn(
                None,
                None,
                f"the result is a plain tensor, since the input's affine does not describe it: {cause}. If no "
                "metadata is wanted, pass the input's as_tensor().",
            )
            return result
        wrapped = result.as_subclass(type(like))
        vars(wrapped).update(copy.deepcopy(vars(like)))
        if not all(axis.is_unchanged for axis in own):
            _follow(wrapped.meta, like.affine, own)
        return wrapped


def _spatial_axes(x: Any) -> list[int]:
    """The axes that the affine's first columns stand for."""
    count = min(getattr(x, "spatial_ndim", 3), x.affine.shape[-1] - 1, x.ndim - 2 * x.is_batch)
    on_disk = np.atleast_2d(x.meta.get("spatial_shape", ()))[0].tolist()
    if on_disk and on_disk == list(x.shape[x.is_batch : -1]) != list(x.shape[-len(on_disk) :]):
        return list(range(x.is_batch, x.ndim - 1))  # As loaded, with its channels last.
    if on_disk:
        count = min(count, len(on_disk))
    elif (x.ndim, count) == (4, 3) and x.shape[1] <= _MOST_CHANNELS:  # A batch of pictures, put together by hand.
        count = 2
    return list(range(x.ndim - count, x.ndim))


def _misfit(like: Any, spatial: Sequence[int], axes: Sequence[ResultAxis]) -> str | None:
    own = (
        axes[: len(spatial) + like.is_batch][like.is_batch :] if like.ndim - 1 not in spatial else axes[-len(spatial) :]
    )
    if [axis.source for axis in own] != list(spatial):
        return "the spatial axes have moved. Have the model keep them in the input's order and place"
    if like.is_batch and (len(axes) == len(spatial) or axes[0].length != len(like)):
        return "its first axis is not the batch. Have the model keep that"
    for axis in own:
        if axis.centres is None:
            return (
                f"axis {axis.source} has gone from {like.shape[axis.source]} cells to {axis.length}, in a way that no "
                "slicer declares. Give that axis a window, with scale or valid"
            )
        if axis.step is None:
            return f"the windows on axis {axis.source} are not evenly spaced. Use pad_mode='drop' or 'constant'"
    for axis in (axis for axis in axes if axis.source not in spatial):
        if axis.step not in (None, 1) or axis.start:
            return f"axis {axis.source} is resized, and is none of its spatial axes {list(spatial)}. Put channels first"
    if like.pending_operations and not all(axis.is_unchanged for axis in own):
        return "it has lazy transforms pending. Apply them first"
    return None


def _follow(meta: Any, affine: Any, axes: Sequence[ResultAxis]) -> None:
    to_input = np.eye(affine.shape[-1])
    for number, axis in enumerate(axes):
        to_input[number, [number, -1]] = axis.step, axis.start
        if "pixdim" in meta:  # The NIfTI header's, which MONAI's own transforms keep up to date too.
            meta["pixdim"][..., number + 1] *= axis.step
    meta["affine"] = affine @ affine.new_tensor(to_input)


WRAPPER = MonaiWrapper()
