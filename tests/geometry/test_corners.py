"""Pages of corners, against asking for one piece at a time."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fe_slicing.geometry._corners import IRREGULAR, Corners

axes = st.lists(st.sampled_from([IRREGULAR, *range(9)]), min_size=1, max_size=6)


@given(st.lists(axes, min_size=1, max_size=3), st.integers(0, 3), st.integers(0, 30), st.integers(1, 12))
def test_every_piece_comes_once_with_its_own_corner(starts, apart, page, group):
    counts, seen = list(map(len, starts)), []
    corners = Corners(4, counts, {3 - n: own.__getitem__ for n, own in enumerate(starts)}, apart, page)
    for first in range(0, math.prod(counts), group):
        for own, stretch in corners.split(range(first, min(first + group, math.prod(counts)))):
            positions = np.transpose(np.unravel_index(own, counts))
            expected = [[axis[at] for axis, at in zip(starts, row, strict=True)] for row in positions]
            assert all((IRREGULAR in row) == (stretch is None) for row in expected)
            seen += own
            if stretch is not None:
                assert stretch.page.corners[stretch.rows].tolist() == [[0] * (4 - len(r)) + r[::-1] for r in expected]
                assert (positions[:, :apart] == positions[0, :apart]).all()
                for column, at in zip(stretch.page.columns, positions.T, strict=True):
                    assert np.array(column.positions)[column.choice[stretch.rows]].tolist() == at.tolist()
    assert seen == list(range(math.prod(counts)))
