"""torch's sparse and nested tensors, datasets and loaders."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._kinds import Datasets, Kind, Ragged, Reader, Sparse, mark_ragged_row
from fe_slicing.backend._torch._arrays import BACKEND
from fe_slicing.errors import SlicingError


class _Movable(Kind):
    framework = "torch"

    def put(self, x: Any, device: Any, floats: str | None, private: bool) -> Any:
        placed = BACKEND.move(x, device)
        placed = BACKEND.cast(placed, floats) if floats and x.is_floating_point() else placed
        return x.clone() if private and placed is x else placed

    def detach(self, x: Any) -> Any:
        return BACKEND.detached(x)


class _TorchSparse(_Movable, Sparse):
    backend = BACKEND

    def entries(self, x: Any) -> tuple[np.ndarray, Tensor]:
        coo = x.to_sparse_coo().coalesce()
        return coo.indices().T.numpy(force=True), coo.values()

    def make(self, coordinates: np.ndarray, values: Tensor, shape: tuple[int, ...], like: Any) -> Any:
        indices = torch.tensor(coordinates.T, device=values.device)
        made = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
        keeps_layout = like.layout in (torch.sparse_csr, torch.sparse_csc) and made.sparse_dim() == 2
        return made.to_sparse(layout=like.layout) if keeps_layout else made


class _TorchNested(_Movable, Ragged):
    def __init__(self, is_jagged: bool) -> None:
        self._is_jagged = is_jagged

    def shape(self, x: Any) -> tuple[Any, ...]:
        if self._is_jagged:
            return tuple(length if isinstance(length, int) else None for length in x.shape)
        lengths = [set(column) for column in zip(*(row.shape for row in x.unbind()), strict=True)]
        return (x.size(0), None, *(found.pop() if len(found) == 1 else None for found in lengths[1:]))

    def reader(self, x: Any) -> Reader:
        rows = x.unbind()
        return lambda index: (
            self.from_rows(rows[index]) if isinstance(index, slice) else mark_ragged_row(rows[index], self)
        )

    def join(self, xs: Sequence[Any], stack: bool) -> Any:
        if stack:
            raise SlicingError(
                "torch cannot nest nested tensors. Unbatch them first, or use TensorFlow's ragged tensors."
            )
        return self.from_rows([row for x in xs for row in x.unbind()])

    def from_rows(self, rows: Sequence[Tensor]) -> Any:
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged if self._is_jagged else torch.strided)


class _TorchDatasets(Datasets):
    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.utils.data.Dataset | torch.utils.data.DataLoader)

    def is_batched(self, x: Any) -> bool:
        return isinstance(x, torch.utils.data.DataLoader)

    def is_stream(self, x: Any) -> bool:
        return isinstance(x, torch.utils.data.IterableDataset | torch.utils.data.DataLoader)

    def set_epoch(self, x: Any, epoch: int) -> None:
        for sampler in _samplers(x):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)

    def own_samples(self, x: Any) -> int | None:
        for sampler in _samplers(x) if self.is_batched(x) and x.batch_sampler is not None else ():
            if type(sampler).__iter__ is torch.utils.data.DistributedSampler.__iter__:
                return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return None

    def iterate(self, x: Any) -> Iterator[Any]:
        if self.is_batched(x) and x.batch_sampler is not None:
            return map(_with_string_lists, x)
        if hasattr(x, "__iter__"):
            return iter(x)
        return (x[index] for index in range(len(x)))


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return list({id(sampler): sampler for sampler in found if hasattr(sampler, "__iter__")}.values())


def _with_string_lists(batch: Any) -> Any:
    """A DataLoader collates strings into a tuple, which would otherwise read as a nest of scalars."""
    if type(batch) is tuple and batch and all(isinstance(item, str | bytes) for item in batch):
        return list(batch)
    if not nest.is_nest(batch):
        return batch
    return nest.rebuilder(batch)({name: _with_string_lists(child) for name, child in nest.children(batch).items()})


_SPARSE, _NESTED = _TorchSparse(), (_TorchNested(False), _TorchNested(True))
RAGGED = _NESTED[True]
DATASETS = _TorchDatasets()


def kind_of(x: Any) -> Kind | None:
    if not isinstance(x, torch.Tensor) or BACKEND._is_dense(x):
        return None
    return _NESTED[x.layout == torch.jagged] if x.is_nested else _SPARSE
