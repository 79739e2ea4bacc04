"""What the losses need of a framework beyond its array operations."""

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._registry import part_of

TINIEST = 1e-30  # The smallest probability whose log still has a finite gradient under loss scaling.


class LossMaths:
    """The default implementation, for a NumPy-like API. Other frameworks have a subclass in their own folder."""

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

    def logs_from_logits(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor] | None:
        """Recover the gradient of probabilities that have rounded to 0 or 1, from the logits that they came from.

        Args:
            probabilities: What a softmax or a sigmoid gave.
            axis: The axis of a softmax, or None for a sigmoid.

        Returns:
            None if the logits cannot be found. Otherwise a tensor with the gradient of `log(p)`, one with the gradient
            of a sigmoid's `log(1 - p)`, and a mask of the cells where both gradients are right. Only the gradients of
            the first two tensors matter, not their values.
        """
        return None


def loss_maths(backend: Backend) -> LossMaths:
    module = part_of(backend, "_loss_maths")
    return (module.Maths if module else LossMaths)(backend)
