"""The losses' functions in TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import tensorflow as tf

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._loss_maths import LossMaths

_due: ContextVar[list[Callable[[], None]] | None] = ContextVar("due", default=None)


@contextlib.contextmanager
def deferring_warnings(due: list[Callable[[], None]]) -> Iterator[None]:
    """A graph that is traced in here leaves its warnings in `due`, and they are issued in the caller's own thread."""
    token = _due.set(due)
    try:
        yield
    finally:
        _due.reset(token)
    while due:
        due.pop()()


class Maths(LossMaths):
    def log(self, x: Tensor) -> Tensor:
        return tf.math.log(x)

    def softplus(self, x: Tensor) -> Tensor:
        return tf.math.softplus(x)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return tf.nn.log_softmax(x, axis)

    def if_any(self, condition: Tensor, warn: Callable[[], None]) -> None:
        if not self.backend.is_traced(condition):
            return warn() if tf.reduce_any(condition) else None
        due = _due.get()

        def note() -> None:
            tf.py_function(warn if due is None else lambda: due.append(warn), [], [])

        if not tf.__internal__.get_enclosing_xla_context():
            tf.cond(tf.reduce_any(condition), note, lambda: None)
        return None
