"""Running a sliced function on chunks as they arrive."""

from fe_slicing.streams._stream import stream

__all__ = ["stream"]
