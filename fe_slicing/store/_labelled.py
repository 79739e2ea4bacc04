"""A result with named dimensions: a Zarr group of its own, with the array and its coordinates, as xarray reads them."""

import base64
import datetime
import json
import re
import struct
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import SlicingError, require
from fe_slicing.sources._locations import is_from
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._groups import without_format_warnings
from fe_slicing.store._targets import Name, by_name
from fe_slicing.store._urls import for_zarr

RECORD, VARIABLES = "fe_slicing", "fe_slicing_variables"  # The group's attributes. The result is the first variable.
_ENCODED = ("grid_mapping", "missing_value")  # Attributes that xarray moves to `encoding` as it reads them.
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}  # These change no value, but make xarray decode integers to floats.


def labels_of(blocks: Blocks) -> dict[Name, Any]:
    """For each output that is a DataArray, a placeholder with its name, coordinates and attributes but no data."""
    if not any(slicer.axis_names for slicer in blocks.job.slicers):
        return {}
    blank = {name: np.broadcast_to(np.zeros((), own.dtype), own.shape) for name, own in blocks.targets.items()}
    outputs = {key: wrapped(blocks.job, blocks.owners[key], key, own) for key, own in blocks.rebuilt(blank).items()}
    found = {}
    for key, labels in by_name(outputs).items():
        if is_from(labels, "xarray", "DataArray"):
            names = [name for name in (key, labels.name, "result", "result_") if isinstance(name, str)]
            free = [name for name in names if name not in {*labels.coords, *labels.dims}]
            found[key] = labels.rename(next(name for name in free if re.fullmatch(r"(?!__)\w[\w -]*", name)))
    return found


def labels_in_words(labels: Any) -> str:
    """The dimensions and a checksum of the coordinates, for the journal."""
    total = 0
    for name, own in sorted(labels.coords.items(), key=lambda pair: str(pair[0])):
        if not isinstance(own.dtype, np.dtype):
            values = repr((str(own.dtype), _as_index(own.variable).tolist())).encode()
        else:
            values = repr(own.values.tolist()).encode() if own.dtype.hasobject else own.values.tobytes()
        attrs = sorted((str(key), str(value)) for key, value in own.attrs.items())
        total = zlib.crc32(repr((name, own.dims, attrs)).encode() + values, total)
    return f"dimensions {labels.dims} and coordinates with checksum {total:08x}"


