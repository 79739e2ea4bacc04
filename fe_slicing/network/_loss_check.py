"""The check that a weighted mean of the pieces' losses is the loss of the pieces taken together.

The two differ for a sum, for a loss with a denominator of its own, and for a loss that compares samples.

The check takes the model outputs of each piece and of the piece before it. It runs the loss's ops on the two pieces
separately, and then on the two joined. So no model is called again, and no more than two pieces are held. The check
compares gradients, since the values can agree by chance, as they do while a model gives every class the same score.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import reduce_mean
from fe_slicing.backend._places import Place, detached, dtype_of, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.backend._registry import trainer_of
from fe_slicing.backend._rows import join
from fe_slicing.backend._training import Ranks
from fe_slicing.engine._group import Group
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import is_known_to_overlap
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._plan import plans_by_level
from fe_slicing.geometry._reader import first_leaf
from fe_slicing.network._build import optimizers_of, required_trainer
from fe_slicing.network._cross_entropy import CrossEntropy
from fe_slicing.network._flow import upstream, writer_of
from fe_slicing.network._losses import MeanSquaredError
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.network._values import Values
from fe_slicing.slicer._patch import PatchSlicer

_TOLERANCE, _TOLERANCE_IN_16_BITS = 5e-3, 5e-2  # As a share of the gradient's norm.
_REPEATS = 6  # Before a refusal, the ops must give the same answers this often.
Source = tuple[int, str]  # A value that the loss's ops read: the position of the op that wrote it, or -1, and its key.
Piece = dict[Source, Any]


class _Join(NamedTuple):
    """One way to put two pieces together.

    Attributes:
        axis: The axis to join along. A negative axis suits keys that have different numbers of leading axes.
        stacks: Whether the pieces lack that axis, and so must be stacked.
        is_exact: Whether the joined pieces are a true part of the batch. A loss that is a sum is then refused.
        is_sure: Whether `axis` is surely the batch axis. Any other is used only if `LossCheck._takes_a_copy` holds.
    """

    axis: int
    stacks: bool = False
    is_exact: bool = False
    is_sure: bool = False


def loss_check_for(
    op: UpdateOp, ops: Sequence[Op], group: Group, origin: str | None, ranks: Ranks
) -> "LossCheck | None":
    """The check for an UpdateOp's loss. None if the loss is known to be right, or there is nothing to compare with."""
    levels = (level.slicer for cutter in group.job.cutters for level in cutter.parts)
    if op.gradients or any(isinstance(slicer, PatchSlicer) for slicer in levels):
        return None  # Random patches are separate samples, and do not add up to a whole input.
    last = writer_of(ops, ops.index(op), op.loss_name)
    if last < 0 or type(ops[last]) in (CrossEntropy, MeanSquaredError):
        return None
    models = {at: other.model for at in upstream(ops, [last]) if isinstance(other := ops[at], ModelOp)}
    if last in models and len(models) > 1 and not (trainer_of(models[last]) and optimizers_of(models[last])):
        del models[last]  # This ModelOp holds the loss, not a model: torch's losses are modules too.
    positions = sorted(upstream(ops, [last], upstream(ops, models)))
    if not positions or any(origin in ops[at].inputs for at in positions):
        return None
    return LossCheck(op, ops, positions, (last, op.loss_name), _joins(group), ranks)


def _joins(group: Group) -> list[_Join]:
    """The ways to join two pieces, best first: along each axis that was cut, and then along the batch axis."""
    job, plan = group.job, group.job.plans[0]
    grids = (grid_of(own) for level in plans_by_level(plan) for own in level)
    if is_known_to_overlap(plan) or any(grid is not None and grid.has_halos for grid in grids):
        return [_Join(0)]
    whole, piece = shape_of(first_leaf(job.data[job.first_key])), group.shape(job.first_key)
    if stacks := len(piece) < len(whole):
        axes: Sequence[int] = ()
        with contextlib.suppress(SlicingError):  # Not every plan says where its pieces lie.
            axes = plan.piece(group.indices[0]).axes
    else:
        axes = [at for at, (part, length) in enumerate(zip(piece, whole, strict=False)) if part < (length or 0)]
        if axes == [0]:
            return [_Join(0, is_exact=True, is_sure=True)]
    rank = len(piece) + stacks
    return [*(_Join(own, stacks, not stacks) for at in reversed(axes) for own in (at, at - rank)), _Join(0)]


