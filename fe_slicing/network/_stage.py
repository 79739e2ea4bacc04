"""A stage: a Network as it stands in one mode, epoch and dataset."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._places import Place, detached, in_memory, shape_of
from fe_slicing.backend._registry import trainer_for, trainer_of
from fe_slicing.backend._training import Ranks
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._call import lender
from fe_slicing.engine._job import cut_keys, resolve
from fe_slicing.engine._joining import JoinCheck
from fe_slicing.engine._sweep import Model
from fe_slicing.errors import SlicingError
from fe_slicing.network._batch import BatchRunner, Resources, reading_for
from fe_slicing.network._calls import StepCall
from fe_slicing.network._flow import Flow, Results, needed_inputs, trace_flow
from fe_slicing.network._layout import layouts_of
from fe_slicing.network._masks import mask_owners, masks_attached, refuse_lost_masks
from fe_slicing.network._merging import MergeGuard, periods_of
from fe_slicing.network._micro_batches import redoing, shrinking
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op, run_numpy_ops
from fe_slicing.network._predict import as_numpy
from fe_slicing.network._ranks import Lockstep, rows_in
from fe_slicing.network._step import Step
from fe_slicing.network._update_op import BATCH, UpdateOp
from fe_slicing.network._values import Grouping, Inputs
from fe_slicing.slicer._keys import KeyedSlicer, check_side_by_side
from fe_slicing.slicer._unslicers import MeanUnslicer


@dataclass
class Learned:
    """What a Network keeps from one stage to the next. One-time checks and warnings are recorded on it.

    Attributes:
        updates: Every UpdateOp of the Network, in any mode or epoch.
        ranks: The processes that train its models together.
        steps: The steps, with whatever has been traced for them.
        sizes: By the id of a ConcatSlicer, the smaller size that running out of memory has forced on it.
        fitted: By mode, the limits that running out of memory has put on `slices_per_call="auto"`.
    """

    updates: Sequence[UpdateOp] = ()
    ranks: Ranks = field(default_factory=Ranks)
    steps: dict[Any, Step] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    fitted: dict[str, dict[int, int]] = field(default_factory=dict)


class Stage:
    def __init__(
        self,
        ops: Sequence[Op],
        pops: Sequence[Op],
        slicers: Sequence[KeyedSlicer],
        state: Mapping[str, Any],
        desired: Collection[str] | None,
        place: Place,
        slices_per_call: int | str,
        learned: Learned,
        join: str | None,
        origin: str | None,
        sliced_keys: Sequence[Any],
        resources: Resources,
    ) -> None:
        """`sliced_keys` are the keys cut in any mode. If nothing is cut, the origin takes its axes from them."""
        check_side_by_side(slicers)
        ids = [key for keyed in slicers if keyed.declared.follows_scale for key in keyed.merges]
        for keyed in slicers:
            keyed.declared.check_keys(keyed.cuts, keyed.merges, ids)
        self.ops, self.pops, self.slicers, self._state, self._desired = ops, pops, slicers, state, desired
        self._place, self._slices_per_call, self._learned = place, slices_per_call, learned
        self._join, self._origin, self._sliced_keys = join, origin, sliced_keys
        self._trainer = trainer_for(place.backend)
        self.updates = [op for op in ops if isinstance(op, UpdateOp)]
        self._resources = Resources() if self.updates or state["mode"] == "train" else resources
        self._periods = periods_of(ops, any(keyed.cuts for keyed in slicers))
        self._flows: dict[tuple[str, ...], Flow] = {}

    def flow(self, present: Collection[str]) -> Flow:
        if (known := tuple(present)) not in self._flows:
            weights = [op.weight for op in self._learned.updates if op.weight]
            flow = trace_flow(self.ops, self.pops, self.slicers, known, self._desired, self._origin, weights)
            if flow.is_sliced and self._slices_per_call != 1 and any(op.merge_grad == 1 for op in self.updates):
                raise SlicingError(
                    "slices_per_call joins pieces for the model, but merge_grad=1 steps the optimizer between them. "
                    "Leave merge_grad out, or use slices_per_call=1."
                )
            self._flows[known] = flow
        return self._flows[known]

    def run(self, batch: Mapping[str, Any]) -> Results:
        if not isinstance(batch, Mapping):
            raise TypeError(f"A batch is a dict from keys to arrays, but got {type(batch).__name__}.")
        lockstep = self._lockstep(batch)
        if lockstep is not None and not (batch and lockstep.rows):
            with self._stepping(lockstep, False):
                for op in self.updates:
                    op._prepare(self._state["epoch"], self._periods[op])
            return Results(batch)
        flow = self.flow(batch)
        with self._stepping(lockstep, flow.is_sliced):
            made = self._sliced(flow, batch, lockstep) if flow.is_sliced else self._at_once(flow, batch, lockstep)
        results = Results({key: value for key, value in batch.items() if key not in flow.deleted})
        results.update(made)
        results.intermediates, results.means_of_nothing = flow.intermediates, made.means_of_nothing
        if lockstep is not None:
            results.masses = {op.loss_name: mass for op, mass in lockstep.masses.items()}
        self._run_pops(results)
        return results

    def _run_pops(self, results: Results) -> None:
        """Run the pops. They get NumPy, so the model's layout and any Keras mask reach a loss through `state`."""
        state = dict(self._state)
        for op, layout in zip(self.pops, self._layouts_of_pops, strict=True):
            state["channels_first"] = layout
            state["keras_mask"] = keras_layers.mask_of(results.get(op.inputs[0])) if op.inputs else None
            run_numpy_ops([op], results, state, lambda value: as_numpy(nest.map_leaves(in_memory, value)))

    @cached_property
    def _layouts_of_pops(self) -> list[bool | None]:
        return layouts_of([*self.ops, *self.pops])[len(self.ops) :] if self.pops else []

    def _lockstep(self, batch: Mapping[str, Any]) -> Lockstep | None:
        if not self.updates or not self._learned.ranks.is_shared:
            return None
        rows = rows_in(batch, [*cut_keys(self.slicers, dict[Any, Any](batch)), *needed_inputs(self.ops)])
        return Lockstep(self._learned.ranks, self._periods, bool(self.slicers), rows)

    @contextlib.contextmanager
    def _stepping(self, lockstep: Lockstep | None, is_sliced: bool) -> Iterator[None]:
        """Wraps the pieces of one batch. At the end, step on the merged gradients, or discard them after an error."""
        try:
            with self._learned.ranks.apart():
                yield
            if lockstep is not None:
                lockstep.catch_up()
            for op in self.updates:
                if is_sliced or self._periods[op] == BATCH or (lockstep is not None and lockstep.is_sliced):
                    op._flush()
        except BaseException:
            for op in self.updates:
                op._discard()
            raise
        if lockstep is not None:
            self._learned.ranks.share_buffers()

    def flush(self) -> None:
        """Step on any gradients that are still being merged."""
        for op in self.updates:
            op._flush()

    def _step(self, flow: Flow, is_inert: bool = False) -> Step:
        """The cached step for this flow. An inert step updates nothing, and runs its models in inference mode."""
        ops = [op for op in self.ops if not (is_inert and isinstance(op, UpdateOp))]
        optimizers = [op._prepare(self._state["epoch"], self._periods[op]) for op in ops if isinstance(op, UpdateOp)]
        scales = {key: keyed.row_scale(key) for key, keyed in flow.owners.items() if key in flow.outputs}
        mode, ds_id = self._state["mode"], self._state["ds_id"]
        mode = "eval" if is_inert and mode == "train" else mode
        records = tuple(key for key, keyed in flow.owners.items() if keyed.takes_records)
        name = (*map(id, (*ops, *optimizers)), flow.outputs, *scales.items(), records, mode, ds_id)
        name += tuple(self._periods.values())
        if name not in self._learned.steps:
            self._learned.steps[name] = Step(
                ops,
                flow.outputs,
                scales,
                self._place.backend,
                mode,
                ds_id,
                self._learned.updates,
                records,
                self._periods,
            )
        return self._learned.steps[name]

    def _whole(self, value: Any) -> Any:
        value = nest.map_leaves(in_memory, value)
        return lender(self._place, nest.map_leaves(self._trainer.operand, value) if self._trainer else value)

    def _at_once(self, flow: Flow, batch: Mapping[str, Any], lockstep: Lockstep | None) -> Results:
        if flow.origin is not None and flow.origin in flow.reads:
            keys = [key for key in (*self._sliced_keys, *flow.reads) if key in batch]
            first = next((leaf for key in keys for leaf in nest.leaves(batch[key]) if shape_of(leaf)), None)
            batch = {**batch, flow.origin: Place.of(first).put(np.zeros((1, len(shape_of(first))), np.int64))}
        whole = {key: self._whole(batch[key])() for key in flow.reads}
        step = self._step(flow)
        state, sizes = step.batch_state(self._state["epoch"]), None
        if lockstep is not None:
            lockstep.announce(1, False)
            state["masses"], sizes, lockstep.done = lockstep.masses, [float(lockstep.rows)], 1
        made = step(Inputs({}, {}, whole), sizes, Grouping(), state)
        return Results(masks_attached({key: nest.map_leaves(_detached_copy, made.apart[key][0]) for key in made.apart}))

    @property
    def is_built(self) -> bool:
        """Whether all models have weights. Some get them on their first call, and cannot load a checkpoint before."""
        models = [op.model for op in self.ops if isinstance(op, ModelOp)]
        return all(trainer.is_built(model) for model in models if (trainer := trainer_of(model)))

    def rehearse(self, batch: Mapping[str, Any]) -> int:
        """Plan a batch without training on it, and return its number of pieces."""
        flow = self.flow(batch)
        if not self.is_built:
            ops = [op for op in self.ops if not isinstance(op, UpdateOp)]
            state, naming = {**self._state, "mode": "eval"}, (self._join, self._origin, self._sliced_keys)
            Stage(ops, [], self.slicers, state, (), self._place, 1, Learned(), *naming, Resources()).run(batch)
        return resolve(self.slicers, dict[Any, Any](batch), reading_for(self._place)).count if flow.is_sliced else 1

    def _sliced(self, flow: Flow, batch: Mapping[str, Any], lockstep: Lockstep | None) -> Results:
        fitted = self._learned.fitted.setdefault(self._state["mode"], {})

        def attempt(slicers: Sequence[KeyedSlicer]) -> Any:
            return redoing(partial(self._in_pieces, flow, batch, lockstep, slicers), self._periods, fitted)

        return shrinking(attempt, self.slicers, self._periods, batch, self._learned.sizes)

    def _in_pieces(
        self,
        flow: Flow,
        batch: Mapping[str, Any],
        lockstep: Lockstep | None,
        slicers: Sequence[KeyedSlicer],
        halving: Halving,
    ) -> Results:
        """One attempt at a sliced batch. `slicers` replace the stage's own, and may cut smaller pieces."""
        data, place = dict[Any, Any](batch), self._place
        stand_ins = dict(zip(self.slicers, slicers, strict=True))
        owners = {key: stand_ins[keyed] for key, keyed in flow.owners.items()}
        by_piece = [*cut_keys(slicers, data), flow.origin]
        whole = {key: self._whole(data[key]) for key in flow.reads if key not in by_piece}
        joins, steps = self._slices_per_call != 1 or self._join == "stack", partial(self._step, flow)
        with_masks, resources = {**owners, **mask_owners(owners)}, self._resources
        check_masks = partial(refuse_lost_masks, merged=with_masks, pops=self.pops)
        epoch, padded_size = self._state["epoch"], int(self._slices_per_call) if resources.pad_calls else 0
        call = StepCall(steps, flow, whole, place, joins, epoch, self._learned, lockstep, padded_size, check_masks)
        has_model = any(isinstance(op, ModelOp) for op in self.ops)
        guard = MergeGuard(
            self.ops, self._periods, self._state["mode"], flow.origin, self.slicers, self._learned, self._learned.ranks
        )
        model = Model(
            partial(guard.run, call) if self.updates else call,
            with_masks,
            self._slices_per_call,
            home=place if place.backend else None,
            period=math.gcd(*(period for period in self._periods.values() if isinstance(period, int))),
            halving=halving,
            check_join=JoinCheck(self._learned, call.models_only, resources.pad_calls) if has_model else None,
            holder=None if self.updates else self.ops,
        )
        runner = BatchRunner(self.ops, slicers, model, place, self._join, flow.origin, resources, steps(False))
        merged = masks_attached(runner.merged(data))
        guard.finish()
        made = Results({key: merged[key] for key in (*flow.outputs, *merged) if key in merged})
        if call.is_empty:
            made.means_of_nothing = frozenset(key for key in made if isinstance(owners[key].slicer, MeanUnslicer))
        return made


def _detached_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, np.generic) else Place().put(detached(leaf), private=True)
