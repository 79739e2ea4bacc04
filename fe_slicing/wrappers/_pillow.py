"""PIL images."""

import sys
from typing import Any

import numpy as np

from fe_slicing.wrappers._base import Wrapper


class PillowWrapper(Wrapper):
    """An image is its array: rows, columns, and then any bands. Results need not be pictures, and stay arrays."""

    _fe_is_picture = True

    def owns(self, x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("PIL.Image"), "Image", ()))

    def unwrap(self, x: Any) -> Any:
        array = np.asarray(x)
        return array.view(np.uint8) != 0 if x.mode == "1" else array  # Pillow's True is the byte 255.


WRAPPER = PillowWrapper()
