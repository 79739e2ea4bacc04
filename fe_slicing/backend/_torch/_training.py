"""Calling and training torch modules."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._torch import _files as files
from fe_slicing.backend._torch import _modes as modes
from fe_slicing.backend._torch import _modules as modules
from fe_slicing.backend._torch._backward import gradients_of, graph_of, watching_checkpoints
from fe_slicing.backend._torch._copies import copy_on
from fe_slicing.backend._torch._distributed import TorchRanks, bare, refuse_unsupported, wrapper_of
from fe_slicing.backend._training import Accumulator, Gradients, Ranks, Trainer
from fe_slicing.errors import SlicingError


def _weights(model: Any) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _outside(model: Any, optimizers: Sequence[Any]) -> list[Tensor]:
    """What the optimizers train beside the model, such as a loss's temperature."""
    own = set(map(id, model.parameters()))
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(
        {id(weight): weight for group in groups for weight in group["params"] if id(weight) not in own}.values()
    )


def _trained(model: Any, optimizer: Any) -> list[Tensor]:
    return [*_weights(model), *(weight for weight in _outside(model, [optimizer]) if weight.requires_grad)]


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """A copy of `gradient` with the weight's dtype and strides.

    Optimizers write to the gradient, and fused ones assume that it has the same memory layout as the weight.
    """
    if gradient.shape != weight.shape:
        raise SlicingError(
            f"Got a gradient of shape {tuple(gradient.shape)} for a weight of shape {tuple(weight.shape)}. Give them "
            "in the order of the model's trainable weights."
        )
    if gradient.layout is not torch.strided:
        return gradient.to(weight.dtype, copy=True)
    return torch.empty_like(weight).copy_(gradient.detach())


def _clip(gradients: Sequence[Tensor], most: float) -> None:
    """Clip the global norm in place. torch's `clip_grad_norm_` does the same, but rejects sparse gradients."""
    values = (_widened(own.coalesce().values() if own.is_sparse else own) for own in gradients)
    norms = torch.stack([torch.linalg.vector_norm(own).to(gradients[0].device) for own in values])
    factor = (most / (torch.linalg.vector_norm(norms) + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))


def _bring_state_along(optimizer: Any) -> None:
    """Move the optimizer's state to its weights' device, which `model.to` does not do.

    Step counters stay on the host, where torch expects them, unless the optimizer is fused or capturable.
    """
    for group in optimizer.param_groups:
        moves_counters = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            for name, value in (state := optimizer.state.get(weight, {})).items():
                if not isinstance(value, torch.Tensor) or value.device == weight.device:
                    continue
                is_counter = name == "step" or (value.is_cpu and not value.ndim and weight.ndim)
                if moves_counters or not is_counter:
                    state[name] = value.to(weight.device)


@cache
def _needs_closure(kind: Any) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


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


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


