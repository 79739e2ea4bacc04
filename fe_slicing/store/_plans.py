"""The plan of a job as text, and whether an earlier job's plan gives the same result."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.config._traceable import arguments_of, defaults_of, describe
from fe_slicing.geometry._boxes import boxes_of, may_overlap
from fe_slicing.geometry._footprints import footprints
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._plan import Plan, input_shape, plans_by_level
from fe_slicing.geometry._windows import CentredAxis, WindowAxis
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._checksums import checksum
from fe_slicing.store._inputs import named_leaves
from fe_slicing.store._labelled import labels_in_words
from fe_slicing.store._targets import Name, path_of

# For these arguments, None means the same as the value given here.
_MEANINGS_OF_NONE = {"pad_mode": "'cover'", "threshold": "0.5"}


def _levels(blocks: Blocks) -> dict[str, KeyedSlicer]:
    return {f"slicer {n}": own for n, own in enumerate(level for top in blocks.job.slicers for level in top.cutters)}


def plan_record(blocks: Blocks, labels: Mapping[Name, Any]) -> dict[str, str]:
    """Everything that determines the result, apart from the model and the data's values, as readable text."""
    record = {}
    for title, level in _levels(blocks).items():
        record[title] = level.name
        record.update({f"{title}'s {name}": _text(name, value) for name, value in arguments_of(level.slicer).items()})
    for number, own in enumerate(blocks.levels):  # A plugin's windows may change even if its arguments do not.
        if sums := [boxes_of(plan).checksum() for plan in own.plans if grid_of(plan) is None]:
            record[f"the checksum of slicer {number}'s windows"] = f"{checksum(np.array(sums, '<u4')):08x}"
    for keyed in (keyed for cutter in blocks.job.cutters for keyed in cutter.reorderers):
        record[f"the axis of {keyed.name} for the keys {list(keyed.merges)}"] = str(keyed.declared.axis)
    if blocks.job.kept is not None:
        record["the checksum of the pieces that the mask keeps"] = f"{checksum(blocks.job.kept):08x}"
    for name, _, leaf in named_leaves(blocks.job.data, blocks.cut_keys):
        record[name] = "None" if leaf is None else f"{dtype_of(leaf)} of shape {tuple(map(int, shape_of(leaf)))}"
    for key, marked in blocks.job.nodata.keys.items() if blocks.job.nodata else ():
        record[f"the nodata of input {key!r}"] = _stable(marked.values)
    record.update({f"output {key!r}": f"{own.dtype} of shape {own.shape}" for key, own in blocks.targets.items()})
    record.update({f"the labels of output {key!r}": labels_in_words(own) for key, own in labels.items()})
    return record


def _text(name: str, value: Any) -> str:
    return _stable(nest.map_leaves(_summed, value) if name == "unslice_mode" else value)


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


def changes(record: Mapping[str, Any], now: Mapping[str, str], blocks: Blocks) -> list[str]:
    """How the plan differs from the one in an earlier job's record, in ways that can change the result."""
    then = record["plan"]
    harmless = {name for name in now if name.startswith("the nodata of") and record["version"] < 3}
    for title, level in _levels(blocks).items():
        arguments, defaults = arguments_of(level.slicer), defaults_of(level.slicer)
        for name in arguments:
            entry, text = f"{title}'s {name}", _text(name, arguments[name])
            if entry not in then:  # The class did not have that argument yet.
                is_same = name in defaults and text == _stable(defaults[name])
            else:
                is_same = _means_the_same(record, title, name, level, blocks)
            harmless |= {entry} if is_same else set()
    return [
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name) and name not in harmless
    ]


def _means_the_same(record: Mapping[str, Any], title: str, name: str, level: KeyedSlicer, blocks: Blocks) -> bool:
    """Whether an argument's old and new values have the same effect. `missing_arguments` checks unset arguments."""
    then, value = record["plan"][f"{title}'s {name}"], arguments_of(level.slicer)[name]
    if name == "unslice_mode" and then == "None":
        return _text(name, value) == "'avg'" and not any(map(dtypes.is_exact, blocks.model_dtypes.values()))
    if name == "unslice_mode" and isinstance(value, Mapping):
        own = {key: mode for key, mode in value.items() if f"{key!r}: " in then or _text(name, mode) != "'avg'"}
        return record["version"] < 3 and _text(name, own or "avg") == then
    if name == "unslice_mode":
        return value is None and then == "'avg'"
    if name == "pad_mode" and record["version"] < 3 and (then, value) == ("'spread'", "spread_end"):
        return True
    # Compare inputs only. In older jobs, `pad_val` also gave an output's fill value.
    if name == "pad_val" and level.declared.is_tiling:
        return all(_stable(_earlier(then, key) or 0) == _stable(_for_key(value, key) or 0) for key in level.cuts)
    if name == "fill" and level.declared.is_tiling:
        pairs = ((_for_key(value, key), _earlier_fill(record, title, key)) for key in blocks.targets)
        return all(now is None or _stable(now) == _stable(earlier) for now, earlier in pairs)
    return {then, _text(name, value)} == {"None", _MEANINGS_OF_NONE.get(name)}


