"""The attributes of slicers, ops and traces that a checkpoint keeps, and which of them are only settings."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fe_slicing.config._traceable import arguments_of, configuration_of, state_of
from fe_slicing.estimator._checkpoint import checksum, is_plain_data


def own_attributes(item: Any) -> dict[str, Any]:
    """The attributes that may hold state. Those that built-in constructors set are configuration, and are left out."""
    configured = configuration_of(item)
    return {name: value for name, value in vars(item).items() if name not in configured and not name.startswith("_fe_")}


def plain_attributes(item: Any) -> dict[str, Any]:
    return {name: value for name, value in own_attributes(item).items() if is_plain_data(value)}


def put_back(item: Any, name: str, current: Any, value: Any) -> None:
    """Set an attribute to `value`. A list or dict is refilled in place, because other code may refer to it too."""
    if isinstance(current, list) and isinstance(value, list):
        current[:] = value
    elif isinstance(current, dict) and isinstance(value, dict):
        current.clear()
        current.update(value)
    else:
        current = value
    vars(item)[name] = current


class AsMade:
    """Checksums of an object's arguments and attributes before the run.

    An attribute that the run has not changed may be a setting, such as `self.rate = rate`. If the resuming program
    makes the object with other arguments, such an attribute keeps its new value.
    """

    def __init__(self, item: Any) -> None:
        self._item, self._arguments = item, {}
        with contextlib.suppress(TypeError):  # A copy of an object may not have the arguments that made it.
            self._arguments = _checksums(arguments_of(item))
        # A built-in's private state is always restored, never treated as a setting. For example, a saver's private
        # state says which metric its saved `best` belongs to.
        private = {name for name in state_of(item) if name.startswith("_")}
        self._attributes = _checksums({k: v for k, v in own_attributes(item).items() if k not in private})

    def record(self) -> dict[str, Any]:
        now = _checksums({name: value for name, value in vars(self._item).items() if name in self._attributes})
        return {
            "arguments": self._arguments,
            "unchanged": [name for name in now if now[name] == self._attributes[name]],
        }

    def settings_in(self, record: Mapping[str, Any] | None) -> list[str]:
        """The attributes that must not be restored from a checkpoint which has this record."""
        return [] if record is None or record["arguments"] == self._arguments else record["unchanged"]


def _checksums(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: checksum(value) for name, value in values.items() if is_plain_data(value)}
