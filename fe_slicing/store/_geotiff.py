"""GeoTIFF. The job writes an uncompressed array, which can be resumed. That is made into the GeoTIFF at the end."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fe_slicing._files import sync
from fe_slicing.backend._agreement import unequal
from fe_slicing.errors import SlicingError, require
from fe_slicing.store._formats import Format, Index, Npy
from fe_slicing.store._targets import Name, Target
from fe_slicing.store._views import StoredView
from fe_slicing.wrappers._space import Space

SUFFIXES = (".tif", ".tiff")
_DOMAIN = "fe_slicing"  # The namespace of the GDAL tags that describe the job.
_TILE, _WRITTEN_BYTES, _CACHE_BYTES = 256, 1 << 21, 1 << 22
_MOST_BANDS = 65_535
_STAND_INS = {"bool": "uint8", "float16": "float32"}  # For the dtypes that GDAL lacks.
_SIDECARS = (".aux.xml", ".ovr", ".msk")


def check_on_a_map(space: Space, path: Any, what: str) -> None:
    if space.transform is None:
        raise SlicingError(
            f"{path} is a GeoTIFF, but {what} has no transform that places it on a map. Pass an open rasterio dataset "
            "or a rioxarray raster that has one, with both map axes evenly spaced; or write .zarr or .ome.zarr."
        )


class _Layout:
    """How a result lies in a raster: two of its axes are the rows and columns, and all the others make the bands."""

    def __init__(self, shape: Sequence[int], y: int, x: int) -> None:
        self.shape, self.y, self.x = shape, y, x
        self._others = [at for at in range(len(shape)) if at not in (y, x)]
        self._order, self.count = [*self._others, y, x], math.prod(shape[at] for at in self._others)

    def place(self, index: Index) -> tuple[list[int], tuple[tuple[int, int], ...]]:
        """The bands and the window that hold a box."""
        numbers = np.arange(1, self.count + 1).reshape([self.shape[at] for at in self._others])
        rows, columns = (range(self.shape[at])[index[at]] for at in (self.y, self.x))
        window = (rows.start, rows[-1] + 1), (columns.start, columns[-1] + 1)
        return np.ravel(numbers[tuple(index[at] for at in self._others)]).tolist(), window

    def write(self, dataset: Any, index: Index, values: np.ndarray) -> None:
        bands, window = self.place(index)
        values = values.transpose(self._order)
        dataset.write(values.reshape(-1, *values.shape[-2:]).astype(dataset.dtypes[0]), bands, window=window)

    def read(self, dataset: Any, index: Index) -> np.ndarray:
        bands, window = self.place(index)
        values = dataset.read(bands, window=window)[:, :: index[self.y].step, :: index[self.x].step]
        lengths = [len(range(self.shape[at])[index[at]]) for at in self._order]
        return values.reshape(lengths).transpose(np.argsort(self._order))

    def parts(self, itemsize: int) -> Iterator[Index]:
        """Boxes of a few whole tiles. They have all the bands, unless there are many."""
        sizes, room = [1] * len(self.shape), max(1, _WRITTEN_BYTES // (_TILE**2 * itemsize))
        for at in reversed(self._others):
            sizes[at] = min(room, self.shape[at])
            room //= sizes[at]
        sizes[self.y], sizes[self.x] = _TILE, room * _TILE
        for corner in itertools.product(*map(range, [0] * len(sizes), self.shape, sizes)):
            yield tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


class GeoTiff(Format):
    def __init__(self) -> None:
        require("rasterio", "geotiff")
        self.work = Npy()

    @property
    def _rasterio(self) -> Any:
        return require("rasterio", "geotiff")

    def check(self, path: Path, target: Target) -> None:
        space = target.space or Space.unknown(len(target.shape))
        check_on_a_map(space, path, f"the result, of shape {target.shape},")
        if not 0 < (count := _Layout(target.shape, *space.axes[::-1]).count) <= _MOST_BANDS:
            raise SlicingError(f"{path} would have {count:,} bands, and the limit is {_MOST_BANDS:,}. Write .zarr.")
        if isinstance(target.nodata, int) and abs(target.nodata) >= 10**15:
            raise SlicingError(f"rasterio cannot give {path} the nodata value {target.nodata}. Give a smaller `fill`.")

    def assembled(self, data: Path, target: Target) -> Path:
        rasterio, whole = self._rasterio, data.with_name("assembled")
        layout = _Layout(target.shape, *target.space.axes[::-1])  # type: ignore[union-attr]
        overviews = max(0, math.ceil(math.log2(max(target.shape[layout.y], target.shape[layout.x]) / _TILE)))
        whole.unlink(missing_ok=True)
        try:
            with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED=False):
                self._write(whole, data, target, layout, overviews)
                sync(whole)
                self._check_whole(whole, data, layout, overviews)
        except (OSError, rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
            whole.unlink(missing_ok=True)
            raise OSError(
                f"The GeoTIFF in {data.parent} could not be written. Make room on the disk, and pass resume=True."
            ) from error
        return whole

    def _write(self, path: Path, data: Path, target: Target, layout: _Layout, overviews: int) -> None:
        space: Any = target.space
        rasterio, dtype = self._rasterio, np.dtype(_STAND_INS.get(target.dtype, target.dtype))
        place = {"crs": space.crs, "transform": rasterio.Affine(*space.transform[:2].ravel()), "nodata": target.nodata}
        size = {
            "height": target.shape[layout.y],
            "width": target.shape[layout.x],
            "count": layout.count,
            "dtype": dtype,
        }
        tiles = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "interleave": "band", "bigtiff": "if_safer"}
        codec = {"compress": "deflate", "zlevel": 3, "predictor": 3 if dtype.kind == "f" else 1}
        # Set `photometric` explicitly, or GDAL would treat a fourth uint8 band as alpha.
        colours = {"photometric": "rgb" if (layout.count, dtype.name) == (3, "uint8") else "minisblack"}
        with rasterio.open(path, "w", "GTiff", **size, **place, **tiles, **codec, **colours) as dataset:
            record, reads = json.dumps(self.work.record(data)), self.work.reads(data).decode()
            dataset.update_tags(ns=_DOMAIN, record=record, reads=reads, layout=json.dumps(_described(target, layout)))
            for index in layout.parts(dtype.itemsize):
                layout.write(dataset, index, self.work.open(data)[index])
            if overviews:
                method = rasterio.enums.Resampling["average" if dtype.kind == "f" else "nearest"]
                dataset.build_overviews([2 << level for level in range(overviews)], method)

    def _check_whole(self, path: Path, data: Path, layout: _Layout, overviews: int) -> None:
        """Read the file back, since GDAL raises no error for a write that fails while the file is being closed."""
        size = path.stat().st_size
        for level in range(overviews):
            with self._rasterio.open(path, overview_level=level) as dataset:
                for band, ((row, column), _) in itertools.product(dataset.indexes, dataset.block_windows(1)):
                    names = (f"BLOCK_{name}_{column}_{row}" for name in ("OFFSET", "SIZE"))
                    start, length = (int(dataset.get_tag_item(name, "TIFF", band) or 0) for name in names)
                    if not (start and length and start + length <= size):
                        raise OSError("A tile of an overview is missing.")
        with self._rasterio.open(path) as dataset:
            for index in layout.parts(np.dtype(dataset.dtypes[0]).itemsize):
                if unequal(layout.read(dataset, index), self.work.open(data)[index]).any():
                    raise OSError("It reads back with other values.")

    def _tags(self, path: Path) -> dict[str, str]:
        with self._rasterio.open(path) as dataset:
            return dataset.tags(ns=_DOMAIN)

    def holds_array(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

    def record(self, path: Path) -> Any:
        return json.loads(self._tags(path).get("record", "null"))

    def reads(self, path: Path) -> Any:
        return self._tags(path).get("reads")

    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any:
        """The raster with the result's shape and dtype. A GeoTIFF without our tags opens as (bands, rows, columns)."""
        with self._rasterio.open(path) as dataset:
            plain = {"shape": [dataset.count, *dataset.shape], "dtype": dataset.dtypes[0], "y": 1, "x": 2}
            own = json.loads(dataset.tags(ns=_DOMAIN).get("layout", "null")) or plain
        layout = _Layout(own["shape"], own["y"], own["x"])
        chunks = [min(_TILE, n) if at in (layout.y, layout.x) else n for at, n in enumerate(layout.shape)]

        def read(index: Index) -> np.ndarray:
            with require("rasterio", "geotiff").open(path) as dataset:
                return layout.read(dataset, index)

        return StoredView(layout.shape, own["dtype"], chunks, read, path)

    def result(self, path: Path, target: Target, labels: Any) -> Any:
        view = self.open(path)
        view.space, view.nodata = target.space, target.nodata
        return view

    def make_way(self, path: Path) -> None:
        """Delete an earlier file's sidecars. GDAL would apply their statistics, overviews and mask to the new file."""
        for suffix in _SIDECARS:
            path.with_name(path.name + suffix).unlink(missing_ok=True)


