"""xarray's DataArray, with the georeferencing that rioxarray and the CF conventions put on it."""

import copy
import itertools
import re
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._registry import backend_of
from fe_slicing.errors import SlicingError
from fe_slicing.wrappers import _nodata as nodata
from fe_slicing.wrappers._base import ResultAxis, Wrapper
from fe_slicing.wrappers._space import Dimension, Space

Axes = Mapping[Hashable, ResultAxis]  # Keyed by the names of the input's dimensions.
# These describe the input's values, which the model has replaced: a result's 0 is no longer "no data".
_VALUE_ATTRS = re.compile(
    r"_FillValue|missing_value|fill_value|nodata(vals)?|_Unsigned|scales|offsets|valid_(range|min|max)|actual_range|flag_\w+|STATISTICS_\w+"
)
# These name the measured quantity. They are dropped too, as the model's output may be another quantity.
_QUANTITY_ATTRS = re.compile(
    r"units?|units_metadata|standard_name|long_name|cell_methods|GRIB_(units|name|shortName|cfName|cfVarName|paramId)",
    re.IGNORECASE,
)
_GRID_ATTRS = {"transform", "res", "resolution", "step", "spacing", "bounds", "actual_range", "gcps", "rpcs"}
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
_KINDS = {"z": "space", "y": "space", "x": "space", "t": "time", "time": "time"}
_KINDS |= dict.fromkeys(["c", "channel", "band"], "channel")
_MAP_AXES = {
    "X": ("x", "longitude", "lon", "projection_x_coordinate"),
    "Y": ("y", "latitude", "lat", "projection_y_coordinate"),
}


class XarrayWrapper(Wrapper):
    _fe_needs_names = True

    def owns(self, x: Any) -> bool:
        return isinstance(x, sys.modules["xarray"].DataArray | sys.modules["xarray"].Dataset)

    def unwrap(self, x: Any) -> Any:
        """An array that is still in its file is cut through its variable, since `data` would read it whole."""
        return x.data if x._in_memory or x.chunks else x.variable

    def axis_names(self, x: Any) -> Sequence[Hashable]:
        if isinstance(x, Mapping):
            raise TypeError(
                "a Dataset is several arrays. Pass one, as in ds['name']; or ds.to_dataarray(), or dict(ds)."
            )
        return x.dims

    def transpose(self, x: Any, names: Sequence[Hashable]) -> Any:
        return x.transpose(*names)

    def _fe_checked(self, x: Any) -> Any:
        return nodata.guarded(x)

    def wrap(self, result: Any, like: Any, axes: Sequence[ResultAxis]) -> Any:
        if backend_of(result).is_live(result, gradients=True):
            return result
        spare = (name for number in itertools.count() if (name := f"dim_{number}") not in {*like.dims, *like.coords})
        dims = [next(spare) if axis.source is None else like.dims[axis.source] for axis in axes]
        own = {name: axis for name, axis in zip(dims, axes, strict=True) if axis.source is not None}
        wrapped = sys.modules["xarray"].DataArray(to_number(result), _coordinates(like, own), dims).transpose(*dims)
        wrapped.name, wrapped.attrs = like.name, _attributes(like, own)
        if "grid_mapping" in like.encoding:  # The rest of the encoding says how the input's values were stored.
            wrapped.encoding["grid_mapping"] = like.encoding["grid_mapping"]
        return wrapped

    def _fe_marked(self, result: Any, like: Any, inputs: Sequence[Any], axes: Sequence[ResultAxis]) -> Any:
        if self.owns(result):
            own = {name: axis for name, axis in zip(result.dims, axes, strict=True) if axis.source is not None}
            nodata.pass_on_nan(inputs, like, result, own)
        return result

    def _fe_declaring(self, result: Any, nodata: Any) -> Any:
        if self.owns(result) and nodata is not None:
            result.attrs["nodata"] = nodata
        return result

    def _fe_space(self, x: Any) -> Space:
        dimensions = [_dimension(x, name) for name in x.dims]
        if not (names := _map_dims(x)) or not (mapping := nodata.grid_mapping(x)):
            return Space(tuple(dimensions))
        axes = x.dims.index(names[0]), x.dims.index(names[1])
        return Space.of_map(dimensions, axes, _transform(x, names, mapping), mapping.get("crs_wkt"))


