"""The built-in losses. Each also reports its denominator, so that pieces can be weighted exactly."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._functions import expand_dims, reduce_mean, resolve_axis, squeeze
from fe_slicing.backend._places import as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, common_backend
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, blame
from fe_slicing.network._ops import Names, State, TensorOp

_TINY = 1e-7


def channel_axis_of(declared: int | None, x: Tensor) -> int:
    rank = len(shape_of(x))
    if declared is None:
        return min(1, rank - 1) if backend_of(x)._channels_first else rank - 1
    return resolve_axis(declared, rank)


def matched(truth: Tensor, prediction: Tensor) -> Tensor:
    """`truth` in the prediction's shape. Only axes of length 1 may differ: nothing is ever broadcast."""
    have, want = shape_of(truth), shape_of(prediction)
    if have != want and [n for n in have if n != 1] != [n for n in want if n != 1]:
        raise SlicingError(
            f"the prediction has shape {want}, but the truth has {have}. Give them the same shape; with "
            "slicers, slice the truth along with the input."
        )
    return truth if have == want else backend_of(truth).reshape(truth, want)


def _table(weights: Any, name: str) -> dict[int, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping) or not all(isinstance(value, Real) for value in weights.values()):
        raise TypeError(f"{name} must be a dict from index to weight, such as {{0: 1.0, 1: 5.0}}, but got {weights!r}.")
    return {integer(index, f"An index in {name}", 0): float(value) for index, value in weights.items()}


def _along(values: np.ndarray, like: Tensor, axis: int, dtype: str) -> Tensor:
    backend = backend_of(like)
    shaped = values.reshape([-1] + [1] * (len(shape_of(like)) - axis - 1))
    return backend.from_numpy(shaped.astype(backend._supported(dtype)), backend.device(like))


def _vector(table: Mapping[int, float], length: int, name: str) -> np.ndarray:
    if table and max(table) >= length:
        raise SlicingError(f"{name} has an entry for {max(table)}, but there are only {length}. Remove it.")
    return np.array([table.get(index, 1.0) for index in range(length)])