def _described(target: Target, layout: _Layout) -> dict[str, Any]:
    return {"shape": target.shape, "dtype": target.dtype, "y": layout.y, "x": layout.x}


class OpenRaster:
    """A rasterio dataset of the caller's, as an array to assign to. Call `fit` first."""

    def __init__(self, dataset: Any) -> None:
        if dataset.closed or dataset.mode == "r":
            raise SlicingError(f"The output {dataset.name} is not open for writing. Open it with mode 'w' or 'r+'.")
        self._dataset, self.dtype, self.filename = dataset, np.dtype(dataset.dtypes[0]), dataset.name

    def fit(self, name: Name, target: Target) -> None:
        """Refuse a dataset that does not suit the output. If it has no nodata value, give it the output's value."""
        dataset, shape, space = self._dataset, target.shape, target.space
        pairs = [(at, at + 1) for at in reversed(range(len(shape) - 1))]
        pairs = [space.axes[::-1]] if space is not None and space.transform is not None else pairs  # type: ignore[list-item]
        layouts = (_Layout(shape, y, x) for y, x in pairs if (shape[y], shape[x]) == dataset.shape)
        if (layout := next((own for own in layouts if own.count == dataset.count), None)) is None:
            raise SlicingError(
                f"The output {name!r} has shape {shape}, but its dataset has {dataset.count} bands of {dataset.shape}. "
                "Open one that matches."
            )
        self._layout = layout
        if target.nodata is not None and dataset.nodata is None:
            dataset.nodata = target.nodata
        elif target.nodata is not None and not np.array_equal(target.nodata, dataset.nodata, equal_nan=True):
            raise SlicingError(
                f"The output {name!r} has {target.nodata} where it has no data, but its dataset's nodata is "
                f"{dataset.nodata}. Open the dataset with nodata=None. Only if no real cell is ever {dataset.nodata}, "
                f"you may instead give the slicer fill={dataset.nodata}."
            )

    def __setitem__(self, index: Index, values: np.ndarray) -> None:
        self._layout.write(self._dataset, index, values)
