"""Run any model on data that is too big for it, in any framework: cut, run, put back together.

The names exported here are the public interface. Everything else is internal.
"""

from fe_slicing.backend import (
    Backend,
    concat,
    expand_dims,
    get_shape,
    mean,
    reduce_mean,
    register_backend,
    squeeze,
    to_number,
    to_tensor,
    zeros_like,
)
from fe_slicing.config._schedules import EpochScheduler, RepeatScheduler
from fe_slicing.config._traceable import from_config, traceable
from fe_slicing.engine._sliced import Sliced, sliced
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.network._build import build
from fe_slicing.network._losses import CrossEntropy, DiceLoss, MeanSquaredError
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._network import Network
from fe_slicing.network._ops import Delete, LambdaOp, NumpyOp, TensorOp
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.slicer._axis import AxisSlicer
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._by_hand import forward_slicers, reverse_slicers, sanity_assert_slicers
from fe_slicing.slicer._concat import ConcatSlicer
from fe_slicing.slicer._flip import FlipSlicer
from fe_slicing.slicer._halo import HaloSlicer
from fe_slicing.slicer._nested import NestedSlicer
from fe_slicing.slicer._sliding import SlidingSlicer
from fe_slicing.slicer._unslicers import (
    ConcatUnslicer,
    MaxUnslicer,
    MeanUnslicer,
    MinUnslicer,
    StackUnslicer,
    SumUnslicer,
)

__all__ = [
    "AxisSlicer",
    "Backend",
    "ConcatSlicer",
    "ConcatUnslicer",
    "CrossEntropy",
    "Delete",
    "DiceLoss",
    "EpochScheduler",
    "FlipSlicer",
    "HaloSlicer",
    "LambdaOp",
    "MaxUnslicer",
    "MeanSquaredError",
    "MeanUnslicer",
    "MergeContext",
    "Merger",
    "MinUnslicer",
    "ModelOp",
    "NestedSlicer",
    "Network",
    "NumpyOp",
    "Plan",
    "PlanContext",
    "RepeatScheduler",
    "Sliced",
    "Slicer",
    "SlicingError",
    "SlidingSlicer",
    "StackUnslicer",
    "SumUnslicer",
    "TensorOp",
    "UpdateOp",
    "build",
    "concat",
    "expand_dims",
    "forward_slicers",
    "from_config",
    "get_shape",
    "mean",
    "reduce_mean",
    "register_backend",
    "reverse_slicers",
    "sanity_assert_slicers",
    "sliced",
    "squeeze",
    "to_number",
    "to_tensor",
    "traceable",
    "zeros_like",
]
