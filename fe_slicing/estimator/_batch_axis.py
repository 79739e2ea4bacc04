"""Refusing to score a single sample as if it were a batch, which would take its channels for samples."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._metrics import Accuracy, Dice
from fe_slicing.network._cross_entropy import CrossEntropy
from fe_slicing.network._losses import DiceLoss, Loss
from fe_slicing.network._network import Network, has_channels_first


def refuse_missing_batch_axis(network: Network, parts: Iterable[Any], sample: Mapping[str, Any]) -> None:
    """Raise if a loss or metric would take a sample's first axis for the batch axis.

    Call it when the Pipeline has no `batch_size`. `parts` are the ops and traces that are on.
    """
    for part in parts:
        if not isinstance(part, CrossEntropy | Accuracy | DiceLoss | Dice):
            continue
        is_loss = isinstance(part, Loss)
        if (part.channel_axis if isinstance(part, Loss) else part._channel_axis) is not None:
            continue
        truth = sample.get(part.inputs[1 if is_loss else 0])
        channels_first = bool(has_channels_first(network, part.inputs[0 if is_loss else 1]))
        if isinstance(part, DiceLoss | Dice) or _may_misread_classes(sample, truth, channels_first):
            raise SlicingError(
                f"{type(part).__name__} of {part.inputs} takes axis 0 for the batch, but a Pipeline without batch_size "
                "adds no such axis. Give it batch_size=1. If each sample is a batch already, give "
                f"{type(part).__name__} its channel_axis."
            )


def _may_misread_classes(sample: Mapping[str, Any], truth: Any, channels_first: bool) -> bool:
    if truth is None:  # An op computes the truth, so its shape is not known yet.
        return channels_first
    shape = shape_of(truth)
    if math.prod(shape) == 1:  # With a single target, a misread prediction fails the shape check anyway.
        return False
    if len(shape) > 1:
        return channels_first
    # A vector of n labels is a batch if every input has n rows. Otherwise it may be the one-hot label of one sample.
    tables = [shape_of(leaf) for leaf in nest.leaves(dict(sample)) if is_array(leaf) and len(shape_of(leaf)) > 1]
    return not tables or any(own[0] != shape[0] for own in tables)
