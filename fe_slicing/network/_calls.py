"""What the engine calls for each group of pieces in a Network."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import trainer_of
from fe_slicing.engine._bundles import Joined
from fe_slicing.engine._feed import Group
from fe_slicing.engine._joining import warn_of_records
from fe_slicing.engine._merging import Outputs, WeightOf
from fe_slicing.network._flow import Flow
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._step import Grouping, Parcel, Step
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.slicer._job import Job


class StepCall:
    """Hands a group to a step, and its outputs to the engine.

    Args:
        steps: Gives the step to train with, or for True one from which nothing learns.
        whole: For each uncut key that the ops read, a source of its value.
        joins: Whether models see the pieces of a group together.
        owner: Warnings are issued once for it.
    """

    def __init__(
        self,
        steps: Callable[[bool], Step],
        flow: Flow,
        job: Job,
        whole: Mapping[str, Any],
        place: Place,
        joins: bool,
        epoch: int,
        owner: object,
    ) -> None:
        self._owner, self._is_first = owner, True
        self._steps, self._flow, self._whole, self._place, self._joins = steps, flow, whole, place, joins
        self._step, self._epoch = steps(False), epoch
        self._state = self._step.batch_state(epoch)
        ops = self._step.ops
        # A key that only models read can be cut ready-joined.
        self._is_joined = {
            key: joins and all(isinstance(op, ModelOp) for op in ops if key in op.inputs)
            for key in flow.reads
            if key in job.cut_by
        }
        self._needs_sizes = any(isinstance(op, UpdateOp) and op.merge_grad != 1 for op in ops)
        self._unwritten = [key for key in flow.owners if key not in flow.outputs]
        self._is_one_model = joins and not whole and self._step.is_one_eager_model

    def __call__(self, group: Group) -> Outputs:
        grouping = Grouping(len(group.numbers), self._joins, self._joins and group.feed.stacks[group.feed.first_key])
        is_direct = self._is_one_model and not group.is_probe
        outputs = self._directly(group, grouping) if is_direct else self._through_step(group, grouping)
        if self._is_first:
            self._is_first = False
            for key in (key for key in self._flow.owners if key in outputs):
                is_joined = isinstance(bundle := outputs[key], Joined)
                warn_of_records(
                    self._owner, group, is_joined, f"The key {key!r}", bundle.value if is_joined else bundle[0]
                )
        for key in self._unwritten:
            outputs[key] = group.views(key) if key in group.job.cut_by else [group.job.data[key]] * grouping.pieces
        return outputs

    def models_only(self, group: Group, joins: bool) -> Outputs:
        """The models' outputs, from a run that changes nothing."""
        step = self._step.up_to_its_models()
        whole = {key: lend() for key, lend in self._whole.items()}
        inputs = Parcel({key: group.copies(key, self._place) for key in self._is_joined}, {}, whole, {})
        grouping = Grouping(len(group.numbers), joins, joins and group.feed.stacks[group.feed.first_key])
        with contextlib.ExitStack() as stack:
            for op in step.ops:
                if isinstance(op, ModelOp) and (trainer := trainer_of(op.model)):
                    stack.enter_context(trainer.keeping_mode(op.model))
            return _bundles(step(inputs, None, grouping, step.batch_state(self._epoch)), grouping)

    def _directly(self, group: Group, grouping: Grouping) -> dict[Any, Any]:
        """With one model and no other op, there is nothing to keep track of between ops."""
        [op] = self._step.ops
        arguments = [group.joined(key, self._place) for key in op.inputs]
        return self._step.call_joined(op, arguments, grouping.joint(arguments[0]), self._state)

    def _through_step(self, group: Group, grouping: Grouping) -> dict[Any, Any]:
        inputs = Parcel({}, {}, {key: lend() for key, lend in self._whole.items()}, {})
        for key, is_joined in self._is_joined.items():
            if is_joined:
                inputs.joined[key] = group.joined(key, self._place)
            else:
                inputs.apart[key] = group.copies(key, self._place)
        step, state = self._step, self._state
        if group.is_probe:  # It only shows the outputs' shapes, so no weight or statistic may learn from it.
            step = self._steps(True)
            state = step.batch_state(self._epoch)
        sizes = [float(group.weight(position)) for position in range(grouping.pieces)] if self._needs_sizes else None
        return _bundles(step(inputs, sizes, grouping, state), grouping)


def _bundles(made: Parcel, grouping: Grouping) -> dict[Any, Any]:
    joined = {key: Joined(value, grouping.joint(value)) for key, value in made.joined.items()}
    return {**made.apart, **joined, **{WeightOf(key): weights for key, weights in made.weights.items()}}
