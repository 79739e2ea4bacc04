"""The library's exceptions and its warning, and the helpers that raise them."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from types import FrameType, ModuleType

_PACKAGE = os.path.dirname(__file__) + os.sep
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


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


class SlicingWarning(UserWarning):
    """A call that gives the right result, but wastes time or memory. The message says how to avoid that.

    Each object issues each of its warnings once. A filter makes them errors, as here.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", fs.SlicingWarning)
        ...     fs.HaloSlicer.for_model(lambda x: np.convolve(x, np.ones(9), "same"), np.arange(50.0), (2,))
        Traceback (most recent call last):
        fe_slicing.errors.SlicingWarning: HaloSlicer.for_model: ...
    """


def settled(owner: object) -> set[Hashable]:
    """The checks that an object has passed and the warnings that it has issued, so that each comes only once."""
    return vars(owner).setdefault("_fe_settled", set())


def warn(owner: object, doubt: Hashable, message: str) -> None:
    """Issue a SlicingWarning that points at the user's line.

    `doubt` identifies the warning, which each `owner` issues only once. An owner of None always warns.
    """
    known = set() if owner is None else settled(owner)
    if doubt in known:
        return
    if (collected := _collected.get()) is not None:
        collected.append(message)
        known.add(doubt)
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, SlicingWarning, stacklevel=level)
    known.add(doubt)  # Recorded last, so that if a filter makes the warning an error, the next call raises too.


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Collect warnings in a list instead of issuing them, so that a worker can send them back to its caller."""
    token = _collected.set(messages := list[str]())
    try:
        yield messages
    finally:
        _collected.reset(token)


def blame(error: Exception, where: str) -> None:
    """Prefix one of our own messages with the slicer and key, unless an inner level already has."""
    if not getattr(error, "_blamed", False) and error.args:
        error.args = (f"{where}: {error.args[0]}", *error.args[1:])
        error._blamed = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (SlicingError, TypeError) as error:
        blame(error, where)
        raise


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
