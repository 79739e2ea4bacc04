"""The interface for a kind of wrapped array."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._space import Space


@dataclass(frozen=True)
class ResultAxis:
    """Where one axis of a result lies in the input. Positions count input cells, whose centres are at 0, 1, 2...

    Attributes:
        length: Its number of cells.
        source: The axis of the input that it corresponds to, or None.
        start: The centre of its first cell. Both `start` and `step` are None if the cells are unevenly spaced, or if
            their positions are unknown.
        step: The distance from one cell's centre to the next.
        is_unchanged: Whether its cells are exactly the input's cells.
        centres: The centre of each cell, or None if that is unknown, as where the model has changed the channels.

    Example:
        >>> fs.ResultAxis(3, source=1, start=0.5, step=2).centres
        array([0.5, 2.5, 4.5])
    """

    length: int
    source: int | None = None
    start: float | None = None
    step: float | None = None
    is_unchanged: bool = False
    _centres: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def centres(self) -> np.ndarray | None:
        if self.start is None or self.step is None:
            return self._centres
        return self.start + self.step * np.arange(self.length)


def axis_through(source: int, centres: np.ndarray, step: float) -> ResultAxis:
    """The axis whose cells have these centres. `step` is the spacing to report if there is only one cell."""
    if len(gaps := np.unique(np.diff(centres))) > 1:
        return ResultAxis(len(centres), source, _centres=centres)
    return ResultAxis(len(centres), source, float(centres[0]), float(gaps[0]) if len(gaps) else step)


class Wrapper(ABC):
    """Takes the metadata off one kind of array before it is cut, and puts it on the results.

    Implement `owns` and `unwrap`, and `wrap` if results are to be of the same kind. The model gets bare pieces.

    Example:
        >>> class Recording:
        ...     def __init__(self, samples, rate): self.samples, self.rate = samples, rate
        >>> class RecordingWrapper(fs.Wrapper):
        ...     def owns(self, x): return isinstance(x, Recording)
        ...     def unwrap(self, x): return x.samples
        ...     def wrap(self, result, like, axes):
        ...         return Recording(result, like.rate / axes[-1].step) if axes[-1].step else result
        >>> fs.register_wrapper(RecordingWrapper())
        >>> fs.sliced(lambda x: x[::2], fs.SlidingSlicer((4,), scale=0.5))(Recording(np.ones(8), 16_000)).rate
        8000.0
    """

    _fe_needs_names = False  # Whether its arrays are unwrapped only for windows that are given by name.
    # Whether its arrays are images, which may be passed uncut if the call has other arrays too. See `arrays_among`.
    _fe_is_picture = False

    @abstractmethod
    def owns(self, x: Any) -> bool:
        """Whether `x` is of this kind. The answer must depend on its type alone."""

    @abstractmethod
    def unwrap(self, x: Any) -> Any:
        """The array in `x`, of any framework or lazy. It is never written to."""

    def wrap(self, result: Any, like: Any, axes: Sequence[ResultAxis]) -> Any:
        """`result`, a merged array, with the metadata of the input `like` that is still valid for it.

        Return `result` as it is if too little of the metadata is valid. `axes` says where each axis of the result lies
        in the input. This is not called for records, or for the sums and means of pieces.
        """
        return result

    def axis_names(self, x: Any) -> Sequence[Hashable] | None:
        """The names of the axes of `x`, by which a slicer can refer to them; or None if they have no names."""
        return None

    def transpose(self, x: Any, names: Sequence[Hashable]) -> Any:
        """`x` with its axes in that order, to match another key."""
        raise SlicingError(
            f"its axes are {self.axis_names(x)}, and the first key needs them as {tuple(names)}. Transpose it, or give "
            f"{type(self).__name__} a transpose method."
        )

    def _fe_checked(self, x: Any) -> Any:
        """Check `x` before it is cut, and return it still wrapped. Raise here if the model must not get its values."""
        return x

    def _fe_marked(self, result: Any, like: Any, inputs: Sequence[Any], axes: Sequence[ResultAxis]) -> Any:
        """Work out the nodata value of a result of `wrap`, and set it. `inputs` are all the cut arrays of this kind."""
        return result

    def _fe_declaring(self, result: Any, nodata: Any) -> Any:
        """Record, in the metadata of a result of `wrap`, that the value `nodata` marks its cells with no data."""
        return result

    def _fe_space(self, x: Any) -> Space | None:
        """Where the cells of `x` lie in the world, for output formats that can store this. None if unknown."""
        return None


def rewrapped(wrapper: Wrapper, result: Any, like: Any, inputs: Sequence[Any], axes: Sequence[ResultAxis]) -> Any:
    return wrapper._fe_marked(wrapper.wrap(result, like, axes), like, inputs, axes)


def is_picture(wrapper: Wrapper | None) -> bool:
    return wrapper is not None and wrapper._fe_is_picture


def applies(wrapper: Wrapper, by_name: bool) -> bool:
    return by_name or not wrapper._fe_needs_names


def declaring(wrapper: Wrapper, result: Any, nodata: Any) -> Any:
    return wrapper._fe_declaring(result, nodata)


def space_in(wrapper: Wrapper, x: Any) -> Any:
    return wrapper._fe_space(x)
