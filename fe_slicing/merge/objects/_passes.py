"""Joining the objects that the slicers of a chain found, such as tiles and then the whole picture.

A fragment that looks just like its part of a whole box from a larger piece belongs to that box. The other boxes are
joined within each pass first. That shows which objects are complete, so that a small object is not taken for a fragment
of a large one that lies around it.
"""

from collections.abc import Callable

import numpy as np

from fe_slicing.merge.objects._graphs import meeting, rejoined
from fe_slicing.merge.objects._rule import MOSTLY, Rule
from fe_slicing.merge.objects._shapes import Shapes, share


def across_passes(rule: Rule, joined: Callable[[Rule], np.ndarray]) -> np.ndarray:
    """For each box, one box that stands for its object. `joined` gives those for boxes of pieces that are alike."""
    passes, kinds = rule.seen.passes, rule.seen.kinds
    a, b = meeting(rule.wide_low, rule.wide_high, kinds)
    a, b = np.where(passes[a] < passes[b], [a, b], [b, a])[:, passes[a] != passes[b]]
    matches, strengths = rule.matches(a, b)
    a, b, strengths = a[matches], b[matches], strengths[matches]
    wholes = _wholes_of(rule, a, b, strengths)
    is_free, kinds = wholes == np.arange(len(wholes)), kinds * (passes.max() + 1) + passes
    roots = joined(rule.with_kinds(np.where(is_free, kinds, kinds.max() + np.cumsum(~is_free))))[wholes]
    for number in range(1, passes.max() + 1):
        own = is_free[a] & is_free[b] & (passes[b] == number)
        roots = _with_pass(rule, roots, a[own], b[own], strengths[own], passes == number)
    return roots


def _wholes_of(rule: Rule, fine: np.ndarray, coarse: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """For each fragment, the whole box that has the same sides in its piece. For any other box, itself."""
    reach = rule.blur[coarse, None] + rule.margins[fine]
    is_alike = np.all(rule.shapes.offsets(fine, coarse, rule.regions(fine, coarse)) <= reach, (0, 2))
    pairs = np.flatnonzero(is_alike & rule.is_cut[fine] & ~rule.is_cut[coarse])
    pairs = pairs[np.argsort(-strengths[pairs], kind="stable")]
    wholes, taken = list(range(len(rule.is_cut))), set[tuple[int, int]]()
    for fragment, piece, whole in np.array([fine, rule.seen.pieces[fine], coarse]).T[pairs].tolist():
        if wholes[fragment] == fragment and (piece, whole) not in taken:
            wholes[fragment] = whole
            taken.add((piece, whole))
    return np.array(wholes)


def _with_pass(
    rule: Rule, roots: np.ndarray, fine: np.ndarray, coarse: np.ndarray, strengths: np.ndarray, is_coarse: np.ndarray
) -> np.ndarray:
    """Join the objects of one pass to those of the passes before it, given the pairs of their boxes that match."""
    extents, is_open = Shapes(rule.seen.boxes.around_sets(roots)), _are_open(rule, roots)
    seen = rule.seen.windows.around_sets(roots)
    small = extents.boxes.at(fine)
    reach = np.minimum(rule.blur[coarse], (small.high - small.low).max(1))[:, None] + rule.margins[fine]
    # Beyond the pieces that saw an open object, nothing is known of it. A complete one is known to end where it does.
    regions = seen.at(coarse).widened(np.where(is_open[coarse, None], 0, np.inf))
    small_size, large_size, shared = extents.sizes(fine, coarse, regions)
    ious = share(shared, small_size + large_size - shared)
    is_inside, holds = (extents.held(x, y, regions, reach) >= MOSTLY for x, y in ((fine, coarse), (coarse, fine)))
    fits = (ious >= rule.threshold) | (is_inside & (holds | is_open[fine])) | (holds & is_open[coarse])
    is_complete = [(~is_open & (is_coarse == side)).tolist() for side in (False, True)]

    def may_join(ones: list[int], others: list[int], match: tuple[int, int]) -> bool:
        return not any(any(map(own.__getitem__, ones)) and any(map(own.__getitem__, others)) for own in is_complete)

    first, second = roots[fine[fits]], roots[coarse[fits]]
    # Each root starts as a set of its own, and all the sets that have a match are joined afresh.
    alone = np.arange(len(roots))
    return rejoined(alone, np.append(first, second), first, second, (ious + strengths)[fits], may_join)[roots]


def _are_open(rule: Rule, roots: np.ndarray) -> np.ndarray:
    """For each box, whether its object ends at a piece's inner edge on some side, and so may go on."""
    boxes = rule.seen.boxes
    extents = boxes.around_sets(roots)
    starts_here = (boxes.low <= extents.low + rule.margins) & ~rule.near_start
    stops_here = (boxes.high >= extents.high - rule.margins) & ~rule.near_stop
    is_closed = np.zeros((len(roots), 2 * boxes.low.shape[1]), bool)
    np.logical_or.at(is_closed, roots, np.hstack([starts_here, stops_here]))
    return ~np.all(is_closed[roots], 1)
