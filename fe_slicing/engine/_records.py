"""Outputs as keys, and outputs that are records: those have a row for each object, and so no axis to be split by."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._records import is_table, per_sample
from fe_slicing.slicer._keys import KeyedSlicer


class OutputKeys:
    """How a function's output is taken apart into keys, and put together again.

    The keys are the entries of a dict or tuple, and a bare output is 0. But an unslicer of records that has no key
    takes all that nobody names as one value.

    Attributes:
        owners: That unslicer, under the key of that value.
        dropped: The keys that are discarded. One that holds a mean's weights is still given by `of`.
    """

    def __init__(self, slicers: Sequence[KeyedSlicer], first: Any) -> None:
        self.owners: dict[Key, KeyedSlicer] = {}
        self._rebuild: Callable[[dict[Key, Any]], Any] | None = nest.rebuilder(first) if nest.is_nest(first) else None
        self._keys, self._together = list(_entries(first)), list[Key]()
        self.dropped = [key for s in slicers if s.drops for key in s.merges if key in self._keys]
        self._unused = set(self.dropped) - {s.weight_key for s in slicers}
        self._is_mapping = isinstance(first, Mapping)
        taker = next((s for s in slicers if s.takes_the_rest and s.takes_records and not s.can_cut), None)
        self._is_whole = False
        if taker is None:
            return
        # A position that is merged only because it is also cut says nothing about a list of records.
        is_one_value = self._rebuild is None or per_sample(first) is not None or is_table(first)
        named = {key for s in slicers for key in s.merges if not (is_one_value and key in s.cuts)}
        rest = [key for key in self._keys if key not in named and all(key != s.weight_key for s in slicers)]
        if rest == self._keys:
            self._is_whole, self._rebuild, self.owners = True, None, {0: taker}
        elif rest:
            self._together, self.owners = rest if len(rest) > 1 else [], {rest[0]: taker}

    def of(self, output: Any) -> dict[Key, Any]:
        found: dict[Key, Any] = {0: output} if self._is_whole else _entries(output)
        if self._together and found.keys() >= set(self._together):
            found[self._together[0]] = {key: found.pop(key) for key in self._together}
        return {key: value for key, value in found.items() if key not in self._unused} if self._unused else found

    def rebuilt(self, results: Mapping[Key, Any]) -> Any:
        if self._rebuild is None:
            return results[0]
        results = {**results, **(results[self._together[0]] if self._together else {})}
        keys = [key for key in self._keys if not (self._is_mapping and key in self.dropped)]
        return self._rebuild({key: None if key in self.dropped else results[key] for key in keys})


def _entries(output: Any) -> dict[Key, Any]:
    return nest.children(output) if nest.is_nest(output) else {0: output}


def refuse_listed_samples(given: Any, name: str) -> None:
    """For the input of a call on several pieces. Each entry of a list is joined on its own."""
    if isinstance(given, list) and nest.is_nest(given):
        raise SlicingError(
            f"{name} cannot be split by piece: the input is a list, and if that has an image for each sample, joining "
            "pieces runs them together. Stack the images into one array and make the list in the model, or use "
            "slices_per_call=1. Pass separate inputs as a tuple."
        )


def split_records(value: Any, pieces: int, rows: int | None, name: str) -> list[Any]:
    """The records of one call, by piece. Each piece had `rows` samples, or for None was stacked as one."""
    samples, expected = per_sample(value), pieces * (rows or 1)
    if pieces == 1 and (samples is None or rows is not None):
        return [value]
    if samples is None or len(samples) != expected:
        came = "one record" if samples is None else f"a list of {len(samples)}"
        advice = "" if rows is None else " If the pieces have no batch axis, pass join='stack'."
        raise SlicingError(
            f"{name} cannot be split by piece: the call had {expected} samples, so it should be a list with as many "
            f"records, but is {came}. Return such a list, or use slices_per_call=1.{advice}"
        )
    return samples if rows is None else [value[start : start + rows] for start in range(0, expected, rows)]
