"""When each UpdateOp steps, and the refusals where cutting a batch would change its update."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fe_slicing.backend._registry import trainer_of
from fe_slicing.backend._training import Ranks
from fe_slicing.engine._group import Group
from fe_slicing.engine._job import Job
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._reducing import surpluses_of
from fe_slicing.errors import settled
from fe_slicing.network._loss_check import LossCheck, loss_check_for
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op
from fe_slicing.network._step import loss_checks
from fe_slicing.network._update_op import BATCH, Periods, UpdateOp
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._sliding import SlidingSlicer

_CHOICE = (
    "Give the UpdateOp merge_grad='batch' for one update on the pieces' mean, or merge_grad=1 for one on each piece"
)


def periods_of(ops: Sequence[Op], has_cutters: bool) -> Periods:
    """For each UpdateOp, after how many pieces it steps, or BATCH.

    By default an op steps at the end of the batch. It steps at once if nothing is cut, which saves a copy of the
    gradients. It also steps at once if a later op needs the new weights. `MergeGuard` then refuses any batch that has
    more than one piece.
    """
    return {
        op: op.merge_grad or (BATCH if (has_cutters or op.weight) and not _is_used_again(op, ops) else 1)
        for op in ops
        if isinstance(op, UpdateOp)
    }


def _is_used_again(op: UpdateOp, ops: Sequence[Op]) -> bool:
    later = ops[ops.index(op) + 1 :]
    return not op.defer and any(isinstance(other, ModelOp) and other.model is op.model for other in later)


class MergeGuard:
    """Checks one attempt at a sliced batch. Each refusal comes before the update that would be wrong.

    Args:
        ops: The ops that are on.
        periods: How often each UpdateOp among them steps.
        mode: The Network's mode.
        origin: The key of the pieces' origins.
        slicers: The slicers that are on. A loss that suits one way of cutting may not suit another.
        owner: Remembers which losses have passed their check.
        ranks: All the ranks raise together, since only some may have pieces that show the cause.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        periods: Periods,
        mode: str,
        origin: str | None,
        slicers: Sequence[KeyedSlicer],
        owner: object,
        ranks: Ranks,
    ) -> None:
        self._setting = (*map(id, ops), *(id(keyed.slicer) for keyed in slicers))
        self._ops, self._periods, self._mode, self._origin, self._passed = ops, periods, mode, origin, settled(owner)
        self._checks: dict[Any, LossCheck] | None = None
        self._ranks = ranks
        self._by_default: list[UpdateOp] = []

    def run(self, call: Callable[[Group], Outputs], group: Group) -> Outputs:
        if not self._periods or group.is_skipped:
            return call(group)
        if self._checks is None:
            self._checks = self._begin(group)
        if self._by_default and len(group) < group.job.count and self._batch_norm is not None:
            self._ranks.refuse(
                f"UpdateOp: {self._batch_norm} has batch norm in training mode, which would take its statistics from "
                f"each of the {group.job.count} pieces, so the update would not be the whole batch's. {_CHOICE}. Or "
                "freeze the batch norm, or use group or layer norm."
            )
        if not self._checks:
            return call(group)
        token = loss_checks.set(list(self._checks.values()))
        try:
            return call(group)
        finally:
            loss_checks.reset(token)

    def _begin(self, group: Group) -> dict[Any, LossCheck]:
        """Make the checks that need only the plans, and return the checks that need the pieces' values."""
        job, updates = group.job, [op for op in self._periods if op.model.current_optimizer is not None]
        self._by_default = [op for op in updates if op.merge_grad is None]
        if job.count > 1 and (early := [op for op in self._by_default if self._periods[op] == 1]):
            self._ranks.refuse(
                f"UpdateOp: a later op calls {early[0].model.model_name} again and would see its new weights, but "
                f"these are known only after the last of the {job.count} pieces. Give defer=True to let that op see "
                "the old weights, or merge_grad=1 for an update on each piece."
            )
        merging = [op for op in updates if self._periods[op] != 1 and op.weight is None]
        if merging:
            _refuse_unasked_cells(job, any(op.merge_grad is None for op in merging), self._ranks)
        due = {name: op for op in merging if (name := (op, self._setting)) not in self._passed and job.count > 1}
        checks = {name: loss_check_for(op, self._ops, group, self._origin, self._ranks) for name, op in due.items()}
        self._passed.update(name for name, check in checks.items() if check is None)
        return {name: check for name, check in checks.items() if check is not None}

    @cached_property
    def _batch_norm(self) -> str | None:
        """The name of a model that would normalise by the statistics of each call."""
        for op in self._ops if self._mode == "train" else ():
            trainer = trainer_of(op.model) if isinstance(op, ModelOp) and op.trainable else None
            if isinstance(op, ModelOp) and trainer is not None and trainer.has_batch_norm(op.model):
                return getattr(op.model, "model_name", type(op.model).__name__)
        return None

    def finish(self) -> None:
        """Call after the batch's last piece, to remember the checks that have passed."""
        self._passed.update(name for name, check in (self._checks or {}).items() if check.has_seen_a_pair)


def _refuse_unasked_cells(job: Job, must_be_exact: bool, ranks: Ranks) -> None:
    """Refuse to train on padded or repeated cells that the user did not ask for.

    By default a SlidingSlicer pads a short axis, and moves its last window back so that it overlaps the one before.
    """
    for level, surplus in surpluses_of(list(zip(job.cutters, job.plans, strict=True))):
        if isinstance(level.slicer, SlidingSlicer) and surplus.is_padding:
            ranks.refuse(
                f"UpdateOp: {level.name} {surplus.cause}, and the padding would be trained on. Give it "
                "pad_mode='partial' for the exact gradient. If the model needs whole windows, give pad_mode='cover', "
                "with a pad_val that the loss ignores."
            )
        if isinstance(level.slicer, SlidingSlicer) and must_be_exact:
            ranks.refuse(
                f"UpdateOp: {level.name} {surplus.cause}, and their targets would count twice. Give it "
                "pad_mode='partial' for the exact gradient, or pad_mode='cover' to accept that."
            )
