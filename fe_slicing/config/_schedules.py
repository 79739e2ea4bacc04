"""Values that change with the epoch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from fe_slicing.config._arguments import integer
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import SlicingError


@traceable()
class Scheduler(ABC):
    @abstractmethod
    def get_current_value(self, epoch: int) -> Any:
        """The value for an epoch, counted from 1. None means off."""

    @abstractmethod
    def get_all_values(self) -> list[Any]:
        """The values of all epochs."""


class EpochScheduler(Scheduler):
    """Switches to a value at each given epoch. It is off before the first of them, and while the value is None.

    Args:
        epoch_dict: The value that starts at each epoch, counted from 1.

    Example:
        >>> schedule = fs.EpochScheduler({2: "a", 4: None})
        >>> [schedule.get_current_value(epoch) for epoch in (1, 2, 3, 4)]
        [None, 'a', 'a', None]
    """

    def __init__(self, epoch_dict: Mapping[int, Any]) -> None:
        if not isinstance(epoch_dict, Mapping):
            raise TypeError(f"epoch_dict must map epochs to values, but got {epoch_dict!r}.")
        if not epoch_dict:
            raise SlicingError("epoch_dict is empty. Give it at least one epoch.")
        self.epoch_dict = {integer(epoch, "An epoch", 1): value for epoch, value in epoch_dict.items()}

    def get_current_value(self, epoch: int) -> Any:
        return self.epoch_dict.get(max((start for start in self.epoch_dict if start <= epoch), default=0))

    def get_all_values(self) -> list[Any]:
        return [self.epoch_dict[epoch] for epoch in sorted(self.epoch_dict)]


class RepeatScheduler(Scheduler):
    """Cycles through values, one for each epoch. It is off in an epoch whose value is None.

    Args:
        repeat_list: The values. The first is for epoch 1.

    Example:
        >>> [fs.RepeatScheduler(["a", None]).get_current_value(epoch) for epoch in (1, 2, 3)]
        ['a', None, 'a']
    """

    def __init__(self, repeat_list: Sequence[Any]) -> None:
        if not isinstance(repeat_list, list | tuple):
            raise TypeError(f"repeat_list must be a list, but got {repeat_list!r}.")
        if not repeat_list:
            raise SlicingError("repeat_list is empty. Give it at least one value.")
        self.repeat_list = list(repeat_list)

    def get_current_value(self, epoch: int) -> Any:
        return self.repeat_list[(epoch - 1) % len(self.repeat_list)]

    def get_all_values(self) -> list[Any]:
        return list(self.repeat_list)


def ever(value: Any) -> list[Any]:
    """All the values of a scheduler, or any other value as a list of one. None is left out."""
    return [one for one in (value.get_all_values() if isinstance(value, Scheduler) else [value]) if one is not None]
