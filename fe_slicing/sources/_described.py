"""A lazy array's metadata: where its cells lie in space, and which value means no data."""

import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from fe_slicing.sources._locations import is_from, is_zarr
from fe_slicing.wrappers._base import space_in
from fe_slicing.wrappers._registry import wrapper_of
from fe_slicing.wrappers._space import Dimension, Space

# The names of the Zarr attributes in which `store` saves this metadata.
SPACE, NODATA = "fe_slicing_space", "fe_slicing_nodata"


class Described:
    """The base of our own lazy arrays."""

    space: Space | None = None
    nodata: Any = None


def stored_nodata(x: Any) -> Any:
    if is_zarr(x):
        return json.loads(x.attrs.get(NODATA, "null"))  # Saved as a string, since strict JSON has no NaN.
    return x.nodata if isinstance(x, Described) else None


def space_of(x: Any, rank: int) -> Space:
    if (wrapper := wrapper_of(x)) is not None:
        found = space_in(wrapper, x)
    elif is_zarr(x):
        found = Space.from_json(x.attrs[SPACE]) if SPACE in x.attrs else _in_pyramid(x)
    else:
        found = x.space if isinstance(x, Described) else None
    return found if found is not None and len(found.dimensions) == rank else Space.unknown(rank)


def _in_pyramid(array: Any) -> Space | None:
    """The axes of an array that is one level of an OME-Zarr image (version 0.4 or 0.5), or None.

    The image's metadata is in the array's parent or grandparent group.
    """
    is_local = is_from(array.store, "zarr.storage", "LocalStore")
    path = array.store.root.absolute() / array.path if is_local else PurePosixPath(array.path)
    for above in path.parents[:2]:
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
            store, inside = (above, "") if is_local else (array.store, "/".join(above.parts))
            attrs = sys.modules["zarr"].open_group(store, path=inside, mode="r").attrs
            for image in attrs.get("ome", attrs)["multiscales"]:
                for level in image["datasets"]:
                    if above / level["path"] == path:
                        return _of_level(image, level)
    return None


def _of_level(image: Mapping[str, Any], level: Mapping[str, Any]) -> Space:
    dimensions = [Dimension(own["name"], own.get("type"), unit=own.get("unit")) for own in image["axes"]]
    for change in [*level["coordinateTransformations"], *(image.get("coordinateTransformations") or ())]:
        dimensions = [_changed(own, change, at) for at, own in enumerate(dimensions)]
    return Space(tuple(dimensions))


def _changed(own: Dimension, change: Mapping[str, Any], at: int) -> Dimension:
    scale, shift = (change[name][at] if name in change else same for name, same in (("scale", 1), ("translation", 0)))
    return own._replace(step=own.step * scale, start=own.start * scale + shift)
