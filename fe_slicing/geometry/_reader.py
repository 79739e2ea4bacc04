"""Reading the pieces of a plan from a batch, one at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import NoneType
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, as_tensor, dtype_of, is_array, is_lazy, refuse_mask, shape_of
from fe_slicing.backend._registry import find, refuse_under_tracing
from fe_slicing.config._arguments import Key
from fe_slicing.errors import MissingKeyError, SlicingError, blaming
from fe_slicing.geometry._flips import FlipPlan
from fe_slicing.geometry._grid import key_being_cut
from fe_slicing.geometry._padding import unboxed
from fe_slicing.geometry._plan import Plan, PlanContext, check_count, draw_seed, for_shape, geometry_of, has_own_cut

Data = Mapping[Key, Any]


@dataclass(frozen=True)
class ReadOptions:
    """How one batch is read.

    Attributes:
        gradients: Whether pieces must stay connected to their arrays for differentiation.
        lazily: Leave the pieces of lazy arrays lazy, because they will be cut again.
        skips: Whether to ask a slicer's `skip` about each piece.
        for_skip: If set, it takes a key and a piece, and returns what `skip` is given in place of the piece.
        masks: Whether a MaskedSlicer leaves pieces out.
        bound_for: The device that the pieces will go to, so that their arrays can be sent there slab by slab.
        framework: The framework in which a plugin's own cutting code gets whole arrays. None keeps the input's.
        seed: Gives the seed of the batch's random plans.
        on_read: Called when a plan reads the batch.
        slab_bytes: How much of the chunked arrays a sweep reads at once. It holds two such slabs, and at times three.
        reads_ahead: Whether a thread may read the next slab while the model runs.
    """

    gradients: bool = True
    lazily: bool = False
    skips: bool = True
    for_skip: Callable[[Key, Any], Any] | None = None
    masks: bool = True
    bound_for: Place | None = None
    framework: Backend | None = None
    seed: Callable[[], tuple[int, ...]] = field(default_factory=partial(cache, draw_seed))
    on_read: Callable[[], Any] = NoneType  # It does nothing, and unlike a lambda it can be pickled.
    slab_bytes: int = 1 << 28
    reads_ahead: bool = True

    def sends_to_device(self, data: Data) -> bool:
        """Whether the pieces of this data are bound for an accelerator."""
        if self.bound_for is None or self.bound_for.device is None:
            return False
        return not Place(self.bound_for.backend or find(first_leaf(dict(data))), self.bound_for.device).is_on_host

    def sent_ahead(self, array: Any, axis: int, box: tuple[slice, ...]) -> Any:
        """A stand-in for the array that uploads `box` to the device ahead of time. Read it in order along `axis`."""
        if self.bound_for is None or self.lazily or dtypes.kind(dtype_of(array)) == "O":
            return array
        return self.bound_for.uploader(array, axis, box)

    def for_plugin(self, leaf: Any) -> Any:
        """The array in `framework`. A memmap stays as it is, since converting it might read it whole."""
        return leaf if self.framework is None or isinstance(leaf, np.memmap) else Place(self.framework).put(leaf)


def labelled_leaves(data: Data) -> Iterator[tuple[Key, str, Any]]:
    for key, value in data.items():
        for path, leaf in zip(nest.Structure(value).paths(repr(key)), nest.leaves(value), strict=True):
            if leaf is not None:
                yield key, path, leaf


def first_leaf(value: Any) -> Any:
    return next(leaf for leaf in nest.leaves(value) if leaf is not None)


def make_plan(hook: Callable[[PlanContext], Plan], name: str, data: Data, batch: Data, options: ReadOptions) -> Plan:
    """Ask the slicer called `name` for a plan of `data`, the keys of `batch` that it cuts, and check the answer."""

    def read(key: Key) -> Any:
        if key not in batch:
            raise MissingKeyError(f"its plan reads the key {key!r}, but the keys present are {list(batch)}. Add it.")
        refuse_under_tracing("a plan that reads the batch", batch[key])
        options.on_read()
        return nest.map_leaves(_read_only, to_number(nest.map_leaves(unboxed, batch[key])))

    def seed() -> tuple[int, ...]:
        refuse_under_tracing("a random plan", dict(data))  # Its draws would be compiled in.
        return options.seed()

    def on_draw() -> None:
        refuse_under_tracing("a random plan", dict(data))
        options.on_read()

    with blaming(name):
        shapes = {label: _cuttable_shape(label, leaf) for _, label, leaf in labelled_leaves(data)}
        if not shapes:
            raise SlicingError(f"the keys {list(data)} hold no array to cut. Slice a key that does.")
        plan = hook(context := PlanContext(shapes, tuple(data), read, seed, on_draw))
        if not isinstance(plan, Plan):
            raise TypeError(f"_plan must return a Plan, but returned {type(plan).__name__}.")
        if len(plan) == 0:
            raise SlicingError(
                f"the plan for keys {list(data)} has no pieces. Leave out empty batches, or "
                "return one window even then, which `skip` can leave out."
            )
        check_count(len(plan))
    return for_shape(plan, context.shape)


def _read_only(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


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


class Reader:
    """Cuts the pieces of any plan, through `Plan.cut`. The pieces may be views of the caller's arrays.

    Args:
        name: The slicer's name, for errors.
        plan: Where the pieces lie.
        data: The keys to cut.
        options: How to read them.
        skip: Given a piece of the first key, says whether to leave it out.

    Attributes:
        count: How many pieces the plan has.
        knows_shapes: Whether the pieces' shapes are known without reading them. True only for a GridReader.
    """

    knows_shapes = False
    _sample = 0  # The piece that was read last, which `loses_first_axis` reads again to see its shape.

    def __init__(
        self, name: str, plan: Plan, data: Data, options: ReadOptions, skip: Callable[[Any], bool] | None = None
    ) -> None:
        self.name, self.plan, self.data = name, plan, data
        # `skip` looks at pieces on the host, so that skipped pieces are never sent to a device.
        self.options = options if skip is None else replace(options, bound_for=None)
        self._skip = skip if options.skips else None
        self.count = len(plan)
        self._cutters = {key: self.key_cutter(key, value) for key, value in data.items()}

    def key_cutter(self, key: Key, value: Any) -> Callable[[int], Any]:
        """A function from an index to that piece of one key."""
        structure, cutters = nest.Structure(value), list[Any]()
        for label, leaf in zip(structure.paths(repr(key)), nest.leaves(value), strict=True):
            with blaming(f"{self.name}, key {label}"):
                cutters.append(leaf is not None and self._array_cutter(key, leaf))
        if structure.is_leaf and cutters[0]:
            return cutters[0]
        return lambda index: structure.build([cut(index) if cut else None for cut in cutters])

    def _array_cutter(self, key: Key, array: Any) -> Any:
        array = unboxed(array)
        plan, loads = self.plan, is_lazy(array) and not self.options.lazily
        if has_own_cut(plan) and not geometry_of(plan).cuts_any_framework:
            array = self.options.for_plugin(array)
        elif isinstance(plan, FlipPlan) and is_array(array):  # Every flip takes the whole array.
            array = self.options.sent_ahead(array, 0, tuple(slice(0, length) for length in shape_of(array)))

        def cut(index: int) -> Any:
            token = key_being_cut.set(key)
            try:
                piece = plan.cut(array, index)
            finally:
                key_being_cut.reset(token)
            return as_tensor(piece) if loads else piece

        return cut

    def read(self, key: Key, index: int) -> Any:
        return self._cutters[key](index)

    def pieces(self, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Data, bool]]:
        """For each of these pieces, or of all: its index, its data, and whether it is skipped."""
        for index in range(self.count) if indices is None else indices:
            self._sample = index
            data = {key: cut(index) for key, cut in self._cutters.items()}
            yield index, data, self._skip is not None and self._skip(self._for_skip(*next(iter(data.items()))))

    def _for_skip(self, key: Key, piece: Any) -> Any:
        return piece if self.options.for_skip is None else self.options.for_skip(key, piece)

    def alike(self) -> Iterator[tuple[range, Callable[[int], Data]]]:
        """Runs of pieces with equal shapes, each with a function that gives a piece's data as cheaply as can be."""
        for index, data, _ in self.pieces():
            yield range(index, index + 1), {index: data}.__getitem__

    def must_merge_after(self, index: int) -> bool:
        """Whether the pieces up to this one are to be merged before the next is cut."""
        return False

    def loses_first_axis(self, key: Key) -> bool:
        """Whether this key's pieces are single rows with axis 0 dropped. It goes by shapes and windows, not values."""
        shape = shape_of(first_leaf(self.data[key]))
        if not shape or shape_of(first_leaf(self.read(key, self._sample))) != shape[1:]:
            return False
        return len(shape) == 1 or shape[0] != shape[1] or shape[0] == 1 or not self.keeps_first_axis(key)

    def keeps_first_axis(self, key: Key) -> bool:
        """Whether pieces keep axis 0, judged by the window, for when dropping axis 0 or 1 gives the same shape."""
        try:
            lengths = list(map(len, geometry_of(self.plan).cells(0)))
        except SlicingError:
            return False
        return lengths[0] > 1 and 1 in lengths
