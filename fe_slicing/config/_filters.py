"""When an op, a slicer or a trace is on: by mode, by dataset and by epoch."""

from collections.abc import Iterable
from typing import Any

from fe_slicing.config._arguments import choice, listed
from fe_slicing.config._schedules import Scheduler, ever
from fe_slicing.errors import SlicingError

MODES = ("train", "eval", "test", "infer")
Filter = str | Iterable[str] | None


def _names(value: Filter, name: str) -> tuple[set[str], bool]:
    """The names without their '!', and whether they had one."""
    items = listed(value)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} takes strings, but got {value!r}.")
    negated = {item.startswith("!") for item in items}
    if len(negated) > 1:
        raise SlicingError(f"{name}={value!r} mixes plain and negated entries. Negate all of them or none.")
    return {item.removeprefix("!") for item in items}, True in negated


def parse_modes(mode: Filter) -> set[str]:
    names, negated = _names(mode, "mode")
    for name in names:
        choice(name, "mode", MODES)
    if negated and len(names) == len(MODES):
        raise SlicingError(f"mode={mode!r} rules out every mode. Leave at least one in.")
    return set(MODES) - names if negated else names


def parse_ds_ids(ds_id: Filter) -> set[str]:
    names, negated = _names(ds_id, "ds_id")
    for name in names:
        if not name or name.startswith("!") or set(name) & set(":;|"):
            raise SlicingError(f"ds_id={ds_id!r} is not valid. An id must be non-empty, with no ':', ';' or '|'.")
    return {f"!{name}" for name in names} if negated else names


def is_on(item: Any, mode: str, ds_id: str | None) -> bool:
    """Whether `item` applies. A `ds_id` of None stands for any dataset."""
    if item.mode and mode not in item.mode:
        return False
    if not item.ds_id or ds_id is None:
        return True
    if next(iter(item.ds_id)).startswith("!"):
        return f"!{ds_id}" not in item.ds_id
    return ds_id in item.ds_id


def scheduled(items: Iterable[Any], epoch: int) -> list[Any]:
    """The items with each scheduler replaced by what it holds for this epoch."""
    return [
        one
        for item in items
        for one in (listed(item.get_current_value(epoch)) if isinstance(item, Scheduler) else [item])
    ]


def ever_scheduled(items: Iterable[Any]) -> list[Any]:
    """The items with each scheduler replaced by its values for all epochs."""
    return [one for item in items for value in ever(item) for one in listed(value)]


def current(items: Iterable[Any], mode: str, epoch: int, ds_id: str | None) -> list[Any]:
    return [item for item in scheduled(items, epoch) if is_on(item, mode, ds_id)]