def create_group(path: Path, labels: Any, record: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Write the coordinates, and return the arguments with which Zarr is to create the result beside them."""
    coordinates = _plain_coordinates(labels)
    # Stored as JSON text, since a dict attribute would stop the group from being exported to netCDF.
    coordinates.attrs = {RECORD: json.dumps(record), VARIABLES: json.dumps([labels.name, *coordinates.variables])}
    with without_format_warnings():
        coordinates.compute().to_zarr(for_zarr(path), mode="w", zarr_format=version, consolidated=False)
    # In format 2, xarray takes the array's fill value for "missing".
    options = {"dimension_names": labels.dims} if version == 3 else {"fill_value": _missing_value(labels)}
    return {"attributes": stored_attributes(labels, version), **options}


def stored_attributes(labels: Any, version: int) -> dict[str, Any]:
    """The attributes of the result's array, in the form that xarray reads."""
    attrs = {**{name: labels.encoding[name] for name in _ENCODED if name in labels.encoding}, **labels.attrs}
    neutral = [name for name, value in _NEUTRAL.items() if np.array_equal(attrs.get(name, ()), value)]
    attrs = _plain_attributes({name: value for name, value in attrs.items() if name not in neutral})
    attrs.pop("_FillValue", None)
    if others := [str(name) for name in _plain_coordinates(labels).variables if name not in labels.dims]:
        attrs["coordinates"] = " ".join(others)
    if version == 2:
        attrs["_ARRAY_DIMENSIONS"] = list(labels.dims)
    elif isinstance(missing := _missing_value(labels), complex):
        attrs["_FillValue"] = [_as_base64(missing.real), _as_base64(missing.imag)]
    elif missing is not None:
        attrs["_FillValue"] = _as_base64(missing) if isinstance(missing, float) else missing
    return attrs


def _missing_value(labels: Any) -> Any:
    """The result's `_FillValue`, converted for its dtype; or None if it has none, or the dtype cannot hold it."""
    value = labels.attrs.get("_FillValue", labels.encoding.get("_FillValue"))
    if value is None or np.size(value) != 1 or (value := np.asarray(value)).dtype.kind not in "biufc":
        return None
    number = complex(value.item()) if labels.dtype.kind == "c" else value.item()
    try:
        return dtypes.representable(number, labels.dtype.name, "")
    except SlicingError:
        return None


def _as_base64(number: float) -> str:
    """In Zarr's format 3, xarray expects a float's `_FillValue` as its bytes, since JSON has no NaN."""
    return base64.standard_b64encode(struct.pack("<d", number)).decode()


def open_labelled(path: Path, name: str, labels: Any) -> Any:
    """The stored values as they are, lazily, with the coordinates and attributes that a plain call would give."""
    xarray = sys.modules["xarray"]
    variable = xarray.open_zarr(for_zarr(path, "r"), chunks=None, decode_cf=False)[name].variable
    result = xarray.DataArray(variable, labels.coords, name=name)
    result.attrs, result.encoding = dict(labels.attrs), {**result.encoding, **labels.encoding}
    return result


def _plain_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes in JSON's types. A value of any other type becomes text."""
    return {str(name): _plain(value) for name, value in attrs.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        # `tolist` would turn times in nanoseconds into bare integers, so they become text first.
        value = (value.astype(str) if value.dtype.kind in "Mmc" else value).tolist()
    if isinstance(value, Mapping):
        return _plain_attributes(value)
    if isinstance(value, list | tuple | range | set | frozenset):
        return list(map(_plain, sorted(value, key=str) if isinstance(value, set | frozenset) else value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def _plain_coordinates(labels: Any) -> Any:
    """The coordinates of a DataArray as a Dataset, without the types that only pandas has."""
    given = labels.coords.to_dataset().drop_encoding()
    given = given.reset_index([name for name in given.dims if given.get_index(name).nlevels > 1])
    variables: dict[Any, Any] = {}
    for name, variable in given.variables.items():
        attrs = _plain_attributes(variable.attrs)
        if str(attrs.get("bounds")) not in given.variables:  # A DataArray cannot hold a bounds variable.
            attrs.pop("bounds", None)
        if variable.dtype.kind == "O" or not isinstance(variable.dtype, np.dtype):
            variables.update(_without_pandas(name, variable, attrs))
        else:
            variables[name] = variable.to_base_variable().copy(deep=False)
            variables[name].attrs = attrs
    return sys.modules["xarray"].Dataset(coords=variables)


def _as_index(variable: Any) -> Any:
    """A coordinate's values in one row, with the pandas type that fits them. NumPy would drop a time zone."""
    is_numpys = isinstance(variable.dtype, np.dtype) or variable.ndim != 1
    values = np.asarray(variable.values, object).ravel() if is_numpys else variable.to_index()
    return sys.modules["pandas"].Index(values.tolist(), tupleize_cols=False)


def _without_pandas(name: Any, variable: Any, attrs: dict[str, Any]) -> dict[Any, Any]:
    """One coordinate as NumPy's values, with attributes or further coordinates for what NumPy cannot express."""
    pandas = sys.modules["pandas"]
    index = _as_index(variable)
    parts = {name: index}
    if isinstance(index, pandas.IntervalIndex):
        parts = {name: index.mid, f"{name}_left": index.left, f"{name}_right": index.right}
        attrs = {**attrs, "closed": index.closed}
    elif index.inferred_type == "date":
        parts = {name: pandas.DatetimeIndex(index)}
    elif isinstance(index, pandas.PeriodIndex):
        parts, attrs = {name: index.to_timestamp()}, {**attrs, "period": index.freqstr}
    if (zone := getattr(parts[name], "tz", None)) is not None:
        parts = {own: values.tz_convert(None) for own, values in parts.items()}
        attrs = {**attrs, "time_zone": str(zone), "stored_time_zone": "UTC"}
    return {
        own: (variable.dims, np.asarray(values).reshape(variable.shape), attrs if own == name else {})
        for own, values in parts.items()
    }


def check_storable(key: Name, labels: Any) -> None:
    """Refuse coordinates that would not come back from Zarr as they are."""
    coordinates = _plain_coordinates(labels)
    for name in (*labels.dims, *coordinates.variables):
        if not isinstance(name, str) or "/" in name or name.startswith((".", "__")) or name in ("", "zarr.json"):
            raise SlicingError(
                f"The output {key!r} has the name {name!r}, which Zarr cannot hold. Rename it in the input."
            )
    for name, variable in coordinates.variables.items():
        if variable.dtype.kind not in "biufc" and (fault := _round_trip_fault(variable)) is not None:
            raise SlicingError(
                f"The output {key!r} has the coordinate {name!r}, which cannot be stored in Zarr: {fault} Convert it "
                f"to numbers, times or strings, or leave it out of the input with drop_vars({name!r})."
            )


def _are_equal(written: np.ndarray, found: np.ndarray) -> bool:
    if written.dtype.kind in "Mm":
        return found.dtype.kind == written.dtype.kind and np.array_equal(written, found, equal_nan=True)
    # xarray reads cftime dates of the standard calendar back as equal NumPy datetimes, which is no loss.
    is_cftime = all(is_from(value, "cftime", "datetime") for value in written.flat)
    return is_cftime or written.tolist() == found.tolist()


def _round_trip_fault(variable: Any) -> str | None:
    xarray, store = sys.modules["xarray"], require("zarr", "zarr").storage.MemoryStore()
    variable = variable.to_base_variable().compute()
    try:
        with without_format_warnings():
            xarray.Dataset({"values": variable}).to_zarr(store, consolidated=False)
            found = xarray.open_zarr(store, consolidated=False, chunks=None, decode_timedelta=True)["values"].variable
            return None if _are_equal(variable.values, found.values) else "it would be read back with other values."
    except (TypeError, ValueError, OverflowError) as error:
        return f"{str(error).rstrip('.')}."
