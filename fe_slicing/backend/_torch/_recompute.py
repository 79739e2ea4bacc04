"""Calling a torch function now, and again during the backward pass, instead of keeping its activations."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Buffers = dict[str, Any]


def recomputed(fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
    def call(*saved: Any) -> Any:
        # The replay needs the pieces as they were, and the model may work in place.
        return fn([leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in saved])

    before: dict[Any, Buffers] = {}
    return checkpoint(call, *leaves, use_reentrant=False, context_fn=lambda: (_noting(before), _Replay(before)))


def _copies(buffers: Buffers) -> Buffers:
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}


@contextlib.contextmanager
def _noting(before: dict[Any, Buffers]) -> Iterator[None]:
    """Copy into `before` the buffers of each training module that runs. A global hook finds the modules."""
    thread = threading.get_ident()

    def note(module: Any, args: Any) -> None:
        if threading.get_ident() == thread and module.training and module._buffers and module not in before:
            before[module] = _copies(module._buffers)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield


class _Replay:
    """A context that gives the replay copies of the saved buffers, so running statistics count each piece once."""

    def __init__(self, before: dict[Any, Buffers]) -> None:
        self._before = before

    def __enter__(self) -> None:
        self._real = {module: dict(module._buffers) for module in self._before}
        for module, buffers in self._before.items():
            module._buffers.update(_copies(buffers))

    def __exit__(self, *exception: object) -> None:
        for module, buffers in self._real.items():
            module._buffers.update(buffers)
