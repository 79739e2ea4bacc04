"""What a Keras model needs on any of its backends: its inputs' dtype, its own losses, and its constraints."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.errors import warn


def owns(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))


def input_floats(model: Any, weights: str) -> str | None:
    """The dtype for float inputs: the weights', or None if the model declares another, and so casts for itself."""
    declared = [x.dtype for x in getattr(model, "inputs", None) or ()]
    if declared:
        return weights if set(declared) == {weights} else None
    return None if dtypes.bits(model.input_dtype) > dtypes.bits(weights) else weights


def has_channels_last() -> bool:
    return sys.modules["keras"].config.image_data_format() == "channels_last"


def has_batch_norm(model: Any) -> bool:
    kind = sys.modules["keras"].layers.BatchNormalization
    return any(isinstance(layer, kind) and layer.trainable for layer in model._flatten_layers())


def apply_constraints(model: Any) -> None:
    """For an optimizer that is not Keras's own."""
    for weight in model.trainable_variables:
        if weight.constraint is not None:
            weight.assign(weight.constraint(weight))


class _Losses:
    """The terms of `model.losses` in one step. Keras forgets a call's terms at the next, and makes a weight's anew."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.regularized = [(weight, weight.regularizer) for weight in model.trainable_variables if weight.regularizer]
        self.penalties: list[tuple[Any, Tensor]] = []  # Those that the user's ops have asked for.
        self.added: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._seen = {id(term): term for term in self._of_last_call()}

    def _of_last_call(self) -> list[Tensor]:
        return [term for layer in self.model._flatten_layers() for term in layer._get_own_losses()]

    def note_call(self, counts: bool) -> None:
        fresh = [term for term in self._of_last_call() if id(term) not in self._seen]
        self._seen.update({id(term): term for term in fresh})
        self.added += fresh if counts else []

    def watched(self, weight: Any, regularizer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def penalty(value: Tensor) -> Tensor:
            self.penalties.append((weight, term := regularizer(value)))
            return term

        return penalty


_step: ContextVar[dict[int, _Losses] | None] = ContextVar("step", default=None)


@contextlib.contextmanager
def noting_losses(models: Iterable[Any]) -> Iterator[None]:
    noted = {id(model): _Losses(model) for model in models}
    token = _step.set(noted)
    try:
        for losses in noted.values():
            for weight, _ in losses.regularized:
                weight.regularizer = losses.watched(weight, weight.regularizer)
        yield
    finally:
        _step.reset(token)
        for losses in noted.values():
            for weight, regularizer in losses.regularized:
                weight.regularizer = regularizer


def note_call(model: Any, outputs: Any, counts: bool) -> None:
    if (losses := (_step.get() or {}).get(id(model))) is not None:
        losses.note_call(counts)
        losses.outputs += nest.leaves(outputs)


def losses_left(
    model: Any,
    others: Sequence[tuple[Any, bool]],
    is_counted: Callable[[Tensor], bool],
    reaches: Callable[[Sequence[Tensor], Sequence[Any]], list[bool]],
) -> list[Tensor]:
    """What Keras would add to the loss, less the terms that an op of the user's has added to it already.

    Args:
        model: The model that is being updated.
        others: As for `Trainer.gradients`. Models that share a loss are parts of one, and share its terms.
        is_counted: Whether the loss depends on a term.
        reaches: Whether the loss depends on each of some weights, other than through some tensors.
    """
    noted = _step.get() or {}
    if (own := noted.get(id(model))) is None:
        return []
    parts = [own, *(noted[id(other)] for other, shares_loss in others if shares_loss and id(other) in noted)]
    for part in parts:
        part.note_call(True)  # It may have been called by some other op.
    added = {id(term): term for part in parts for term in part.added}.values()
    counted = {id(weight) for weight, term in own.penalties if is_counted(term)}
    weights = [weight for weight in model.trainable_variables if weight.regularizer and id(weight) not in counted]
    if weights and own.outputs:
        are_used = reaches([*(output for part in noted.values() for output in part.outputs), *added], weights)
        if used := [weight.path for weight, is_used in zip(weights, are_used, strict=True) if is_used]:
            warn(
                model.current_optimizer,
                "by hand",
                f"An op's own use of {used} goes into the loss, which may be their regularizers added by hand, so "
                "those are not added again. To be sure of each term once, add sum(model.losses) in that op, and no "
                "penalty that repeats it.",
            )
            weights = [weight for weight, is_used in zip(weights, are_used, strict=True) if not is_used]
    return [*(term for term in added if not is_counted(term)), *(weight.regularizer(weight) for weight in weights)]
