"""A stage: a Network as it stands in one mode, epoch and dataset."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, detached, in_memory
from fe_slicing.backend._registry import trainer_for, trainer_of
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._call import lender, row_scale
from fe_slicing.engine._joining import JoinCheck
from fe_slicing.engine._loop import run
from fe_slicing.engine._merging import Merging
from fe_slicing.errors import SlicingError
from fe_slicing.network._calls import StepCall
from fe_slicing.network._flow import Flow, Results, trace_flow
from fe_slicing.network._micro_batches import redoing, shrinking, warn_of_batch_norm
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op, run_numpy_ops
from fe_slicing.network._step import Grouping, Parcel, Step
from fe_slicing.network._update_op import BATCH, UpdateOp
from fe_slicing.slicer._cuttings import Knife
from fe_slicing.slicer._job import Job
from fe_slicing.slicer._roles import Role, check_roles


@dataclass
class Learned:
    """What a Network keeps from one stage to the next. Its checks and warnings come once for each of these.

    Attributes:
        updates: Every UpdateOp of the Network, in any mode or epoch.
        steps: The steps, with whatever has been traced for them.
        sizes: By the id of a ConcatSlicer, the smaller size that running out of memory has forced on it.
        fitted: By mode, what it has forced on `slices_per_call="auto"`.
    """

    updates: Sequence[UpdateOp] = ()
    steps: dict[Any, Step] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    fitted: dict[str, dict[int, int]] = field(default_factory=dict)


class Stage:
    def __init__(
        self,
        ops: Sequence[Op],
        pops: Sequence[Op],
        roles: Sequence[Role],
        state: Mapping[str, Any],
        desired: Collection[str] | None,
        place: Place,
        slices_per_call: int | str,
        learned: Learned,
        join: str | None,
    ) -> None:
        check_roles(roles)
        for role in roles:
            role.slicer._check_keys(role.cuts, role.merges)
        self.ops, self.pops, self.roles, self._state, self._desired = ops, pops, roles, state, desired
        self._place, self._slices_per_call, self._learned = place, slices_per_call, learned
        self._join = join
        self._trainer = trainer_for(place.backend)
        self.updates = [op for op in ops if isinstance(op, UpdateOp)]
        self._flows: dict[tuple[str, ...], Flow] = {}

    def flow(self, present: Collection[str]) -> Flow:
        if (known := tuple(present)) not in self._flows:
            flow = trace_flow(self.ops, self.pops, self.roles, known, self._desired)
            if flow.is_sliced and self._slices_per_call != 1 and any(op.merge_grad == 1 for op in self.updates):
                raise SlicingError(
                    "slices_per_call joins pieces for the model, but merge_grad=1 steps the optimizer between them. "
                    "Give the UpdateOp merge_grad='batch', or use slices_per_call=1."
                )
            self._flows[known] = flow
        return self._flows[known]

    def run(self, batch: Mapping[str, Any]) -> Results:
        if not isinstance(batch, Mapping):
            raise TypeError(f"A batch is a dict from keys to arrays, but got {type(batch).__name__}.")
        flow = self.flow(batch)
        try:
            made = self._sliced(flow, batch) if flow.is_sliced else self._at_once(flow, batch)
            for op in self.updates:
                if flow.is_sliced or op.merge_grad == BATCH:
                    op._flush()
        except BaseException:
            for op in self.updates:
                op._discard()
            raise
        results = Results({key: value for key, value in batch.items() if key not in flow.deleted})
        results.update(made)
        results.intermediates = flow.intermediates
        run_numpy_ops(self.pops, results, dict(self._state), _as_own_numpy)
        return results

    def flush(self) -> None:
        """Step on any gradients that are still being merged."""
        for op in self.updates:
            op._flush()

    def _step(self, flow: Flow, is_inert: bool = False) -> Step:
        """An inert step updates nothing, and has its models in inference mode."""
        ops = [op for op in self.ops if not (is_inert and isinstance(op, UpdateOp))]
        optimizers = [op._prepare(self._state["epoch"]) for op in ops if isinstance(op, UpdateOp)]
        scales = {key: row_scale(role, key) for key, role in flow.owners.items() if key in flow.outputs}
        mode, ds_id = self._state["mode"], self._state["ds_id"]
        mode = "eval" if is_inert and mode == "train" else mode
        name = (*map(id, (*ops, *optimizers)), flow.outputs, *scales.items(), mode, ds_id)
        if name not in self._learned.steps:
            self._learned.steps[name] = Step(
                ops, flow.outputs, scales, self._place.backend, mode, ds_id, self._learned.updates
            )
        return self._learned.steps[name]

    def _whole(self, value: Any) -> Any:
        value = nest.map_leaves(in_memory, value)
        return lender(self._place, nest.map_leaves(self._trainer.operand, value) if self._trainer else value)

    def _at_once(self, flow: Flow, batch: Mapping[str, Any]) -> dict[str, Any]:
        whole = {key: self._whole(batch[key])() for key in flow.reads}
        step = self._step(flow)
        made = step(Parcel({}, {}, whole, {}), None, Grouping(), step.batch_state(self._state["epoch"]))
        return {key: nest.map_leaves(_detached_copy, made.apart[key][0]) for key in flow.outputs}

    def rehearse(self, batch: Mapping[str, Any]) -> int:
        """Plan a batch without training on it, and return its number of pieces."""
        flow = self.flow(batch)
        models = [op.model for op in self.ops if isinstance(op, ModelOp)]
        if not all(trainer.is_built(model) for model in models if (trainer := trainer_of(model))):
            # Such a model gets its weights on its first call, and a checkpoint cannot be loaded before that.
            ops = [op for op in self.ops if not isinstance(op, UpdateOp)]
            Stage(ops, [], self.roles, {**self._state, "mode": "eval"}, (), self._place, 1, Learned(), self._join).run(
                batch
            )
        return self._job(batch, self.roles).count if flow.is_sliced else 1

    def _sliced(self, flow: Flow, batch: Mapping[str, Any]) -> dict[Any, Any]:
        if self._state["mode"] == "train":
            warn_of_batch_norm(self.ops, self._learned)
        fitted = self._learned.fitted.setdefault(self._state["mode"], {})

        def attempt(roles: Sequence[Role]) -> Any:
            return redoing(partial(self._in_pieces, flow, batch, roles), self.updates, fitted)

        return shrinking(attempt, self.roles, self.updates, batch, self._learned.sizes)

    def _job(self, batch: Mapping[str, Any], roles: Sequence[Role]) -> Job:
        data: dict[Any, Any] = dict(batch)
        for role in roles:
            if any(not type(level.slicer).__module__.startswith("fe_slicing.") for level in role.flattened()):
                data.update({key: nest.map_leaves(self._for_plugin, data[key]) for key in role.cuts if key in data})
        return Job(roles, data, Knife(gradients=False, bound_for=self._place))

    def _for_plugin(self, leaf: Any) -> Any:
        """A plugin is written for the model's framework. Converting a memmap, though, might read it whole."""
        return leaf if isinstance(leaf, np.memmap) else Place(self._place.backend).put(leaf)

    def _in_pieces(
        self, flow: Flow, batch: Mapping[str, Any], roles: Sequence[Role], halving: Halving
    ) -> dict[Any, Any]:
        """`roles` stand in for the stage's own, one for one."""
        job = self._job(batch, roles)
        data = job.data
        home = self._place if self._place.backend else Place.of(nest.leaves(data[next(iter(job.cut_by))])[0])
        stand_ins = {id(own): role for own, role in zip(self.roles, roles, strict=True)}
        owners = {key: stand_ins[id(role)] for key, role in flow.owners.items()}
        merging = Merging(job, owners.get, home, gradients=False)
        whole = {key: self._whole(data[key]) for key in flow.reads if key not in job.cut_by}
        counts = [op.merge_grad for op in self.updates if isinstance(op.merge_grad, int)]
        joins, steps = self._slices_per_call != 1 or self._join == "stack", partial(self._step, flow)
        call = StepCall(steps, flow, job, whole, self._place, joins, self._state["epoch"], self._learned)
        check = JoinCheck(self._learned, call.models_only) if any(isinstance(op, ModelOp) for op in self.ops) else None
        with self._place.backend.no_gradients() if self._place.backend else contextlib.nullcontext():
            run(job, call, merging, self._slices_per_call, False, math.gcd(*counts), halving, self._join, check)
        merged = merging.results()
        return {key: merged[key] for key in (*flow.outputs, *merged) if key in merged}


def _detached_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, np.generic) else Place().put(detached(leaf), private=True)


def _as_own_numpy(value: Any) -> Any:
    return nest.map_leaves(lambda leaf: Place(NUMPY).put(in_memory(leaf), private=True), value)