def _even(x: Any, name: Hashable) -> tuple[float, float] | None:
    """The start and step of a coordinate of evenly spaced numbers."""
    if name not in x.coords or x.coords[name].dtype.kind not in "iuf" or x.sizes[name] < 2:
        return None
    values = x.coords[name].values
    start, step = float(values[0]), (float(values[-1]) - float(values[0])) / (len(values) - 1)
    return (start, step) if np.abs(values - start - step * np.arange(len(values))).max() < abs(step) / 100 else None


def _dimension(x: Any, name: Hashable) -> Dimension:
    kind = "space" if name in _map_dims(x) else _KINDS.get(str(name).lower())
    if kind == "channel" or (even := _even(x, name)) is None:
        return Dimension(str(name), kind)
    return Dimension(
        str(name), kind, abs(even[1]), even[0] * float(np.sign(even[1])), x.coords[name].attrs.get("units")
    )


def _transform(x: Any, names: Sequence[Hashable], mapping: Mapping[str, Any]) -> np.ndarray:
    """The transform from a column and a row to the map.

    The stored transform is exact, but goes stale when the array is cropped or flipped. So where the coordinates
    disagree with it, the coordinates are used.
    """
    matrix = np.eye(3)
    if "GeoTransform" in mapping:
        matrix[:2] = np.array(mapping["GeoTransform"].split(), float).reshape(2, 3)[:, [1, 2, 0]]
    if matrix[0, 1] or matrix[1, 0]:
        return _rotated(x, names, matrix) if {"xc", "yc"} <= x.coords.keys() else matrix
    for number, name in enumerate(names):
        if name not in x.coords:
            continue
        if (even := _even(x, name) if x.sizes[name] > 1 else (float(x[name][0]), matrix[number, number])) is None:
            return np.eye(3)
        own = np.array([even[1], even[0] - even[1] / 2])
        if np.abs((own - matrix[number, [number, 2]]) * [x.sizes[name], 1]).max() > abs(even[1]) / 100:
            matrix[number, [number, 2]] = own
    return matrix


def _rotated(x: Any, names: Sequence[Hashable], stored: np.ndarray) -> np.ndarray:
    """The transform of a rotated raster, corrected for any crop or flip.

    rioxarray stores each cell's position in the coordinates `xc` and `yc`, which show which of the original cells
    remain.
    """
    centres = [x.coords[name].transpose(*names).values for name in ("xc", "yc")]
    to_stored, inverse = np.eye(3), np.linalg.inv(stored)
    for number, edge in enumerate((np.s_[:, 0], np.s_[0, :])):
        cells = (inverse[number, :2] @ [own[edge] for own in centres] + inverse[number, 2]).round(4)
        step = cells[1] - cells[0] if len(cells) > 1 else 1.0
        if not np.allclose(np.diff(cells), step, atol=0.01):
            return np.eye(3)
        to_stored[number, [number, 2]] = step, cells[0] - step / 2
    return stored @ to_stored


def _attributes(like: Any, axes: Axes) -> dict[Any, Any]:
    changed = [length for name, length in like.sizes.items() if name not in axes or not axes[name].is_unchanged]
    is_resampled = any(not axis.is_unchanged and axis.centres is not None for axis in axes.values())
    is_moved = is_resampled or any(name not in axes or not axes[name].is_unchanged for name in _map_dims(like))

    def holds(name: Any, value: Any) -> bool:
        if name in _NEUTRAL:
            return np.array_equal(value, _NEUTRAL[name])
        if name in _GRID_ATTRS - {"actual_range"}:
            return not is_moved
        if _VALUE_ATTRS.fullmatch(str(name)):
            return False
        is_list = isinstance(value, tuple | list)
        if is_list and len(value) in changed:  # It has an entry for each band, and the bands have changed.
            return False
        return (is_list and name == "long_name") or not _QUANTITY_ATTRS.fullmatch(str(name))  # rioxarray's band names.

    return {name: copy.deepcopy(value) for name, value in like.attrs.items() if holds(name, value)}


def _coordinates(like: Any, axes: Axes) -> Any:
    unchanged = {name for name, axis in axes.items() if axis.is_unchanged}
    changed = {name: own.variable for name, own in like.coords.items() if not unchanged.issuperset(own.dims)}
    kept = like.coords.to_dataset().drop_vars(list(changed)).copy()
    for variable in kept.variables.values():
        if "GeoTransform" in variable.attrs or "gcps" in variable.attrs:
            variable.attrs = _georeferenced(variable.attrs, like, axes)
    moved = {name: _moved(variable.to_base_variable(), axes) for name, variable in changed.items()}
    return kept.assign_coords({name: variable for name, variable in moved.items() if variable is not None}).coords


