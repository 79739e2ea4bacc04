"""Other libraries' objects whose state a run depends on: random generators, and whatever has a `state_dict`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fe_slicing.estimator._checkpoint import is_plain_data
from fe_slicing.estimator._generators import generator_access


def _access(item: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """A getter and a setter for the state of a generator or an object with a `state_dict`. Otherwise None."""
    if not all(hasattr(type(item), name) for name in ("state_dict", "load_state_dict")):
        return generator_access(item)

    groups = item.optimizer.param_groups if hasattr(item, "get_last_lr") else []

    def get() -> Any:
        kept = {name: value for name, value in item.state_dict().items() if is_plain_data(value)}
        return kept, [group["lr"] for group in groups]

    def load(saved: Any) -> None:
        state = item.state_dict()  # The live state supplies what a checkpoint cannot keep, such as functions.
        state.update({name: _like(state.get(name), value) for name, value in saved[0].items()})
        item.load_state_dict(state)
        for group, rate in zip(groups, saved[1], strict=False):  # Constructing the scheduler has reset the rates.
            group["lr"] = rate

    return get, load


def _like(current: Any, saved: Any) -> Any:
    """The saved value, turned back into a Counter if the current value is one. A checkpoint stores it as a dict."""
    return type(current)(saved) if isinstance(saved, dict) and hasattr(current, "most_common") else saved


def find(values: Mapping[Any, Any], root: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The objects with state among the values and in their nested lists and dicts, each with its path."""
    for name, value in values.items():
        if _access(value) is not None:
            yield f"{root}{name}", value
        elif depth and isinstance(value, dict | list | tuple):
            yield from find(value if isinstance(value, dict) else dict(enumerate(value)), f"{root}{name}.", depth - 1)


def states(items: Mapping[str, Any]) -> dict[str, Any]:
    return {path: [type(item).__name__, access[0]()] for path, item in items.items() if (access := _access(item))}


def restore(items: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Load the saved states. An object whose class differs from the saved one keeps its current state."""
    for path, item in items.items():
        if path in saved and saved[path][0] == type(item).__name__ and (access := _access(item)):
            access[1](copy.deepcopy(saved[path][1]))
