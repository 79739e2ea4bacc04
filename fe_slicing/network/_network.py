"""Network."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import singledispatch
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place
from fe_slicing.backend._training import Ranks
from fe_slicing.config._arguments import choice, integer, listed, parse_memory
from fe_slicing.config._filters import MODES, current, ever_scheduled, scheduled
from fe_slicing.config._traceable import traceable
from fe_slicing.engine._auto import parse_pad_calls, parse_slices_per_call
from fe_slicing.engine._devices import one_device
from fe_slicing.engine._joining import parse_join, parse_origin
from fe_slicing.engine._workers import parse_workers
from fe_slicing.errors import SlicingError
from fe_slicing.network._batch import Resources
from fe_slicing.network._build import finish_training
from fe_slicing.network._flow import needed_inputs, unread_outputs
from fe_slicing.network._layout import channels_first
from fe_slicing.network._losses import Loss
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Delete, NumpyOp, TensorOp, build_op, names
from fe_slicing.network._predict import as_batch, as_numpy
from fe_slicing.network._ranks import ranks_for
from fe_slicing.network._stage import Learned, Stage
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import with_keys


def checked_items(items: Any, kind: type, argument: str, hint: str = "") -> list[Any]:
    found = [item for item in listed(items) if item is not None]
    for item in ever_scheduled(found):
        if not isinstance(item, kind):
            raise TypeError(f"{argument} takes {kind.__name__}s and schedulers of them, but got {item!r}.{hint}")
    return found


@singledispatch
def pass_over(data: Any, mode: str, epoch: int, ds_id: str) -> tuple[str, Iterable[dict[str, Any]]] | None:
    """For a Pipeline, the id of the dataset and its batches. For any other data, None.

    Pipeline registers its own implementation, since this module cannot import it. An empty `ds_id` stands for the
    Pipeline's only dataset.
    """
    return None


@traceable()
class Network:
    """Runs ops on a batch, piece by piece if it has slicers.

    Args:
        ops: TensorOps, or schedulers of them.
        pops: NumpyOps and built-in losses that run afterwards, on the merged batch.
        slicers: Slicers that run side by side, or schedulers of them.
        slices_per_call: How many pieces each ModelOp sees at once, or "auto". Other ops see one at a time.
        device: Where the torch models and the pieces go. By default, pieces go where the first model is.
        join: How a ModelOp's pieces are joined: "concat", "stack" or None, as in `sliced`.
        origin: A key under which ops are told where their pieces lie, as in `sliced`. Where nothing is cut, it holds
            one row of zeros.
        workers: How many threads run the ops, which must then be thread-safe.
        memory: A bound on the working memory for one batch.
        pad_calls: Fill a call up to `slices_per_call` pieces with copies of its last piece. Every op sees those copies.

    `workers`, `memory` and `pad_calls` work as in `sliced`, and need slicers. They do not apply in "train" mode, or
    while an UpdateOp is on.

    Example:
        >>> network = fs.Network(
        ...     ops=[fs.ModelOp(np.square, "x", "y"), fs.LambdaOp(np.mean, "y", "level")],
        ...     slicers=[fs.ConcatSlicer(2, slice="x", unslice="y"), fs.MeanUnslicer("level")],
        ... )
        >>> network.transform({"x": np.array([1.0, 2.0, 4.0])}, mode="infer")
        {'x': array([1., 2., 4.]), 'y': array([ 1.,  4., 16.]), 'level': array(7.)}
    """

    def __init__(
        self,
        ops: Any,
        pops: Any = None,
        slicers: Any = None,
        *,
        slices_per_call: int | str = 1,
        device: Any = None,
        join: str | None = None,
        origin: str | None = None,
        workers: int = 1,
        memory: int | str | None = None,
        pad_calls: bool = False,
    ) -> None:
        self.ops = checked_items(ops, TensorOp, "ops", " A NumpyOp belongs in pops, and a function in a LambdaOp.")
        self.pops = checked_items(pops, NumpyOp, "pops")
        self.slicers = checked_items(slicers, Slicer, "slicers")
        for slicer in ever_scheduled(self.slicers):
            keys = slicer.slice_inputs + slicer.unslice_inputs
            if not keys or not all(isinstance(key, str) for key in keys):
                raise SlicingError(
                    f"{type(slicer).__name__} has the keys {keys}. In a Network, name its keys with `slice` or "
                    "`unslice`."
                )
        self._slices_per_call = parse_slices_per_call(slices_per_call)
        self._device = one_device(device, "To train on several, use DistributedDataParallel; to predict, use sliced.")
        budget = None if memory is None else parse_memory(memory)
        self._resources = Resources(parse_workers(workers), budget, parse_pad_calls(pad_calls, slices_per_call))
        if self._resources != Resources() and not self.slicers:
            raise SlicingError("workers, memory and pad_calls are about pieces, but nothing is cut. Give it slicers.")
        self._join, self._origin = parse_join(join), parse_origin(origin)
        models = (op.model for op in ever_scheduled(self.ops) if isinstance(op, ModelOp | UpdateOp))
        self.models = list({id(model): model for model in models}.values())
        if len({backend for model in self.models if (backend := registry.of_model(model))}) > 1:
            raise TypeError(
                "its models must share one framework, but it has both torch and Keras models. Use a Network for each."
            )
        for model in self.models:
            if device is not None and (trainer := registry.trainer_of(model)):
                trainer.move(model, device)
        self._start_afresh()
        place = place_of(self)
        for op in {id(op): op for op in ever_scheduled(self.ops)}.values():
            build_op(op, (place.backend or NUMPY).name, place.device)

    def _start_afresh(self) -> None:
        updates = [op for op in ever_scheduled(self.ops) if isinstance(op, UpdateOp)]
        self._learned = Learned(updates, ranks_for(self.models, updates))
        self._entered = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_learned", "_entered")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    @contextlib.contextmanager
    def __call__(
        self, mode: str, epoch: int = 1, ds_id: str = "", desired_output_keys: Collection[str] | None = None
    ) -> Iterator["Network"]:
        """Fix the mode, epoch and dataset for `run_step`, in this thread.

        With `desired_output_keys`, no other output is merged or needs an unslicer.
        """
        desired = None if desired_output_keys is None else names(desired_output_keys, "desired_output_keys")
        before = getattr(self._entered, "stage", None)
        self._entered.stage = stage_of(self, mode, epoch, ds_id, desired)
        try:
            yield self
        finally:
            self._entered.stage = before

    def run_step(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Like `transform` for one batch, inside `with network(mode, epoch, ds_id):`."""
        stage: Stage | None = getattr(self._entered, "stage", None)
        if stage is None:
            raise SlicingError(
                "run_step needs a mode. Call it inside `with network(mode, epoch, ds_id):`, or use transform."
            )
        return stage.run(batch)

    def transform(self, data: Any, mode: str, epoch: int = 1, ds_id: str = "") -> Any:
        """Run the ops on a batch, or on each batch of a list or a Pipeline.

        Returns:
            A new dict, or a list of them, with the inputs, the outputs (with slicers on, those that are
            unsliced) and what `pops` wrote. Outputs are detached, and in the model's framework.
        """
        if (found := pass_over(data, mode, epoch, ds_id)) is not None:
            ds_id, batches = found
            return list(map(stage_of(self, mode, epoch, ds_id).run, batches))
        stage = stage_of(self, mode, epoch, ds_id)
        if isinstance(data, Sequence) and not isinstance(data, str):
            return [stage.run(batch) for batch in data]
        return stage.run(data)

    def predict_on_batch(self, x: Any) -> Any:
        """Run one batch in "infer" mode, through the slicers.

        Args:
            x: An array, a list or dict of them, or a `tf.data.Dataset` or DataLoader, whose first batch is
                used. A list matches the keys that the ops read but do not write, in order of first use.

        Returns:
            The outputs that no op reads, in op order, as NumPy: one array, or a list if there are several.
        """
        ops = current([*self.ops, *self.pops], "infer", 1, "")
        slicers = with_keys(scheduled(self.slicers, 1), "infer", "")
        outputs = [
            key for key in unread_outputs(ops) if not any(own.declared.drops and key in own.merges for own in slicers)
        ]
        if not outputs:
            raise SlicingError(
                "predict_on_batch has nothing to return: no op that is on in 'infer' mode has a final output."
            )
        inputs = [key for key in needed_inputs(op for op in ops if not isinstance(op, Delete)) if key != self._origin]
        results = stage_of(self, "infer", 1, "", outputs).run(as_batch(x, inputs))
        found = [as_numpy(results[key]) for key in outputs]
        return found if len(found) > 1 else found[0]


