"""Computing gradients with `backward` and `.grad`, since checkpoints, hooks and optimizers rely on that route."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fe_slicing.backend._base import Tensor
from fe_slicing.errors import SlicingError

# For each model that has had its first training call: whether a reentrant checkpoint in it recorded no graph.
_is_cut_off: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def watching_checkpoints(model: Any) -> Iterator[None]:
    """On a model's first training call, note whether a reentrant checkpoint had no input that requires a gradient.

    Such a checkpoint leaves no trace in the graph, so the only sign of it is torch's warning.
    """
    if model in _is_cut_off:
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "None of the inputs have requires_grad")
        yield
    _is_cut_off[model] = any("None of the inputs have requires_grad" in str(warning.message) for warning in caught)
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


def graph_of(loss: Tensor) -> set[Any]:
    """The nodes that lead to `loss`."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [before for before, _ in node.next_functions]
    return nodes


def _hides_weights(nodes: set[Any], leaves: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether a function in the graph may run a backward pass of its own, to weights that the graph does not show."""
    custom = [type(node).__name__ for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]
    return any("Checkpoint" in name for name in custom) or bool(custom and set(map(id, weights)) - set(map(id, leaves)))


def gradients_of(model: Any, loss: Tensor, weights: Sequence[Tensor], keep: bool) -> list[Tensor | None]:
    """The gradient of `loss` for each weight. Every `.grad` in the graph is restored afterwards."""
    nodes = graph_of(loss)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    # If possible, backpropagate to these weights only. Another model in the graph may have been updated since its
    # forward pass, and computing its gradients would then fail.
    is_full = _hides_weights(nodes, leaves, weights)
    before = [(tensor, tensor.grad) for tensor in ((*weights, *leaves) if is_full else weights)]
    try:
        for tensor, _ in before:
            tensor.grad = None
        loss.backward(retain_graph=keep, inputs=None if is_full else list(weights))
        found = [weight.grad for weight in weights]
    except RuntimeError as error:
        if "inplace operation" in str(error):
            error.add_note(
                "fe_slicing: If an earlier UpdateOp has stepped a model that this loss needs, give it defer=True."
            )
        raise
    finally:
        for tensor, grad in before:
            tensor.grad = grad
    if _is_cut_off.get(model) and any(gradient is None for gradient in found):
        names = {id(weight): name for name, weight in model.named_parameters()}
        lost = [names.get(id(weight)) for weight, gradient in zip(weights, found, strict=True) if gradient is None]
        raise SlicingError(
            f"UpdateOp: {lost[0]} would never be trained. A reentrant checkpoint records nothing if none of its inputs "
            "requires a gradient, as on a model's first block. Pass use_reentrant=False to it."
        )
    return found
