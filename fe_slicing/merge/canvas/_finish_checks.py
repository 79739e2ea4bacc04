"""Trying a `finish` on made-up regions, to see whether it works cell by cell, and what it does with NaN."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing, disagree, snapshot, unequal
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._downloads import Downloads
from fe_slicing.backend._places import Workspace, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.errors import SlicingError

_SAMPLED_VALUES = 1 << 16  # Roughly how many values are sampled from a region, and how many a made-up region has.
# A made-up region has at least this length on each cut axis, unless the output is shorter. That holds however thin the
# real regions are, and however many channels they have.
_SHORTEST_SIDE = 8
_CELLS_KEPT = 32
_CELLS_ALONE = 6
_MOST_TRIES = 4


class Cells:
    """Takes cells out of regions, and runs `finish` on regions made of them.

    A cell is all the values at one position of the cut axes. Arrays of cells are NumPy's, with the cut axes first.
    """

    def __init__(self, finish: Callable[[Tensor], Tensor], workspace: Workspace, lengths: dict[int, int]) -> None:
        self._finish, self.workspace = finish, workspace
        self.axes, self.lengths = list(lengths), list(lengths.values())
        self._front = list(range(len(lengths)))

    def _taken(self, region: Tensor, parts: Sequence[slice]) -> np.ndarray:
        chosen = dict(zip(self.axes, parts, strict=True))
        index = tuple(chosen.get(axis, slice(None)) for axis in range(len(shape_of(region))))
        cells = np.moveaxis(snapshot(region[index]), self.axes, self._front)
        return cells.reshape(-1, *cells.shape[len(self.axes) :])

    def at(self, region: Tensor, position: Sequence[int]) -> np.ndarray:
        """The cell at `position`, as an array of one cell."""
        return self._taken(region, [slice(at, at + 1) for at in position])

    def lengths_of(self, region: Tensor) -> list[int]:
        return [shape_of(region)[axis] for axis in self.axes]

    def step_for(self, region: Tensor) -> int:
        long_axes = max(1, sum(length > 1 for length in self.lengths_of(region)))
        return math.ceil((math.prod(shape_of(region)) / _SAMPLED_VALUES) ** (1 / long_axes))

    def sample(self, region: Tensor, step: int | None = None) -> np.ndarray:
        """A list of cells that are spread evenly over the region."""
        return self._taken(region, [slice(None, None, step or self.step_for(region))] * len(self.axes))

    def first_where(self, flags: Tensor) -> list[int]:
        """The position on the cut axes of the first value that is True."""
        found = self.workspace.backend.to_numpy(flags)
        position = np.unravel_index(found.argmax(), found.shape)
        return [int(position[axis]) for axis in self.axes]

    def finished(self, cells: np.ndarray, dtype: str) -> np.ndarray | None:
        """Run `finish` on a region of these cells. None if that fails, as when `finish` needs its usual shape."""
        origin, region = self.workspace.origin, np.moveaxis(cells, self._front, self.axes).copy()
        with contextlib.suppress(Exception), np.errstate(all="ignore"), origin.no_gradients():
            result = snapshot(self._finish(origin.cast(origin.from_numpy(region, self.workspace.origin_device), dtype)))
            result = np.moveaxis(result, self.axes, self._front)
            if result.shape[: len(self.axes)] == cells.shape[: len(self.axes)]:
                return result
        return None


class CellByCellCheck:
    """Refuses a `finish` under which a cell's result depends on the cells around it.

    It keeps some real cells with their results, and runs `finish` on them again with other neighbours: alone, among
    copies of themselves, shuffled, and beside far larger and smaller values. A constant region proves nothing, so the
    check goes on with later regions until it has seen results that differ.
    """

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._low, self._high = math.inf, -math.inf
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._tries = 0

    def before(self, slab: Tensor) -> None:
        """Sample a region's cells before `finish` runs, since `finish` may overwrite them."""
        cells, backend = self._cells, self._cells.workspace.backend
        self._dtype, self._step = backend.dtype(slab), cells.step_for(slab)
        self._sample, self._lengths = cells.sample(slab, self._step), cells.lengths_of(slab)
        kind = dtypes.kind(self._dtype)
        sizes = slab if kind == "f" else abs(slab) if kind == "c" else backend.cast(slab, "float32")
        low, high = backend.smallest(sizes), backend.largest(sizes)
        is_new = not (self._low <= low and high <= self._high)
        self._low, self._high = min(self._low, low), max(self._high, high)
        places = [cells.first_where(sizes == value) for value in (low, high) if is_new]
        self._extremes = [(place, cells.at(slab, place)) for place in places]

    def after(self, result: Tensor) -> bool:
        """Check the result of the region that `before` sampled. Returns True if no later region needs checking."""
        became = self._cells.sample(result, self._step)
        changes = np.flatnonzero(unequal(became, became[:1]).reshape(len(became), -1).any(1))
        if not self._extremes and not len(changes):
            return False
        chosen = [*_spread(changes), *_spread(np.arange(len(became)))]
        found = [(cell[0], self._cells.at(result, place)[0]) for place, cell in self._extremes]
        found += [(self._sample[at], became[at]) for at in chosen]
        distinct = {cell.tobytes(): (cell, own) for cell, own in [*found, *self._kept]}
        self._kept = list(distinct.values())[:_CELLS_KEPT]
        if len(self._kept) == 1:
            return False
        cells, results = map(np.stack, zip(*self._kept, strict=True))
        with keeping_random_state():
            if self._depends_on_others(cells, results):
                raise SlicingError(
                    "finish gives a cell another value when other cells lie around it, but it is applied region by "
                    "region, and so must work cell by cell. Apply a step that needs other cells, such as dividing by "
                    "the maximum or a filter, to the merged result."
                )
        if not unequal(results, results[:1]).any():
            return False
        self._tries += 1
        # Min-max scaling may leave a region with only two values unchanged, so wait for a third distinct cell.
        return len(cells) > 2 or self._tries == _MOST_TRIES

    def _depends_on_others(self, cells: np.ndarray, results: np.ndarray) -> bool:
        side = int((_SAMPLED_VALUES / cells[0].size) ** (1 / len(self._lengths)))
        sides = (max(_SHORTEST_SIDE, min(side, length)) for length in self._lengths)
        box = list(map(min, sides, self._cells.lengths))
        shuffled = np.random.default_rng(0).integers(len(cells), size=box)
        layouts = [np.full([1] * len(box), at) for at in range(min(len(cells), _CELLS_ALONE))]
        layouts += [np.full(box, 0), np.full(box, 1)]
        wrong: set[int] = set()
        # A threshold that depends on the maximum or the mean may give the real cells the same results in all those
        # layouts. Adding outliers moves the threshold past the real cells, which exposes it.
        with_outliers = np.concatenate([cells, _outliers(cells)])
        every_other = np.arange(shuffled.size).reshape(box) % 2
        layouts += [np.where(every_other, at, shuffled) for at in range(len(cells), len(with_outliers))]
        for layout in [*layouts, shuffled]:
            if (got := self._cells.finished(with_outliers[layout], self._dtype)) is None:
                continue
            is_real = layout.ravel() < len(cells)
            got, layout = got.reshape(layout.size, -1)[is_real], layout.ravel()[is_real]
            expected = results.reshape(len(results), -1)
            if got.shape[1] != expected.shape[1]:
                return True
            # Append all the expected results to both sides, since the tolerance depends on the range of the values.
            differs = differing(np.concatenate([expected[layout], expected]), np.concatenate([got, expected]))
            wrong.update(np.unique(layout[differs[: len(got)].any(1)]).tolist())
        # Rounding can move a cell across a threshold, so one wrong cell among many is forgiven. The first two cells are
        # the extremes, and are never forgiven.
        is_rounding = len(wrong) == 1 and min(wrong) > 1 and len(cells) > _CELLS_ALONE
        return bool(wrong) and not is_rounding and not self._is_random(cells[shuffled])

    def _is_random(self, region: np.ndarray) -> bool:
        first, *others = (self._cells.finished(region, self._dtype) for _ in range(8))
        return any(disagree(first, other) for other in others)


