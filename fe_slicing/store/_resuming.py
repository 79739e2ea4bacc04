"""A resume goes on with the same job, or refuses. Nothing here changes the earlier work."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing._files import back_in
from fe_slicing.backend._places import is_tensor_like
from fe_slicing.config._arguments import Key
from fe_slicing.config._traceable import arguments_of
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._keys import mask_keys
from fe_slicing.store._blocks import Blocks, Owned
from fe_slicing.store._budget import Budget, Sizes, in_words
from fe_slicing.store._checksums import Bounds, checksum
from fe_slicing.store._inputs import SAMPLE_PLACES, Extremes, Inspector, has_other_samples, named_leaves
from fe_slicing.store._journal import Journal
from fe_slicing.store._parts import Written
from fe_slicing.store._plans import changes, missing_arguments
from fe_slicing.store._repeating import first_changed
from fe_slicing.store._weights import Weights, replaced_weights

Probed = tuple[Owned, Mapping[Key, np.ndarray]]
_STATE = "changed by the model"
_START_AGAIN = "pass overwrite=True, without resume, to start again"


def _refusal(journal: Journal, cause: str, remedy: str = "Restore that") -> SlicingError:
    return SlicingError(f"Cannot resume {journal.path}, because {cause}. {remedy}, or {_START_AGAIN}.")


class Identity:
    """The arguments and the weights of a job, as a journal records them. Make it before the model's first call.

    Inputs that are noted box by box are left out. So is a mask, which counts by the pieces that it keeps.
    """

    def __init__(self, blocks: Blocks, inspector: Inspector) -> None:
        left_out = {*blocks.boxed_keys, *mask_keys(blocks.slicers)}
        self._inspector = inspector
        self._arguments = {f"input {key!r}": value for key, value in blocks.data.items() if key not in left_out}
        # A model can change a list or dict without arrays, as it would a log or a cache. It gets copies of the rest.
        self._before = {
            name: inspector.in_words(value)
            for name, value in self._arguments.items()
            if not any(map(is_tensor_like, nest.leaves(value)))
        }
        slicers = [arguments_of(level.slicer) for top in blocks.slicers for level in top.cutters()]
        self._weights = Weights([blocks.function.fn, slicers, self._arguments])

    def record(self) -> dict[str, Any]:
        now = {name: self._inspector.in_words(value) for name, value in self._arguments.items()}
        arguments = {name: text if self._before.get(name, text) == text else _STATE for name, text in now.items()}
        return {"arguments": arguments, "weights": self._weights.checksums()}


def check_plan(journal: Journal, record: Mapping[str, Any], plan: Mapping[str, str], blocks: Blocks) -> None:
    if steps := list(missing_arguments(record, blocks)):
        cause = "the job was begun with a setting that is not the default now"
        raise _refusal(journal, cause, f"To go on as it began, give {' and '.join(steps)}")
    if found := changes(record, plan, blocks):
        raise _refusal(journal, f"the plan differs: {'; '.join(found)}")


def resumed_sizes(journals: Mapping[Key, Journal], budget: Budget, memory: int) -> Sizes | None:
    """The size of the blocks that an unfinished job was begun with."""
    found = {tuple(own.record["block"]) for own in journals.values() if own.record is not None and not own.is_finished}
    if len(found) > 1:
        raise SlicingError(
            "Cannot resume: these outputs were begun by different jobs. Pass overwrite=True, without resume."
        )
    if not found:
        return None
    if (need := budget.need(sizes := found.pop())) > memory:
        raise SlicingError(
            f"The job keeps the blocks that it was begun with, which need {in_words(need)}. Resume it with at least "
            f"memory={in_words(need)!r}, or start again with overwrite=True and no resume.{budget.other_remedies}"
        )
    return sizes


def forget_damaged(journal: Journal, regions: Sequence[tuple[slice, ...]]) -> int:
    """Read back each block that the journal names, and keep only those that are intact. Returns how many are not."""
    array, noted = journal.format.open(journal.data), len(journal.done)

    def is_intact(region: tuple[slice, ...], expected: int | None) -> bool:
        try:
            found = checksum(np.asarray(array[region]))
        except (RuntimeError, ValueError):  # What Zarr's codecs raise for a chunk that was cut short.
            return False
        return journal.format.has_all_of(journal.data, region) if expected is None else found == expected

    journal.done = {n: crc for n, crc in journal.done.items() if is_intact(regions[n], crc)}
    return noted - len(journal.done)


class SameJob:
    """Checks that the finished work of each journal came from today's arguments and model.

    Args:
        everything: All the blocks of the job, in order.
        now: The "arguments" and "weights" that a new journal would record.
        probed: The part that has been computed already, with its results.
    """

    def __init__(
        self, blocks: Blocks, everything: Sequence[Owned], inspector: Inspector, now: Mapping[str, Any], probed: Probed
    ) -> None:
        self._blocks, self._everything, self._inspector, self._now = blocks, everything, inspector, now
        self._probed = probed[0]
        self._results = {probed[0]: probed[1]}
        self._verified: list[tuple[str, Any, Extremes]] = []

    def check(self, key: Key, journal: Journal, record: Mapping[str, Any]) -> None:
        extremes = {}
        if record["version"] == 2:
            self._check_samples(journal, record["samples"])
        elif record["version"] > 2:
            self._check_arguments(journal, record["arguments"])
            self._check_weights(journal, record["weights"])
            extremes = self._check_inputs(journal)
        self._check_results(key, journal, extremes)

    def _check_arguments(self, journal: Journal, then: Mapping[str, str]) -> None:
        now = self._now["arguments"]
        for name in (name for name in {**then, **now} if then.get(name) != now.get(name)):
            if then.get(name) != _STATE:
                raise _refusal(journal, f"the {name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}")

    def _check_weights(self, journal: Journal, then: Sequence[str]) -> None:
        if count := replaced_weights(then, self._now["weights"]):
            raise _refusal(
                journal,
                f"the model has other weights than when the job began, in {count} of {len(then)} tensors",
                "Load the same weights, and seed any layer that starts at random",
            )

    def _check_inputs(self, journal: Journal) -> dict[str, list[tuple[int, ...]]]:
        """Returns the cells at which each input has its extremes."""
        found, reads = {}, journal.reads()
        for name, _, leaf in named_leaves(self._blocks.data, self._blocks.boxed_keys):
            notes = [read[name] for read in reads if name in read]
            # The outputs of one job have mostly read the same.
            extremes = next((seen for *read, seen in self._verified if read == [name, notes]), None)
            if extremes is None:
                if changed := self._inspector.changed_box(leaf, notes, extremes := Extremes()):
                    raise _refusal(journal, f"the {name} holds other values than before, within {_index(changed)}")
                self._verified.append((name, notes, extremes))
            found[name] = extremes.cells
        return found

    def _check_samples(self, journal: Journal, samples: Mapping[str, Sequence[str]]) -> None:
        for name, _, leaf in named_leaves(self._blocks.data, self._blocks.cut_keys):
            if name in samples:
                corners = [self._blocks.cell_in(leaf, place) for place in SAMPLE_PLACES]
                with back_in(self._blocks.directory):
                    if has_other_samples(leaf, corners, samples[name]):
                        raise _refusal(journal, f"the {name} holds other values than before")

    def _check_results(self, key: Key, journal: Journal, extremes: Mapping[str, Sequence[tuple[int, ...]]]) -> None:
        written = Written(self._blocks, key, journal, self._everything)
        parts = written.telling_parts(self._probed, extremes)
        compute = functools.partial(self._computed, key, written, set())
        if parts and (part := first_changed(parts, written.stored, compute)) is not None:
            where = _index([[own.start, own.stop] for own in self._blocks.targets[key].region(part)])
            raise _refusal(
                journal,
                f"the cells {where}, which are already written, come out differently now, as with another model, "
                "finish or skip",
            )

    def _computed(self, key: Key, written: Written, asked: set[Owned], part: Owned) -> np.ndarray:
        """The outputs share one run of each part. Asking again runs the model again."""
        if part in asked or part not in self._results:
            self._results[part] = self._blocks.compute(part, self._blocks.read(part)).values
        asked.add(part)
        return written.comparable(self._results[part][key])


def _index(bounds: Bounds) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in bounds) + "]"
