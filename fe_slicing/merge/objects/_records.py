"""The forms of a record: an array with a row for each object, or a dict of such arrays."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import to_number, to_tensor
from fe_slicing.errors import SlicingError

Columns = dict[Any, np.ndarray]  # A record's entries by name. A bare array has the name None.
_FOR_AN_ENTRY = "Leave it out of the record. For a list with a dict for each object, return one dict of arrays instead."


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(item, Number) for item in value)


def is_table(value: Any) -> bool:
    """Whether the value is a list or tuple of numbers, or of rows of numbers."""
    return isinstance(value, list | tuple) and (_is_row(value) or all(map(_is_row, value)))


def per_sample(value: Any) -> list[Any] | None:
    """The records in a list that has one for each sample. None if the value is not such a list."""
    if isinstance(value, np.ndarray):
        is_list = value.dtype == object and value.ndim == 1
    else:
        is_list = isinstance(value, list) or (type(value) is tuple and all(isinstance(x, Mapping) for x in value))
    return list(value) if is_list and not is_table(list(value)) else None


def like_samples(template: Any, records: Sequence[Any]) -> Any:
    """The records in the same kind of container as `template`, or else in a list."""
    if isinstance(template, np.ndarray) and template.dtype == object:
        return np.fromiter(records, object, len(records))
    return tuple(records) if type(template) is tuple and per_sample(template) else list(records)


def _entries(record: Any) -> dict[Any, Any]:
    if not nest.is_nest(record) or is_table(record):
        return {None: record}
    return dict(zip(getattr(record, "_fields", entries := nest.children(record)), entries.values(), strict=True))


def columns_of(record: Any) -> Columns:
    columns = {}
    for name, entry in _entries(record).items():
        if entry is None and name is not None:
            continue
        try:
            columns[name] = np.array(entry) if isinstance(entry, list | tuple) else to_number(entry)
        except ValueError:
            columns[name] = np.fromiter(entry, object, len(entry))  # Ragged rows, such as outlines.
        if not isinstance(columns[name], np.ndarray) or not columns[name].ndim:
            came = "a single value" if isinstance(columns[name], np.ndarray | np.generic) else type(entry).__name__
            raise SlicingError(
                f"{title(name)} should be an array with a row for each object, but is {came}. "
                + ("For no objects, return an empty array." if name is None else _FOR_AN_ENTRY)
            )
    return columns


def title(name: Any) -> str:
    return "the record" if name is None else f"the record's entry {name!r}"


def stacked(parts: Sequence[Columns]) -> Columns:
    """The rows of several records, in order."""
    for part in parts:
        if part.keys() != parts[0].keys():
            raise SlicingError(
                f"expected a record with the entries {list(parts[0])}, like the first, but got {list(part)}. Return "
                "the same for every piece."
            )
    for name in parts[0]:
        if len(shapes := {part[name].shape[1:] for part in parts}) > 1:
            raise SlicingError(
                f"{title(name)} has rows of the shapes {sorted(shapes)}. Give them one shape, or leave it out."
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def like_record(template: Any, columns: Columns, masks: Any) -> Any:
    """The columns in the form and the framework of the record `template`. Its entry `masks` stays an object array."""

    def like(name: Any, entry: Any, column: np.ndarray) -> Any:
        if name is not None and name == masks:
            return column
        if isinstance(entry, list | tuple):
            return column.tolist() if column.dtype.kind in "OSU" else column
        return to_tensor(column, entry)

    entries = _entries(template)
    made = [like(name, entry, columns[name]) if name in columns else None for name, entry in entries.items()]
    return (
        made[0] if None in entries else nest.rebuilder(template)(dict(zip(nest.children(template), made, strict=True)))
    )


def rows_of(record: Any, like: Any) -> np.ndarray:
    """All the numbers of each object, as one row. An entry that has crops in the record `like` gives masks' areas."""
    cropped = [name for name, own in columns_of(like).items() if own.dtype == object and any(map(_is_array, own[:1]))]
    columns = [
        np.array([_area(mask) for mask in column]) if name in cropped else column
        for name, column in columns_of(record).items()
    ]
    columns = [column for column in columns if column.size and column.dtype.kind not in "OSU"]
    return np.hstack([column.reshape(len(column), -1).astype(float) for column in columns] or [np.zeros((0, 1))])


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"


def _area(mask: Any) -> int:
    return int(np.count_nonzero(np.asarray(mask) > 0.5))
