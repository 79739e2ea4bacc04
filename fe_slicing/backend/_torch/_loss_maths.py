"""The losses' functions in torch."""

import torch

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._loss_maths import LossMaths


class Maths(LossMaths):
    channels_first = True

    def softplus(self, x: Tensor) -> Tensor:
        return torch.logaddexp(x, torch.zeros_like(x))

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return torch.log_softmax(x, axis)
