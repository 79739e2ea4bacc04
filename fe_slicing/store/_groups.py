"""The Zarr groups that an output's path lies in."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fe_slicing._files import is_litter


def _metadata(folder: Any) -> dict[str, object]:
    for name in ("zarr.json", ".zgroup"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def group_version(folder: Path) -> int | None:
    """The Zarr format of a group, or None if the folder is not a group."""
    found = _metadata(folder)
    return 2 if found.get("zarr_format") == 2 else 3 if found.get("node_type") == "group" else None


def is_consolidated(group: Path) -> bool:
    return bool(_metadata(group).get("consolidated_metadata")) or (group / ".zmetadata").exists()


def groups_around(path: Any) -> list[Path]:
    """The groups that hold `path`, if any, from the innermost to the root. The inner ones may not exist yet."""
    if not isinstance(path, Path):  # In an object store, an output is always an array or a group of its own.
        return []
    parents = list(path.resolve().parents)
    missing = list(itertools.takewhile(lambda folder: not folder.is_dir() or _is_empty(folder), parents))
    groups = list(itertools.takewhile(group_version, parents[len(missing) :]))
    return missing + groups if groups else []


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and all(map(is_litter, folder.iterdir()))


def folder_for(path: Path) -> Path:
    """The folder for work in progress. Inside a Zarr group it would confuse readers, so it goes beside the root."""
    beside = path.with_name(f"{path.name}.partial")
    if path.suffix == ".npy" or not (groups := groups_around(path)) or beside.exists():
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
