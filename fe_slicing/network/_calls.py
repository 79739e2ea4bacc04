"""What the engine calls for each group of pieces in a Network."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import trainer_of
from fe_slicing.engine._group import Group, Prepared
from fe_slicing.engine._lists import refuse_lists_of_samples
from fe_slicing.engine._outputs import Outputs, first_pieces
from fe_slicing.geometry._plan import geometry_of
from fe_slicing.network._flow import Flow
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ranks import Lockstep
from fe_slicing.network._step import Step
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.network._values import Grouping, Inputs


class StepCall:
    """Hands a group to a step, and its outputs to the engine.

    Args:
        steps: `steps(False)` gives the normal step. `steps(True)` gives a step that trains nothing.
        whole: For each uncut key that the ops read, a function that returns its value.
        joins: Whether models see the pieces of a group together.
        owner: Records which one-time checks have been made.
        lockstep: Keeps the ranks in step, if several train on the batch.
        padded_size: If it is not 0, every group is filled up to this many pieces.
        check: A function that checks the outputs of each call.
    """

    def __init__(
        self,
        steps: Callable[[bool], Step],
        flow: Flow,
        whole: Mapping[str, Any],
        place: Place,
        joins: bool,
        epoch: int,
        owner: object,
        lockstep: Lockstep | None,
        padded_size: int,
        check: Callable[[Outputs], Any],
    ) -> None:
        self._lockstep, self._padded_size, self._check = lockstep, padded_size, check
        self._owner, self._is_first = owner, True
        self.is_empty = False  # Whether every piece of the batch was skipped.
        self._steps, self._flow, self._whole, self._place, self._joins = steps, flow, whole, place, joins
        self._step, self._epoch = steps(False), epoch
        self._state = self._step.batch_state(epoch)
        if lockstep is not None:
            self._state["masses"] = lockstep.begin_again()
        ops = self._step.ops
        # If only models read a key, its pieces can be read straight into one joined array.
        self._is_joined = {
            key: joins and key != flow.origin and all(isinstance(op, ModelOp) for op in ops if key in op.inputs)
            for key in flow.reads
            if key not in whole
        }
        self._needs_sizes = any(isinstance(op, UpdateOp) and op._merges for op in ops)
        self._unwritten = [key for key in flow.owners if key not in flow.outputs]
        self._is_one_model = joins and not whole and self._step.is_one_eager_model

    def _grouping(self, group: Group, joins: bool) -> Grouping:
        return Grouping(len(group), joins, joins and group.stacks, self._flow.origin)

    def __call__(self, group: Group) -> Outputs:
        return self.prepare(group).run()

    def prepare(self, group: Group) -> Prepared:
        if len(group) < self._padded_size:
            return self.prepare(group.padded(self._padded_size)).for_first(len(group), self._padded_size)
        grouping = self._grouping(group, self._joins)
        if self._lockstep is not None:
            self._lockstep.announce(group.job.count, True)
        is_direct = self._is_one_model and not group.is_skipped
        calls = [self._directly(group, grouping) if is_direct else self._through_step(group, grouping)]
        return Prepared(lambda: calls.pop()(), partial(self._outputs, group))  # `pop` frees the pieces after the call.

    def _outputs(self, group: Group, call: Callable[[], Outputs]) -> Outputs:
        outputs, self.is_empty = call(), group.is_skipped
        self._check(outputs)
        if self._lockstep is not None and not group.is_skipped:
            self._lockstep.done += len(group)
        if self._is_first:
            self._is_first = False
            for key, owner in self._flow.owners.items():
                if key in outputs.keys and not owner.takes_records:
                    joins = key in outputs.joined
                    value = outputs.joined[key] if joins else outputs.apart[key][0]
                    rerun = partial(self._model_output, key, joins)
                    refuse_lists_of_samples(self._owner, group, joins, f"The key {key!r}", value, rerun)
        if not self._unwritten:
            return outputs
        return outputs._replace(apart={**outputs.apart, **{key: _as_read(group, key) for key in self._unwritten}})

    def models_only(self, group: Group, joins: bool) -> Outputs:
        """The models' outputs, from a run that changes nothing."""
        if len(group) < self._padded_size:
            return first_pieces(self.models_only(group.padded(self._padded_size), True), len(group), self._padded_size)
        step = self._step.up_to_its_models()
        whole = {key: lend() for key, lend in self._whole.items()}
        inputs = Inputs({key: group.copies(key, self._place) for key in self._is_joined}, {}, whole)
        with contextlib.ExitStack() as stack:
            for op in step.ops:
                if isinstance(op, ModelOp) and (trainer := trainer_of(op.model)):
                    stack.enter_context(trainer.keeping_mode(op.model))
            return step(inputs, None, self._grouping(group, joins), step.batch_state(self._epoch))

    def _model_output(self, key: Any, joins: bool, group: Group) -> Any:
        outputs = self.models_only(group, joins)
        return outputs.joined[key] if key in outputs.joined else outputs.apart[key][0]

    def _directly(self, group: Group, grouping: Grouping) -> Callable[[], Outputs]:
        """With one model and no other op, there is nothing to keep track of between ops."""
        [op] = self._step.ops
        arguments = [group.joined(key, self._place) for key in op.inputs]
        return partial(self._step.call_joined, op, arguments, (), grouping, self._state)

    def _through_step(self, group: Group, grouping: Grouping) -> Callable[[], Outputs]:
        inputs = Inputs({}, {}, {})
        for key, is_joined in self._is_joined.items():
            if is_joined:
                inputs.joined[key] = group.joined(key, self._place)
            else:
                inputs.apart[key] = group.copies(key, self._place)
        step, state = self._step, self._state
        if group.is_skipped:  # A skipped group runs only to find the outputs' shapes, so it must not train.
            step = self._steps(True)
            state = step.batch_state(self._epoch)
        sizes = [float(group.weight(position)) for position in range(grouping.pieces)] if self._needs_sizes else None
        if sizes is not None and self._lockstep is not None:
            # A piece's size counts only the cut axes. To compare across ranks, scale the sizes by this rank's rows.
            share = self._lockstep.rows / (geometry_of(group.job.plans[0]).whole_weight or 1)
            sizes = [size * share for size in sizes]

        def call() -> Outputs:
            inputs.whole.update({key: lend() for key, lend in self._whole.items()})  # Each thread gets its own copy.
            return step(inputs, sizes, grouping, state)

        return call


def _as_read(group: Group, key: Any) -> list[Any]:
    is_whole = key in group.job.data and key not in group.job.cut_by
    return [group.job.data[key]] * len(group) if is_whole else group.views(key)
