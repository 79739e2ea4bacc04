"""A step: every op of a Network, on the pieces of one call."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend._base import Backend
from fe_slicing.backend._functions import reduce_mean
from fe_slicing.backend._places import Place, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, trainer_for
from fe_slicing.engine._outputs import Outputs, check_rows, joined, rows_each, split
from fe_slicing.engine._records import refuse_listed_samples, split_records
from fe_slicing.errors import SlicingError
from fe_slicing.network._build import has_foreign_layout
from fe_slicing.network._losses import Loss
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Delete, Op, State
from fe_slicing.network._update_op import UpdateOp

# The state of the batch in hand. As an argument, every change to it would have the step traced again.
_shared: ContextVar[Mapping[str, Any]] = ContextVar("shared")
runs_eagerly: ContextVar[bool] = ContextVar("runs_eagerly", default=False)


class Inputs(NamedTuple):
    """What goes into a step, in a form that tf.function can carry.

    Attributes:
        apart: For each key, a list with a value for each piece.
        joined: Values that hold all the pieces along axis 0.
        whole: Values that are the same for every piece.
    """

    apart: dict[str, list[Any]]
    joined: dict[str, Any]
    whole: dict[str, Any]


class Grouping(NamedTuple):
    """What a traced step may know of its group.

    Attributes:
        pieces: How many it has.
        joins: Whether models see them together.
        stacks: Whether that is on a new axis.
        origin: The key of their origins, which always have a row for each piece.
    """

    pieces: int = 1
    joins: bool = False
    stacks: bool = False
    origin: str | None = None


class _WatchedState(UserDict[str, Any]):
    """Notices when an op reads the epoch, which a traced step then has baked in."""

    def __init__(self, data: Mapping[str, Any], on_epoch: Callable[[], None]) -> None:
        super().__init__(data)
        self._on_epoch = on_epoch

    def __getitem__(self, name: str) -> Any:
        if name == "epoch":
            self._on_epoch()
        return super().__getitem__(name)

    def copy(self) -> Any:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class Step:
    """With TensorFlow, it is traced once for each piece shape, and again each epoch only if an op reads the epoch."""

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
    ) -> None:
        """`records` are the keys whose unslicers take records."""
        self._records = records
        self.ops, self._outputs, self._row_scales = ops, outputs, row_scales
        self._backend, self._mode, self._ds_id = backend, mode, ds_id
        self._trainer = trainer_for(backend)
        self._updates = [op for op in ops if isinstance(op, UpdateOp)]
        self._shared = {
            "updates": all_updates,
            "has_foreign_layout": has_foreign_layout(op.model for op in ops if isinstance(op, ModelOp)),
        }
        self._baked_epoch: int | None = None
        self._compiled: Callable[..., Outputs] | None = None

    def batch_state(self, epoch: int) -> dict[str, Any]:
        return {"mode": self._mode, "epoch": epoch, "ds_id": self._ds_id, "callers": {}, "masses": {}, **self._shared}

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
        is_eager = self._backend is None or self._backend.mutable
        return is_eager and [type(op) for op in self.ops] == [ModelOp] and bool(self.ops[0].inputs)

    def __call__(
        self, inputs: Inputs, sizes: list[Any] | None, grouping: Grouping, state: Mapping[str, Any]
    ) -> Outputs:
        compiled: Callable[..., Outputs]
        if runs_eagerly.get():
            compiled = self._run
        elif self._compiled is None or self._baked_epoch not in (None, state["epoch"]):
            self._baked_epoch = None
            compiled = self._compiled = self._trainer.compile(self._run) if self._trainer else self._run
        else:
            compiled = self._compiled
        if sizes is not None and self._trainer is not None:
            sizes = list(map(self._trainer.operand, sizes))
        token = _shared.set(state)
        try:
            return compiled(inputs, sizes, grouping)
        finally:
            _shared.reset(token)

    def _state(self) -> State:
        state = {**_shared.get(), "deferred": []}
        if self._backend is None or not self._backend.is_tracing():
            return state
        return _WatchedState(state, lambda: setattr(self, "_baked_epoch", state["epoch"]))

    def _run(self, inputs: Inputs, sizes: list[Any] | None, grouping: Grouping) -> Outputs:
        values, state = _Values(inputs, grouping), self._state()
        recording = (
            self._trainer.recording([op.model for op in self._updates]) if self._trainer else contextlib.nullcontext()
        )
        with recording as state["tape"]:
            for op in self.ops:
                if isinstance(op, UpdateOp):
                    state["keep_graph"] = op is not self._updates[-1]
                    self._update(op, values, sizes, state)
                elif isinstance(op, Delete):
                    continue  # The flow has already left its keys out.
                elif grouping.joins and isinstance(op, ModelOp) and not all(key in values.whole for key in op.inputs):
                    self._together(op, values, state)
                else:
                    self._one_by_one(op, values, state)
        for step in state["deferred"]:
            step()
        return values.outputs(self._outputs)

    def _forward(self, op: Op, arguments: list[Any], state: State) -> dict[str, Any]:
        forward = op.forward if self._backend is None else self._backend.user_code(op.forward)
        return op._written(forward(op._data(arguments), state))

    def _one_by_one(self, op: Op, values: "_Values", state: State) -> None:
        results, denominators = [], []
        for arguments in values.rows(op.inputs):
            written = self._forward(op, arguments, state)
            # The next piece's call may reuse the buffer that this one's result is in.
            results.append(written if values.grouping.pieces == 1 else nest.map_leaves(_kept, written))
            denominators.append(state.pop("denominator", None))
        for key in op.outputs:
            is_loss = isinstance(op, Loss) and all(count is not None for count in denominators)
            values.set(key, [result[key] for result in results], denominators if is_loss else None)

    def _together(self, op: Op, values: "_Values", state: State) -> None:
        arguments = [values.joined(key) for key in op.inputs]
        outputs = self.call_joined(op, arguments, values.whole, values.grouping, state)
        for key, pieces in outputs.apart.items():
            values.set(key, pieces, None)
        for key, value in outputs.joined.items():
            values.set_joined(key, value)

    def call_joined(
        self, op: Op, arguments: list[Any], whole: Collection[str], grouping: Grouping, state: State
    ) -> Outputs:
        """A model's outputs for joined pieces. They are split as its first input that differs by piece was joined."""
        pairs = zip(op.inputs, arguments, strict=True)
        joins = [value for key, value in pairs if key not in whole and key != grouping.origin]
        rows = rows_each(joins[0], grouping.pieces, grouping.stacks) if joins else 1
        outputs, apart = self._forward(op, arguments, state), {}
        for key in [key for key, value in outputs.items() if self._holds_records(key, value)] if self._records else ():
            refuse_listed_samples(next(iter(joins), None), f"ModelOp: the output {key!r}")
            apart[key] = split_records(outputs.pop(key), grouping.pieces, rows, f"ModelOp: the output {key!r}")
        for key, value in outputs.items():
            scale = self._row_scales.get(key, 1) if joins else 1
            check_rows(value, grouping.pieces, rows, scale, f"ModelOp: the output {key!r}")
        return Outputs(apart, outputs, {})

    def _holds_records(self, key: str, value: Any) -> bool:
        """A list of dicts is taken for records too, as later ops may filter those before they are merged."""
        return key in self._records or (isinstance(value, list) and all(isinstance(item, Mapping) for item in value))

    def _update(self, op: UpdateOp, values: "_Values", sizes: list[Any] | None, state: State) -> None:
        rows = values.rows(op.inputs)
        weights = (
            [row[1] for row in rows] if op.weight else values.weights.get(op.loss_name) or sizes or [1.0] * len(rows)
        )
        if op.weight:
            weights = [_one_number(op, weight) for weight in weights]
        if op.gradients or len(rows) == 1:
            for row, weight in zip(rows, weights, strict=True):
                state.update(weight=weight, pieces=1)
                op.forward(row, state)
            return
        loss, state["weight"] = _weighted_mean([row[0] for row in rows], weights)
        state["pieces"] = len(rows)
        op.forward([loss, *rows[0][1:]], state)


