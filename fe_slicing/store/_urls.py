"""A place in an object store, with the few methods of a Path that a journal and Zarr need."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from fe_slicing._files import replacing
from fe_slicing.errors import SlicingError, require

_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_REQUESTS = 16  # How many are in flight at once.


@dataclass(frozen=True)
class Url:
    """An object, or the "folder" of all objects under a prefix. `root` is the bucket, as in "s3://bucket"."""

    root: str
    key: PurePosixPath
    # Clients, shared with derived Urls.
    _stores: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        # Strip the password and the query before showing the URL, since either may hold a secret.
        parts, shown = urlsplit(text), re.sub(r"//[^/@]*:.*@", "//", text.partition("?")[0])
        if parts.scheme not in _SCHEMES or shown != text or "#" in text:
            raise SlicingError(
                f"{shown!r} is a URL that store cannot write to. Give a local path, or one like s3://bucket/out.zarr, "
                "with s3, gs or az, and no query or password. Or make the array with zarr.create_array, and pass that."
            )
        key = PurePosixPath(parts.path.strip("/"))
        if not parts.netloc or key.suffix != ".zarr" or ".." in key.parts:
            raise SlicingError(
                f"{shown!r} must name a bucket and end in .zarr, as s3://bucket/out.zarr does. Other formats are "
                "written locally, and can then be copied."
            )
        if found := re.search(r"[^A-Za-z0-9/!_.'()=+,@:&$; -]", str(key)):
            raise SlicingError(f"{shown!r} has a {found[0]!r}, which obstore would escape. Choose another name.")
        require("obstore", "cloud")
        return cls(f"{parts.scheme}://{parts.netloc}", key)

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.root, self.key)  # A worker uses its own credentials.

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=self.key / name)

    def with_name(self, name: str) -> "Url":
        return replace(self, key=self.key.with_name(name))

    def resolve(self) -> "Url":
        return self

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def _client(self, url: str) -> Any:
        if url not in self._stores:
            # Allow plain HTTP if the user has configured an http:// endpoint, such as a local MinIO.
            is_plain = any(
                os.environ.get(name, "").startswith("http://") for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            )
            options = {"allow_http": True} if is_plain else None
            self._stores[url] = require("obstore.store", "cloud").from_url(url, client_options=options)
        return self._stores[url]

    @property
    def _bucket(self) -> Any:
        return self._client(self.root)

    def for_zarr(self, mode: str) -> Any:
        return require("zarr.storage", "cloud").ObjectStore(self._client(str(self)), read_only=mode == "r")

    def objects(self) -> list["Url"]:
        """Every object under this prefix."""
        pages = self._bucket.list(f"{self.key}/", chunk_size=1000)
        return [replace(self, key=PurePosixPath(entry["path"])) for page in pages for entry in page]

    def iterdir(self) -> Iterator["Url"]:
        found = self._bucket.list_with_delimiter(f"{self.key}/")
        keys = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        return (replace(self, key=PurePosixPath(key)) for key in keys if PurePosixPath(key) != self.key)

    def glob(self, pattern: str) -> Iterator["Url"]:
        return (entry for entry in self.iterdir() if fnmatch.fnmatchcase(entry.name, pattern))

    def is_dir(self) -> bool:
        return any(self.iterdir())

    def is_file(self) -> bool:
        try:
            self._bucket.head(str(self.key))
        except FileNotFoundError:
            return False
        return True

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def read_bytes(self) -> bytes:
        return bytes(self._bucket.get(str(self.key)).bytes())

    def write_bytes(self, data: bytes) -> None:
        """An object appears whole or not at all."""
        self._bucket.put(str(self.key), data)

    def unlink(self, missing_ok: bool = True) -> None:
        if not missing_ok or self.is_file():
            self.delete([self])

    def delete(self, objects: Sequence["Url"]) -> None:
        if objects:
            self._bucket.delete([str(own.key) for own in objects])

    def copy_to(self, target: "Url", objects: Sequence["Url"]) -> None:
        """Copy these objects from this prefix to `target`. The copy is made on the server, with no download."""
        keys = [(str(own.key), str(target.key / own.key.relative_to(self.key))) for own in objects]
        in_parallel(lambda pair: self._bucket.copy(*pair), keys)


def in_parallel(request: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(request, items))


def for_zarr(path: Path | Url, mode: str = "r+") -> Any:
    """A place in the form that Zarr and xarray take."""
    return path.for_zarr(mode) if isinstance(path, Url) else str(path)


def put(path: Path | Url, data: bytes) -> None:
    """Write a file so that it is whole or absent, whenever the process is killed."""
    if isinstance(path, Url):
        path.write_bytes(data)
        return
    with replacing(path) as partial:
        partial.write_bytes(data)
