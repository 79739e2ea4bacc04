"""Moving values between frameworks and devices, and choosing where to work on them."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, InPlaceBackend, Shape, Tensor
from fe_slicing.backend._kinds import mark_ragged_row, ragged_origin
from fe_slicing.backend._numpy._arrays import NUMPY, copied, native
from fe_slicing.backend._registry import backend_of, find, kind_of, mixed_frameworks, of_model, trainer_for
from fe_slicing.errors import SlicingError
from fe_slicing.kernels._compiled import Team


def is_lazy(x: Any) -> bool:
    """Whether `x` is an array that is read by slicing and has no backend, such as a Zarr, h5py or Dask array."""
    return (
        find(x) is None and kind_of(x) is None and all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))
    )


def is_array(x: Any) -> bool:
    return find(x) is not None or is_lazy(x)


def is_tensor_like(x: Any) -> bool:
    """Whether `x` is an array of any kind: dense, lazy, sparse or ragged."""
    return is_array(x) or kind_of(x) is not None


def shape_of(x: Any) -> Shape:
    backend = find(x)
    if backend is not None:
        return backend.shape(x)
    if (kind := kind_of(x)) is not None:
        return kind.shape(x)
    return tuple(x.shape) if hasattr(x, "shape") else (len(x),) if isinstance(x, list) else ()


def dtype_of(x: Any) -> str:
    backend = find(x)
    return backend.dtype(x) if backend is not None else str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.")


def chunks_of(x: Any) -> Any:
    """A lazy array's chunks, or None. Each axis has one length, or a length for each chunk."""
    try:
        return getattr(x, "chunks", None)
    except NotImplementedError:  # Zarr lists chunks of unequal lengths under another name.
        return x.read_chunk_sizes


def dtype_when_read(x: Any, cell: Sequence[int] = ()) -> str:
    """The dtype that reading `x` gives. nibabel's arrays, for one, report the dtype on disk but give scaled floats."""
    if isinstance(chunks_of(x), tuple):  # Chunked arrays state the true dtype, and a read costs a whole chunk.
        return dtype_of(x)
    return dtype_of(read(x, tuple(slice(at, at + 1) for at in cell or [0] * len(x.shape))) if is_lazy(x) else x)


def address_of(x: Any) -> int:
    """Where the memory of a writable array begins; 0 for anything else."""
    return 0 if (backend := find(x)) is None else backend._address(x)


def refuse_mask(x: Any) -> None:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass x.filled(value) and the mask separately.")


def as_tensor(x: Any) -> Tensor:
    """A tensor as it is; Python data and lazy arrays as NumPy."""
    refuse_mask(x)
    if find(x) is not None:
        return x
    if is_lazy(x) and not hasattr(x, "__array__"):
        x = x[(slice(None),) * len(x.shape)]
        return native(_on_host(x)) if is_lazy(x) else as_tensor(without_mask(x))
    if isinstance(x, Number | str | bytes | list | tuple) or is_lazy(x) or (hasattr(x, "__array__") and not kind_of(x)):
        return native(_on_host(x))
    return backend_of(x)  # Raises.


def without_mask(part: Any) -> Any:
    """The plain data of a part read from a lazy array. Raises if any cell is masked.

    netCDF4 gives a masked array even when nothing is masked, so such arrays must be accepted.
    """
    if not isinstance(part, np.ma.MaskedArray):
        return part
    if np.ma.is_masked(part):
        raise TypeError(
            "This lazy array has masked cells, which would pass for values. `sliced` leaves out those of NumPy, Dask "
            "and rasterio. Here, give them a value first, as with dask.array.ma.filled(x, value); or open the file "
            "with xarray, which makes them NaN."
        )
    return part.data


def _on_host(x: Any) -> np.ndarray:
    if hasattr(type(x), "__dask_graph__") and not hasattr(x, "dims"):  # A Dask array's `__array__` would drop its mask.
        x = x.compute()
    try:
        array = np.asanyarray(x)
    except TypeError as error:
        if not hasattr(x, "__cuda_array_interface__") and not hasattr(x, "__dlpack__"):
            raise
        raise TypeError(
            f"a {type(x).__module__.partition('.')[0]} array lies on a GPU, in a framework that has no backend here. "
            "Convert it with torch.from_dlpack(x), which copies nothing, and back with cupy.from_dlpack(result)."
        ) from error
    return np.asarray(without_mask(array))


def in_memory(x: Any) -> Any:
    return as_tensor(x) if is_lazy(x) else x


def read(array: Any, index: tuple[Any, ...]) -> Tensor:
    if hasattr(array, "iloc") and find(array) is None:  # A pandas Series, whose own indexing goes by label.
        array = array.to_numpy()
    part = array[index]
    return _on_host(part) if find(part) is None else without_mask(part)