def _outliers(cells: np.ndarray) -> np.ndarray:
    """For floats, one cell far above all these and one far below."""
    if cells.dtype.kind != "f":
        return cells[:0]
    size = min(8 * float(np.abs(cells).max(where=np.isfinite(cells), initial=0)), float(np.finfo(cells.dtype).max))
    return np.stack([np.full_like(cells[0], value) for value in (size, -size)])


def _spread(indices: np.ndarray) -> list[int]:
    """A few of the indices, evenly spaced from the first to the last."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _CELLS_KEPT // 3)).astype(int)].tolist()


class NanCheck:
    """Refuses a `finish` that would turn NaN into an ordinary label."""

    def __init__(self, cells: Cells) -> None:
        self._cells, self._backend, self._is_on = cells, cells.workspace.backend, True
        self._downloads = Downloads(self._backend)
        self.flush = self._downloads.flush

    def watch(self, slab: Tensor, place_of: Callable[[Sequence[int]], str]) -> None:
        """`place_of` says in words where a cell of the slab lies, from its position on the cut axes."""
        cells, backend = self._cells, self._backend
        if not self._is_on or dtypes.kind(dtype := backend.dtype(slab)) != "f":
            return
        if (highest := cells.workspace.highest_cell(slab, cells.axes)) is not None:
            self._downloads.then(partial(self._landed, shape_of(slab), place_of), *highest)
        elif math.isnan(backend.largest(slab)):
            position = cells.first_where(slab != slab)
            self._judge(cells.at(slab, position)[0], dtype, place_of(position))

    def _landed(self, shape: Sequence[int], place_of: Callable[..., str], cell: Tensor, index: Tensor) -> None:
        axes = self._cells.axes
        if self._is_on and math.isnan(self._backend.largest(cell)):
            position = np.unravel_index(int(index), [n if axis in axes else 1 for axis, n in enumerate(shape)])
            place = place_of([int(position[axis]) for axis in axes])
            self._judge(self._cells.at(cell, [0] * len(axes))[0], self._backend.dtype(cell), place)

    def _judge(self, cell: np.ndarray, dtype: str, place: str) -> None:
        if _hides_nan(self._cells, cell, dtype):
            raise SlicingError(
                f"the scores are NaN {place}, and finish would turn them into an ordinary label. One NaN in the input "
                "can spoil a whole window. Replace it in the input or in the model; or have finish give such cells a "
                "label of their own, as np.where(np.isnan(scores), 255, labels) does."
            )
        self._is_on = False


def _hides_nan(cells: Cells, cell: np.ndarray, dtype: str) -> bool:
    """Whether `finish` returns labels, and gives this cell with NaN a label that cannot be told from a real one."""
    huge = min(float(np.finfo(cell.dtype).max), 1e38)
    stand_ins = [np.where(np.isnan(cell), cell.dtype.type(value), cell) for value in (-huge, 0, 0.37, 0.73, huge)]
    with keeping_random_state():
        regions = (
            np.reshape(one, (1,) * len(cells.axes) + one.shape) for one in (cell, np.zeros_like(cell), *stand_ins)
        )
        label, *others = (cells.finished(region, dtype) for region in regions)
    if label is None or any(other is None for other in others):
        return False
    if label.dtype.kind in "fc" and not all(np.array_equal(one, np.round(one)) for one in (label, *others)):  # type: ignore[arg-type]
        return False
    # A cast turns NaN into 0, or into the lowest value of a wide integer.
    is_cast = label.dtype.kind == "i" and label.itemsize >= 4 and (label == np.iinfo(label.dtype).min).any()
    return bool(is_cast or not label.any() or any(np.array_equal(label, other) for other in others))  # type: ignore[arg-type]
