"""What the losses need of a framework beyond its array operations."""

from collections.abc import Callable

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._registry import part_of


class LossMaths:
    """Written against NumPy's functions. A framework that departs from them has a subclass in its folder."""

    channels_first = False

    def __init__(self, backend: Backend) -> None:
        self.backend, self.xp = backend, backend.xp

    def log(self, x: Tensor) -> Tensor:
        return self.xp.log(x)

    def softplus(self, x: Tensor) -> Tensor:
        return self.xp.logaddexp(x, 0)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        shifted = x - self.xp.max(x, axis=axis, keepdims=True)
        return shifted - self.xp.log(self.xp.sum(self.xp.exp(shifted), axis=axis, keepdims=True))

    def if_any(self, condition: Tensor, warn: Callable[[], None]) -> None:
        """Call `warn` if any element of `condition` holds."""
        if not self.backend.is_traced(condition) and bool(condition.any()):
            warn()


def loss_maths(backend: Backend) -> LossMaths:
    module = part_of(backend, "_loss_maths")
    return (module.Maths if module else LossMaths)(backend)
