"""A step: every op of a Network, on the pieces of one call."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend._base import Backend
from fe_slicing.backend._functions import reduce_mean
from fe_slicing.backend._places import Place, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, trainer_for
from fe_slicing.engine._bundles import Bundle, Joined, Joint, apart
from fe_slicing.errors import SlicingError
from fe_slicing.network._build import has_foreign_layout
from fe_slicing.network._losses import Loss
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Delete, Op, State
from fe_slicing.network._update_op import UpdateOp

# The state of the batch in hand. As an argument, every change to it would have the step traced again.
_shared: ContextVar[Mapping[str, Any]] = ContextVar("shared")


class Parcel(NamedTuple):
    """What goes into a step or comes out of it, in a form that tf.function can carry.

    Attributes:
        apart: For each key, a list with a value for each piece.
        joined: Values that hold all the pieces along axis 0.
        whole: Values that are the same for every piece.
        weights: For each loss, its denominator in each piece.
    """

    apart: dict[str, list[Any]]
    joined: dict[str, Any]
    whole: dict[str, Any]
    weights: dict[str, list[Any]]


class Grouping(NamedTuple):
    """How many pieces a step has. If `joins`, models see them together, and `stacks` if on a new axis."""

    pieces: int = 1
    joins: bool = False
    stacks: bool = False

    def joint(self, value: Any) -> Joint:
        """The joint of a value that holds them all."""
        return Joint(self.pieces, None if self.stacks else _rows(value) // self.pieces)


def _rows(value: Any) -> int:
    shape = next((shape_of(leaf) for leaf in nest.leaves(value) if leaf is not None), (0,))
    if not shape:
        raise SlicingError("A model's input is a scalar, so pieces cannot be joined for it. Use slices_per_call=1.")
    return shape[0]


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
    ) -> None:
        self.ops, self._outputs, self._row_scales = ops, outputs, row_scales
        self._backend, self._mode, self._ds_id = backend, mode, ds_id
        self._trainer = trainer_for(backend)
        self._updates = [op for op in ops if isinstance(op, UpdateOp)]
        self._shared = {
            "updates": all_updates,
            "has_foreign_layout": has_foreign_layout(op.model for op in ops if isinstance(op, ModelOp)),
        }
        self._baked_epoch: int | None = None
        self._compiled: Callable[..., Parcel] | None = None

    def batch_state(self, epoch: int) -> dict[str, Any]:
        return {"mode": self._mode, "epoch": epoch, "ds_id": self._ds_id, "callers": {}, **self._shared}

    def up_to_its_models(self) -> "Step":
        """An eager step that gives the models' outputs, in inference mode, and updates nothing."""
        last = max(position for position, op in enumerate(self.ops) if isinstance(op, ModelOp))
        ops = [op for op in self.ops[: last + 1] if not isinstance(op, UpdateOp)]
        outputs = [key for op in ops if isinstance(op, ModelOp) for key in op.outputs]
        mode = "eval" if self._mode == "train" else self._mode
        step = Step(ops, outputs, self._row_scales, self._backend, mode, self._ds_id)
        step._compiled = step._run
        return step

    @property
    def is_one_eager_model(self) -> bool:
        is_eager = self._backend is None or self._backend.mutable
        return is_eager and [type(op) for op in self.ops] == [ModelOp] and bool(self.ops[0].inputs)

    def __call__(self, inputs: Parcel, sizes: list[Any] | None, grouping: Grouping, state: Mapping[str, Any]) -> Parcel:
        if self._compiled is None or self._baked_epoch not in (None, state["epoch"]):
            self._baked_epoch = None
            self._compiled = self._trainer.compile(self._run) if self._trainer else self._run
        if sizes is not None and self._trainer is not None:
            sizes = list(map(self._trainer.operand, sizes))
        token = _shared.set(state)
        try:
            return self._compiled(inputs, sizes, grouping)
        finally:
            _shared.reset(token)

    def _state(self) -> State:
        state = {**_shared.get(), "deferred": []}
        if self._backend is None or not self._backend.is_tracing():
            return state
        return _WatchedState(state, lambda: setattr(self, "_baked_epoch", state["epoch"]))

    def _run(self, inputs: Parcel, sizes: list[Any] | None, grouping: Grouping) -> Parcel:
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
        return values.parcel(self._outputs)

    def _forward(self, op: Op, arguments: list[Any], state: State) -> dict[str, Any]:
        forward = op.forward
        if self._backend is not None and _runs_user_code(op):
            forward = self._backend.user_code(forward)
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
        first = next(value for key, value in zip(op.inputs, arguments, strict=True) if key not in values.whole)
        for key, joined in self.call_joined(op, arguments, values.grouping.joint(first), state).items():
            values.set(key, joined, None)

    def call_joined(self, op: Op, arguments: list[Any], joint: Joint, state: State) -> dict[str, Joined]:
        outputs = {}
        for key, value in self._forward(op, arguments, state).items():
            outputs[key] = joined = Joined(value, joint.scaled(self._row_scales.get(key, 1)))
            joined.joint.check(value, f"ModelOp: the output {key!r}")
        return outputs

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


def _runs_user_code(op: Op) -> bool:
    is_ours = type(op).forward.__module__.startswith("fe_slicing.")
    return not is_ours or hasattr(op, "fn")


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

    def __init__(self, inputs: Parcel, grouping: Grouping) -> None:
        self.grouping = grouping
        self.whole = dict(inputs.whole)
        self.weights: dict[str, list[Any]] = {}
        self._bundles: dict[str, Bundle] = {**inputs.apart}
        self._bundles.update({key: Joined(value, grouping.joint(value)) for key, value in inputs.joined.items()})

    def set(self, key: str, bundle: Bundle, weights: list[Any] | None) -> None:
        self.whole.pop(key, None)
        self.weights.pop(key, None)
        self._bundles[key] = bundle
        if weights is not None:
            self.weights[key] = weights

    def rows(self, keys: Sequence[str]) -> list[list[Any]]:
        """For each piece, its values of these keys."""
        columns = [self._column(key) for key in keys]
        return [[column[piece] for column in columns] for piece in range(self.grouping.pieces)]

    def _column(self, key: str) -> list[Any]:
        if key not in self.whole:
            return apart(self._bundles[key])
        others = (nest.map_leaves(_kept, self.whole[key]) for _ in range(1, self.grouping.pieces))
        return [self.whole[key], *others]

    def joined(self, key: str) -> Any:
        if key in self.whole:
            return self.whole[key]
        bundle = self._bundles[key]
        return (
            bundle.value
            if isinstance(bundle, Joined)
            else Joint(len(bundle), None if self.grouping.stacks else 0).join(bundle)
        )

    def parcel(self, keys: Sequence[str]) -> Parcel:
        result = Parcel({}, {}, {}, {key: self.weights[key] for key in keys if key in self.weights})
        for key in keys:
            bundle = self._bundles[key]
            if isinstance(bundle, Joined):
                result.joined[key] = bundle.value
            else:
                result.apart[key] = bundle
        return result
