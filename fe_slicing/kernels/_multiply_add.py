"""A multiply-add in NumPy, for when the C loop cannot be used. It works in cache-sized blocks, on several cores.

NumPy has no fused multiply-add and runs on one core. Adding a window into a large array waits on memory at
every short row, so a second core nearly halves the time; NumPy releases the GIL for it.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from fe_slicing.kernels._compiled import new_threads

_BLOCK_CELLS = 1 << 16
_WORTH_A_THREAD = 1 << 17


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(new_threads().size - 1, thread_name_prefix="fe_slicing")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child inherits the pool, but not its threads.


def _blocks(shape: tuple[int, ...], cells: int) -> list[tuple[int | slice, ...]]:
    """Indices that split an array of `cells` cells along its leading axes."""
    if cells <= _BLOCK_CELLS or not shape:
        return [()]
    row = cells // shape[0]
    if row > _BLOCK_CELLS:
        inner = _blocks(shape[1:], row)
        return [(first, *rest) for first in range(shape[0]) for rest in inner]
    rows = _BLOCK_CELLS // row
    return [(slice(first, first + rows),) for first in range(0, shape[0], rows)]


def multiply_add(target: np.ndarray, x: np.ndarray, weight: np.ndarray) -> None:
    if target.size < _WORTH_A_THREAD:
        target += np.multiply(x, weight, dtype=target.dtype)
        return
    weight = np.broadcast_to(weight, target.shape)

    def work(blocks: list[tuple[int | slice, ...]]) -> None:
        for block in blocks:
            part = target[block]
            part += np.multiply(x[block], weight[block], dtype=target.dtype)

    blocks = _blocks(target.shape, target.size)
    share = -(-len(blocks) // new_threads().size)
    others = [_pool().submit(work, blocks[first : first + share]) for first in range(share, len(blocks), share)]
    try:
        work(blocks[:share])
    finally:
        for other in others:
            other.result()
