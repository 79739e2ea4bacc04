"""What a Network adds for data-parallel training: ranks that differ in rows and pieces must still step together."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_tensor_like, shape_of
from fe_slicing.backend._registry import trainer_of
from fe_slicing.backend._training import Ranks
from fe_slicing.errors import SlicingError
from fe_slicing.network._update_op import BATCH, Periods, UpdateOp


def ranks_for(models: Sequence[Any], updates: Sequence[UpdateOp]) -> Ranks:
    trainer = next(filter(None, map(trainer_of, models)), None)
    if trainer is None:
        return Ranks()
    ranks = trainer.ranks([model for model in models if trainer_of(model)])
    for op in updates:
        trainer.refuse_unsupported(op.model)
        if ranks.is_shared and not trainer.ranks([op.model]).is_shared:
            raise SlicingError(
                f"{op.model.model_name} is trained beside a model in DistributedDataParallel, but is not in one "
                "itself, so it would differ from rank to rank. Wrap it, inside the function that `build` gets."
            )
    return ranks


def rows_in(batch: Mapping[str, Any], keys: Sequence[Any] = ()) -> int:
    """The batch's number of rows: the length of its first array, looking at `keys` first. With no array it is 1."""
    leaves = nest.leaves([*(batch[key] for key in keys if key in batch), dict(batch)])
    return next((shape[0] for leaf in leaves if is_tensor_like(leaf) and (shape := shape_of(leaf))), 1)


class Lockstep:
    """Keeps the ranks in step during one batch.

    Every optimizer step exchanges gradients among all ranks, so a rank that has fewer pieces adds empty ones.

    Args:
        ranks: The Network's ranks.
        periods: The UpdateOps that are on, and how often each steps.
        has_slicers: Whether a batch may have more than one piece.
        rows: The number of rows in this rank's batch.

    Attributes:
        done: How many of this rank's pieces have been trained on.
        is_sliced: Whether any rank's batch is cut. It is only worked out if some op steps before the batch ends.
        masses: For each UpdateOp, the total weight of the pieces that this rank has trained on.
    """

    def __init__(self, ranks: Ranks, periods: Periods, has_slicers: bool, rows: int) -> None:
        self._ranks, self._updates = ranks, sorted(periods, key=lambda op: op.defer)  # The order in which they step.
        self._periods = periods
        must_count = has_slicers and any(period != BATCH for period in periods.values())
        self._most: int | None = None if must_count else 1
        self.rows, self.done, self.is_sliced = rows, 0, False
        self.masses: dict[UpdateOp, float] = {}

    def begin_again(self) -> dict[UpdateOp, float]:
        """Reset the counts for a new attempt at the batch. A batch is tried again if memory runs out."""
        self.done, self.masses = 0, {}
        return self.masses

    def announce(self, pieces: int, is_sliced: bool) -> None:
        """Tell the other ranks how many pieces this one has. Call before the first step. Later calls do nothing."""
        if self._most is None:
            counts, are_sliced = zip(*self._ranks.gather((pieces, is_sliced)), strict=True)
            self._most, self.is_sliced = max(counts), any(are_sliced)

    def catch_up(self) -> None:
        self.announce(0, False)
        for _ in range(self.done, self._most or 0):
            for op in self._updates:
                op._add_nothing(self._periods[op])
