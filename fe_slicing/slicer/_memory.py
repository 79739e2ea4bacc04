"""What the plain hooks of a streaming slicer remember, in each thread, between cutting and merging."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fe_slicing.config._arguments import Key
from fe_slicing.merge._base import MergeContext

if TYPE_CHECKING:
    from fe_slicing.slicer._layouts import Layout
    from fe_slicing.slicer._roles import Role


@dataclass(frozen=True)
class Record:
    """How a batch was cut. It holds no data.

    Attributes:
        layout: Makes the mergers.
        tickets: What those know each piece by, for the pieces that were not skipped.
        context: The settings of the run, if the hooks are being called for one.
        is_probe: Every piece was skipped, and the one ticket only shows the shape.
    """

    layout: "Layout"
    tickets: Sequence[Any]
    context: MergeContext | None = None
    is_probe: bool = False


class Memory(threading.local):
    record: Record | None = None
    key: Key | None = None  # The plain cutting hook is not told its key, but `pad_val` may depend on it.
    role: "Role | None" = None

    @contextlib.contextmanager
    def holding(self, **values: Any) -> Iterator[None]:
        """Set some attributes for a while, leaving the caller's own work by hand undisturbed."""
        saved = dict(vars(self))
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(saved)


def memory_of(slicer: Any) -> Memory:
    return vars(slicer).get("_fe_memory") or vars(slicer).setdefault("_fe_memory", Memory())
