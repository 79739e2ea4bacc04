"""Choosing the reader for a model. A reader's framework is imported only for a model of that framework."""

import sys
from typing import Any

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._reachable import reachable
from fe_slicing.backend._registry import find, of_model
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Reader
from fe_slicing.layers._inputs import Arguments
from fe_slicing.sources._locations import is_from


def reader_for(model: Any, device: Any, arguments: Arguments) -> Reader:
    if keras_layers.owns(model):
        if of_model(model) is None:
            raise _unreadable(f"this Keras model runs on {sys.modules['keras'].backend.backend()}")
        from fe_slicing.layers._keras._reader import KerasReader

        return KerasReader(model, device, arguments)
    modules = reachable(model, lambda item: is_from(item, "torch.nn", "Module") or keras_layers.owns(item))
    if any(map(keras_layers.owns, modules)):
        raise SlicingError("it cannot read a function that calls a Keras model. Pass the Keras model itself.")
    if not modules and getattr(find(arguments.arrays[0]), "name", "") != "torch":
        raise _unreadable(f"got a {type(model).__name__} that is neither")
    from fe_slicing.layers._torch._reader import TorchReader

    return TorchReader(model, modules, device, arguments)


def _unreadable(cause: str) -> SlicingError:
    return SlicingError(
        f"it reads the layers of torch code, or of a Keras model on TensorFlow or torch, but {cause}. JAX, ONNX and "
        "NumPy models are cut with slicers: HaloSlicer.for_model finds exact tiles, and SlidingSlicer blends windows."
    )
