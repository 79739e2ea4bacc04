"""The error types, and the one way in which they gain context."""

import importlib
from types import ModuleType


class SlicingError(ValueError):
    """A value that cannot be cut, run or merged as asked. The message names the cause and the fix.

    Example:
        >>> fs.ConcatSlicer(size=0)
        Traceback (most recent call last):
        fe_slicing.errors.SlicingError: ConcatSlicer: size must be at least 1, but got 0.
    """


class MissingKeyError(KeyError, SlicingError):
    """A key that is not there. Code that treats a batch as a plain dict can catch it as a KeyError."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would wrap the whole sentence in quotes.


class QueueClosed(Exception):
    """A BatchQueue is closed, and so can never serve the call.

    Example:
        >>> queue = fs.BatchQueue(2)
        >>> queue.close()
        >>> queue.enqueue(1)
        Traceback (most recent call last):
        fe_slicing.errors.QueueClosed: The queue is closed, and takes no more elements.
    """


def blame(error: Exception, where: str) -> None:
    """Prefix one of our own messages with the slicer and key, unless an inner level already has."""
    if not getattr(error, "_blamed", False) and error.args:
        error.args = (f"{where}: {error.args[0]}", *error.args[1:])
        error._blamed = True  # type: ignore[attr-defined]


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which comes with fe_slicing's {extra!r} extra. "
            f'In a clone of fe_slicing, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
