"""Which slicer cuts which argument of a plain call, and merges which of its outputs."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.merge.objects._records import is_table, per_sample
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import KeyedSlicer, check_side_by_side, mask_keys, with_keys
from fe_slicing.slicer._unslicers import SumUnslicer
from fe_slicing.slicer._unwrapping import first_part
from fe_slicing.wrappers._base import is_picture
from fe_slicing.wrappers._registry import arrays_among, wrapper_of


def for_plain_calls(slicers: Sequence[Slicer]) -> list[KeyedSlicer]:
    """A plain call counts as mode "infer", with no dataset id."""
    found = with_keys(slicers, "infer", "")
    if not any(keyed.can_cut for keyed in found):
        raise SlicingError(
            "sliced needs a slicer that cuts, such as SlidingSlicer or ConcatSlicer, and that is on in mode "
            f"'infer' with no ds_id, but got {list(slicers)}."
        )
    if any(keyed.cuts for keyed in found):
        check_side_by_side(found)
    for cuts, kind in ((True, "slicers"), (False, "unslicers")):
        rivals = [keyed.name for keyed in found if keyed.takes_the_rest and keyed.can_cut == cuts]
        if len(rivals) > 1:
            raise SlicingError(
                f"The {kind} {' and '.join(rivals)} have no keys, and would claim the same ones. Give them keys"
                + (", or use NestedSlicer to run one inside the other." if cuts else ".")
            )
    return found


def with_arguments(slicers: Sequence[KeyedSlicer], data: Data) -> list[KeyedSlicer]:
    """The slicers for one call: one with no `slice` keys cuts the positional arrays that no other names."""
    taken = {key for keyed in slicers for key in keyed.cuts}
    named = taken | mask_keys(slicers)
    unnamed = {key: value for key, value in data.items() if isinstance(key, int) and key not in named}
    free = arrays_among(unnamed)
    if len(unnamed) > len(free) > 0:
        free = [key for key, value in unnamed.items() if key in free or _is_picture_of(value, unnamed[free[0]])]
    found = [keyed.cutting(free) if keyed.can_cut else keyed for keyed in slicers]
    for keyed in found:
        keyed.require(keyed.cuts, data)
        if not keyed.cuts and keyed.can_cut and (not taken or keyed.takes_the_rest):
            came = {key: type(value).__name__ + str(shape_of(value)) for key, value in data.items()}
            raise SlicingError(
                f"{keyed.name} has no keys, so it cuts the positional arrays, but there is none to cut in {came}. "
                "Pass an array (not a scalar or a list) by position, or name a keyword argument in `slice`. Open a "
                "path first. Of a file, group, image or table, pass the array in it, such as image.dataobj or "
                "frame.to_numpy()."
            )
    check_side_by_side(found)
    return found


def _is_picture_of(value: Any, array: Any) -> bool:
    """Whether it is a PIL image with the array's height and width. An image of another size is passed uncut."""
    return is_picture(wrapper_of(value)) and value.size[::-1] in itertools.pairwise(shape_of(first_part(array)))


def owners_of(
    slicers: Sequence[KeyedSlicer], outputs: Iterable[Key], records: Mapping[Key, KeyedSlicer]
) -> dict[Key, KeyedSlicer]:
    """The slicer that merges each output; an output with none is refused. `records` is `OutputKeys.owners`."""
    outputs = list(outputs)
    found = {key: keyed for keyed in slicers for key in keyed.merges if key in outputs and key not in records}
    for weight in (keyed.declared.weight_key for keyed in slicers):
        if weight is not None and weight in outputs and weight not in found:
            [found[weight]] = with_keys([SumUnslicer(weight)])
    takers = sorted((keyed for keyed in slicers if keyed.takes_the_rest), key=lambda keyed: keyed.can_cut)
    strays = [(keyed.name, key) for keyed in slicers for key in keyed.merges if key not in (*outputs, *keyed.cuts)]
    for key in (key for key in outputs if key not in found):
        if not takers:
            raise SlicingError(
                f"No slicer merges the output {key!r}; the outputs are {outputs} (a bare output is 0), and the "
                f"slicers unslice {[key for keyed in slicers for key in keyed.merges]}. Add it to an `unslice`, "
                "add an unslicer such as MeanUnslicer(), or discard it with DropUnslicer."
            )
        if strays:
            raise SlicingError(
                f"{strays[0][0]} unslices {strays[0][1]!r}, but the outputs are {outputs} (a bare output is 0), and "
                f"{key!r} would be left to {takers[0].name}. Correct the key, or remove it."
            )
        found[key] = takers[0]
    if takers and takers[0].needs_places and all(owner is not takers[0] for owner in found.values()):
        _refuse_idle(takers[0], found)
    ids = [key for key, owner in found.items() if owner.declared.follows_scale]
    for keyed in slicers:
        keyed.declared.check_keys(keyed.cuts, [*keyed.merges, *(key for key in outputs if found[key] is keyed)], ids)
    return {key: found[key] for key in outputs}


def _refuse_idle(unslicer: KeyedSlicer, owners: Mapping[Key, KeyedSlicer]) -> None:
    for key, owner in owners.items():
        if key in owner.cuts:
            raise SlicingError(
                f"{unslicer.name} merges nothing: {owner.name} takes the output {key!r}, since `unslice` defaults to "
                f"the `slice` keys. Give {owner.name} unslice=None, or remove {unslicer.name}."
            )


class OutputKeys:
    """How a function's output is taken apart into keys, and put together again.

    The keys are the entries of a dict or tuple, and a bare output is 0. There is one exception. A detector's boxes,
    scores and labels belong together, so a keyless unslicer of records takes all the unnamed entries as one value.

    Attributes:
        owners: Such an unslicer, under the key of the value that it takes.
        dropped: The keys that DropUnslicer discards. `of` still gives one that holds a mean's weights.
    """

    def __init__(self, slicers: Sequence[KeyedSlicer], first: Any) -> None:
        self.owners: dict[Key, KeyedSlicer] = {}
        self._rebuild: Callable[[dict[Key, Any]], Any] | None = nest.rebuilder(first) if nest.is_nest(first) else None
        self._keys, self._together = list(_entries(first)), list[Key]()
        self.dropped = [key for s in slicers if s.declared.drops for key in s.merges if key in self._keys]
        self._unused = set(self.dropped) - {s.declared.weight_key for s in slicers}
        self._is_mapping = isinstance(first, Mapping)
        taker = next((s for s in slicers if s.takes_the_rest and s.takes_records and not s.can_cut), None)
        self._is_whole = False
        if taker is None:
            return
        # A slicer merges position 0 by default when it cuts argument 0. That does not claim a list's first record.
        is_one_value = self._rebuild is None or per_sample(first) is not None or is_table(first)
        named = {key for s in slicers for key in s.merges if not (is_one_value and key in s.cuts)}
        rest = [key for key in self._keys if key not in named and all(key != s.declared.weight_key for s in slicers)]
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
