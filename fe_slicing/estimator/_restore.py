"""RestoreWizard."""

import os
from functools import partial

from fe_slicing._files import local_path
from fe_slicing.config._arguments import integer
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._checkpoint import FILE_NAME
from fe_slicing.estimator._limits import folder
from fe_slicing.estimator._trace import Data, Trace

_OTHER_CHECKPOINTS = ("checkpoint*", "*.ckpt", "*.pt", "*.pth", "*.pkl", "*.h5", "*.keras", "key.txt")


class RestoreWizard(Trace):
    """Saves a checkpoint between epochs, and resumes from it when `fit` is run again.

    A new checkpoint replaces the previous one only once it is complete, so the run may be killed at any moment. A
    checkpoint that was made with other data, another loss or other models is refused.

    Args:
        directory: Where the checkpoint goes. Give each run its own.
        frequency: Save after every this many epochs, and after the last.

    Example:
        >>> import tempfile
        >>> pipeline = fs.Pipeline(fs.NumpyDataset({"x": np.arange(4)}), batch_size=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for epochs in (1, 3):
        ...         wizard = fs.RestoreWizard(folder)
        ...         estimator = fs.Estimator(pipeline, fs.Network([]), epochs, traces=wizard, log_steps=None)
        ...         estimator.fit()
        >>> estimator.system.global_step
        6
    """

    _runs_last = 2
    _pools_itself = True

    def __init__(self, directory: str | os.PathLike[str], frequency: int = 1) -> None:
        super().__init__(mode="train")
        self._directory, self._frequency = (
            folder(local_path(directory), "directory"),
            integer(frequency, "frequency", 1),
        )
        self._is_new = False

    def on_begin(self, data: Data) -> None:
        system = self.system
        if system._ranks.from_first(self._has_checkpoint) and system._resume(self._directory):
            data.write_with_log("resumed_after_epoch", system._epochs_done)
            system._ledger.directory = self._directory
        else:
            self._is_new = True

    def _after_begin(self) -> None:
        """Save a new run at once, so that it keeps its initial weights even if it is killed in its first epoch."""
        if self._is_new:
            self._is_new = False
            self.system._ranks.from_first(partial(self.system._ledger.keep_copy_in, self._directory))
            self.system.save_state(self._directory)

    def _has_checkpoint(self) -> bool:
        if (self._directory / FILE_NAME).exists():
            return True
        others = [path.name for pattern in _OTHER_CHECKPOINTS for path in self._directory.glob(pattern)]
        if others := [name for name in others if not name.startswith(".partial.")]:
            raise SlicingError(
                f"RestoreWizard: {self._directory} holds {others}, which may be another program's checkpoint, and "
                "none of ours. Training would start from scratch. Choose another directory."
            )
        return False

    def _after_epoch(self) -> None:
        system = self.system
        if system.epoch_idx % self._frequency == 0 or system.epoch_idx == system.total_epochs or system.stop_training:
            system.save_state(self._directory)