class TorchTrainer(Trainer):
    weights_suffix = optimizer_suffix = ".pt"

    def owns(self, model: Any) -> bool:
        return isinstance(model, torch.nn.Module)

    def placement(self, model: Any) -> tuple[Any, str | None]:
        device = None
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_floating_point():
                floats = str(tensor.dtype).removeprefix("torch.")
                return tensor.device, keras_layers.input_floats(model, floats) if keras_layers.owns(model) else floats
            device = device or tensor.device
        return device, None

    def start_inference(self, model: Any) -> None:
        modes.start_inference(model)

    def is_left_in_training(self, model: Any) -> bool:
        return any(part.training for part in modules.of_kind(model, "Dropout", "BatchNorm"))

    @contextlib.contextmanager
    def keeping_state(self, model: Any) -> Iterator[None]:
        kept = [(own, own.clone()) for own in model.buffers() if not torch.nn.parameter.is_lazy(own)]
        try:
            yield
        finally:
            for own, before in kept:
                if own.layout == torch.strided and not torch.equal(own, before):
                    own.data = before

    def keeping_mode(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return modes.keeping_mode(model)

    def has_batch_norm(self, model: Any) -> bool:
        return keras_layers.has_batch_norm(model) if keras_layers.owns(model) else modes.has_batch_norm(model)

    def move(self, model: Any, device: Any) -> None:
        model.to(device)

    def copy_on(self, model: Any, device: Any) -> Any:
        return copy_on(model, device)

    def mix_precision(self, model: Any) -> None:
        vars(model)["_fe_scaler"] = torch.amp.GradScaler("cuda" if torch.cuda.is_available() else "cpu")

    def optimizer(self, model: Any, recipe: str | Callable[..., Any], mixed_precision: bool) -> Any:
        if isinstance(recipe, str):
            kind = getattr(torch.optim, {"rmsprop": "RMSprop", "sgd": "SGD"}.get(recipe, recipe.title()))
            return kind(model.parameters(), lr=0.01) if recipe == "sgd" else kind(model.parameters())
        try:
            inspect.signature(recipe).bind(None)
        except TypeError:
            raise TypeError(
                "optimizer_fn must take the parameters and return a torch optimizer, as in `lambda weights: "
                "torch.optim.Adam(weights)`. That holds for a Keras model on torch too."
            ) from None
        optimizer = recipe(model.parameters())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer_fn must return a torch optimizer, not {type(optimizer).__name__}.")
        return optimizer

    def save_weights(self, model: Any, path: str) -> None:
        files.save_weights(model, path)

    def load_weights(self, model: Any, path: str) -> None:
        files.set_weights(model, files.read(path))

    def save_optimizer(self, model: Any, optimizer: Any, path: str) -> None:
        files.save_optimizer(optimizer, path)

    def load_optimizer(self, model: Any, optimizer: Any, path: str) -> None:
        optimizer.load_state_dict(files.read(path))

    def learning_rates(self, optimizer: Any) -> list[float]:
        return [float(group["lr"]) for group in optimizer.param_groups]

    def set_learning_rate(self, optimizer: Any, rate: float) -> None:
        # torch's own schedulers keep the first rates under this name too, and it is saved with the optimizer.
        firsts = [float(group.setdefault("initial_lr", float(group["lr"]))) for group in optimizer.param_groups]
        highest = max(firsts)
        for group, first in zip(optimizer.param_groups, firsts, strict=True):
            own = rate * (first / highest) if highest else rate
            # A compiled or captured step keeps a reference to a tensor rate, so change that tensor in place.
            group["lr"] = group["lr"].fill_(own) if isinstance(group["lr"], torch.Tensor) else own

    def ranks(self, models: Sequence[Any]) -> Ranks:
        wrappers = [wrapper for wrapper in map(wrapper_of, models) if wrapper is not None]
        return TorchRanks(wrappers) if wrappers else Ranks()

    def refuse_unsupported(self, model: Any) -> None:
        refuse_unsupported(model)

    def trained_weights(self, model: Any, optimizer: Any) -> list[Tensor]:
        return _trained(model, optimizer)

    def caller(self, model: Any, *, training: bool, frozen: bool, gradients: bool) -> Callable[[list[Any]], Any]:
        if not training:
            modes.start_inference(model)
        is_mixed, is_trained = _scaler(model) is not None, training and gradients
        is_keras, takes_list = keras_layers.owns(model), cache(partial(modules.takes_one_list, model))

        def forward(inputs: list[Any]) -> Any:
            if not is_keras:
                return model(inputs) if len(inputs) > 1 and takes_list() else model(*inputs)
            outputs = model(inputs[0] if len(inputs) == 1 else inputs, training=training)
            keras_layers.note_call(model, counts=gradients and not frozen)
            return outputs

        def call(inputs: list[Any]) -> Any:
            if getattr(model, "training", training) != training:
                (modes.start_training if training else modes.start_inference)(model)
            if gradients and not (is_trained or frozen or is_mixed):
                return forward(inputs)
            with contextlib.ExitStack() as stack:
                if is_trained:
                    stack.enter_context(watching_checkpoints(model))
                if frozen or not gradients:
                    stack.enter_context(_frozen(model) if gradients else torch.no_grad())
                if not is_mixed:
                    return forward(inputs)
                device = self.placement(model)[0]
                with torch.autocast("cpu" if device is None else device.type):
                    return nest.map_leaves(keras_layers.keeping_attached(_widened), forward(inputs))

        return call

    @contextlib.contextmanager
    def recording(self, trained: Sequence[Any]) -> Iterator[None]:
        with torch.set_grad_enabled(bool(trained)), keras_layers.noting_losses(filter(keras_layers.owns, trained)):
            yield

    def gradients(
        self, model: Any, optimizer: Any, loss: Tensor, tape: Any, keep: bool, others: Sequence[tuple[Any, bool]]
    ) -> Gradients:
        weights, scaler = _trained(model, optimizer), _scaler(model)
        if not weights or not loss.requires_grad:
            return [None] * len(weights)
        if keras_layers.owns(model):
            nodes = graph_of(loss)
            terms = keras_layers.losses_left(model, others, lambda x: x.grad_fn in nodes)
            loss = loss + sum(term.sum() for term in terms)
        if len(weights) > len(own := _weights(model)):  # Models may share an optimizer, and each steps its own.
            theirs = {id(weight) for other, _ in others for weight in other.parameters()} - set(map(id, own))
            own = [weight for weight in weights if id(weight) not in theirs]
        scale = 1.0 if scaler is None else scaler.get_scale()
        found = gradients_of(model, loss if scaler is None else loss * scale, own, keep)
        by_weight = {id(w): g if scaler is None or g is None else g / scale for w, g in zip(own, found, strict=True)}
        return [by_weight.get(id(weight)) for weight in weights]

    def differentiate(self, fn: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        floats = [x for x in leaves if x.requires_grad]
        with torch.enable_grad():
            value = fn([x.clone() for x in leaves])
            found = iter(torch.autograd.grad(value, floats, allow_unused=True))
        return value.detach(), [next(found) if x.requires_grad else None for x in leaves]

    def prepare(self, model: Any, optimizer: Any) -> None:
        if _needs_closure(optimizer.__class__):
            raise SlicingError(
                f"UpdateOp: {type(optimizer).__name__} needs a closure that computes the loss again, which a Network "
                "cannot give. Choose another optimizer_fn, or write the loop yourself with sliced(..., gradients=True)."
            )

    def step(self, model: Any, optimizer: Any, gradients: Gradients, clip_norm: float | None) -> None:
        weights, scaler = _trained(model, optimizer), _scaler(model)
        if len(gradients) not in (len(weights), own := len(_weights(model))):
            raise SlicingError(f"Got {len(gradients)} gradients for {own} trainable weights.")
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if held.isdisjoint(map(id, model.parameters())) and all(g is None for g in gradients[own:]):
            raise SlicingError(
                "UpdateOp: the optimizer holds none of the model's weights, so nothing would be trained. Make it from "
                "the parameters that optimizer_fn is given."
            )
        optimizer.zero_grad()
        _bring_state_along(optimizer)
        try:
            pairs = [(w, _laid_out_like(w, g)) for w, g in zip(weights, gradients, strict=False) if g is not None]
            if clip_norm is not None and pairs:
                _clip([gradient for _, gradient in pairs], clip_norm)
            for weight, gradient in pairs:
                weight.grad = gradient if scaler is None else scaler.scale(gradient)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
            # A fused step does not bump the weights' version counters, so autograd would miss that they changed.
            if optimizer.defaults.get("fused"):
                for weight in (weight for weight in weights if weight.grad is not None and id(weight) in held):
                    torch.autograd.graph.increment_version(weight)
        finally:
            optimizer.zero_grad()
        if keras_layers.owns(model):
            keras_layers.apply_constraints(model)

    def has_channels_first(self, model: Any) -> bool:
        return keras_layers.has_channels_first(model) if keras_layers.owns(model) else True

    def scales_loss(self, model: Any, optimizer: Any) -> bool:
        return _scaler(model) is not None

    def non_finite(self, model: Any, optimizers: Sequence[Any]) -> set[str]:
        outside = ((f"the optimizer's weight {n}", w) for n, w in enumerate(_outside(model, optimizers)))
        named = itertools.chain(model.named_parameters(), model.named_buffers(), outside)
        floats = ((name, x) for name, x in named if not torch.nn.parameter.is_lazy(x) and x.is_floating_point())
        dense = ((name, x) for name, x in floats if x.layout is torch.strided)
        return {name for name, x in dense if (~x.isfinite() if x.requires_grad else x.isnan()).any()}

    def is_built(self, model: Any) -> bool:
        return not any(map(torch.nn.parameter.is_lazy, model.parameters()))

    def layout(self, model: Any) -> list[str]:
        model = bare(model)
        tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
        resized = modules.resized_on_loading(model)
        return [
            f"{name} of shape " + ("" if name.startswith(resized) else f"{tuple(value.shape)} and {value.dtype}")
            for name, value in tensors.items()
        ]

    def state(self, model: Any, optimizers: Sequence[Any]) -> Any:
        scaler, states = _scaler(model), [optimizer.state_dict() for optimizer in optimizers]
        return bare(model).state_dict(), states, scaler and scaler.state_dict(), _outside(model, optimizers)

    def restore(self, model: Any, optimizers: Sequence[Any], state: Any) -> None:
        # The first version of this state lacks the last item, the weights that only the optimizers hold.
        weights, optimizer_states, scaler_state, *outside = state
        files.set_weights(model, weights)
        with torch.no_grad():
            for weight, saved in zip(_outside(model, optimizers), outside[0] if outside else (), strict=False):
                weight.copy_(saved)
        for optimizer, saved in zip(optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(saved)
        if scaler_state and _scaler(model):
            _scaler(model).load_state_dict(scaler_state)

    def accumulator(self, model: Any, optimizer: Any, clip_norm: float | None) -> Accumulator:
        def apply(totals: Sequence[Tensor | None], weight: float) -> None:
            means: Gradients | None = None
            if wrapper is not None:
                means = TorchRanks([wrapper]).mean(totals, weight, _trained(model, optimizer))
            elif weight:
                means = [None if total is None else total.div_(weight) for total in totals]
            if means is not None:
                self.step(model, optimizer, means, clip_norm)

        wrapper = wrapper_of(model)
        return _TorchAccumulator(apply)


class _TorchAccumulator(Accumulator):
    def __init__(self, apply: Callable[[Sequence[Tensor | None], float], None]) -> None:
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
            elif gradient is not None and total is not None and total.is_sparse:
                self._totals[position] = _widened(gradient) * weight + total
            elif gradient is not None and total is not None:
                total.add_(gradient, alpha=weight)

    def step(self, after: int = 1) -> None:
        if self._pieces < after:
            return
        totals, weight = self._totals, self._weight
        self.clear()
        self._apply(totals, weight)


TRAINER = TorchTrainer()
