"""A ModelOp's `intermediate_layers`: the outputs of some layers, beside those of the model."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._layer_paths import layers_along, path_of, taps_of
from fe_slicing.errors import SlicingError

Call = Callable[[list[Any]], Any]
Run = tuple[Any, str | None]  # What a layer gave in one run, and any reason not to use it.


def paths_of(model: Any, wanted: Any) -> tuple[str, ...]:
    """Check the argument `intermediate_layers`, and return each layer's path in the model."""
    entries = [] if wanted is None else wanted if isinstance(wanted, list | tuple | range) else [wanted]
    if entries and registry.trainer_of(model) is None:
        raise TypeError(
            "intermediate_layers needs a torch module, or a Keras model on TensorFlow or torch, but got a "
            f"{type(model).__name__}. Pass such a model itself, or have this one return the layers' outputs."
        )
    paths = tuple(path_of(model, entry) for entry in entries)
    for path in paths:
        _named_layer(model, path)
    return paths


def _named_layer(model: Any, path: str) -> tuple[str, Any]:
    """The layer's name for errors, and the layer. It is refused if its output cannot be read."""
    layers = layers_along(model, path)
    name = f"the layer {layers[-1].name if keras_layers.owns(model) else path!r} of intermediate_layers"
    if (obstacle := taps_of(model).obstacle(layers)) is not None:
        raise SlicingError(f"{name} {obstacle}.")
    return name, layers[-1]


def with_intermediates(call: Call, model: Any, paths: Sequence[str], gradients: bool) -> Call:
    """Extend a call of the model to return a tuple: the model's output, and then each layer's.

    The layers are watched only during a call, and each call keeps its own results, so threads can share the model.
    """
    taps, layers = taps_of(model), [_named_layer(model, path) for path in paths]

    def tapped(inputs: list[Any]) -> tuple[Any, ...]:
        runs: list[list[Run]] = [[] for _ in layers]
        with contextlib.ExitStack() as stack:
            for (_, layer), own in zip(layers, runs, strict=True):
                stack.enter_context(taps.tapping(layer, gradients, partial(_note, own)))
            output = call(inputs)
        values = (_only_output(name, own) for (name, _), own in zip(layers, runs, strict=True))
        return output, *(taps.as_output(model, value, gradients) for value in values)

    return tapped


def _note(runs: list[Run], output: Any, fault: str | None) -> None:
    runs.append((None if runs else output, fault))  # A second run will be refused, so its output need not be kept.


def _only_output(name: str, runs: Sequence[Run]) -> Any:
    if not runs:
        raise SlicingError(
            f"ModelOp: {name} did not run in this call of the model, or ran where it cannot be seen: compiled, or on "
            "another thread. Name a layer that the model calls. If it runs only in some modes, give each mode its own "
            "ModelOp."
        )
    if fault := next((fault for _, fault in runs if fault), None):
        raise SlicingError(f"ModelOp: {name} {fault}.")
    if len(runs) > 1:
        raise SlicingError(
            f"ModelOp: {name} ran {len(runs)} times in one call of the model, so it has no single output. Name a layer "
            "that runs once, such as the block around it, or have the model return the value."
        )
    return runs[0][0]
