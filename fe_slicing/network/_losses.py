"""The base class of the losses, MeanSquaredError and DiceLoss.

Each loss reports the denominator of its mean, so that pieces can be weighted exactly.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._functions import expand_dims, reduce_mean, resolve_axis
from fe_slicing.backend._loss_maths import loss_maths
from fe_slicing.backend._places import Place, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, common_backend, never_rewritten
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.network._ops import Names, NumpyOp, State, TensorOp


def channel_axis_of(declared: int | None, x: Tensor, channels_first: bool | None = None) -> int:
    """The channel axis of `x`: `declared` if given, else by the model's layout, else by the framework of `x`."""
    rank = len(shape_of(x))
    if declared is not None:
        return resolve_axis(declared, rank)
    if channels_first is None:
        channels_first = loss_maths(backend_of(x)).channels_first
    return min(1, rank - 1) if channels_first else rank - 1


def counted_cells(mask: Tensor, prediction: Tensor) -> Tensor:
    """A Keras mask, which covers the prediction's leading axes, as bools of the prediction's shape."""
    backend, shape, have = backend_of(prediction), shape_of(prediction), shape_of(mask)
    if len(have) > len(shape) or any(n not in (1, length) for n, length in zip(have, shape, strict=False)):
        raise SlicingError(
            f"the prediction has shape {shape}, but Keras gave it a mask of shape {have}. Correct compute_mask in the "
            "layer that changes the shape."
        )
    mask = backend.cast(Place.of(prediction).put(mask), "bool")
    return backend.reshape(mask, (*have, *[1] * (len(shape) - len(have)))) & backend.xp.ones_like(
        prediction, dtype=bool
    )


def zero_outside(counted: Tensor | None, x: Tensor) -> Tensor:
    backend = backend_of(x)
    return x if counted is None else backend.where(counted, x, backend.xp.zeros_like(x))


def matched(truth: Tensor, prediction: Tensor, class_axis: int | None = None) -> Tensor:
    """`truth` in the prediction's shape, with length 1 on `class_axis`.

    Only axes of length 1 may differ: nothing is ever broadcast.
    """
    have, shape = shape_of(truth), shape_of(prediction)
    want = tuple(1 if axis == class_axis else n for axis, n in enumerate(shape))
    if have != want and [n for n in have if n != 1] != [n for n in want if n != 1]:
        remedy = (
            "Give them the same shape" if class_axis is None else f"For classes on axis {class_axis}, give it {want}"
        )
        raise SlicingError(
            f"the prediction has shape {shape}, but the truth has {have}. {remedy}; with slicers, slice the truth "
            "along with the input."
        )
    return truth if have == want else backend_of(truth).reshape(truth, want)


def is_share(x: Tensor) -> Tensor:
    """Where `x` lies between 0 and 1, give or take what resizing or blending a mask adds by rounding."""
    return (x >= -1e-3) & (x <= 1.001)


def check_shares(truth: Tensor) -> None:
    backend_of(truth).require_all(
        is_share(truth),
        "the truth lies outside 0 to 1. Give one mask for each class, not class numbers, and pad it with 0.",
    )


def is_no_probability(x: Tensor) -> Tensor:
    """Where `x` lies outside 0 to 1. NaN is not flagged, so that it shows up in the loss."""
    return (x < -1e-3) | (x > 1.001)


def check_probabilities(prediction: Tensor, remedy: str) -> None:
    backend_of(prediction).require_all(
        ~is_no_probability(prediction), f"the prediction lies outside 0 to 1, so it holds no probabilities. {remedy}"
    )


def weight_table(weights: Any, name: str) -> dict[int, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping) or not all(isinstance(value, Real) for value in weights.values()):
        raise TypeError(f"{name} must be a dict from index to weight, such as {{0: 1.0, 1: 5.0}}, but got {weights!r}.")
    return {integer(index, f"An index in {name}", 0): float(value) for index, value in weights.items()}


def along_channels(values: np.ndarray, like: Tensor, axis: int, dtype: str) -> Tensor:
    backend = backend_of(like)
    shaped = values.reshape([-1] + [1] * (len(shape_of(like)) - axis - 1))
    return backend.from_numpy(shaped.astype(backend.supported_dtype(dtype)), backend.device(like))


def weight_vector(table: Mapping[int, float], length: int, name: str) -> np.ndarray:
    if table and max(table) >= length:
        raise SlicingError(f"{name} has an entry for {max(table)}, but there are only {length}. Remove it.")
    return np.array([table.get(index, 1.0) for index in range(length)])


class Loss(TensorOp, NumpyOp):
    _needs_channels = True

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

    @never_rewritten
    def forward(self, data: Any, state: State) -> Tensor:
        with blaming(f"{type(self).__name__} of {self.inputs}"):
            prediction, truth = (as_tensor(value) for value in data)
            backend = common_backend([prediction, truth])
            if any(dtypes.kind(backend.dtype(x)) == "c" for x in (prediction, truth)):
                raise TypeError("complex values are not supported. Give their two parts as channels.")
            dtype = dtypes.sum_dtype(dtypes.mean_dtype(backend.dtype(prediction)))
            mask = state.get("keras_mask", keras_layers.mask_of(prediction))
            prediction = keras_layers.keeping_attached(lambda x: backend.cast(x, dtype))(prediction)
            counted = None if mask is None else counted_cells(mask, prediction)
            needs_axis = self._needs_channels or self.channel_axis is not None
            axis = channel_axis_of(self.channel_axis, prediction, state.get("channels_first")) if needs_axis else 0
            is_trained = state.get("is_trained", True) and backend.is_live(prediction, True)
            loss, denominator = self._compute(backend, prediction, truth, axis, counted, is_trained)
        state["denominator"] = denominator
        return loss

    def _compute(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, counted: Tensor | None, is_trained: bool
    ) -> tuple[Tensor, Any]:
        """The loss, and the number of targets that it is a mean over. `counted` marks the cells that no mask hides."""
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
        # Per-sample losses are averaged later over all samples, including those with no valid target.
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

    _needs_channels = False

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

    def _compute(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, counted: Tensor | None, is_trained: bool
    ) -> tuple[Tensor, Any]:
        if self.channel_axis is not None and len(shape_of(truth)) == len(shape_of(prediction)) - 1:
            truth = expand_dims(truth, axis)
        difference = prediction - backend.cast(matched(truth, prediction), backend.dtype(prediction))
        difference = zero_outside(counted, difference)
        return self._mean(backend, difference * difference, counted)


