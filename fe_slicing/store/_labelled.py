"""A result with named dimensions: a Zarr group of its own, with the array and its coordinates, as xarray reads them."""

import json
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import BatchReader
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.sources._locations import is_from
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._groups import without_format_warnings

RECORD, VARIABLES = "fe_slicing", "fe_slicing_variables"  # The group's attributes. The result is the first variable.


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
        values = repr(own.values.tolist()).encode() if own.dtype.hasobject else own.values.tobytes()
        attrs = sorted((str(key), str(value)) for key, value in own.attrs.items())
        total = zlib.crc32(repr((name, own.dims, attrs)).encode() + values, total)
    return f"dimensions {labels.dims} and coordinates with checksum {total:08x}"


def create_group(path: Path, labels: Any, record: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Write the coordinates, and return the arguments with which Zarr is to create the result beside them."""
    coordinates = labels.coords.to_dataset().drop_encoding()
    coordinates = coordinates.reset_index(
        [name for name in coordinates.dims if coordinates.get_index(name).nlevels > 1]
    )
    for variable in coordinates.variables.values():
        if variable.attrs.get("bounds") not in coordinates.variables:  # That variable was not the DataArray's to hold.
            variable.attrs.pop("bounds", None)
    # As text, since a dict could not be written on to netCDF.
    coordinates.attrs = {RECORD: json.dumps(record), VARIABLES: json.dumps([labels.name, *coordinates.variables])}
    with without_format_warnings():
        coordinates.compute().to_zarr(path, mode="w", zarr_format=version, consolidated=False)
    # A neutral scale_factor would still have xarray decode labels to floats.
    attrs = {name: value for name, value in labels.attrs.items() if name not in ("scale_factor", "add_offset")}
    attrs.update(labels.encoding)
    if others := [str(name) for name in coordinates.variables if name not in labels.dims]:
        attrs["coordinates"] = " ".join(others)
    attrs = json.loads(
        json.dumps(attrs, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )
    if version == 3:
        return {"attributes": attrs, "dimension_names": labels.dims}
    # In format 2, xarray takes the fill value for "missing".
    return {"attributes": {**attrs, "_ARRAY_DIMENSIONS": list(labels.dims)}, "fill_value": None}


def open_labelled(path: Path, name: str) -> Any:
    return sys.modules["xarray"].open_zarr(path, chunks=None, decode_coords="all", decode_timedelta=False)[name]
