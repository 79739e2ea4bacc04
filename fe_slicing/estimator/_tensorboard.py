"""TensorBoard."""

import os
import re
import time
import uuid
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.config._arguments import choice, integer
from fe_slicing.errors import require
from fe_slicing.estimator._earlier import move_earlier
from fe_slicing.estimator._limits import folder
from fe_slicing.estimator._system import loggable
from fe_slicing.estimator._trace import Data, Trace

_OUR_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.[0-9a-f]{8}")


class TensorBoard(Trace):
    """Writes the logged numbers for TensorBoard, by training step, into a folder for each mode.

    It needs the `tensorboard` extra. A resumed run continues the same curves. In training, a loss's mean over the epoch
    is `<key>/epoch`.

    Args:
        log_dir: Where the event files go. An earlier run's files are moved into the subfolder `earlier_<n>`.
        update_freq: Write the losses every this many training steps. "batch" means every step, and "epoch" writes only
            at the end of each epoch.

    Example:
        >>> import os, tempfile
        >>> data = fs.NumpyDataset({"x": np.arange(4)})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     options = {"traces": fs.TensorBoard(folder), "monitor_names": "x", "log_steps": None}
        ...     fs.Estimator(fs.Pipeline(data, data, batch_size=2), fs.Network([]), 1, **options).fit()
        ...     sorted(os.listdir(folder))
        ['eval', 'train']
    """

    _runs_last = 1

    def __init__(self, log_dir: str | os.PathLike[str] = "logs", update_freq: int | str = 100) -> None:
        super().__init__()
        require("tensorboard", "tensorboard")
        if isinstance(update_freq, str):
            self._every = {"batch": 1, "epoch": 0}[choice(update_freq, "update_freq", ("batch", "epoch"))]
        else:
            self._every = integer(update_freq, "update_freq", 1)
        self._directory = folder(local_path(log_dir), "log_dir")
        self._files, self._by_batch = dict[str, Path](), set[str]()

    def on_begin(self, data: Data) -> None:
        self._files, self._by_batch = {}, set()

    def _after_begin(self) -> None:
        """Move an earlier run's files aside, since TensorBoard shows only the latest run in a folder."""
        system = self.system
        if not system.rank and system.mode == "train" and not system._is_resumed:
            files = (path for mode in ("train", "eval", "test") for path in (self._directory / mode).glob("events.*"))
            move_earlier(self._directory, [path for path in files if _OUR_NAME.fullmatch(path.name)])

    def on_batch_end(self, data: Data) -> None:
        step = self.system.global_step
        if self.system.mode == "train" and self._every:
            values = {**{key: data[key] for key in self.system._logged if key in data}, **data.read_logs()}
            self._by_batch.update(values)
            if step == 1 or step % self._every == 0:
                self._write(values)

    def on_epoch_end(self, data: Data) -> None:
        taken = self._by_batch if self.system.mode == "train" else ()
        self._write({f"{key}/epoch" if key in taken else key: value for key, value in data.read_logs().items()})

    def _write(self, values: Mapping[str, Any]) -> None:
        """Append to the event file. TensorBoard's own writer would keep a thread, and import TensorFlow if it can."""
        system = self.system
        if system.rank:
            return
        protos = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        events: list[dict[str, Any]] = []
        if system.mode not in self._files:
            # TensorBoard reads files in the order of their names, so the name starts with the time. The START event
            # makes it discard what a killed run wrote from this step on.
            name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
            self._files[system.mode] = self._directory / system.mode / name
            events += [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}]
        numbers = {key: number for key, value in values.items() if isinstance(number := loggable(value), Real)}
        events.append({"summary": {"value": [{"tag": key, "simple_value": float(n)} for key, n in numbers.items()]}})
        self._files[system.mode].parent.mkdir(parents=True, exist_ok=True)
        with self._files[system.mode].open("ab") as file:
            writer = require("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter(file)
            for event in events:
                writer.write(protos.Event(wall_time=time.time(), step=system.global_step, **event).SerializeToString())
