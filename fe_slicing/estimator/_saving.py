"""Saving and loading a model's weights."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path, replacing, sync_folder
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import ever_scheduled
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._earlier import rename_earlier
from fe_slicing.estimator._ledger import Ledger
from fe_slicing.estimator._limits import file_name, folder
from fe_slicing.estimator._trace import Data, Trace
from fe_slicing.network._build import required_trainer


def file_stem(model: Any, end: str = "") -> str:
    return file_name(re.sub(r"[^\w.-]", "_", f"{getattr(model, 'model_name', 'model')}{end}"), "The model's name")


def stem_of(model: Any, weights: Path) -> Path:
    return weights.with_name(weights.name.removesuffix(required_trainer(model).weights_suffix))


def _optimizer_suffix(model: Any) -> str:
    return f"_opt{required_trainer(model).optimizer_suffix}"


def _optimizer_and_path(model: Any, weights: Path) -> tuple[Any, Path]:
    if (optimizer := vars(model).get("current_optimizer")) is None:
        raise SlicingError("The model has no optimizer now. Make it with build(model_fn, optimizer_fn).")
    return optimizer, Path(f"{stem_of(model, weights)}{_optimizer_suffix(model)}")


def save_for_run(ledger: Ledger, model: Any, path: Path, is_own: bool, note: Sequence[Any] = ()) -> None:
    """Write the weights for a saver.

    An existing file is kept under another name, unless this run wrote it (`is_own`). An optimizer file beside it is
    renamed in either case, since it does not match the new weights.
    """
    trainer = required_trainer(model)
    with ledger.writing(path, note) as partial:
        trainer.save_weights(model, str(partial))
        if path.exists():
            rename_earlier(
                stem_of(model, path), [_optimizer_suffix(model), *([] if is_own else [trainer.weights_suffix])]
            )


@contextlib.contextmanager
def _replacing_as(rank: int, path: Path) -> Iterator[Path]:
    """Like `replacing`, but with a temporary name for each rank, since several ranks may write one path at once."""
    own = path.with_name(f".rank_{rank}.{path.name}") if rank else path
    with replacing(own) as partial:
        yield partial
    if rank:
        os.replace(own, path)
        sync_folder(path.parent)


def save_model(
    model: Any, save_dir: str | os.PathLike[str], model_name: str | None = None, save_optimizer: bool = False
) -> str:
    """Write a torch state dict (".pt") or Keras weights (".weights.h5"), and return the file's path.

    For a model in DistributedDataParallel, call it on any one rank or on all. The file is complete when the call
    returns, and also loads into a model without that wrapper.

    Args:
        model: A torch module or a Keras model.
        save_dir: Where the file goes. An existing file of the same name is replaced once the new file is complete.
        model_name: The file's name without its suffix; by default the model's.
        save_optimizer: Also write the current optimizer's state, as `<name>_opt.pt` or `<name>_opt.npz`. If this is
            False and older weights are replaced, their optimizer file is renamed to `<name>_earlier_<n>_opt`.

    Example:
        >>> import os, tempfile, torch
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     os.path.basename(fs.save_model(torch.nn.Linear(1, 1), folder, "line"))
        'line.pt'
    """
    trainer = required_trainer(model)
    name = file_name(model_name, "model_name") if model_name else file_stem(model)
    path = folder(local_path(save_dir), "save_dir") / f"{name}{trainer.weights_suffix}"
    optimizer, beside = _optimizer_and_path(model, path) if save_optimizer else (None, path)
    rank = trainer.ranks([model]).rank
    with _replacing_as(rank, path) as partial:
        trainer.save_weights(model, str(partial))
        if optimizer is not None:
            with _replacing_as(rank, beside) as partial_optimizer:
                trainer.save_optimizer(model, optimizer, str(partial_optimizer))
        elif path.exists():  # Left in place, the old optimizer would be loaded with the new weights.
            with contextlib.suppress(FileNotFoundError):  # Another rank has just moved it.
                rename_earlier(stem_of(model, path), [_optimizer_suffix(model)])
    return str(path)


def load_model(model: Any, weights_path: str | os.PathLike[str], load_optimizer: bool = False) -> None:
    """Load what `save_model` or a saver wrote. No code in the files is run.

    Args:
        model: A model like the one that was saved.
        weights_path: The file of weights.
        load_optimizer: Also load the current optimizer's state, from the `_opt` file beside the weights.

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

    Another run's file of that name is kept, with `_earlier_<n>` added to its name.

    Args:
        model: What `build` returned.
        save_dir: Where the files go.
        frequency: Save after every this many epochs.
        max_to_keep: Keep at most this many of the files that this run wrote, and delete the oldest.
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
        self._directory = folder(local_path(save_dir), "save_dir")
        self._name = file_name(weights_name, "weights_name") if weights_name else file_stem(model)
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

    def _path(self, epoch: int) -> Path:
        return self._directory / f"{self._name}_epoch_{epoch}{required_trainer(self._model).weights_suffix}"

    def _after_begin(self) -> None:
        for path in () if self.system.rank else self.model_paths:
            self.system._ledger.adopt(self._path(0).with_name(Path(path).name))

    def _after_epoch(self) -> None:
        if self.system.rank or self.system.epoch_idx % self._frequency:
            return
        ledger, path = self.system._ledger, self._path(self.system.epoch_idx)
        save_for_run(ledger, self._model, path, not ledger.is_foreign(path))
        self.model_paths = [*(own for own in self.model_paths if own != str(path)), str(path)]
        while self._most is not None and len(self.model_paths) > self._most:
            if not ledger.is_foreign(oldest := path.with_name(Path(self.model_paths.pop(0)).name)):
                oldest.unlink(missing_ok=True)
