"""Cutting an array into random chunks, and joining what a stream yields."""

import numpy as np

import fe_slicing as fs


def chunks_of(x, seed, axis=-1, longest=20):
    """Chunks of random lengths. Empty chunks and chunks of one cell are common."""
    rng, edges = np.random.default_rng(seed), [0]
    while edges[-1] < x.shape[axis]:
        edges.append(edges[-1] + rng.choice([0, 1, 1, 2, rng.integers(longest)]))
    return np.split(x, edges, axis)


def joined(parts, axis=-1):
    return np.concatenate([fs.to_number(part) for part in parts], axis)


def delays(function, x):
    """For a stream of single cells: each time that a cell is asked for, how many have come and not been yielded."""
    found, given = [], 0

    def cells():
        for seen in range(x.shape[-1]):
            found.append(seen - given)
            yield x[..., seen : seen + 1]

    for part in function.stream(cells()):
        given += part.shape[-1]
    return found
