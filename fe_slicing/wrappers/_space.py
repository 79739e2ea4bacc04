"""Where an array's cells lie in the world, in a form that does not depend on the kind of array."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


class Dimension(NamedTuple):
    """One axis.

    Attributes:
        kind: "space", "time", "channel", or None if that is unknown.
        step: The distance between two cells.
        start: The position of the first cell's centre.
        is_cut: Whether windows were cut along it, or it was resampled. If `kind` is unknown, this suggests "space".
    """

    name: str | None = None
    kind: str | None = None
    step: float = 1.0
    start: float = 0.0
    unit: str | None = None
    is_cut: bool = False


@dataclass(frozen=True, eq=False)
class Space:
    """Where an array's cells lie. A medical scan has an `affine`, a map has a `transform`, and others have neither.

    Attributes:
        dimensions: One for each axis.
        axes: The axes that the first columns of `affine` or `transform` stand for. A map has x and then y.
        affine: From a cell's indices to its centre. A batch has one for each sample.
        transform: 3 by 3, from a column and a row to their corner on the map.
        crs: The map's coordinate system, as WKT.
    """

    dimensions: tuple[Dimension, ...]
    axes: tuple[int, ...] = ()
    affine: Any = None
    transform: Any = None
    crs: str | None = None

    @classmethod
    def unknown(cls, rank: int) -> "Space":
        return cls((Dimension(),) * rank)

    @classmethod
    def of_map(cls, dimensions: Sequence[Dimension], axes: tuple[int, int], transform: Any, crs: str | None) -> "Space":
        """The space of a raster with x and y on `axes`. To GDAL, an identity transform means not georeferenced."""
        matrix, own = np.reshape(np.array(transform, float), (3, 3)), list(dimensions)
        for number, (axis, name) in enumerate(zip(axes, "xy", strict=True)):
            own[axis] = Dimension(name, "space", float(np.hypot(*matrix[:2, number])), 0.0, own[axis].unit)
        return cls(tuple(own), axes, None, None if (matrix == np.eye(3)).all() else matrix, crs)

    @property
    def is_known(self) -> bool:
        return any(own.kind for own in self.dimensions)

    def cut_along(self, axes: Collection[int]) -> "Space":
        marked = (own._replace(is_cut=True) if at in axes else own for at, own in enumerate(self.dimensions))
        return replace(self, dimensions=tuple(marked))

    def followed(self, axes: Sequence[Any]) -> "Space":
        """The space of a result that has these `ResultAxis`es."""
        dimensions = []
        for axis in axes:
            own = Dimension() if axis.source is None else self.dimensions[axis.source]
            if axis.step is None:
                dimensions.append(Dimension(own.name, own.kind, is_cut=own.is_cut))
            else:
                dimensions.append(own._replace(step=own.step * axis.step, start=own.start + own.step * axis.start))
        found = {axis.source: at for at, axis in enumerate(axes) if axis.source in self.axes and axis.step is not None}
        if len(found) < len(self.axes):
            return Space(tuple(dimensions))
        is_map = self.transform is not None
        matrix = self.transform if is_map else self.affine
        columns = [found[source] for source in self.axes] if is_map else sorted(found.values())
        if matrix is not None:
            to_input = np.eye(matrix.shape[-1])
            to_input[: len(columns)] = 0
            for column, axis in enumerate(axes[at] for at in columns):
                corner = is_map * (0.5 - axis.step / 2)
                to_input[self.axes.index(axis.source), [column, -1]] = axis.step, axis.start + corner
            matrix = matrix @ to_input
        return Space(
            tuple(dimensions), tuple(columns), None if is_map else matrix, matrix if is_map else None, self.crs
        )

    def checksum(self) -> str:
        """A checksum of the cells' positions. It does not depend on the kind of array that they were read from."""
        matrix = self.affine if self.transform is None else self.transform
        numbers = np.ravel([(own.step, own.start) for own in self.dimensions] if matrix is None else matrix)
        return f"{zlib.crc32(repr([self.crs, *(f'{own + 0.0:.9g}' for own in numbers)]).encode()):08x}"

    def as_json(self) -> dict[str, Any]:
        matrices = {"affine": self.affine, "transform": self.transform}
        return {
            "dimensions": [own._asdict() for own in self.dimensions],
            "axes": list(self.axes),
            "crs": self.crs,
            **{name: None if own is None else own.tolist() for name, own in matrices.items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Space":
        affine, transform = (
            None if stored[name] is None else np.array(stored[name]) for name in ("affine", "transform")
        )
        dimensions = tuple(Dimension(**own) for own in stored["dimensions"])
        return cls(dimensions, tuple(stored["axes"]), affine, transform, stored["crs"])
