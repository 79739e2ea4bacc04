"""The global random state of Python, NumPy and torch. The other frameworks have none that can be read."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._registry import loaded, part_of


def _modules() -> dict[str, Any]:
    return {backend.name: module for backend in loaded() if (module := part_of(backend, "_random"))}


def random_states(datasets: Sequence[Any] = ()) -> dict[str, Any]:
    """Each framework's random state, as plain data. It includes any generators that the datasets own."""
    return {name: module.state(datasets) for name, module in _modules().items()}


def set_random_states(states: Mapping[str, Any], datasets: Sequence[Any] = ()) -> None:
    for name, module in _modules().items():
        if states.get(name) is not None:
            module.restore(states[name], datasets)


def global_states(datasets: Sequence[Any] = ()) -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state(), "frameworks": random_states(datasets)}


def set_global_states(states: Mapping[str, Any], datasets: Sequence[Any] = ()) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    set_random_states(states["frameworks"], datasets)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restore the global random state afterwards, so that a check does not change what a seeded run draws."""
    before = global_states()
    try:
        yield
    finally:
        set_global_states(before)


def process_rank() -> int | None:
    """This process's rank in a distributed run, or None if it runs alone."""
    return next((module.process_rank() for module in _modules().values()), None)


def seed_frameworks(seed: int) -> None:
    for module in _modules().values():
        module.seed(seed)


def start_task_in_worker() -> None:
    """Get ready for one task in a forked process."""
    for module in _modules().values():
        module.start_task_in_worker()
