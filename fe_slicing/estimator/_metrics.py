"""Metric traces. Each reports its value over all datasets as `name`, and for each dataset as `name|ds_id`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._training import Ranks
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.estimator._limits import finite
from fe_slicing.estimator._trace import Data, Trace
from fe_slicing.network._losses import (
    along_channels,
    as_masks,
    channel_axis_of,
    dice,
    is_no_probability,
    is_share,
    matched,
    probabilities,
    without_ignored,
    zero_outside,
)
from fe_slicing.network._network import has_channels_first

_SLACK = 0.02  # Smoothed labels in 16 bits add up to 1 only roughly.


class Means:
    """A total and a weight for each name, overall and by dataset, divided once at the end."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, ds_id: str, total: float, weight: float) -> None:
        for key in (name, f"{name}|{ds_id}") if ds_id and "|" not in name else (name,):
            self._sums[key][0] += float(total)
            self._sums[key][1] += float(weight)

    def pooled(self, ranks: Ranks) -> "Means":
        """The totals and weights, summed over all ranks."""
        pooled = Means()
        for name, sums in (item for own in ranks.gather(dict(self._sums)) for item in own.items()):
            pooled.add(name, "", *sums)
        return pooled

    def has_nan(self) -> bool:
        """Whether any total is NaN. `results` cannot tell, since it also gives NaN for a name whose weight is 0."""
        return any(np.isnan(total) for total, _ in self._sums.values())

    def results(self) -> dict[str, float]:
        return {key: total / weight if weight else float("nan") for key, (total, weight) in self._sums.items()}


