"""Mergers that reduce results of one shape to a single one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, Workspace, as_tensor, dtype_of, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.backend._rows import shape_mismatch
from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext, Merger, equal_weight

# Means of up to this many cells use float64. That is cheap, and keeps a loss accurate over millions of pieces.
_FEW_CELLS = 4096


def combined(backend: Backend, op: str, a: Tensor, b: Tensor) -> Tensor:
    return a + b if op == "add" else backend.maximum(a, b) if op == "max" else backend.minimum(a, b)


class _Reduction(Merger):
    borrows = True

    def __init__(self, context: MergeContext) -> None:
        self._context = context
        self._fill = context.fill  # The result if every piece is skipped.
        self._total: Tensor = None

    def _take(self, value: Any) -> Tensor:
        if self._total is None:
            value = as_tensor(value)
            self._workspace, self._shape = Workspace(value, self._context.gradients), shape_of(value)
        elif type(value) in (bool, int, float) and self._workspace.origin is NUMPY:
            value = self._promoted(value)
        value = self._workspace.take(value)
        if (shape := self._workspace.backend.shape(value)) != self._shape:
            raise shape_mismatch(self._shape, shape)
        return value

    def all_skipped(self, index: int, sample: Tensor) -> None:
        sample = as_tensor(sample)
        backend = backend_of(sample)
        dtype = backend.dtype(sample)
        fill = dtypes.representable(self._fill, dtype, "fill")
        self._context = replace(self._context, weight=equal_weight)
        self.add(index, backend.full(shape_of(sample), fill, dtype, backend.device(sample)))

    def _promoted(self, number: float) -> Tensor:
        """Python numbers may mix, as `0` for one piece and `0.5` for the next. The total is widened to hold both."""
        dtype = np.result_type(self._workspace.dtype, number)
        if dtype.name != self._workspace.dtype:
            self._workspace = Workspace(np.zeros((), dtype), gradients=False)
            self._total = np.asarray(self._total, np.result_type(self._total, dtype))
        return np.asarray(number, dtype)


class ReduceMerger(_Reduction):
    """The sum ("add"), "max" or "min"."""

    def __init__(self, op: str, context: MergeContext) -> None:
        super().__init__(context)
        self._op = op
        self._fill = 0 if op == "add" else context.fill

    def add(self, index: int, value: Tensor) -> None:
        value = self._take(value)
        workspace, backend = self._workspace, self._workspace.backend
        if self._op != "add":
            dtypes.extremes(workspace.dtype)  # Refuses a dtype that has no order.
        dtype = workspace.supported(dtypes.sum_dtype(workspace.dtype)) if self._op == "add" else workspace.dtype
        if self._total is None:
            self._total = backend.copy(backend.cast(value, dtype))
        elif workspace.in_place:
            backend.combine_into(self._op, self._total, value)
        else:
            self._total = combined(backend, self._op, self._total, backend.copy(backend.cast(value, dtype)))

    def result(self) -> Tensor:
        return self._workspace.give(self._total)


class MeanMerger(_Reduction):
    """A weighted mean. A piece of weight 0 adds nothing. If all weights are 0, the mean is 0."""

    def __init__(self, context: MergeContext) -> None:
        super().__init__(context)
        self._weight: Any = 0.0
        self._unit = 0.0  # The first weight above 0. All weights are divided by it.
        self._baseline: Tensor = None

    def add(self, index: int, value: Tensor) -> None:
        value = self._take(value)
        workspace, backend = self._workspace, self._workspace.backend
        wide = self._wide_dtype()
        value = backend.cast(value, wide)
        weight = self._checked(self._context.weight(index), wide)
        if self._total is None:
            self._total = backend.xp.zeros_like(value)
            if dtypes.is_exact(workspace.dtype):
                self._baseline = value  # Averaging the differences from it keeps a mean of equal integers exact.
        if self._baseline is not None:
            value = value - self._baseline
        if not isinstance(weight, float):
            value = backend.where(weight != 0, value, backend.xp.zeros_like(value))
            self._total = self._total + value * weight
        elif weight:
            self._total = self._total + (value if weight == 1 else value * weight)
        self._weight = self._weight + weight

    def _wide_dtype(self) -> str:
        workspace = self._workspace
        is_few = None not in self._shape and math.prod(self._shape) <= _FEW_CELLS
        if dtypes.is_exact(workspace.dtype) or (is_few and dtypes.kind(workspace.dtype) == "f"):
            return workspace.supported("float64")
        return dtypes.sum_dtype(workspace.dtype)

    def _checked(self, weight: Any, dtype: str) -> Any:
        """The weight as a float where it can be one, else as a tensor on the values' device."""
        backend = self._workspace.backend
        if not isinstance(weight, int | float):
            weight = as_tensor(weight)
            source, shape = backend_of(weight), shape_of(weight)
            is_scalar = all(length == 1 for length in shape)
            if not is_scalar and shape != self._shape:
                raise SlicingError(
                    f"a weight must be one number, or have the value's shape {self._shape}, but has shape "
                    f"{shape}. Sum it first."
                )
            weight = source.reshape(weight, ()) if is_scalar else weight
            source.require_all(
                source.cast(weight, "float32") >= 0, "a weight is negative or NaN. Weights must be 0 or more."
            )
            if not is_scalar or source.is_live(weight, self._context.gradients):
                weight = Place(backend, self._workspace.device).put(weight)
                self._unit = self._unit or 1.0
                return backend.copy(backend.cast(weight, dtype)) / self._unit
            weight = source.to_numpy(weight)
        if not float(weight) >= 0:
            raise SlicingError(f"a weight is {weight}. Weights must be 0 or more.")
        self._unit = self._unit or float(weight)  # Equal weights all become 1, which adds no rounding.
        return float(weight) / self._unit if weight else 0.0

    def result(self) -> Tensor:
        workspace, backend, weight = self._workspace, self._workspace.backend, self._weight
        if isinstance(weight, float):
            mean = self._total / (weight or 1.0)
            mean = mean + self._baseline if self._baseline is not None and weight else mean
        else:
            zero = backend.xp.zeros_like(weight)
            mean = self._total / backend.where(weight != 0, weight, zero + 1)
            if self._baseline is not None:
                mean = backend.where(weight != 0, mean + self._baseline, zero)
        return workspace.give(backend.cast(mean, workspace.supported(dtypes.mean_dtype(workspace.dtype))))


class VoteMerger(_Reduction):
    """The commonest value of each cell, and on a tie the earliest. It keeps every result, so it suits few pieces."""

    def __init__(self, context: MergeContext) -> None:
        super().__init__(context)
        self._votes: list[Tensor] = []

    def add(self, index: int, value: Tensor) -> None:
        value = self._take(value)
        self._total = self._workspace.backend.copy(value)
        self._votes.append(self._total)

    def result(self) -> Tensor:
        backend, winner, most = self._workspace.backend, self._votes[0], None
        for at, vote in enumerate(self._votes):
            # Counting only the later votes is enough, since the first vote for a value gets its full count.
            count = sum(backend.cast(vote == other, "int32") for other in self._votes[at:])
            if most is not None:
                winner, count = backend.where(count > most, vote, winner), backend.maximum(count, most)
            most = count
        return self._workspace.give(winner)


def mean_or_vote(value: Tensor, context: MergeContext) -> Merger:
    """A merger for values like this one. Floats are averaged. Integers and bools may be labels, so they vote."""
    return (VoteMerger if dtypes.is_exact(dtype_of(value)) else MeanMerger)(context)
