"""Keeping MONAI from undoing an input's transforms on a result that has other cells than the input."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from fe_slicing.errors import SlicingError

_MARK = "_fe_has_other_cells"
_MOST_FRAMES = 16  # From the copy of an attribute up to Invertd, there are about 8.
_BY_AFFINE = ("SpatialResample", "Spacing", "ResampleToMatch")  # Undoing one restores its cells from any others.
_OF_ANY_SHAPE = ("Flip", "Orientation", "Rotate90")


def guard_inverses(result: Any) -> None:
    """For a MetaTensor that was given an input's metadata, and an affine of its own."""
    vars(result)[_MARK] = _OtherCells()
    history = result.applied_operations
    is_by_sample = bool(history) and isinstance(history[0], list)
    if not all(map(_can_be_undone, history if is_by_sample else [history])):
        result.applied_operations = [[] for _ in history] if is_by_sample else []


def _can_be_undone(operations: Sequence[Any]) -> bool:
    """Crops and pads are recorded in the input's cells, so undoing them would misplace other cells."""
    names = (operation.get("class") if isinstance(operation, Mapping) else None for operation in reversed(operations))
    return next((name in _BY_AFFINE for name in names if name not in _OF_ANY_SHAPE), True)


class _OtherCells:
    """An attribute of such a result, which refuses `Invertd`.

    `Invertd` replaces a tensor's metadata with the input's, without comparing their shapes. Nothing in the metadata
    can therefore stop it, and a subclass of MetaTensor would not survive `Activations`. But MONAI copies every other
    attribute to each tensor that it derives, as `Invertd` does when it starts. So each copy checks who asked for it.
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
