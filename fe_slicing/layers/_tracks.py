"""Finding the axes along which a graph can be cut, and the layers that can be cut along them.

Axes that follow one another from layer to layer form a *track*, such as the height of every feature map. Only two
sorts are tracks: the axes along which some convolution, pooling or resizing slides, and the batch.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

from fe_slicing.layers._graph import Layer
from fe_slicing.layers._kinds import identity
from fe_slicing.layers._reach import Mirrored, Window, Wrapped


@dataclass(eq=False)
class Track:
    """`axes` has the track's axis in each layer that it runs through."""

    axes: dict[Layer, int]
    sorts: set[str] = field(default_factory=set)

    @property
    def is_spatial(self) -> bool:
        return "space" in self.sorts

    @cached_property
    def length(self) -> int:
        return max(layer.shape[axis] for layer, axis in self.axes.items())

    def steps_from(self, source: Layer) -> dict[Layer, Fraction]:
        """For each layer that follows `source` along this track, the cells of `source` for each of its own."""
        steps = {source: Fraction(1)}
        for layer in sorted(self.axes, key=lambda layer: layer.number):
            for x, links in layer.operands:
                if x in steps and (link := links.get(self.axes[x])):
                    steps.setdefault(layer, steps[x] * link[1].step)
        return steps

    def is_lopsided_after(self, source: Layer) -> bool:
        """Whether a layer that follows `source` crops or pads one end of the track more than the other."""
        later = self.steps_from(source)
        for layer in later:
            for x, links in layer.operands:
                reach = links[self.axes[x]][1] if x in later and self.axes[x] in links else None
                is_plain = isinstance(reach, Window) and reach.size == reach.stride == 1
                if (is_plain or isinstance(reach, Mirrored | Wrapped)) and (
                    2 * reach.before != layer.shape[self.axes[layer]] - x.shape[self.axes[x]]  # type: ignore[union-attr]
                ):
                    return True
        return False


class Tracks:
    """The tracks of a graph.

    Args:
        layers: Each after its operands.
        inputs: The model's inputs, each with the axes to cut if no layer shows which are spatial.
        in_order: Whether to sweep the first spatial axis, even if another is much longer.

    Attributes:
        local: The layers that can be computed a box at a time.
        gathered: The layers that reduce along a track, and can do so a box at a time.
    """

    def __init__(self, layers: Sequence[Layer], inputs: Mapping[Layer, Collection[int]], in_order: bool) -> None:
        self._in_order = in_order
        self._found = {(layer, axis): Track({layer: axis}) for layer in layers for axis in range(len(layer.shape))}
        for layer in layers:
            for operand in layer.operands:
                for axis, (out, _) in operand.links.items() if operand.layer.value is None else ():
                    self._join(self._found[operand.layer, axis], self._found[layer, out])
        self._sort(layers, inputs)
        self._of = {layer: self._tracks_in(layer) for layer in layers}
        self._give_up_mixed_batches(layers)
        self.local = {layer for layer in layers if layer.run and self.has_space(layer) and not self._blocked(layer)}
        self.gathered = {
            layer
            for layer in layers
            if layer.reduction and layer not in self.local and self.has_space(layer.operands[0].layer)
        }

    def _join(self, one: Track, other: Track) -> None:
        """Two axes of one layer never share a track. A layer that would make them, as x + x.T does, runs whole."""
        one, other = sorted((one, other), key=lambda track: -len(track.axes))
        if one.axes.keys().isdisjoint(other.axes):
            one.axes.update(other.axes)
            self._found.update(dict.fromkeys(other.axes.items(), one))

    def _sort(self, layers: Sequence[Layer], inputs: Mapping[Layer, Collection[int]]) -> None:
        for layer in layers:
            for sort in ("space", "batch", "channels"):
                for axis in getattr(layer, sort):
                    self._found[layer, axis].sorts.add(sort)
            for axis in layer.channels:
                self._found[layer.operands[0].layer, axis].sorts.add("channels")
        for layer, usual in inputs.items():
            if layer in layers and not any(track.is_spatial for track in self._tracks_in(layer)):
                for axis in usual:
                    self._found[layer, axis].sorts.add("space")

    def _give_up_mixed_batches(self, layers: Sequence[Layer]) -> None:
        """If a layer mixes samples, as a join along the batch does, leave the batch uncut. Space can still be cut."""
        for layer in filter(self.has_space, layers):
            if not any(track.is_spatial for track in self._blocked(layer)):
                for track in self._blocked(layer):
                    for member in track.axes:
                        del self._of[member][track]

    def _tracks_in(self, layer: Layer) -> dict[Track, int]:
        found = ((self._found[layer, axis], axis) for axis in range(len(layer.shape)))
        return {own: axis for own, axis in found if own.sorts and "channels" not in own.sorts and own.length > 1}

    def _blocked(self, layer: Layer) -> set[Track]:
        """The tracks along which a layer must read or write all cells at once."""
        if layer.run is None:
            return set()
        own = self._of[layer]
        found = {track for track, axis in own.items() if axis not in layer.free and layer.shape[axis] > 1}
        for x, links in layer.operands:
            for track, axis in self._of[x].items():
                if x.shape[axis] > 1 and (axis not in links or own.get(track) != links[axis][0]):
                    found.add(track)
        return found

    def of(self, layer: Layer) -> Mapping[Track, int]:
        """A layer's tracks, in the order of their axes, with those axes."""
        return self._of[layer]

    def in_order(self, layer: Layer) -> list[Track]:
        """A layer's tracks, beginning with the one to sweep. A long one has the smallest cross-section."""
        tracks = sorted(self._of[layer], key=lambda track: not track.is_spatial)
        if self.has_space(layer) and not self._in_order:
            longest = max((track for track in tracks if track.is_spatial), key=lambda track: track.length)
            if longest.length > 2 * tracks[0].length:
                tracks.sort(key=lambda track: track is not longest)
        return tracks

    def copy_of(self, source: Layer) -> Layer:
        """A new layer that only reads `source`, and has the same tracks."""
        layer = identity(source)
        self._of[layer] = self._of[source]
        for track, axis in self._of[source].items():
            track.axes[layer] = axis
        return layer

    def has_space(self, layer: Layer) -> bool:
        return any(track.is_spatial for track in self._of[layer])

    def stride(self, source: Layer, axis: int) -> int:
        """The fewest cells of an input that make a whole number of cells in every layer."""
        track = self._found.get((source, axis))
        return math.lcm(*(step.numerator for step in track.steps_from(source).values())) if track else 1

    def joins(self, layer: Layer, axis: int, other: Layer) -> bool:
        """Whether this axis of a layer follows some axis of the other, or the other way round."""
        return layer is other or ((layer, axis) in self._found and other in self._found[layer, axis].axes)
