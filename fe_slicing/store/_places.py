"""The `out` of `store`: a path or an array for each output."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fe_slicing import nest
from fe_slicing._files import is_url, local_path
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._options import as_written
from fe_slicing.sources._locations import is_from, pinned
from fe_slicing.store._choosing import format_for
from fe_slicing.store._geotiff import GeoTiff, OpenRaster, check_on_a_map
from fe_slicing.store._journal import named
from fe_slicing.store._outputs import check_outputs, check_path
from fe_slicing.store._targets import Name
from fe_slicing.store._urls import Url
from fe_slicing.wrappers._space import Space


class Places:
    """Where the outputs go, by their names.

    Attributes:
        paths: The outputs that go to paths, which are absolute, or to URLs.
        arrays: The outputs that go to arrays of the caller's.
    """

    def __init__(self, out: Any) -> None:
        self._out, self._given = out, _named_places(out, ())
        self._places = {name: _place(place) for name, place in self._given.items()}
        self.paths = {name: place for name, place in self._places.items() if isinstance(place, Path | Url)}
        self.arrays = {name: place for name, place in self._places.items() if name not in self.paths}

    def check(self, data: Data, overwrite: bool, resume: bool, job: str | None) -> None:
        """Refuse a place that cannot keep an output, or that is shared with an input or another output."""
        if named(job) and not self.paths:
            raise SlicingError("job is noted in a journal, which only a path has. Give a path, or leave job out.")
        check_outputs(self._places, data, overwrite, resume)

    def check_spaces(self, space: Space) -> None:
        """Refuse a GeoTIFF output if the input is not georeferenced."""
        for path in (path for path in self.paths.values() if isinstance(format_for(path), GeoTiff)):
            check_on_a_map(space, path, "the input")

    def check_names(self, outputs: Collection[Name]) -> None:
        if set(outputs) != self._places.keys():
            raise SlicingError(
                f"The outputs are {list(outputs)} (a bare output is 0), but store was given a place for "
                f"{list(self._places)}. Give a dict with a path or an array for each."
            )

    def with_opened(self, opened: Mapping[Name, Any]) -> Any:
        """`out`, with these arrays in the place of its paths."""
        return _rebuilt(self._out, (), {**self._given, **opened})


def _is_several(out: Any) -> bool:
    return isinstance(out, Mapping | tuple | list) and not hasattr(out, "shape")


def _named_places(out: Any, path: tuple[Any, ...]) -> dict[Name, Any]:
    """The paths and arrays in `out`, by the names of their outputs."""
    if not _is_several(out):
        return {as_written(path or (0,)): out}
    return {
        name: own
        for step, part in nest.children(out).items()
        for name, own in _named_places(part, (*path, step)).items()
    }


def _rebuilt(out: Any, path: tuple[Any, ...], opened: Mapping[Name, Any]) -> Any:
    if not _is_several(out):
        return opened[as_written(path or (0,))]
    return nest.rebuilder(out)({step: _rebuilt(own, (*path, step), opened) for step, own in nest.children(out).items()})


def _place(given: Any) -> Any:
    if is_from(given, "rasterio._io", "DatasetReaderBase"):
        return OpenRaster(given)
    if not isinstance(given, str | os.PathLike):
        return pinned(given)
    if isinstance(given, str) and is_url(given):
        return Url.parse(given)
    check_path(path := local_path(given, "Give the URL as a string."))
    return path.absolute()
