"""Switching a torch module between training and inference."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from fe_slicing.backend._torch import _modules as modules

# The modules that are in eval mode only because a Network put them there. Several models may share one.
_switched: weakref.WeakSet[Any] = weakref.WeakSet()


def start_inference(model: Any) -> None:
    if getattr(model, "training", False):
        _switched.update(part for part in model.modules() if getattr(part, "training", False))
    modules.set_mode(model, False)


def start_training(model: Any) -> None:
    """Switch to training mode. A submodule that the user put in eval mode, such as a frozen batch norm, stays so.

    If the user put the whole model in eval mode, all of it trains, as after torch's own `train()`.
    """
    if getattr(model, "training", True):
        return
    parts = list(model.modules()) if model in _switched else []
    frozen = [part for part in parts if not getattr(part, "training", True) and part not in _switched]
    modules.set_mode(model, True)
    _switched.difference_update(parts)
    for part in frozen:
        part.training = False


@contextlib.contextmanager
def keeping_mode(model: Any) -> Iterator[None]:
    modes = [(part, part.training, part in _switched) for part in model.modules() if hasattr(part, "training")]
    try:
        yield
    finally:
        for part, training, was_switched in modes:
            part.training = training
            (_switched.add if was_switched else _switched.discard)(part)


def has_batch_norm(model: Any) -> bool:
    """Whether a training step would use the batch's statistics. The model's own `train` may freeze some parts."""
    if not (parts := modules.of_kind(model, "BatchNorm")):
        return False
    with keeping_mode(model):
        start_training(model)
        return any(part.training or getattr(part, "running_mean", 0) is None for part in parts)