def _earlier(text: str, key: Name) -> Any:
    """The number that an argument had for a key, from the argument's text in a plan; or None if it had none."""
    try:
        parsed = ast.literal_eval(re.sub(r"(^|: )(nan|-?inf)\b", r"\1'\2'", text.replace("Ellipsis: ", "...: ")))
    except (ValueError, SyntaxError):  # A number of another type, such as a Fraction.
        return text
    return float(value) if (value := _for_key(parsed, key)) in ("nan", "inf", "-inf") else value


def _earlier_fill(record: Mapping[str, Any], title: str, key: Name) -> Any:
    names = ("fill", "pad_val") if record["version"] < 3 else ("fill",)
    values = (_earlier(record["plan"].get(f"{title}'s {name}", "None"), key) for name in names)
    return next((value for value in values if value is not None), 0)


def _for_key(value: Any, key: Name) -> Any:
    return value.get(key, value.get((key,), value.get(...))) if isinstance(value, Mapping) else value


def missing_arguments(record: Mapping[str, Any], blocks: Blocks) -> Iterator[str]:
    """The arguments that slicers must be given explicitly to match an earlier job, because a default has changed.

    Before version 3 of the journal, integers were averaged by default, `fill` defaulted to `pad_val`, and "spread"
    padded a short axis at its end.
    """
    then, is_old = record["plan"], record["version"] < 3
    titles = {id(level.slicer): title for title, level in _levels(blocks).items()}
    for top, plan in zip(blocks.job.numbers, blocks.job.plans, strict=True):
        keys = [key for key in blocks.targets if blocks.owners[path_of(key)[0]] is top]
        for level, plans in zip(top.cutters, plans_by_level(plan), strict=True):
            arguments, title = arguments_of(level.slicer), titles[id(level.slicer)]
            mode = then.get(f"{title}'s unslice_mode", "None")
            if mode == "'avg'" or (is_old and mode.startswith("{")):
                blends = level is top.cutters[-1] and any(map(may_overlap, plans))
                unset = [key for key in keys if _for_key(arguments.get("unslice_mode"), key) is None]
                if averaged := [key for key in unset if _was_averaged(then, key, blends, blocks)]:
                    yield _advice(level, "unslice_mode", dict.fromkeys(averaged, "avg"), keys)
            axes = (axis for own in plans if (grid := grid_of(own)) is not None for axis in grid.axes.values())
            if is_old and any(isinstance(axis, CentredAxis) for axis in axes):
                yield f"{level.name} pad_mode='spread_end'"
            if level.declared.is_tiling and "fill" in arguments:
                unset = [key for key in keys if _for_key(arguments["fill"], key) is None]
                fills = {key: _earlier_fill(record, title, key) for key in unset}
                if (fills := {key: fill for key, fill in fills.items() if fill != 0}) and _may_fill(plans, blocks):
                    yield _advice(level, "fill", fills, keys)


def _was_averaged(then: Mapping[str, str], key: Name, blends: bool, blocks: Blocks) -> bool:
    """Whether the earlier job averaged an integer output into floats. After a `finish`, the dtype may not show it."""
    was_float = then.get(f"output {key!r}", "").startswith("float")
    is_hidden = blends and dtypes.is_exact(blocks.model_dtypes.get(key, "object"))
    return is_hidden or (was_float and dtypes.is_exact(blocks.targets[key].dtype))


def _may_fill(plans: list[Plan], blocks: Blocks) -> bool:
    if any(level.skips for level in blocks.job.skippers):
        return True
    return (blocks.job.kept is not None and not blocks.job.kept.all()) or any(map(_has_gaps, plans))


def _has_gaps(plan: Plan) -> bool:
    if (grid := grid_of(plan)) is not None:  # Tiles with halos leave no gaps.
        return any(isinstance(axis, WindowAxis) and axis.has_gaps for axis in grid.axes.values())
    boxes = footprints(plan, np.arange(len(plan)), shape := input_shape(plan), [True])
    edges = [np.union1d(boxes[:, axis], [0, length]) for axis, length in enumerate(shape)]
    covered = np.zeros([len(own) - 1 for own in edges], bool)  # The stretches between the boxes' edges.
    for box in boxes:
        covered[tuple(slice(*own.searchsorted(ends)) for own, ends in zip(edges, box, strict=True))] = True
    return not covered.all()


def _advice(level: KeyedSlicer, name: str, values: Mapping[Name, Any], keys: list[Name]) -> str:
    given = arguments_of(level.slicer).get(name)
    if isinstance(given, Mapping):
        return f"{level.name} the entries {dict(values)} in {name}"
    is_for_all = len(values) == len(keys) and len(set(map(repr, values.values()))) == 1
    value = next(iter(values.values())) if is_for_all or name == "unslice_mode" else dict(values)
    return f"{level.name} {name}={value!r}"
