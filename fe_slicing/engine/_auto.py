"""`slices_per_call="auto"`: start with many pieces in a call, and halve when memory runs out."""

import logging
import math
from collections.abc import Callable
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import find, is_out_of_memory, refuse_under_tracing
from fe_slicing.config._arguments import integer
from fe_slicing.engine._group import Group
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._pieces import Pieces
from fe_slicing.errors import SlicingError

logger = logging.getLogger("fe_slicing")

AUTO = "auto"
# "auto" starts from this much input in a call. More no longer speeds a GPU up, and a host that runs out
# of memory tends to kill the process instead of raising.
_AUTO_CELLS = 1 << 22
_AUTO_MOST_PIECES = 256
_MOST_PADDED_PIECES = 65_536


def parse_slices_per_call(value: Any) -> int | str:
    if isinstance(value, str):
        if value != AUTO:
            raise SlicingError(f"slices_per_call must be a number or 'auto', but got {value!r}.")
        return value
    return integer(value, "slices_per_call", 1)


def parse_pad_calls(pad_calls: Any, slices_per_call: int | str) -> bool:
    if pad_calls and slices_per_call == AUTO:
        raise SlicingError("pad_calls gives every call one size, and 'auto' changes it. Give slices_per_call a number.")
    if pad_calls and int(slices_per_call) > _MOST_PADDED_PIECES:
        raise SlicingError(
            f"pad_calls would fill every call up to {slices_per_call:,} pieces, and the limit is "
            f"{_MOST_PADDED_PIECES:,}. Give slices_per_call the size of the model's batch."
        )
    return bool(pad_calls)


def auto_size(cells: int) -> int:
    return max(1, min(_AUTO_MOST_PIECES, _AUTO_CELLS // max(1, cells)))


class Halving:
    """Finds how many pieces go in a group, for one batch.

    Args:
        fitted: Maps a piece's number of cells to the group size that last fitted. It is updated, for later batches.
        changes: Returns a value that differs once a call has had a side effect, such as a training step.
        most: The largest size that a memory budget allows.

    Attributes:
        has_trained_partly: A call failed after it had changed something, and so could not be made again.
    """

    def __init__(
        self, fitted: dict[int, int], changes: Callable[[], Any] = lambda: None, most: int | None = None
    ) -> None:
        self._fitted, self._changes, self._most = fitted, changes, most or _AUTO_MOST_PIECES
        self._cells = 0
        self.has_trained_partly = False

    def start(self, pieces: Pieces) -> int:
        """The size to begin with."""
        self._at_start = self._changes()
        refuse_under_tracing("slices_per_call='auto'", dict(pieces.job.data))
        if (group := pieces.peek(1)) is None:
            return 1
        leaves = [leaf for key in pieces.job.cut_by for leaf in nest.leaves(group.view(key, 0))]
        self._cells = sum(math.prod(length or 1 for length in shape_of(leaf)) for leaf in leaves)
        return self._fitted.get(self._cells) or min(auto_size(self._cells), self._most)

    def attempt(self, call: Callable[[Group], Outputs], group: Group) -> Outputs | None:
        """The call's outputs, or None if its pieces are to be run again in groups of half the size."""
        before, pieces = self._changes(), len(group)
        try:
            return _awaited(call(group))
        except Exception as error:
            if pieces == 1 or not is_out_of_memory(error):
                raise
            if not self._lowered(pieces, pieces // 2, before):
                raise
            return None

    def may_start_again(self, pieces: int, fewer: int) -> bool:
        """After groups of this many pieces left no memory for reading or merging. The sweep must then go back."""
        return self._lowered(pieces, fewer, self._at_start)

    def _lowered(self, pieces: int, fewer: int, before: Any) -> bool:
        self._fitted[self._cells] = min(fewer, self._fitted.get(self._cells, pieces))
        logger.warning("Out of memory with %d pieces in a call. Going on with %d.", pieces, fewer)
        self.has_trained_partly = self._changes() != before
        return not self.has_trained_partly


def _awaited(outputs: Outputs) -> Outputs:
    """Wait for the outputs. A framework that computes in the background would otherwise raise during the merge."""
    for leaf in outputs.leaves:
        if (backend := find(leaf)) is not None:
            backend.raise_pending_errors(leaf)
    return outputs
