"""Joining the objects that the slicers of a chain found, such as tiles and then the whole picture.

A *pass* is the boxes from one slicer of the chain. There are three steps:

1. A fragment that looks just like its piece's part of a large whole box belongs to that box.
2. The other boxes are joined within each pass. An object is then *open* if it ends at a piece's inner edge, and so
   may go on. Otherwise it is *complete*.
3. Objects are joined across passes. An open one need only lie inside the other. Two complete ones must be alike, so
   that a small object is not taken for a fragment of a large one around it.
"""

from collections.abc import Callable

import numpy as np

from fe_slicing.merge.objects._graphs import connected, meeting, rejoined
from fe_slicing.merge.objects._rule import Rule
from fe_slicing.merge.objects._shapes import MOSTLY, Shapes, share

_LARGE = 4  # A box is large if it is this many times longer than it may be off.


def across_passes(rule: Rule, joined: Callable[[Rule], np.ndarray]) -> np.ndarray:
    """For each box, one box that stands for its object. `joined` does the same within one pass."""
    passes, kinds = rule.seen.passes, rule.seen.kinds
    a, b = meeting(rule.wide_low, rule.wide_high, kinds)
    a, b = np.where(passes[a] < passes[b], [a, b], [b, a])[:, passes[a] != passes[b]]
    matches, strengths = rule.matches(a, b)
    a, b, strengths = a[matches], b[matches], strengths[matches]
    wholes = _wholes_of(rule, a, b, strengths)
    is_free, kinds = wholes == np.arange(len(wholes)), kinds * (passes.max() + 1) + passes
    roots = joined(rule.with_kinds(np.where(is_free, kinds, kinds.max() + np.cumsum(~is_free))))[wholes]
    # Once some of an object's fragments have been taken in step 1, the rest may look complete, but are not.
    sets = joined(rule.with_kinds(kinds))
    is_rest = is_free & np.isin(sets, sets[~is_free])
    for number in range(1, passes.max() + 1):
        own, is_open = is_free[a] & is_free[b] & (passes[b] == number), _are_open(rule, roots)
        is_open |= is_rest & ~np.isin(roots, roots[~rule.is_cut])
        roots = _with_pass(rule, roots, (a[own], b[own], strengths[own]), passes == number, is_open)
    return roots


def _wholes_of(rule: Rule, fine: np.ndarray, coarse: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """For each fragment, the whole box that it belongs to by step 1. For any other box, itself."""
    reach = rule.blur[coarse, None] + rule.margins[fine]
    is_alike = np.all(rule.shapes.offsets(fine, coarse, rule.regions(fine, coarse)) <= reach, (0, 2))
    is_alike &= (rule.high - rule.low).max(1)[coarse] > _LARGE * rule.blur[coarse]
    pairs = np.flatnonzero(is_alike & (strengths > 0) & rule.is_cut[fine] & ~rule.is_cut[coarse])
    pairs = pairs[np.argsort(-strengths[pairs], kind="stable")]
    wholes, taken = list(range(len(rule.is_cut))), set[tuple[int, int]]()
    for fragment, piece, whole in np.array([fine, rule.seen.pieces[fine], coarse]).T[pairs].tolist():
        if wholes[fragment] == fragment and (piece, whole) not in taken:
            wholes[fragment] = whole
            taken.add((piece, whole))
    return np.array(wholes)


def _with_pass(
    rule: Rule, roots: np.ndarray, matches: tuple[np.ndarray, ...], is_coarse: np.ndarray, is_open: np.ndarray
) -> np.ndarray:
    """Join the objects of one pass to those of the passes before it.

    Args:
        rule: Has all boxes.
        roots: For each box, one that stands for its object so far.
        matches: The boxes of the earlier passes, the boxes of this pass that they match, and how well they do.
        is_coarse: For each box, whether it is of this pass.
        is_open: For each box, whether its object may be only a part of one.
    """
    (fine, coarse, strengths), extents = matches, Shapes(rule.seen.boxes.around_sets(roots))
    seen = rule.seen.windows.around_sets(roots)
    small = extents.boxes.at(fine)
    reach = np.minimum(rule.blur[coarse], (small.high - small.low).max(1))[:, None] + rule.margins[fine]
    # Beyond the pieces that saw an open object, nothing is known of it. A complete one is known to end where it does.
    regions = seen.at(coarse).widened(np.where(is_open[coarse, None], 0, np.inf))
    small_size, large_size, shared = extents.sizes(fine, coarse, regions)
    ious = share(shared, small_size + large_size - shared)
    is_inside, holds = (extents.held(x, y, regions, reach) >= MOSTLY for x, y in ((fine, coarse), (coarse, fine)))
    is_part = (shared > 0) & ((is_inside & is_open[fine]) | (holds & is_open[coarse]))
    fits = (ious >= rule.threshold) | (is_inside & holds) | is_part
    is_fine, is_seen_whole = ~is_coarse, ~is_coarse & np.isin(roots, roots[rule.is_clear])
    # The kinds of object that never join: two complete ones from one side; and one that a smaller piece saw whole with
    # any other from the smaller pieces, since step 2 has compared those already.
    rivals = [
        (is_fine & ~is_open,) * 2,
        (is_coarse & ~is_open,) * 2,
        (is_seen_whole, is_fine),
        (is_fine, is_seen_whole),
    ]

    def may_join(ones: list[int], others: list[int], match: tuple[int, int]) -> bool:
        return not any(first[ones].any() and second[others].any() for first, second in rivals)

    first, second = roots[fine[fits]], roots[coarse[fits]]
    linked = connected(len(roots), first, second)  # The things to join are the objects so far.
    return rejoined(linked, first, first, second, (ious + strengths)[fits], may_join)[roots]


def _are_open(rule: Rule, roots: np.ndarray) -> np.ndarray:
    """For each box, whether its object ends at a piece's inner edge on some side, and so may go on."""
    boxes = rule.seen.boxes
    extents = boxes.around_sets(roots)
    starts_here = (boxes.low <= extents.low + rule.margins) & ~rule.near_start
    stops_here = (boxes.high >= extents.high - rule.margins) & ~rule.near_stop
    is_closed = np.zeros((len(roots), 2 * boxes.low.shape[1]), bool)
    np.logical_or.at(is_closed, roots, np.hstack([starts_here, stops_here]))
    return ~np.all(is_closed[roots], 1)
