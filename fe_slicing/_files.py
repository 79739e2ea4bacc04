"""Users' paths, and writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fe_slicing.errors import SlicingError


def local_path(value: str | os.PathLike[str], remedy: str = "Give a local path, and copy it from there.") -> Path:
    """A path as a user wrote it. pathlib alone would take "s3:" and "~" for the names of folders."""
    if re.match(r"[a-zA-Z][\w+-]+(:/|::)", str(value)):
        raise SlicingError(f"{str(value)!r} is a URL, and only a local path can be written to safely. {remedy}")
    path = Path(os.path.expanduser(value))
    literal = Path(value)
    if literal != path and any(
        Path(f"{literal}{end}").exists() and not Path(f"{path}{end}").exists() for end in ("", ".partial")
    ):
        raise SlicingError(
            f"{str(value)!r} means {path}, but earlier work lies in a folder that is named {literal.parts[0]!r}: "
            f"{literal.absolute()}. Move it to the first, or give the second."
        )
    return path


def working_directory() -> str | None:
    """None if it has been removed."""
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None


def back_in(directory: str | None) -> contextlib.AbstractContextManager[None]:
    """For reading an array that was opened by a relative path, after a model may have changed directory."""
    has_moved = directory is not None and working_directory() not in (directory, None) and os.path.isdir(directory)
    return contextlib.chdir(str(directory)) if has_moved else contextlib.nullcontext()


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`. It keeps the suffixes, as Keras needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
