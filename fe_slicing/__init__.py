"""Run any model on data that is too big for it, in any framework: cut, run, put back together.

The names exported here are the public interface. Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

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
from fe_slicing.engine._by_hand import forward_slicers, reverse_slicers, sanity_assert_slicers
from fe_slicing.engine._inferer import Inferer
from fe_slicing.engine._sliced import Sliced, sliced
from fe_slicing.errors import QueueClosed, SlicingError, SlicingWarning
from fe_slicing.geometry._piece import Piece
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._concat import AxisSlicer, ConcatSlicer
from fe_slicing.slicer._flip import FlipSlicer
from fe_slicing.slicer._halo import HaloSlicer
from fe_slicing.slicer._nested import ChainSlicer, MaskedSlicer, NestedSlicer
from fe_slicing.slicer._sliding import SlidingSlicer
from fe_slicing.slicer._sources import SourceUnslicer
from fe_slicing.slicer._unslicers import (
    ConcatUnslicer,
    DropUnslicer,
    MaxUnslicer,
    MeanUnslicer,
    MinUnslicer,
    StackUnslicer,
    SumUnslicer,
)
from fe_slicing.wrappers._base import ResultAxis, Wrapper
from fe_slicing.wrappers._registry import register_wrapper

if TYPE_CHECKING:
    from fe_slicing.batching._queue import BatchQueue
    from fe_slicing.batching._shuffle import shuffle_batch
    from fe_slicing.batching._spec import Spec, spec_of
    from fe_slicing.batching._streams import batch, unbatch
    from fe_slicing.estimator._csv import CSVLogger
    from fe_slicing.estimator._dataset import NumpyDataset
    from fe_slicing.estimator._estimator import Estimator
    from fe_slicing.estimator._metrics import Accuracy, Dice
    from fe_slicing.estimator._pipeline import Pipeline
    from fe_slicing.estimator._rates import LRScheduler, cosine_decay
    from fe_slicing.estimator._restore import RestoreWizard
    from fe_slicing.estimator._saving import ModelSaver, load_model, save_model
    from fe_slicing.estimator._steering import BestModelSaver, EarlyStopping
    from fe_slicing.estimator._tensorboard import TensorBoard
    from fe_slicing.estimator._trace import Trace
    from fe_slicing.estimator._traceability import Traceability
    from fe_slicing.layers._layerwise import layerwise
    from fe_slicing.network._build import build
    from fe_slicing.network._cross_entropy import CrossEntropy
    from fe_slicing.network._losses import DiceLoss, MeanSquaredError
    from fe_slicing.network._model_op import ModelOp
    from fe_slicing.network._network import Network
    from fe_slicing.network._ops import Delete, LambdaOp, NumpyOp, TensorOp
    from fe_slicing.network._update_op import UpdateOp
    from fe_slicing.plot import plot_plan
    from fe_slicing.slicer._objects import BoxUnslicer, InstanceUnslicer, PointUnslicer
    from fe_slicing.slicer._patch import PatchSlicer
    from fe_slicing.store._resampled import resampled
    from fe_slicing.testing import check_slicer

# What `sliced` does not need is loaded on first use, which keeps the import quick.
_ON_FIRST_USE = {
    "batching._queue": ("BatchQueue",),
    "batching._shuffle": ("shuffle_batch",),
    "batching._spec": ("Spec", "spec_of"),
    "batching._streams": ("batch", "unbatch"),
    "estimator._csv": ("CSVLogger",),
    "estimator._dataset": ("NumpyDataset",),
    "estimator._estimator": ("Estimator",),
    "estimator._metrics": ("Accuracy", "Dice"),
    "estimator._pipeline": ("Pipeline",),
    "estimator._rates": ("LRScheduler", "cosine_decay"),
    "estimator._restore": ("RestoreWizard",),
    "estimator._saving": ("ModelSaver", "load_model", "save_model"),
    "estimator._steering": ("BestModelSaver", "EarlyStopping"),
    "estimator._tensorboard": ("TensorBoard",),
    "estimator._trace": ("Trace",),
    "estimator._traceability": ("Traceability",),
    "layers._layerwise": ("layerwise",),
    "network._build": ("build",),
    "network._cross_entropy": ("CrossEntropy",),
    "network._losses": ("DiceLoss", "MeanSquaredError"),
    "network._model_op": ("ModelOp",),
    "network._network": ("Network",),
    "network._ops": ("Delete", "LambdaOp", "NumpyOp", "TensorOp"),
    "network._update_op": ("UpdateOp",),
    "plot": ("plot_plan",),
    "slicer._objects": ("BoxUnslicer", "InstanceUnslicer", "PointUnslicer"),
    "slicer._patch": ("PatchSlicer",),
    "store._resampled": ("resampled",),
    "testing": ("check_slicer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"fe_slicing.{module}"), name))
    raise AttributeError(f"module 'fe_slicing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "Accuracy",
    "AxisSlicer",
    "Backend",
    "BatchQueue",
    "BestModelSaver",
    "BoxUnslicer",
    "CSVLogger",
    "ChainSlicer",
    "ConcatSlicer",
    "ConcatUnslicer",
    "CrossEntropy",
    "Delete",
    "Dice",
    "DiceLoss",
    "DropUnslicer",
    "EarlyStopping",
    "EpochScheduler",
    "Estimator",
    "FlipSlicer",
    "HaloSlicer",
    "Inferer",
    "InstanceUnslicer",
    "LRScheduler",
    "LambdaOp",
    "MaskedSlicer",
    "MaxUnslicer",
    "MeanSquaredError",
    "MeanUnslicer",
    "MergeContext",
    "Merger",
    "MinUnslicer",
    "ModelOp",
    "ModelSaver",
    "NestedSlicer",
    "Network",
    "NumpyDataset",
    "NumpyOp",
    "PatchSlicer",
    "Piece",
    "Pipeline",
    "Plan",
    "PlanContext",
    "PointUnslicer",
    "QueueClosed",
    "RepeatScheduler",
    "RestoreWizard",
    "ResultAxis",
    "Sliced",
    "Slicer",
    "SlicingError",
    "SlicingWarning",
    "SlidingSlicer",
    "SourceUnslicer",
    "Spec",
    "StackUnslicer",
    "SumUnslicer",
    "TensorBoard",
    "TensorOp",
    "Trace",
    "Traceability",
    "UpdateOp",
    "Wrapper",
    "batch",
    "build",
    "check_slicer",
    "concat",
    "cosine_decay",
    "expand_dims",
    "forward_slicers",
    "from_config",
    "get_shape",
    "layerwise",
    "load_model",
    "mean",
    "plot_plan",
    "reduce_mean",
    "register_backend",
    "register_wrapper",
    "resampled",
    "reverse_slicers",
    "sanity_assert_slicers",
    "save_model",
    "shuffle_batch",
    "sliced",
    "spec_of",
    "squeeze",
    "to_number",
    "to_tensor",
    "traceable",
    "unbatch",
    "zeros_like",
]
