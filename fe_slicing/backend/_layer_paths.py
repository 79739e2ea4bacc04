"""Finding a layer of a torch module or a Keras model by its name, by its index, or as the object itself.

A layer is remembered by its path from the model, since the path also holds in a copy of the model. In a torch module,
the path is the layer's dotted name. In a Keras model, names are numbered anew in each program, so the path is made of
positions, such as "2.0" for the first layer inside the third.
"""

import difflib
import sys
from collections.abc import Iterator
from typing import Any

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend import _registry as registry
from fe_slicing.config._arguments import integer
from fe_slicing.errors import SlicingError


def path_of(model: Any, wanted: Any) -> str:
    """The path of the layer that `wanted` names, indexes or is."""
    is_keras = keras_layers.owns(model)
    layers = dict(_keras_tree(model) if is_keras else _unwrapped(model).named_modules(remove_duplicate=False))
    if isinstance(wanted, str):
        return _keras_path(layers, wanted) if is_keras else _torch_path(model, layers, wanted)
    if not callable(wanted):
        index = integer(wanted, "An entry of intermediate_layers that is neither a name nor a layer")
        wanted = _keras_layer(model, index) if is_keras else _at(list(_unwrapped(model).modules()), index)
    for path, layer in layers.items():
        if layer is wanted:
            return path
    if is_keras and _is_input(wanted):
        raise SlicingError("intermediate_layers has an InputLayer, which computes nothing. Read the input key instead.")
    raise SlicingError(
        f"intermediate_layers has a {type(wanted).__name__} that is not a layer of this model. Take the layer from "
        "the model that `build` returned, or give its name."
    )


def layers_along(model: Any, path: str) -> list[Any]:
    """The model, then each layer that contains the layer at `path`, and last that layer."""
    is_keras = keras_layers.owns(model)
    found = [model] if is_keras else [model, _unwrapped(model)]
    try:
        for step in filter(None, path.split(".")):
            found.append(_keras_children(found[-1])[int(step)] if is_keras else getattr(found[-1], step))
    except (AttributeError, IndexError):
        raise SlicingError(
            f"ModelOp: the model has lost the layer at {path!r}, which is in intermediate_layers. Make the ModelOp "
            "after changing the model."
        ) from None
    return found


def taps_of(model: Any) -> Any:
    """The module that reads a layer's output in the model's framework. It has `obstacle`, `tapping` and `as_output`."""
    return registry.part_of(registry.of_model(model), "_taps")


def _unwrapped(model: Any) -> Any:
    """The module inside DataParallel or DistributedDataParallel, so that wrapping changes no name or index."""
    nn = sys.modules["torch"].nn
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def _torch_path(model: Any, layers: dict[str, Any], name: str) -> str:
    spellings = [name, f"_orig_mod.{name}"]  # A layer inside torch.compile is found, to be refused with that reason.
    if _unwrapped(model) is not model:
        spellings.append(name.removeprefix("module."))
    for path in spellings:
        if path in layers:
            return path
    raise _unknown(name, list(layers), "model.named_modules()")


def _keras_path(layers: dict[str, Any], name: str) -> str:
    paths = {id(layer): path for path, layer in layers.items() if layer.name == name}
    if len(paths) > 1:
        raise SlicingError(
            f"intermediate_layers has {name!r}, but {len(paths)} layers of the model have that name. Give the layer "
            "itself."
        )
    if not paths:
        raise _unknown(name, [layer.name for layer in layers.values()], "model.summary(expand_nested=True)")
    return paths.popitem()[1]


def _unknown(name: str, names: list[str], listing: str) -> SlicingError:
    nearest = difflib.get_close_matches(name, list(filter(None, names)), n=5, cutoff=0)
    return SlicingError(
        f"intermediate_layers has {name!r}, but the model has no layer of that name. The nearest are {nearest}, and "
        f"{listing} lists them all."
    )


def _at(layers: list[Any], index: int) -> Any:
    if not -len(layers) <= index < len(layers):
        raise SlicingError(
            f"intermediate_layers has the index {index}, but there are {len(layers)} layers. Give a name."
        )
    return layers[index]


def _keras_layer(model: Any, index: int) -> Any:
    """An index may count `model.layers`, or all layers depth first as FastEstimator does. The two must agree."""
    every = list({id(layer): layer for layer in _depth_first(model)}.values())
    listed = list(getattr(model, "layers", every))
    layer = _at(every, index)
    other = listed[index] if -len(listed) <= index < len(listed) else None
    if other is not layer:
        raise SlicingError(
            f"intermediate_layers has the index {index}, which is {layer.name!r} if input layers and nested layers "
            f"count, as in FastEstimator, but {repr(other.name) if other else 'out of range'} in model.layers. Give "
            "the layer's name, or the layer itself."
        )
    return layer


def _is_input(layer: Any) -> bool:
    return isinstance(layer, sys.modules["keras"].layers.InputLayer)


def _direct_layers(layer: Any) -> list[Any]:
    """A Sequential also holds a Functional model of the same layers, which is left out."""
    inner = layer._flatten_layers(include_self=False, recursive=False)
    return [*filter(_is_input, inner), *layer.layers] if isinstance(layer, sys.modules["keras"].Sequential) else inner


def _depth_first(layer: Any) -> Iterator[Any]:
    for inner in _direct_layers(layer):
        yield inner
        yield from _depth_first(inner)


def _keras_children(layer: Any) -> list[Any]:
    """Without input layers: a Sequential gains one when it is built, which would shift the other positions."""
    return [inner for inner in _direct_layers(layer) if not _is_input(inner)]


def _keras_tree(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for position, inner in enumerate(_keras_children(layer)):
        yield f"{prefix}{position}", inner
        yield from _keras_tree(inner, f"{prefix}{position}.")
