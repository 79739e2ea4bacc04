"""Calling and training Keras models on TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Number
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._tensorflow import _tracing as tracing
from fe_slicing.backend._tensorflow._arrays import BACKEND
from fe_slicing.backend._training import Accumulator, Gradients, Trainer
from fe_slicing.errors import SlicingError, warn


def _is_float(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating


def _kind(optimizer: Any) -> str:
    inner = getattr(optimizer, "inner_optimizer", None)
    return type(optimizer).__name__ if inner is None else f"{_kind(inner)} with a loss scale"


def _widened(x: Any) -> Any:
    return tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x


def _without_gradient(x: Any) -> Any:
    """Stop the gradient. The Keras mask is kept, but the logits are dropped, as gradients could flow through them."""
    return keras_layers.with_mask(tf.stop_gradient(x), keras_layers.mask_of(x)) if _is_float(x) else x


def _built(model: Any, optimizer: Any) -> Any:
    if not optimizer.built:
        with tf.init_scope():  # Variables made while tracing would have the step traced twice.
            optimizer.build(model.trainable_variables)
    return optimizer


def _loss_scale(optimizer: Any) -> Tensor | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        return optimizer.scale_loss(tf.constant(1.0))
    return None


def _scaled(gradients: Gradients, factor: Tensor) -> Gradients:
    return [None if g is None else tf.convert_to_tensor(g) * tf.cast(factor, g.dtype) for g in gradients]


@contextlib.contextmanager
def _without_optimizers(model: Any) -> Iterator[None]:
    """Keras saves and loads the state of any optimizer that it finds among a model's attributes."""
    hidden = {name: vars(model).pop(name) for name in ("optimizer", "current_optimizer") if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(hidden)


class KerasTrainer(Trainer):
    weights_suffix = ".weights.h5"
    optimizer_suffix = ".npz"

    def owns(self, model: Any) -> bool:
        return isinstance(model, keras.Layer) and keras.backend.backend() == "tensorflow"

    def placement(self, model: Any) -> tuple[Any, str | None]:
        floats = (weight.dtype for weight in model.weights if "float" in weight.dtype)
        return None, keras_layers.input_floats(model, next(floats, model.variable_dtype))

    def has_batch_norm(self, model: Any) -> bool:
        return keras_layers.has_batch_norm(model)

    def mix_precision(self, model: Any) -> None:
        """Switch the layers to mixed_float16, except for those whose dtype the user chose.

        A layer that was given no dtype holds the global policy object itself. Any other layer has a policy of its own.
        """
        layers = [layer for layer in model._flatten_layers() if not isinstance(layer, keras.layers.InputLayer)]
        chosen = {id(layer) for layer in layers if layer.dtype_policy is not keras.config.dtype_policy()}
        # Bidirectional clones its layer, and a clone always has an explicit dtype, which the user did not choose.
        for layer in layers:
            if isinstance(layer, keras.layers.Bidirectional) and id(layer) not in chosen:
                chosen -= set(map(id, layer._flatten_layers()))
        inner = [layer for layer in layers if not isinstance(layer, keras.Model)]
        is_loaded = len(inner) > 1 and chosen.issuperset(map(id, inner))
        if is_loaded and all(layer.dtype_policy.name == "float32" for layer in layers):
            chosen = set()
            warn(
                None,
                None,
                f"Every layer of {model.name} names float32, as in any model that was loaded or cloned, so "
                "mixed_precision cannot tell which must stay so, and changes them all. To choose, set dtype_policy = "
                "'mixed_float16' on the others before build.",
            )
        for layer in layers:
            # A Sequential computes nothing, but would cast its input before a float32 layer could see it.
            is_left = isinstance(layer, keras.Sequential) or id(layer) in chosen
            if layer.dtype_policy.name == "float32" and not is_left:
                layer.dtype_policy = "mixed_float16"

    def optimizer(self, model: Any, recipe: str | Callable[..., Any], mixed_precision: bool) -> Any:
        optimizer = keras.optimizers.get(recipe) if isinstance(recipe, str) else recipe()
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise TypeError(f"optimizer_fn must return a Keras optimizer, not {type(optimizer).__name__}.")
        if mixed_precision and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return keras.optimizers.LossScaleOptimizer(optimizer)
        return optimizer

    def save_weights(self, model: Any, path: str) -> None:
        with _without_optimizers(model):
            model.save_weights(path)

    def load_weights(self, model: Any, path: str) -> None:
        with _without_optimizers(model):
            model.load_weights(path)

    def save_optimizer(self, model: Any, optimizer: Any, path: str) -> None:
        self.prepare(model, optimizer)
        np.savez(path, *(variable.numpy() for variable in optimizer.variables), version=1, kind=_kind(optimizer))

    def load_optimizer(self, model: Any, optimizer: Any, path: str) -> None:
        self.prepare(model, optimizer)
        with np.load(path) as file:
            if (version := file.get("version")) != 1:
                raise SlicingError(f"{path} has format version {version}, and this fe_slicing reads 1. Upgrade it.")
            if (kind := str(file["kind"])) != _kind(optimizer):
                raise SlicingError(
                    f"{path} is from {kind}, but the model has {_kind(optimizer)}. Build it with the same optimizer "
                    "and mixed_precision, or load the weights alone."
                )
            saved = [file[f"arr_{number}"] for number in range(len(file) - 2)]
        if [own.shape for own in saved] != [tuple(variable.shape) for variable in optimizer.variables]:
            raise SlicingError(
                f"{path} is from another model, or other options of the optimizer. Load the weights alone."
            )
        for variable, value in zip(optimizer.variables, saved, strict=True):
            variable.assign(value)

    def learning_rates(self, optimizer: Any) -> list[float]:
        return [float(np.asarray(optimizer.learning_rate))]

    def set_learning_rate(self, optimizer: Any, rate: float) -> None:
        if not isinstance(variable := optimizer.learning_rate, keras.Variable):
            raise SlicingError("the optimizer has a schedule of its own, so its rate cannot be set. Give it a number.")
        variable.assign(rate)

    def refuse_unsupported(self, model: Any) -> None:
        if tf.distribute.has_strategy() or any(
            isinstance(weight.value, tf.distribute.DistributedValues) for weight in model.weights
        ):
            raise SlicingError(
                f"{model.name} is under a tf.distribute strategy, whose replicas would not be trained together. Make "
                "and train it outside the strategy's scope, or use torch's DistributedDataParallel."
            )

    def caller(self, model: Any, *, training: bool, frozen: bool, gradients: bool) -> Callable[[list[Any]], Any]:
        return partial(self._call, model, training, frozen, gradients)

    def _call(self, model: Any, training: bool, frozen: bool, gradients: bool, inputs: list[Any]) -> Any:
        scope: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if frozen and gradients and model.built:
            scope = keras.StatelessScope([(w, tf.stop_gradient(w.value)) for w in model.trainable_variables])
        with scope:
            outputs = BACKEND.user_code(model)(inputs[0] if len(inputs) == 1 else inputs, training=training)
        keras_layers.note_call(model, counts=gradients and not frozen)
        if getattr(model, "mixed_precision", False):
            outputs = nest.map_leaves(
                keras_layers.keeping_attached(lambda x: _widened(x) if _is_float(x) else x), outputs
            )
        return outputs if gradients else nest.map_leaves(_without_gradient, outputs)

    @contextlib.contextmanager
    def recording(self, trained: Sequence[Any]) -> Iterator[Any]:
        with (
            keras_layers.noting_losses(trained),
            tf.GradientTape(persistent=True) if trained else contextlib.nullcontext() as tape,
        ):
            yield tape

    def gradients(
        self, model: Any, optimizer: Any, loss: Tensor, tape: Any, keep: bool, others: Sequence[tuple[Any, bool]]
    ) -> Gradients:
        def is_counted(term: Tensor) -> bool:
            with tape.stop_recording():
                return tf.is_tensor(term) and (term is loss or tape.gradient(loss, term) is not None)

        if terms := keras_layers.losses_left(model, others, is_counted):
            loss = tf.add_n([loss, *(tf.cast(tf.reduce_sum(term), loss.dtype) for term in terms)])
        with tape.stop_recording():
            scale = _loss_scale(_built(model, optimizer))
            seed = None if scale is None else tf.cast(scale, loss.dtype)
            found = tape.gradient(loss, model.trainable_variables, output_gradients=seed)
            return found if scale is None else _scaled(found, 1 / scale)

    def differentiate(self, fn: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        leaves = [tf.stop_gradient(x) for x in inputs]
        floats = list(filter(_is_float, leaves))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(floats)
            value = fn(leaves)
        found = (None if g is None else tf.convert_to_tensor(g) for g in tape.gradient(value, floats))
        return value, [next(found) if _is_float(x) else None for x in leaves]

    def step(self, model: Any, optimizer: Any, gradients: Gradients, clip_norm: float | None) -> None:
        weights = model.trainable_variables
        if len(weights) != len(gradients):
            raise SlicingError(f"Got {len(gradients)} gradients for {len(weights)} trainable weights.")
        if clip_norm is not None:
            dense = [None if g is None else _widened(tf.convert_to_tensor(g)) for g in gradients]
            norm = tf.sqrt(tf.add_n([tf.cast(tf.reduce_sum(g * g), tf.float64) for g in dense if g is not None]))
            gradients = _scaled(gradients, clip_norm / tf.maximum(norm, clip_norm))
        if (scale := _loss_scale(_built(model, optimizer))) is not None:
            gradients = _scaled(gradients, scale)  # The optimizer takes the scale off again.
        optimizer.apply_gradients([(g, w) for g, w in zip(gradients, weights, strict=True) if g is not None])

    def prepare(self, model: Any, optimizer: Any) -> None:
        if model.built:
            _built(model, optimizer)

    def finish(self, model: Any, optimizer: Any) -> None:
        if optimizer.built and int(optimizer.iterations):  # Before the first step, the averages of `use_ema` are 0.
            optimizer.finalize_variable_values(model.trainable_variables)

    def has_channels_first(self, model: Any) -> bool:
        return keras_layers.has_channels_first(model)

    def recipe(self, optimizer: Any) -> Callable[[], Any]:
        return partial(keras.optimizers.deserialize, keras.optimizers.serialize(optimizer))

    def scales_loss(self, model: Any, optimizer: Any) -> bool:
        return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)

    def non_finite(self, model: Any, optimizers: Sequence[Any]) -> set[str]:
        floats = (weight for weight in model.weights if "float" in weight.dtype)
        return {w.path for w in floats if tf.reduce_any(~tf.math.is_finite(w) if w.trainable else tf.math.is_nan(w))}

    def is_built(self, model: Any) -> bool:
        return model.built

    def layout(self, model: Any) -> list[str]:
        return [f"a {variable.dtype} variable of shape {tuple(variable.shape)}" for variable in model.variables]

    def state(self, model: Any, optimizers: Sequence[Any]) -> Any:
        return [variable.numpy() for variable in self._variables(model, optimizers)]

    def restore(self, model: Any, optimizers: Sequence[Any], state: Any) -> None:
        for variable, saved in zip(self._variables(model, optimizers), state, strict=True):
            variable.assign(saved)

    def _variables(self, model: Any, optimizers: Sequence[Any]) -> list[Any]:
        """A model's variables include the seeds of its dropout layers."""
        for optimizer in optimizers:
            self.prepare(model, optimizer)
        return [variable for owner in (model, *optimizers) for variable in owner.variables]

    def accumulator(self, model: Any, optimizer: Any, clip_norm: float | None) -> Accumulator:
        return _KerasAccumulator(self, model, optimizer, clip_norm)

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return tracing.compiled(step)

    def compile_call(self, model: Any, call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        return tracing.TracedCall(model, call)

    def can_compile(self, fn: Any) -> bool:
        return tracing.can_trace(fn)

    def operand(self, value: Any) -> Any:
        if isinstance(value, Number | str | bytes | list) and np.asarray(value).dtype != object:
            return tf.constant(value, tf.int64 if np.asarray(value).dtype.kind == "i" else None)
        return value


class _KerasAccumulator(Accumulator):
    """Kept in variables, so that a traced step can add to it."""

    def __init__(self, trainer: KerasTrainer, model: Any, optimizer: Any, clip_norm: float | None) -> None:
        self._trainer, self._model, self._optimizer, self._clip_norm = trainer, model, optimizer, clip_norm
        self._totals: dict[int, Any] = {}
        with tf.init_scope():
            self._weight = tf.Variable(0.0, trainable=False, dtype=tf.float64)
            self._pieces = tf.Variable(0, trainable=False, dtype=tf.int64)
            self._additions = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._compiled_step = trainer.compile(self._step)
        self._stores: list[Any] = []
        self._allocate()

    def _allocate(self) -> None:
        """Make a total for each weight that lacks one. A model may only get its weights on its first call."""
        with tf.init_scope():
            for weight in self._model.trainable_variables[len(self._stores) :]:
                self._stores.append(tf.Variable(_widened(tf.zeros(weight.shape, weight.dtype)), trainable=False))

    def add(self, gradients: Gradients, weight: Tensor | float, pieces: int) -> None:
        # A failing graph still runs the ops that do not depend on the failure. So enforce an order: compute the
        # gradients, then count the addition, and only then change the totals.
        dense = [None if gradient is None else _widened(tf.convert_to_tensor(gradient)) for gradient in gradients]
        with tf.control_dependencies([gradient for gradient in dense if gradient is not None]):
            counted = self._additions.assign_add(1, read_value=False)
        with tf.control_dependencies([] if counted is None else [counted]):
            self._add(dense, weight, pieces)

    def additions(self) -> int:
        return int(self._additions)

    def _add(self, gradients: Gradients, weight: Tensor | float, pieces: int) -> None:
        weight = tf.cast(weight, tf.float64)
        self._pieces.assign_add(pieces)
        self._weight.assign_add(weight)
        for position, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if position not in self._totals:
                self._allocate()
                self._totals[position] = self._stores[position]
                self._compiled_step = self._trainer.compile(self._step)
            self._totals[position].assign_add(tf.math.multiply_no_nan(gradient, tf.cast(weight, gradient.dtype)))

    def step(self, after: int = 1) -> None:
        if self._totals:
            _built(self._model, self._optimizer)
            (self._step if tf.inside_function() else self._compiled_step)(after)

    def _step(self, after: int) -> None:
        def finish() -> None:
            tf.cond(self._weight > 0, self._apply, lambda: None)
            self.clear()

        tf.cond(self._pieces >= after, finish, lambda: None)

    def _apply(self) -> None:
        weights = self._model.trainable_variables
        means: list[Tensor | None] = [None] * len(weights)
        for position, total in self._totals.items():
            means[position] = tf.cast(total / tf.cast(self._weight, total.dtype), weights[position].dtype)
        self._trainer.step(self._model, self._optimizer, means, self._clip_norm)

    def clear(self) -> None:
        for variable in (self._weight, self._pieces, *self._totals.values()):
            variable.assign(tf.zeros_like(variable))


TRAINER = KerasTrainer()
