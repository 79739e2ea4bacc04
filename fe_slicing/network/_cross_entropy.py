"""CrossEntropy."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._functions import expand_dims, squeeze
from fe_slicing.backend._loss_maths import TINIEST, loss_maths
from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.network._losses import (
    Loss,
    along_channels,
    check_probabilities,
    check_shares,
    is_share,
    matched,
    weight_table,
    weight_vector,
    zero_outside,
)
from fe_slicing.network._ops import Names

_TINY = 1e-7  # The loss counts a smaller probability as this one.
_SLACK = 0.05  # How far the sum of the probabilities may be from 1.


class CrossEntropy(Loss):
    """Cross-entropy, averaged over the targets that are neither ignored nor hidden by a Keras mask.

    Args:
        inputs: The keys of the prediction and of the truth, in that order.
        outputs: The key of the loss.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        from_logits: Whether the prediction holds logits instead of probabilities.
        average_loss: If False, give one loss for each sample.
        form: "binary", "categorical" (the truth has a value for each class) or "sparse" (it has class
            numbers). By default: binary for one channel, categorical for equal shapes, and else sparse.
            Probabilities must then sum to 1 over the classes.
        class_weights: Scales each target's term by its class. The mean is still over the number of targets.
        ignore_index: A label that counts for nothing, in the sparse and binary forms.
        channel_axis: The axis of the classes. By default it follows the model: 1 for a torch module, and usually -1
            for a Keras model.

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
        self.class_weights = weight_table(class_weights, "class_weights")
        self.ignore_index = None if ignore_index is None else integer(ignore_index, "ignore_index")

    def _compute(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, counted: Tensor | None, is_trained: bool
    ) -> tuple[Tensor, Any]:
        shape = shape_of(prediction)
        form = self.form or (
            "binary" if len(shape) < 2 or shape[axis] == 1 else "categorical" if shape_of(truth) == shape else "sparse"
        )
        if not self.from_logits:
            check_probabilities(prediction, "Pass from_logits=True.")
        if form == "binary":
            truth = backend.cast(matched(truth, prediction), backend.dtype(prediction))
            return self._binary(backend, prediction, truth, counted, is_trained)
        if self.form is None and not self.from_logits:
            total = backend.sum(prediction, [axis])
            backend.require_all(
                ~((abs(total - 1) > _SLACK) & (total > _SLACK)),  # Skipped or padded cells sum to 0.
                f"the prediction does not sum to 1 on axis {axis}, so it holds no probabilities of classes that rule "
                "each other out. For a sigmoid on each channel, pass form='binary'. For classes on another axis, give "
                "channel_axis.",
            )
        valid = None if counted is None else backend.sum(backend.cast(counted, "int32"), [axis]) > 0
        if form == "sparse":
            shares, valid = self._sparse(backend, prediction, truth, axis, valid)
        else:
            shares = self._categorical(backend, prediction, truth, counted)
        if self.from_logits:
            logs = loss_maths(backend).log_softmax(prediction, axis)
        else:
            logs = _clipped_log(backend, prediction)
            if is_trained:
                is_lost = (shares > 0.5) & (prediction < TINIEST)
                logs = logs + _lost_gradients(backend, prediction, axis, [is_lost])[0]
        if self.class_weights:
            logs = logs * along_channels(
                weight_vector(self.class_weights, shape[axis], "class_weights"), logs, axis, backend.dtype(logs)
            )
        return self._mean(backend, -backend.sum(zero_outside(shares != 0, logs) * shares, [axis]), valid)

    def _binary(
        self, backend: Backend, prediction: Tensor, truth: Tensor, valid: Tensor | None, is_trained: bool
    ) -> tuple[Tensor, Any]:
        if self.ignore_index is not None:
            valid = _both(valid, truth != self.ignore_index)
        truth = zero_outside(valid, truth)
        backend.require_all(
            is_share(truth),
            "a binary truth must lie between 0 and 1. Rescale it, or give ignore_index.",
        )
        if self.from_logits:
            if_one, if_zero = map(loss_maths(backend).softplus, (-prediction, prediction))
        else:
            if_one, if_zero = -_clipped_log(backend, prediction), -_clipped_log(backend, 1 - prediction)
            if is_trained:
                are_lost = [(truth > 0.5) & (prediction < TINIEST), _both(valid, (truth < 0.5) & (prediction >= 1))]
                of_one, of_zero = _lost_gradients(backend, prediction, None, are_lost)
                if_one, if_zero = if_one - of_one, if_zero - of_zero
        zero_weight, one_weight = map(float, weight_vector(self.class_weights or {}, 2, "class_weights"))
        return self._mean(backend, one_weight * truth * if_one + zero_weight * (1 - truth) * if_zero, valid)

    def _categorical(self, backend: Backend, prediction: Tensor, truth: Tensor, counted: Tensor | None) -> Tensor:
        """The probability of each class for each target, which is the truth itself once it is checked."""
        if self.ignore_index is not None:
            raise SlicingError(
                "ignore_index needs class numbers, but the truth has a value for each class. Pass sparse labels."
            )
        shares = zero_outside(counted, backend.cast(matched(truth, prediction), backend.dtype(prediction)))
        check_shares(shares)
        return shares

    def _sparse(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, valid: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The labels in one-hot form, and a mask of the targets that count."""
        dtype = backend.supported_dtype("int64" if dtypes.is_exact(backend.dtype(truth)) else backend.dtype(prediction))
        labels = backend.cast(matched(truth, prediction, axis), dtype)
        classes = shape_of(prediction)[axis]
        chosen = labels == along_channels(np.arange(classes), prediction, axis, dtype)
        is_known = backend.sum(backend.cast(chosen, "int32"), [axis]) > 0
        if self.ignore_index is not None:
            valid = _both(valid, squeeze(labels, axis) != self.ignore_index)
        backend.require_all(
            is_known if valid is None else is_known | ~valid,
            f"a label is not one of the classes 0 to {classes - 1}. Correct it, or give it as ignore_index.",
        )
        chosen = chosen if valid is None else chosen & expand_dims(valid, axis)
        return backend.cast(chosen, backend.dtype(prediction)), valid


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else mask & other


def _clipped_log(backend: Backend, x: Tensor) -> Tensor:
    """A log whose value is clipped but whose gradient is not. Otherwise the worst predictions would get no gradient."""
    log = loss_maths(backend).log
    true, clipped = (log(backend.maximum(x, backend.xp.zeros_like(x) + low)) for low in (TINIEST, _TINY))
    return backend.stop_gradient(clipped) + (true - backend.stop_gradient(true))


def _lost_gradients(backend: Backend, prediction: Tensor, axis: int | None, are_lost: list[Tensor]) -> list[Any]:
    """Terms that restore the gradient where the probability of the true class has rounded to 0.

    The log has no gradient at such a cell. Each term has the value 0 and the missing gradient, which is computed from
    the logits. `are_lost` marks those cells for `log(p)`, and in the binary form also for `log(1 - p)`.
    """
    is_lost = reduce(operator.or_, are_lost)
    if not backend.is_traced(is_lost) and not backend.sum(backend.cast(is_lost, "int32"), range(len(is_lost.shape))):
        return [0.0] * len(are_lost)
    found = loss_maths(backend).logs_from_logits(prediction, axis)
    backend.require_all(
        ~is_lost if found is None else ~is_lost | found[2],
        "the probability of a true class has been rounded to 0, so that target would give no gradient. "
        "Have the model return logits, and pass from_logits=True. To leave such targets untrained, clip the "
        "probabilities to between 1e-7 and 1 - 1e-7 in an op.",
    )
    if found is None:
        return [0.0] * len(are_lost)
    return [zero_outside(own, logs - backend.stop_gradient(logs)) for own, logs in zip(are_lost, found, strict=False)]
