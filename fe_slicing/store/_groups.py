"""The Zarr group that an output's path lies in, and what that group needs to show the new array."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from fe_slicing._files import is_litter
from fe_slicing.errors import require


def _metadata(folder: Path) -> dict[str, object]:
    for name in ("zarr.json", ".zgroup"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def group_version(folder: Path) -> int | None:
    """The Zarr format of a group, or None if the folder is none."""
    found = _metadata(folder)
    return 2 if found.get("zarr_format") == 2 else 3 if found.get("node_type") == "group" else None


def groups_around(path: Path) -> list[Path]:
    """From the path's parent out to the root, or none if it lies in no group. The first few may not exist yet."""
    parents = list(path.resolve().parents)
    missing = list(itertools.takewhile(lambda folder: not folder.is_dir() or _is_empty(folder), parents))
    groups = list(itertools.takewhile(group_version, parents[len(missing) :]))
    return missing + groups if groups else []


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and all(map(is_litter, folder.iterdir()))


def folder_for(path: Path) -> Path:
    """Where the work in progress lies. A group's readers would stumble on it, so it is beside the whole hierarchy."""
    beside = path.with_name(f"{path.name}.partial")
    if path.suffix == ".npy" or beside.exists() or not (groups := groups_around(path)):
        return beside
    root, nearest = groups[-1], next(filter(Path.is_dir, groups))
    if not os.access(root.parent, os.W_OK) or root.parent.stat().st_dev != nearest.stat().st_dev:
        return beside  # The result could not be renamed from there.
    return root.with_name("+".join([root.name, *map(quote, path.relative_to(root).parts)]) + ".partial")


@contextlib.contextmanager
def without_format_warnings() -> Iterator[None]:
    """Zarr warns that its format 3 does not yet specify consolidated metadata and strings. xarray expects both.

    It also warns of each file in a group that is not its own, such as a file manager's.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part|.*does not have a Zarr V3 spec")
        warnings.filterwarnings("ignore", "Object at .* is not recognized as a component")
        yield


def add_missing_groups(path: Path) -> None:
    groups = groups_around(path)
    for folder in reversed(groups):
        if group_version(folder) is None:
            require("zarr", "zarr").create_group(str(folder), zarr_format=group_version(groups[-1]))


def refresh_listings(path: Path) -> None:
    """Consolidated metadata would hide a new array, and describe a replaced one wrongly."""
    for folder in groups_around(path):
        if _metadata(folder).get("consolidated_metadata") or (folder / ".zmetadata").exists():
            with without_format_warnings():
                require("zarr", "zarr").consolidate_metadata(str(folder), zarr_format=group_version(folder))
