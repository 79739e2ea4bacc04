"""Declarations of slicers whose pieces have a size on each cut axis, given by position or by name.

Arguments by name are converted to arguments by position through a *layout*, which is written like a window. It has
the names that are given a size, None for any other axis, and one `...`: for example `(..., "y", "x", None)`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from fe_slicing.config._arguments import is_many, listed
from fe_slicing.errors import SlicingError, settled
from fe_slicing.geometry._plan import PlanContext, cut_lengths
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.slicer._options import numbered, sizes
from fe_slicing.slicer._plain import memory_of

Layout = tuple[Any, ...]
_BY_AXIS = {"overlap": 0, "scale": 1, "align": 1, "multiple": 1, "pad_mode": None}  # The default for each name.
_BY_KEY = ("scale", "out_axes", "unslice_mode")


@dataclass(frozen=True, kw_only=True)
class Sized(Declaration):
    """Axes after a `...` in `size` are negative, here and in every field that goes by axis.

    Attributes:
        size: The window or tile, with an entry for each axis.
        cut: The axes that are cut.
        by_name: For windows by name, the size and the other arguments as the user gave them.
        rank: For windows by name, the rank of the arrays on whose axes the names were placed.
    """

    size_name: ClassVar[str]  # The slicer's argument for `size`.
    size: Sequence[Any]
    cut: tuple[int, ...]
    by_name: Any = None
    rank: int | None = None

    @classmethod
    def of(cls, size: Any, **arguments: Any) -> Self:
        """Parse a slicer's arguments. Until an input comes, names count as the last axes."""
        if not isinstance(size, Mapping):
            return cls.parse(size, **arguments)
        return replace(cls.placed((dict(size), arguments), (..., *size), None), names=list(size))

    @classmethod
    def placed(cls, by_name: Any, layout: Layout, rank: int | None) -> Self:
        """Parse arguments by name, for arrays whose names lie as in `layout`."""
        size, arguments = _by_position(by_name[0], by_name[1], layout)
        return replace(cls.parse(size, **arguments), by_name=by_name, layout=layout, rank=rank)

    @classmethod
    def parse(cls, size: Sequence[Any], **arguments: Any) -> Self:
        """Parse arguments that go by position. By default, `arguments` are the other fields, already checked."""
        size = sizes(size, cls.size_name)
        if not (cut := tuple(axis for axis, length in numbered(size).items() if length != -1)):
            raise SlicingError(f"{cls.size_name} cuts no axis. Give a size for at least one.")
        return cls(size=size, cut=cut, **arguments)

    def cut_sizes(self) -> dict[int, int]:
        return {at: self.size[at] for at in self.cut}

    def fits(self, rank: int) -> bool:
        return rank >= len(self.size) - 1 if ... in self.size else rank == len(self.size)

    def lengths(self, context: PlanContext) -> dict[int, int]:
        if self.names:
            raise SlicingError(
                f"its windows go by the names {list(self.names)}, which only a DataArray in `sliced`, a Network or "
                "forward_slicers has. Use one of those, or give the windows by position."
            )
        if self.rank not in (None, len(context.shape)):
            raise SlicingError(
                f"its windows go by name, but the level around it has changed the rank from {self.rank} to "
                f"{len(context.shape)}, so the names are lost. Give the windows by position."
            )
        for label, shape in context.shapes.items():
            if not self.fits(len(shape)):
                raise SlicingError(
                    f"key {label} has shape {shape}, but {self.size_name} has {len(numbered(self.size))} "
                    "entries. Give one entry for each axis, batch and channels too, with -1 for an axis that is not "
                    "cut, or `...` for any number of those."
                )
        return dict(zip(self.cut, cut_lengths(context.shapes, self.cut), strict=True))


