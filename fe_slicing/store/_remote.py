"""The journal of an output in an object store, which can neither lock, nor append, nor rename.

The result is written under `<path>.partial/`, as on a disk. At the end it is copied into place, with its metadata last.
Zarr reads nothing without metadata, so the path holds a whole array or none.
"""

import itertools
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fe_slicing.errors import SlicingError, require
from fe_slicing.store._formats import Where
from fe_slicing.store._journal import Journal
from fe_slicing.store._targets import Target
from fe_slicing.store._urls import Url, in_parallel

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")


def journal_for(path: Path | Url, overwrite: bool, resume: bool) -> Journal:
    return RemoteJournal(path, overwrite, resume) if isinstance(path, Url) else Journal(path, overwrite, resume)


def _in_turns(folder: Url) -> list[list[Url]]:
    """A Zarr's objects in batches, in a safe order for copying: the chunks, and then the metadata, deepest first."""

    def turn(own: Url) -> int:
        return -len(own.key.parts) if own.name in _METADATA else -1_000_000

    return [list(own) for _, own in itertools.groupby(sorted(folder.objects(), key=turn), turn)]


class RemoteJournal(Journal):
    """A journal whose notes are separate objects. The job that most recently began or resumed owns the path."""

    def __init__(self, path: Url, overwrite: bool, resume: bool) -> None:
        super().__init__(path, overwrite, resume)
        self._token, self._count, self._has_begun = uuid.uuid4().hex.encode(), 0, False
        self._owner, self._moving = self._folder / "owner", self._folder / "moving"

    @property
    def _notes(self) -> Url:
        return self._folder / f"notes.{self.data.name}"

    def _acquire(self) -> None:
        """There is no lock to take. Write an empty object, to test for write access before any work is done."""
        try:
            self._check_folder()
            (probe := self._folder / "lock").write_bytes(b"")
            probe.unlink()
        except (OSError, require("obstore.exceptions", "cloud").BaseError) as error:
            raise SlicingError(
                f"Cannot write to {self.path}. Check that the bucket exists, and that the environment has its "
                "credentials, region and endpoint, as in AWS_ACCESS_KEY_ID, AWS_REGION and AWS_ENDPOINT_URL. The "
                f"store said: {str(error).partition('Debug source')[0].strip()}"
            ) from None

    def _is_taken(self) -> bool:
        """Whether the path is in use. Leftovers of an interrupted copy do not count; the next copy removes them."""
        return self.path.exists() and (self._is_array(self.path) or not self._moving.exists())

    def __exit__(self, *exception: object) -> None:
        """There is no lock to release. If a file has vanished, say whether another job has taken the path over."""
        if self._has_begun and isinstance(exception[1] if exception else None, FileNotFoundError):
            self._check_owner()

    def _check_owner(self) -> None:
        if not self._owner.is_file() or self._owner.read_bytes() != self._token:
            raise SlicingError(f"Another job has taken {self.path} over, so this one has stopped. Let that one finish.")

    def _take_over(self) -> None:
        self._owner.write_bytes(self._token)
        self._has_begun = True

    def _is_array(self, path: Where) -> bool:
        return any((path / name).is_file() for name in _METADATA)

    def _has_data(self) -> bool:
        return self._is_array(self.data)

    def _remove(self, path: Url) -> None:
        for objects in reversed(_in_turns(path)):
            path.delete(objects)
        path.unlink()

    def _text(self) -> bytes:
        return self._file.read_bytes() if self._file.is_file() else b""

    def _read(self) -> tuple[Any, list[bytes]]:
        header, lines = super()._read()
        notes = sorted(self._notes.objects(), key=str)
        self._count = len(notes)
        return header, [*in_parallel(Url.read_bytes, notes), *lines] if lines else lines

    def _drop_torn_line(self) -> None:
        """Objects are written atomically, so there is nothing to drop. A resume takes ownership of the path here."""
        self._take_over()

    def start(self, job: Mapping[str, Any], target: Target, labels: Any) -> None:
        super().start(job, target, labels)
        self._take_over()
        self._count = 0

    def _append(self, line: bytes) -> None:
        self._check_owner()
        (self._notes / f"{self._count:012d}").write_bytes(line)
        self._count += 1

    def _move_into_place(self, whole: Url) -> None:
        turns = _in_turns(whole)
        self._moving.write_bytes(b"")
        self._check_owner()
        self._remove(self.path)
        for objects in turns:
            whole.copy_to(self.path, objects)
            self._check_owner()  # A job that has taken over may have removed these objects again.
        whole.delete(turns[-1])  # Delete the source's metadata, so that it is gone as after a rename.

    def _clear(self) -> None:
        self._remove(self._owner)
        if self._is_array(self.path):
            self._moving.unlink()
        super()._clear()
        for notes in self._folder.glob("notes.*"):
            self._remove(notes)
