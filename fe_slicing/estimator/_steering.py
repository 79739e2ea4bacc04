"""Traces that act on a metric: stopping early, and keeping the best weights."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.backend._functions import to_number
from fe_slicing.config._arguments import DefaultText, choice, integer
from fe_slicing.config._filters import Filter, ever_scheduled
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError, warn
from fe_slicing.estimator._metrics import Accuracy, Dice
from fe_slicing.estimator._saving import file_stem, save_model
from fe_slicing.estimator._trace import Data, Trace, without_ds_id
from fe_slicing.network._build import required_trainer
from fe_slicing.network._network import loss_keys, writes

_MIN = DefaultText("min")


@with_state("best", "wait")
class _Watcher(Trace):
    _reads_every_batch = False
    _needs_its_mode = True
    _direction_name: str

    def __init__(
        self, key: str | None, direction: str, mode: Filter, min_delta: float = 0.0, baseline: float | None = None
    ) -> None:
        super().__init__(key, None, mode)
        self._is_chosen = not isinstance(direction, DefaultText)
        direction = choice(direction, self._direction_name, ("min", "max"))
        self._sign, self._min_delta = 1 if direction == "min" else -1, abs(float(min_delta))
        self._baseline = self._sign * math.inf if baseline is None else float(baseline)
        self.best, self.wait = self._baseline, 0

    def _attach(self, system: Any) -> None:
        super()._attach(system)
        scores = [own for own in ever_scheduled(system.traces) if isinstance(own, Accuracy | Dice)]
        if not self._is_chosen and any(without_ds_id(key) in own.outputs for key in self.inputs for own in scores):
            warn(
                self,
                "direction",
                f"{type(self).__name__} takes the lowest {self.inputs[0]!r} for the best, but that is a score. Give "
                f"{self._direction_name}='max', or 'min' if you mean it.",
            )

    def _watch_sole(self, losses: list[str], argument: str) -> None:
        if len(losses) != 1:
            raise SlicingError(
                f"{type(self).__name__} cannot choose a loss to watch among {losses}. Name a key with `{argument}`."
            )
        self.inputs = losses

    def on_begin(self, data: Data) -> None:
        self.best, self.wait = self._baseline, 0

    def _improved(self, data: Data) -> bool:
        value = float(to_number(data[self.inputs[0]]))
        is_better = self._sign * value < self._sign * self.best - self._min_delta  # Never true of NaN.
        self.best, self.wait = (value, 0) if is_better else (self.best, self.wait + 1)
        return is_better


class EarlyStopping(_Watcher):
    """Ends training once a value has stopped improving.

    Args:
        monitor: The key to watch. "loss" stands for the Network's one loss, whatever it is called.
        min_delta: The smallest change that counts.
        patience: Stop after this many epochs in a row without one; 0 stops at the first, as 1 does.
        compare: "min" or "max": which way is better.
        baseline: A value that must be beaten from the start.
        mode: The mode whose value is watched: "train" or "eval".

    Example:
        >>> data = fs.NumpyDataset({"level": np.ones(2)})
        >>> pipeline, stop = fs.Pipeline(data, data, batch_size=2), fs.EarlyStopping("level", patience=2)
        >>> estimator = fs.Estimator(pipeline, fs.Network([]), 9, traces=stop, log_steps=None)
        >>> estimator.fit()
        >>> estimator.system.epoch_idx
        3
    """

    _direction_name = "compare"

    def __init__(
        self,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int = 0,
        compare: str = _MIN,
        baseline: float | None = None,
        mode: Filter = "eval",
    ) -> None:
        super().__init__(monitor, compare, mode, min_delta, baseline)
        self._patience = integer(patience, "patience", 0)

    def _attach(self, system: Any) -> None:
        super()._attach(system)
        watched = {"train", "eval"} & (self.mode or set(system.pipeline.data))
        if len(watched & set(system.pipeline.data)) > 1 or (self.mode and not watched):
            raise SlicingError(
                f"EarlyStopping follows one value through the epochs of training, but its mode is "
                f"{sorted(self.mode) or None}. Give 'train' or 'eval'."
            )
        losses = loss_keys(system.network)
        if self.inputs == ["loss"] and losses and not writes(system.network, "loss"):
            self._watch_sole(losses, "monitor")

    def on_epoch_end(self, data: Data) -> None:
        if not self._improved(data) and self.wait >= self._patience:
            self.system.stop_training = True


@with_state("best", "wait", "model_path")
class BestModelSaver(_Watcher):
    """Saves a model's weights after each evaluation that is the best so far.

    Args:
        model: What `build` returned.
        save_dir: Where the file goes: a torch state dict (".pt"), or Keras weights (".weights.h5").
        metric: The key to watch; by default the model's loss.
        save_best_mode: "min" or "max": which way is better.
        weights_name: The file's name without its suffix; by default `<model_name>_best_<metric>`.
        load_best_final: Load the best weights when training ends.

    Attributes:
        model_path: The file, once there is one.

    Example:
        >>> import torch
        >>> saver = fs.BestModelSaver(fs.build(lambda: torch.nn.Linear(1, 1), "sgd"), "weights", "accuracy", "max")
        >>> saver.inputs
        ['accuracy']
    """

    _pools_itself = True
    _direction_name = "save_best_mode"

    def __init__(
        self,
        model: Any,
        save_dir: str | os.PathLike[str],
        metric: str | None = None,
        save_best_mode: str = _MIN,
        weights_name: str | None = None,
        load_best_final: bool = False,
    ) -> None:
        super().__init__(metric, save_best_mode, "eval")
        self._model, self._trainer = model, required_trainer(model)
        self._directory, self._name = local_path(save_dir), weights_name
        self._direction, self._loads_best = str(save_best_mode), bool(load_best_final)
        self.model_path: str | None = None

    def _attach(self, system: Any) -> None:
        super()._attach(system)
        if not self.inputs:
            self._watch_sole(loss_keys(system.network, self._model), "metric")
        self.outputs = [f"{self._direction}_{self.inputs[0]}", f"since_best_{self.inputs[0]}"]

    def _path(self) -> Path:
        default = file_stem(self._model, f"_best_{self.inputs[0]}")
        return self._directory / f"{self._name or default}{self._trainer.weights_suffix}"

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        for other in ever_scheduled(self.system.traces):
            if (
                isinstance(other, BestModelSaver)
                and other._path().resolve() == self._path().resolve()
                and (other._model is not self._model or other.outputs != self.outputs)
            ):
                raise SlicingError(
                    f"Two BestModelSavers would overwrite each other's weights in {self._path()}. Give each its own "
                    "weights_name, or each model its own model_name."
                )

    def on_epoch_end(self, data: Data) -> None:
        if self._improved(data):
            path = self._path()
            self.system._ranks.from_first(
                partial(save_model, self._model, self._directory, path.name.removesuffix(self._trainer.weights_suffix))
            )
            self.model_path = str(path)
        data.write_with_log(self.outputs[0], self.best)
        data.write_with_log(self.outputs[1], self.wait)

    def on_end(self, data: Data) -> None:
        if self._loads_best and self.model_path is not None:
            self.system._ranks.from_first(partial(self._trainer.load_weights, self._model, self.model_path))
            self.system._ranks.share_weights(self._model)
