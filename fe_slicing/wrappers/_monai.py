"""MONAI's MetaTensor."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._registry import find
from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._base import ResultAxis, Wrapper
from fe_slicing.wrappers._inverting import guard_inverses

_MOST_CHANNELS = 4


class MonaiWrapper(Wrapper):
    def owns(self, x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", ()))

    def unwrap(self, x: Any) -> Any:
        return x.as_tensor()

    def wrap(self, result: Any, like: Any, axes: Sequence[ResultAxis]) -> Any:
        spatial = _spatial_axes(like)
        if find(result) is not find(like) or not {axis.source for axis in axes} >= set(spatial):
            return result  # Such as class scores, which lie nowhere.
        if (own := _in_space(like, spatial, axes)) is None:
            return result
        is_unchanged = all(axis.is_unchanged and axis.source == at for axis, at in zip(own, spatial, strict=True))
        if not is_unchanged:
            _check_followable(like, own)
        wrapped = result.as_subclass(type(like))
        vars(wrapped).update(copy.deepcopy(vars(like)))
        if not is_unchanged:
            _follow(wrapped.meta, like.affine, own, spatial)
            guard_inverses(wrapped)
        return wrapped


def _spatial_axes(x: Any) -> list[int]:
    """The axes that the affine's first columns stand for."""
    count = min(getattr(x, "spatial_ndim", 3), x.affine.shape[-1] - 1, x.ndim - 2 * x.is_batch)
    on_disk = np.atleast_2d(x.meta.get("spatial_shape", ()))[0].tolist()
    if on_disk and on_disk == list(x.shape[x.is_batch : -1]) != list(x.shape[-len(on_disk) :]):
        return list(range(x.is_batch, x.ndim - 1))  # As loaded, with its channels last.
    if on_disk:
        count = min(count, len(on_disk))
    elif (x.ndim, count) == (4, 3) and x.shape[1] <= _MOST_CHANNELS and not _has_depth(x.affine):
        count = 2  # A batch of pictures, put together by hand.
    return list(range(x.ndim - count, x.ndim))


def _has_depth(affine: Any) -> bool:
    """Whether the affine says anything of a third axis."""
    return affine.shape[-1] > 3 and bool((np.asarray(affine[..., 2, :]) != np.eye(affine.shape[-1])[2]).any())


def _in_space(like: Any, spatial: Sequence[int], axes: Sequence[ResultAxis]) -> Sequence[ResultAxis] | None:
    """The result's spatial axes in its own order; or None if the model has made it something that lies nowhere known.

    That is so if it has resized an axis that no slicer declares, or has put another axis among the spatial ones.
    """
    own = axes[like.is_batch :][: len(spatial)] if like.ndim - 1 not in spatial else axes[-len(spatial) :]
    if {axis.source for axis in own} != set(spatial) or any(axis.centres is None for axis in own):
        return None
    if like.is_batch and (len(axes) == len(spatial) or axes[0].length != len(like)):
        return None
    is_other_resized = any(axis.step not in (None, 1) or axis.start for axis in axes if axis.source not in spatial)
    return None if is_other_resized else own


def _check_followable(like: Any, axes: Sequence[ResultAxis]) -> None:
    remedy = "For a result without metadata, pass the input's as_tensor()."
    if uneven := [axis.source for axis in axes if axis.step is None]:
        raise SlicingError(
            f"the windows on axis {uneven[0]} are not evenly spaced, so no affine can place the result's cells. Use "
            f"pad_mode='drop' or 'constant'. {remedy}"
        )
    if like.pending_operations:
        raise SlicingError(
            f"the input has lazy transforms pending, which do not fit the result's cells. Apply them first. {remedy}"
        )


def _follow(meta: Any, affine: Any, axes: Sequence[Any], spatial: Sequence[int]) -> None:
    to_input, rows = np.eye(affine.shape[-1]), [spatial.index(axis.source) for axis in axes]
    to_input[: len(axes)] = 0
    for column, (row, axis) in enumerate(zip(rows, axes, strict=True)):
        to_input[row, [column, -1]] = axis.step, axis.start
    if "pixdim" in meta:  # The NIfTI header's, which MONAI's own transforms keep up to date too.
        sizes = [meta["pixdim"][..., row + 1] * axis.step for row, axis in zip(rows, axes, strict=True)]
        for column, size in enumerate(sizes):
            meta["pixdim"][..., column + 1] = size
    meta["affine"] = affine @ affine.new_tensor(to_input)


WRAPPER = MonaiWrapper()
