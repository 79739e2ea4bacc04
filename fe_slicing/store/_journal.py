"""One output path and its job: the lock, the journal, and moving the result into place once it is whole.

Until then everything is in `<path>.partial/`: the data, the journal and the lock. The process may be killed at any
moment, so every step leaves a state that a later run can continue from.
"""

import contextlib
import json
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from fe_slicing._files import is_litter, sync_folder
from fe_slicing.errors import SlicingError
from fe_slicing.store._checksums import checksum
from fe_slicing.store._choosing import format_for
from fe_slicing.store._drafts import Drafts
from fe_slicing.store._formats import Index, Where
from fe_slicing.store._groups import folder_for
from fe_slicing.store._inputs import Read
from fe_slicing.store._targets import Target
from fe_slicing.store._urls import put
from fe_slicing.store._zarr import CHUNK_LOCK

FORMAT, VERSION = "fe_slicing store", 3
_DATA = r"data(\.[0-9a-f]{32})?"
_OURS = (
    rf"(notes\.)?{_DATA}|old|drafts|assembled.*|owner|moving|"
    rf"(\.partial\.)?(journal|intent)|lock|{re.escape(CHUNK_LOCK)}"
)
_WHOLE = b"whole"
_ENTRIES = {  # What the record of each version must have.
    1: {"plan": dict, "block": list},
    2: {"plan": dict, "block": list, "samples": dict},
    3: {"plan": dict, "block": list, "arguments": dict, "weights": list},
}


def _is_ours(folder: Where) -> bool:
    def holds_only(pattern: str, entries: Iterable[Path]) -> bool:
        return all(re.fullmatch(pattern, entry.name) or is_litter(entry) for entry in entries)

    is_array = holds_only(r"c|zarr\.json|.*\.partial", (folder / "data").glob("*"))
    return folder.is_dir() and holds_only(_OURS, folder.iterdir()) and is_array


def _placed(target: Target) -> dict[str, str]:
    """The record's "place" entry: a checksum of the result's world coordinates, if they are known."""
    return {"place": target.space.checksum()} if target.space is not None and target.space.is_known else {}


def named(job: Any) -> dict[str, str]:
    """The record's "job" entry, if the caller has named the job."""
    if not isinstance(job, str | None):
        raise TypeError(f"job must be a text that names the model and the data, but got {job!r}.")
    return {} if job is None else {"job": job}


def _bounds(region: Index) -> list[list[int]]:
    return [[int(part.start), int(part.stop)] for part in region]


def _line(note: Mapping[str, Any]) -> bytes:
    text = json.dumps(note, separators=(",", ":")).encode()
    return b"%08x %s" % (zlib.crc32(text), text)


def _notes_in(lines: Iterable[bytes]) -> dict[str, dict[str, Any]]:
    """The notes, by the text of their regions. Later lines add to earlier ones. Damaged lines are ignored."""
    notes: dict[str, dict[str, Any]] = {}
    for line in lines:
        crc, _, text = line.strip().partition(b" ")
        if text and crc == b"%08x" % zlib.crc32(text):
            note = json.loads(text)
            notes.setdefault(str(note["region"]), {}).update(note)
    return notes


