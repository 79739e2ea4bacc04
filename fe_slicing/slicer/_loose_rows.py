"""Refusing scores or labels that are concatenated apart from their objects, whose rows are dropped and reordered."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._records import columns_of, per_sample
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._objects import BoxUnslicer

_USUAL_NAMES = re.compile("score|conf|label|class", re.IGNORECASE)


class LooseRows:
    """Watches for a concatenated key that has a row for each object of a key of records, in every piece.

    Attributes:
        pairs: Each key of records with a concatenated key that has kept step with it so far, and the numbers of
            objects in the pieces.
    """

    def __init__(self, owners: Mapping[Key, KeyedSlicer]) -> None:
        self._owners = owners
        joined = [key for key, owner in owners.items() if owner.reduction == "concat"]
        takers = [key for key, owner in owners.items() if owner.takes_records]
        self.pairs: dict[tuple[Key, Key], list[int]] = {(taker, key): [] for taker in takers for key in joined}

    def note(self, pieces_of: Callable[[Key], list[Any]]) -> None:
        """`pieces_of` gives a key's value for each piece of one call."""
        for taker, key in list(self.pairs):
            counts = list(map(_objects_in, pieces_of(taker)))
            if counts == list(map(_rows_in, pieces_of(key))):
                self.pairs[taker, key] += counts
            else:
                del self.pairs[taker, key]

    def check(self, results: Mapping[Key, Any]) -> None:
        for (taker, key), counts in self.pairs.items():
            if set(counts) <= {1} and not _USUAL_NAMES.search(str(key)):
                continue  # One row for each piece may describe the piece.
            owner, total = self._owners[taker], sum(counts)
            is_sorted = isinstance(owner.slicer, BoxUnslicer) and owner.slicer._fe_options.threshold is not None
            if _objects_in(results[taker]) != total or (is_sorted and total > 1):
                raise SlicingError(
                    f"Key {key!r} has a row for each object of {taker!r}, but {owner.name} drops and reorders objects, "
                    f"while {self._owners[key].name} keeps every row. Put both into one record, such as a dict with "
                    f"'boxes' and 'scores', and give {owner.name} the key of that. If the model returns just that "
                    "dict, give it no key."
                )


def _objects_in(value: Any) -> int:
    samples = per_sample(value)
    return sum(max(map(len, columns_of(own).values()), default=0) for own in ([value] if samples is None else samples))


def _rows_in(value: Any) -> int | None:
    shapes = [shape_of(leaf) for leaf in nest.leaves(value) if is_array(leaf)]
    if not shapes or not all(shapes):
        return None
    return sum(shape[0] for shape in shapes) if isinstance(value, list) else shapes[0][0]
