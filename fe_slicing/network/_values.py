"""The values that go into a step, and those that its ops make."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._places import Place
from fe_slicing.engine._outputs import Outputs, joined, split
from fe_slicing.network._masks import mask_for_merging, mask_key


class Inputs(NamedTuple):
    """What goes into a step, in a form that tf.function can carry.

    Attributes:
        apart: For each key, a list with a value for each piece.
        joined: Values that hold all the pieces along axis 0.
        whole: Values that are the same for every piece.
    """

    apart: dict[str, list[Any]]
    joined: dict[str, Any]
    whole: dict[str, Any]


class Grouping(NamedTuple):
    """The facts about a group of pieces that a step needs. TensorFlow traces the step again when they change.

    Attributes:
        pieces: How many pieces the group has.
        joins: Whether models get the pieces joined.
        stacks: Whether they are joined on a new axis.
        origin: The key of the pieces' origins, which always have a row for each piece.
    """

    pieces: int = 1
    joins: bool = False
    stacks: bool = False
    origin: str | None = None


def _copy(leaf: Any) -> Any:
    return Place().put(leaf, private=True)


class Values:
    """The values of one step, by key. Each is stored in one of the forms of `Inputs`, and is converted when read.

    With `has_keras`, a tensor that is copied, split or joined keeps the mask that Keras attached to it.
    """

    def __init__(self, inputs: Inputs, grouping: Grouping, has_keras: bool) -> None:
        self.grouping, self._has_keras = grouping, has_keras
        self.keep = keras_layers.keeping_attached(_copy) if has_keras else _copy
        self.whole = dict(inputs.whole)
        self.weights: dict[str, list[Any]] = {}
        self._apart, self._joined = dict(inputs.apart), dict(inputs.joined)

    def __contains__(self, key: object) -> bool:
        return any(key in form for form in (self.whole, self._apart, self._joined))

    def _forget(self, key: str) -> None:
        for form in (self.whole, self.weights, self._apart, self._joined):
            form.pop(key, None)

    def set(self, key: str, values: list[Any], weights: list[Any] | None = None) -> None:
        self._forget(key)
        self._apart[key] = values
        if weights is not None:
            self.weights[key] = weights

    def set_joined(self, key: str, value: Any) -> None:
        self._forget(key)
        self._joined[key] = value

    def rows(self, keys: Sequence[str]) -> list[list[Any]]:
        """For each piece, its values of these keys."""
        columns = [self.column(key) for key in keys]
        return [[column[piece] for column in columns] for piece in range(self.grouping.pieces)]

    def column(self, key: str) -> list[Any]:
        """One key's value for each piece."""
        if key in self._joined:
            return self._split(self._joined[key])
        if key in self._apart:
            return self._apart[key]
        others = (nest.map_leaves(self.keep, self.whole[key]) for _ in range(1, self.grouping.pieces))
        return [self.whole[key], *others]

    def _split(self, value: Any) -> list[Any]:
        pieces = split(value, self.grouping.pieces, self.grouping.stacks)
        for name, attached in keras_layers.attached_to(value).items() if self._has_keras else ():
            for piece, part in zip(pieces, split(attached, self.grouping.pieces, self.grouping.stacks), strict=True):
                keras_layers.attach(piece, {name: part})
        return pieces

    def joined(self, key: str) -> Any:
        if key not in self._apart:
            return self._joined[key] if key in self._joined else self.whole[key]
        pieces, stacks = self._apart[key], self.grouping.stacks and key != self.grouping.origin
        value = joined(pieces, stacks)
        if self._has_keras and all(mask is not None for mask in map(keras_layers.mask_of, pieces)):
            keras_layers.with_mask(value, joined(list(map(keras_layers.mask_of, pieces)), stacks))
        return value

    def outputs(self, keys: Sequence[str]) -> Outputs:
        forms = (self._apart, self._joined, self.weights)
        apart, together, weights = ({key: form[key] for key in keys if key in form} for form in forms)
        for key in keys if self._has_keras else ():
            if key in apart:
                masks = list(map(mask_for_merging, apart[key]))
                if all(mask is not None for mask in masks):
                    apart[mask_key(key)] = masks
            elif (mask := mask_for_merging(together.get(key))) is not None:
                together[mask_key(key)] = mask
        return Outputs(apart, together, weights)
