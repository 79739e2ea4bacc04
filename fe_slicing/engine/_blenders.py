"""Telling a sliced function that is the model of another what becomes of its results there.

It then refuses to have its labels or its gaps blended, just as the inner level of a NestedSlicer does. An outer
plugin does not count here: an inner `sliced` is the way to give it gaps that it can tell apart.
"""

from collections.abc import Callable, Sequence

from fe_slicing.config._arguments import Key
from fe_slicing.engine._reducing import Cut
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer

# For an output, the names of a slicer that mixes it with other results, and of one that averages even integers.
Blenders = Callable[[Key], tuple[str | None, str | None]]


class OuterBlenders:
    """The `Blenders` of one outer call.

    Args:
        slicers: Those of the outer call.
        data: Its arguments.
        further: Those of a call that lies further out.

    Attributes:
        cuts: Its slicers that cut, with their plans. They are set before the inner function is called.
    """

    def __init__(self, slicers: Sequence[KeyedSlicer], data: Data, further: Blenders | None) -> None:
        self._slicers, self._further = slicers, further
        self._cutters = [slicer for slicer in slicers if slicer.cuts_any(data)]
        self.cuts: list[Cut] = []

    def __call__(self, key: Key) -> tuple[str | None, str | None]:
        takers = sorted((own for own in self._slicers if own.takes_the_rest), key=lambda own: own.can_cut)
        owner = next(iter([own for own in self._slicers if key in own.merges] or takers), None)
        mixing, averaging = (None, None) if self._further is None else self._further(key)
        for given, (slicer, plan) in zip(self._cutters, self.cuts, strict=True):
            if given is owner:
                own = slicer.blenders(plan, key, with_plugins=False)
                return own[0] or mixing, own[1] or averaging
        return mixing, averaging
