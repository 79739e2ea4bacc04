"""Which boxes of different pieces are one object."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fe_slicing.merge.objects._crowds import Crowd, is_crowded
from fe_slicing.merge.objects._graphs import connected, largest_in_sets, meeting, rejoined, repeated
from fe_slicing.merge.objects._passes import across_passes
from fe_slicing.merge.objects._rule import Rule, Sightings
from fe_slicing.merge.objects._shapes import Bounds, Shapes


@dataclass(frozen=True)
class Objects:
    """The result of matching.

    Attributes:
        kept: For each object, the box whose row it keeps.
        boxes: For each object, its upright box.
        owners: For each box, the object that it is a part of; or -1 if a better box stands for that object.
    """

    kept: np.ndarray
    boxes: Bounds
    owners: np.ndarray

    @cached_property
    def members(self) -> list[list[int]]:
        """For each object, the boxes that are united in it. The kept one is first."""
        found = [[box] for box in self.kept.tolist()]
        for box, owner in enumerate(self.owners.tolist()):
            if owner >= 0 and box != found[owner][0]:
                found[owner].append(box)
        return found


def objects_among(seen: Sightings, shapes: Shapes, whole: np.ndarray, threshold: float) -> Objects:
    """The objects, by falling score. `whole` has the input's lengths."""
    rule = Rule(seen, shapes, whole, threshold)
    roots = across_passes(rule, _roots) if seen.passes.any() else _roots(rule)
    extents = seen.boxes.around_sets(roots)
    # A real detector's box for part of an object may stop a little short of the edge, and its matches then show that
    # there is more. A box that stops well short is believed, since it is the matches that may be far too long. A mask
    # never reaches beyond its piece, so with masks the matches are always believed.
    goes_before = (rule.near_start | shapes.have_parts) & (extents.low < seen.starts - rule.margins)
    goes_past = (rule.near_stop | shapes.have_parts) & (extents.high > seen.stops + rule.margins)
    is_cut = rule.is_cut | (goes_before | goes_past).any(1)
    # Of the whole boxes, one from a smaller piece is the more precise.
    order = np.lexsort((-seen.boxes.volumes() * is_cut, -seen.scores, seen.passes * ~is_cut, is_cut, roots))
    kept = np.sort(order[np.diff(roots[order], prepend=-1) != 0])
    kept = kept[np.argsort(-seen.scores[kept], kind="stable")]
    owners, unites = np.full(len(roots), -1), is_cut[kept]
    owners[roots[kept[unites]]] = np.flatnonzero(unites)
    owners = owners[roots]
    owners[kept] = np.arange(len(kept))
    corners = (
        np.where(unites[:, None], own[kept], alone[kept]) for own, alone in zip(extents, seen.boxes, strict=True)
    )
    return Objects(kept, Bounds(*corners), owners)


def reaches_of(seen: Sightings, shapes: Shapes, whole: np.ndarray, threshold: float, column: int) -> np.ndarray:
    """For each box, the cell on one axis from which on no new piece can match it, or any box that it matches."""
    rule = Rule(seen, shapes, whole, threshold)
    if shapes.are_boxes and is_crowded(rule):
        sets = Crowd(rule).roots()
    else:
        sets = connected(len(seen.pieces), *_matches(rule)[:2])
    return largest_in_sets(seen.high[:, column] + 2 * (rule.margins[:, column] + rule.blur), sets)


def _matches(rule: Rule) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of boxes that match, and how well. It lists all pairs of boxes that overlap."""
    a, b = meeting(rule.wide_low, rule.wide_high, rule.seen.kinds)
    a, b = a[differ := rule.seen.pieces[a] != rule.seen.pieces[b]], b[differ]
    matches, strengths = rule.matches(a, b)
    return a[matches], b[matches], strengths[matches]


def _roots(rule: Rule) -> np.ndarray:
    return Crowd(rule).roots() if rule.shapes.are_boxes and is_crowded(rule) else _joined(rule)


def _joined(rule: Rule) -> np.ndarray:
    """For each box, one box that stands for its object."""
    seen, is_cut, is_clear = rule.seen, rule.is_cut, rule.is_clear
    a, b, strengths = _matches(rule)
    roots = connected(len(is_cut), a, b)
    doubtful = _in_conflict(roots, seen.pieces, is_cut, a[is_whole := ~is_cut[a] & ~is_cut[b]])
    # A fragment that is far too long can lead from one object to the next, which would then be lost.
    clear_one = np.full(len(roots), -1)
    clear_one[roots[is_clear]] = np.flatnonzero(is_clear)
    strays = np.flatnonzero((clear_one[roots] >= 0) & rule.are_apart(slice(None), clear_one[roots]))
    doubtful = np.concatenate([doubtful, strays])
    is_asked = is_whole & np.isin(roots[a], roots[doubtful])
    agreeing = {*zip(a[is_asked].tolist(), b[is_asked].tolist(), strict=True)}

    def agree(x: int, y: int) -> bool:
        return (x, y) in agreeing or (y, x) in agreeing

    return rejoined(roots, doubtful, a, b, strengths, partial(rule.may_join, agree=agree))


def _in_conflict(roots: np.ndarray, pieces: np.ndarray, is_cut: np.ndarray, agreeing: np.ndarray) -> np.ndarray:
    """A box of each set that holds two boxes of one piece, or two whole ones that do not match.

    `agreeing` has one box of each pair of whole ones that do.
    """
    wholes, pairs = (np.bincount(own, minlength=len(roots)) for own in (roots[~is_cut], roots[agreeing]))
    return np.concatenate([repeated(roots, pieces), np.flatnonzero(wholes * (wholes - 1) // 2 != pairs)])