class Journal:
    """The progress of one output path. Use it as a context manager, which holds the lock.

    Attributes:
        record: The description of the job that is being resumed, if there is one.
        done: After `divide`, the checksum of each written block, by the block's number. In a journal of version 1,
            which has no checksums, each is None.
        drafts: The blocks that wait to be renumbered.
        is_finished: Whether the resumed job's result is already in place.
    """

    def __init__(self, path: Where, overwrite: bool, resume: bool) -> None:
        self.format, self.path = format_for(path), path.resolve()
        self._overwrite, self._resume, self._work = overwrite, resume, self.format.work
        self._folder: Where = folder_for(self.path)
        self.data, self._old = self._folder / "data", self._folder / "old"
        self._file, self._intent = self._folder / "journal", self._folder / "intent"
        self.record: dict[str, Any] | None = None
        self.done: dict[int, int | None] = {}
        self.drafts = Drafts(self._folder / "drafts")
        self.is_finished = False
        self._lines: Sequence[bytes] = [b""]
        self._regions: Sequence[Index] = ()
        self._reads: dict[int, Read] = {}

    def __enter__(self) -> "Journal":
        self._acquire()
        try:
            self._find_earlier_job()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _check_folder(self) -> None:
        if self._folder.exists() and not _is_ours(self._folder):
            raise SlicingError(
                f"{self._folder} is needed for work in progress, but holds something else. Move it away."
            )

    def _acquire(self) -> None:
        self._check_folder()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._folder / "lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise SlicingError(
                f"Another job is writing to {self.path}. Wait for it to end, or choose another path."
            ) from None

    def _remove(self, path: Where) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def _has_data(self) -> bool:
        return self.data.exists()

    def _text(self) -> bytes:
        return self._file.read_bytes() if self._file.exists() else b""

    def _drop_torn_line(self) -> None:
        with self._file.open("r+b") as file:
            file.truncate(self._file.stat().st_size - len(self._lines[-1]))

    def __exit__(self, *exception: object) -> None:
        entries = list(self._folder.iterdir())
        self._lock.release()
        if all(entry.name == "lock" or is_litter(entry) for entry in entries):
            with contextlib.suppress(OSError):  # Another job may already be using the folder.
                for entry in entries:
                    self._remove(entry)
                self._folder.rmdir()

    def _find_earlier_job(self) -> None:
        if self._old.exists() and not self.path.exists():  # Killed between the two renames of `publish`.
            self._old.rename(self.path)
        self._refuse_other_contents()
        header, lines = self._read()
        has_job = self._file.exists() and (self._has_data() or (header is None and bool(self._arrays())))
        if self._resume and self._is_superseded(header, lines, has_job):
            return
        if has_job and self._resume:
            self._load_job(header, lines)
        elif has_job and not self._overwrite:
            raise SlicingError(
                f"{self._folder} holds an unfinished job. Pass resume=True to finish it, or overwrite=True to "
                "start again."
            )
        elif self._is_taken() and not self._overwrite:
            if not self._resume:
                raise SlicingError(f"{self.path} exists. Pass overwrite=True to replace it, or choose another path.")
            if (record := self.format.record(self.path)) is None:
                raise SlicingError(
                    f"{self.path} exists, and is not the result of a store. Pass overwrite=True to replace it."
                )
            self.record, self.is_finished = self._checked(record), True

    def _is_taken(self) -> bool:
        return self.path.exists()

    def _refuse_other_contents(self) -> None:
        if self._is_taken() and not self.format.holds_array(self.path):
            raise SlicingError(
                f"{self.path} exists, and is not just a {self.path.suffix or 'Zarr'} array, so it is never "
                "replaced. Choose another path."
            )

    def _arrays(self) -> list[Path]:
        return [path for path in self._folder.glob("data*") if self._work.holds_array(path)]

    def _is_superseded(self, header: Any, lines: Sequence[bytes], has_job: bool) -> bool:
        """Whether a later job began to overwrite the path, but left nothing to resume. A resume then starts afresh."""
        if self._intent.exists() or has_job:
            return self._intent.exists()
        has_lost_data = isinstance(header, dict) and "data" in header and _WHOLE not in lines
        return has_lost_data or bool(self._arrays())

    def _damaged(self, what: str) -> SlicingError:
        return SlicingError(
            f"The journal of {self.path} is damaged: {what}. Pass overwrite=True, without resume, to start again."
        )

    def _checked(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise self._damaged("it does not begin with the record of a job")
        if (version := record.get("version")) not in list(_ENTRIES):
            raise SlicingError(
                f"The journal of {self.path} has version {version}, and this fe_slicing reads versions up to "
                f"{VERSION}. Upgrade it."
            )
        for name, kind in _ENTRIES[version].items():
            if not isinstance(record.get(name), kind):
                raise self._damaged(f"it lacks the {name!r} that version {version} has")
        return record

    def _read(self) -> tuple[Any, list[bytes]]:
        """The header, or None, and the lines. The last line is empty, or was cut short by a crash."""
        first, *lines = self._text().split(b"\n")
        try:
            header = json.loads(first) if lines else None
        except ValueError:
            return None, lines
        if isinstance(header, dict) and re.fullmatch(_DATA, str(header.get("data"))):
            self.data = self._folder / header["data"]
        return header, lines

    def _load_job(self, header: Any, lines: Sequence[bytes]) -> None:
        record = {name: value for name, value in self._checked(header).items() if name != "data"}
        if not self._work.holds_array(self.data):
            raise self._damaged(f"its array, {self.data}, cannot be opened")
        if self._work.record(self.data) != record:
            raise self._damaged(f"it differs from the record in its array, {self.data}")
        self.record, self._lines = record, lines

    def opened(self) -> Any:
        """What has been written: the finished result, or the job's own array."""
        return self.format.open(self.path) if self.is_finished else self._work.open(self.data)

    def check_job(self, job: str | None) -> None:
        """If this job has a name, refuse an earlier job that has another."""
        if named(job) and self.record is not None and (then := self.record.get("job")) != job:
            raise SlicingError(
                f"Cannot resume {self.path}, because it was begun with job={then!r}, and now has job={job!r}. Give the "
                "same, or pass overwrite=True, without resume, to start again."
            )

    def check_place(self, target: Target) -> None:
        """Refuse to resume if the world coordinates have changed, for example because a file's header was corrected."""
        now = _placed(target).get("place")
        if self.record is not None and now is not None and self.record.get("place", now) != now:
            raise SlicingError(
                f"Cannot resume {self.path}, because the input has another affine, spacing, transform or CRS than "
                "before. Restore that, or pass overwrite=True, without resume, to start again."
            )

    @property
    def version(self) -> int:
        return VERSION if self.record is None else self.record["version"]

    def divide(self, regions: Sequence[Index]) -> int:
        """Take the regions of the job's blocks, and find out which are done. Returns how many blocks are damaged."""
        self._regions = regions
        if self.record is None or self.is_finished:
            return 0
        damaged = self.drafts.find_earlier(len(regions))
        if self.version < 3:
            pattern = rb"(\d+)()" if self.version == 1 else rb"(\d+) ([0-9a-f]{8})"
            found = filter(None, (re.fullmatch(pattern, line.strip()) for line in self._lines[:-1]))
            self.done = {
                int(own[1]): int(own[2], 16) if own[2] else None for own in found if int(own[1]) < len(regions)
            }
        else:
            by_region = _notes_in(self._lines[:-1])
            notes = {number: by_region.get(str(_bounds(region)), {}) for number, region in enumerate(regions)}
            self._reads = {number: note["read"] for number, note in notes.items() if "read" in note}
            self.done = {n: int(notes[n]["checksum"], 16) for n in self._reads if "checksum" in notes[n]}
            self.drafts.done &= self._reads.keys()
        return damaged + (self._forget_damaged() if self.done else 0)

    def _forget_damaged(self) -> int:
        """Read back each block in `done`, and keep only the intact ones. Returns how many are dropped."""
        array, noted = self._work.open(self.data), len(self.done)

        def is_intact(region: Index, expected: int | None) -> bool:
            try:
                found = checksum(np.asarray(array[region]))
            except (RuntimeError, ValueError):  # What Zarr's codecs raise for a chunk that was cut short.
                return False
            return self._work.has_all_of(self.data, region) if expected is None else found == expected

        self.done = {n: crc for n, crc in self.done.items() if is_intact(self._regions[n], crc)}
        return noted - len(self.done)

    def usable(self) -> Sequence[int]:
        """The numbers of the blocks that a resume would build on."""
        return range(len(self._regions)) if self.is_finished else sorted({*self.done, *self.drafts.done})

    def reads(self) -> dict[int, Read]:
        """The input checksums of each finished block, numbered by the block size in the record. Version 3 only."""
        if not self.is_finished:
            return {number: self._reads[number] for number in self.usable()}
        with contextlib.suppress(TypeError, ValueError):
            return dict(enumerate(json.loads(self.format.reads(self.path))))
        raise self._damaged("the result lacks the checksums of its inputs")

    def go_on(self) -> None:
        """Clear away what a crash left half written. Before this call, a resume has changed nothing."""
        self._drop_torn_line()
        self._work.remove_unreadable(self.data, [own for n, own in enumerate(self._regions) if n not in self.done])

    def declare(self) -> None:
        """Record the intent to replace an earlier result or journal, so that no resume takes it for this job's."""
        if self.record is None and (self.path.exists() or self._file.exists()):
            put(self._intent, b"")

    def start(self, job: Mapping[str, Any], target: Target, labels: Any) -> None:
        """Begin afresh. The journal is written last, so it never refers to data that does not exist."""
        self.format.check(self.path, target)
        record, block_shape = {"format": FORMAT, "version": VERSION, **job, **_placed(target)}, list(target.shape)
        for (axis, _, step, _), size in zip(target.tracks, job["block"], strict=True):
            block_shape[axis] = size * step
        self.record, self.done, self.drafts.done, self._reads = None, {}, set(), {}
        self.declare()
        self._clear()
        # Use a new name, so that a task of an earlier job that is still running cannot write into this job's data.
        self.data = self._folder / f"data.{uuid.uuid4().hex}"
        try:
            self._work.create(self.data, target, block_shape, record, labels)
            put(self._file, json.dumps({**record, "data": self.data.name}).encode() + b"\n")
        except Exception:
            self._clear()
            raise
        self._intent.unlink(missing_ok=True)
        self.record = record

    def _clear(self) -> None:
        others = self._folder / CHUNK_LOCK, *self._folder.glob("assembled*")
        for path in (self._file, self._old, self.drafts.folder, *others, *self._folder.glob("data*")):
            self._remove(path)

    def note_read(self, block: int, read: Read) -> None:
        """Note the checksums of a block's input pieces. This comes before the block counts as written or drafted."""
        if self.version > 2:
            self._reads[block] = read
            self._append(_line({"region": _bounds(self._regions[block]), "read": read}))

    def note(self, block: int, crc: int) -> None:
        """Note that a block is written. A journal of an older version keeps that version's format."""
        if self.version > 2:
            self._append(_line({"region": _bounds(self._regions[block]), "checksum": f"{crc:08x}"}))
        else:
            self._append(b"%d" % block if self.version == 1 else b"%d %08x" % (block, crc))

    def _append(self, line: bytes) -> None:
        with self._file.open("ab") as file:
            file.write(line + b"\n")

    def publish(self, target: Target, labels: Any) -> None:
        if not self.is_finished:
            self._refuse_other_contents()
            if self.version > 2:
                reads = [read for _, read in sorted(self._reads.items())]
                self._work.complete(self.data, json.dumps(reads, separators=(",", ":")), target, labels)
            self._work.seal(self.data)
            whole = self.format.assembled(self.data, target)
            self._append(_WHOLE)
            self._move_into_place(whole)
        self.format.announce(self.path)
        self._clear()

    def _move_into_place(self, whole: Where) -> None:
        new_folders = [folder for folder in self.path.parents if not folder.exists()]
        try:
            if self.path.is_dir():  # One rename cannot replace a directory.
                self.path.rename(self._old)
            self.format.make_way(self.path)
            whole.replace(self.path)
        except PermissionError as error:
            error.add_note(
                "fe_slicing: The result is whole, but could not take its name. On Windows, delete any array that "
                "still has the earlier result open. Then run again with resume=True."
            )
            raise
        # The journal is removed next, so the new name must be on the disk first.
        for folder in {self.path.parent, *(folder.parent for folder in new_folders)}:
            sync_folder(folder)
