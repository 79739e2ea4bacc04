"""Upper limits, so that a mistaken argument is refused at once instead of hanging or filling the memory."""

import math
import os
from pathlib import Path
from typing import Any

from fe_slicing.config._arguments import integer
from fe_slicing.errors import SlicingError

MOST_EPOCHS = 1_000_000
MOST_STEPS = MOST_SAMPLES = 1_000_000_000
MOST_LOG_STEPS = 1_000_000
MOST_WORKERS = 512
MOST_NAME_BYTES = 200  # File systems allow 255, and suffixes need the rest.


def bounded(value: Any, name: str, least: int, most: int) -> int:
    if (number := integer(value, name, least)) > most:
        raise SlicingError(f"{name} is {number:,}, above the limit of {most:,}. Give a smaller number.")
    return number


def not_nan(value: Any, name: str) -> float:
    if math.isnan(number := float(value)):
        raise SlicingError(f"{name} is NaN, which no value can be compared with. Give a number.")
    return number


def finite(value: Any, name: str) -> float:
    if not math.isfinite(number := float(value)):
        raise SlicingError(f"{name} must be finite, but got {number}.")
    return number


def file_name(value: Any, name: str) -> str:
    text = str(value)
    if "\0" in text or len(os.fsencode(Path(text).name)) > MOST_NAME_BYTES:
        raise SlicingError(
            f"{name} gives the file name {text[:40]!r}. The limit is {MOST_NAME_BYTES} bytes, with no null character."
        )
    return text


def folder(path: Path, name: str) -> Path:
    """Check now that the folder exists or can be made. Otherwise the first write would fail, an epoch later."""
    for part in path.parts:
        if "\0" in part or len(os.fsencode(part)) > 255:
            raise SlicingError(f"{name} has the part {part[:40]!r}. The limit is 255 bytes, with no null character.")
    for own in (path, *path.parents):
        if os.path.isfile(own):
            raise SlicingError(f"{name} needs {own} to be a folder, but it is a file. Choose another path.")
    return path
