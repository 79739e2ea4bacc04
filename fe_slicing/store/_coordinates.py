"""A result's coordinates and attributes, in forms that Zarr holds and that xarray reads back."""

import datetime
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, require
from fe_slicing.sources._locations import is_from
from fe_slicing.store._groups import without_format_warnings


def plain_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """As JSON holds them. What it has no type for becomes text."""
    return {str(name): _plain(value) for name, value in attrs.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        # As Python's own values, times in nanoseconds would be bare integers.
        value = (value.astype(str) if value.dtype.kind in "Mmc" else value).tolist()
    if isinstance(value, Mapping):
        return plain_attributes(value)
    if isinstance(value, list | tuple | range | set | frozenset):
        return list(map(_plain, sorted(value, key=str) if isinstance(value, set | frozenset) else value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def plain_coordinates(labels: Any) -> Any:
    """The coordinates of a DataArray as a Dataset, without the types that only pandas has."""
    given = labels.coords.to_dataset().drop_encoding()
    given = given.reset_index([name for name in given.dims if given.get_index(name).nlevels > 1])
    variables: dict[Any, Any] = {}
    for name, variable in given.variables.items():
        attrs = plain_attributes(variable.attrs)
        if str(attrs.get("bounds")) not in given.variables:  # That variable was not the DataArray's to hold.
            attrs.pop("bounds", None)
        if variable.dtype.kind == "O" or not isinstance(variable.dtype, np.dtype):
            variables.update(_without_pandas(name, variable, attrs))
        else:
            variables[name] = variable.to_base_variable().copy(deep=False)
            variables[name].attrs = attrs
    return sys.modules["xarray"].Dataset(coords=variables)


def as_index(variable: Any) -> Any:
    """A coordinate's values in one row, with the pandas type that fits them. NumPy would drop a time zone."""
    is_numpys = isinstance(variable.dtype, np.dtype) or variable.ndim != 1
    values = np.asarray(variable.values, object).ravel() if is_numpys else variable.to_index()
    return sys.modules["pandas"].Index(values.tolist(), tupleize_cols=False)


def _without_pandas(name: Any, variable: Any, attrs: dict[str, Any]) -> dict[Any, Any]:
    """One coordinate as NumPy's values, with attributes or further coordinates for what they leave out."""
    pandas = sys.modules["pandas"]
    index = as_index(variable)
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


def check_storable(key: Key, labels: Any) -> None:
    """Refuse coordinates that would not come back from Zarr as they are."""
    coordinates = plain_coordinates(labels)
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
    # xarray reads cftime's dates of the standard calendar as NumPy's, for the same moments.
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
