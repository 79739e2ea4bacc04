"""Calling a model on synthetic inputs that resemble an example, and getting its outputs as NumPy."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import snapshot, unequal
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._left_in_training import LeftInTraining
from fe_slicing.backend._places import Place, dtype_of, is_array, read, shape_of
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._registry import arrays_among

Sizes = Mapping[int, int]  # A length for each cut axis.
Outputs = dict[KeyPath, np.ndarray]

_SAMPLED_CELLS = 1 << 18
_MOST_UNCUT_CELLS = 1 << 16
_MOST_CUT_AXES = 6
_GRAIN = 7
# Rounding tolerance as a fraction of the largest value, by float width. It is looser on an accelerator, for TF32.
_ROUNDING = {64: 1e-11, 32: 3e-5, 16: 2e-2}
_ROUNDING_OFF_HOST = 5e-3


class ModelFailed(SlicingError):
    """The model raised, or its output never changed. Larger inputs may do better."""


class _Input:
    """One cut array of the example. Test values are given as *levels*: 0 is the example's minimum, 1 its maximum."""

    def __init__(self, array: Any, axes: Sequence[int], place: Place) -> None:
        self.shape, side = shape_of(array), math.ceil(_SAMPLED_CELLS ** (1 / len(axes)))
        box = [slice(None)] * len(self.shape)
        for at in axes:
            box[at] = slice(start := max(0, (self.shape[at] - side) // 2), start + side)
        part = read(array, tuple(box))
        if dtypes.kind(dtype_of(part)) == "O":
            raise TypeError(f"example must hold numbers, but has dtype {dtype_of(part)}.")
        self.sample, own = snapshot(part), Place.of(part)
        self.dtype, self.is_exact = self.sample.dtype, dtypes.is_exact(dtype_of(part))
        self.place = place if place.backend else replace(own, floats=None if self.is_exact else dtype_of(part))
        finite = np.real(self.sample[np.isfinite(self.sample)])
        self._low, self._high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if self._low == self._high:
            self._low, self._high = min(0, self._low), 255 if self.dtype == np.uint8 else max(1, self._high)

    def values(self, levels: Any) -> np.ndarray:
        values = self._low + np.asarray(levels) * (self._high - self._low + self.is_exact)
        return (np.minimum(np.floor(values), self._high) if self.is_exact else values).astype(self.dtype)

    @property
    def huge(self) -> float:
        """A value so large that its effect survives many layers with small weights."""
        floats = {self.dtype.name, self.place.floats or self.dtype.name} - {"bfloat16"}
        return float(min(np.finfo(own).max for own in floats)) ** 0.8


class Probe:
    """Calls a model without gradients and on copies of its inputs, leaving the model unchanged.

    Args:
        model: Any callable.
        data: Its arguments.
        cuts: The keys of the arguments that are cut.
        axes: The cut axes.
        merges: The keys to merge, if any are named.

    Attributes:
        tolerances: For each output, the error that rounding explains, as a share of its largest value.
        ranks: The rank of each output.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        data: Mapping[Key, Any],
        cuts: Sequence[Key],
        axes: Sequence[int],
        merges: Sequence[Key],
    ) -> None:
        self._model, self.axes, self._merges, self._place = model, list(axes), merges, Place.for_model(model)
        self._data, self._cuts = data, cuts
        leaves = nest.leaves([self._data[key] for key in self._cuts])
        if not leaves or not all(map(is_array, leaves)):
            came = next((leaf for leaf in leaves if not is_array(leaf)), next(iter(data.values()), ()))
            raise TypeError(f"example must be an array like the model's input, but got a {type(came).__name__}.")
        for leaf in leaves:
            _check_shape(shape_of(leaf), axes)
        self.inputs = [_Input(leaf, self.axes, self._place) for leaf in leaves]
        self.tolerances: dict[KeyPath, float] = {}
        self.ranks: dict[KeyPath, int] = {}
        self._rng = np.random.default_rng(0)

    def made(self, sizes: Sizes, levels: Callable[[tuple[int, ...]], Any]) -> list[np.ndarray]:
        """Inputs with these lengths on the cut axes. `levels` takes a shape, and gives values from 0 to 1."""
        arrays = []
        for own in self.inputs:
            shape = list(own.shape)
            for at, length in sizes.items():
                shape[at] = length
            arrays.append(own.values(np.broadcast_to(levels(tuple(shape)), shape)))
        return arrays

    def noise(self, sizes: Sizes) -> list[np.ndarray]:
        """Random inputs. They mix fine noise with coarse noise, since pooling would average fine noise away."""

        def levels(shape: tuple[int, ...]) -> np.ndarray:
            coarse = self._rng.random(shape)
            for at in self.axes:
                coarse = coarse.take(np.arange(shape[at]) // _GRAIN, at)
            return (self._rng.random(shape) + coarse) / 2

        return self.made(sizes, levels)

    def blobs(self, sizes: Sizes, grain: int) -> list[np.ndarray]:
        """Random inputs made of constant patches, whose sides are about `grain` cells long."""

        def levels(shape: tuple[int, ...]) -> np.ndarray:
            layers = self._rng.random((2, *shape))
            for layer, at in itertools.product(layers, self.axes):
                layer[...] = layer.take((self._rng.random(shape[at]) < 1 / grain).cumsum().clip(0, shape[at] - 1), at)
            return layers.mean(0)

        return self.made(sizes, levels)

    def sampled(self, axis: int) -> int:
        return self.inputs[0].sample.shape[axis]

    def real(self, sizes: Sizes) -> list[np.ndarray]:
        """A random crop of the example, padded by mirroring if the example is too short."""
        arrays = [own.sample for own in self.inputs]
        for at, length in sizes.items():
            start = int(self._rng.integers(max(1, self.sampled(at) - length + 1)))
            mirrored = [np.pad(np.arange(array.shape[at]), (0, start + length), "symmetric") for array in arrays]
            arrays = [x.take(cells[start : start + length], at) for x, cells in zip(arrays, mirrored, strict=True)]
        return arrays

    def __call__(self, arrays: Sequence[np.ndarray]) -> Outputs:
        """Call the model with `arrays` in place of the cut inputs, and return its outputs by their paths."""
        with differentiable(False), np.errstate(all="ignore"):
            given = (own.place.put(array, private=True) for own, array in zip(self.inputs, arrays, strict=True))
            copied = partial(self._place.put, private=True)
            data = {
                key: nest.map_leaves((lambda _: next(given)) if key in self._cuts else copied, value)
                for key, value in self._data.items()
            }
            keywords = {key: value for key, value in data.items() if isinstance(key, str)}
            try:
                output = self._model(*(value for key, value in data.items() if key not in keywords), **keywords)
                leaves = {path: leaf for path, leaf in self._leaves(output).items() if leaf is not None}
                found = {path: snapshot(leaf) for path, leaf in leaves.items()}
            except LeftInTraining:
                raise
            except Exception as error:
                raise ModelFailed(f"on shape {arrays[0].shape}, the model raised {_briefly(error)}") from error
        if not self.tolerances:
            self._note(leaves, found)
        return found

    def disagreement(self, one: Outputs, other: Outputs) -> tuple[KeyPath, str] | None:
        """The first output that differs by more than rounding, and how."""
        for path, value in one.items():
            if value.shape != other[path].shape:
                return path, f"has shape {other[path].shape} in place of {value.shape}"
            if (gap := gaps(value, other[path]).max()) > self.tolerances[path] * largest(value):
                return path, f"differs by {gap:.2g}"
        return None

    def _leaves(self, output: Any) -> dict[KeyPath, Any]:
        """The output's arrays by path. `merges` selects entries by name, or else names them as a Network does."""
        entries, names = nest.children(output) if nest.is_nest(output) else {0: output}, self._merges
        if any(name in entries for name in names):
            entries = {name: entries[name] for name in names if name in entries}
        elif len(names) == 1:
            entries = {names[0]: output}
        elif len(names) == len(entries):
            entries = dict(zip(names, entries.values(), strict=True))
        return {
            (key, *steps): leaf
            for key, value in entries.items()
            for steps, leaf in zip(nest.Structure(value).steps(), nest.leaves(value), strict=True)
        }

    def _note(self, leaves: Mapping[KeyPath, Any], found: Outputs) -> None:
        if not found or any(dtypes.kind(value.dtype.name) == "O" for value in found.values()):
            raise SlicingError("the model must return arrays of numbers. Name those among its outputs in `unslice`.")
        for path, value in found.items():
            backend = registry.find(leaves[path])
            dtype = value.dtype.name if backend is None else backend.dtype(leaves[path])
            bits = max(16, min(64, dtypes.bits(dtype) // (2 if dtypes.kind(dtype) == "c" else 1)))
            with np.errstate(all="ignore"):  # A model may compute in fewer bits than it returns.
                bits = 32 if bits == 64 and np.array_equal(value.real.astype("float32"), value.real) else bits
            is_far = bits == 32 and backend is not None and not backend.is_on_host(leaves[path])
            self.tolerances[path] = 0 if dtypes.is_exact(dtype) else _ROUNDING_OFF_HOST if is_far else _ROUNDING[bits]
            self.ranks[path] = value.ndim


def _check_shape(shape: Sequence[int], axes: Sequence[int]) -> None:
    """Refuse an example that is empty or too costly: test inputs keep its uncut axes at full length."""
    if 0 in shape or any(not -len(shape) <= at < len(shape) for at in axes):
        raise SlicingError(f"example has shape {shape}. Give it cells on every axis that tile_size has.")
    if len(axes) > _MOST_CUT_AXES:
        raise SlicingError(
            f"tile_size cuts {len(axes)} axes, and at most {_MOST_CUT_AXES} can be measured. Give the others -1."
        )
    if (uncut := math.prod(shape) // math.prod(shape[at] for at in axes)) > _MOST_UNCUT_CELLS:
        raise SlicingError(
            f"example has shape {shape}, with {uncut:,} cells on the axes that are not cut, and the limit is "
            f"{_MOST_UNCUT_CELLS:,}. Give an example with a batch of one, and shorter on any long axis that is not cut."
        )


def _briefly(error: Exception) -> str:
    """The error in one short line. Keras adds colour codes and a list of its inputs."""
    text = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())
    return f"{type(error).__name__}: {text[:300]}"


def arguments_in(example: Any, cuts: Sequence[Key]) -> tuple[dict[Key, Any], list[Key]]:
    """The model's arguments, and those of them that are cut."""
    if isinstance(example, Mapping) and cuts and all(key in example for key in cuts):
        return dict(example), [key for key in example if key in cuts]
    data: dict[Key, Any] = dict(enumerate(example if type(example) is tuple else [example]))
    return data, arrays_among({key: value for key, value in data.items() if key in cuts}) or arrays_among(data)


def gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How far apart each cell's values are. NaN agrees with NaN, and is infinitely far from all else."""
    with np.errstate(all="ignore"):
        found = np.abs(one.astype(np.result_type(one, float)) - other)
    return np.where(unequal(one, other), np.nan_to_num(found, nan=np.inf, posinf=np.inf), 0)


def largest(*arrays: np.ndarray) -> float:
    """The largest finite magnitude, or 1 if all is 0."""
    return max(float(np.abs(x[np.isfinite(x)] * 1.0).max(initial=0)) for x in arrays) or 1.0


def along_only(values: np.ndarray, axis: int) -> np.ndarray:
    """The largest value at each position of one axis."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).max(1)


def named(path: KeyPath) -> str:
    return "the output" if path == (0,) else f"the output {path[0]!r}" + "".join(f"[{step!r}]" for step in path[1:])
