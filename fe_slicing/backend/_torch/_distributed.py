"""Models in DistributedDataParallel.

The wrapper's reducer takes the unweighted mean of the ranks' gradients during each backward pass. That needs every rank
to make the same number of passes, over the same number of targets. So the reducer is turned off here, and the merged
gradients are exchanged once for each optimizer step.
"""

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._training import Ranks
from fe_slicing.errors import SlicingError

T = TypeVar("T")
_SHARDING = re.compile(r"torch\.distributed\._?(fsdp|tensor|shard|composable)")


def wrapper_of(model: Any) -> Any:
    """The model's DistributedDataParallel wrapper, looking through torch.compile; or None."""
    model = model._orig_mod if "_orig_mod" in model._modules else model  # torch.compile's wrapper.
    return model if isinstance(model, DistributedDataParallel) else None


def bare(model: Any) -> Any:
    """The model without DistributedDataParallel. Checkpoints use its names, to load with or without the wrapper."""
    return model if (wrapper := wrapper_of(model)) is None else wrapper.module


def refuse_unsupported(model: Any) -> None:
    wrapper, parts = wrapper_of(model), list(model.modules())
    kinds = {kind for part in (*parts, *model.parameters()) for kind in type(part).__mro__}
    if sharded := sorted(kind.__name__ for kind in kinds if _SHARDING.match(kind.__module__)):
        cause = f"FSDP and the like cannot be trained here, and it has a {sharded[0]}"
    elif any(isinstance(part, DistributedDataParallel) and part is not wrapper for part in parts):
        cause = "only a part of it is in DistributedDataParallel, so the rest would differ from rank to rank"
    elif wrapper is None:
        return
    elif any(isinstance(part, torch.nn.SyncBatchNorm) for part in parts):
        cause = "SyncBatchNorm would wait for ranks that have fewer pieces. Use group norm or plain batch norm"
    elif keras_layers.owns(wrapper.module):
        cause = "DistributedDataParallel hides a Keras model's training flag and losses. Use a torch module"
    elif wrapper.static_graph or wrapper.mixed_precision is not None or wrapper._delay_all_reduce_params:
        cause = "static_graph, delay_all_reduce_named_params and the wrapper's own mixed_precision need its reducer"
    else:
        return
    raise SlicingError(
        f"{type(model).__name__}: {cause}. For several processes, wrap the whole model in a plain "
        "DistributedDataParallel."
    )


class TorchRanks(Ranks):
    is_shared = True

    def __init__(self, wrappers: Sequence[Any]) -> None:
        self._wrappers, self._group = wrappers, wrappers[0].process_group
        if any(wrapper.process_group is not self._group for wrapper in wrappers):
            raise SlicingError("its models are in different process groups. Give them one.")
        self.rank, self.size = distributed.get_rank(self._group), distributed.get_world_size(self._group)
        self._first = distributed.get_global_rank(self._group, 0)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """NCCL sends objects through the current device."""
        device = self._wrappers[0].device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def gather(self, value: T, is_users: bool = False) -> list[T]:
        values = self._exchange((is_users, value))
        for rank, refusal in enumerate(values):
            if isinstance(refusal, str):
                raise SlicingError(f"{refusal} This was found on rank {rank}.")
        if 0 < len(asking := [rank for rank, (asks, _) in enumerate(values) if asks]) < self.size:
            raise SlicingError(
                f"system.gather was called only on the ranks {asking}. Call it on all {self.size}, at a point that "
                "they all reach, such as on_epoch_end."
            )
        return [own for _, own in values]

    def refuse(self, message: str) -> NoReturn:
        self._exchange(message)
        raise SlicingError(message)

    def _exchange(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with self._on_device():
            distributed.all_gather_object(values, value, self._group)
        return values

    def from_first(self, fn: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = fn() if self.rank == 0 else None
        except Exception as error:
            outcome[1] = _sendable(error)
            raise
        finally:
            with self._on_device():
                distributed.broadcast_object_list(outcome, self._first, self._group)
        if outcome[1] is not None:
            outcome[1].add_note("fe_slicing: raised on rank 0.")
            raise outcome[1]
        return outcome[0]

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                wrapper.require_forward_param_sync = False  # As after any call under no_sync.
                stack.enter_context(wrapper.no_sync())
            yield

    def share_weights(self, model: Any) -> None:
        if wrapper_of(model) is not None:
            self._broadcast([*model.parameters(), *model.buffers()])

    def share_buffers(self) -> None:
        """Every rank takes rank 0's buffers, as in DistributedDataParallel itself."""
        for wrapper in (wrapper for wrapper in self._wrappers if wrapper.broadcast_buffers):
            buffers = wrapper.module.named_buffers()
            self._broadcast([buffer for name, buffer in buffers if name not in wrapper.parameters_to_ignore])

    @torch.no_grad()
    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        for alike in _by_kind(tensors):
            flat = _flattened(alike)
            distributed.broadcast(flat, self._first, self._group)
            for tensor, part in zip(alike, _unflattened(flat, alike), strict=True):
                # Write through `data`, or autograd would refuse a pending graph that holds this tensor.
                tensor.data.copy_(part)

    @torch.no_grad()
    def mean(
        self, totals: Sequence[Tensor | None], weight: float, weights: Sequence[Tensor]
    ) -> list[Tensor | None] | None:
        """The weighted mean of the gradients over all ranks, from each rank's sums. None if the total weight is 0."""
        found = self.gather((weight, {at: total.is_sparse for at, total in enumerate(totals) if total is not None}))
        if not (whole := sum(own for own, _ in found)):
            return None
        is_sparse = {
            at: all(own.get(at, True) for _, own in found) for at in sorted({at for _, own in found for at in own})
        }
        own = {at: total for at, total in enumerate(totals) if total is not None}
        dtypes = {at: torch.promote_types(weights[at].dtype, torch.float32) for at in is_sparse}
        dense = {
            at: own[at].to_dense().to(dtype) if at in own else torch.zeros_like(weights[at], dtype=dtype)
            for at, dtype in dtypes.items()
        }
        means: dict[int, Tensor] = {}
        kinds = _by_kind(list(dense.values()))
        for number, alike in enumerate(kinds):
            flat = self._averaged(_Bucket(number, number == len(kinds) - 1, alike, self.size / whole))
            means.update(zip(map(id, alike), _unflattened(flat, alike), strict=True))
        results = {at: means[id(total)] for at, total in dense.items()}
        return [results[at].to_sparse(1) if is_sparse.get(at) else results.get(at) for at in range(len(weights))]

    def _averaged(self, bucket: "_Bucket") -> Tensor:
        for hook, state in self._wrappers[0]._comm_hooks:  # At most one hook, such as gradient compression.
            return hook(state, bucket).wait()
        distributed.all_reduce(flat := bucket.buffer().div_(self.size), group=self._group)
        return flat


class _Bucket:
    """What a communication hook expects of torch's GradBucket, which cannot be made from Python."""

    def __init__(self, index: int, is_last: bool, gradients: Sequence[Tensor], factor: float) -> None:
        self._index, self._is_last, self._like = index, is_last, gradients
        self._flat = _flattened(gradients).mul_(factor)

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._flat

    def set_buffer(self, buffer: Tensor) -> None:
        self._flat.copy_(buffer)

    def gradients(self) -> list[Tensor]:
        return _unflattened(self._flat, self._like)


def _by_kind(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(kinds.values())


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflattened(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(own.shape) for part, own in zip(flat.split([own.numel() for own in like]), like, strict=True)]


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # An exception with arguments of its own often cannot be rebuilt.
        return RuntimeError(f"{type(error).__name__}: {error}")
