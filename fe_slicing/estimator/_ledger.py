"""The files that a run has written, known by their checksums, so that it replaces its own and no other run's."""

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
    """Only rank 0 uses it.

    Attributes:
        notes: By a file's name and checksum, what its writer noted about it.
        is_complete: False after resuming from a checkpoint of version 1 or 2, which has no checksums.
        directory: That of a RestoreWizard. A copy there covers the files that are newer than the last checkpoint.
    """

    def __init__(self, notes: dict[str, list[Any]] | None = None, is_complete: bool = True) -> None:
        self.notes, self.is_complete = notes or {}, is_complete
        self.directory: Path | None = None
        self._latest: dict[Path, str] = {}

    def note_of(self, path: Path, name: str | None = None) -> list[Any] | None:
        """None unless this run wrote the file. `name` is another name that it may have had then."""
        if not path.is_file():
            return None
        own, other = _keys(path, path.name, name or path.name)
        return self.notes.get(own) or self.notes.get(other)

    def is_foreign(self, path: Path) -> bool:
        return path.exists() and self.note_of(path) is None

    def adopt(self, path: Path, note: Sequence[Any] = ()) -> None:
        """Where the checkpoint has no checksums, count a file that it names as this run's."""
        if not self.is_complete and self.is_foreign(path):
            [key] = _keys(path, path.name)
            self.notes[key] = list(note)

    @contextlib.contextmanager
    def writing(self, path: Path, note: Sequence[Any] = ()) -> Iterator[Path]:
        """Like `replacing`. The file is recorded before it is published, so a kill never leaves it unknown."""
        with replacing(path) as partial:
            yield partial
            [key] = _keys(partial, path.name)
            self.notes[key] = list(note)
            self._write_copy()
        before, self._latest[path] = self._latest.get(path), key
        if before is not None and before not in self._latest.values():
            del self.notes[before]

    def keep_copy_in(self, directory: Path) -> None:
        """For a new run. A copy that is there already belongs to a checkpoint that has been deleted."""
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
    """A copy that is missing or damaged counts as empty. A few files are then kept that could have been replaced."""
    path = directory / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) == _VERSION:
            return dict(decode(document["files"], lambda tag, body: None))
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return {}
    raise SlicingError(f"{path} has format version {version}, and this fe_slicing reads {_VERSION}. Upgrade it.")
