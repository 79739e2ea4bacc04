"""The checkpoint file: a ZIP of one JSON document and the raw bytes of its tensors. Nothing is pickled."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing._files import replacing
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._numpy._arrays import native
from fe_slicing.config._codec import decode, encode
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._earlier import rename_earlier

FILE_NAME = "checkpoint.zip"
_FORMAT, _VERSION = "fe_slicing checkpoint", 3
_REQUIRED = {1: (), 2: ("held",), 3: ("held", "job", "files")}


class _NotPlainData(TypeError):
    pass


def _encoder(tensors: list[Any]) -> Any:
    def other(value: Any) -> Any:
        backend = registry.find(value)
        if backend is None or backend.dtype(value) in ("object", "string"):
            if isinstance(value, dict):  # An OrderedDict, say.
                return encode(dict(value), other)
            raise _NotPlainData(f"A {type(value).__name__} cannot be kept in a checkpoint.")
        tensors.append(value)
        return {"$tensor": [len(tensors) - 1, backend.name, backend.dtype(value)]}

    return other


def is_plain_data(value: Any) -> bool:
    try:
        encode(value, _encoder([]))
    except (_NotPlainData, RecursionError):
        return False
    return True


def checksum(value: Any) -> int:
    """A CRC of the value and its tensors. The value must pass `is_plain_data`."""
    tensors = list[Any]()
    found = zlib.crc32(json.dumps(encode(value, _encoder(tensors))).encode())
    for tensor in tensors:
        found = zlib.crc32(snapshot(tensor).tobytes(), found)
    return found


def write(directory: Path, state: dict[str, Any]) -> None:
    path, tensors = directory / FILE_NAME, list[Any]()
    is_anothers = path.exists() and run_of(_read_document(path)["state"]) != state["run"]
    document = {"format": _FORMAT, "version": _VERSION, "state": encode(state, _encoder(tensors))}
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr("state.json", json.dumps(document, allow_nan=False))
        for number, tensor in enumerate(tensors):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, native(snapshot(tensor)), allow_pickle=False)
        if is_anothers:
            rename_earlier(path.with_suffix(""), [path.suffix])


def run_of(state: dict[str, Any]) -> str:
    """The id of the run that wrote a checkpoint. Before version 3 there was no id, so the shuffle seed serves."""
    return str(state.get("run", state.get("shuffle_seed")))


def _unreadable(path: Path, error: object) -> SlicingError:
    return SlicingError(
        f"{path} is damaged, or is not a checkpoint of fe_slicing ({error}). It has been left as it is. "
        "Restore a copy, or choose another directory."
    )


def _read_document(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            document = json.loads(archive.read("state.json"))
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        version = document["version"]
        for name in _REQUIRED.get(version, ()):
            if not isinstance(document["state"].get(name), dict):
                raise ValueError(f"it lacks the {name!r} that version {version} has")
    except PermissionError:
        raise
    except Exception as error:  # A damaged ZIP raises a dozen different types.
        raise _unreadable(path, error) from error
    if version not in _REQUIRED:
        raise SlicingError(
            f"{path} has format version {version}, and this fe_slicing reads versions up to {_VERSION}. Upgrade it."
        )
    return document


def read(directory: Path) -> dict[str, Any]:
    """The whole state, with every checksum verified. `directory` may also be the file itself."""
    path = directory if directory.is_file() else directory / FILE_NAME
    if not path.exists():
        raise SlicingError(f"{directory} holds no {FILE_NAME}. Give a directory that save_state wrote to.")
    document = _read_document(path)
    try:
        with zipfile.ZipFile(path) as archive:

            def tensor(tag: str, body: Any) -> Any:
                number, framework, dtype = body
                with archive.open(f"{number}.npy") as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                    file.read()  # zipfile verifies a member's checksum only when it is read to the end.
                backend = registry.named(framework)
                return (
                    backend.cast(backend.from_numpy(array), dtype) if dtype == "bfloat16" else backend.from_numpy(array)
                )

            return decode(document["state"], tensor)
    except Exception as error:
        raise _unreadable(path, error) from error
