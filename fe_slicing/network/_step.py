"""A step: every op of a Network, on the pieces of one call."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._base import Backend
from fe_slicing.backend._functions import reduce_mean
from fe_slicing.backend._places import Place, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, trainer_for, trainer_of
from fe_slicing.backend._training import Trainer
from fe_slicing.engine._outputs import Outputs, check_rows, rows_each, split_records
from fe_slicing.errors import SlicingError
from fe_slicing.network._flow import upstream
from fe_slicing.network._layout import layouts_of
from fe_slicing.network._loss_check import LossCheck
from fe_slicing.network._losses import Loss
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Delete, LambdaOp, Op, State
from fe_slicing.network._update_op import Periods, UpdateOp
from fe_slicing.network._values import Grouping, Inputs, Values

# The current batch's state. If it were an argument of the step, every change to it would cause a new trace.
_batch_state: ContextVar[Mapping[str, Any]] = ContextVar("batch_state")
runs_eagerly: ContextVar[bool] = ContextVar("runs_eagerly", default=False)
# The loss checks that watch the current batch. They need concrete values, so they make the step run eagerly.
loss_checks: ContextVar[Sequence[LossCheck]] = ContextVar("loss_checks", default=())


class Step:
    """Runs the ops on one group of pieces.

    With TensorFlow, the whole step is traced once for each piece shape, if tracing cannot change what the ops do.
    Otherwise the ops run eagerly, and only the models' calls and the optimizers' steps are traced.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[str],
        row_scales: Mapping[str, Fraction],
        backend: Backend | None,
        mode: str,
        ds_id: str,
        all_updates: Sequence[UpdateOp] = (),
        records: Collection[str] = (),
        periods: Periods | None = None,
    ) -> None:
        """`records` are the keys whose unslicers take records."""
        self._records = records
        self.ops, self._outputs, self._row_scales = ops, outputs, row_scales
        self._backend, self._mode, self._ds_id = backend, mode, ds_id
        self._trainer = trainer_for(backend)
        self._updates = [op for op in ops if isinstance(op, UpdateOp)]
        self._weighted = [op for op in all_updates if op.weight and op.loss_name in outputs]
        self._fixed_state = {"mode": mode, "ds_id": ds_id, "updates": all_updates, "periods": periods}
        self._layouts = layouts_of(ops)
        self._trained = upstream(ops, (at for at, op in enumerate(ops) if isinstance(op, UpdateOp)))
        self._has_keras = any(isinstance(op, ModelOp) and keras_layers.owns(op.model) for op in ops)
        self._graphs: dict[Any, Any] | None = None
        self._compiled: Callable[..., Outputs] | None = None

    def batch_state(self, epoch: int) -> dict[str, Any]:
        return {**self._fixed_state, "epoch": epoch, "callers": {}, "masses": {}}

    def up_to_its_models(self) -> "Step":
        """An eager step that gives the models' outputs, in inference mode, and updates nothing."""
        last = max(position for position, op in enumerate(self.ops) if isinstance(op, ModelOp))
        ops = [op for op in self.ops[: last + 1] if not isinstance(op, UpdateOp)]
        outputs = [key for op in ops if isinstance(op, ModelOp) for key in op.outputs]
        mode = "eval" if self._mode == "train" else self._mode
        step = Step(ops, outputs, self._row_scales, self._backend, mode, self._ds_id, (), self._records)
        step._compiled = step._run
        return step

    @property
    def is_one_eager_model(self) -> bool:
        is_eager = (self._backend is None or self._backend.mutable) and not self._has_keras
        return is_eager and [type(op) for op in self.ops] == [ModelOp] and bool(self.ops[0].inputs)

    def __call__(
        self, inputs: Inputs, sizes: list[Any] | None, grouping: Grouping, state: Mapping[str, Any]
    ) -> Outputs:
        self._compiled = self._compiled or self._compile()
        compiled = self._run if runs_eagerly.get() or loss_checks.get() else self._compiled
        if sizes is not None and self._trainer is not None:
            sizes = list(map(self._trainer.operand, sizes))
        token = _batch_state.set(state)
        try:
            return compiled(inputs, sizes, grouping)
        finally:
            _batch_state.reset(token)

    def _compile(self) -> Callable[..., Outputs]:
        if self._trainer is None:
            return self._run
        if all(_can_compile(op, self._trainer) for op in self.ops):
            return self._trainer.compile(self._run)
        self._graphs = {} if self._backend is not None and not self._backend.mutable else None
        return self._run

    def _run(self, inputs: Inputs, sizes: list[Any] | None, grouping: Grouping) -> Outputs:
        values, checks = Values(inputs, grouping, self._has_keras), loss_checks.get() if self._updates else ()
        state = {**_batch_state.get(), "deferred": [], "graphs": None if runs_eagerly.get() else self._graphs}
        recording = (
            self._trainer.recording([op.model for op in self._updates]) if self._trainer else contextlib.nullcontext()
        )
        with recording as state["tape"]:
            for position, op in enumerate(self.ops):
                state["channels_first"], state["is_trained"] = self._layouts[position], position in self._trained
                for check in checks:
                    check.note(position, values, state)
                if isinstance(op, UpdateOp):
                    state["keep_graph"] = op is not self._updates[-1]
                    weights = _weights(op, values, sizes)
                    for check in (check for check in checks if check.op is op):
                        check.compare(weights, state)
                    _update(op, values, weights, state)
                elif isinstance(op, Delete):
                    continue  # The flow has already left its keys out.
                elif grouping.joins and isinstance(op, ModelOp) and not all(key in values.whole for key in op.inputs):
                    self._together(op, values, state)
                else:
                    self._one_by_one(op, values, state)
        for step in state["deferred"]:
            step()
        # The reported loss weights its pieces as training does, in evaluation too.
        for op in self._weighted:
            if op.loss_name not in values.weights and op.weight in values:
                values.weights[op.loss_name] = _weights(op, values, None)
        return values.outputs(self._outputs)

    def _forward(self, op: Op, arguments: list[Any], state: State) -> dict[str, Any]:
        forward = op.forward if self._backend is None else self._backend.user_code(op.forward)
        return op._written(forward(op._data(arguments), state))

    def _one_by_one(self, op: Op, values: Values, state: State) -> None:
        results, denominators = [], []
        for arguments in values.rows(op.inputs):
            written = self._forward(op, arguments, state)
            # The next piece's call may reuse the buffer that this one's result is in.
            results.append(written if values.grouping.pieces == 1 else nest.map_leaves(values.keep, written))
            denominators.append(state.pop("denominator", None))
        is_loss = isinstance(op, Loss) and all(count is not None for count in denominators)
        for key in op.outputs:
            values.set(key, [result[key] for result in results], denominators if is_loss else None)

    def _together(self, op: Op, values: Values, state: State) -> None:
        arguments = [values.joined(key) for key in op.inputs]
        outputs = self.call_joined(op, arguments, values.whole, values.grouping, state)
        for key, pieces in outputs.apart.items():
            values.set(key, pieces)
        for key, value in outputs.joined.items():
            values.set_joined(key, value)

    def call_joined(
        self, op: Op, arguments: list[Any], whole: Collection[str], grouping: Grouping, state: State
    ) -> Outputs:
        """Call a model on joined pieces. Its first input that differs by piece tells how many rows a piece has."""
        pairs = zip(op.inputs, arguments, strict=True)
        joins = [value for key, value in pairs if key not in whole and key != grouping.origin]
        rows = rows_each(joins[0], grouping.pieces, grouping.stacks) if joins else 1
        outputs, apart = self._forward(op, arguments, state), {}
        for key in [key for key, value in outputs.items() if self._holds_records(key, value)] if self._records else ():
            name = f"ModelOp: the output {key!r}"
            apart[key] = split_records(outputs.pop(key), grouping.pieces, next(iter(joins), None), rows, name)
        for key, value in outputs.items():
            scale = self._row_scales.get(key, 1) if joins else 1
            check_rows(value, grouping.pieces, rows, scale, f"ModelOp: the output {key!r}")
        return Outputs(apart, outputs, {})

    def _holds_records(self, key: str, value: Any) -> bool:
        """Whether an output holds records. Any list of dicts does, as an op may filter it before it is merged."""
        return key in self._records or (isinstance(value, list) and all(isinstance(item, Mapping) for item in value))


