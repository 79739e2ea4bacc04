"""PIL images."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._base import Wrapper

_ONE_PICTURE = ("MPO", "PSD")  # Formats whose later frames are only camera previews, or layers of the first frame.


class PillowWrapper(Wrapper):
    """An image becomes an array of shape ([frames,] rows, columns[, bands]). Results are plain arrays."""

    _fe_is_picture = True

    def owns(self, x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("PIL.Image"), "Image", ()))

    def unwrap(self, x: Any) -> Any:
        # If the caller has moved to a later frame, only that frame is used.
        is_whole_file = hasattr(x, "fp") and not x.tell()
        if not is_whole_file or x.format in _ONE_PICTURE or not (later := _later_frames(x)):
            return _array(_without_palette(x))
        frames = [_without_palette(x), *later]
        if len(modes := {frame.mode for frame in frames}) > 1:
            if not modes <= {"1", "L", "LA", "RGB", "RGBA"}:
                raise _unlike_frames(f"the modes {sorted(modes)}")
            frames = [frame.convert("RGBA" if modes & {"LA", "RGBA"} else "RGB") for frame in frames]
        return np.stack([_array(frame) for frame in frames])


def _array(image: Any) -> np.ndarray:
    array = np.asarray(image)
    return array.view(np.uint8) != 0 if image.mode == "1" else array  # Pillow's True is the byte 255.


def _without_palette(image: Any) -> Any:
    """The colours that a palette's indices stand for, with one band if the whole palette is grey."""
    if image.mode not in ("P", "PA"):
        return image
    if image.has_transparency_data:
        return image.convert("RGBA")
    if not (palette := image.getpalette()):  # With no palette, the indices are the values.
        return image
    return image.convert("L" if palette[0::3] == palette[1::3] == palette[2::3] else "RGB")


def _later_frames(image: Any) -> list[Any]:
    """The frames after the first. There are none if all are smaller, as a pyramid's levels and thumbnails are."""
    frames, (width, height), other_sizes = [], image.size, set()
    # For most formats, this needs no seeking.
    if not vars(image).get("is_animated", hasattr(type(image), "is_animated")):
        return []
    with _for_seeking(image) as file:
        for number in range(1, getattr(file, "n_frames", 1)):
            file.seek(number)
            if file.size == (width, height):
                frames.append(_without_palette(file.copy()))
            else:
                other_sizes.add(file.size)
    if other_sizes and (frames or any(size[0] >= width or size[1] >= height for size in other_sizes)):
        raise _unlike_frames(f"the sizes {sorted({(width, height), *other_sizes})}")
    return frames


@contextlib.contextmanager
def _for_seeking(image: Any) -> Iterator[Any]:
    """An image on which to seek. The file is reopened if possible, so that the caller's image is unchanged."""
    if os.path.isfile(getattr(image, "filename", "")):
        with sys.modules["PIL.Image"].open(image.filename) as file:
            yield file
        return
    try:
        yield image
    finally:
        image.seek(0)


def _unlike_frames(what: str) -> SlicingError:
    return SlicingError(
        f"the image's frames have {what}, so they make no one array. For the current frame, pass image.copy()."
    )


WRAPPER = PillowWrapper()