class _Metric(Trace):
    _pools_itself = True
    _has_met_nan = False

    def __init__(
        self, true_key: str, pred_key: str, outputs: list[str], mode: Filter, ds_id: Filter, channel_axis: int | None
    ) -> None:
        super().__init__((true_key, pred_key), outputs, mode, ds_id)
        self._channel_axis = None if channel_axis is None else integer(channel_axis, "channel_axis")
        self._means = Means()
        self._scores = list(outputs)  # The outputs for which higher is better. A subclass may add others.

    def on_epoch_begin(self, data: Data) -> None:
        self._means = Means()

    def on_batch_end(self, data: Data) -> None:
        truth, prediction = (data[key] for key in self.inputs)
        if self.system._is_idle:
            return
        fuller = truth if len(shape_of(truth)) > len(shape_of(prediction)) else prediction
        with blaming(f"{type(self).__name__} of {self.inputs}"):
            axis = channel_axis_of(self._channel_axis, fuller, has_channels_first(self.system.network, self.inputs[1]))
            truth, prediction = to_number(truth), to_number(prediction)
            has_diverged = np.isnan(self._counted(truth, prediction, axis)).any()
            for name, (total, weight) in self._measure(truth, prediction, axis).items():
                self._means.add(name, self.system.ds_id, np.nan if has_diverged else total, weight)

    def _counted(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> np.ndarray:
        """The prediction, with 0 in any cells that do not count."""
        return prediction

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        raise NotImplementedError

    def on_epoch_end(self, data: Data) -> None:
        means = self._means.pooled(self.system._ranks)
        self._has_met_nan = self._has_met_nan or means.has_nan()
        for key, value in means.results().items():
            data.write_with_log(key, value)


class Accuracy(_Metric):
    """The share of targets whose class is predicted correctly. A NaN in the prediction makes it NaN.

    Args:
        true_key: Class numbers, or a one-hot truth, where a target of all zeros is padding and does not count.
        pred_key: A score for each class; a single score, for two classes; or integer class numbers. Integers of the
            truth's shape are read as class numbers, unless `from_logits` is set or `channel_axis` names an axis longer
            than 1.
        mode: The modes in which it is on.
        ds_id: The datasets whose batches it sees.
        from_logits: The prediction holds logits. A single score then has its threshold at 0 instead of 0.5.
        output_name: The key that it writes.
        channel_axis: The axis of the classes. By default it follows the model, as for CrossEntropy.

    Example:
        >>> data = fs.NumpyDataset({"y": np.array([0, 0]), "p": np.eye(2)})
        >>> pipeline = fs.Pipeline(test_data=data, batch_size=2)
        >>> estimator = fs.Estimator(pipeline, fs.Network([]), 1, traces=fs.Accuracy("y", "p"), log_steps=None)
        >>> estimator.test("run").history["test"]["accuracy"]
        {0: 0.5}
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Filter = ("eval", "test"),
        ds_id: Filter = None,
        from_logits: bool = False,
        output_name: str = "accuracy",
        *,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(true_key, pred_key, [output_name], mode, ds_id, channel_axis)
        self._from_logits = bool(from_logits)
        self._lines = np.zeros(3, int)

    def on_epoch_begin(self, data: Data) -> None:
        super().on_epoch_begin(data)
        self._lines = np.zeros(3, int)

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        """Only shapes, dtypes and arguments decide what the arrays mean. Values could mislead from batch to batch."""
        may_be_classes = prediction.dtype.kind in "biu" and not self._from_logits
        has_class_axis = prediction.ndim > max(1, axis) and prediction.shape[axis] > 1
        is_alike = has_class_axis and truth.shape == prediction.shape
        counted = None
        if may_be_classes and truth.size > prediction.size and truth.ndim > 1:
            truth, counted = _classes(truth, axis)
        elif may_be_classes and truth.size == prediction.size and not (is_alike and self._channel_axis is not None):
            if is_alike:
                self._note_lines(truth, axis)
        elif has_class_axis:
            truth, counted = _classes(truth, axis) if is_alike else (truth, None)
            prediction = prediction.argmax(axis)
        else:
            prediction = self._decided(matched(truth, prediction), prediction)
        is_right = matched(truth, prediction) == prediction
        is_right = is_right if counted is None else is_right[matched(counted, prediction)]
        return {self.outputs[0]: (is_right.sum(), is_right.size)}

    def _note_lines(self, truth: np.ndarray, axis: int) -> None:
        """Count the truth's vectors along the class axis that are all zeros, that add up to 1, and that do neither.

        `on_epoch_end` uses the counts to refuse a one-hot truth that was read as class numbers.
        """
        is_empty = ~truth.any(axis)
        is_one = is_share(truth).all(axis) & np.isclose(truth.sum(axis), 1, atol=_SLACK)
        self._lines += is_empty.sum(), is_one.sum(), (~is_empty & ~is_one).sum()

    def on_epoch_end(self, data: Data) -> None:
        empty, one_hot, other = np.sum(self.system._ranks.gather(self._lines), 0)
        if one_hot > empty and not other:
            raise SlicingError(
                f"Accuracy of {self.inputs}: the prediction is of integers, and the truth looks one-hot, so both could "
                "hold either a value for each class or class numbers. For the first, give channel_axis. For the "
                "second, give the prediction a channel axis of length 1."
            )
        super().on_epoch_end(data)

    def _decided(self, truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if not self._from_logits and ((scores < 0) | (scores > 1)).any():
            raise SlicingError(
                "the prediction lies outside 0 to 1, so it holds no probabilities. Pass from_logits=True."
            )
        if not np.isin(truth, (0, 1)).all():
            raise SlicingError(
                "one score tells two classes apart, but the truth is not all 0 or 1. Correct the truth, or give "
                "integer class numbers without from_logits."
            )
        return scores > (0.0 if self._from_logits else 0.5)


def _classes(truth: np.ndarray, axis: int) -> tuple[np.ndarray, Any]:
    """The class numbers of a one-hot truth, and a mask that is False for targets of all zeros."""
    has_class = truth.any(axis)
    if not (is_share(truth).all() and np.isclose(truth.sum(axis)[has_class], 1, atol=_SLACK).all()):
        raise SlicingError(
            f"the truth of shape {truth.shape} is not one-hot on axis {axis}. If that is no axis of classes, give "
            "channel_axis, or give the prediction a channel axis of length 1."
        )
    return truth.argmax(axis), has_class


class Dice(_Metric):
    """The mean Dice score over samples and channels. A channel that is empty in both masks is left out.

    A NaN in the prediction makes it NaN.

    Args:
        true_key: A mask for each channel; or class numbers, with one channel or none. Class 0 counts like any other.
        pred_key: The predicted scores, with a channel axis.
        threshold: A cell whose score is above this is in the predicted mask. The default is 0.5, for scores that are
            probabilities. If the truth has class numbers, the default is to predict the class that scores highest.
        channel_mapping: Names by channel index. Each named channel is also reported, as `Dice_name`.
        mode: The modes in which it is on.
        ds_id: The datasets whose batches it sees.
        output_name: The key that it writes.
        channel_axis: By default it follows the model, as for CrossEntropy.
        from_logits: The prediction holds logits: of a softmax if the truth has class numbers, and else of a sigmoid.
            `threshold` is then a probability.
        ignore_index: Cells where the truth has this value do not count.

    Example:
        >>> data = fs.NumpyDataset({"y": np.array([[[1], [1], [0]]]), "p": np.array([[[0.9], [0.2], [0.7]]])})
        >>> pipeline = fs.Pipeline(test_data=data, batch_size=1)
        >>> estimator = fs.Estimator(pipeline, fs.Network([]), 1, traces=fs.Dice("y", "p"), log_steps=None)
        >>> estimator.test("run").history["test"]["Dice"]
        {0: 0.5}
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        threshold: float | None = None,
        *,
        channel_mapping: Mapping[int, str] | None = None,
        mode: Filter = ("eval", "test"),
        ds_id: Filter = None,
        output_name: str = "Dice",
        channel_axis: int | None = None,
        from_logits: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        self._ignore_index = None if ignore_index is None else integer(ignore_index, "ignore_index")
        channels = {integer(n, "A channel", 0): f"{output_name}_{name}" for n, name in (channel_mapping or {}).items()}
        super().__init__(true_key, pred_key, [output_name, *channels.values()], mode, ds_id, channel_axis)
        self._threshold = None if threshold is None else finite(threshold, "threshold")
        self._channels, self._from_logits = channels, bool(from_logits)
        if from_logits and threshold is not None and not 0 < threshold < 1:
            raise SlicingError(f"with from_logits, threshold is a probability, but got {threshold}. Leave it out.")

    def _counted(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> np.ndarray:
        return zero_outside(without_ignored(truth, prediction, axis, self._ignore_index)[1], prediction)

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        truth, is_labelled = without_ignored(truth, prediction, axis, self._ignore_index)
        prediction = zero_outside(is_labelled, prediction)
        is_labels = prediction.dtype.kind in "iu" and truth.size == prediction.size and not self._from_logits
        if is_labels and not is_share(truth.max(initial=0)) and prediction.max(initial=0) > 1:
            raise SlicingError(
                "the prediction and the truth both seem to hold class numbers. Give the prediction as scores, or as a "
                "mask, with a channel for each class. If they are masks, scale the truth to 0 and 1."
            )
        truth, has_numbers = as_masks(truth, prediction, axis)
        if has_numbers and self._threshold is None:
            prediction = np.expand_dims(prediction.argmax(axis), axis) == along_channels(
                np.arange(truth.shape[axis]), truth, axis, "int64"
            )
        elif self._from_logits:
            prediction = probabilities(prediction.astype("float32"), axis if has_numbers else None)
        elif self._threshold is None and not _suits_a_half(prediction):
            raise SlicingError(
                "the prediction lies outside 0 to 1, so it holds no probabilities. For logits, pass from_logits=True. "
                "For other scores, give threshold."
            )
        is_inside = prediction > (0.5 if self._threshold is None else self._threshold)
        with np.errstate(invalid="ignore"):
            found, wanted = (zero_outside(is_labelled, own.astype("float64")) for own in (is_inside, truth))
            scores = dice(found, wanted, axis, soft=False, epsilon=0)
        if self._channels and max(self._channels) >= scores.shape[1]:
            raise SlicingError(f"channel_mapping names channel {max(self._channels)}, but there are {scores.shape[1]}.")
        groups = {self.outputs[0]: scores, **{name: scores[:, channel] for channel, name in self._channels.items()}}
        return {name: (np.nansum(group), np.isfinite(group).sum()) for name, group in groups.items()}


def _suits_a_half(prediction: np.ndarray) -> bool:
    """Whether a threshold of 0.5 makes sense: for probabilities, or a mask of 0 and one other value, such as 255."""
    if prediction.dtype.kind == "b" or not is_no_probability(prediction).any():
        return True
    highest = prediction.max()
    return bool(highest > 1 and ((prediction == 0) | (prediction == highest)).all())
