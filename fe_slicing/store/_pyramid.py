"""OME-Zarr: a group with the result at ever coarser levels, and the axes and scales that viewers need."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from fe_slicing.errors import SlicingError, require
from fe_slicing.sources._missing import holes_in
from fe_slicing.store._formats import Index, Where
from fe_slicing.store._groups import group_version
from fe_slicing.store._labelled import RECORD, VARIABLES
from fe_slicing.store._targets import Target
from fe_slicing.store._urls import for_zarr
from fe_slicing.store._views import StoredView
from fe_slicing.store._zarr import Zarr
from fe_slicing.wrappers._space import Dimension, Space

_ORDER = "fe_slicing_order"  # For each axis of the stored arrays, the result's axis that it holds.
_RANKS: dict[str | None, int] = {"time": 0, "channel": 2}
_SMALLEST_LEVEL = 128  # The last level's longest side is at most this.
_UNITS = {"nm": "nanometer", "um": "micrometer", "µm": "micrometer", "mm": "millimeter", "m": "meter", "s": "second"}
_UNITS |= {"metre": "meter", "meters": "meter", "km": "kilometer", "cm": "centimeter", "ms": "millisecond"}


class Pyramid(Zarr):
    """The OME-Zarr format. If the path already holds a plain Zarr array, it is read and resumed as a plain array."""

    def __init__(self) -> None:
        super().__init__(3)
        require("ome_zarr_models", "ome")

    def _order(self, path: Where) -> list[int] | None:
        return self._root(path).attrs.get(_ORDER) if group_version(path) else None

    def create(self, path: Where, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        order, dimensions = _axes(target)
        stored = _as_stored(target, order, dimensions)
        names = [str(level) for level in range(1 + len(_halvings(stored.shape, dimensions)))]
        attributes = {RECORD: json.dumps(record), VARIABLES: json.dumps(names), _ORDER: order}
        self._zarr.create_group(for_zarr(path), attributes=attributes)
        self._create_array(path / "0", stored, [block[axis] for axis in order], _named(dimensions))

    def _stored(self, path: Where, index: Index) -> Index:
        return index if (order := self._order(path)) is None else tuple(index[axis] for axis in order)

    def write(self, path: Where, index: Index, values: np.ndarray) -> None:
        super().write(path, index, values.transpose(self._order(path) or range(values.ndim)))

    def open(self, path: Where, mode: Literal["r", "r+"] = "r") -> Any:
        """The finest level, with its axes in the result's order."""
        array, order = super().open(path, mode), self._order(path)
        if order is None or order == sorted(order):
            return array
        back = np.argsort(order).tolist()

        def read(cells: Sequence[slice]) -> np.ndarray:
            return array[tuple(cells[axis] for axis in order)].transpose(back)

        shape, chunks = (tuple(own[axis] for axis in back) for own in (array.shape, array.chunks))
        return StoredView(shape, array.dtype, chunks, read, array)

    def result(self, path: Where, target: Target, labels: Any) -> Any:
        if self._order(path) is None:
            return super().result(path, target, labels)
        if isinstance(array := self.open(path), StoredView):
            array.space, array.nodata = target.space, target.nodata
        return array

    def complete(self, path: Where, reads: str, target: Target, labels: Any) -> None:
        if self._order(path) is None:
            super().complete(path, reads, target, labels)
            return
        super().complete(path, reads, target, None)
        order, dimensions = _axes(target)
        stored, finer, levels = _as_stored(target, order, dimensions), super().open(path), [dimensions]
        for level, axes in enumerate(_halvings(stored.shape, dimensions), 1):
            shape = tuple(-(-length // 2) if at in axes else length for at, length in enumerate(finer.shape))
            options = {**_named(dimensions), "overwrite": True}
            coarser = self._create_array(
                path / str(level), replace(stored, shape=shape, space=None), finer.chunks, options
            )
            _fill_in(coarser, finer, axes, target.nodata)
            levels.append([_halved(own, finer.dtype) if at in axes else own for at, own in enumerate(levels[-1])])
            finer = coarser
        self._root(path, "r+").attrs["ome"] = _metadata(levels, "mean" if finer.dtype.kind in "fc" else "nearest")


def _named(dimensions: Sequence[Dimension]) -> dict[str, Any]:
    return {"dimension_names": [own.name for own in dimensions]}


def _as_stored(target: Target, order: Sequence[int], dimensions: Sequence[Dimension]) -> Target:
    space = target.space and replace(
        target.space, dimensions=tuple(dimensions), axes=tuple(map(order.index, target.space.axes))
    )
    return replace(target, shape=tuple(target.shape[axis] for axis in order), space=space)


def _axes(target: Target) -> tuple[list[int], list[Dimension]]:
    """The result's axes in OME-Zarr's order (time, channel, space), and the Dimension of each."""
    rank = len(target.shape)
    own = (target.space or Space.unknown(rank)).dimensions
    spatial = [at for at in range(rank) if own[at].kind == "space"]
    if len(spatial) < 2:
        cut = [at for at in range(rank) if own[at].is_cut and own[at].kind != "channel"] or [rank - 2]
        end = rank - 1 if len(cut) > 1 and cut[-1] == rank - 2 else rank  # Channels may come last.
        spatial = list(range(max(0, end - 3, min(cut[0], end - 2 - (rank == 5))), end))
    others = sorted((at for at in range(rank) if at not in spatial), key=lambda at: _RANKS.get(own[at].kind, 1))
    if not 2 <= len(spatial) <= 3 or len(others) > 2:
        raise SlicingError(
            f"OME-Zarr holds two or three axes of space, with at most one of channels and one of time, but the result "
            f"has shape {target.shape}. Write it to a plain .zarr."
        )
    if {own[at].name for at in spatial} <= set("xyz"):
        spatial.sort(key=lambda at: "zyx".index(str(own[at].name)))
    is_time = len(others) == 1 and own[others[0]].kind == "time"
    roles = [("t", "time")] if is_time else [("t", "time"), ("c", "channel")][2 - len(others) :]
    roles += [(name, "space") for name in "zyx"[-len(spatial) :]]
    pairs = zip(order := others + spatial, roles, strict=True)
    return order, [own[at]._replace(name=name, kind=kind) for at, (name, kind) in pairs]


def _halvings(shape: Sequence[int], dimensions: Sequence[Dimension]) -> list[list[int]]:
    """For each coarser level, the axes to halve. An axis with coarse spacing is left until the others catch up."""
    lengths = {at: shape[at] for at, own in enumerate(dimensions) if own.kind == "space"}
    steps, found = {at: dimensions[at].step for at in lengths}, []
    while max(lengths.values()) > _SMALLEST_LEVEL:
        finest = min(steps[at] for at in lengths if lengths[at] > 1)
        found.append([at for at in lengths if lengths[at] > 1 and steps[at] <= 1.9 * finest])
        for at in found[-1]:
            lengths[at], steps[at] = -(-lengths[at] // 2), 2 * steps[at]
    return found


def _halved(own: Dimension, dtype: np.dtype[Any]) -> Dimension:
    """A dimension one level coarser. Averaging floats shifts the start by half a cell; subsampling labels does not."""
    return own._replace(step=2 * own.step, start=own.start + own.step / 2 * (dtype.kind in "fc"))


def _fill_in(coarser: Any, finer: Any, axes: Sequence[int], nodata: Any) -> None:
    """Downsample `finer` into `coarser` chunk by chunk, so that only a few chunks are in memory."""
    for corner in itertools.product(*map(range, [0] * coarser.ndim, coarser.shape, coarser.chunks)):
        index = tuple(slice(start, start + size) for start, size in zip(corner, coarser.chunks, strict=True))
        is_exact = coarser.dtype.kind not in "fc"
        values = finer[
            tuple(
                slice(2 * own.start, 2 * own.stop, 1 + is_exact) if at in axes else own for at, own in enumerate(index)
            )
        ]
        coarser[index] = values if is_exact else _means(values, axes, nodata)


def _means(values: np.ndarray, axes: Sequence[int], nodata: Any) -> np.ndarray:
    """Average pooling by a factor of 2 on `axes`. Cells with no data are left out of each mean."""
    values = values.astype(np.result_type(values.dtype, "float32"), copy=False)
    counts = np.ones([length if at in axes else 1 for at, length in enumerate(values.shape)], "uint8")
    if nodata is not None:
        counts = (~holes_in(values, [nodata])).astype("uint8")
        values = np.where(counts, values, 0)
    for axis in axes:
        values, counts = (_pairs_added(own, axis) for own in (values, counts))
    return np.where(counts, values / np.maximum(counts, 1), math.nan if nodata is None else nodata)


def _pairs_added(x: np.ndarray, axis: int) -> np.ndarray:
    x = np.moveaxis(x, axis, 0)
    total = x[::2].copy("K")
    total[: len(x) // 2] += x[1::2]
    return np.moveaxis(total, 0, axis)


def _metadata(levels: Sequence[Sequence[Dimension]], method: str) -> Any:
    models = require("ome_zarr_models.v05.multiscales", "ome")
    datasets = [
        models.Dataset.build(path=str(n), scale=[own.step for own in level], translation=[own.start for own in level])
        for n, level in enumerate(levels)
    ]
    axes = [{"name": own.name, "type": own.kind, "unit": _UNITS.get(own.unit, own.unit)} for own in levels[0]]  # type: ignore[arg-type]
    image = require("ome_zarr_models.v05.image", "ome").ImageAttrs(
        version="0.5", multiscales=[models.Multiscale(axes=axes, datasets=datasets, type=method)]
    )
    return image.model_dump(mode="json", exclude_none=True)
