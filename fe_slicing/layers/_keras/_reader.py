"""Turning a functional Keras model into layers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Layer, Reader, WrongShape
from fe_slicing.layers._inputs import Arguments
from fe_slicing.layers._keras._table import Call, layers_of


class KerasReader(Reader):
    def __init__(self, model: Any, device: Any, arguments: Arguments) -> None:
        self._model, self._arguments, self._graph = model, arguments, _graph_of(model)
        if self._graph is None:
            raise SlicingError(
                f"{type(model).__name__} is not a functional model, so it has no graph to read. Build it from "
                "keras.Input, or cut the input with a slicer, as in sliced(model, SlidingSlicer(...))."
            )
        if device is not None:
            raise SlicingError("Keras places its own layers. Leave device out, and call it under keras.device(...).")
        if named := [
            key for key, own in arguments.data.items() if isinstance(key, str) and not _is_inference(key, own)
        ]:
            raise TypeError(f"it calls a Keras model on its inputs alone, in inference mode. Leave {named[0]!r} out.")
        self.place = Place.for_model(model)
        self.backend = self.place.backend  # type: ignore[assignment]
        layouts = (getattr(layer, "data_format", None) for layer in model._flatten_layers())
        self._is_channels_first = next(filter(None, layouts), None) == "channels_first"

    def _given(self, values: Sequence[Any]) -> list[Any]:
        """The values in the order of the model's inputs. Those in a dict go by name."""
        given = [value for key, value in self._arguments.with_arrays(values).items() if key != "training"]
        found = given[0] if len(given) == 1 else given
        if isinstance(found, dict) and not isinstance(self._graph.input, dict):
            found = [found.get(own.name) for own in self._graph.inputs]
        leaves = keras.tree.flatten(found)
        if len(leaves) != len(self._graph.inputs) or any(leaf is None for leaf in leaves):
            raise SlicingError(
                f"the model has the inputs {[own.name for own in self._graph.inputs]}. Give one of each."
            )
        return leaves

    def call(self, tensors: Sequence[Tensor]) -> Any:
        return self._model(keras.tree.pack_sequence_as(self._graph.input, self._given(tensors)), training=False)

    def can_call(self, inputs: Sequence[Layer]) -> bool:
        """A model that declares the size of its patches refuses other sizes, though its layers take them."""
        pairs = zip(self._given(inputs), self._graph.inputs, strict=True)
        return all(own in (None, length) for x, spec in pairs for length, own in zip(x.shape, spec.shape, strict=True))

    def read(self, inputs: Sequence[Layer]) -> tuple[nest.Structure, list[Any]]:
        given = []
        for x, spec in zip(self._given(inputs), self._graph.inputs, strict=True):
            fixed = set(range(1, len(spec.shape))) - set(self.usual_space(len(spec.shape)))
            if len(x.shape) != len(spec.shape) or any(spec.shape[at] not in (None, x.shape[at]) for at in fixed):
                raise SlicingError(f"the model's input {spec.name!r} has shape {spec.shape}, but it got {x.shape}.")
            given.append(x if x.dtype == spec.dtype else self._layers(keras.ops.cast, (x, spec.dtype), {}))
        # A Layer is a dataclass, and so would count as a nest itself.
        getters = keras.tree.map_structure(lambda layer: lambda: layer, self._through(self._graph, given))
        return nest.Structure(getters), [get() for get in nest.leaves(getters)]

    def _through(self, graph: Any, inputs: Sequence[Layer]) -> Any:
        """Follow a graph's nodes. Calling its layers on symbolic tensors instead would add nodes to the model."""
        known = {id(tensor): layer for tensor, layer in zip(graph.inputs, inputs, strict=True)}
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in (node for node in graph._nodes_by_depth[depth] if not node.is_input):
                made = self._layers(node.operation, *node.arguments.fill_in(known))
                known.update(zip(map(id, node.outputs), keras.tree.flatten(made), strict=True))
        output = keras.tree.map_structure(lambda tensor: known[id(tensor)], graph._outputs_struct)
        return output[0] if isinstance(output, list | tuple) and len(output) == 1 else output

    def _layers(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = {name: own for name, own in kwargs.items() if any(x is not None for x in keras.tree.flatten(own))}
        kwargs = {name: own for name, own in kwargs.items() if not _is_inference(name, own)}
        if (inner := _graph_of(operation)) is not None and not kwargs:
            return self._through(inner, keras.tree.flatten(args[0]))
        try:
            call = Call(operation, args, kwargs, self)
        except (ValueError, TypeError) as error:
            raise WrongShape(f"{operation.name}: {' '.join(str(error).split())}") from error
        return layers_of(call)

    def usual_space(self, rank: int) -> range:
        if rank < 3:
            return range(max(0, rank - 1), rank)
        return range(2, rank) if self._is_channels_first else range(1, rank - 1)

    def strides(self) -> list[int]:
        layers = (own for own in self._model._flatten_layers() if "Transpose" not in type(own).__name__)
        return [int(np.max(own)) for layer in layers if (own := getattr(layer, "strides", None))]

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]], value: Any) -> Tensor:
        return keras.ops.pad(x, list(widths), constant_values=value)

    def extreme(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        return getattr(keras.ops, kind)(x, axis=list(axes), keepdims=True)


def _is_inference(name: Any, value: Any) -> bool:
    return name == "training" and value is False


def _graph_of(model: Any) -> Any:
    """The functional model that a call of `model` runs, or None. A subclass with a `call` of its own may do more."""
    if not isinstance(model, keras.Model) or not type(model).call.__module__.startswith("keras."):
        return None
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Model) and isinstance(graph, keras.Function) else None
