"""An open rasterio dataset, as a lazy array of bands, rows and columns."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from fe_slicing.backend._places import cells_of
from fe_slicing.errors import SlicingError, require
from fe_slicing.wrappers._base import Wrapper
from fe_slicing.wrappers._nodata import is_picture_value
from fe_slicing.wrappers._space import Dimension, Space

_shared_handles = threading.Lock()  # GDAL lets only one thread at a time use a dataset.


class Raster:
    """A dataset as a lazy array. Reads give masked arrays if the dataset has a nodata value or a mask.

    A plain file is reopened for each read. That lets threads and workers read it, and keeps it out of GDAL's cache.
    """

    most_bytes_per_read = 1 << 21  # During a read, GDAL holds a second copy of all that it has decoded.

    def __init__(self, dataset: Any) -> None:
        if dataset.closed:
            raise SlicingError(f"the dataset {dataset.name} is closed. Make the call inside its `with` block.")
        if len(set(dataset.dtypes)) != 1:
            raise SlicingError(f"the dataset's bands have the dtypes {dataset.dtypes}. Read them into one array first.")
        self.shape, self.dtype = (dataset.count, *dataset.shape), np.dtype(dataset.dtypes[0])
        self.chunks, self.nodata = (dataset.count, *dataset.block_shapes[0]), dataset.nodata
        flags = {flag.name for own in dataset.mask_flag_enums for flag in own}
        self.is_masked = flags != {"all_valid"}
        self._has_one_mask = "per_dataset" in flags or is_picture_value(self.nodata, self.dtype)
        is_file = type(dataset) is sys.modules["rasterio.io"].DatasetReader and os.path.isfile(dataset.name)
        is_file = is_file and not dataset.transform.is_identity  # rasterio would warn at each opening.
        self._source = (os.path.abspath(dataset.name), dataset.driver, dataset.options) if is_file else dataset

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if isinstance(self._source, tuple):
            path, driver, options = self._source
            with require("rasterio", "geotiff").open(path, driver=driver, **options) as dataset:
                yield dataset
        else:
            with _shared_handles:
                yield self._source

    def __getitem__(self, index: Any) -> Any:
        cells = cells_of(index, self.shape)
        bands, rows, columns = (range(own, own + 1) if isinstance(own, int) else own for own in cells)
        if not (bands and rows and columns):
            return np.empty([len(own) for own in cells if isinstance(own, range)], self.dtype)
        window = tuple((min(own[0], own[-1]), max(own[0], own[-1]) + 1) for own in (rows, columns))
        with self._opened() as dataset:
            masks = self.is_masked and not self._has_one_mask
            values = dataset.read([band + 1 for band in bands], window=window, masked=masks)
            if self.is_masked and self._has_one_mask:
                values = np.ma.MaskedArray(
                    values, np.broadcast_to(dataset.dataset_mask(window=window) == 0, values.shape)
                )
        steps = (slice(None), slice(None, None, rows.step), slice(None, None, columns.step))
        return values[tuple(0 if isinstance(own, int) else step for own, step in zip(cells, steps, strict=True))]


class RasterioWrapper(Wrapper):
    def owns(self, x: Any) -> bool:
        return isinstance(x, sys.modules["rasterio._io"].DatasetReaderBase)

    def unwrap(self, x: Any) -> Any:
        return Raster(x)

    def _fe_space(self, x: Any) -> Space:
        dimensions = Dimension("band", "channel"), Dimension(), Dimension()
        return Space.of_map(dimensions, (2, 1), x.transform, x.crs.to_wkt() if x.crs else None)


WRAPPER = RasterioWrapper()
