"""The modes that torch keeps for each thread."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from fe_slicing.backend._torch._memory import count_dispatch_modes
from fe_slicing.errors import SlicingError

_AUTOCAST_DEVICES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))


def thread_modes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    _refuse_watchers()
    is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {name: torch.get_autocast_dtype(name) for name in _AUTOCAST_DEVICES if torch.is_autocast_enabled(name)}
    caches, device = torch.is_autocast_cache_enabled(), torch.empty(0).device
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        torch.get_num_threads()  # A new thread's convolutions ignore set_num_threads until this is called.
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            for name, dtype in casts.items():
                stack.enter_context(torch.autocast(name, dtype, cache_enabled=caches))
            if device.type != "cpu":
                stack.enter_context(device)
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return entered


def _refuse_watchers() -> None:
    """Raise if a tracer, transform, mode or saved-tensor hook is active.

    Each sees only its own thread, and so would silently miss a model that runs in a worker. Some can be detected only
    through torch's private API.
    """
    modes = [type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()]
    watchers = {
        "a torch tracer": torch.compiler.is_compiling() or torch.jit.is_tracing(),
        "a transform of torch.func": torch._C._are_functorch_transforms_active(),
        "a torch function or dispatch mode": count_dispatch_modes() or set(modes) - {"DeviceContext"},
        "a checkpoint, or another hook on saved tensors,": torch.is_grad_enabled() and _has_saving_hooks(),
    }
    if found := next((name for name, is_on in watchers.items() if is_on), None):
        raise SlicingError(f"workers cannot be used here: {found} is on, and sees only its own thread. Use workers=1.")


def _has_saving_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are on."):
            return False
    except RuntimeError:
        return True
