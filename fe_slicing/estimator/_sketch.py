"""Sketches: a few numbers that summarise many samples. Unlike a checksum, they tolerate reordering and rounding."""

import math
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_BLOCK = 2**16
_BUCKETS = 256
_FLOAT_SLACK, _EXACT_SLACK = 1e-5, 1e-13  # Tolerances, as fractions of a typical sample's norm.

Sketch = list[Any]  # [tolerance for rounding, array of numbers]


class Projection(NamedTuple):
    """For each sample, a weighted sum of its cells, and how far rounding may move that sum."""

    sums: np.ndarray
    slacks: np.ndarray

    @classmethod
    def joined(cls, parts: "list[Projection]") -> "Projection":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@cache
def _weights() -> np.ndarray:
    """Checkpoints depend on these values. NumPy promises never to change what RandomState draws."""
    return np.random.RandomState(0).uniform(0.5, 1.5, _BLOCK) * np.random.RandomState(1).choice([-1, 1], _BLOCK)


def project(samples: np.ndarray) -> Projection:
    """Project each sample to one number. `samples` is an array of numbers or text, with a row for each sample."""
    cells = samples.reshape(len(samples), math.prod(samples.shape[1:]))
    if cells.dtype.kind in "OSUT":
        cells = np.array([[zlib.crc32(repr(row.tolist()).encode())] for row in cells])
    elif cells.dtype.kind == "c":
        cells = np.concatenate([cells.real, cells.imag], 1)
    sums, squares = np.zeros(len(cells)), np.zeros(len(cells))
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, cells.shape[1], _BLOCK)):
            block = cells[:, start : start + _BLOCK].astype("float64")
            block[~np.isfinite(block)] = math.pi
            sums += block @ _weights()[: block.shape[1]] * _weights()[number % _BLOCK]
            squares += np.einsum("ij,ij->i", block, block)
    return Projection(sums, np.sqrt(squares) * (_FLOAT_SLACK if cells.dtype.kind == "f" else _EXACT_SLACK))


def _sketch(values: np.ndarray, slack: float) -> Sketch:
    buckets = np.array_split(np.sort(values), min(len(values), _BUCKETS))
    return [float(slack), np.array([bucket.mean() for bucket in buckets])]


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def sketches(projections: Mapping[str, Projection]) -> dict[str, Sketch]:
    """A sketch of each key, and of each later key paired with the first key.

    The pairs reveal labels that have moved to other samples, which the sketch of one key would miss.
    """
    names = sorted(name for name, own in projections.items() if len(own.sums))
    with np.errstate(all="ignore"):
        found = {name: _sketch(projections[name].sums, _size(projections[name].slacks)) for name in names}
        for name in names[1:]:
            first, own = projections[names[0]], projections[name]
            if len(first.sums) == len(own.sums):
                slack = _size(first.slacks) * np.abs(own.sums).max() + _size(own.slacks) * np.abs(first.sums).max()
                found[f"{name} paired with {names[0]}"] = _sketch(first.sums * own.sums, slack)
    return found


def count_sketch(count: int) -> Sketch:
    return [0.0, np.array([float(count)])]


def differ(a: Sketch, b: Sketch) -> bool:
    with np.errstate(all="ignore"):
        return a[1].shape != b[1].shape or bool((np.abs(a[1] - b[1]) > max(a[0], b[0])).any())
