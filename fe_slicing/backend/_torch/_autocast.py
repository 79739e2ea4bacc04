"""Keeping autocast's cache from cutting gradients off.

Autocast keeps its casts of the weights in a cache that all threads share. Before torch 2.10, a cast that was made under
`no_grad` has no gradient, and a later call that reuses it silently leaves that weight untrained.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

Modes = Callable[[], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def no_gradients() -> Iterator[None]:
    """`torch.no_grad`, which also clears autocast's cache on exit so that later calls get casts with gradients."""
    try:
        with torch.no_grad():
            yield
    finally:
        if torch.is_grad_enabled():
            torch.clear_autocast_cache()


def with_own_casts(modes: Modes) -> Modes:
    """`modes`, with autocast's cache turned off if gradients are being recorded.

    Another thread may be under `no_grad` at the same time, and fill the cache with casts that have no gradient.
    """
    if not torch.is_grad_enabled():
        return modes

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with modes():
            was_on = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)
            try:
                yield
            finally:
                torch.set_autocast_cache_enabled(was_on)

    return entered
