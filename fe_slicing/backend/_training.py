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
    """A weight's name without the steps that torch.compile, DataParallel and DistributedDataParallel add to it."""
    return re.sub(r"(?<![^.])(?:_orig_mod|module)\.", "", name)


class Ranks:
    """The processes that train one model together. This class stands for one that is alone.

    Every rank must call the same methods in the same order.
    """

    rank, size, is_shared = 0, 1, False

    def gather(self, value: T, is_users: bool = False) -> list[T]:
        """Every rank's value. If only some `is_users`, the ranks are out of step, which is an error on all."""
        return [value]

    def refuse(self, message: str) -> NoReturn:
        """Raise here, and on the other ranks too. Their next exchange must be a `gather`, as it is before an update."""
        raise SlicingError(message)

    def from_first(self, fn: Callable[[], T]) -> T:
        """Rank 0 calls `fn`, and every rank gets its result or its exception."""
        return fn()

    def apart(self) -> contextlib.AbstractContextManager[Any]:
        """In here, no call of a model and no backward pass waits for another rank."""
        return contextlib.nullcontext()

    def share_weights(self, model: Any) -> None:
        """Give every rank's model the weights of rank 0's."""

    def share_buffers(self) -> None:
        """Likewise for the running statistics of all the models."""


class Accumulator(ABC):
    """A weighted mean of gradients that one optimizer steps on."""

    @abstractmethod
    def add(self, gradients: Gradients, weight: Tensor | float, pieces: int) -> None:
        """Add the mean gradients of some pieces. With a weight of 0 they add nothing, even if they are NaN."""

    @abstractmethod
    def step(self, after: int = 1) -> None:
        """If at least `after` pieces have been added, step on their mean and start afresh."""

    @abstractmethod
    def additions(self) -> int:
        """How often `add` has begun to change anything, even in a step that then failed. It is never reset."""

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
        """Undoes what calls without gradients do to the model, as to its running statistics."""
        return contextlib.nullcontext()

    def start_inference(self, model: Any) -> None:  # noqa: B027 - a Keras model is told its mode at each call.
        """Put the model in inference mode, if it has modes."""

    def keeping_mode(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """Puts every part of the model back in the mode that it is in now."""
        return contextlib.nullcontext()

    @abstractmethod
    def has_batch_norm(self, model: Any) -> bool:
        """Whether a training step would normalise by the statistics of the batch."""

    def move(self, model: Any, device: Any) -> None:  # noqa: B027 - Keras places its own weights.
        """Put the model's weights on `device`."""

    def copy_on(self, model: Any, device: Any) -> Any:
        """The model for calls on `device`, which leaves this one as it is. Keras reads its weights from anywhere."""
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
        """One for each group of weights."""

    @abstractmethod
    def set_learning_rate(self, optimizer: Any, rate: float) -> None:
        """The group that began with the highest rate gets `rate`, and the others keep their ratio to it."""

    def ranks(self, models: Sequence[Any]) -> Ranks:
        return Ranks()

    @abstractmethod
    def refuse_unsupported(self, model: Any) -> None:
        """Raise if the model is spread over devices or processes in a way that would be trained wrongly."""

    def trained_weights(self, model: Any, optimizer: Any) -> list[Tensor]:
        """Those that all ranks must have alike."""
        return []

    @abstractmethod
    def caller(self, model: Any, *, training: bool, frozen: bool, gradients: bool) -> Callable[[list[Any]], Any]:
        """Runs the model on a list of inputs. `frozen` keeps gradients from its weights; no `gradients`, from all."""

    @abstractmethod
    def recording(self, trained: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """The context of one step, which updates these models. What it yields is the `tape` of `gradients`."""

    @abstractmethod
    def gradients(
        self, model: Any, optimizer: Any, loss: Tensor, tape: Any, keep: bool, others: Sequence[tuple[Any, bool]]
    ) -> Gradients:
        """The gradient for each trainable weight, free of any loss scale. `keep` allows another call.

        The loss includes what a Keras model adds to it. Weights that only the optimizer has come after the model's.
        `others` are the models that have an UpdateOp of their own, each with whether that is for the same loss.
        """

    @abstractmethod
    def differentiate(self, fn: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        """The scalar `fn(inputs)`, and its gradient for each input. `fn` gets copies, and no weight is touched."""

    @abstractmethod
    def step(self, model: Any, optimizer: Any, gradients: Gradients, clip_norm: float | None) -> None:
        """Gradients are first scaled down together, if their norm is above `clip_norm`."""

    @abstractmethod
    def prepare(self, model: Any, optimizer: Any) -> None:
        """Get the optimizer ready for its first step."""

    def finish(self, model: Any, optimizer: Any) -> None:  # noqa: B027 - torch's optimizers need nothing.
        """Do what the framework's own loop does to the weights when training ends."""

    @abstractmethod
    def accumulator(self, model: Any, optimizer: Any, clip_norm: float | None) -> Accumulator:
        """For a model that has several ranks, its mean is over them all."""

    def recipe(self, optimizer: Any) -> Callable[[], Any] | None:
        """A way to make the optimizer anew, if a copy of its model does not bring it along."""
        return None

    @abstractmethod
    def has_channels_first(self, model: Any) -> bool:
        """Whether the model's outputs have their channels on axis 1, and not last."""

    def scales_loss(self, model: Any, optimizer: Any) -> bool:
        """Whether a step is skipped if its gradients are not finite."""
        return False

    @abstractmethod
    def non_finite(self, model: Any, optimizers: Sequence[Any]) -> set[str]:
        """The names of the weights that are not finite, and the statistics that hold a NaN. A mask may be infinite."""

    def is_built(self, model: Any) -> bool:
        return True

    @abstractmethod
    def layout(self, model: Any) -> list[str]:
        """A line for each weight. Two models can exchange their state if these are equal.

        A line that ends in a space stands for any line that begins so.
        """

    @abstractmethod
    def state(self, model: Any, optimizers: Sequence[Any]) -> Any:
        """All that training changes, as plain data and tensors."""

    @abstractmethod
    def restore(self, model: Any, optimizers: Sequence[Any], state: Any) -> None: ...

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, which takes and returns nests of tensors, in the form that runs fastest."""
        return step

    def compile_call(self, model: Any, call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Likewise for what `caller` returned, in a step that is not compiled as a whole."""
        return call

    def can_compile(self, fn: Any) -> bool:
        """Whether a user's function is sure to do in a compiled step what it does when it is called each time."""
        return True

    def operand(self, value: Any) -> Any:
        """A Python value in a form whose changes do not make `compile` trace again."""
        return value
