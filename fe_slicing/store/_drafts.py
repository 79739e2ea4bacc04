"""Drafts: blocks whose instance ids are unique only within the block. They wait in files to be renumbered."""

import io
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._ids import Table
from fe_slicing.merge.objects._runs import run_starts
from fe_slicing.store._urls import put

VERSION = 1
_TABLE = "table."


class Draft(NamedTuple):
    """A block's ids in row-major order, run-length encoded. A block in which no piece ran has an empty table."""

    shape: np.ndarray
    starts: np.ndarray
    ids: np.ndarray
    table: Table

    @classmethod
    def of(cls, values: np.ndarray, table: Table) -> "Draft":
        starts = run_starts(flat := values.ravel())
        return cls(np.array(values.shape), starts.astype(np.min_scalar_type(len(flat))), flat[starts], table)

    def cells(self, lookup: np.ndarray | None = None) -> np.ndarray:
        lengths: Any = np.diff(self.starts.astype(np.intp), append=self.shape.prod())
        return np.repeat(self.ids if lookup is None else lookup[self.ids], lengths).reshape(self.shape)


class Drafts:
    """One output's drafts, by the numbers of their blocks.

    Attributes:
        done: The numbers of the blocks whose drafts are known to be intact.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.done: set[int] = set()

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.npz"

    def _opened(self, number: int) -> io.BytesIO:
        return io.BytesIO(self._path(number).read_bytes())

    def find_earlier(self, count: int) -> int:
        """Look for an earlier run's drafts of blocks 0 to `count - 1`. Returns how many are damaged."""
        names = {entry.name for entry in self.folder.glob("*.npz")}
        found = [number for number in range(count) if self._path(number).name in names]
        self.done = set(filter(self._is_intact, found))
        return len(found) - len(self.done)

    def _is_intact(self, number: int) -> bool:
        try:
            with zipfile.ZipFile(self._opened(number)) as archive:
                if archive.testzip() is not None:
                    return False
            self.load(number)
        except SlicingError:
            raise
        except Exception:  # The errors of zipfile and NumPy for a corrupt file share no narrower base class.
            return False
        return True

    def save(self, number: int, draft: Draft) -> None:
        arrays: dict[str, Any] = {_TABLE + name: column for name, column in draft.table.items()}
        np.savez(file := io.BytesIO(), version=VERSION, shape=draft.shape, starts=draft.starts, ids=draft.ids, **arrays)
        put(self._path(number), file.getvalue())
        self.done.add(number)

    def load(self, number: int) -> Draft:
        with np.load(self._opened(number)) as file:
            if (version := int(file["version"])) != VERSION:
                raise SlicingError(
                    f"{self._path(number)} has version {version}, and this fe_slicing reads versions up to {VERSION}. "
                    "Upgrade it."
                )
            table = {name.removeprefix(_TABLE): file[name] for name in file if name.startswith(_TABLE)}
            return Draft(file["shape"], file["starts"], file["ids"], table)
