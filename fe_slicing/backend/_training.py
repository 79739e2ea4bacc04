"""What a framework adds to its backend so that its models can be called and trained."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from fe_slicing.backend._base import Tensor
from fe_slicing.errors import SlicingError

Gradients = Sequence[Tensor | None]
T = TypeVar("T")


def without_wrappers(name: str) -> str:
    """A weight's name without the prefixes that torch.compile, DataParallel and DistributedDataParallel add."""
    return re.sub(r"(?<![^.])(?:_orig_mod|module)\.", "", name)


class Ranks:
    """The processes that train one model together. This base class is the case of a single process.

    Every rank must call the same methods in the same order.
    """

    rank, size, is_shared = 0, 1, False

    def gather(self, value: T, is_users: bool = False) -> list[T]:
        """The `value` of every rank.

        `is_users` marks a call from the user's `system.gather`. If it is set on only some ranks, they are out of step,
        and all of them raise.
        """
        return [value]

    def refuse(self, message: str) -> NoReturn:
        """Raise a SlicingError on this rank and on all the others.

        The other ranks get the error from their next collective call, which must be `gather`. That holds just before an
        update.
        """
        raise SlicingError(message)

    def from_first(self, fn: Callable[[], T]) -> T:
        """Rank 0 calls `fn`, and every rank gets its result or its exception."""
        return fn()

    def apart(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which forward and backward passes do not synchronise with the other ranks."""
        return contextlib.nullcontext()

    def share_weights(self, model: Any) -> None:
        """Give every rank's model the weights of rank 0's."""

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, such as running statistics, for all the models."""


class Accumulator(ABC):
    """Accumulates a weighted mean of gradients for one optimizer's step."""

    @abstractmethod
    def add(self, gradients: Gradients, weight: Tensor | float, pieces: int) -> None:
        """Add the mean gradients of some pieces. With a weight of 0 they add nothing, even if they are NaN."""

    @abstractmethod
    def step(self, after: int = 1) -> None:
        """If at least `after` pieces have been added, step on their mean and start afresh."""

    @abstractmethod
    def additions(self) -> int:
        """The number of calls of `add` that began to change the totals, even in a failed step. It is never reset."""

    @abstractmethod
    def clear(self) -> None: ...


class Trainer(ABC):
    """Models, optimizers and gradients of one framework."""

    optimizer_names = ("adadelta", "adagrad", "adam", "adamax", "rmsprop", "sgd")
    weights_suffix: str
    optimizer_suffix: str

    @abstractmethod
    def owns(self, model: Any) -> bool: ...

    @abstractmethod
    def placement(self, model: Any) -> tuple[Any, str | None]:
        """The device and the float dtype that the model's inputs should have."""

    def is_left_in_training(self, model: Any) -> bool:
        """Whether calling the model as it stands would apply dropout or update batch statistics."""
        return False

    def keeping_state(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """A context that undoes any changes that forward passes make to the model, such as to running statistics."""
        return contextlib.nullcontext()

    def start_inference(self, model: Any) -> None:  # noqa: B027 - a Keras model is told its mode at each call.
        """Put the model in inference mode, if it has modes."""

    def keeping_mode(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """A context that restores the training or eval mode of every submodule on exit."""
        return contextlib.nullcontext()

    @abstractmethod
    def has_batch_norm(self, model: Any) -> bool:
        """Whether a training step would normalise by the statistics of the batch."""

    def move(self, model: Any, device: Any) -> None:  # noqa: B027 - Keras places its own weights.
        """Put the model's weights on `device`."""

    def copy_on(self, model: Any, device: Any) -> Any:
        """A model that runs on `device`; `model` itself is not moved. Keras needs no copy to run on another device."""
        return model

    @abstractmethod
    def mix_precision(self, model: Any) -> None: ...

    @abstractmethod
    def optimizer(self, model: Any, recipe: str | Callable[..., Any], mixed_precision: bool) -> Any: ...

    @abstractmethod
    def save_weights(self, model: Any, path: str) -> None: ...

    @abstractmethod
    def load_weights(self, model: Any, path: str) -> None: ...

    @abstractmethod
    def save_optimizer(self, model: Any, optimizer: Any, path: str) -> None: ...

    @abstractmethod
    def load_optimizer(self, model: Any, optimizer: Any, path: str) -> None: ...

    @abstractmethod
    def learning_rates(self, optimizer: Any) -> list[float]:
        """The learning rate of each parameter group."""

    @abstractmethod
    def set_learning_rate(self, optimizer: Any, rate: float) -> None:
        """Set the group with the highest initial rate to `rate`. The other groups keep their ratio to that group."""

    def ranks(self, models: Sequence[Any]) -> Ranks:
        return Ranks()

    @abstractmethod
    def refuse_unsupported(self, model: Any) -> None:
        """Raise if the model is spread over devices or processes in a way that would be trained wrongly."""

    def trained_weights(self, model: Any, optimizer: Any) -> list[Tensor]:
        """The weights that the optimizer trains, which must be equal on all ranks."""
        return []

    @abstractmethod
    def caller(self, model: Any, *, training: bool, frozen: bool, gradients: bool) -> Callable[[list[Any]], Any]:
        """A function that runs the model on a list of inputs.

        With `frozen`, gradients flow to the inputs but not to the weights. With `gradients=False`, none flow at all.
        """

    @abstractmethod
    def recording(self, trained: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """The context of one training step that updates the models `trained`. It yields the `tape` for `gradients`."""

    @abstractmethod
    def gradients(
        self, model: Any, optimizer: Any, loss: Tensor, tape: Any, keep: bool, others: Sequence[tuple[Any, bool]]
    ) -> Gradients:
        """The gradient for each trainable weight, with any loss scale removed.

        The loss includes the terms that a Keras model adds, such as regularizers. The model's weights come first, and
        then any that only the optimizer holds. `keep` retains the graph for another call. `others` lists the other
        models that have an UpdateOp, each with a flag that says whether its UpdateOp uses the same loss.
        """

    @abstractmethod
    def differentiate(self, fn: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        """The scalar `fn(inputs)`, and its gradient for each input. `fn` gets copies, and no weight is touched."""

    @abstractmethod
    def step(self, model: Any, optimizer: Any, gradients: Gradients, clip_norm: float | None) -> None:
        """Take one optimizer step. If the gradients' global norm is above `clip_norm`, they are first scaled down."""

    @abstractmethod
    def prepare(self, model: Any, optimizer: Any) -> None:
        """Get the optimizer ready for its first step."""

    def finish(self, model: Any, optimizer: Any) -> None:  # noqa: B027 - torch's optimizers need nothing.
        """Do what the framework's own loop does to the weights when training ends."""

    @abstractmethod
    def accumulator(self, model: Any, optimizer: Any, clip_norm: float | None) -> Accumulator:
        """A new accumulator. For a distributed model, its mean is over all the ranks."""

    def recipe(self, optimizer: Any) -> Callable[[], Any] | None:
        """A function that rebuilds the optimizer, or None if copying the model copies its optimizer too."""
        return None

    @abstractmethod
    def has_channels_first(self, model: Any) -> bool:
        """Whether the model's outputs have their channels on axis 1, and not last."""

    def scales_loss(self, model: Any, optimizer: Any) -> bool:
        """Whether a step is skipped if its gradients are not finite."""
        return False

    @abstractmethod
    def non_finite(self, model: Any, optimizers: Sequence[Any]) -> set[str]:
        """The names of the trainable weights that are not finite, and of the other tensors that hold a NaN.

        Infinity is allowed in a tensor that is not trained, since an attention mask may hold it.
        """

    def is_built(self, model: Any) -> bool:
        return True

    @abstractmethod
    def layout(self, model: Any) -> list[str]:
        """A line of text that describes each weight. Two models can exchange their state if their lines are equal.

        A line that ends in a space is a prefix: it matches any line that starts with it.
        """

    @abstractmethod
    def state(self, model: Any, optimizers: Sequence[Any]) -> Any:
        """Everything that training changes in the model and its optimizers, as plain data and tensors."""

    @abstractmethod
    def restore(self, model: Any, optimizers: Sequence[Any], state: Any) -> None: ...

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, which takes and returns nests of tensors, in the form that runs fastest."""
        return step

    def compile_call(self, model: Any, call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Compile a function from `caller` on its own, for use in a step that is not compiled as a whole."""
        return call

    def can_compile(self, fn: Any) -> bool:
        """Whether a user's function is certain to behave the same in a compiled step as it does eagerly."""
        return True

    def operand(self, value: Any) -> Any:
        """Convert a Python value to an argument of a compiled step, so that a new value causes no retracing."""
        return value