def _kept(leaf: Any) -> Any:
    return Place().put(leaf, private=True)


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


class _Values:
    """The keys of one step, each in the form in which it was made."""

    def __init__(self, inputs: Inputs, grouping: Grouping) -> None:
        self.grouping = grouping
        self.whole = dict(inputs.whole)
        self.weights: dict[str, list[Any]] = {}
        self._apart, self._joined = dict(inputs.apart), dict(inputs.joined)

    def _forget(self, key: str) -> None:
        for form in (self.whole, self.weights, self._apart, self._joined):
            form.pop(key, None)

    def set(self, key: str, values: list[Any], weights: list[Any] | None) -> None:
        self._forget(key)
        self._apart[key] = values
        if weights is not None:
            self.weights[key] = weights

    def set_joined(self, key: str, value: Any) -> None:
        self._forget(key)
        self._joined[key] = value

    def rows(self, keys: Sequence[str]) -> list[list[Any]]:
        """For each piece, its values of these keys."""
        columns = [self._column(key) for key in keys]
        return [[column[piece] for column in columns] for piece in range(self.grouping.pieces)]

    def _column(self, key: str) -> list[Any]:
        if key in self._joined:
            return split(self._joined[key], self.grouping.pieces, self.grouping.stacks)
        if key in self._apart:
            return self._apart[key]
        others = (nest.map_leaves(_kept, self.whole[key]) for _ in range(1, self.grouping.pieces))
        return [self.whole[key], *others]

    def joined(self, key: str) -> Any:
        if key in self._apart:
            return joined(self._apart[key], self.grouping.stacks and key != self.grouping.origin)
        return self._joined[key] if key in self._joined else self.whole[key]

    def outputs(self, keys: Sequence[str]) -> Outputs:
        forms = (self._apart, self._joined, self.weights)
        return Outputs(*({key: form[key] for key in keys if key in form} for form in forms))
