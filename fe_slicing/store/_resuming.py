"""What a resume checks before it builds on an earlier run: the plan, the written blocks, the data and the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing, disagree
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.config._arguments import DefaultText, Key
from fe_slicing.config._traceable import arguments_of, defaults_of, describe
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._boxes import boxes_of
from fe_slicing.geometry._grid import grid_of
from fe_slicing.sources._chunks import read_box
from fe_slicing.sources._slabs import Slabs
from fe_slicing.store._blocks import Blocks, Owned
from fe_slicing.store._budget import Budget, Sizes, in_words
from fe_slicing.store._journal import Journal
from fe_slicing.store._labelled import labels_in_words
from fe_slicing.store._writers import checksum

_SAMPLE_PLACES = (0.2, 0.4, 0.5, 0.6, 0.8)
_MOST_BLOCKS_SEARCHED = 16
_RELABELLED = 0.05  # Of the foreground. Rounding on another device moves a few cells across a threshold or an argmax.


def _cut_leaves(blocks: Blocks, data: Mapping[Key, Any]) -> Iterator[tuple[str, Any]]:
    for key in blocks.cut_keys:
        value = data[key]
        yield from zip(nest.Structure(value).paths(f"input {key!r}"), nest.leaves(value), strict=True)


def plan_record(blocks: Blocks, labels: Mapping[Key, Any]) -> dict[str, str]:
    """All that decides which values go where, apart from the model and the data, as readable text."""
    record = {}
    for number, own in enumerate(level for top in blocks.slicers for level in top.cutters()):
        record[f"slicer {number}"] = own.name
        record.update({f"slicer {number}'s {name}": text for name, text in _arguments(own.slicer)})
    for number, level in enumerate(blocks.levels):  # A plugin's plan need not follow from its arguments.
        if sums := [boxes_of(plan).checksum() for plan in level.plans if grid_of(plan) is None]:
            record[f"the checksum of slicer {number}'s windows"] = f"{checksum(np.array(sums, '<u4')):08x}"
    if blocks.kept is not None:
        record["the checksum of the pieces that the mask keeps"] = f"{checksum(blocks.kept):08x}"
    for name, leaf in _cut_leaves(blocks, blocks.data):
        record[name] = "None" if leaf is None else f"{dtype_of(leaf)} of shape {shape_of(leaf)}"
    record.update(
        {f"output {key!r}": f"{target.dtype} of shape {target.shape}" for key, target in blocks.targets.items()}
    )
    record.update({f"the labels of output {key!r}": labels_in_words(own) for key, own in labels.items()})
    return record


def _arguments(slicer: Any) -> Iterator[tuple[str, str]]:
    """A default is marked, since a journal from before the class had that argument matches it."""
    defaults = defaults_of(slicer)
    for name, value in arguments_of(slicer).items():
        text = _stable(nest.map_leaves(_summed, value) if name == "unslice_mode" else value)
        yield name, DefaultText(text) if name in defaults and text == _stable(defaults[name]) else text


def _summed(weights: Any) -> Any:
    if not is_array(weights):
        return weights
    return f"weights of shape {shape_of(weights)} with checksum {checksum(np.array(to_number(weights), '<f4')):08x}"


def _stable(value: Any) -> str:
    """Text that is the same in every process, and for a list as for a tuple."""
    if callable(value):
        return "a function"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {_stable(item)}" for key, item in value.items())) + "}"
    if isinstance(value, np.ndarray | np.generic):
        return _stable(value.tolist())
    if isinstance(value, list | tuple | range | set):
        items = map(_stable, value)
        return "(" + ", ".join(sorted(items) if isinstance(value, set) else items) + ")"
    return repr(int(value)) if isinstance(value, float) and value.is_integer() else describe(value)


def input_samples(blocks: Blocks) -> dict[str, list[str]]:
    """The least, mean and greatest value of a few small boxes in each input. They are text, as JSON has no NaN."""
    found = {}
    for name, leaf in _cut_leaves(blocks, blocks.sources):
        if leaf is not None and dtypes.kind(dtype_of(leaf)) != "O" and 0 not in shape_of(leaf):
            boxes = [_small_box(blocks.cell_in(leaf, place), shape_of(leaf)) for place in _SAMPLE_PLACES]
            if isinstance(leaf, Slabs):
                page = np.zeros(len(boxes), int), np.array([[(own.start, own.stop) for own in box] for box in boxes])
                leaf.follow([page].__iter__, blocks.probing_bytes, blocks.function)
                leaf.hold(0, 0)
            found[name] = [f"{value:.9g}" for box in boxes for value in _summary(leaf, box)]
    return found


def _small_box(corner: Sequence[int], shape: Sequence[int]) -> list[range]:
    box = [range(length)[start:][:8] for start, length in zip(corner, shape, strict=True)]
    return [axis[:1] for axis in box[:-3]] + box[-3:]


def _summary(array: Any, box: Sequence[range]) -> tuple[float, float, float]:
    cells = np.real(to_number(read_box(array, box))).astype("float64")
    cells = cells[np.isfinite(cells)]
    return (cells.min(), cells.mean(), cells.max()) if cells.size else (np.nan,) * 3


def resumed_sizes(
    plan: Mapping[str, str], journals: Mapping[Key, Journal], budget: Budget, memory: int
) -> Sizes | None:
    """The size of the blocks that an unfinished job was begun with."""
    found = set()
    for key, journal in journals.items():
        if journal.record is None:
            continue
        then, now = journal.record["plan"], {**plan, "this output": repr(key)}
        if changes := [
            f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
            for name in {**then, **now}
            if then.get(name) != now.get(name) and (name in then or not isinstance(now[name], DefaultText))
        ]:
            raise SlicingError(
                f"Cannot resume {journal.path}, because the plan differs: {'; '.join(changes)}. Restore that, or pass "
                "overwrite=True, without resume, to start again."
            )
        if not journal.is_finished:
            found.add(tuple(journal.record["block"]))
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
            found = checksum(array[region])
        except (RuntimeError, ValueError):  # What Zarr's codecs raise for a chunk that was cut short.
            return False
        return journal.format.has_all_of(journal.data, region) if expected is None else found == expected

    journal.done = {n: crc for n, crc in journal.done.items() if n < len(regions) and is_intact(regions[n], crc)}
    journal.format.remove_unreadable(
        journal.data, [region for n, region in enumerate(regions) if n not in journal.done]
    )
    return noted - len(journal.done)


def warn_of_changes(
    blocks: Blocks,
    key: Key,
    journal: Journal,
    samples: Mapping[str, Sequence[str]],
    probed: tuple[Owned, Mapping[Key, np.ndarray]],
) -> None:
    """Warn if the written blocks seem to come from other data, or from another model. Version 1 has no samples."""
    record = journal.record
    if record is None or "samples" not in record:
        return
    then = record["samples"]
    changed = [name for name in samples if name in then and _are_other_samples(then[name], samples[name])]
    if changed:
        cause = f"the {changed[0]} holds other values than when the job began"
    elif _is_another_result(blocks, key, journal, blocks.divided(record["block"]), probed):
        cause = "a part that is already written comes out differently now, as with another model or other arguments"
    else:
        return
    effect = "The earlier result is returned" if journal.is_finished else "The result will be a mix of both"
    warn(
        blocks.function,
        ("resumed", journal.path, cause),
        f"Resuming {journal.path}: {cause}. {effect}. Pass overwrite=True, without resume, to start again.",
    )


def _are_other_samples(then: Sequence[str], now: Sequence[str]) -> bool:
    a, b = np.array(then, float), np.array(now, float)
    return disagree(a, b) or not np.allclose(a, b, 2e-3, 1e-4 * np.abs(np.nan_to_num(a)).max(), equal_nan=True)


def _is_another_result(
    blocks: Blocks, key: Key, journal: Journal, everything: Sequence[Owned], probed: tuple[Owned, Mapping[Key, Any]]
) -> bool:
    """The probe serves if it is written and varied. On a blank corner all models agree, so one more block is run."""
    array, target = journal.format.open(journal.path if journal.is_finished else journal.data), blocks.targets[key]
    numbers = journal.drafts.done or journal.done
    done = {n: owned for n, owned in enumerate(everything) if journal.is_finished or n in numbers}

    def comparable(values: np.ndarray) -> np.ndarray:
        """Ids depend on the other blocks, but where they are 0 does not."""
        return (values != 0).astype(np.uint8) if key in blocks.renumbered else values

    def stored(number: int, part: Owned) -> np.ndarray:
        if number not in journal.drafts.done:
            return comparable(array[target.region(part)])
        pairs = zip(target.region(part), target.region(done[number]), strict=True)
        inside = tuple(slice(own.start - block.start, own.stop - block.start) for own, block in pairs)
        return comparable(journal.drafts.load(number).cells()[inside])

    first, results = probed
    for number, owned in done.items():
        if all(part.start in own for part, own in zip(first, owned, strict=True)):
            if _differ(then := stored(number, first), comparable(results[key])):
                return True
            if _foreground(then) > then.size / 4:
                return False
    searched = list(done.items())[:: -(-len(done) // _MOST_BLOCKS_SEARCHED)]
    middles = ((n, blocks.smallest_around(part[len(part) // 2] for part in owned)) for n, owned in searched)
    number, busiest = max(middles, key=lambda pair: _foreground(stored(*pair)))
    return _differ(stored(number, busiest), comparable(blocks.compute(busiest, blocks.read(busiest)).values[key]))


def _foreground(values: np.ndarray) -> int:
    """How many values differ from the commonest."""
    if not values.size:
        return 0
    distinct, counts = np.unique(values, return_counts=True)
    return int(differing(values, np.full_like(values, distinct[counts.argmax()])).sum())


def _differ(then: np.ndarray, now: np.ndarray) -> bool:
    allowed = _RELABELLED * max(_foreground(then), _foreground(now))
    return disagree(then, now, allowed / max(1, then.size))
