"""CrossEntropy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._functions import squeeze
from fe_slicing.backend._loss_maths import loss_maths
from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import choice, integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, settled, warn
from fe_slicing.network._losses import (
    Loss,
    along_channels,
    check_probabilities,
    check_shares,
    is_share,
    matched,
    weight_table,
    weight_vector,
)
from fe_slicing.network._ops import Names

_TINY = 1e-7  # The loss counts a smaller probability as this one.
_TINIEST = 1e-30  # Down to here its gradient is true, and still finite under a loss scale.
_SLACK = 0.05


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
            Probabilities must then sum to 1 over the classes.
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
        self.class_weights = weight_table(class_weights, "class_weights")
        self.ignore_index = None if ignore_index is None else integer(ignore_index, "ignore_index")

    def _compute(
        self, backend: Backend, prediction: Tensor, truth: Tensor, axis: int, is_trained: bool
    ) -> tuple[Tensor, Any]:
        shape = shape_of(prediction)
        form = self.form or (
            "binary" if len(shape) < 2 or shape[axis] == 1 else "categorical" if shape_of(truth) == shape else "sparse"
        )
        if not self.from_logits:
            check_probabilities(prediction, "Pass from_logits=True.")
        if form == "binary":
            truth = backend.cast(matched(truth, prediction), backend.dtype(prediction))
            return self._binary(backend, prediction, truth, is_trained)
        if self.form is None and not self.from_logits:
            total = backend.sum(prediction, [axis])
            backend.require_all(
                ~((abs(total - 1) > _SLACK) & (total > _SLACK)),  # Cells that were skipped or padded hold nothing.
                f"the prediction does not sum to 1 on axis {axis}, so it holds no probabilities of classes that rule "
                "each other out. For a sigmoid on each channel, pass form='binary'. For classes on another axis, give "
                "channel_axis.",
            )
        logs = (
            loss_maths(backend).log_softmax(prediction, axis) if self.from_logits else _clipped_log(backend, prediction)
        )
        if self.class_weights:
            logs = logs * along_channels(
                weight_vector(self.class_weights, shape[axis], "class_weights"), logs, axis, backend.dtype(logs)
            )
        result, is_target = (self._sparse if form == "sparse" else self._categorical)(backend, logs, truth, axis)
        if is_trained and not self.from_logits:
            self._warn_if_lost(backend, is_target & (prediction < _TINIEST))
        return result

    def _warn_if_lost(self, backend: Backend, is_lost: Tensor) -> None:
        message = (
            f"{type(self).__name__} of {self.inputs}: the probability of a true class has been rounded to 0, so that "
            "target, the most wrong, gives no gradient. Have the model return logits, and pass from_logits=True."
        )
        if "lost" not in settled(self):
            loss_maths(backend).if_any(is_lost, lambda: warn(self, "lost", message))

    def _binary(self, backend: Backend, prediction: Tensor, truth: Tensor, is_trained: bool) -> tuple[Tensor, Any]:
        valid = None if self.ignore_index is None else truth != self.ignore_index
        truth = truth if valid is None else backend.where(valid, truth, backend.xp.zeros_like(truth))
        backend.require_all(
            is_share(truth),
            "a binary truth must lie between 0 and 1. Rescale it, or give ignore_index.",
        )
        if self.from_logits:
            if_one, if_zero = map(loss_maths(backend).softplus, (-prediction, prediction))
        else:
            if_one, if_zero = -_clipped_log(backend, prediction), -_clipped_log(backend, 1 - prediction)
            if is_trained:
                is_lost = ((truth > 0.5) & (prediction < _TINIEST)) | ((truth < 0.5) & (prediction >= 1))
                self._warn_if_lost(backend, is_lost if valid is None else is_lost & valid)
        zero_weight, one_weight = map(float, weight_vector(self.class_weights or {}, 2, "class_weights"))
        return self._mean(backend, one_weight * truth * if_one + zero_weight * (1 - truth) * if_zero, valid)

    def _categorical(
        self, backend: Backend, logs: Tensor, truth: Tensor, axis: int
    ) -> tuple[tuple[Tensor, Any], Tensor]:
        """The loss with its denominator, and where the true classes are."""
        if self.ignore_index is not None:
            raise SlicingError(
                "ignore_index needs class numbers, but the truth has a value for each class. Pass sparse labels."
            )
        truth = backend.cast(matched(truth, logs), backend.dtype(logs))
        check_shares(truth)
        terms = -backend.sum(backend.where(truth != 0, logs, backend.xp.zeros_like(logs)) * truth, [axis])
        return self._mean(backend, terms), truth > 0.5

    def _sparse(self, backend: Backend, logs: Tensor, truth: Tensor, axis: int) -> tuple[tuple[Tensor, Any], Tensor]:
        dtype = backend.supported_dtype("int64" if dtypes.is_exact(backend.dtype(truth)) else backend.dtype(logs))
        labels = backend.cast(matched(truth, logs, axis), dtype)
        classes = shape_of(logs)[axis]
        chosen = labels == along_channels(np.arange(classes), logs, axis, dtype)
        is_known = backend.sum(backend.cast(chosen, "int32"), [axis]) > 0
        valid = None if self.ignore_index is None else squeeze(labels, axis) != self.ignore_index
        backend.require_all(
            is_known if valid is None else is_known | ~valid,
            f"a label is not one of the classes 0 to {classes - 1}. Correct it, or give it as ignore_index.",
        )
        terms = -backend.sum(backend.where(chosen, logs, backend.xp.zeros_like(logs)), [axis])
        return self._mean(backend, terms, valid), chosen if valid is None else chosen & (labels != self.ignore_index)


def _clipped_log(backend: Backend, x: Tensor) -> Tensor:
    """The value is clipped but not the gradient, or the targets that are most wrong would never be corrected."""
    log = loss_maths(backend).log
    true, clipped = (log(backend.maximum(x, backend.xp.zeros_like(x) + low)) for low in (_TINIEST, _TINY))
    return backend.stop_gradient(clipped) + (true - backend.stop_gradient(true))
