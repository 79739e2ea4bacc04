"""Indexed datasets whose items are lists of samples. Each list is one batch."""

from collections.abc import Callable, Iterator
from typing import Any

from fe_slicing.backend._random import keeping_random_state
from fe_slicing.errors import SlicingError
from fe_slicing.estimator import _held as held
from fe_slicing.estimator._dataset import NumpyDataset
from fe_slicing.estimator._generators import generators_in
from fe_slicing.estimator._sharing import Share
from fe_slicing.estimator._sources import is_indexed, is_list_of_samples


class ListLengths:
    """Tells which of a Pipeline's datasets give lists of samples. It reads a dataset's first item at most once."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, int]] = []  # Not by id, which would be wrong in a copy of the Pipeline.

    def of(self, source: Any, may_read: bool = True) -> int:
        """The length of the dataset's first list, or 0 for single samples. Without `may_read`, 0 if not yet known."""
        if not is_indexed(source) or getattr(type(source), "__getitem__", None) is NumpyDataset.__getitem__:
            return 0
        for known, length in self._known:
            if known is source:
                return length
        if not may_read:
            return 0
        try:
            first = _first_item(source)
        except Exception:  # The Pipeline reports the error when it reads that item for a batch.
            return 0
        self._known.append((source, length := len(first) if is_list_of_samples(first) else 0))
        return length

    def or_else(self, source: Any, batches: Iterator[Any], as_lists: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """The `batches` of single samples; or those of `as_lists`, if they fail because the dataset gives lists."""
        try:
            yield from batches
            return
        except TypeError:
            if not self.of(source):
                raise
        yield from as_lists()


def _first_item(source: Any) -> Any:
    """The random generators are restored, so that this extra read does not change a seeded or resumed run."""
    generators = generators_in({"data": source})
    before = held.states(generators)
    try:
        with keeping_random_state():
            return source[0]
    finally:
        held.restore(generators, before)


def own_samples(item: Any, index: int, share: Share) -> list[Any]:
    """This rank's samples of one list. Ranks that train together divide the list, and any other rank takes it all."""
    if not is_list_of_samples(item):
        came = "an empty list" if isinstance(item, list) and not item else f"a {type(item).__name__}"
        raise SlicingError(
            f"The dataset's first item is a list of samples, but item {index} is not: it is {came}. Make every item a "
            "list of one or more dicts."
        )
    if not share.is_joint:
        return list(item)
    return [item[position] for position in next(share.of([list(range(len(item)))]))]
