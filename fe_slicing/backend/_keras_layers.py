"""What a Keras model needs on any of its backends: its dtypes and layout, its masks, losses and constraints."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor

_MASK, _LOGITS = "_keras_mask", "_keras_logits"  # Attributes that Keras sets on the tensors that its layers return.


def owns(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))


def input_floats(model: Any, weights: str) -> str | None:
    """The dtype for float inputs: the weights' dtype, or None if the model declares another and casts them itself."""
    declared = [x.dtype for x in getattr(model, "inputs", None) or ()]
    if declared:
        return weights if set(declared) == {weights} else None
    return None if dtypes.bits(model.input_dtype) > dtypes.bits(weights) else weights


def has_channels_first(model: Any) -> bool:
    """Whether the last layer that decides the layout puts the channels on axis 1."""
    kinds = sys.modules["keras"].layers
    for layer in _last_to_first(model):
        if isinstance(layer, kinds.Dense | kinds.EinsumDense | kinds.Permute | kinds.Reshape):
            return False
        if isinstance(layout := getattr(layer, "data_format", None), str):
            return layout == "channels_first"
    return False


def _last_to_first(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in reversed(layer._flatten_layers(include_self=False, recursive=False)):
        yield from _last_to_first(inner)


def mask_of(x: Any) -> Tensor | None:
    """The Keras mask of a layer's output, or None. It covers the leading axes, and is True for the valid cells."""
    return getattr(x, _MASK, None)


def logits_of(x: Any) -> Tensor | None:
    return getattr(x, _LOGITS, None)


def with_mask(x: Tensor, mask: Tensor) -> Tensor:
    return attach(x, {_MASK: mask})


def attached_to(x: Any) -> dict[str, Tensor]:
    """The Keras mask and logits of `x`, by attribute name. Any operation on the tensor loses them."""
    return {name: value for name in (_MASK, _LOGITS) if (value := getattr(x, name, None)) is not None}


def attach(x: Tensor, attached: Mapping[str, Tensor]) -> Tensor:
    for name, value in attached.items():
        setattr(x, name, value)
    return x


def keeping_attached(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `convert`, a copy or a cast, so that its result keeps the tensor's mask and logits."""
    return lambda x: attach(convert(x), attached_to(x))


def added_losses(model: Any) -> list[Tensor]:
    """The loss terms that the model's layers added during its last call, as with `add_loss`."""
    return [term for layer in model._flatten_layers() for term in layer._get_own_losses()]


def has_batch_norm(model: Any) -> bool:
    kind = sys.modules["keras"].layers.BatchNormalization
    return any(isinstance(layer, kind) and layer.trainable for layer in model._flatten_layers())


def apply_constraints(model: Any) -> None:
    """Apply the weights' constraints. A Keras optimizer does this itself, but a torch optimizer does not."""
    for weight in model.trainable_variables:
        if weight.constraint is not None:
            weight.assign(weight.constraint(weight))


class _Losses:
    """Collects the terms of `model.losses` over one training step.

    `model.losses` itself cannot be used: Keras drops a call's terms at the next call, and computes a new tensor for a
    weight's penalty each time it is asked.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.regularized = [(weight, weight.regularizer) for weight in model.trainable_variables if weight.regularizer]
        self.penalties: list[tuple[Any, Tensor]] = []  # Each penalty that a user's op computed, with its weight.
        self.added: list[Tensor] = []
        self._seen = {id(term): term for term in added_losses(model)}

    def note_call(self, counts: bool) -> None:
        fresh = [term for term in added_losses(self.model) if id(term) not in self._seen]
        self._seen.update({id(term): term for term in fresh})
        self.added += fresh if counts else []

    def holders(self) -> list[tuple[Any, str, Any]]:
        """Each place where an op can find a regularizer: the weight or layer, the attribute, and the regularizer."""
        ours = {id(regularizer) for _, regularizer in self.regularized}
        layers = self.model._flatten_layers() if ours else ()
        return [
            *((weight, "regularizer", regularizer) for weight, regularizer in self.regularized),
            *((layer, name, value) for layer in layers for name, value in vars(layer).items() if id(value) in ours),
        ]

    def watched(self, regularizer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def penalty(value: Any) -> Tensor:
            term = regularizer(value)
            self.penalties += [(own, term) for own, _ in self.regularized if value is own or value is own.value]
            return term

        return penalty


_step: ContextVar[dict[int, _Losses] | None] = ContextVar("step", default=None)


@contextlib.contextmanager
def noting_losses(models: Iterable[Any]) -> Iterator[None]:
    noted = {id(model): _Losses(model) for model in models}
    holders = [(losses, *holder) for losses in noted.values() for holder in losses.holders()]
    token = _step.set(noted)
    try:
        for losses, holder, name, regularizer in holders:
            # A layer's own __setattr__ would start to track the function as a part of the model.
            object.__setattr__(holder, name, losses.watched(regularizer))
        yield
    finally:
        _step.reset(token)
        for _, holder, name, regularizer in holders:
            object.__setattr__(holder, name, regularizer)


def note_call(model: Any, counts: bool) -> None:
    if (losses := (_step.get() or {}).get(id(model))) is not None:
        losses.note_call(counts)


def losses_left(model: Any, others: Sequence[tuple[Any, bool]], is_counted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The terms that Keras would add to the loss, except for any that a user's op has added already.

    Args:
        model: The model that is being updated.
        others: As for `Trainer.gradients`. Models with the same loss count as one model, and share their terms.
        is_counted: Whether the loss depends on a term.
    """
    noted = _step.get() or {}
    if (own := noted.get(id(model))) is None:
        return []
    parts = [own, *(noted[id(other)] for other, shares_loss in others if shares_loss and id(other) in noted)]
    for part in parts:
        part.note_call(True)  # Another op may have called the model.
    added = {id(term): term for part in parts for term in part.added}.values()
    counted = {id(weight) for weight, term in own.penalties if is_counted(term)}
    weights = [weight for weight in model.trainable_variables if weight.regularizer and id(weight) not in counted]
    return [*(term for term in added if not is_counted(term)), *(weight.regularizer(weight) for weight in weights)]
