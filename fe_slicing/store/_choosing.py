"""Choosing an output's format, by its name."""

import re

from fe_slicing.errors import SlicingError
from fe_slicing.store._formats import Format, Npy, Where
from fe_slicing.store._geotiff import SUFFIXES, GeoTiff
from fe_slicing.store._groups import group_version, groups_around
from fe_slicing.store._pyramid import Pyramid
from fe_slicing.store._zarr import Zarr


def format_for(path: Where) -> Format:
    if path.suffix == ".npy":
        return Npy()
    if path.suffix.lower() in SUFFIXES and not path.name.lower().endswith((".ome.tif", ".ome.tiff")):
        return GeoTiff()
    groups = groups_around(path)
    version = (group_version(groups[-1]) if groups else None) or 3
    if path.name.endswith(".ome.zarr") and version == 3:
        return Pyramid()
    if path.suffix != ".zarr" and (not groups or re.match(r"zarr\.json$|\.|__", path.name)):
        raise SlicingError(
            f"Cannot tell which format to write to {path}. End the name in .zarr, .ome.zarr, .tif or .npy, or name an "
            "array inside a Zarr group that exists."
        )
    return Zarr(version)
