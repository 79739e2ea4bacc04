"""CSVLogger."""

import csv
import os
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._earlier import rename_earlier
from fe_slicing.estimator._limits import file_name, folder
from fe_slicing.estimator._system import loggable
from fe_slicing.estimator._trace import Data, Trace, without_ds_id
from fe_slicing.network._ops import Names

_FIXED = ("mode", "step", "epoch")


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe in front keeps it text."""
    is_formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r\n"))
    return f"'{value}" if is_formula else str(value)


@with_state("_rows")
class CSVLogger(Trace):
    """Writes a row at the end of each mode of each epoch. Rows of an earlier run in the same file are kept.

    A resumed run goes back to the rows of its checkpoint. If another run has written to the file since, that file is
    kept, with `_earlier_<n>` added to its name.

    Args:
        filename: The file. It is replaced as a whole each time, so it is never left half written.
        monitor_names: The keys to write; by default all that are logged.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "log.csv")
        ...     pipeline = fs.Pipeline(fs.NumpyDataset({"x": np.arange(4)}), batch_size=2)
        ...     fs.Estimator(pipeline, fs.Network([]), 1, traces=fs.CSVLogger(file, "x"), log_steps=None).fit()
        ...     print(file.read_text())
        mode,step,epoch,x
        train,2,1,1.5
        <BLANKLINE>
    """

    _runs_last = 1
    _reads_every_batch = False

    def __init__(self, filename: str | os.PathLike[str], monitor_names: Names = None) -> None:
        super().__init__(monitor_names)
        self._path = local_path(file_name(os.fspath(filename), "filename"))
        folder(self._path.parent, "filename")
        if self._path.is_dir():
            raise SlicingError(f"filename is the folder {self._path}. Name a file, such as 'log.csv'.")
        self._rows: list[dict[str, str]] = []
        self._found: list[dict[str, str]] = []  # The rows that the file had when this run began.

    def on_begin(self, data: Data) -> None:
        self._rows = []
        if not self.system.rank and self._path.exists():
            with self._path.open(newline="", encoding="utf-8", errors="replace") as file:
                reader = csv.DictReader(file, restval="")
                if reader.fieldnames and tuple(reader.fieldnames[:3]) != _FIXED:
                    raise SlicingError(
                        f"CSVLogger: {self._path} holds something other than a log. Choose another file."
                    )
                # csv writes fields of any length, but limits those it reads. The limit is global, so restore it.
                limit = csv.field_size_limit(2**31 - 1)
                try:
                    self._rows = list(reader)
                finally:
                    csv.field_size_limit(limit)
        self._found = list(self._rows)

    def _after_begin(self) -> None:
        if self._filled(self._found) == self._filled(self._rows)[: len(self._found)]:
            self._found = []  # The rows to be written include those in the file, so overwriting it loses nothing.
        elif not self.system.rank:
            self.system._ledger.adopt(self._path)

    @staticmethod
    def _filled(rows: list[dict[str, str]]) -> list[dict[str, str]]:
        return [{key: cell for key, cell in row.items() if cell} for row in rows]

    def on_epoch_end(self, data: Data) -> None:
        if self.system.rank:
            return
        chosen = {key: data[key] for key in data if key in self.inputs or without_ds_id(key) in self.inputs}
        values = {key: loggable(value) for key, value in (chosen if self.inputs else data.read_logs()).items()}
        fixed = dict(zip(_FIXED, (self.system.mode, self.system.global_step, self.system.epoch_idx), strict=True))
        self._rows.append({_cell(key): _cell(value) for key, value in {**fixed, **values, **fixed}.items()})
        ledger = self.system._ledger
        if self._found and ledger.is_foreign(self._path):
            rename_earlier(self._path.with_suffix(""), [self._path.suffix])
        self._found = []
        with ledger.writing(self._path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in self._rows for key in row)))
            writer.writeheader()
            writer.writerows(self._rows)
