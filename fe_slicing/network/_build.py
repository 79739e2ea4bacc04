"""`build`: a model together with its optimizer."""

import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._registry import trainer_of
from fe_slicing.backend._training import Trainer
from fe_slicing.config._arguments import choice
from fe_slicing.config._schedules import EpochScheduler, RepeatScheduler, Scheduler, ever
from fe_slicing.errors import SlicingError

_unnamed = itertools.count()


def required_trainer(model: Any) -> Trainer:
    if (trainer := trainer_of(model)) is None:
        raise TypeError(f"model must be a torch module or a Keras model, but got a {type(model).__name__}.")
    return trainer


def build(
    model_fn: Callable[[], Any],
    optimizer_fn: Any,
    weights_path: Any = None,
    model_name: Any = None,
    mixed_precision: bool = False,
) -> Any:
    """Make a model and its optimizer, and return the model.

    The model gains the attributes `optimizer`, `current_optimizer`, `model_name` and `mixed_precision`. A
    DistributedDataParallel already has a `mixed_precision`, which is left as it is.

    Args:
        model_fn: Returns a torch module, a Keras model, or any callable if it is not to be trained. If it
            returns a list of models, the next three arguments may be lists too, and a list comes back.
        optimizer_fn: None; one of "adadelta", "adagrad", "adam", "adamax", "rmsprop" and "sgd"; a function
            of the parameters (on torch) or of nothing (on TensorFlow); or a scheduler of those.
        weights_path: A file of weights to load: a torch state dict, or a Keras ".weights.h5".
        model_name: The name in logs and saved files.
        mixed_precision: In a Network, compute in 16 bits, with float32 weights and outputs, and scale the loss.

    Example:
        >>> import torch
        >>> model = fs.build(lambda: torch.nn.Linear(2, 1), "adam", model_name="line")
        >>> type(model.current_optimizer).__name__
        'Adam'
    """
    if registry.of_model(model_fn) or not callable(model_fn):
        raise TypeError(
            "model_fn must be a function that makes the model, such as `lambda: model`, not a "
            f"{type(model_fn).__name__}."
        )
    made = model_fn()
    if not isinstance(made, list | tuple):
        return _prepared(made, optimizer_fn, weights_path, model_name, mixed_precision)
    columns = [
        value if isinstance(value, list | tuple) else [value] * len(made)
        for value in (optimizer_fn, weights_path, model_name)
    ]
    if any(len(column) != len(made) for column in columns):
        raise SlicingError(
            f"model_fn made {len(made)} models. Give that many optimizers, weights paths and names, or one of each."
        )
    return [_prepared(model, *row, mixed_precision) for model, *row in zip(made, *columns, strict=True)]  # type: ignore[call-arg]


def _prepared(model: Any, recipe: Any, weights_path: Any, name: str | None, mixed_precision: bool) -> Any:
    if not callable(model):
        raise TypeError(f"model_fn must return a model, but returned {type(model).__name__}.")
    trainer, optimizer = trainer_of(model), None
    if trainer is None and (recipe is not None or weights_path is not None or mixed_precision):
        raise SlicingError(
            f"A {type(model).__name__} can only run inference: training, weights_path and mixed_precision need a torch "
            "module or a Keras model on TensorFlow. Pass optimizer_fn=None."
        )
    if trainer is not None:
        if recipe is not None:
            trainer.refuse_unsupported(model)
        if mixed_precision:
            trainer.mix_precision(model)
        if weights_path is not None:
            trainer.load_weights(model, os.path.expanduser(weights_path))
        optimizer = _for_each(recipe, partial(_optimizer, trainer, model, mixed_precision))
    name = name or f"model{next(_unnamed) or ''}"
    with contextlib.suppress(TypeError):  # A built-in function takes no attributes, and needs none.
        # Bypass __setattr__, or Keras would start to track the optimizer as part of the model.
        vars(model).update(optimizer=optimizer, model_name=name)
        if isinstance(vars(model).get("mixed_precision", False), bool):
            vars(model)["mixed_precision"] = bool(mixed_precision)
        select_optimizer(model, 1)
    return model


def _for_each(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to an optimizer or an `optimizer_fn`. For a scheduler, apply it to each scheduled value."""
    if isinstance(value, EpochScheduler):
        return EpochScheduler({epoch: _for_each(one, fn) for epoch, one in value.epoch_dict.items()})
    if isinstance(value, RepeatScheduler):
        return RepeatScheduler([_for_each(one, fn) for one in value.repeat_list])
    return None if value is None else fn(value)


def _optimizer(trainer: Trainer, model: Any, mixed_precision: bool, recipe: Any) -> Any:
    if not isinstance(recipe, str) and not callable(recipe):
        raise TypeError(
            f"optimizer_fn must be a name, a function that makes the optimizer, or a scheduler, but got {recipe!r}."
        )
    if isinstance(recipe, str):
        recipe = choice(recipe.lower(), "optimizer_fn", trainer.optimizer_names)
    return trainer.optimizer(model, recipe, mixed_precision)


def select_optimizer(model: Any, epoch: int) -> Any:
    optimizer = model.optimizer
    vars(model)["current_optimizer"] = (
        optimizer.get_current_value(epoch) if isinstance(optimizer, Scheduler) else optimizer
    )
    return model.current_optimizer


def finish_training(model: Any, epoch: int) -> None:
    """Have the last optimizer used up to `epoch` finalise the weights, as Keras's `use_ema` requires."""
    schedule = model.optimizer
    used = map(schedule.get_current_value, range(epoch, 0, -1)) if isinstance(schedule, Scheduler) else [schedule]
    if (optimizer := next((own for own in used if own is not None), None)) is not None:
        required_trainer(model).finish(model, optimizer)


def optimizers_of(model: Any) -> list[Any]:
    """Every optimizer that `build` gave the model."""
    return ever(vars(model).get("optimizer")) if "model_name" in vars(model) else []


def packed_build(model: Any) -> Any:
    """What `build` added to a Keras model, which a copy or pickle would lose. None for a model that loses nothing."""
    trainer, optimizers = trainer_of(model), optimizers_of(model)
    if trainer is None or trainer.recipe(optimizers[0]) is None:
        return None
    recipes = _for_each(model.optimizer, trainer.recipe)
    return recipes, model.model_name, model.mixed_precision, trainer.state(model, optimizers)


def unpack_build(model: Any, packed: Any) -> None:
    if packed is not None and "model_name" not in vars(model) and (trainer := trainer_of(model)):
        recipes, name, mixed_precision, state = packed
        _prepared(model, recipes, None, name, mixed_precision)
        trainer.restore(model, optimizers_of(model), state)
