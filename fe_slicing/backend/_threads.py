"""Calling a model in a worker thread: carrying the frameworks' modes there, and copying the results back."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import find, loaded
from fe_slicing.errors import SlicingError


def thread_modes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Record this thread's modes in every framework. The result makes a context that applies them in any thread."""
    modes = [backend.thread_modes() for backend in loaded()]

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            yield

    return entered


def handed_over(leaf: Any, gradients: bool) -> Any:
    """A copy of a result, for another thread. It keeps its memory layout, which can affect later rounding."""
    backend = find(leaf)
    if backend is not None and not backend._graph_spans_threads and backend.is_live(leaf, gradients):
        raise SlicingError(
            f"{backend.name} records gradients and traces only in the calling thread, so it would miss what the "
            "workers compute. Use workers=1."
        )
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | np.generic) else Place().put(leaf, private=True)
