"""Reading the output of a layer while a Keras model runs on TensorFlow.

Keras has no hooks, so the layer's `call` is wrapped for as long as any thread is listening.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager.record import could_possibly_record

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._tensorflow._training import _is_float, _widened, _without_gradient

Listener = Callable[[Any], None]

_lock = threading.Lock()
# By the id of each wrapped layer: its listeners, and the function that removes the wrapper.
_wrapped: dict[int, tuple[list[Listener], Callable[[], Any]]] = {}


def obstacle(layers: Sequence[Any]) -> str | None:
    """In Keras, nothing shows before the call that a layer cannot be read."""
    return None


@contextlib.contextmanager
def tapping(layer: Any, gradients: bool, note: Callable[[Any, str | None], None]) -> Iterator[None]:
    """Each time this thread runs the layer, call `note` with the output, and with any reason not to use it."""
    thread, graph, needs_tape = threading.get_ident(), _current_graph(), gradients and could_possibly_record()

    def listen(output: Any) -> None:
        if threading.get_ident() != thread or in_symbolic_scope():  # To build a model, Keras first runs it on shapes.
            return
        fault = None
        if _current_graph() is not graph:
            fault = "ran inside a tf.function, loop or branch, which its output cannot leave. Name a layer around that"
        elif needs_tape and not could_possibly_record():
            fault = "is recomputed in the backward pass, so its output has no gradient. Name a layer around that part"
        note(nest.map_leaves(lambda leaf: leaf, output), fault)  # New containers: the model may change a list later.

    with _lock:
        if id(layer) not in _wrapped:
            _wrapped[id(layer)] = _wrap(layer)
        listeners, unwrap = _wrapped[id(layer)]
        listeners.append(listen)
    try:
        yield
    finally:
        with _lock:
            listeners.remove(listen)
            if not listeners:
                del _wrapped[id(layer)]
                unwrap()


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _wrap(layer: Any) -> tuple[list[Listener], Callable[[], Any]]:
    name = "call" if getattr(layer, "quantization_mode", None) is None else "quantized_call"
    method, listeners = getattr(layer, name), list[Listener]()
    attributes = vars(layer)  # The layer's own __setattr__ would start to track the wrapper as a part of the model.
    before = {name: attributes[name]} if name in attributes else {}

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        for listen in tuple(listeners):
            listen(output)
        return output

    attributes[name] = call
    return listeners, lambda: attributes.update(before) if before else attributes.pop(name)


def as_output(model: Any, value: Any, gradients: bool) -> Any:
    """A layer's output, treated as the model's own outputs are."""
    if getattr(model, "mixed_precision", False):
        value = nest.map_leaves(keras_layers.keeping_attached(lambda x: _widened(x) if _is_float(x) else x), value)
    return value if gradients else nest.map_leaves(_without_gradient, value)
