"""A copy of a module on another device."""

import copy
import itertools
from typing import Any

import torch

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.errors import SlicingError


def copy_on(model: Any, device: Any) -> Any:
    """The model itself, if all its weights are there already. Each weight is copied straight to the device."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return copy_on(model.module, device)
    weights = list(itertools.chain(model.parameters(), model.buffers()))
    if any(map(torch.nn.parameter.is_lazy, weights)):
        raise SlicingError("The model has lazy layers with no weights to copy. Call it once on a small input first.")
    if all(weight.device == device for weight in weights):
        return model
    if keras_layers.owns(model):
        raise SlicingError("A Keras model on torch cannot be copied to several devices. Give one device.")
    copies: dict[int, Any] = {}
    for weight in weights:
        moved = weight.detach().to(device, copy=True)
        copies[id(weight)] = torch.nn.Parameter(moved, False) if isinstance(weight, torch.nn.Parameter) else moved
    for value in (value for part in model.modules() for value in vars(part).values()):
        if isinstance(value, torch.optim.Optimizer):
            copies[id(value)] = value
        elif isinstance(value, torch.Tensor):  # Not registered, and so moved only if its owner had moved it.
            copies.setdefault(id(value), value.detach().to(value.device if value.is_cpu else device, copy=True))
    try:
        return copy.deepcopy(model, copies).to(device)  # A scripted module copies itself, and still has to move.
    except (TypeError, RuntimeError) as error:
        error.add_note(
            f"fe_slicing: raised while the model was copied to {device}. If it cannot be copied, make one model for "
            "each device, and pass a function that picks among them: lambda x: models[x.device](x)."
        )
        raise
