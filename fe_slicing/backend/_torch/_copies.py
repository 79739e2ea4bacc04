"""A copy of a module on another device."""

import copy
import itertools
from types import CellType, FunctionType
from typing import Any

import torch

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.errors import SlicingError


def copy_on(model: Any, device: Any) -> Any:
    """A copy of the model on `device`, or the model itself if all its weights are there already.

    Each weight is copied straight to `device`, with no second copy on the device that it comes from.
    """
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
        is_parameter = isinstance(weight, torch.nn.Parameter)  # torch chooses some kernels by `requires_grad`.
        copies[id(weight)] = torch.nn.Parameter(moved, weight.requires_grad) if is_parameter else moved
    held = [value for part in model.modules() for value in vars(part).values()]
    held += [hook for value in held if isinstance(value, dict) for hook in value.values()]
    closures = {id(own): own for own in held if isinstance(own, FunctionType) and own.__closure__}
    copies.update({number: _with_new_cells(own) for number, own in closures.items()})
    for value in held:
        if isinstance(value, torch.optim.Optimizer):
            copies[id(value)] = value
        # A plain tensor attribute stays on the CPU if the user left it there, and otherwise goes to `device`.
        elif isinstance(value, torch.Tensor) and id(value) not in copies:
            copies[id(value)] = value.detach().to(value.device if value.is_cpu else device, copy=True)
    try:
        made = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        error.add_note(
            f"fe_slicing: raised while the model was copied to {device}. If it cannot be copied, make one model for "
            "each device, and pass a function that picks among them: lambda x: models[x.device](x)."
        )
        raise
    for number, old in closures.items():
        _point_at_copies(copies[number], old, copies)
    return made.to(device)  # A scripted module ignores `copies`, and so still has to be moved.


def _with_new_cells(fn: Any) -> Any:
    """A copy of `fn` with empty closure cells, which `_point_at_copies` fills.

    `deepcopy` does not copy functions, so a hook that refers to its module would go on writing to the original module.
    """
    new = FunctionType(
        fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, tuple(CellType() for _ in fn.__closure__)
    )
    new.__kwdefaults__, new.__dict__ = fn.__kwdefaults__, fn.__dict__
    return new


def _point_at_copies(new: Any, old: Any, copies: dict[int, Any]) -> None:
    for cell, earlier in zip(new.__closure__, old.__closure__, strict=True):
        if earlier != CellType():  # An unset variable's cell is empty.
            cell.cell_contents = copies.get(id(earlier.cell_contents), earlier.cell_contents)
