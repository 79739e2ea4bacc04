"""A result with named dimensions: a Zarr group of its own, with the array and its coordinates, as xarray reads them."""

import base64
import json
import re
import struct
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import BatchReader
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.sources._locations import is_from
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._coordinates import as_index, plain_attributes, plain_coordinates
from fe_slicing.store._groups import without_format_warnings

RECORD, VARIABLES = "fe_slicing", "fe_slicing_variables"  # The group's attributes. The result is the first variable.
_ENCODED = ("grid_mapping", "missing_value")  # Attributes that xarray moves to `encoding` as it reads them.
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}


def labels_of(blocks: Blocks, slicers: Sequence[KeyedSlicer], data: Data) -> dict[Key, Any]:
    """For each output that is a DataArray, one with all but its values. `slicers` and `data` are still wrapped."""
    if not any(slicer.axis_names for slicer in slicers):
        return {}
    batch, found = BatchReader(slicers, data, ReadOptions(gradients=False), plans=blocks.plans), {}
    for key, target in blocks.targets.items():
        owner = next(given for given, own in zip(slicers, blocks.slicers, strict=True) if own is blocks.owners[key])
        labels = wrapped(batch, owner, key, np.broadcast_to(np.zeros((), target.dtype), target.shape))
        if is_from(labels, "xarray", "DataArray"):
            names = (
                name for name in (key, labels.name, "result", "result_") if name not in {*labels.coords, *labels.dims}
            )
            found[key] = labels.rename(
                next(name for name in names if isinstance(name, str) and re.fullmatch(r"(?!__)\w[\w -]*", name))
            )
    return found


def labels_in_words(labels: Any) -> str:
    """For the record of a job."""
    total = 0
    for name, own in sorted(labels.coords.items(), key=lambda pair: str(pair[0])):
        if not isinstance(own.dtype, np.dtype):
            values = repr((str(own.dtype), as_index(own.variable).tolist())).encode()
        else:
            values = repr(own.values.tolist()).encode() if own.dtype.hasobject else own.values.tobytes()
        attrs = sorted((str(key), str(value)) for key, value in own.attrs.items())
        total = zlib.crc32(repr((name, own.dims, attrs)).encode() + values, total)
    return f"dimensions {labels.dims} and coordinates with checksum {total:08x}"


def create_group(path: Path, labels: Any, record: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Write the coordinates, and return the arguments with which Zarr is to create the result beside them."""
    coordinates = plain_coordinates(labels)
    # As text, since a dict could not be written on to netCDF.
    coordinates.attrs = {RECORD: json.dumps(record), VARIABLES: json.dumps([labels.name, *coordinates.variables])}
    with without_format_warnings():
        coordinates.compute().to_zarr(path, mode="w", zarr_format=version, consolidated=False)
    if version == 3:
        return {"attributes": stored_attributes(labels, version), "dimension_names": labels.dims}
    # In format 2, xarray takes the array's fill value for "missing".
    return {"attributes": stored_attributes(labels, version), "fill_value": _missing_value(labels)}


def stored_attributes(labels: Any, version: int) -> dict[str, Any]:
    """The attributes of the result's array, in the form that xarray reads."""
    attrs = {**{name: labels.encoding[name] for name in _ENCODED if name in labels.encoding}, **labels.attrs}
    attrs = plain_attributes({name: value for name, value in attrs.items() if not _changes_nothing(name, value)})
    attrs.pop("_FillValue", None)
    if others := [str(name) for name in plain_coordinates(labels).variables if name not in labels.dims]:
        attrs["coordinates"] = " ".join(others)
    if version == 2:
        attrs["_ARRAY_DIMENSIONS"] = list(labels.dims)
    elif isinstance(missing := _missing_value(labels), complex):
        attrs["_FillValue"] = [_as_base64(missing.real), _as_base64(missing.imag)]
    elif missing is not None:
        attrs["_FillValue"] = _as_base64(missing) if isinstance(missing, float) else missing
    return attrs


def _changes_nothing(name: Any, value: Any) -> bool:
    """xarray would still decode labels to floats for these."""
    return name in _NEUTRAL and np.array_equal(value, _NEUTRAL[name])


def _missing_value(labels: Any) -> Any:
    """The result's `_FillValue` as a number of its own kind; or None if it has none that a cell could hold."""
    value = labels.attrs.get("_FillValue", labels.encoding.get("_FillValue"))
    if value is None or np.size(value) != 1 or (value := np.asarray(value)).dtype.kind not in "biufc":
        return None
    try:
        return dtypes.representable(
            complex(value.item()) if labels.dtype.kind == "c" else value.item(), labels.dtype.name, ""
        )
    except SlicingError:
        return None


def _as_base64(number: float) -> str:
    """In Zarr's format 3, xarray expects a float's `_FillValue` as its bytes, since JSON has no NaN."""
    return base64.standard_b64encode(struct.pack("<d", number)).decode()


def open_labelled(path: Path, name: str, labels: Any) -> Any:
    """The stored values as they are, lazily, with the coordinates and attributes that a plain call would give."""
    xarray = sys.modules["xarray"]
    result = xarray.DataArray(
        xarray.open_zarr(path, chunks=None, decode_cf=False)[name].variable, labels.coords, name=name
    )
    result.attrs, result.encoding = dict(labels.attrs), {**result.encoding, **labels.encoding}
    return result