def place_of(network: Network) -> Place:
    for model in network.models:
        if (place := Place.for_model(model, network._device)).backend:
            return Place(place.backend, place.device)  # Without `floats`: each ModelOp casts for its own model.
    return Place(device=network._device)


def finish_models(network: Network, epoch: int) -> None:
    """Finalise the weights after a run's last epoch. With Keras's `use_ema`, they become their moving averages."""
    for model in {id(op.model): op.model for op in network._learned.updates}.values():
        finish_training(model, epoch)


def has_channels_first(network: Network, key: str) -> bool | None:
    """The layout of the model that a key comes from, or None if the Network has no torch or Keras model."""
    return channels_first(ever_scheduled([*network.ops, *network.pops]), key)


def ranks_of(network: Network) -> Ranks:
    return network._learned.ranks


def loss_keys(network: Network, model: Any = None) -> list[str]:
    """The losses that are trained on; or, if nothing is trained, the outputs of the built-in losses."""
    ops = ever_scheduled([*network.ops, *network.pops])
    trained = [op.loss_name for op in ops if isinstance(op, UpdateOp) and (model is None or op.model is model)]
    return list(dict.fromkeys(trained or [op.outputs[0] for op in ops if isinstance(op, Loss)]))


def writes(network: Network, key: str) -> bool:
    return any(key in op.outputs for op in ever_scheduled([*network.ops, *network.pops]))


def stage_of(
    network: Network, mode: str, epoch: int, ds_id: str | None, desired: Collection[str] | None = None
) -> Stage:
    if not isinstance(ds_id, str | None):
        raise TypeError(f"ds_id must be one dataset's id, as a string, but got {ds_id!r}.")
    mode, epoch, ds_id = choice(mode, "mode", MODES), integer(epoch, "epoch", 1), ds_id or ""
    return Stage(
        ops=current(network.ops, mode, epoch, ds_id),
        pops=current(network.pops, mode, epoch, ds_id),
        slicers=[own.cutting(()) for own in with_keys(scheduled(network.slicers, epoch), mode, ds_id)],
        state={"mode": mode, "epoch": epoch, "ds_id": ds_id},
        desired=desired,
        place=place_of(network),
        slices_per_call=network._slices_per_call,
        learned=network._learned,
        join=network._join,
        origin=network._origin,
        sliced_keys=[key for slicer in ever_scheduled(network.slicers) for key in slicer.slice_inputs],
        resources=network._resources,
    )
