"""Keeping an earlier run's files under another name, so that a new run destroys nothing."""

import glob
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fe_slicing._files import sync_folder


def _move(targets: Mapping[Path, Path]) -> None:
    for path, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)
    for folder in {own.parent for pair in targets.items() for own in pair}:
        sync_folder(folder)


def rename_earlier(stem: Path, suffixes: Sequence[str]) -> None:
    """Rename each `<stem><suffix>` that exists to `<stem>_earlier_<n><suffix>`, all with the same free number."""
    names = (f"{stem}_earlier_{number}" for number in itertools.count(1))
    free = next(name for name in names if not any(os.path.exists(name + suffix) for suffix in suffixes))
    _move({path: Path(free + suffix) for suffix in suffixes if (path := Path(f"{stem}{suffix}")).exists()})


def renamed_from(stem: Path, suffix: str) -> list[Path]:
    """The files that `rename_earlier` has made of `<stem><suffix>`."""
    return sorted(stem.parent.glob(f"{glob.escape(stem.name)}_earlier_*{suffix}"))


def move_earlier(folder: Path, files: Sequence[Path]) -> None:
    """Move files into a new `<folder>/earlier_<n>`. TensorBoard would still read them if they were only renamed."""
    home = next(own for n in itertools.count(1) if not (own := folder / f"earlier_{n}").exists())
    _move({path: home / path.relative_to(folder) for path in files})
