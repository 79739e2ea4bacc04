"""Refusing a model that has been left in training mode, before it changes anything."""

import contextlib
from collections.abc import Callable
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.errors import SlicingError


class LeftInTraining(SlicingError):
    """Probing lets this error propagate, since trying the model on another input would not help."""


class TrainingMode:
    """The layers reachable from a function that are in training mode, and behave differently in that mode.

    Args:
        can_train: Whether the caller has a `gradients` argument for the error to point to.

    Attributes:
        is_on: Whether there are any such layers. If so, an extra call of the function could change the model.
    """

    def __init__(self, fn: Callable[..., Any], gradients: bool, workers: int, can_train: bool = True) -> None:
        self._can_train = can_train
        parts = (part for backend in registry.loaded() if (part := registry.part_of(backend, "_training_mode")))
        self._part: Any = next(parts, None)
        layers = [] if self._part is None else self._part.layers_in_training(fn)
        self.is_on, self._gradients = bool(layers), gradients
        # With gradients, training mode is intended, and so allowed. The exception is running statistics with several
        # workers, whose threads would update them at the same time.
        self._refused = [layer for layer in layers if not gradients or (workers > 1 and layer.keeps_statistics)]

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a refused layer raises just before it would run."""
        return self._part.watching(self._refused, self._refuse) if self._refused else contextlib.nullcontext()

    def guarded(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap `call` so that a refused layer raises just before it would run."""
        return self._part.watching(self._refused, self._refuse)(call) if self._refused else call

    def _refuse(self, layer: Any) -> None:
        if layer.keeps_statistics:
            effect, sampling = "each piece would be normalised on its own, and the running statistics would change", ""
        else:
            effect = "its results would not be those of inference"
            sampling = " To sample with dropout, call eval() and then switch only the dropout on."
        remedy = "use workers=1" if self._gradients else "pass gradients=True"
        other = f"; or, to train it, {remedy}" if self._can_train else ""
        raise LeftInTraining(
            f"{layer.name} is in training mode, so {effect}. Call model.eval() first{other}.{sampling}"
        )
