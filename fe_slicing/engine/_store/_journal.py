"""One output path and its job: the lock, the journal, and moving the result into place once it is whole.

Until then everything is in `<path>.partial/`: `data`, `journal` and `lock`. Each step below leaves a state
from which a later run can go on, whenever the process is killed.
"""

import contextlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from fe_slicing._files import replacing
from fe_slicing.engine._store._formats import format_for
from fe_slicing.errors import SlicingError

FORMAT, VERSION = "fe_slicing store", 1
_OURS = {"data", "old", "journal", ".partial.journal", "lock"}


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Journal:
    """Use it as a context manager, which holds the lock.

    Attributes:
        record: The job that is being resumed, if there is one.
        done: The numbers of its blocks that are written.
        is_finished: Whether that job's result is already in place.
    """

    def __init__(self, path: Path, overwrite: bool, resume: bool) -> None:
        self.format, self.path = format_for(path), path.resolve()
        self._overwrite, self._resume = overwrite, resume
        self._folder = self.path.with_name(f"{self.path.name}.partial")
        self.data, self._old, self._file = (self._folder / name for name in ("data", "old", "journal"))
        self._lock = filelock.FileLock(self._folder / "lock", blocking=False)
        self.record: dict[str, Any] | None = None
        self.done: set[int] = set()
        self.is_finished = False

    def __enter__(self) -> "Journal":
        if self._folder.exists() and not (self._folder.is_dir() and {p.name for p in self._folder.iterdir()} <= _OURS):
            raise SlicingError(
                f"{self._folder} is needed for work in progress, but holds something else. Move it away."
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise SlicingError(
                f"Another job is writing to {self.path}. Wait for it to end, or choose another path."
            ) from None
        try:
            self._take_stock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        is_idle = {entry.name for entry in self._folder.iterdir()} <= {"lock"}
        self._lock.release()
        if is_idle:
            with contextlib.suppress(OSError):  # The next job may have moved in already.
                (self._folder / "lock").unlink(missing_ok=True)
                self._folder.rmdir()

    def _take_stock(self) -> None:
        if self._old.exists() and not self.path.exists():  # Killed between the two renames of `publish`.
            self._old.rename(self.path)
        self._refuse_other_contents()
        has_job = self._file.exists() and self.data.exists()
        if has_job and self._resume:
            self._read()
        elif has_job and not self._overwrite:
            raise SlicingError(
                f"{self._folder} holds an unfinished job. Pass resume=True to finish it, or overwrite=True to "
                "start again."
            )
        elif self.path.exists() and not self._overwrite:
            if not self._resume:
                raise SlicingError(f"{self.path} exists. Pass overwrite=True to replace it, or choose another path.")
            if (record := self.format.record(self.path)) is None:
                raise SlicingError(
                    f"{self.path} exists, and is not the result of a store. Pass overwrite=True to replace it."
                )
            self.record, self.is_finished = self._checked(record), True

    def _refuse_other_contents(self) -> None:
        if self.path.exists() and not self.format.holds_array(self.path):
            raise SlicingError(
                f"{self.path} exists, and is not just a {self.path.suffix} array, so it is never replaced. Choose "
                "another path."
            )

    def _checked(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise SlicingError(
                f"The journal of {self.path} is damaged. Pass overwrite=True, without resume, to start again."
            )
        if record.get("version") != VERSION:
            raise SlicingError(
                f"The journal of {self.path} has version {record.get('version')}, and this fe_slicing reads "
                f"version {VERSION}. Upgrade it."
            )
        return record

    def _read(self) -> None:
        header, *lines = self._file.read_bytes().split(b"\n")
        try:
            record = json.loads(header)
            self.done = set(map(int, lines[:-1]))  # The last is empty, or was cut short by a crash.
        except ValueError:
            record = None
        self.record = self._checked(record)
        with self._file.open("r+b") as file:
            file.truncate(self._file.stat().st_size - len(lines[-1] if lines else b""))

    def start(self, record: Mapping[str, Any], shape: Sequence[int], dtype: str, block: Sequence[int]) -> None:
        """Begin afresh. The journal comes last, so it never vouches for data that is not there."""
        self._clear()
        try:
            self.format.create(self.data, shape, dtype, block, record)
            with replacing(self._file) as partial:
                partial.write_text(json.dumps(record) + "\n")
        except OSError:
            self._clear()
            raise

    def _clear(self) -> None:
        for path in (self._file, self.data, self._old):
            _remove(path)

    def note(self, block: int) -> None:
        with self._file.open("a") as file:
            file.write(f"{block}\n")

    def publish(self) -> None:
        if not self.is_finished:
            self._refuse_other_contents()
            self.format.tidy(self.data)
            if self.path.is_dir():  # One rename cannot replace a directory.
                self.path.rename(self._old)
            self.data.replace(self.path)
        self._clear()
