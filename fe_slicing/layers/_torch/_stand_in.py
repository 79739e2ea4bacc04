"""Keeping the user's model as it is, while export runs it on tensors that have no values."""

import contextlib
import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fe_slicing.errors import SlicingError

TO_SLICERS = "Cut the input with a slicer instead, as in sliced(model, SlidingSlicer(...)), which runs any function."


def stand_in(fn: Any, device: Any) -> Any:
    """A module, or a method of one, with new module objects around the same weights.

    Export puts fake weights in a module while it runs. Those must not reach the user's model, which another thread may
    be calling. Weights that are not on `device` are copied there. Any other function is returned as it is.
    """
    if isinstance(fn, types.MethodType) and isinstance(fn.__self__, torch.nn.Module):
        return types.MethodType(fn.__func__, _copied(fn.__self__, device, {}))
    return _copied(fn, device, {}) if isinstance(fn, torch.nn.Module) else fn


def _copied(module: Any, device: Any, copies: dict[Any, Any]) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        raise SlicingError(f"TorchScript cannot be exported. Pass the module from before it was scripted. {TO_SLICERS}")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _copied(module.module, device, copies)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper.
        return _copied(module._orig_mod, device, copies)
    if module not in copies:
        new = copies[module] = object.__new__(type(module))
        vars(new).update(vars(module), _compiled_call_impl=None)
        vars(new)["_modules"] = {
            name: part if part is None else _copied(part, device, copies) for name, part in module._modules.items()
        }
        for kind in ("_parameters", "_buffers"):
            vars(new)[kind] = {name: _on(weight, device) for name, weight in vars(module)[kind].items()}
    return copies[module]


def _on(weight: Any, device: Any) -> Any:
    if torch.nn.parameter.is_lazy(weight):
        raise SlicingError("the model has lazy layers with no weights yet. Call it once on a small input first.")
    if weight is None or device is None or (moved := weight.to(device)) is weight:
        return weight
    return torch.nn.Parameter(moved, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else moved


@contextlib.contextmanager
def keeping_attributes(modules: Sequence[Any]) -> Iterator[None]:
    """Undo what `forward` puts in the modules' attributes, and in their lists and dicts, as a cache of fake tensors."""
    holders = [vars(part) for module in modules for part in module.modules()]
    holders += [value for holder in holders for value in holder.values() if isinstance(value, dict | list)]
    saved = [copy.copy(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, before in zip(holders, saved, strict=True):
            if _contents(holder) != _contents(before):
                holder.clear()
                holder.update(before) if isinstance(holder, dict) else holder.extend(before)


def _contents(holder: Any) -> list[int]:
    return list(map(id, holder.values() if isinstance(holder, dict) else holder))
