"""The checksums of the files that a run has written, so that it overwrites its own files and never another run's."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fe_slicing._files import replacing
from fe_slicing.config._codec import decode, encode
from fe_slicing.errors import SlicingError

FILE_NAME = "written_files.json"
_FORMAT, _VERSION = "fe_slicing written files", 1


def _keys(content: Path, *names: str) -> list[str]:
    with content.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return [f"{name} {checksum}" for name in names]


class Ledger:
    """The record of the files that one run has written. Only rank 0 uses it.

    Attributes:
        notes: For each file, by its name and checksum, a note from its writer, such as the value of a metric.
        is_complete: False after resuming from a checkpoint of version 1 or 2, which has no checksums.
        directory: A RestoreWizard's directory. The ledger keeps a copy of its notes there, so that a resumed run also
            knows the files that were written after the last checkpoint.
    """

    def __init__(self, notes: dict[str, list[Any]] | None = None, is_complete: bool = True) -> None:
        self.notes, self.is_complete = notes or {}, is_complete
        self.directory: Path | None = None
        self._latest: dict[Path, str] = {}

    def note_of(self, path: Path, name: str | None = None) -> list[Any] | None:
        """The file's note, or None if this run did not write it. `name` is its original name, if it was renamed."""
        if not path.is_file():
            return None
        own, other = _keys(path, path.name, name or path.name)
        return self.notes.get(own) or self.notes.get(other)

    def is_foreign(self, path: Path) -> bool:
        return path.exists() and self.note_of(path) is None

    def adopt(self, path: Path, note: Sequence[Any] = ()) -> None:
        """Count a file that the checkpoint names as this run's, if the checkpoint is too old to have checksums."""
        if not self.is_complete and self.is_foreign(path):
            [key] = _keys(path, path.name)
            self.notes[key] = list(note)

    @contextlib.contextmanager
    def writing(self, path: Path, note: Sequence[Any] = ()) -> Iterator[Path]:
        """Like `replacing`, but records the file before it gets its final name, in case the run is killed between."""
        with replacing(path) as partial:
            yield partial
            [key] = _keys(partial, path.name)
            self.notes[key] = list(note)
            self._write_copy()
        before, self._latest[path] = self._latest.get(path), key
        if before is not None and before not in self._latest.values():
            del self.notes[before]

    def keep_copy_in(self, directory: Path) -> None:
        """Keep a new run's notes in `directory`. Any notes already there are from a deleted checkpoint."""
        self.directory = directory
        if read_copy(directory) != self.notes:
            self._write_copy()

    def _write_copy(self) -> None:
        if self.directory is not None:
            with replacing(self.directory / FILE_NAME) as partial:
                partial.write_text(
                    json.dumps({"format": _FORMAT, "version": _VERSION, "files": encode(self.notes, str)})
                )


def read_copy(directory: Path) -> dict[str, list[Any]]:
    """The notes that were saved in `directory`.

    A missing or damaged copy counts as empty. That is safe: at worst, a few files are renamed instead of overwritten.
    """
    path = directory / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) == _VERSION:
            return dict(decode(document["files"], lambda tag, body: None))
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return {}
    raise SlicingError(f"{path} has format version {version}, and this fe_slicing reads {_VERSION}. Upgrade it.")
