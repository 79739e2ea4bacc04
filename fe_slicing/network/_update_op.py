"""UpdateOp."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fe_slicing.backend._functions import reduce_mean
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import never_rewritten, trainer_of
from fe_slicing.backend._training import Accumulator, Gradients, Trainer
from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.network._build import packed_build, select_optimizer, unpack_build
from fe_slicing.network._ops import State, TensorOp, names
from fe_slicing.slicer._options import number

BATCH = "batch"
Periods = Mapping["UpdateOp", int | str]  # For each op that is on, after how many pieces it steps, or BATCH.


class UpdateOp(TensorOp):
    """Steps a model's optimizer on the gradient of a loss.

    With slicers, the pieces' gradients are merged as a weighted mean. A piece's weight is the value of the `weight`
    key. Without `weight`, it is the piece's number of valid targets for a built-in loss, and its unpadded size for any
    other loss. The first batch then checks that this mean is the gradient of the pieces taken together, and refuses
    the loss if it is not.

    Args:
        model: What `build` returned.
        loss_name: The key of the loss. A loss that is not a scalar is averaged.
        gradients: A key that holds ready-made gradients, one for each trainable weight, to use instead.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        merge_grad: "batch" steps once, on the mean of all the batch's pieces. 1 steps on every piece. A larger number
            steps on the mean of that many, and on what is left at the end of a sliced batch. The default also steps
            once for each batch, but refuses where the pieces would change the update, as batch norm does.
        defer: Step only after the piece's other ops have run.
        weight: A key with each piece's weight in the merged gradient.
        clip_norm: Scale the gradient down to this norm, over all weights, if it is larger. That is done once for each
            step: after pieces and ranks are merged, and without any loss scale.

    Example:
        >>> import torch
        >>> model = fs.build(lambda: torch.nn.Linear(2, 1), "sgd")
        >>> network = fs.Network(
        ...     [
        ...         fs.ModelOp(model, "x", "guess"),
        ...         fs.MeanSquaredError(("guess", "y"), "loss"),
        ...         fs.UpdateOp(model, "loss"),
        ...     ],
        ...     slicers=[fs.ConcatSlicer(4, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")],
        ... )
        >>> batch = {"x": np.ones((10, 2)), "y": np.full((10, 1), 5.0)}
        >>> bool(network.transform(batch, "train")["loss"] > network.transform(batch, "train")["loss"])
        True
    """

    _clip_norm: float | None = None
    _is_shared = False

    def __init__(
        self,
        model: Any,
        loss_name: str,
        gradients: str | None = None,
        mode: Filter = "train",
        ds_id: Filter = None,
        merge_grad: int | str | None = None,
        defer: bool = False,
        *,
        weight: str | None = None,
        clip_norm: float | None = None,
    ) -> None:
        if not isinstance(loss_name, str):
            raise TypeError(f"loss_name must be one key, but got {loss_name!r}. Add several losses up with a LambdaOp.")
        super().__init__([gradients or loss_name, *names(weight, "weight")], None, mode, ds_id)
        if trainer_of(model) is None or "model_name" not in vars(model) or model.optimizer is None:
            raise SlicingError("the model has no optimizer. Make it with build(model_fn, optimizer_fn).")
        if isinstance(merge_grad, str) and merge_grad != BATCH:
            raise SlicingError(f"merge_grad must be a number or 'batch', but got {merge_grad!r}.")
        self.merge_grad = (
            merge_grad if merge_grad is None or merge_grad == BATCH else integer(merge_grad, "merge_grad", 1)
        )
        if weight is not None and self.merge_grad == 1:
            raise SlicingError("weight applies to merged gradients. Leave merge_grad out, or give a number above 1.")
        self.model, self.loss_name, self.gradients, self.defer, self.weight = (
            model,
            loss_name,
            gradients,
            bool(defer),
            weight,
        )
        if clip_norm is not None and not 0 < number(clip_norm, "clip_norm") < math.inf:
            raise SlicingError(f"clip_norm must be above 0, but got {clip_norm!r}. For no clipping, leave it out.")
        self._clip_norm = None if clip_norm is None else float(clip_norm)
        self._accumulators: dict[int, Accumulator] = {}
        self._is_shared = self._trainer.ranks([model]).is_shared  # Every step then goes through an accumulator.

    @property
    def _trainer(self) -> Trainer:
        trainer: Any = trainer_of(self.model)
        return trainer

    @never_rewritten
    def forward(self, data: Any, state: State) -> None:
        if "tape" not in state:
            raise SlicingError("UpdateOp runs only inside a Network, which records the gradients for it.")
        optimizer = self.model.current_optimizer
        if optimizer is None:  # Scheduled off.
            return
        gradients = data[0] if self.gradients else self._gradients(data[0], optimizer, state)
        step = self._stage(optimizer, gradients, state)
        if self.defer:
            state["deferred"].append(step)
        else:
            step()

    def _gradients(self, loss: Any, optimizer: Any, state: State) -> Gradients:
        loss = reduce_mean(loss) if shape_of(loss) else loss
        others = [(op.model, op.loss_name == self.loss_name) for op in state["updates"] if op.model is not self.model]
        gradients = self._trainer.gradients(self.model, optimizer, loss, state["tape"], state["keep_graph"], others)
        if all(gradient is None for gradient in gradients):
            raise SlicingError(
                f"UpdateOp: the loss {self.loss_name!r} does not depend on any trainable weight of "
                f"{self.model.model_name}. Check trainable and gradients on its ModelOp, and on any `sliced` in "
                "between."
            )
        return gradients

    def _stage(self, optimizer: Any, gradients: Gradients, state: State) -> Callable[[], None]:
        """Accumulate a piece's gradients if they are merged. Return a function that takes any step that is due."""
        after = state["periods"][self]
        if after == 1 and not self._is_shared:
            step: Any = partial(self._trainer.step, self.model, optimizer, clip_norm=self._clip_norm)
            if (graphs := state.get("graphs")) is not None:
                step = graphs[self] = graphs.get(self) or self._trainer.compile(step)
            return lambda: step(gradients)
        accumulator = self._accumulators[id(optimizer)]
        accumulator.add(gradients, state["weight"], state["pieces"])
        if self._is_shared:
            masses = state["masses"]
            masses[self] = masses.get(self, 0.0) + float(state["weight"])
        return (lambda: None) if isinstance(after, str) else (lambda: accumulator.step(after))

    def _prepare(self, epoch: int, period: int | str) -> Any:
        """Switch to the epoch's optimizer, and return it. `period` is how often the op steps in this stage."""
        optimizer = select_optimizer(self.model, epoch)
        if optimizer is not None and id(optimizer) not in self._accumulators:
            self._trainer.prepare(self.model, optimizer)
            if period != 1 or self._is_shared:
                self._accumulators[id(optimizer)] = self._trainer.accumulator(self.model, optimizer, self._clip_norm)
        return optimizer

    @property
    def _merges(self) -> bool:
        return self.merge_grad != 1 or self._is_shared

    def _add_nothing(self, period: int | str) -> None:
        """Count a piece that only other ranks have."""
        if (optimizer := self.model.current_optimizer) is not None:
            self._stage(optimizer, [], {"weight": 0.0, "pieces": 1, "masses": {}, "periods": {self: period}})()

    def _flush(self) -> None:
        for accumulator in self._accumulators.values():
            accumulator.step()

    def _changes(self) -> list[int]:
        return [accumulator.additions() for accumulator in self._accumulators.values()]

    def _discard(self) -> None:
        for accumulator in self._accumulators.values():
            accumulator.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_accumulators": {}, "_packed": packed_build(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpack_build(state["model"], state.pop("_packed"))
        vars(self).update(state)
