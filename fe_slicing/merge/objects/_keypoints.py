"""The entries of a record that hold points: moving them with their object, and uniting those of its fragments."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._entries import entry_of
from fe_slicing.merge.objects._found import Found, widened
from fe_slicing.merge.objects._records import title
from fe_slicing.merge.objects._shapes import Bounds

_KEYPOINTS = re.compile(r"(?!n_|num_)(.*(key_?points?|landmarks?)|(.*_)?(kpts?|kps|joints))(_?(xy|[23]d))?", re.I)
_OTHER_POINTS = re.compile("points|corners|xyxyxyxy", re.I)
_AT_EDGE = 1  # In cells. A detector puts a point that it cannot see at its piece's edge, or beyond.


def are_keypoints(name: Any) -> bool:
    """Whether an entry has a usual name for keypoints. Such an entry is never taken for a box's corners."""
    return isinstance(name, str) and bool(_KEYPOINTS.fullmatch(name))


def shifted_points(found: Found, named: Sequence[Any], taken: Collection[Any]) -> dict[Any, np.ndarray]:
    """The `named` entries and any keypoints, in the whole input's coordinates and the shape (objects, points, ...)."""
    usual = (
        name
        for name, column in found.columns.items()
        if (are_keypoints(name) or _OTHER_POINTS.fullmatch(str(name))) and name not in taken and column.ndim > 1
    )
    return {name: _shifted(found, name) for name in dict.fromkeys([*named, *usual])}


def as_given(points: np.ndarray, given: np.ndarray, longest: int) -> np.ndarray:
    """Shifted points in the layout and, if it holds them, the dtype of the model's entry."""
    return points.astype(widened(given.dtype, points, longest)).reshape(len(points), *given.shape[1:])


def _shifted(found: Found, name: Any) -> np.ndarray:
    """A point may have one more column, such as its visibility."""
    given, rank = entry_of(found, "points", name), len(found.axes)
    if found.is_flipped.any():
        raise SlicingError(
            f"the points in {name!r} cannot be flipped back: there is no telling whether they count cells or their "
            "edges, nor which of them would change sides. Leave out the flips, or merge them in the model."
        )
    width = given.shape[-1] if given.ndim > 1 else 1
    is_flat = given.ndim == 2 and width % rank == 0 and width % (rank + 1) != 0
    if given.dtype.kind in "OSU" or not (is_flat or width in (rank, rank + 1)):
        raise SlicingError(
            f"{title(name)} counts as points that move with their object, but has dtype {given.dtype} and rows of "
            f"shape {given.shape[1:]}. Give it numbers, in the shape (objects, points, {rank}). If they are no "
            "places in the piece, give the entry another name, and leave it out of `points`."
        )
    width = rank if is_flat else width
    points = given.astype(float).reshape(len(given), given[0].size // width, width)
    points[..., :rank] += found.origins[:, None]
    return points


def best_sources(
    points: np.ndarray,
    scores: np.ndarray | None,
    origins: np.ndarray,
    windows: Bounds,
    members: Sequence[Sequence[int]],
) -> np.ndarray:
    """For each object and each of its points, the member to take that point from: the one that saw it best.

    Args:
        points: Every box's points, as `shifted_points` gives them.
        scores: The score of each point, if the model gives those in an entry of their own.
        origins: Where each box's piece begins.
        windows: Its piece's window, without an end where the input ends.
        members: For each object, its boxes. On a tie the first one is taken.
    """
    sources, rank = np.array([own[0] for own in members], int)[:, None].repeat(points.shape[1], 1), origins.shape[1]
    for row, own in enumerate(members):
        if len(own) > 1:
            places, low, high = points[own, :, :rank], windows.low[own, None], windows.high[own, None]
            is_missing = ~(places > origins[own, None]).any(-1)  # Models mark those with zeros, -1 or NaN.
            is_at_edge = ((places < low + _AT_EDGE) | (places >= high - _AT_EDGE)).any(-1)
            visibility = points[own, :, rank:].sum(-1)
            sureness = np.zeros(is_missing.shape) if scores is None else scores[own].astype(float)
            keys = -sureness, is_at_edge, -visibility, is_missing  # The last one counts most.
            sources[row] = np.take(own, np.lexsort(keys, axis=0)[0])
    return sources