def _can_compile(op: Op, trainer: Trainer) -> bool:
    """Built-in ops can be traced. A user's subclass cannot: it may draw random numbers or read values that change."""
    if type(op) is LambdaOp:
        return trainer.can_compile(op.fn)
    if type(op) is ModelOp:
        return trainer_of(op.model) is not None or trainer.can_compile(op.model)
    return type(op).__module__.startswith("fe_slicing.")


def _weights(op: UpdateOp, values: Values, sizes: list[Any] | None) -> list[Any]:
    """How much each piece counts in the merged gradient."""
    if op.weight:
        return [_one_number(op, weight) for [weight] in values.rows([op.weight])]
    return values.weights.get(op.loss_name) or sizes or [1.0] * values.grouping.pieces


def _update(op: UpdateOp, values: Values, weights: Sequence[Any], state: State) -> None:
    rows = values.rows(op.inputs)
    if op.gradients or len(rows) == 1:
        for row, weight in zip(rows, weights, strict=True):
            state.update(weight=weight, pieces=1)
            op.forward(row, state)
        return
    loss, state["weight"] = _weighted_mean([row[0] for row in rows], weights)
    state["pieces"] = len(rows)
    op.forward([loss, *rows[0][1:]], state)


def _one_number(op: UpdateOp, weight: Any) -> Any:
    weight = as_tensor(weight)
    backend, shape = backend_of(weight), shape_of(weight)
    if any(length != 1 for length in shape):
        raise SlicingError(
            f"UpdateOp: weight={op.weight!r} must be one number for each piece, but has shape {shape}. Sum it first."
        )
    backend.require_all(backend.cast(weight, "float32") >= 0, f"UpdateOp: weight={op.weight!r} is negative or NaN.")
    return backend.stop_gradient(backend.reshape(weight, ()))


def _weighted_mean(losses: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Any]:
    """One loss for pieces that shared a model call, so that one backward pass serves them all."""
    means = [reduce_mean(loss) for loss in losses]
    backend = backend_of(means[0])
    place, dtype = Place.of(means[0]), backend.dtype(means[0])
    shares = backend.stack([backend.cast(place.put(as_tensor(weight)), dtype) for weight in weights], 0)
    terms = backend.where(shares > 0, backend.stack(means, 0), backend.xp.zeros_like(shares))
    total = backend.sum(shares, [0])
    return backend.sum(terms * shares, [0]) / backend.where(total > 0, total, backend.xp.ones_like(total)), total
