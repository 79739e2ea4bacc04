"""Everything that is specific to a framework. The names exported here work on tensors of any of them."""

from fe_slicing.backend._base import Backend
from fe_slicing.backend._functions import (
    concat,
    expand_dims,
    get_shape,
    reduce_mean,
    squeeze,
    to_number,
    to_tensor,
    zeros_like,
)
from fe_slicing.backend._registry import register_backend

mean = reduce_mean

__all__ = [
    "Backend",
    "concat",
    "expand_dims",
    "get_shape",
    "mean",
    "reduce_mean",
    "register_backend",
    "squeeze",
    "to_number",
    "to_tensor",
    "zeros_like",
]
