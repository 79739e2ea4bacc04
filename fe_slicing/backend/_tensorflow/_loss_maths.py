"""The losses' functions in TensorFlow."""

import tensorflow as tf

from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._loss_maths import LossMaths


class Maths(LossMaths):
    def log(self, x: Tensor) -> Tensor:
        return tf.math.log(x)

    def softplus(self, x: Tensor) -> Tensor:
        return tf.math.softplus(x)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return tf.nn.log_softmax(x, axis)

    def logs_from_logits(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor] | None:
        logits = keras_layers.logits_of(probabilities)
        if logits is None and tf.is_symbolic_tensor(probabilities) and probabilities.op.type in ("Softmax", "Sigmoid"):
            logits = probabilities.op.inputs[0]
        if logits is None or logits.shape != probabilities.shape:
            return None
        logits = tf.cast(logits, probabilities.dtype)
        logs = -self.softplus(-logits) if axis is None else self.log_softmax(logits, axis)
        # Keras stores a sigmoid's and a softmax's logits under one name, so check that these give the probabilities.
        return logs, logs - logits, tf.abs(tf.exp(logs) - probabilities) < 1e-2
