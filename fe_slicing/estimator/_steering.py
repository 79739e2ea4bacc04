"""Traces that act on a metric: stopping early, and keeping the best weights."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.backend._functions import to_number
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter, ever_scheduled, is_on
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._earlier import renamed_from
from fe_slicing.estimator._limits import file_name, finite, folder, not_nan
from fe_slicing.estimator._metrics import Accuracy, Dice
from fe_slicing.estimator._saving import file_stem, save_for_run, stem_of
from fe_slicing.estimator._trace import Data, Trace, without_ds_id
from fe_slicing.network._build import required_trainer
from fe_slicing.network._losses import Loss
from fe_slicing.network._network import loss_keys, writes
from fe_slicing.network._update_op import UpdateOp

_WATCHED_STATE = ("best", "wait", "_watched", "_is_all_nan")


def _known_direction(system: Any, key: str, modes: set[str]) -> str | None:
    """ "min" for a built-in loss or what an UpdateOp minimises, "max" for a built-in metric, and otherwise None."""

    def writers(items: list[Any]) -> list[Any]:
        on = (own for own in ever_scheduled(items) if any(is_on(own, mode, None) for mode in modes))
        return [own for own in on if key in map(without_ds_id, own.outputs)]

    network, key = system.network, without_ds_id(key)
    if traces := writers(system.traces):  # What a trace writes hides an op's key of the same name.
        if all(isinstance(own, Accuracy | Dice) and key in own._scores for own in traces):
            return "max"
        if any(isinstance(own, Accuracy | Dice) for own in traces):
            return None
    if any(isinstance(op, UpdateOp) and op.loss_name == key for op in ever_scheduled(network.ops)):
        return "min"
    ops = writers([*network.ops, *network.pops])
    return "min" if ops and not traces and all(isinstance(op, Loss) for op in ops) else None


@with_state(*_WATCHED_STATE)
class _Watcher(Trace):
    _reads_every_batch = False
    _needs_its_mode = True
    _direction_name: str
    _key_name: str

    def __init__(
        self,
        key: str | None,
        direction: str | None,
        mode: Filter,
        min_delta: float = 0.0,
        baseline: float | None = None,
    ) -> None:
        super().__init__(key, None, mode)
        self._given = None if direction is None else choice(direction, self._direction_name, ("min", "max"))
        self._direction, self._min_delta = self._given, abs(finite(min_delta, "min_delta"))
        self._baseline = None if baseline is None else not_nan(baseline, "baseline")
        self._start_afresh()

    @property
    def _sign(self) -> int:
        return -1 if self._direction == "max" else 1

    def _start_afresh(self) -> None:
        self.best, self.wait = self._sign * math.inf if self._baseline is None else self._baseline, 0
        self._watched = [*self.inputs, self._direction]  # The key and the direction that `best` refers to.
        self._is_all_nan: bool | None = None

    def _find_direction(self) -> None:
        modes = self.mode or {"train", "eval"}
        self._direction = self._given or _known_direction(self.system, self.inputs[0], modes)

    def _before_fit(self) -> None:
        if self._direction is None:
            name = self._direction_name
            raise SlicingError(
                f"{type(self).__name__} cannot tell whether {self.inputs[0]!r} is better when higher or lower: it is "
                f"neither a loss nor a built-in metric. Give {name}='max' or {name}='min'."
            )

    def _watch_sole(self, losses: list[str]) -> None:
        if len(losses) != 1:
            raise SlicingError(
                f"{type(self).__name__} cannot choose a loss to watch among {losses}. Name a key with "
                f"`{self._key_name}`."
            )
        self.inputs = losses

    def on_begin(self, data: Data) -> None:
        self._start_afresh()

    def _after_begin(self) -> None:
        if self._watched != [*self.inputs, self._direction]:  # The checkpoint watched another key or direction.
            self._start_afresh()

    def _is_better(self, value: float, than: float) -> bool:
        return self._sign * value < self._sign * than - self._min_delta  # Never true of NaN.

    def _value(self, data: Data) -> float:
        return float(to_number(data[self.inputs[0]]))

    def _improved(self, data: Data) -> bool:
        value = self._value(data)
        is_better = self._is_better(value, self.best)
        self.best, self.wait = (value, 0) if is_better else (self.best, self.wait + 1)
        self._is_all_nan = self._is_all_nan is not False and not self._is_better(value, self._sign * math.inf)
        return is_better

    def _after_fit(self) -> None:
        if self._is_all_nan:
            raise SlicingError(
                f"{type(self).__name__} watches {self.inputs[0]!r}, which was NaN or infinite after every epoch, so "
                f"no epoch was the best. Look for NaN in the data, or give another `{self._key_name}`."
            )


@with_state(*_WATCHED_STATE, "_has_stopped")
class EarlyStopping(_Watcher):
    """Ends training once a value has stopped improving.

    Args:
        monitor: The key to watch. "loss" stands for the Network's one loss, whatever it is called.
        min_delta: A value must beat the best by more than this to count as an improvement.
        patience: Stop after this many epochs in a row without an improvement. 0 acts like 1.
        compare: "min" or "max": which way is better. By default, "min" for a built-in loss or a key that an UpdateOp
            minimises, and "max" for a built-in metric. For any other key it must be given.
        baseline: A value that must be beaten from the start.
        mode: The mode whose value is watched: "train" or "eval".

    Example:
        >>> data = fs.NumpyDataset({"level": np.ones(2)})
        >>> pipeline = fs.Pipeline(data, data, batch_size=2)
        >>> stop = fs.EarlyStopping("level", patience=2, compare="min")
        >>> estimator = fs.Estimator(pipeline, fs.Network([]), 9, traces=stop, log_steps=None)
        >>> estimator.fit()
        >>> estimator.system.epoch_idx
        3
    """

    _direction_name, _key_name = "compare", "monitor"

    def __init__(
        self,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int = 0,
        compare: str | None = None,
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
            self._watch_sole(losses)
        self._find_direction()

    def on_epoch_end(self, data: Data) -> None:
        self._has_stopped = not self._improved(data) and self.wait >= self._patience
        if self._has_stopped:
            self.system.stop_training = True

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._has_stopped = False

    def _still_stops(self) -> bool:
        return self._watched == [*self.inputs, self._direction] and self.wait >= max(1, self._patience)


@with_state(*_WATCHED_STATE, "model_path")
class BestModelSaver(_Watcher):
    """Saves a model's weights after each evaluation that is the best so far.

    Another run's file of the same name is kept, with `_earlier_<n>` added to its name.

    Args:
        model: What `build` returned.
        save_dir: Where the file goes: a torch state dict (".pt"), or Keras weights (".weights.h5").
        metric: The key to watch; by default the model's loss.
        save_best_mode: "min" or "max": which way is better. By default, "min" for a built-in loss or a key that an
            UpdateOp minimises, and "max" for a built-in metric. For any other key it must be given.
        weights_name: The file's name without its suffix; by default `<model_name>_best_<metric>`.
        load_best_final: Load the best weights when training ends.

    Attributes:
        model_path: The file, once there is one.

    Example:
        >>> import torch
        >>> saver = fs.BestModelSaver(fs.build(lambda: torch.nn.Linear(1, 1), "sgd"), "weights", "accuracy")
        >>> saver.inputs
        ['accuracy']
    """

    _pools_itself = True
    _direction_name, _key_name = "save_best_mode", "metric"

    def __init__(
        self,
        model: Any,
        save_dir: str | os.PathLike[str],
        metric: str | None = None,
        save_best_mode: str | None = None,
        weights_name: str | None = None,
        load_best_final: bool = False,
    ) -> None:
        super().__init__(metric, save_best_mode, "eval")
        self._model, self._trainer = model, required_trainer(model)
        self._directory = folder(local_path(save_dir), "save_dir")
        self._name = weights_name and file_name(weights_name, "weights_name")
        self._loads_best = bool(load_best_final)
        self._saved = math.nan  # The metric's value for the weights in `model_path`.

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.model_path: str | None = None

    def _attach(self, system: Any) -> None:
        super()._attach(system)
        if not self.inputs:
            self._watch_sole(loss_keys(system.network, self._model))
        self._find_direction()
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

    def _after_begin(self) -> None:
        super()._after_begin()
        system, path = self.system, self.model_path
        self.model_path, self._saved = system._ranks.from_first(self._own_file)
        goes_on = system._epochs_done < system.total_epochs and not system.stop_training
        if path is None or not goes_on or not self._is_better(self.best, self._saved):
            return
        if not system._allows_changes:
            raise SlicingError(
                f"BestModelSaver: the best weights so far, with {self.inputs[0]} {self.best:g}, were in {path}, which "
                f"is gone or has changed. Worse weights would take their name. Put the file at {self._path()}; or to "
                "keep the best of the epochs still to come, call fit(allow_changes=True)."
            )
        self.best, self.wait = self._saved, 0

    def _value_in(self, path: Path) -> float | None:
        """The metric's value for the weights in this file, or None if this run did not save the file as its best."""
        note = self.system._ledger.note_of(path, self._path().name)
        return note[-1] if note and note[:-1] == self._watched else None

    def _own_file(self) -> tuple[str | None, float]:
        """Find the file with a resumed run's best weights. Returns its path and the metric's value for those weights.

        The file may be newer than the checkpoint, and another run may have renamed it.
        """
        path = self._path()
        paths = [path, *([Path(self.model_path)] if self.model_path else [])]
        if self.model_path:
            self.system._ledger.adopt(paths[-1] if paths[-1].exists() else path, [*self._watched, self.best])
        if self.system._is_resumed:
            for own in (*paths, *renamed_from(stem_of(self._model, path), self._trainer.weights_suffix)):
                if (value := self._value_in(own)) is not None and (
                    own == path or not self._is_better(self.best, value)
                ):
                    return str(own), value
        return None, self._sign * math.inf

    def _save(self, value: float) -> float:
        """Save the weights, unless another saver of this run has put better ones in the same file.

        Returns the metric's value for the weights that the file then holds.
        """
        saved = self._value_in(self._path())
        if saved is not None and self._is_better(saved, value):
            return saved
        save_for_run(self.system._ledger, self._model, self._path(), saved is not None, [*self._watched, value])
        return value

    def on_epoch_end(self, data: Data) -> None:
        self._improved(data)
        if self._is_better(value := self._value(data), self._saved):
            self._saved = self.system._ranks.from_first(partial(self._save, value))
            self.model_path = str(self._path())
        data.write_with_log(self.outputs[0], self.best)
        data.write_with_log(self.outputs[1], self.wait)

    def on_end(self, data: Data) -> None:
        if not self._loads_best:
            return
        if self.model_path is not None:
            self.system._ranks.from_first(partial(self._trainer.load_weights, self._model, self.model_path))
            self.system._ranks.share_weights(self._model)
        elif math.isfinite(self.best):
            raise SlicingError(
                f"BestModelSaver cannot load the best weights: {self._path()} is gone, or is no longer the file that "
                "this run saved. Put it back, or leave load_best_final out."
            )
