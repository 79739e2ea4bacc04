"""Making sure that `fit` does not end normally when it has trained nothing, or has measured nothing but NaN."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._registry import trainer_of
from fe_slicing.config._filters import current, ever_scheduled, is_on
from fe_slicing.config._schedules import Scheduler
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._metrics import Accuracy, Dice
from fe_slicing.estimator._sharing import checksum
from fe_slicing.estimator._system import System, loggable
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._network import loss_keys
from fe_slicing.network._ops import LambdaOp
from fe_slicing.network._update_op import UpdateOp

_REMEDY = (
    "Give the Network an UpdateOp that is on in mode 'train', for a model that has an optimizer. To evaluate only, "
    "call Estimator.test. If your own code trains something else, give the ModelOp trainable=False."
)


def _has_users_code(system: System) -> bool:
    """Whether an op or a trace could train by itself."""
    parts = ever_scheduled([*system.network.ops, *system.network.pops, *system.traces])
    return any(isinstance(own, LambdaOp) or not type(own).__module__.startswith("fe_slicing.") for own in parts)


def _is_meant_to_train(system: System) -> bool:
    """Whether `fit` is expected to update some weight.

    A Network with no model only feeds its traces. One whose models are all frozen or have no optimizer may also be
    intended, if a model gathers batch norm statistics or if the run has the user's own ops or traces.
    """
    ops = ever_scheduled(system.network.ops)
    unfrozen = [
        op.model
        for op in ops
        if isinstance(op, UpdateOp) or (isinstance(op, ModelOp) and op.trainable and op.gradients)
    ]
    trained = [(trainer, model, own) for trainer, model, own in system._trained() if any(model is m for m in unfrozen)]
    if any(optimizers for _, _, optimizers in trained):
        return True
    gathers_statistics = any(trainer.has_batch_norm(model) for trainer, model, _ in trained)
    return bool(system._trained()) and not gathers_statistics and not _has_users_code(system)


def refuse_idle_network(system: System) -> None:
    """Before the first step, refuse a Network that is meant to train but is certain to update nothing."""
    ops = ever_scheduled(system.network.ops)
    has_update = any(isinstance(op, UpdateOp) and (is_on(op, "train", None) or is_on(op, "eval", None)) for op in ops)
    if not has_update and _is_meant_to_train(system) and not _has_users_code(system):
        raise SlicingError(f"Estimator.fit would update no weight. {_REMEDY}")


class Updates:
    """Sets `system._has_trained` once an UpdateOp has taken a step, or other code has changed a weight."""

    def __init__(self, system: System) -> None:
        self._system, epoch = system, system._epochs_done + 1
        system._has_trained = system._has_trained or not _is_meant_to_train(system)
        ds_ids = system.pipeline._sources("train", epoch)
        ops = [op for ds_id in ds_ids for op in current(system.network.ops, "train", epoch, ds_id)]
        has_update = any(isinstance(op, UpdateOp) and not isinstance(op.model.optimizer, Scheduler) for op in ops)
        # Where an UpdateOp is about to step, there is no need to read all the weights.
        self._before = None if system._has_trained or has_update else self._checksum()

    def _checksum(self) -> str:
        """A checksum of the parameters only, since running statistics and dropout seeds change without training."""
        models = [model for trainer, model, _ in self._system._trained() if trainer.is_built(model)]
        return checksum(
            [
                list(model.parameters()) if hasattr(model, "parameters") else [w.value for w in model.trainable_weights]
                for model in models
            ]
        )

    def note_step(self, updates: Sequence[UpdateOp], data: Mapping[str, Any], unmeasured: Collection[str]) -> None:
        """`unmeasured` are the keys to which no piece of this batch contributed."""
        for op in () if self._system._has_trained else updates:
            if (optimizer := op.model.current_optimizer) is None or op.loss_name in unmeasured:
                continue
            trainer: Any = trainer_of(op.model)
            may_skip = op.loss_name in data and trainer.scales_loss(op.model, optimizer)
            if not may_skip or np.isfinite(loggable(data[op.loss_name])).all():
                self._system._has_trained = True

    def note_weights(self) -> None:
        """After each epoch and after the traces' `on_end`, note whether any rank has changed a weight."""
        system = self._system
        has_trained = system._has_trained or (self._before is not None and self._before != self._checksum())
        system._has_trained = any(system._ranks.gather(has_trained))

    def refuse_none(self) -> None:
        self.note_weights()
        if self._system.global_step and not self._system._has_trained:
            raise SlicingError(f"Estimator.fit took {self._system.global_step} steps, and updated no weight. {_REMEDY}")


def refuse_nan_evaluations(system: System) -> None:
    """Refuse a run in which a loss or a built-in metric was never finite in evaluation.

    A metric counts only if a prediction held NaN. Dice is also NaN for a class that never occurs, which is no error.
    """
    metrics = [own for own in ever_scheduled(system.traces) if isinstance(own, Accuracy | Dice) and own._has_met_nan]
    history = system.summary.history.get("eval", {})
    for key in (*loss_keys(system.network), *(metric.outputs[0] for metric in metrics)):
        values = list(history.get(key, {}).values())
        if values and not any(np.isfinite(value).any() for value in values):
            raise SlicingError(
                f"{key!r} was {values[-1]} in all {len(values)} evaluations, so they say nothing about the model. Look "
                "for NaN in the evaluation data, and for batches in which no target counts. If it is not to be "
                "evaluated, give what computes it mode='train'."
            )
