"""Learning-rate schedules."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from fe_slicing.backend._functions import to_number
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._trace import Data, Trace
from fe_slicing.network._build import optimizers_of, required_trainer, select_optimizer


def cosine_decay(
    time: float,
    cycle_length: int,
    init_lr: float,
    min_lr: float = 1e-6,
    start: int = 1,
    cycle_multiplier: int = 1,
    warmup: bool = False,
) -> float:
    """A learning rate that falls along half a cosine, and then starts again.

    Args:
        time: The step or the epoch, from 1.
        cycle_length: How many steps or epochs the first cycle takes, from `start`, to reach `min_lr`.
        init_lr: The rate before `start`, and from which each cycle falls.
        min_lr: The rate at the end of each cycle.
        start: The first step or epoch of the first cycle.
        cycle_multiplier: Each cycle is this many times as long as the one before.
        warmup: Before `start`, rise to `init_lr` in proportion to `time`.

    Example:
        >>> [round(fs.cosine_decay(step, 4, 1.0, min_lr=0), 2) for step in range(1, 6)]
        [0.85, 0.5, 0.15, 0.0, 0.85]
    """
    if cycle_length < 1 or cycle_multiplier < 1 or min_lr > init_lr:
        raise SlicingError(
            "cosine_decay needs a cycle_length and a cycle_multiplier of at least 1, and min_lr <= init_lr, but got "
            f"{cycle_length}, {cycle_multiplier}, {min_lr} and {init_lr}."
        )
    if time < start:
        return init_lr * time / start if warmup else init_lr
    elapsed, length = time - start + 1, cycle_length
    if cycle_multiplier == 1:
        elapsed = elapsed % length or length
    while elapsed > length:
        elapsed, length = elapsed - length, length * cycle_multiplier
    return min_lr + (init_lr - min_lr) * (1 + math.cos(math.pi * elapsed / length)) / 2


class LRScheduler(Trace):
    """Sets a model's learning rate in training, and logs it as `<model_name>_lr`.

    If a torch optimizer has several groups of weights, the group that began with the highest rate gets the scheduled
    one, and the others keep their ratio to it.

    Args:
        model: What `build` returned.
        lr_fn: Returns the rate. If its argument is named `step`, it is called before each batch; if `epoch`, before
            each epoch. Both count from 1.
        ds_id: The datasets for which it is on.

    Example:
        >>> import torch
        >>> model = fs.build(lambda: torch.nn.Linear(1, 1), "sgd", model_name="line")
        >>> fs.LRScheduler(model, lambda step: fs.cosine_decay(step, 1000, 1e-3)).outputs
        ['line_lr']
    """

    def __init__(self, model: Any, lr_fn: Callable[..., float], ds_id: Filter = None) -> None:
        self._trainer = required_trainer(model)
        if not optimizers_of(model):
            raise SlicingError("the model has no optimizer. Make it with build(model_fn, optimizer_fn).")
        super().__init__(None, f"{model.model_name}_lr", "train", ds_id)
        self._model, self._lr_fn, self._unit = model, lr_fn, _unit_of(lr_fn)

    def on_epoch_begin(self, data: Data) -> None:
        if self._unit == "epoch" and not self.ds_id:
            self._set(self.system.epoch_idx)

    def on_batch_begin(self, data: Data) -> None:
        if self._unit == "step" or self.system.batch_idx == 1:
            self._set(self.system.global_step if self._unit == "step" else self.system.epoch_idx)

    def _set(self, time: int) -> None:
        if (optimizer := select_optimizer(self._model, self.system.epoch_idx)) is None:
            return
        if not 0 <= (rate := float(to_number(self._lr_fn(time)))) < math.inf:
            raise SlicingError(f"LRScheduler: lr_fn gave {rate} for {self._unit} {time}. Return a rate of 0 or more.")
        self._trainer.set_learning_rate(optimizer, rate)

    def on_batch_end(self, data: Data) -> None:
        if (optimizer := self._model.current_optimizer) is not None:
            data.write_with_log(self.outputs[0], max(self._trainer.learning_rates(optimizer)))


def _unit_of(lr_fn: Any) -> str:
    parameters = list(inspect.signature(lr_fn).parameters.values()) if callable(lr_fn) else []
    others = [
        own
        for own in parameters[1:]
        if own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)
    ]
    if not parameters or parameters[0].name not in ("step", "epoch") or others:
        raise TypeError(
            f"lr_fn must take one argument, named step or epoch, but takes {[own.name for own in parameters]}. Write "
            "it as in `lambda step: cosine_decay(step, 1000, 1e-3)`."
        )
    return parameters[0].name
