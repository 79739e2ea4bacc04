"""Traces that measure: over all datasets as `name`, and for each as `name|ds_id`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, blame
from fe_slicing.estimator._trace import Data, Trace
from fe_slicing.network._losses import channel_axis_of, dice, matched


class Means:
    """A total and a weight for each name, overall and by dataset, divided once at the end."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, ds_id: str, total: float, weight: float) -> None:
        for key in (name, f"{name}|{ds_id}") if ds_id and "|" not in name else (name,):
            self._sums[key][0] += float(total)
            self._sums[key][1] += float(weight)

    def results(self) -> dict[str, float]:
        return {key: total / weight if weight else float("nan") for key, (total, weight) in self._sums.items()}


class _Metric(Trace):
    def __init__(
        self, true_key: str, pred_key: str, outputs: list[str], mode: Filter, ds_id: Filter, channel_axis: int | None
    ) -> None:
        super().__init__((true_key, pred_key), outputs, mode, ds_id)
        self._channel_axis = None if channel_axis is None else integer(channel_axis, "channel_axis")
        self._means = Means()

    def on_epoch_begin(self, data: Data) -> None:
        self._means = Means()

    def on_batch_end(self, data: Data) -> None:
        truth, prediction = (data[key] for key in self.inputs)
        backend = self.system.network._place().backend
        fuller = truth if len(shape_of(truth)) > len(shape_of(prediction)) else prediction
        try:
            if self._channel_axis is None and backend is not None:  # `pops` may have turned it into NumPy.
                axis = min(1, len(fuller.shape) - 1) if backend._channels_first else len(fuller.shape) - 1
            else:
                axis = channel_axis_of(self._channel_axis, fuller)
            truth, prediction = to_number(truth), to_number(prediction)
            has_diverged = np.isnan(prediction).any()
            for name, (total, weight) in self._measure(truth, prediction, axis).items():
                self._means.add(name, self.system.ds_id, np.nan if has_diverged else total, weight)
        except SlicingError as error:
            blame(error, f"{type(self).__name__} of {self.inputs}")
            raise

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        raise NotImplementedError

    def on_epoch_end(self, data: Data) -> None:
        for key, value in self._means.results().items():
            data.write_with_log(key, value)


class Accuracy(_Metric):
    """The share of targets whose class is predicted correctly. A NaN in the prediction makes it NaN.

    Args:
        true_key: Class numbers, or a one-hot truth.
        pred_key: A score for each class; one score for two classes; or integer class numbers.
        mode: The modes in which it is on.
        ds_id: The datasets whose batches it sees.
        from_logits: Whether a single score is a logit, to be split at 0 instead of 0.5.
        output_name: The key that it writes.
        channel_axis: The axis of the classes; by default 1 with torch, and -1 otherwise.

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

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        is_whole = prediction.dtype.kind in "biu"
        if is_whole and truth.size > prediction.size and _is_one_hot(truth, axis):
            truth = truth.argmax(axis)
        elif prediction.ndim > max(1, axis) and prediction.shape[axis] > 1:
            if not is_whole or self._are_scores(truth, prediction, axis):
                truth = truth.argmax(axis) if truth.shape == prediction.shape else truth
                prediction = prediction.argmax(axis)
        elif not is_whole or self._from_logits:
            prediction = self._decided(matched(truth, prediction), prediction)
        return {self.outputs[0]: ((matched(truth, prediction) == prediction).sum(), prediction.size)}

    def _are_scores(self, truth: np.ndarray, integers: np.ndarray, axis: int) -> bool:
        """Whether they are a score for each class, and not a map of class numbers."""
        if truth.shape != integers.shape:
            return truth.size != integers.size
        if not _is_one_hot(truth, axis):
            return bool((truth % 1).any())
        if self._channel_axis is None:
            raise SlicingError(
                f"the prediction is of integers, and the truth is one-hot on axis {axis}, so both could hold either "
                "a value for each class or class numbers. For the first, give channel_axis. For the second, give the "
                "prediction a channel axis of length 1."
            )
        return True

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


def _is_one_hot(truth: np.ndarray, axis: int) -> bool:
    return truth.ndim > max(1, axis) and bool(np.isin(truth, (0, 1)).all() and (truth.sum(axis) == 1).all())


class Dice(_Metric):
    """The mean Dice score over samples and channels. Where both masks are empty, there is none to count.

    A NaN in the prediction makes it NaN.

    Args:
        true_key: The true masks, with a channel axis.
        pred_key: The predicted scores, in the same shape.
        threshold: A score above this counts as inside.
        channel_mapping: Names by channel index. Each named channel is also reported, as `Dice_name`.
        mode: The modes in which it is on.
        ds_id: The datasets whose batches it sees.
        output_name: The key that it writes.
        channel_axis: By default 1 with torch, and -1 otherwise.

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
        threshold: float = 0.5,
        *,
        channel_mapping: Mapping[int, str] | None = None,
        mode: Filter = ("eval", "test"),
        ds_id: Filter = None,
        output_name: str = "Dice",
        channel_axis: int | None = None,
    ) -> None:
        channels = {integer(n, "A channel", 0): f"{output_name}_{name}" for n, name in (channel_mapping or {}).items()}
        super().__init__(true_key, pred_key, [output_name, *channels.values()], mode, ds_id, channel_axis)
        self._threshold, self._channels = float(threshold), channels

    def _measure(self, truth: np.ndarray, prediction: np.ndarray, axis: int) -> dict[str, tuple[Any, Any]]:
        truth = matched(truth, prediction)
        if truth.size and not 0 <= truth.min() <= truth.max() <= 1:
            raise SlicingError("the truth lies outside 0 to 1. Give one mask for each class, not class numbers.")
        with np.errstate(invalid="ignore"):
            scores = dice((prediction > self._threshold) * 1.0, truth.astype("float64"), axis, soft=False, epsilon=0)
        if self._channels and max(self._channels) >= scores.shape[1]:
            raise SlicingError(f"channel_mapping names channel {max(self._channels)}, but there are {scores.shape[1]}.")
        groups = {self.outputs[0]: scores, **{name: scores[:, channel] for channel, name in self._channels.items()}}
        return {name: (np.nansum(group), np.isfinite(group).sum()) for name, group in groups.items()}
