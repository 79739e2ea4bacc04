"""Reading the output of a layer while a torch module runs. That includes a Keras model on torch."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._torch._training import _scaler, _widened

_lock = threading.Lock()  # torch numbers its hooks with a counter that is not thread-safe.


def obstacle(layers: Sequence[Any]) -> str | None:
    """Why a hook cannot see the last of these layers, each of which contains the next; or None if it can."""
    for layer in layers:
        if isinstance(layer, torch.jit.ScriptModule):
            return "is scripted or traced, so it runs no hooks. Use the plain module"
        if "_orig_mod" in layer._modules or vars(layer).get("_compiled_call_impl") is not None:
            return "is under torch.compile, which may skip hooks. Have `forward` return the layer's output instead"
        if isinstance(layer, torch.nn.DataParallel) and len(layer.device_ids) > 1:
            return "is under DataParallel, which runs copies of it. Use DistributedDataParallel"
    return None


@contextlib.contextmanager
def tapping(layer: Any, gradients: bool, note: Callable[[Any, str | None], None]) -> Iterator[None]:
    """Each time this thread runs the layer, call `note` with the output, and with any reason not to use it."""
    thread, needs_graph = threading.get_ident(), gradients and torch.is_grad_enabled()
    copies: list[tuple[Any, Any]] = []

    def copied(leaf: Any) -> Any:
        """A later layer may overwrite the tensor, as ReLU(inplace=True) does."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        copies.append((leaf if keras_layers.owns(layer) else None, leaf.clone()))
        return copies[-1][1]

    def hook(module: Any, arguments: Any, output: Any) -> None:
        if threading.get_ident() == thread and not _is_being_built(layer, output):
            note(nest.map_leaves(copied, output), _fault(output, needs_graph))

    with _lock:
        handle = layer.register_forward_hook(hook)
    try:
        yield
    finally:
        handle.remove()
    for original, copy in copies:  # Keras attaches a mask to a layer's output only after the hook has run.
        keras_layers.attach(copy, keras_layers.attached_to(original))


def _is_being_built(layer: Any, output: Any) -> bool:
    """To build a model, Keras first runs its layers on placeholders."""
    if not keras_layers.owns(layer):
        return False
    from keras import KerasTensor
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope

    return in_symbolic_scope() or any(isinstance(leaf, KerasTensor) for leaf in nest.leaves(output))


def _fault(output: Any, needs_graph: bool) -> str | None:
    # The forward of an autograd.Function turns off both kinds of gradient. A model's own `no_grad` turns off one.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if needs_graph and is_in_function and not torch.is_grad_enabled():
        return "ran inside a reentrant checkpoint, so its output has no gradient. Pass use_reentrant=False to that"
    if any(isinstance(leaf, torch.Tensor) and leaf.is_nested for leaf in nest.leaves(output)):
        return "gave a nested tensor. Give the TransformerEncoder enable_nested_tensor=False"
    return None


def as_output(model: Any, value: Any, gradients: bool) -> Any:
    """A layer's output, treated as the model's own outputs are. Without `gradients`, it has none already."""
    return value if _scaler(model) is None else nest.map_leaves(keras_layers.keeping_attached(_widened), value)
