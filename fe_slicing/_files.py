"""Users' paths, and writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fe_slicing.errors import SlicingError

_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|Icon\r|(eh)?thumbs\.db|desktop\.ini|\.directory|@eaDir", re.IGNORECASE
)


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+-]+(:/|::)", text))


def local_path(value: str | os.PathLike[str], remedy: str = "Give a local path, and copy it from there.") -> Path:
    """A path as a user wrote it. pathlib alone would take "s3:" and "~" for the names of folders."""
    if is_url(str(value)):
        raise SlicingError(f"{str(value)!r} is a URL, and only a local path can be written to safely. {remedy}")
    return Path(os.path.expanduser(value))


def is_litter(path: Path) -> bool:
    """Whether this is a file that a file manager creates by itself, such as `.DS_Store` or `desktop.ini`."""
    return bool(_LITTER.fullmatch(path.name))


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut. Windows and some network file systems cannot do that."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES):
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces `path`. It has the same suffixes, as Keras needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        sync(partial)
        os.replace(partial, path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)
