"""Recording a job in its journals, and checking that a resume goes on with the same job.

A refused resume leaves the earlier work as it was.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import is_tensor_like, read
from fe_slicing.config._traceable import arguments_of
from fe_slicing.engine._auto import logger
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._keys import mask_keys
from fe_slicing.sources._locations import Computed
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._budget import Sizes
from fe_slicing.store._inputs import Inspector, PieceChecksums, has_other_samples, named_leaves
from fe_slicing.store._journal import Journal, named
from fe_slicing.store._labelled import check_storable
from fe_slicing.store._plans import changes, missing_arguments, plan_record
from fe_slicing.store._recomputing import Cell, EarlierOutput, Recomputed
from fe_slicing.store._targets import Name
from fe_slicing.store._weights import Weights, replaced_weights

_STATE = "changed by the model"
_START_AGAIN = "pass overwrite=True, without resume, to start again"


def _refusal(journal: Journal, cause: str, remedy: str = "Restore that") -> SlicingError:
    return SlicingError(f"Cannot resume {journal.path}, because {cause}. {remedy}, or {_START_AGAIN}.")


def resumed_sizes(journals: Mapping[Name, Journal]) -> Sizes | None:
    """The size of the blocks that an unfinished job was begun with."""
    found = {tuple(own.record["block"]) for own in journals.values() if own.record is not None and not own.is_finished}
    if len(found) > 1:
        raise SlicingError(
            "Cannot resume: these outputs were begun by different jobs. Pass overwrite=True, without resume."
        )
    return next(iter(found), None)


class Recorder:
    """Describes a job's plan, arguments and weights, and compares the description with an earlier job's.

    Make it before the model's first call. After that call, use `check_plans` and then `open_journals`.

    Attributes:
        sums: The checksums of the input pieces, which `blocks` fills in as it reads them.
    """

    def __init__(self, blocks: Blocks, journals: Mapping[Name, Journal], memory: int, job: str | None) -> None:
        self._job = job
        self._blocks, self._journals, self._inspector = blocks, journals, Inspector(memory, blocks.function)
        blocks.on_read = self.sums = PieceChecksums(blocks.job)
        # Cut inputs are recorded piece by piece, and a mask by the pieces that it keeps.
        left_out = {*self.sums.keys, *mask_keys(blocks.job.slicers)}
        self._arguments = {f"input {key!r}": value for key, value in blocks.job.data.items() if key not in left_out}
        # Describe arguments without arrays now, since the model may change them, as it would a log or a cache.
        # Arguments with arrays reach the model as copies.
        self._before = {
            name: self._inspector.in_words(value)
            for name, value in self._arguments.items()
            if not any(map(is_tensor_like, nest.leaves(value)))
        }
        slicers = [arguments_of(level.slicer) for top in blocks.job.slicers for level in top.cutters]
        self._weights = Weights([blocks.function.fn, slicers, self._arguments])
        self._plans: dict[Name, dict[str, str]] = {}
        self._recomputed: Recomputed = {}
        self._extremes: dict[str, list[Cell]] = {}  # Caches `_check_inputs` for each journal's checksums.

    def check_plans(self, labels: Mapping[Name, Any]) -> None:
        """Refuse labels that cannot be stored, and an earlier job with another plan."""
        shared = plan_record(self._blocks, labels)
        for name, journal in self._journals.items():
            self._plans[name] = {**shared, "this output": repr(name)}
            if name in labels and journal.path.suffix != ".npy":
                check_storable(name, labels[name])
            if journal.record is None:
                continue
            if steps := list(missing_arguments(journal.record, self._blocks)):
                cause = "the job was begun with a setting that is not the default now"
                raise _refusal(journal, cause, f"To go on as it began, give {' and '.join(steps)}")
            if found := changes(journal.record, self._plans[name], self._blocks):
                raise _refusal(journal, f"the plan differs: {'; '.join(found)}")
            journal.check_place(self._blocks.targets[name])

    def open_journals(self, sizes: Sizes, labels: Mapping[Name, Any]) -> None:
        """Refuse blocks that another job wrote. Then make each unfinished journal ready for blocks of these sizes."""
        texts = {name: self._inspector.in_words(value) for name, value in self._arguments.items()}
        arguments = {name: text if self._before.get(name, text) == text else _STATE for name, text in texts.items()}
        now = {"block": list(sizes), "arguments": arguments, "weights": self._weights.checksums(), **named(self._job)}
        everything, damaged = self._blocks.divided(sizes), {}
        for name, journal in self._journals.items():
            damaged[name] = journal.divide(list(map(self._blocks.targets[name].region, everything)))
            if journal.record is not None and journal.usable():
                self._check_same_job(name, journal, journal.record, now)
        for name, journal in self._journals.items():
            if damaged[name]:
                logger.warning("%d blocks of %s were damaged, and will be done again.", damaged[name], journal.path)
            if journal.is_finished:
                continue
            if journal.usable():
                journal.go_on()
            else:
                journal.start({"plan": self._plans[name], **now}, self._blocks.targets[name], labels.get(name))

    def _check_same_job(self, name: Name, journal: Journal, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        extremes = []
        if then["version"] < 3 and self._blocks.job.nodata is not None:
            self._check_no_holes(journal, then["block"])
        if then["version"] == 2:
            for title, _, leaf in named_leaves(self._blocks.job.data, self._blocks.cut_keys):
                if title in then["samples"] and has_other_samples(self._blocks.job, leaf, then["samples"][title]):
                    raise _refusal(journal, f"the {title} holds other values than before")
        elif then["version"] > 2:
            _check_arguments(journal, then["arguments"], now["arguments"])
            if count := replaced_weights(then["weights"], now["weights"]):
                total = len(then["weights"])
                cause = f"the model has other weights than when the job began, in {count} of {total} tensors"
                raise _refusal(journal, cause, "Load the same weights, and seed any layer that starts at random")
            inputs = nest.leaves([self._blocks.job.data[key] for key in self.sums.keys])
            if self._job is not None and all(isinstance(x, Computed) and x.runs_model for x in inputs):
                return
            noted = then["block"], journal.reads()
            if repr(noted) not in self._extremes:  # The outputs of one job have usually read the same pieces.
                self._extremes[repr(noted)] = self._check_inputs(name, journal, *noted)
            extremes = self._extremes[repr(noted)]
        if self._job is not None:
            return
        part = EarlierOutput(self._blocks, name, journal, now["block"], self._recomputed).changed_part(extremes)
        if part is not None:
            raise _refusal(
                journal,
                f"the cells {_index(self._blocks.targets[name].region(part))}, which are already written, come out "
                "differently now, as with another model, finish or skip",
            )

    def _check_no_holes(self, journal: Journal, sizes: Sizes) -> None:
        """Refuse finished blocks that read nodata cells. Before journal version 3, such cells were treated as data."""
        blocks, everything = self._blocks, self._blocks.divided(sizes)
        with contextlib.closing(blocks.pieces(blocks.needed_by([everything[n] for n in journal.usable()]))) as pieces:
            if any(piece.holes and piece.holes.bits is not None for piece in pieces):
                raise _refusal(journal, "its finished work took cells with no data for data", "Keep it as it is")

    def _check_inputs(self, name: Name, journal: Journal, sizes: Sizes, reads: Mapping[int, Any]) -> list[Cell]:
        """Read the finished blocks' pieces again. Returns the cells at which each input is greatest and least."""
        blocks, sums = self._blocks, self.sums
        everything, best = blocks.divided(sizes), dict[tuple[int, Any], tuple[Any, int]]()
        with contextlib.closing(blocks.pieces(blocks.needed_by([everything[number] for number in reads]))) as pieces:
            for index, piece, *_ in pieces:
                for number, values in enumerate(sums.arrays_in(piece)):
                    for extreme in (np.fmax, np.fmin) if values.size and values.dtype.kind in "biuf" else ():
                        value, (earlier, _) = extreme.reduce(values, None), best.get((number, extreme), (np.nan, 0))
                        if value == value and extreme(value, earlier) != earlier:
                            best[number, extreme] = value, index
        for number, noted in reads.items():
            now = sums.of(blocks.block(everything[number]).indices)
            for changed in (own for own in now if now[own] != noted.get(own)):
                where = _index(blocks.targets[name].region(everything[number]))
                raise _refusal(journal, f"the {changed} holds other values than before, for the result's cells {where}")
        arrays = [(key, leaf) for _, key, leaf in named_leaves(blocks.job.data, sums.keys) if leaf is not None]
        return [self._cell_with(*arrays[number], *found) for (number, _), found in best.items()]

    def _cell_with(self, key: Any, array: Any, value: Any, index: int) -> Cell:
        """The first cell of piece `index` that has this value."""
        plan = self._blocks.job.cut_by[key].plan
        piece = plan.piece(index)
        window = tuple(part if at in piece.axes else slice(None) for at, part in enumerate(piece.window))
        places: Any = np.argwhere(to_number(read(array, window)) == value) if len(array.shape) == len(window) else ()
        return plan, {at: window[at].start + (int(places[0][at]) if len(places) else 0) for at in piece.axes}


def _check_arguments(journal: Journal, then: Mapping[str, str], now: Mapping[str, str]) -> None:
    for name in {**then, **now}:
        if then.get(name) not in (now.get(name), _STATE):
            raise _refusal(journal, f"the {name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}")


def _index(region: Sequence[slice]) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in region) + "]"
