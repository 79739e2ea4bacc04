"""Whether a call is differentiable, and replaying it in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._numpy._arrays import NUMPY

# True during a call that needs gradients, so that a Sliced nested inside that call keeps them too.
wants_gradients: ContextVar[bool] = ContextVar("wants_gradients", default=False)


@contextlib.contextmanager
def differentiable(gradients: bool) -> Iterator[None]:
    token = wants_gradients.set(gradients)
    try:
        with contextlib.ExitStack() as stack:
            for backend in () if gradients else registry.loaded():
                stack.enter_context(backend.no_gradients())
            yield
    finally:
        wants_gradients.reset(token)


def recomputed(fn: Callable[[Any], Any], data: Any) -> Any:
    structure, leaves = nest.Structure(data), nest.leaves(data)
    backends = [backend for leaf in leaves if (backend := registry.find(leaf))]

    def call(leaves: list[Any]) -> Any:
        with differentiable(True):  # The replay runs in the backward pass, after the outer context has ended.
            return fn(structure.build(leaves))

    return next((backend for backend in backends if backend is not NUMPY), NUMPY).recomputed(call, leaves)
