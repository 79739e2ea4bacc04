"""Calling a TensorFlow function now, and again during the backward pass, instead of keeping its activations.

`tf.recompute_grad` alone would redraw dropout masks and update batch statistics twice. Keras keeps both in
variables, so the replay runs from their earlier values, in a scope that throws its updates away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fe_slicing import nest
from fe_slicing.backend._base import Backend


class _NotingScope(keras.StatelessScope):
    def __init__(self) -> None:
        super().__init__()
        self.updated: dict[int, Any] = {}

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.updated[id(update[0])] = update[0]
        super().add_update(update)


def _floats(leaves: Sequence[Any]) -> list[int]:
    return [n for n, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]


def _with(leaves: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    replaced = dict(zip(positions, values, strict=True))
    return [replaced.get(position, leaf) for position, leaf in enumerate(leaves)]


def _fingerprint(tensors: Sequence[Any]) -> Any:
    """A checksum that changes if a dropout mask changes, and the tolerance to allow for rounding."""
    flat = tf.concat([tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors], 0)
    terms = flat * tf.sin(tf.range(tf.size(flat), dtype=tf.float32) + 1)
    return tf.reduce_sum(terms), 1e-2 * tf.norm(terms)


class _Call:
    def __init__(self, backend: Backend, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> None:
        self._backend, self._fn, self._leaves = backend, fn, leaves
        self._before: list[tuple[Any, Any]] | None = None

    def __call__(self, anchor: Any, *floats: Any) -> list[Any]:
        leaves = _with(self._leaves, _floats(self._leaves), floats)
        return self._first(leaves) if self._before is None else self._replay(leaves)

    def _first(self, leaves: list[Any]) -> list[Any]:
        with _NotingScope() as scope:
            output = self._fn(leaves)
        self._before = [(variable, tf.identity(variable.value)) for variable in scope.updated.values()]
        for variable in scope.updated.values():
            variable.assign(scope.get_current_value(variable))
        found = nest.leaves(output)
        self.structure, self.positions = nest.Structure(output), _floats(found)
        self.others = _with(found, self.positions, [None] * len(self.positions))
        floats = [found[position] for position in self.positions]
        self._expected = _fingerprint([tf.zeros(1), *floats])
        return floats

    def _replay(self, leaves: list[Any]) -> list[Any]:
        with keras.StatelessScope(self._before):
            found = nest.leaves(self._fn(leaves))
        floats = [found[position] for position in self.positions]
        total, slack = self._expected
        self._backend.require_all(
            ~(tf.abs(_fingerprint([tf.zeros(1), *floats])[0] - total) > slack),
            "recompute got another result when it replayed a piece, so its gradient would be wrong. Draw random "
            "numbers through Keras layers or a keras.random.SeedGenerator, and leave the weights alone meanwhile.",
        )
        return floats


def recomputed(backend: Backend, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
    call = _Call(backend, fn, leaves)
    # `recompute_grad` needs a float argument, and a model of token ids has none, so a dummy zero goes first.
    floats = tf.recompute_grad(lambda *args: call(*args))(tf.zeros(()), *(leaves[n] for n in _floats(leaves)))
    return call.structure.build(_with(call.others, call.positions, floats))
