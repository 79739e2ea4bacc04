"""Two CUDA devices, simulated on a CPU. `install` changes the whole process, and cannot be undone.

A tensor on "sim:0" or "sim:1" has real values in host memory. As on CUDA, it cannot meet a tensor of another device or
become NumPy, it counts against a memory limit, and its operations go on streams, which `streams.py` checks. A download
that the host has not waited for holds rubbish. The kernels are the CPU's, so this shows nothing about speed.
"""

import contextlib
import weakref
from functools import cache, partial

import torch

from fe_slicing.backend._torch import _cuda
from tests.device import streams
from tests.device.streams import COUNT, KIND, Block, current_stream, index_of, ledger, lock

aten, COMPOSITE = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
# Their results, or the shapes of those, go to the host.
BLOCKING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_blocks, _pinned, _libraries = weakref.WeakKeyDictionary(), weakref.WeakSet(), []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, index):
        if (storage := values.untyped_storage()) not in _blocks:
            _blocks[storage] = block = Block(index, storage.nbytes())
            weakref.finalize(storage, block.free).atexit = False
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device(KIND, index), **layout)
        tensor.on_host, tensor.block = values, _blocks[storage]
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return NotImplemented if set(types) - {cls} else _dispatch(op, *args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.on_host!r} on {self.device}"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        self.block.recorded.add(stream)


@cache
def _facts(op):
    """Its name, whether it is made of others, the names of its arguments, and those of the ones that it writes to."""
    arguments = op._schema.arguments
    written = [own.name for own in arguments if own.alias_info and own.alias_info.is_write]
    return (
        op.overloadpacket.__name__,
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE),
        [own.name for own in arguments],
        written,
    )


def _tensors(value):
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(fn, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(fn, item) for item in value])
    return fn(value) if isinstance(value, torch.Tensor) else value


def _dispatch(op, /, *args, **kwargs):
    name, is_composite, *_ = _facts(op)
    if is_composite:  # In inference mode, these arrive undecomposed.
        return op._op_dk(COMPOSITE, *args, **kwargs)
    with lock:
        if name == "_to_copy":
            options = {"dtype": None, "device": None, "memory_format": None, "non_blocking": False} | kwargs
            is_async = options.pop("non_blocking")
            return _copy(aten.empty_like(args[0], **options), args[0], is_async)
        return _copy(*args, **kwargs) if name == "copy_" else _compute(op, args, kwargs)


def _values(x):
    return x.on_host if isinstance(x, OnDevice) else x


def _copy(target, source, non_blocking=False):
    on_device = [x for x in (source, target) if isinstance(x, OnDevice)]
    stream, other = (current_stream(x.device) for x in (on_device[0], on_device[-1]))
    # Between two devices, torch copies on the source's stream, and each stream waits for the other.
    stream.clock |= other.clock
    stream.run("a copy", *([x.block] if isinstance(x, OnDevice) else [] for x in (source, target)))
    other.clock |= stream.clock
    if len(on_device) == 2:
        target.on_host.copy_(source.on_host)
        return target
    is_up = on_device[0] is target
    (ledger.up if is_up else ledger.down)[stream.index] += source.nbytes
    is_async = non_blocking and (source if is_up else target).untyped_storage() in _pinned
    if is_async and not is_up:
        arriving = target.untyped_storage()
        values = target.copy_(source.on_host).untyped_storage().clone()
        stream.after_waiting(partial(arriving.copy_, values))
        arriving.fill_(0x55)
        return target
    _values(target).copy_(_values(source))
    if not is_async:
        stream.block_host()
    return target


def _compute(op, args, kwargs):
    name, _, names, changed = _facts(op)
    named = dict(zip(names, args, strict=False)) | kwargs
    tensors, written = _tensors(list(named.values())), _tensors([named.get(own) for own in changed])
    indices = [x for x in args[1] if x is not None] if name in TAKE_HOST_INDICES else []
    free = {id(x) for x in tensors if not x.ndim} - set(map(id, written)) | set(map(id, indices))
    if len(devices := {x.device for x in tensors if isinstance(x, OnDevice) or id(x) not in free}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}.")
    device = torch.device(kwargs.get("device") or devices.pop())
    on_host = {key: torch.device("cpu") if key == "device" else _mapped(_values, own) for key, own in kwargs.items()}
    given = {id(_values(x)): x for x in written}

    def wrapped(x):
        if device.type != KIND:
            return x
        return given[id(x)] if id(x) in given else OnDevice(x, index_of(device))

    with torch.inference_mode(False) if op.is_view and not args[0].is_inference() else contextlib.nullcontext():
        result = _mapped(wrapped, op(*_mapped(_values, args), **on_host))
    if device.type == KIND and not op.is_view and not name.startswith(("empty", "new_empty")):
        stream = current_stream(device)
        reads, writes = ([x.block for x in _tensors(own) if isinstance(x, OnDevice)] for own in (tensors, result))
        stream.run(name, reads, writes + [x.block for x in written])
        if name in BLOCKING or any(x.is_cpu or x.dtype == torch.bool for x in indices):
            stream.block_host()
    return result


def _maybe_pinned(make, *args, pin_memory=False, **kwargs):
    x = make(*args, **kwargs)
    if pin_memory:
        _pinned.add(x.untyped_storage())
    return x


def _in_half_precision(op, *args):
    with torch.autocast(KIND, enabled=False):
        return op(*(x.half() if isinstance(x, torch.Tensor) else x for x in args))


def install():
    """Register the devices, put them behind `torch.cuda`, and send them down the package's CUDA branches."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(KIND)
    vars(getattr(torch, KIND)).update(get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16])
    torch.__future__.set_swap_module_params_on_conversion(True)  # A plain weight cannot take a subclass as its data.
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
        library.impl(op, partial(_dispatch, op), "PrivateUse1")
    library.impl(
        "_copy_from", lambda x, to, is_async=False: _dispatch(aten.copy_.default, to, x, is_async), "PrivateUse1"
    )
    library.impl(aten.linear.default, partial(_in_half_precision, aten.linear.default), "AutocastPrivateUse1")
    _libraries.append(others := torch.library.Library("_", "IMPL"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.empty_like = partial(_maybe_pinned, torch.empty_like)
    vars(torch.cuda).update(
        Stream=streams.Stream,
        stream=streams.stream,
        current_stream=current_stream,
        is_initialized=lambda: True,
        memory_allocated=lambda device=None: ledger.held[index_of(device)],
        max_memory_allocated=lambda device=None: ledger.peak[index_of(device)],
        reset_peak_memory_stats=lambda device=None: ledger.reset(),
        mem_get_info=lambda: (ledger.limit - ledger.held[0], ledger.limit),
        set_sync_debug_mode=lambda mode: setattr(ledger, "forbids_blocking", mode == "error"),
        _sleep=lambda cycles: None,
    )
    _cuda.KIND = KIND
    return [f"{KIND}:{index}" for index in range(COUNT)]
