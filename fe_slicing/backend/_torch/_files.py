"""torch's files of weights and of optimizers."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._training import without_wrappers


def save_weights(model: Any, path: str) -> None:
    """Save without the prefixes of torch.compile and (Distributed)DataParallel, so that the plain model can load it."""
    state = model.state_dict()
    weights = OrderedDict((_plain_name(model, name), value) for name, value in state.items())
    for attribute, versions in getattr(state, "__dict__", {}).items():  # torch keeps each module's version there.
        vars(weights)[attribute] = {_plain_name(model, name): version for name, version in versions.items()}
    torch.save(weights, path)


def _plain_name(model: Any, name: str) -> str:
    steps = []
    for step in name.split("."):
        is_parallel = isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        if step != ("module" if is_parallel else "_orig_mod"):
            steps.append(step)
        children = getattr(model, "_modules", {})
        model = children[step] if step in children else None  # noqa: SIM401 - TorchScript's dict has no `get`.
    return ".".join(steps)


def set_weights(model: Any, saved: Mapping[str, Any]) -> None:
    """Load a state dict, whichever wrappers the model has now and had when it was saved."""
    own = model.state_dict()
    weights = OrderedDict(zip(_names_for(model, own, saved), saved.values(), strict=True))
    # A state dict carries a version for each module. Without those, torch assumes the format of its early releases.
    has_versions = getattr(saved, "__dict__", None) and list(weights) == list(saved)
    vars(weights).update(getattr(saved if has_versions else own, "__dict__", {}))
    model.load_state_dict(weights)


def _names_for(model: Any, own: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """The model's name for each saved entry. An entry with no match keeps its saved name, for torch to report."""
    if own.keys() == saved.keys():
        return list(saved)
    if keras_layers.owns(model) and _shapes(own) == _shapes(saved):
        return list(own)  # Keras numbers its layers as it makes them, so two copies of a model differ in their names.
    by_plain_name = {_plain_name(model, name): name for name in own}
    if by_plain_name.keys() == saved.keys():
        return [by_plain_name[name] for name in saved]
    by_short_name = {without_wrappers(name): name for name in own}
    if len(by_short_name) < len(own) or len(set(map(without_wrappers, saved))) < len(saved):
        return list(saved)
    return [by_short_name.get(without_wrappers(name), name) for name in saved]


def _shapes(state: Mapping[str, Any]) -> list[Any]:
    return [getattr(value, "shape", None) for value in state.values()]


def save_optimizer(optimizer: Any, path: str) -> None:
    torch.save(_without_numpy(optimizer.state_dict()), path)


def _without_numpy(value: Any) -> Any:
    """Convert NumPy values, which a learning rate schedule may leave in the optimizer and torch refuses to load."""
    if isinstance(value, np.generic | np.ndarray):
        return torch.tensor(value) if value.ndim else value.item()
    if type(value) is dict:
        return {name: _without_numpy(item) for name, item in value.items()}
    return type(value)(map(_without_numpy, value)) if type(value) in (list, tuple) else value


def read(path: str) -> Any:
    """Only tensors, plain data and NumPy's numbers are built. No code in the file is run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # Before 2.6, torch cannot substitute `_number` for NumPy's function.
        if "multiarray.scalar" not in str(error) or torch.__version__ < "2.6":
            raise
    kinds = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    needed = [np.dtype, *kinds, *((_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))]
    # On exit, `safe_globals` removes everything that it was given, so leave out what is allowed already.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in needed if item not in allowed]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _number(dtype: np.dtype[Any], data: bytes) -> Any:
    """Stands in for the function that unpickles NumPy's scalars, and builds nothing but a number."""
    if dtype.kind not in "biuf":
        raise pickle.UnpicklingError(f"The file holds a NumPy value of dtype {dtype}, which is not a number.")
    return np.frombuffer(data, dtype).item()