class Loss(TensorOp):
    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Filter,
        ds_id: Filter,
        average_loss: bool,
        channel_axis: int | None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if len(self.inputs) != 2 or len(self.outputs) != 1:
            raise SlicingError(
                f"a loss takes inputs=(prediction, truth) and one output, but got {inputs!r} and {outputs!r}."
            )
        self.out_list = False
        self.average_loss = bool(average_loss)
        self.channel_axis = None if channel_axis is None else integer(channel_axis, "channel_axis")

    def forward(self, data: Any, state: State) -> Tensor:
        try:
            prediction, truth = (as_tensor(value) for value in data)
            backend = common_backend([prediction, truth])
            dtype = dtypes.sum_dtype(dtypes.mean_dtype(backend.dtype(prediction)))
            loss, denominator = self._compute(backend, backend.cast(prediction, dtype), truth)
        except (SlicingError, TypeError) as error:
            blame(error, f"{type(self).__name__} of {self.inputs}")
            raise
        state["denominator"] = denominator
        return loss

    def _compute(self, backend: Backend, prediction: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        """The loss, and the number of targets that it is a mean over."""
        raise NotImplementedError

    def _mean(self, backend: Backend, terms: Tensor, valid: Tensor = None) -> tuple[Tensor, Any]:
        """The mean over all targets, or over each sample's. With no valid target it is 0."""
        shape = shape_of(terms)
        axes = range(0 if self.average_loss else 1, len(shape))
        if valid is None:
            return reduce_mean(terms, list(axes)), float(np.prod(shape))
        total = backend.sum(backend.where(valid, terms, backend.xp.zeros_like(terms)), axes)
        valid = backend.cast(valid, "int64")
        count = backend.cast(backend.sum(valid, axes), backend.dtype(terms))
        # Whoever averages the samples' losses counts every sample, even one with no valid target.
        denominator = backend.sum(valid, axes) if self.average_loss else float(np.prod(shape))
        return total / backend.maximum(count, backend.xp.ones_like(count)), denominator


class MeanSquaredError(Loss):
    """The mean of the squared differences.

    Args:
        inputs: The keys of the prediction and of the truth, in that order.
        outputs: The key of the loss.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        average_loss: If False, give one loss for each sample.
        channel_axis: The prediction's channel axis, which the truth may lack if it has length 1.

    Example:
        >>> float(fs.MeanSquaredError(("p", "y"), "loss").forward([np.array([1.0, 4.0]), np.ones(2)], {}))
        4.5
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Filter = "!infer",
        ds_id: Filter = None,
        average_loss: bool = True,
        *,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, channel_axis)

    def _compute(self, backend: Backend, prediction: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        if self.channel_axis is not None and len(shape_of(truth)) == len(shape_of(prediction)) - 1:
            truth = expand_dims(truth, channel_axis_of(self.channel_axis, prediction))
        difference = prediction - backend.cast(matched(truth, prediction), backend.dtype(prediction))
        return self._mean(backend, difference * difference)


class CrossEntropy(Loss):
    """Cross-entropy, averaged over the targets that are not ignored.

    Args:
        inputs: The keys of the prediction and of the truth, in that order.
        outputs: The key of the loss.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        from_logits: Whether the prediction holds logits instead of probabilities.
        average_loss: If False, give one loss for each sample.
        form: "binary", "categorical" (the truth has a value for each class) or "sparse" (it has class
            numbers). By default: binary for one channel, categorical for equal shapes, and else sparse.
        class_weights: Scales each target's term by its class. The mean is still over the number of targets.
        ignore_index: A label that counts for nothing, in the sparse and binary forms.
        channel_axis: The axis of the classes; by default 1 with torch, and -1 otherwise.

    Example:
        >>> loss = fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=-1)
        >>> round(float(loss.forward([np.zeros((2, 4)), np.array([-1, 3])], {})), 4)
        1.3863
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Filter = "!infer",
        ds_id: Filter = None,
        from_logits: bool = False,
        average_loss: bool = True,
        form: str | None = None,
        class_weights: Mapping[int, float] | None = None,
        *,
        ignore_index: int | None = None,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, channel_axis)
        self.from_logits = bool(from_logits)
        self.form = form if form is None else choice(form, "form", ("binary", "categorical", "sparse"))
        self.class_weights = _table(class_weights, "class_weights")
        self.ignore_index = None if ignore_index is None else integer(ignore_index, "ignore_index")

    def _compute(self, backend: Backend, prediction: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        shape = shape_of(prediction)
        axis = channel_axis_of(self.channel_axis, prediction)
        form = self.form or (
            "binary" if len(shape) < 2 or shape[axis] == 1 else "categorical" if shape_of(truth) == shape else "sparse"
        )
        if not self.from_logits:
            backend._check(
                ~((prediction < -1e-3) | (prediction > 1.001)),
                "the prediction lies outside 0 to 1, so it holds no probabilities. Pass from_logits=True.",
            )
        if form == "binary":
            return self._binary(
                backend, prediction, backend.cast(matched(truth, prediction), backend.dtype(prediction))
            )
        logs = backend._log_softmax(prediction, axis) if self.from_logits else _clipped_log(backend, prediction)
        if self.class_weights:
            logs = logs * _along(
                _vector(self.class_weights, shape[axis], "class_weights"), logs, axis, backend.dtype(logs)
            )
        return (self._sparse if form == "sparse" else self._categorical)(backend, logs, truth, axis)

    def _binary(self, backend: Backend, prediction: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        valid = None if self.ignore_index is None else truth != self.ignore_index
        truth = truth if valid is None else backend.where(valid, truth, backend.xp.zeros_like(truth))
        backend._check(
            (truth >= 0) & (truth <= 1),
            "a binary truth must lie between 0 and 1. Rescale it, or give ignore_index.",
        )
        if self.from_logits:
            if_one, if_zero = backend._softplus(-prediction), backend._softplus(prediction)
        else:
            if_one, if_zero = -_clipped_log(backend, prediction), -_clipped_log(backend, 1 - prediction)
        zero_weight, one_weight = map(float, _vector(self.class_weights or {}, 2, "class_weights"))
        return self._mean(backend, one_weight * truth * if_one + zero_weight * (1 - truth) * if_zero, valid)

    def _categorical(self, backend: Backend, logs: Tensor, truth: Tensor, axis: int) -> tuple[Tensor, Any]:
        if self.ignore_index is not None:
            raise SlicingError(
                "ignore_index needs class numbers, but the truth has a value for each class. Pass sparse labels."
            )
        truth = backend.cast(matched(truth, logs), backend.dtype(logs))
        return self._mean(
            backend,
            -backend.sum(backend.where(truth != 0, logs, backend.xp.zeros_like(logs)) * truth, [axis]),
        )

    def _sparse(self, backend: Backend, logs: Tensor, truth: Tensor, axis: int) -> tuple[Tensor, Any]:
        one_class = logs[(slice(None),) * axis + (slice(0, 1),)]
        dtype = backend._supported("int64" if dtypes.is_exact(backend.dtype(truth)) else backend.dtype(logs))
        labels = backend.cast(matched(truth, one_class), dtype)
        classes = shape_of(logs)[axis]
        chosen = labels == _along(np.arange(classes), logs, axis, dtype)
        is_known = backend.sum(backend.cast(chosen, "int32"), [axis]) > 0
        valid = None if self.ignore_index is None else squeeze(labels, axis) != self.ignore_index
        backend._check(
            is_known if valid is None else is_known | ~valid,
            f"a label is not one of the classes 0 to {classes - 1}. Correct it, or give it as ignore_index.",
        )
        return self._mean(
            backend, -backend.sum(backend.where(chosen, logs, backend.xp.zeros_like(logs)), [axis]), valid
        )


def _clipped_log(backend: Backend, x: Tensor) -> Tensor:
    return backend._log(backend.maximum(x, backend.xp.zeros_like(x) + _TINY))


class DiceLoss(Loss):
    """Minus the Dice score, which is worked out for each sample and channel.

    It is not a mean over cells, so the mean of its pieces is not the whole array's Dice.

    Args:
        inputs: The keys of the prediction and of the truth, in that order.
        outputs: The key of the loss.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        soft_dice: Square the terms of the denominator.
        average_loss: Average over the samples.
        channel_average: Average over the channels.
        channel_weights: Scales each channel's score.
        epsilon: Added to the denominator.
        channel_axis: By default 1 with torch, and -1 otherwise.

    Example:
        >>> masks = [np.array([[[1.0], [1.0], [0.0]]]), np.array([[[1.0], [0.0], [1.0]]])]
        >>> round(float(fs.DiceLoss(("p", "y"), "loss").forward(masks, {})), 4)
        -0.5
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Filter = "!infer",
        ds_id: Filter = None,
        soft_dice: bool = False,
        average_loss: bool = True,
        channel_average: bool = True,
        channel_weights: Mapping[int, float] | None = None,
        epsilon: float = 1e-6,
        *,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, channel_axis)
        self.soft_dice, self.channel_average, self.epsilon = (
            bool(soft_dice),
            bool(channel_average),
            float(epsilon),
        )
        self.channel_weights = _table(channel_weights, "channel_weights")

    def _compute(self, backend: Backend, prediction: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        truth = backend.cast(matched(truth, prediction), backend.dtype(prediction))
        score = dice(prediction, truth, channel_axis_of(self.channel_axis, prediction), self.soft_dice, self.epsilon)
        samples, channels = shape_of(score)
        if self.channel_weights:
            score = score * _along(
                _vector(self.channel_weights, channels, "channel_weights"), score, 1, backend.dtype(score)
            )
        return -reduce_mean(score, [0] * self.average_loss + [1] * self.channel_average), float(samples)


def dice(prediction: Tensor, truth: Tensor, channel_axis: int, soft: bool, epsilon: float) -> Tensor:
    """The score for each sample and channel."""
    backend, shape = backend_of(prediction), shape_of(prediction)
    if len(shape) < 3 or channel_axis == 0:
        raise SlicingError(
            f"Dice needs a batch axis first, a channel axis and at least one more, but got shape {shape}."
        )
    cells = [axis for axis in range(1, len(shape)) if axis != channel_axis]
    sizes = prediction * prediction + truth * truth if soft else prediction + truth
    return 2 * backend.sum(prediction * truth, cells) / (backend.sum(sizes, cells) + epsilon)
