"""The plan of one slicer inside another."""

from collections.abc import Sequence

import numpy as np

from fe_slicing.geometry._plan import Plan, Window


class ComposedPlan(Plan):
    """`inner` holds a plan for each piece of `outer`."""

    def __init__(self, outer: Plan, inner: Sequence[Plan]) -> None:
        self.outer, self.inner = outer, inner
        self._ends = np.cumsum([len(plan) for plan in inner])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def split(self, index: int) -> tuple[int, int]:
        """The outer piece that a piece belongs to, and its index there."""
        outer = int(np.searchsorted(self._ends, index, side="right"))
        return outer, index - (int(self._ends[outer - 1]) if outer else 0)

    def window(self, index: int) -> Window:
        outer, inner = self.split(index)
        return self.outer._locate(outer, self.inner[outer].window(inner))

    def _locate(self, index: int, inner: Window) -> Window:
        outer, middle = self.split(index)
        return self.outer._locate(outer, self.inner[outer]._locate(middle, inner))

    def _summary(self) -> str:
        return f"{super()._summary()}: {self.outer._summary()}, the first cut into {self.inner[0]._summary()}"
