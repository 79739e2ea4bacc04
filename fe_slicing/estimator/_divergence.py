"""Ending a run whose loss or weights are no longer finite, before anything is saved over the last good ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._registry import trainer_of
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._system import System, loggable
from fe_slicing.network._update_op import UpdateOp

_MOST_SKIPPED = 30  # If the loss is still not finite after its scale was halved this often, the scale is not the cause.
_REMEDY = "Nothing has been saved since. Look for NaN in the data, or lower the learning rate."


class Divergence:
    """Checks the losses after each training step, and the weights after each epoch and each non-finite loss.

    A non-finite loss is harmless as long as the weights stay finite. A loss scaler skips such a step, and torch's
    losses give NaN but no gradient for a batch in which every target is ignored.
    """

    def __init__(self, system: System) -> None:
        self._system = system
        # Some weights are infinite on purpose, as when a CRF forbids a transition with minus infinity.
        self._before = self._non_finite()
        self._first: str | None = None
        self._streaks: dict[str, int] = {}
        self._steps: dict[str, list[bool]] = {}
        # The losses whose UpdateOp has a `weight`. A piece of weight 0 adds no gradient, but may make such a loss NaN
        # at every step.
        self._weighted: set[str] = set()

    def _non_finite(self) -> set[str]:
        return {
            f"{name} of {getattr(model, 'model_name', 'a model')}"
            for trainer, model, optimizers in self._system._trained()
            if optimizers
            for name in trainer.non_finite(model, optimizers)
        }

    def check(self, updates: Sequence[UpdateOp], data: Mapping[str, Any]) -> None:
        """Check one training batch's losses. This runs after the traces, which may stop the run or roll it back."""
        for op in (op for op in updates if op.loss_name in data and op.model.current_optimizer is not None):
            key, value = op.loss_name, np.asarray(loggable(data[op.loss_name]), "float64")
            is_finite = bool(np.isfinite(value).all())
            trainer: Any = trainer_of(op.model)
            if trainer.scales_loss(op.model, op.model.current_optimizer):
                self._streaks[key] = 0 if is_finite else self._streaks.get(key, 0) + 1
            else:
                self._steps.setdefault(key, []).append(is_finite)
            self._weighted.update([key] if op.weight else [])
            if is_finite or self._system.stop_training:
                continue
            self._first = self._first or f"The loss {key!r} became {value.sum()} at {self._now()}"
            self._refuse_spoiled_weights()
            if self._streaks.get(key, 0) >= _MOST_SKIPPED:
                raise SlicingError(f"{self._first}, and no loss scale has cured that. {_REMEDY}")

    def _now(self) -> str:
        return f"step {self._system.global_step}, in epoch {self._system.epoch_idx}"

    def _refuse_spoiled_weights(self) -> None:
        if spoiled := sorted(self._non_finite() - self._before):
            cause = self._first or f"A gradient was not finite by {self._now()}"
            raise SlicingError(f"{cause}, and {spoiled[0]} is no longer finite. {_REMEDY}")

    def is_sound_after_epoch(self) -> bool:
        """Raise if the run has diverged, or return False if a trace has already stopped the diverged run.

        After False, the run ends without an error, and the epoch is not saved.
        """
        if self._system.stop_training:
            return not self._non_finite() - self._before
        self._refuse_spoiled_weights()
        for key, are_finite in self._steps.items():
            if not any(are_finite) and key not in self._weighted:
                raise SlicingError(f"{self._first}, and {key!r} was not finite at any step of that epoch. {_REMEDY}")
        self._first, self._steps = None, {}
        return True
