"""Saving and loading a model's weights."""

import os
import re
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path, replacing
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import ever_scheduled
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._trace import Data, Trace
from fe_slicing.network._build import required_trainer


def file_stem(model: Any, end: str = "") -> str:
    return re.sub(r"[^\w.-]", "_", f"{getattr(model, 'model_name', 'model')}{end}")


def _optimizer_and_path(model: Any, weights: Path) -> tuple[Any, Path]:
    if (optimizer := vars(model).get("current_optimizer")) is None:
        raise SlicingError("The model has no optimizer now. Make it with build(model_fn, optimizer_fn).")
    trainer = required_trainer(model)
    stem = weights.name.removesuffix(trainer.weights_suffix)
    return optimizer, weights.with_name(f"{stem}_opt{trainer.optimizer_suffix}")


def save_model(
    model: Any, save_dir: str | os.PathLike[str], model_name: str | None = None, save_optimizer: bool = False
) -> str:
    """Write a torch state dict (".pt") or Keras weights (".weights.h5"), and return the file's path.

    Of a model in DistributedDataParallel, only rank 0 writes, and the others do not wait for it. The file also loads
    without that wrapper.

    Args:
        model: A torch module or a Keras model.
        save_dir: Where the file goes. One of the same name is replaced once the new one is whole.
        model_name: The file's name without its suffix; by default the model's.
        save_optimizer: Also write the current optimizer's state, as `<name>_opt.pt` or `<name>_opt.npz`.

    Example:
        >>> import os, tempfile, torch
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     os.path.basename(fs.save_model(torch.nn.Linear(1, 1), folder, "line"))
        'line.pt'
    """
    trainer = required_trainer(model)
    path = local_path(save_dir) / f"{model_name or file_stem(model)}{trainer.weights_suffix}"
    optimizer, beside = _optimizer_and_path(model, path) if save_optimizer else (None, path)
    if trainer.ranks([model]).rank == 0:
        with replacing(path) as partial:
            trainer.save_weights(model, str(partial))
        if optimizer is not None:
            with replacing(beside) as partial:
                trainer.save_optimizer(model, optimizer, str(partial))
    return str(path)


def load_model(model: Any, weights_path: str | os.PathLike[str], load_optimizer: bool = False) -> None:
    """Load what `save_model` or a saver wrote. No code in the files is run.

    Args:
        model: A model like the one that was saved.
        weights_path: The file of weights.
        load_optimizer: Also load the current optimizer's state from beside it.

    Example:
        >>> import tempfile, torch
        >>> trained, fresh = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fs.load_model(fresh, fs.save_model(trained, folder))
        >>> torch.equal(fresh.weight, trained.weight)
        True
    """
    trainer, path = required_trainer(model), local_path(weights_path)
    if not path.is_file():
        raise FileNotFoundError(f"load_model: there is no file {path}. Give the path that save_model returned.")
    if load_optimizer:
        optimizer, beside = _optimizer_and_path(model, path)
        if not beside.is_file():
            raise FileNotFoundError(f"load_model: there is no file {beside}. Save with save_optimizer=True.")
        trainer.load_optimizer(model, optimizer, str(beside))
    trainer.load_weights(model, str(path))


@with_state("model_paths")
class ModelSaver(Trace):
    """Saves a model's weights between epochs, as `<weights_name>_epoch_<n>`.

    Args:
        model: What `build` returned.
        save_dir: Where the files go.
        frequency: Save after every this many epochs.
        max_to_keep: Remove the oldest of the files that this run wrote, beyond this many.
        weights_name: By default the model's name.

    Attributes:
        model_paths: The files that it has written and kept, oldest first.

    Example:
        >>> import torch
        >>> fs.ModelSaver(fs.build(lambda: torch.nn.Linear(1, 1), "sgd"), "weights", max_to_keep=2).model_paths
        []
    """

    def __init__(
        self,
        model: Any,
        save_dir: str | os.PathLike[str],
        frequency: int = 1,
        max_to_keep: int | None = None,
        weights_name: str | None = None,
    ) -> None:
        super().__init__(mode="train")
        required_trainer(model)
        self._model, self._frequency = model, integer(frequency, "frequency", 1)
        self._most = None if max_to_keep is None else integer(max_to_keep, "max_to_keep", 1)
        self._directory, self._name = local_path(save_dir), weights_name or file_stem(model)
        self.model_paths: list[str] = []

    def on_begin(self, data: Data) -> None:
        self.model_paths = []
        for other in ever_scheduled(self.system.traces):
            is_rival = isinstance(other, ModelSaver) and other._model is not self._model and other._name == self._name
            if is_rival and other._directory.resolve() == self._directory.resolve():
                raise SlicingError(
                    f"Two ModelSavers would overwrite each other's {self._name} in {self._directory}. Give each its "
                    "own weights_name."
                )

    def _after_epoch(self) -> None:
        if self.system.rank or self.system.epoch_idx % self._frequency:
            return
        path = save_model(self._model, self._directory, f"{self._name}_epoch_{self.system.epoch_idx}")
        self.model_paths = [*(own for own in self.model_paths if own != path), path]
        while self._most is not None and len(self.model_paths) > self._most:
            (self._directory / Path(self.model_paths.pop(0)).name).unlink(missing_ok=True)