class DiceLoss(Loss):
    """Minus the Dice score, which is worked out for each sample and channel.

    It is not a mean over cells, so the mean of its pieces is not the whole array's Dice. For that, put it in `pops`.

    Args:
        inputs: The keys of the prediction and of the truth, in that order. The truth has a mask for each channel; or
            class numbers, with one channel or none.
        outputs: The key of the loss.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        soft_dice: Square the terms of the denominator.
        average_loss: Average over the samples.
        channel_average: Average over the channels.
        channel_weights: Scales each channel's score.
        epsilon: Added to the denominator.
        channel_axis: By default it follows the model: 1 for a torch module, and usually -1 for a Keras model.
        from_logits: The prediction holds logits: of a softmax if the truth has class numbers, and else of a sigmoid.
        ignore_index: Cells where the truth has this value count neither in the score nor in its gradient.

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
        from_logits: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, channel_axis)
        self._from_logits = bool(from_logits)
        self.ignore_index = None if ignore_index is None else integer(ignore_index, "ignore_index")
        self.soft_dice, self.channel_average, self.epsilon = (
            bool(soft_dice),
            bool(channel_average),
            float(epsilon),
        )
        self.channel_weights = weight_table(channel_weights, "channel_weights")

    def _compute(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, counted: Tensor | None, is_trained: bool
    ) -> tuple[Tensor, Any]:
        truth, is_labelled = without_ignored(truth, prediction, axis, self.ignore_index)
        if is_labelled is not None:  # Whatever the model gives at those cells, even NaN, must not reach the gradient.
            prediction = zero_outside(is_labelled, prediction)
            counted = is_labelled if counted is None else counted & is_labelled
        truth, has_numbers = as_masks(truth, prediction, axis)
        if self._from_logits:
            prediction = probabilities(prediction, axis if has_numbers else None)
        else:
            check_probabilities(
                prediction, "For logits, pass from_logits=True. Or apply a sigmoid or a softmax, or clamp an overshoot."
            )
        truth = backend.cast(truth, backend.dtype(prediction))
        score = dice(
            zero_outside(counted, prediction), zero_outside(counted, truth), axis, self.soft_dice, self.epsilon
        )
        samples, channels = shape_of(score)
        if self.channel_weights:
            score = score * along_channels(
                weight_vector(self.channel_weights, channels, "channel_weights"), score, 1, backend.dtype(score)
            )
        return -reduce_mean(score, [0] * self.average_loss + [1] * self.channel_average), float(samples)


def _has_class_numbers(truth: Tensor, prediction: Tensor, axis: int) -> bool:
    shape = shape_of(prediction)
    cells = [n for at, n in enumerate(shape) if n != 1 and at != axis]
    return len(shape) >= 3 and shape[axis] != 1 and [n for n in shape_of(truth) if n != 1] == cells


def without_ignored(truth: Tensor, prediction: Tensor, axis: int, ignored: int | None) -> tuple[Tensor, Tensor | None]:
    """The truth with 0 in place of the ignored label, and the cells that count, in the prediction's rank."""
    if ignored is None:
        return truth, None
    truth = matched(truth, prediction, axis if _has_class_numbers(truth, prediction, axis) else None)
    is_labelled = backend_of(truth).cast(truth, "float32") != ignored
    return zero_outside(is_labelled, truth), is_labelled


def as_masks(truth: Tensor, prediction: Tensor, axis: int) -> tuple[Tensor, bool]:
    """The truth with a mask for each channel, and whether it had class numbers. Shapes alone decide that."""
    backend, shape = backend_of(truth), shape_of(prediction)
    if not _has_class_numbers(truth, prediction, axis):
        truth = backend.cast(matched(truth, prediction), dtypes.sum_dtype(dtypes.mean_dtype(backend.dtype(prediction))))
        check_shares(truth)
        return truth, False
    classes = along_channels(np.arange(shape[axis]), prediction, axis, "float32")
    masks = backend.cast(matched(truth, prediction, axis), "float32") == classes
    backend.require_all(
        backend.sum(backend.cast(masks, "int32"), [axis]) > 0,
        f"the truth has one value for each cell, but not all are among the classes 0 to {shape[axis] - 1}. Correct "
        "it, or name a label to leave out with ignore_index.",
    )
    return masks, True


def probabilities(logits: Tensor, axis: int | None) -> Tensor:
    """The softmax along an axis, or for None the sigmoid."""
    maths = loss_maths(backend_of(logits))
    return maths.xp.exp(-maths.softplus(-logits) if axis is None else maths.log_softmax(logits, axis))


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
