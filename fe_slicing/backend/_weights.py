"""Recognising the models and weights of each framework. Only frameworks that are already imported are checked."""

import sys
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._functions import to_number

_FRAMEWORKS = ("torch", "tensorflow", "keras", "jax")


def _is(x: Any, package: str, name: str) -> bool:
    # Not isinstance, which asks the object for its class, and so runs the code of a lazy proxy.
    return issubclass(type(x), getattr(sys.modules.get(package), name, ()))


def may_have_weights() -> bool:
    return any(sys.modules.get(name) for name in _FRAMEWORKS)


def opened_model(x: Any) -> tuple[list[Any], list[Any]] | None:
    """The weights of a model, and the other objects that it holds; or None if `x` is not from a framework.

    A single weight counts as a model. A plain torch or TensorFlow tensor does not, since it may be a scratch buffer.
    JAX has no type for weights, so each of its arrays counts, except for random keys.
    """
    if _is(x, "keras", "Layer"):
        return [weight for weight in x.weights if _has_value(weight)], []
    if _is(x, "torch.nn", "Module"):
        state = nest.leaves(list(x.state_dict(keep_vars=True).values()))
        held = [value for part in x.modules() for name, value in vars(part).items() if not name.startswith("_")]
        return [leaf for leaf in state if _is(leaf, "torch", "Tensor") and _has_value(leaf)], held
    if _is(x, "torch.nn", "Parameter") or _is(x, "keras", "Variable") or _is(x, "tensorflow", "Variable"):
        return [x] if _has_value(x) else [], []
    if sys.modules.get("jax") and type(x).__name__ == "ArrayImpl":
        return [] if x.is_deleted() or x.dtype == "uint32" else [x], []
    return ([], []) if _is(x, "torch", "Tensor") or _is(x, "tensorflow", "Tensor") else None


def _has_value(weight: Any) -> bool:
    if _is(weight, "torch", "Tensor"):
        return not sys.modules["torch"].nn.parameter.is_lazy(weight) and not weight.is_meta
    return getattr(weight, "_value", True) is not None  # Keras leaves `_value` unset until the layer is built.


def values_of(weight: Any) -> np.ndarray:
    """A weight from `opened_model`, on the host."""
    if _is(weight, "keras", "Variable"):
        weight = weight.value
    if _is(weight, "torch", "Tensor"):
        weight = weight.detach().cpu()
        weight = weight.dequantize() if weight.is_quantized else weight.to_dense()
        return to_number(weight.float() if weight.is_floating_point() else weight)
    return np.asarray(weight.numpy() if _is(weight, "tensorflow", "Variable") else weight)
