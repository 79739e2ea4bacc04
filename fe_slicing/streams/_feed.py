"""The chunks of a stream: checking each one, and keeping the cells that are still needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, along, as_tensor, dtype_of, is_array, shape_of
from fe_slicing.backend._registry import backend_of, refuse_under_tracing
from fe_slicing.config._arguments import Key, integer
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.sources._missing import refusing_holes
from fe_slicing.wrappers._registry import bare, map_parts


def parse_chunks(chunks: Any) -> Iterator[Any]:
    if is_array(chunks) or isinstance(chunks, str | bytes | Mapping) or not isinstance(chunks, Iterable):
        raise TypeError(
            f"stream takes an iterable of chunks, such as a generator or a list of arrays, but got a "
            f"{type(chunks).__name__}. For one whole array, call the function itself. For a queue that ends with None, "
            "pass a generator that gets from it until then."
        )
    return iter(chunks)


def workable(x: Tensor) -> Tensor:
    """`x` in a form that is cheap to cut at any length. JAX would compile, and keep, a program for each length."""
    backend = backend_of(x)
    return backend.to_numpy(x) if not backend.mutable and backend.is_on_host(x) else x


class Feed:
    """A chunk is an array; a tuple of positional arguments; or a dict of keyword arguments, if they are all `named`.

    Attributes:
        seen: How many cells have come.
        axes: The stream's axis in each array, from the first cells on; and `places`, where each array lies.
    """

    def __init__(self, axis: int, named: Sequence[Key] | None) -> None:
        self._axis, self._named = integer(axis, "axis"), named
        self.seen = self._count = self._start = 0
        self._forms: list[tuple[str, str, tuple[int | None, ...]]] = []
        self._parts: deque[tuple[int, list[Tensor]]] = deque()  # Each with the cell at which it starts.

    def add(self, chunk: Any) -> list[Tensor]:
        """Keep a copy of a chunk, since its source may fill the same buffer again. Returns its arrays, or none."""
        self._count += 1
        data = self._arguments(chunk)
        arrays = list(map(self._array, nest.leaves(data)))
        lengths = {shape_of(array)[self._axis] for array in arrays}
        if len(lengths) != 1:
            raise self._refusal(
                f"has arrays of the lengths {sorted(lengths)} on axis {self._axis}. Give them one length, and bind any "
                "argument that is not part of the stream with functools.partial."
            )
        if not (length := lengths.pop()):
            return []
        if not self._forms:
            self._structure, self.places = nest.Structure(data), list(map(Place.of, arrays))
            self.axes = [self._axis % len(shape_of(array)) for array in arrays]
            self._forms = list(map(self._form, arrays))
        self._check(data, arrays)
        arrays = [
            workable(place.put(backend_of(x).detached(x), private=True))
            for place, x in zip(self.places, arrays, strict=True)
        ]
        self._parts.append((self.seen, arrays))
        self.seen += length
        return arrays

    def _arguments(self, chunk: Any) -> Data:
        named = self._named
        if isinstance(chunk, Mapping) and (named is None or (named and all(key in chunk for key in named))):
            data = dict(chunk)
        elif type(chunk) is tuple:
            data = dict(enumerate(chunk))
        else:  # A lone array goes under the one keyword that the slicers name, if they name one.
            data = {named[0] if named and len(named) == 1 else 0: chunk}
        return {key: map_parts(partial(bare, False), value) for key, value in data.items()}

    def _array(self, leaf: Any) -> Tensor:
        if isinstance(leaf, np.ma.MaskedArray):
            raise TypeError(
                f"Chunk {self._count - 1} (from 0) of the stream is a masked array. Pass chunk.filled(value), and give "
                "that value to sliced as nodata."
            )
        if not is_array(leaf) and not isinstance(leaf, list):
            advice = (
                "Convert it with np.frombuffer." if isinstance(leaf, bytes) else "Give arrays, of one cell or more."
            )
            raise TypeError(f"Chunk {self._count - 1} (from 0) of the stream holds a {type(leaf).__name__}. {advice}")
        refuse_under_tracing("stream", array := as_tensor(refusing_holes(leaf)))
        if not -len(shape := shape_of(array)) <= self._axis < len(shape):
            raise self._refusal(
                f"has shape {shape}, which has no axis {self._axis}. Keep that axis, even for one cell."
            )
        return array

    def _form(self, array: Tensor) -> tuple[str, str, tuple[int | None, ...]]:
        """All that must be the same in every chunk."""
        shape: list[int | None] = list(shape_of(array))
        shape[self._axis] = None
        return backend_of(array).name, dtype_of(array), tuple(shape)

    def _check(self, data: Data, arrays: Sequence[Tensor]) -> None:
        self._structure.leaves(data, f"Chunk {self._count - 1} (from 0) of the stream")
        for array, (framework, dtype, shape) in zip(arrays, self._forms, strict=True):
            now = self._form(array)
            if now[2] != shape:
                raise self._refusal(
                    f"has shape {shape_of(array)}, but the earlier ones had {str(shape).replace('None', 'n')}. Only "
                    f"axis {self._axis} may change its length. If the stream runs along another, pass that as axis."
                )
            if now[1] != dtype:
                raise self._refusal(f"has dtype {now[1]}, but the earlier ones had {dtype}. Convert all to one dtype.")
            if now[0] != framework:
                raise self._refusal(f"is a {now[0]} array, but the earlier ones were {framework}. Use one framework.")

    def _refusal(self, rest: str) -> SlicingError:
        return SlicingError(f"Chunk {self._count - 1} (from 0) of the stream {rest}")

    def drop_before(self, cell: int) -> None:
        self._start = max(self._start, cell)
        while len(self._parts) > 1 and self._parts[1][0] <= cell:
            self._parts.popleft()

    def arrays(self, start: int, stop: int) -> list[Tensor]:
        """These cells of each array, in `workable` form. The latest cell stands in for any that have not come yet."""
        if len(self._parts) > 1:
            (first, oldest), later = self._parts[0], [arrays for _, arrays in list(self._parts)[1:]]
            kept = self.cut(oldest, self._start - first, None)
            self._parts = deque([(self._start, list(map(joined, self.axes, zip(kept, *later, strict=True))))])
        first, arrays = self._parts[0]
        arrays = self.cut(arrays, start - first, stop - first)
        if stop <= self.seen:
            return arrays
        return [_lengthened(x, at, stop - self.seen) for x, at in zip(arrays, self.axes, strict=True)]

    def cut(self, arrays: Sequence[Tensor], start: int, stop: int | None) -> list[Tensor]:
        return [array[along(axis, slice(start, stop))] for array, axis in zip(arrays, self.axes, strict=True)]

    def as_arguments(self, arrays: Sequence[Tensor]) -> Data:
        """Arrays like those of a chunk, in the chunks' own framework and structure."""
        return self._structure.build(place.put(array) for place, array in zip(self.places, arrays, strict=True))

    def noise(self, length: int) -> list[Tensor]:
        """Arrays of this length for a check, which is blind on silence. Integers may be ids, so they are real cells."""
        rng, found = np.random.default_rng(0), []
        for array, axis in zip(self.arrays(self._start, self.seen), self.axes, strict=True):
            backend = backend_of(array)
            array = backend.take(array, rng.integers(shape_of(array)[axis], size=length), axis)
            if "float" in (dtype := backend.dtype(array)):
                values = backend.from_numpy(rng.random(shape_of(array), "float32"), backend.device(array))
                array = backend.cast(values, dtype)
            found.append(array)
        return found


def joined(axis: int, parts: Sequence[Tensor]) -> Tensor:
    return backend_of(parts[0]).concat(list(parts), axis)


def _lengthened(x: Tensor, axis: int, extra: int) -> Tensor:
    """With copies of the last cell. Zeros could give NaN, or fail a check in the model."""
    return joined(axis, [x, backend_of(x).take(x, np.full(extra, shape_of(x)[axis] - 1), axis)])
