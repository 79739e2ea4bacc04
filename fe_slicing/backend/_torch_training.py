"""Calling and training torch modules."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._training import Accumulator, Gradients, Trainer
from fe_slicing.errors import SlicingError

_DROPOUT = torch.nn.modules.dropout._DropoutNd
_BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm


def _weights(model: Any) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _scaler(model: Any) -> Any:
    return vars(model).get("_fe_scaler")


@contextlib.contextmanager
def _frozen(model: Any) -> Iterator[None]:
    weights = _weights(model) if torch.is_grad_enabled() else []
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


@cache
def _takes_one_list(forward: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return len(positional) == 1 and positional[0].kind != positional[0].VAR_POSITIONAL


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


class TorchTrainer(Trainer):
    weights_suffix = ".pt"

    def owns(self, model: Any) -> bool:
        return isinstance(model, torch.nn.Module)

    def placement(self, model: Any) -> tuple[Any, str | None]:
        device = None
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_floating_point():
                return tensor.device, str(tensor.dtype).removeprefix("torch.")
            device = device or tensor.device
        return device, None

    def is_left_in_training(self, model: Any) -> bool:
        return any(part.training and isinstance(part, _DROPOUT | _BATCH_NORM) for part in model.modules())

    def has_batch_norm(self, model: Any) -> bool:
        return any(isinstance(p, _BATCH_NORM) and (p.training or not model.training) for p in model.modules())

    def move(self, model: Any, device: Any) -> None:
        model.to(device)

    def mix_precision(self, model: Any) -> None:
        vars(model)["_fe_scaler"] = torch.amp.GradScaler("cuda" if torch.cuda.is_available() else "cpu")

    def optimizer(self, model: Any, recipe: str | Callable[..., Any], mixed_precision: bool) -> Any:
        if isinstance(recipe, str):
            kind = getattr(torch.optim, {"rmsprop": "RMSprop", "sgd": "SGD"}.get(recipe, recipe.title()))
            return kind(model.parameters(), lr=0.01) if recipe == "sgd" else kind(model.parameters())
        optimizer = recipe(model.parameters())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer_fn must return a torch optimizer, not {type(optimizer).__name__}.")
        return optimizer

    def save_weights(self, model: Any, path: str) -> None:
        torch.save(model.state_dict(), path)

    def load_weights(self, model: Any, path: str) -> None:
        model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def caller(self, model: Any, *, training: bool, frozen: bool, gradients: bool) -> Callable[[list[Any]], Any]:
        if not training:
            model.eval()
        takes_list, is_mixed = _takes_one_list(type(model).forward), _scaler(model) is not None

        def call(inputs: list[Any]) -> Any:
            if model.training != training:  # If it is training already, a part that was put in eval mode stays so.
                model.train(training)
            inputs = [inputs] if takes_list and len(inputs) > 1 else inputs
            if gradients and not frozen and not is_mixed:
                return model(*inputs)
            with torch.no_grad() if not gradients else _frozen(model) if frozen else contextlib.nullcontext():
                return self._in_mixed_precision(model, inputs) if is_mixed else model(*inputs)

        return call

    def _in_mixed_precision(self, model: Any, inputs: list[Any]) -> Any:
        device = self.placement(model)[0]
        with torch.autocast("cpu" if device is None else device.type):
            return nest.map_leaves(_widened, model(*inputs))

    def recording(self, on: bool) -> contextlib.AbstractContextManager[Any]:
        return torch.enable_grad() if on else torch.no_grad()

    def gradients(self, model: Any, optimizer: Any, loss: Tensor, tape: Any, keep: bool) -> Gradients:
        weights, scaler = _weights(model), _scaler(model)
        if not weights or not loss.requires_grad:
            return [None] * len(weights)
        scale = 1.0 if scaler is None else scaler.get_scale()
        scaled = loss if scaler is None else loss * scale
        found = torch.autograd.grad(scaled, weights, retain_graph=keep, allow_unused=True)
        return found if scaler is None else [None if g is None else g / scale for g in found]

    def step(self, model: Any, optimizer: Any, gradients: Gradients) -> None:
        weights, scaler = _weights(model), _scaler(model)
        if len(weights) != len(gradients):
            raise SlicingError(f"Got {len(gradients)} gradients for {len(weights)} trainable weights.")
        optimizer.zero_grad()
        try:
            for weight, gradient in zip(weights, gradients, strict=True):
                if gradient is not None:
                    # Optimizers write to .grad, and autograd may hand out expanded or shared tensors.
                    own = gradient.to(weight.dtype, copy=True)
                    weight.grad = own if scaler is None else scaler.scale(own)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
        finally:
            optimizer.zero_grad()

    def is_built(self, model: Any) -> bool:
        return not any(map(torch.nn.parameter.is_lazy, model.parameters()))

    def layout(self, model: Any) -> list[str]:
        tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
        return [f"{name} of shape {tuple(value.shape)} and {value.dtype}" for name, value in tensors.items()]

    def state(self, model: Any, optimizers: Sequence[Any]) -> Any:
        scaler = _scaler(model)
        return model.state_dict(), [optimizer.state_dict() for optimizer in optimizers], scaler and scaler.state_dict()

    def restore(self, model: Any, optimizers: Sequence[Any], state: Any) -> None:
        weights, optimizer_states, scaler_state = state
        model.load_state_dict(weights)
        for optimizer, saved in zip(optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(saved)
        if scaler_state and _scaler(model):
            _scaler(model).load_state_dict(scaler_state)

    def accumulator(self, model: Any, optimizer: Any) -> Accumulator:
        return _TorchAccumulator(lambda gradients: self.step(model, optimizer, gradients))


class _TorchAccumulator(Accumulator):
    def __init__(self, apply: Callable[[Gradients], None]) -> None:
        self._apply, self._additions = apply, 0
        self.clear()

    def additions(self) -> int:
        return self._additions

    def clear(self) -> None:
        self._totals: list[Tensor | None] = []
        self._weight = 0.0
        self._pieces = 0

    @torch.no_grad()
    def add(self, gradients: Gradients, weight: Tensor | float, pieces: int) -> None:
        self._additions += 1
        self._pieces += pieces
        if (weight := float(weight)) == 0:
            return
        self._weight += weight
        self._totals = self._totals or [None] * len(gradients)
        for position, (total, gradient) in enumerate(zip(self._totals, gradients, strict=True)):
            if gradient is not None and total is None:
                self._totals[position] = _widened(gradient) * weight
            elif gradient is not None and total is not None:
                total.add_(gradient, alpha=weight)

    def step(self, after: int = 1) -> None:
        if self._pieces < after:
            return
        totals, weight = self._totals, self._weight
        self.clear()
        if weight:
            self._apply([None if total is None else total.div_(weight) for total in totals])