def _moved(variable: Any, axes: Axes) -> Any:
    """A coordinate at the centres of the result's cells, or None if it has no value there."""
    if any(name not in axes or axes[name].centres is None for name in variable.dims):
        return None
    moved = variable
    for at, name in enumerate(variable.dims):
        centres: Any = axes[name].centres
        if axes[name].is_unchanged:
            continue
        if ((whole := centres.astype(int)) == centres).all() and whole.min() >= 0 and whole.max() < moved.shape[at]:
            moved = moved.isel({name: whole})
        elif (values := _interpolated(_in_utc(moved), centres, at)) is not None:
            moved = type(variable)(variable.dims, _in_time_zone(values, getattr(variable.dtype, "tz", None)))
        else:
            return None
    moved = moved.copy()
    moved.attrs, moved.encoding = {name: value for name, value in variable.attrs.items() if name not in _GRID_ATTRS}, {}
    return moved


def _in_utc(variable: Any) -> np.ndarray:
    """A coordinate's values. NumPy has no time zones, so times that have one come in UTC."""
    if getattr(variable.dtype, "tz", None) is None:
        return variable.values
    return variable.to_index().tz_convert(None).to_numpy()


def _in_time_zone(values: np.ndarray, zone: Any) -> Any:
    """The reverse of `_in_utc`."""
    return values if zone is None else sys.modules["pandas"].DatetimeIndex(values, tz="UTC").tz_convert(zone)


def _interpolated(values: np.ndarray, centres: Any, axis: int) -> np.ndarray | None:
    length, whole = values.shape[axis], centres.astype(int)
    if values.dtype.kind not in "iufMm" or length < 2:
        return None
    values = values.astype(np.result_type(values, "m8[us]" if values.dtype.kind in "Mm" else float))
    steps = np.diff(values, axis=axis)
    if not _is_smooth(steps.astype(float), axis):
        return None
    below = whole.clip(0, length - 2)
    shares = (centres - below).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values.take(below, axis) + steps.take(below, axis) * shares


def _is_smooth(steps: np.ndarray, axis: int) -> bool:
    """Whether interpolation makes sense. It does not for class labels, or between the longitudes 179 and -179."""
    if ((steps >= 0).all(axis) | (steps <= 0).all(axis)).all():
        return True
    return bool(np.abs(np.diff(steps, axis=axis)).max(initial=0) <= np.abs(steps).max() / 2)


def _map_dims(like: Any) -> list[Hashable]:
    """The dimensions of x and y, or none."""

    def is_axis(name: Hashable, letter: str) -> bool:
        attrs = like.coords[name].attrs if name in like.coords else {}
        return attrs.get("axis") == letter or bool({name, attrs.get("standard_name")} & {*_MAP_AXES[letter]})

    found = [[name for name in like.dims if is_axis(name, letter)] for letter in _MAP_AXES]
    return [names[0] for names in found] if all(len(names) == 1 for names in found) else []


def _georeferenced(attrs: Mapping[Any, Any], like: Any, axes: Axes) -> dict[Any, Any]:
    """A grid mapping's attributes, updated for the result.

    The CRS stays valid. GDAL's transform refers to the corners of cells, while a ResultAxis refers to their centres.
    """
    own = [axes.get(name, ResultAxis(0)) for name in _map_dims(like) or like.dims]
    if all(axis.is_unchanged for axis in own):
        return dict(attrs)
    if any(axis.step is None and axis.centres is not None for axis in own):
        raise SlicingError(
            "the last windows are out of step with the others, so no transform describes this grid, and a GeoTIFF "
            "would misplace its cells. Use pad_mode='drop' or 'constant'. For a result with coordinates alone, drop "
            "the input's grid mapping, as with drop_vars('spatial_ref')."
        )
    kept = {name: value for name, value in attrs.items() if name not in {"GeoTransform", *_GRID_ATTRS}}
    if "GeoTransform" in attrs and _map_dims(like) and all(axis.step is not None for axis in own):
        to_input = np.eye(3)
        for number, axis in enumerate(own, 1):
            to_input[number, [0, number]] = axis.start + 0.5 - axis.step / 2, axis.step  # type: ignore[operator]
        transform = np.array(attrs["GeoTransform"].split(), float).reshape(2, 3) @ to_input
        kept["GeoTransform"] = " ".join(map(str, transform.ravel().tolist()))
    return kept


WRAPPER = XarrayWrapper()