def on_axes(slicer: Any, dims: Sequence[Hashable], from_end: bool) -> Any:
    """Copy a slicer with windows by name into one by position, for arrays with `dims`. The two share their memory.

    The layout has a `...` at its start if `from_end`, or else at its end, so that other arrays may have other ranks.
    """
    own, declared = object.__new__(type(slicer)), slicer._fe_declared
    entries = [name if name in declared.names else None for name in dims]
    places = [at for at, name in enumerate(dims) if name in declared.names]
    layout = (..., *entries[places[0] :]) if from_end else (*entries[: places[-1] + 1], ...)
    vars(own).update(vars(slicer), _fe_settled=settled(slicer), _fe_memory=memory_of(slicer))
    own._fe_declared = declared.placed(declared.by_name, layout, len(dims))
    return own


def _by_position(
    window: Mapping[Any, Any], arguments: Mapping[str, Any], layout: Layout
) -> tuple[Layout, dict[str, Any]]:
    """Convert a window or tile by name, and the slicer's other arguments, to the axes of `layout`."""
    if not window or not all(isinstance(name, str) for name in window):
        raise TypeError(
            f"Windows by name take the names of dimensions, such as {{'y': 256, 'x': 256}}, but got {window!r}."
        )
    strides = _by_name(arguments.get("strides"), "strides", list(window), None) or {}
    cut = [name for name, size in window.items() if size != -1 and strides.get(name) != 0]
    order = [cut.index(name) for name in layout if name in cut]

    def laid_out(entries: Mapping[Any, Any], missing: Any) -> Layout:
        return tuple(name if name is ... else entries.get(name, missing) for name in layout)

    def converted(argument: str, value: Any, may_have_keys: bool = True) -> Any:
        is_by_key = argument in _BY_KEY and isinstance(value, Mapping) and may_have_keys
        if is_by_key and argument != "unslice_mode" and 0 < len(value.keys() & window.keys()) < len(value):
            raise SlicingError(
                f"{argument} has the entries {list(value)}. Give it dimensions of {list(window)}, or keys."
            )
        if is_by_key and (argument == "unslice_mode" or not value or not window.keys() >= value.keys()):
            return {key: converted(argument, own, False) for key, own in value.items()}
        if argument == "unslice_mode":
            return np.transpose(value, order) if is_many(value) and np.ndim(value) == len(order) else value
        if argument == "out_axes":
            axes = _by_name(value, argument, cut, cut)
            return value if axes is None else tuple(axes[cut[number]] for number in order)
        if argument not in (*_BY_AXIS, "strides", "halo"):
            return value
        sized = [name for name, size in window.items() if size != -1]
        entries = _by_name(value, argument, list(window), None if argument in _BY_AXIS else sized)
        return value if entries is None else laid_out(entries, _BY_AXIS.get(argument, 0))

    return laid_out(window, -1), {argument: converted(argument, value) for argument, value in arguments.items()}


def _by_name(value: Any, argument: str, names: list[Any], needed: Sequence[Any] | None) -> dict[Any, Any] | None:
    """An argument as a dict by name, or None if it is one value for all axes."""
    if isinstance(value, Mapping):
        if not set(needed or ()) <= value.keys() <= set(names):
            raise SlicingError(
                f"{argument} has the names {list(value)}. Give it {list(needed or names)}, like the window."
            )
        return dict(value)
    if not is_many(value) or not listed(value):
        return None
    if len(entries := list(value)) != len(names):
        raise SlicingError(f"{argument}={value!r} must be one value, a dict by name, or an entry for each of {names}.")
    return dict(zip(names, entries, strict=True))


def with_names(value: Any, layout: Sequence[Any]) -> Any:
    """Turn a tuple with an entry for each place in `layout` into a dict by name. A dict by key keeps its keys."""
    if isinstance(value, Mapping):
        return {key: with_names(own, layout) for key, own in value.items()}
    if not isinstance(value, tuple):
        return value
    return {name: entry for name, entry in zip(layout, value, strict=True) if isinstance(name, str)}
