"""A small scene on a map, with a border that has no data."""

import numpy as np
import rasterio

TRANSFORM = rasterio.Affine(10, 0, 500_000.5, 0, -10, 4_100_000.25)
CRS = rasterio.CRS.from_epsg(32633)


def holes_in(shape):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (columns < shape[1] / 3 - rows / 4) | (rows > shape[0] - 9) | ((rows == 40) & (columns == 50))


def write_scene(path, shape=(300, 280), dtype="float32", nodata=-9999, **options):
    """Returns its values, with 0 for no data."""
    values = np.random.default_rng(0).integers(1, 100, (3, *shape)).astype(dtype)
    place = {"crs": CRS, "transform": TRANSFORM, "nodata": nodata, **options}
    with rasterio.open(path, "w", "GTiff", shape[1], shape[0], 3, dtype=dtype, **place) as dataset:
        dataset.write(values if nodata is None else np.where(holes_in(shape), nodata, values).astype(dtype))
    return values if nodata is None else values * ~holes_in(shape)