class LossCheck:
    """Checks one UpdateOp's loss on one batch.

    Args:
        op: The UpdateOp.
        ops: All the ops of the step.
        positions: The positions in `ops` of the ops that compute the loss from the models' outputs.
        loss: The value that `op` reads.
        joins: The ways to put two pieces together, best first.
        ranks: The ranks, all of which must raise if one refuses the loss.
    """

    def __init__(
        self,
        op: UpdateOp,
        ops: Sequence[Op],
        positions: Sequence[int],
        loss: Source,
        joins: Sequence[_Join],
        ranks: Ranks,
    ) -> None:
        self.op, self.has_seen_a_pair = op, False
        self._ops, self._loss, self._joins, self._ranks = ops, loss, joins, ranks
        self._reads = {at: [(writer_of(ops, at, key), key) for key in ops[at].inputs] for at in positions}
        self._whole: Piece = {}
        self._columns: dict[Source, list[Any]] = {}
        self._last: tuple[Piece, float] | None = None
        self._state: Mapping[str, Any] = {}
        self._layouts: dict[int, bool | None] = {}

    def note(self, position: int, values: Values, state: Mapping[str, Any]) -> None:
        """Call before each op of a step, to record the loss's inputs. They are copied, as an op may work in place."""
        self._layouts[position] = state["channels_first"]
        if position == next(iter(self._reads)):
            self._columns = {}
        for source in self._reads.get(position, ()):
            if source[0] in self._reads or source in self._columns:
                continue
            if source[1] in values.whole:
                self._whole[source] = nest.map_leaves(_copy, values.whole[source[1]])
            else:
                self._columns[source] = [nest.map_leaves(_copy, value) for value in values.column(source[1])]

    def compare(self, weights: Sequence[Any], state: Mapping[str, Any]) -> None:
        """Check each recorded piece against the piece before. Call before the UpdateOp, with the pieces' weights."""
        self._state = state
        for member, weight in enumerate(weights):
            piece = {source: column[member] for source, column in self._columns.items()}
            last, self._last = self._last, (piece, float(weight))
            if last is None:
                continue
            self.has_seen_a_pair = True
            with keeping_random_state():
                verdicts = (self._agrees(way, (last[0], piece), (last[1], float(weight))) for way in self._joins)
                agrees = next((verdict for verdict in verdicts if verdict is not None), True)
            if not agrees:
                self._ranks.refuse(
                    f"UpdateOp: the mean of the pieces' losses {self.op.loss_name!r} is not the loss of their outputs "
                    "taken together, so the update would differ from the whole batch's. If the loss divides by a total "
                    "of its own, as with class weights or ignored labels, compute that total in an op, and give its "
                    "key as `weight`. Make a sum a mean. A loss such as Dice, which is no "
                    "mean over its targets, needs sliced(..., recompute=True) to be exact. To train on the mean of "
                    "the pieces' own losses, give as `weight` a key that holds 1."
                )

    def _agrees(self, way: _Join, pieces: Sequence[Piece], weights: Sequence[float]) -> bool | None:
        """Whether the weighted mean of the gradients is the joined gradient. None if this join cannot tell."""
        try:
            lengths = [1 if way.stacks else _length(piece, way.axis) for piece in pieces]
            gradients = self._gradients(way, pieces)
            *apart, together = gradients
            tolerance = _tolerance(pieces[0])
            if not all(np.isfinite(own).all() for own in gradients):
                return None
            if not way.is_sure and not all(self._takes_a_copy(way, piece, tolerance) for piece in pieces):
                return None
            # A piece's weight leaves out padding and halos. The user may have chosen those, so try the lengths too.
            for shares in (weights, lengths):
                mean = np.concatenate([n / (sum(shares) or 1) * own for n, own in zip(shares, apart, strict=True)])
                if _is_near(mean, together, tolerance):
                    return True
            repeats = (np.concatenate(self._gradients(way, pieces)) for _ in range(_REPEATS))
            return False if all(_is_near(own, np.concatenate(gradients), tolerance / 10) for own in repeats) else None
        except Exception:  # The user's ops may accept only the shape of a single piece.
            return None

    def _gradients(self, way: _Join, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """The gradient of each piece alone, and then the gradient of the two joined."""
        return [*(self._evaluate(way, [piece], [0])[1] for piece in pieces), self._evaluate(way, pieces, [0, 1])[1]]

    def _takes_a_copy(self, way: _Join, piece: Piece, tolerance: float) -> bool:
        """Whether a piece that is joined with itself keeps its loss, or doubles it as a sum does.

        If not, the ops give that axis some other meaning, or look across the seam.
        """
        (value, gradient), doubled = self._evaluate(way, [piece], [0]), self._evaluate(way, [piece], [0, 0])
        return not math.isfinite(value) or any(
            _is_near(doubled[0], factor * value, tolerance) and _is_near(doubled[1], factor * gradient, tolerance)
            for factor in ((1, 2) if way.is_exact else (1,))
        )

    def _evaluate(self, way: _Join, pieces: Sequence[Piece], order: Sequence[int]) -> tuple[float, np.ndarray]:
        """The loss of the pieces that `order` picks and joins, and its gradient for all of `pieces`, as one vector."""
        structures, leaves = [nest.Structure(list(own.values())) for own in pieces], _leaves(pieces)

        def loss(tensors: list[Tensor]) -> Tensor:
            for tensor, like in zip(tensors, leaves, strict=True):
                keras_layers.with_mask(tensor, keras_layers.mask_of(like))
            remaining = iter(tensors)
            copies = [
                structure.build([next(remaining) for _ in _leaves([own])])
                for structure, own in zip(structures, pieces, strict=True)
            ]
            picked = [copies[at] for at in order]
            values = nest.map_columns(partial(_joined, way), picked) if order[1:] else picked[0]
            return self._run_ops({**nest.map_leaves(_copy, self._whole), **dict(zip(pieces[0], values, strict=True))})

        value, gradients = required_trainer(self.op.model).differentiate(loss, leaves)
        flat = [snapshot(own).astype("float64").ravel() for own in gradients if own is not None]
        return float(value), np.concatenate(flat)

    def _run_ops(self, values: Piece) -> Tensor:
        for at, sources in self._reads.items():
            op, state = self._ops[at], {**self._state, "channels_first": self._layouts[at], "is_trained": False}
            written = op._written(op.forward(op._data([values[source] for source in sources]), state))
            values.update({(at, key): value for key, value in written.items()})
        return reduce_mean(values[self._loss])


def _leaves(pieces: Sequence[Piece]) -> list[Any]:
    return [leaf for piece in pieces for leaf in nest.leaves(list(piece.values()))]


def _copy(leaf: Any) -> Any:
    copy, mask = Place().put(detached(leaf), private=True), keras_layers.mask_of(leaf)
    return copy if mask is None else keras_layers.with_mask(copy, mask)


def _length(piece: Piece, axis: int) -> int:
    """The length that all the piece's arrays have on an axis. It raises if they differ."""
    [length] = {shape_of(leaf)[axis] for leaf in _leaves([piece])}
    return length


def _joined(way: _Join, parts: Sequence[Tensor]) -> Tensor:
    result, masks = join(parts, way.axis, way.stacks), list(map(keras_layers.mask_of, parts))
    if masks[0] is None:
        return result
    return keras_layers.with_mask(result, join(masks, way.axis % len(shape_of(result)), way.stacks))


def _tolerance(piece: Piece) -> float:
    floats = [dtype for dtype in map(dtype_of, _leaves([piece])) if dtypes.kind(dtype) == "f"]
    return _TOLERANCE_IN_16_BITS if min(map(dtypes.bits, floats)) <= 16 else _TOLERANCE


def _is_near(a: Any, b: Any, tolerance: float) -> bool:
    return bool(np.linalg.norm(a - b) <= tolerance * max(float(np.linalg.norm(a)), float(np.linalg.norm(b))))
