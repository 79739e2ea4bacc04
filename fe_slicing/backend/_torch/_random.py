"""torch's random state, and starting a forked worker."""

from collections.abc import Sequence
from typing import Any

import torch


def _generators(datasets: Sequence[Any]) -> list[Any]:
    own = (getattr(owner, "generator", None) for data in datasets for owner in (data, getattr(data, "sampler", None)))
    return [torch.default_generator, *(generator for generator in own if isinstance(generator, torch.Generator))]


def state(datasets: Sequence[Any]) -> Any:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [generator.get_state() for generator in _generators(datasets)], cuda


def restore(saved: Any, datasets: Sequence[Any]) -> None:
    for generator, own in zip(_generators(datasets), saved[0], strict=False):
        generator.set_state(own)
    torch.cuda.set_rng_state_all(saved[1][: torch.cuda.device_count()])


def process_rank() -> int | None:
    group = torch.distributed
    return group.get_rank() if group.is_available() and group.is_initialized() and group.get_world_size() > 1 else None


def seed(value: int) -> None:
    torch.default_generator.manual_seed(value)


def start_task_in_worker() -> None:
    torch.set_num_threads(1)  # The parent's thread pool did not survive the fork.
