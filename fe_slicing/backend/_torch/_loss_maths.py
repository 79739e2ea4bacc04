"""The losses' functions in torch."""

from functools import partial
from typing import Any

import torch

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._loss_maths import TINIEST, LossMaths

# The nodes of torch's graph that only move or copy cells.
_MOVES = (
    *("Alias", "Cat", "Clone", "Permute", "Reshape", "Select", "Slice", "Split", "Squeeze", "Stack"),
    *("ToCopy", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View"),
)


class Maths(LossMaths):
    channels_first = True

    def softplus(self, x: Tensor) -> Tensor:
        return torch.logaddexp(x, torch.zeros_like(x))

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return torch.log_softmax(x, axis)

    def logs_from_logits(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor] | None:
        """torch does not keep the logits, so a hook corrects the backward step of the softmax or sigmoid instead.

        That step multiplies by p, which should cancel the 1 / p from the log, but cannot if p has rounded to 0. So the
        hook and the returned tensors both treat p as at least TINIEST.
        """
        nodes = _sources(probabilities.grad_fn)
        kinds = ("SoftmaxBackward0", "SigmoidBackward0")
        if not nodes or any(node.name() not in kinds or node._saved_result.dtype == torch.float16 for node in nodes):
            return None
        for node in nodes:
            softmax_axis = _signed(node._saved_dim) if node.name() == kinds[0] else None
            node.register_hook(partial(_unrounded_backward, node._saved_result.detach(), softmax_axis))
        is_possible = torch.ones_like(probabilities, dtype=torch.bool)
        if axis is None and any(node.name() == kinds[0] for node in nodes):
            is_possible = probabilities < 0.5  # A softmax has no step that would cancel 1 / (1 - p).
        return probabilities / TINIEST, -probabilities / TINIEST, is_possible


def _sources(node: Any) -> list[Any]:
    """The nodes that computed the values of `node`, looking through nodes that only move or copy cells."""
    if node is None or not node.name().startswith(_MOVES):
        return [] if node is None else [node]
    return [source for before, _ in node.next_functions for source in _sources(before)]


def _signed(axis: int) -> int:
    """torch's graph gives a negative axis as an unsigned number."""
    return axis - (1 << 64) if axis >= 1 << 63 else axis


def _unrounded_backward(p: Tensor, axis: int | None, results: Any, incoming: Any) -> Any:
    if incoming[0] is None or results[0] is None:
        return None
    gradient = incoming[0] * p.clamp(min=TINIEST)
    if axis is None:
        gradient = gradient * (1 - p).clamp(min=TINIEST)
    else:
        gradient = gradient - p * gradient.sum(axis, keepdim=True)
    return (gradient.to(results[0].dtype),)
