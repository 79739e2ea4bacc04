"""Looking at a torch module, which may be scripted, traced, exported, compiled or wrapped."""

import inspect
from typing import Any

import torch

_KINDS = {"Dropout": torch.nn.modules.dropout._DropoutNd, "BatchNorm": torch.nn.modules.batchnorm._BatchNorm}


def of_kind(model: Any, *kinds: str) -> list[Any]:
    """The submodules of the given kinds, "Dropout" or "BatchNorm". A scripted one is matched by its class name."""
    classes = tuple(_KINDS[kind] for kind in kinds)
    return [
        part
        for part in model.modules()
        if isinstance(part, classes)
        or (isinstance(part, torch.jit.RecursiveScriptModule) and part.original_name.startswith(kinds))
    ]


def set_mode(model: Any, training: bool) -> None:
    try:
        model.train(training)
    except NotImplementedError:  # An exported module's mode is fixed, but the modules around it can still be set.
        model.training = training
        for child in model.children():
            set_mode(child, training)


def takes_one_list(model: Any) -> bool:
    """Whether `forward` has just one positional parameter, so that several inputs must go in as a list."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return takes_one_list(model.module)
    if "_orig_mod" in model._modules:  # torch.compile's wrapper.
        return takes_one_list(model._orig_mod)
    if (schema := getattr(model.forward, "schema", None)) is not None:
        return sum(not argument.kwarg_only for argument in schema.arguments) == 2  # The first is `self`.
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return len(positional) == 1 and positional[0].kind != positional[0].VAR_POSITIONAL


def resized_on_loading(model: Any) -> tuple[str, ...]:
    """The prefixes of the quantization modules, whose buffers get their shapes from the first batch or a checkpoint."""
    return tuple(f"{name}." for name, part in model.named_modules() if hasattr(part, "calculate_qparams"))
