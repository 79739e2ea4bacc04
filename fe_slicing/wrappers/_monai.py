"""MONAI's MetaTensor."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from fe_slicing.backend._registry import find
from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._base import ResultAxis, Wrapper
from fe_slicing.wrappers._space import Dimension, Space

_MOST_CHANNELS = 4
_MARK = "_fe_has_other_cells"
_MOST_FRAMES = 16  # How far up the call stack to look for Invertd. It is about 8 frames above `__deepcopy__`.
# These are inverted through the affine, so their inverses work at any resolution or crop.
_BY_AFFINE = ("SpatialResample", "Spacing", "ResampleToMatch")
_SHAPE_INDEPENDENT = ("Flip", "Orientation", "Rotate90")


class MonaiWrapper(Wrapper):
    def owns(self, x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", ()))

    def unwrap(self, x: Any) -> Any:
        return x.as_tensor()

    def wrap(self, result: Any, like: Any, axes: Sequence[ResultAxis]) -> Any:
        spatial = _spatial_axes(like)
        if find(result) is not find(like) or not {axis.source for axis in axes} >= set(spatial):
            return result  # Such as class scores, which have no place in space.
        if (own := _in_space(like, spatial, axes)) is None:
            return result
        wrapped = result.as_subclass(type(like))
        vars(wrapped).update(copy.deepcopy(vars(like)))
        if not all(axis.is_unchanged and axis.source == at for axis, at in zip(own, spatial, strict=True)):
            _check_followable(like, own)
            _follow(wrapped.meta, like.affine, own, spatial)
            _guard_inverses(wrapped)
        return wrapped

    def _fe_space(self, x: Any) -> Space:
        affine, spatial, dimensions = np.array(x.affine.tolist()), _spatial_axes(x), [Dimension()] * x.ndim
        affine = affine[0] if affine.ndim == 3 and (affine == affine[0]).all() else affine
        first = affine.reshape(-1, *affine.shape[-2:])[0]
        unit = None if (first == np.eye(len(first))).all() else "millimeter"
        for column, axis in enumerate(spatial):
            step = float(np.linalg.norm(first[:-1, column]))
            start = float(first[:-1, -1] @ first[:-1, column] / (step or 1))  # Measured along the axis itself.
            dimensions[axis] = Dimension(None, "space", step, start, unit)
        return Space(tuple(dimensions), tuple(spatial), affine)


def _spatial_axes(x: Any) -> list[int]:
    """The axes that the affine's first columns stand for."""
    count = min(getattr(x, "spatial_ndim", 3), x.affine.shape[-1] - 1, x.ndim - 2 * x.is_batch)
    on_disk = np.atleast_2d(x.meta.get("spatial_shape", ()))[0].tolist()
    if on_disk and on_disk == list(x.shape[x.is_batch : -1]) != list(x.shape[-len(on_disk) :]):
        return list(range(x.is_batch, x.ndim - 1))  # As loaded, with its channels last.
    if on_disk:
        count = min(count, len(on_disk))
    elif (x.ndim, count) == (4, 3) and x.shape[1] <= _MOST_CHANNELS and not _has_depth(x.affine):
        count = 2  # Taken to be a batch of 2-D images that was stacked without MONAI's collate function.
    return list(range(x.ndim - count, x.ndim))


def _has_depth(affine: Any) -> bool:
    """Whether the affine's row for a third spatial axis differs from that of the identity."""
    return affine.shape[-1] > 3 and bool((np.asarray(affine[..., 2, :]) != np.eye(affine.shape[-1])[2]).any())


def _in_space(like: Any, spatial: Sequence[int], axes: Sequence[ResultAxis]) -> Sequence[ResultAxis] | None:
    """The result's spatial axes, in the result's order; or None if the position of its cells is unknown.

    It is unknown if the model resized an axis without a slicer declaring so, or put another axis among the spatial
    ones.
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


def _guard_inverses(result: Any) -> None:
    """Keep MONAI from undoing the input's transforms on a result whose cells differ from the input's."""
    vars(result)[_MARK] = _OtherCells()
    history = result.applied_operations
    is_by_sample = bool(history) and isinstance(history[0], list)
    if not all(map(_can_be_undone, history if is_by_sample else [history])):
        result.applied_operations = [[] for _ in history] if is_by_sample else []


def _can_be_undone(operations: Sequence[Any]) -> bool:
    """Whether MONAI can invert these transforms on a result whose cells differ from the input's.

    Crops and pads are recorded in the input's cells, so inverting them would misplace the result. The last transform
    that depends on the shape must therefore be one that is inverted through the affine.
    """
    names = (operation.get("class") if isinstance(operation, Mapping) else None for operation in reversed(operations))
    return next((name in _BY_AFFINE for name in names if name not in _SHAPE_INDEPENDENT), True)


class _OtherCells:
    """Marks a result whose cells differ from the input's, so that `Invertd` raises rather than misplacing it.

    `Invertd` replaces a tensor's metadata with the input's, without comparing their shapes. So nothing in the metadata
    can stop it, and a subclass of MetaTensor would not survive `Activations`. But MONAI deep-copies every other
    attribute to each tensor that it derives, and `Invertd` derives one when it starts. So `__deepcopy__` looks for
    `Invertd` on the call stack, and compares the shapes if it is there.
    """

    def __deepcopy__(self, memo: Any) -> "_OtherCells":
        module = sys.modules.get("monai.transforms.post.dictionary")
        frame: FrameType | None = sys._getframe()
        for _ in range(_MOST_FRAMES):
            if module is None or frame is None:
                break
            if frame.f_code is module.Invertd.__call__.__code__:
                _check_shapes(frame.f_locals["self"], frame.f_locals["data"])
            frame = frame.f_back
        return self

    def __reduce__(self) -> Any:
        """A saved tensor must load without this package, and with torch's `weights_only`."""
        return OrderedDict, ()


def _check_shapes(inverter: Any, data: Mapping[Any, Any]) -> None:
    for key, original in zip(inverter.keys, inverter.orig_keys, strict=True):
        result, image = data.get(key), data.get(original)
        if not hasattr(result, _MARK) or not hasattr(image, "shape"):
            continue
        ours, theirs = (tuple(tensor.shape[1:]) for tensor in (result, image))  # type: ignore[union-attr]
        if ours != theirs:
            raise SlicingError(
                f"Invertd would misplace {key!r}: it has {ours} cells after scale, valid or a grid, and would be taken "
                f"to have the {theirs} of {original!r}. Put ResampleToMatchd({key!r}, {original!r}) before Invertd. Or "
                "leave Invertd out, since the result's own affine places it."
            )


WRAPPER = MonaiWrapper()