def detached(x: Any) -> Any:
    if (backend := find(x)) is not None:
        return backend.detached(x)
    return x if (kind := kind_of(x)) is None else kind.detach(x)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (index,)


def cells_of(index: Any, shape: Shape) -> list[int | range]:
    """The cells that an index of integers and slices selects: an integer or a range for each axis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    rest = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[rest : rest + 1] = [slice(None)] * (len(shape) - len(parts) + (rest < len(parts)))
    return [range(length)[part] for length, part in zip(shape, parts, strict=True)]


def index_within(index: Any, shape: Shape, firsts: Sequence[int]) -> tuple[Any, ...]:
    """Convert an index into an array of `shape` to an index into the part that begins at the cell `firsts`."""
    moved = (
        cells - first if isinstance(cells, int) else slice(cells.start - first, cells.stop - first, cells.step)
        for cells, first in zip(cells_of(index, shape), firsts, strict=True)
    )
    return (*moved, ...)


@dataclass(frozen=True)
class Place:
    """A target backend, device and float dtype for values. A field that is None leaves that property unchanged."""

    backend: Backend | None = None
    device: Any = None
    floats: str | None = None

    @classmethod
    def of(cls, x: Any) -> "Place":
        backend = find(x)
        if backend is None:  # Sparse and ragged leaves, and results made from them, never change framework.
            return cls(NUMPY) if kind_of(x) is None else cls()
        return cls(backend, backend.device(x))

    @classmethod
    def for_model(cls, model: Any, device: Any = None) -> "Place":
        """Where a model takes its inputs. A plain function takes them as they are."""
        if not (trainer := trainer_for(backend := of_model(model))):
            return cls(device=device)
        own, floats = trainer.placement(model)
        return cls(backend, own if device is None else device, floats)

    @property
    def is_on_host(self) -> bool:
        """Whether the backend's tensors on this device lie in host memory."""
        backend = self.backend or NUMPY
        return backend is NUMPY or backend.is_on_host(backend.full((), 0, "float32", self.device))

    def put(self, x: Any, *, private: bool = False, ours: bool = False) -> Any:
        """`x` in this place. A non-tensor, or an array that the backend cannot hold (strings in torch), is not moved.

        Args:
            x: Any leaf.
            private: The result must share no writable memory with `x`.
            ours: Nobody else holds `x`, so it can be handed on without a copy.
        """
        source = find(x)
        if source is None:
            return self._put_other(x, private)
        target = self.backend or source
        if source is NUMPY and (private or target is not source):
            refuse_mask(x)
        if target is not source:
            return self._import(x, source, target, private, ours)
        if self.device is None:
            placed = self._cast(source, x)
        elif self._narrows(source.dtype(x)):  # The device may lack the wider dtype, as MPS lacks float64.
            placed = source.move(self._cast(source, x), self.device)
        else:
            placed = self._cast(source, source.move(x, self.device))
        placed = source.copy(x) if private and not ours and placed is x else placed
        return placed if source is NUMPY else mark_ragged_row(placed, ragged_origin(x))

    def copier(self, whole: Any) -> Callable[[Any], Any]:
        """`put(part, private=True)` for parts of `whole`. It is a plain copy if `whole` is in this place already."""
        backend = find(whole)
        if (
            backend is not None
            and self.backend in (None, backend)
            and (self.device is None or self.device == backend.device(whole))
            and self.floats in (None, backend.dtype(whole))
            and dtypes.kind(backend.dtype(whole)) != "O"  # The rows of an object array may be of any type.
        ):
            return backend.copy
        return partial(nest.map_leaves, partial(self.put, private=True))

    def _put_other(self, x: Any, private: bool) -> Any:
        kind = kind_of(x)
        if kind is None:
            return copy.deepcopy(x) if private and isinstance(x, list) else x
        is_at_home = self.backend is None or self.backend.name == kind.framework
        return kind.put(x, self.device, self.floats, private) if is_at_home else kind.put(x, None, None, private)

    def _import(self, x: Tensor, source: Backend, target: Backend, private: bool, ours: bool) -> Tensor:
        if source.is_traced(x):
            raise mixed_frameworks(source, target)
        array = source.to_numpy(x)
        ours = ours and array.flags.writeable
        if not ours and (private or not target.mutable or not array.flags.writeable):
            array, ours = copied(array, target), True
        if not target._holds(array):
            return array
        convert = target._adopt if ours else target.from_numpy
        if self.device is not None and self._narrows(NUMPY.dtype(array)):
            return target.move(self._cast(target, convert(array, target._host)), self.device)
        return self._cast(target, convert(array, self.device))

    def _narrows(self, dtype: str) -> bool:
        return self.floats is not None and dtype == "float64" != self.floats

    def _cast(self, backend: Backend, x: Tensor) -> Tensor:
        if self.floats is None or dtypes.kind(backend.dtype(x)) != "f":
            return x
        return backend.cast(x, self.floats)

    def uploader(self, array: Any, axis: int, box: tuple[slice, ...]) -> Any:
        """`array`, wrapped for faster reads to this device. The pieces lie in `box`, and come in order along `axis`."""
        target = self.backend or find(array)
        return array if target is None or self.device is None else target._uploader(array, axis, self.device, box)

    def sending(self, x: Any) -> Callable[[], Any]:
        """Start to move a leaf to this device. Call the result, in the thread that will use the leaf, to get it."""
        backend = find(x)
        if backend is None:
            return partial(self.put, x)
        if backend is not self.backend or (backend.mutable and backend.is_on_host(x)):
            return lambda: x
        return backend._sending(x, self.device)

    def working_here(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Makes a context in which another thread works on this device, as the calling thread would."""
        return contextlib.nullcontext if self.backend is None else self.backend._working_on(self.device)

    def team(self, default: Backend) -> Team:
        """The threads on which the compiled loops may run beside a model in this place."""
        return (self.backend or default)._team()

    def lender(self, x: Any) -> Callable[[], Any]:
        """A function that gives `x`, in this place, to each call of a model. No call can change what later ones get."""
        placed = self.put(x)
        backend = find(placed)
        if backend is not None:
            return backend._lender(placed)
        return lambda: placed if kind_of(placed) is None else self._put_other(placed, private=True)


class Workspace:
    """The backend and device on which a merger computes, for values like `sample`.

    Immutable arrays in host memory are merged in NumPy, which can write in place. So are torch's integers on the host,
    because NumPy has every operation for every integer width.

    Values that are being traced or differentiated, and immutable arrays on an accelerator, stay in their framework.
    They are never written in place: each operation makes a new array.
    """

    def __init__(self, sample: Tensor, gradients: bool) -> None:
        self.origin = origin = backend_of(sample)
        self.origin_device = origin.device(sample)
        self.dtype = origin.dtype(sample)
        self._raw_dtype = sample.dtype
        self._gradients = gradients
        self.traced_sample: Any = sample if origin.is_traced(sample) else None  # For lengths unknown until run time.
        live = origin.is_live(sample, gradients)
        stays = isinstance(origin, InPlaceBackend) and dtypes.kind(self.dtype) in "fc"
        self._is_on_device = not live and not origin.is_on_host(sample)
        self.backend: Any = origin if live or stays or self._is_on_device else NUMPY
        self.device = self.origin_device if self.backend is origin else None
        self.in_place = isinstance(self.backend, InPlaceBackend) and not live

    def take(self, x: Tensor) -> Tensor:
        """`x`, converted for this workspace without a copy. It must have the sample's framework and dtype."""
        if find(x) is not self.origin:
            x = as_tensor(x)
            if (other := backend_of(x)) is not self.origin:
                raise mixed_frameworks(self.origin, other)
        if x.dtype != self._raw_dtype and self.origin.dtype(x) != self.dtype:
            raise SlicingError(
                f"expected dtype {self.dtype}, like the first piece, but got {self.origin.dtype(x)}. "
                "Return the same dtype for every piece."
            )
        if self.backend is not self.origin:
            return self.origin.to_numpy(x)
        return x if self._gradients else self.origin.detached(x)

    def give(self, x: Tensor) -> Tensor:
        """A result that was computed here, converted back to the sample's framework."""
        if self.backend is not NUMPY:
            return x
        return self.origin._adopt(np.asarray(x), self.origin_device)

    def goes_to_host(self, home: Place | None) -> bool:
        """Whether finished parts should leave the device at once, since the result ends up on or via the host."""
        if not self._is_on_device or home is None or home.backend is None:
            return False
        return home.backend is not self.backend or home.is_on_host

    def resting_device(self, home: Place | None) -> Any:
        """The device on which finished parts are kept."""
        if self._is_on_device and self.goes_to_host(home):
            return self.backend._host
        if home is None or home.backend is not self.backend or home.device is None:
            return self.device
        return self.origin.resolved_device(home.device)

    def highest_cell(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        """Look for a NaN in `x` without making the host wait for the device. See `Backend._highest_cell`."""
        return self.backend._highest_cell(x, axes)

    def supported(self, dtype: str) -> str:
        return self.backend.supported_dtype(dtype, self.device)

    def constant(self, array: np.ndarray, dtype: str) -> Tensor:
        """A NumPy array as a tensor of this workspace's backend and device."""
        return self.backend.from_numpy(array.astype(self.supported(dtype)), self.device)

    def scalar(self, value: Any, dtype: str) -> Tensor:
        return self.backend.full((), value, dtype, self.device)


def private_copy(value: Any) -> Any:
    """A nest with each array copied into memory of its own, in the same framework and on the same device."""
    return nest.map_leaves(partial(Place().put, private=True), value)
