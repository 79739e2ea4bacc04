"""The sink of `store`: it writes each finished block, and notes it in the journals."""

import contextlib
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.engine._mergers import Mergers
from fe_slicing.engine._sinks import Block
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.store._arrays import ArrayWriter, Rounding, check_rounding
from fe_slicing.store._blocks import Blocks, Results
from fe_slicing.store._budget import Sizes
from fe_slicing.store._checksums import checksum
from fe_slicing.store._drafts import Draft, Drafts
from fe_slicing.store._inputs import PieceChecksums, Read
from fe_slicing.store._journal import Journal
from fe_slicing.store._targets import Name, Owned


class FileWriter:
    """Writes to the unfinished file of a journal. Unlike the journal, it can be sent to a worker."""

    def __init__(self, journal: Journal) -> None:
        self.format, self.data, self.is_mapped = journal.format.work, journal.data, journal.format.work.is_mapped

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        self.format.write(self.data, index, values)


class Report(NamedTuple):
    """The outcome of writing one block. A worker sends it back to the sink.

    Attributes:
        checksums: The checksum of each output that went to a file.
        drafts: The outputs whose ids are still to be renumbered.
        unwritten: The outputs that only the calling process may write.
        roundings: The precision that each output lost in an array of narrower floats.
        read: The checksums of the block's input pieces.
    """

    checksums: dict[Name, int]
    drafts: dict[Name, Draft]
    unwritten: dict[Name, np.ndarray]
    roundings: dict[Name, Rounding]
    read: Read


@dataclass(frozen=True)
class Work:
    """The part of the sink that can be sent to a worker: all that is needed to compute and write any block.

    An output in `drafted` is returned in the report as a draft. An output whose writer is None is returned unwritten.
    """

    blocks: Blocks
    writers: Mapping[Name, Any]
    drafted: Collection[Name]
    sums: PieceChecksums | None

    def write(self, owned: Owned, results: Results) -> Report:
        report = Report({}, {}, {}, {}, {} if self.sums is None else self.sums.of(self.blocks.block(owned).indices))
        for name, writer in self.writers.items():
            if name in self.drafted:
                report.drafts[name] = Draft.of(results.values[name], results.tables.pop(name, {}))
            elif writer is None:
                report.unwritten[name] = results.values[name]
            else:
                self.write_output(name, owned, results.values[name], report)
        return report

    def write_output(self, name: Name, owned: Owned, values: np.ndarray, report: Report) -> None:
        writer, index = self.writers[name], self.blocks.targets[name].region(owned)
        if values.size and (rounding := writer.write(index, values)) is not None:
            report.roundings[name] = rounding
        if isinstance(writer, FileWriter):
            report.checksums[name] = checksum(values)


class FileSink:
    """Writes blocks as they are finished. Blocks of instance ids wait as drafts, until `finish` renumbers them.

    Args:
        blocks: The job.
        sizes: How many pieces a block owns along each split.
        journals: The journal of each output that goes to a path, ready for more blocks.
        arrays: The writer of each output that goes to an array of the caller's.
        sums: The checksums of the input pieces, if there is a journal to note them in.
        stack: It closes the progress bar, and removes temporary drafts.

    Attributes:
        missing: The blocks that some output still lacks.
    """

    def __init__(
        self,
        blocks: Blocks,
        sizes: Sizes,
        journals: Mapping[Name, Journal],
        arrays: Mapping[Name, ArrayWriter],
        sums: PieceChecksums | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._blocks, self._numbers = blocks, {owned: number for number, owned in enumerate(blocks.divided(sizes))}
        self._journals = {name: journal for name, journal in journals.items() if not journal.is_finished}
        writers = {**arrays, **{name: FileWriter(journal) for name, journal in self._journals.items()}}
        self._drafts: dict[Name, Drafts] = {}
        for name in (name for name in writers if blocks.targets[name].renumbers and len(self._numbers) > 1):
            folder = None if name in journals else Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._drafts[name] = journals[name].drafts if folder is None else Drafts(folder)
        self.work, self._roundings = Work(blocks, writers, list(self._drafts), sums), dict[Name, list[Rounding]]()
        done = [own.done if (own := self._drafts.get(name) or journals.get(name)) else () for name in writers]
        self.missing = [owned for owned, number in self._numbers.items() if any(number not in own for own in done)]
        self._done = len(self._numbers) - len(self.missing)
        bar = progress_bar(len(self._numbers), "block", blocks.function.progress, initial=self._done)
        self._show = stack.enter_context(bar)

    def write(self, block: Block, values: dict[Key, Any], mergers: Mergers) -> None:
        self.note(block.name, self.work.write(block.name, self._blocks.results(block, values, mergers)))

    def note(self, owned: Owned, report: Report) -> None:
        """Write what a worker could not, and enter the block in the journals."""
        number = self._numbers[owned]
        for name, values in report.unwritten.items():
            self.work.write_output(name, owned, values, report)
        for journal in self._journals.values():
            journal.note_read(number, report.read)
        for name, draft in report.drafts.items():
            self._drafts[name].save(number, draft)
        for name, crc in report.checksums.items():
            self._journals[name].note(number, crc)
        for name, rounding in report.roundings.items():
            self._roundings.setdefault(name, []).append(rounding)
        self._done += 1
        self._show(self._done)

    def finish(self) -> None:
        """After the last block, check the rounding in narrow arrays, and write the drafts with their final ids."""
        for name, roundings in self._roundings.items():
            check_rounding(name, roundings)
        for name, drafts in self._drafts.items():
            journal, target = self._journals.get(name), self._blocks.targets[name]
            lookups = self._blocks.lookups(name, [drafts.load(number).table for number in self._numbers.values()])
            with progress_bar(len(lookups), "block", self._blocks.function.progress) as show:
                for (owned, number), lookup in zip(self._numbers.items(), lookups, strict=True):
                    values = drafts.load(number).cells(lookup)
                    crc = 0 if journal is None else checksum(values)
                    # Keep an earlier run's block only if its ids are the same. One new draft may shift them all.
                    if journal is None or journal.done.get(number) != crc:
                        self.work.writers[name].write(target.region(owned), values)
                        if journal is not None:
                            journal.note(number, crc)
                    show(number + 1)
