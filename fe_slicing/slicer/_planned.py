"""Cutting by a plan, one piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing._files import back_in
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, as_tensor, dtype_of, is_array, is_lazy, refuse_mask, shape_of
from fe_slicing.backend._registry import find, is_traced
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._plan import Plan, PlanContext, check_count
from fe_slicing.slicer._cuttings import Cut, Cutting, Data, Knife
from fe_slicing.slicer._groups import GroupCutter
from fe_slicing.slicer._layouts import PlannedLayout
from fe_slicing.slicer._pairing import warn_of_labels
from fe_slicing.slicer._plans import GridPlan
from fe_slicing.slicer._roles import Role


def labelled_leaves(data: Data) -> Iterator[tuple[Key, str, Any]]:
    for key, value in data.items():
        for path, leaf in zip(nest.Structure(value).paths(repr(key)), nest.leaves(value), strict=True):
            if leaf is not None:
                yield key, path, leaf


def plan_for(role: Role, data: Data) -> Plan:
    try:
        shapes = {label: _cuttable_shape(label, leaf) for _, label, leaf in labelled_leaves(data)}
        if not shapes:
            raise SlicingError(f"the keys {list(data)} hold no array to cut. Slice a key that does.")
        plan = role.slicer._plan(PlanContext(shapes))
        if not isinstance(plan, Plan):
            raise TypeError(f"_plan must return a Plan, but returned {type(plan).__name__}.")
        if len(plan) == 0:
            raise SlicingError(f"the plan for keys {list(data)} has no pieces. Leave out empty batches.")
        check_count(len(plan))
    except (SlicingError, TypeError) as error:
        blame(error, role.name)
        raise
    if len(shapes) > 1:
        warn_of_labels(role, plan, ((label, leaf) for _, label, leaf in labelled_leaves(data)))
    return plan


def _cuttable_shape(label: str, leaf: Any) -> tuple[int, ...]:
    refuse_mask(leaf)
    if hasattr(leaf, "iloc") and not is_array(leaf):
        raise TypeError(f"key {label} holds a {type(leaf).__name__}. Pass its .to_numpy(), or a dict of its columns.")
    if shape := shape_of(leaf):
        return shape
    if is_array(leaf) or isinstance(leaf, int | float | complex | str | bytes):
        raise SlicingError(
            f"key {label} is a scalar, which cannot be cut. Leave it out of `slice`: it then goes whole into "
            "every call."
        )
    raise TypeError(f"key {label} holds a {type(leaf).__name__}, which cannot be cut. Pass an array.")


class LeafCutter:
    """Cuts one array. TensorFlow and JAX arrays in host memory are cut through NumPy, which is far faster."""

    def __init__(self, plan: Plan, key: Key, leaf: Any, knife: Knife) -> None:
        self.plan, self.array = plan, leaf
        self.origin: Place | None = None
        self._cut: Callable[[int], Any] = partial(plan.cut, leaf)
        if isinstance(plan, GridPlan):
            self.plan = own = plan.for_leaf(key, leaf)
            backend = find(leaf)
            if (
                backend
                and not backend.mutable
                and not backend.is_live(leaf, knife.gradients)
                and backend.is_on_host(leaf)
            ):
                self.origin, self.array = Place.of(leaf), backend.to_numpy(leaf)
            self._send_ahead(own, knife)
            self._cut = partial(own.lazy_piece, leaf) if knife.lazily and is_lazy(leaf) else own.cutter(self.array)
        source = find(self.array)
        self.cuts_groups = (
            isinstance(plan, GridPlan)
            and isinstance(source, InPlaceBackend)
            and not source.is_live(self.array, knife.gradients)
            and dtypes.kind(source.dtype(self.array)) != "O"
        )
        self._is_lazy = is_lazy(leaf) and not isinstance(plan, GridPlan) and not knife.lazily
        self._directory = knife.directory if is_lazy(leaf) else None

    def _send_ahead(self, plan: GridPlan, knife: Knife) -> None:
        place = knife.bound_for
        if place is None or place.device is None or knife.lazily or not is_array(self.array):
            return
        target = place.backend or find(self.array)
        if target is not None and self.origin is None and dtypes.kind(dtype_of(self.array)) != "O":
            swept = next((at for at, axis in plan.axes.items() if axis.count > 1), next(iter(plan.axes)))
            self.array = target._uploader(
                self.array, swept, place.device, tuple(slice(0, n) for n in shape_of(self.array))
            )

    def __call__(self, index: int) -> Any:
        if self._directory is None:
            return self._piece(index)
        with back_in(self._directory):
            return self._piece(index)

    def _piece(self, index: int) -> Any:
        piece = self._cut(index)
        if self.origin is not None:
            return self.origin.put(NUMPY.copy(np.asarray(piece, self.array.dtype)), ours=True)
        return as_tensor(piece) if self._is_lazy else piece

    @cached_property
    def _group_cutter(self) -> GroupCutter:
        plan: Any = self.plan
        return GroupCutter(plan, self.array)

    def group(self, indices: range, stacks: bool, place: Place) -> Any:
        """Pieces joined for one call, in memory of their own."""
        group = self._group_cutter(indices, place.backend)
        if not stacks:
            group = group.reshape(group.shape[0] * group.shape[1], *group.shape[2:])
        if self.origin is not None and place.backend is None:
            group = self.origin.put(group, ours=True)
        return place.put(group, ours=True)


def _nothing(index: int) -> None:
    return None


class PlannedCutting(Cutting):
    """Pieces are made one at a time, from the slicer's plan."""

    plan: Plan

    def __init__(self, role: Role, data: Data, knife: Knife) -> None:
        super().__init__(role, data, knife)
        self.plan = plan_for(role, self.data)
        if role.block is not None and isinstance(self.plan, GridPlan):
            self.plan = self.plan.restricted(role.block, role.slicer._fe_overlaps)
        self.layout = PlannedLayout(role.slicer, self.plan, len(self.plan))
        self.cutters: dict[Key, Any] = {}
        self._readers: dict[Key, Callable[[int], Any]] = {}
        for key, value in self.data.items():
            structure = nest.Structure(value)
            cutters = [
                self._cutter(key, label, leaf)
                for label, leaf in zip(structure.paths(repr(key)), nest.leaves(value), strict=True)
            ]
            self.cutters[key] = cutters
            self._readers[key] = cutters[0] if structure.is_leaf else partial(_read_nest, structure, cutters)

    def _cutter(self, key: Key, label: str, leaf: Any) -> Callable[[int], Any]:
        try:
            return _nothing if leaf is None else LeafCutter(self.plan, key, leaf, self.knife)
        except (SlicingError, TypeError) as error:
            blame(error, f"{self.role.name}, key {label}")
            raise

    def read(self, key: Key, index: int) -> Any:
        return self._readers[key](index)

    def cuts(self) -> Iterator[Cut]:
        for index in range(len(self.plan)):
            yield self._judged(index, {key: read(index) for key, read in self._readers.items()})

    def loses_first_axis(self, key: Key) -> bool:
        cutter = next(cutter for cutter in self.cutters[key] if cutter is not _nothing)
        if isinstance(cutter.plan, GridPlan):
            return 0 in cutter.plan.dropped
        return looks_like_row(cutter.array, cutter(0))

    def stand_ins(self) -> Iterator[Data]:
        leaves = [leaf for value in self.data.values() for leaf in nest.leaves(value)]
        if not isinstance(self.plan, GridPlan) or not all(
            is_array(leaf) and None not in shape_of(leaf) for leaf in leaves
        ):
            yield from super().stand_ins()
            return
        index = 0
        while index < len(self.plan):
            data = {
                key: nest.Structure(value).build(
                    np.broadcast_to(0.0, cutter.plan.piece_shape(shape_of(cutter.array), index))
                    for cutter in self.cutters[key]
                )
                for key, value in self.data.items()
            }
            stop = self.plan.alike_until(index)
            yield from (data for _ in range(index, stop))
            index = stop


def _read_nest(structure: nest.Structure, cutters: Sequence[Callable[[int], Any]], index: int) -> Any:
    return structure.build([cutter(index) for cutter in cutters])


def looks_like_row(whole: Any, piece: Any) -> bool:
    """Whether a plugin's first piece has lost axis 0. Where the shapes cannot tell, the values do."""
    shape = shape_of(whole)
    if not shape or shape_of(piece) != shape[1:]:
        return False
    if len(shape) == 1 or shape[0] != shape[1] or is_traced(piece):
        return True
    row, column = (Place(NUMPY).put(as_tensor(x)) for x in (whole[0], whole[:, 0]))
    return np.array_equal(row, column) or not np.array_equal(Place(NUMPY).put(piece), column)
