"""Telling a model that returns a mask from one that returns instance ids.

A mask has one value in every piece, and that value covers separate regions. The same is true of a lone object that is
partly hidden, or that a piece cuts in two. One object in two regions therefore does not count as a mask.

A block of `store` is too small a sample to judge by. So each row of its table gets one of the signs below, in the
column "signs", and all tables are judged together.
"""

from collections.abc import Sequence

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._ids import Table

_LONE, _IN_TWO, _MASK_LIKE, _ONE_OF_SEVERAL = range(4)


def sign_of(ids: np.ndarray, count: int) -> int:
    """The sign for the `count` ids of one piece and sample."""
    if count > 1:
        return _ONE_OF_SEVERAL
    planes = (ids.any(tuple(other for other in range(ids.ndim) if other != axis)) for axis in range(ids.ndim))
    gaps = max(int((np.diff(np.flatnonzero(used)) > 1).sum()) for used in planes)
    return _LONE if not gaps else _MASK_LIKE if gaps > 1 or ids.max() == 255 else _IN_TWO


def refuse_mask(tables: Sequence[Table], lookups: Sequence[np.ndarray]) -> None:
    """`lookups` lead from each table's ids to the final ones. Drafts that version 0.1 wrote have no signs."""
    if not tables or any("signs" not in table or (table["signs"] == _ONE_OF_SEVERAL).any() for table in tables):
        return
    signs, samples = (np.concatenate([table[name] for table in tables]) for name in ("signs", "samples"))
    ids = np.concatenate([lookup[1:] for lookup in lookups])
    in_two = np.unique(np.stack([samples.astype(np.int64), ids])[:, (signs == _IN_TWO) & (ids > 0)], axis=1)[0]
    if (signs == _MASK_LIKE).any() or len(np.unique(in_two)) < len(in_two):
        raise SlicingError(
            "no piece has more than one id, and that id covers separate regions, so the model seems to return a mask. "
            "Number its objects in the model, as scipy.ndimage.label(mask)[0] does. If those regions are parts of one "
            "object, pass check=False."
        )
