"""Finding the torch layers that were left in training mode, and that behave differently in that mode."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fe_slicing.backend._reachable import reachable

_NORMS = ("BatchNorm", "SyncBatchNorm", "InstanceNorm", "LazyBatchNorm", "LazyInstanceNorm")
_WRAPPERS = (torch.jit.ScriptModule, torch.nn.DataParallel)


class Layer(NamedTuple):
    """A layer that was left in training mode.

    Attributes:
        module: The layer itself.
        name: Its class and its place in its model, for an error.
        keeps_statistics: Whether a call would update its running statistics.
        is_hidden: Whether it runs where a hook cannot see it: scripted, compiled, or on other threads.
    """

    module: Any
    name: str
    keeps_statistics: bool
    is_hidden: bool


def layers_in_training(fn: Any) -> list[Layer]:
    """The layers in training mode, in every module that `fn` can reach.

    Dropout that is switched on inside a module in eval mode is taken to be deliberate, and is left out.
    """
    models = reachable(fn, lambda item: isinstance(item, torch.nn.Module))
    inside = {id(part) for model in models for part in model.modules() if part is not model} if models[1:] else ()
    roots = (model for model in models if id(model) not in inside)
    return [layer for model in roots for layer in _layers(model, type(model).__name__, False, False)]


def _layers(module: Any, path: str, is_in_eval: bool, is_hidden: bool) -> Iterator[Layer]:
    own, parts = vars(module), module._modules
    is_compiled = "_orig_mod" in parts or own.get("_compiled_call_impl") is not None
    is_hidden = is_hidden or is_compiled or isinstance(module, _WRAPPERS)
    if is_training := getattr(module, "training", False):
        is_scripted = isinstance(module, torch.jit.RecursiveScriptModule)
        kind = module.original_name if is_scripted else type(module).__name__
        is_norm = kind.startswith(_NORMS) if is_scripted else isinstance(module, torch.nn.modules.batchnorm._NormBase)
        keeps_statistics = is_norm and module.track_running_stats
        if keeps_statistics or not (is_in_eval or is_norm or not _follows_mode(module, kind, is_scripted)):
            yield Layer(module, kind if kind == path else f"{path} ({kind})", keeps_statistics, is_hidden)
    for name, part in parts.items():
        if part is not None:
            yield from _layers(part, f"{path}.{name}", is_in_eval or not is_training, is_hidden)


def _follows_mode(module: Any, kind: str, is_scripted: bool) -> bool:
    if "Dropout" in kind if is_scripted else isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return getattr(module, "p", 1) > 0
    if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
        return module.dropout > 0
    cls: type = type(module)
    return _reads_mode(cls)


@functools.lru_cache(maxsize=1024)
def _reads_mode(cls: Any) -> bool:
    """Whether the class's `forward` reads `training`, as stochastic depth does.

    torch's transformer encoders are excluded, since they read it only to choose a faster path.
    """
    code = getattr(vars(next(own for own in cls.__mro__ if "forward" in vars(own)))["forward"], "__code__", None)
    return code is not None and "training" in code.co_names and not cls.__name__.startswith("TransformerEncoder")


@contextlib.contextmanager
def watching(layers: list[Layer], refuse: Callable[[Layer], None]) -> Iterator[None]:
    """Call `refuse` just before this thread runs one of the layers in training mode.

    The check is made that late because the user's function may call `eval()` first. Layers that a hook cannot see are
    checked at once.
    """
    thread = threading.get_ident()

    def hook(layer: Layer, module: Any, arguments: Any) -> None:
        if module.training and threading.get_ident() == thread:
            refuse(layer)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            if layer.is_hidden:
                hook(layer, layer.module, ())
            else:
                stack.enter_context(layer.module.register_forward_pre_hook(functools.partial(hook, layer)))
        yield
