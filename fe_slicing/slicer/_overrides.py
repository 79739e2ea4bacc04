"""Support for subclasses of built-in slicers: contexts that make `super()` work, and `finish` for their mergers."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, Workspace, as_tensor, shape_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext, input_shape
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._keyed import KeyMerger
from fe_slicing.merge.canvas._finishing import Finisher
from fe_slicing.slicer._keys import KeyedSlicer


@dataclass(frozen=True, kw_only=True)
class NestingPlanContext(PlanContext):
    """For the `_plan` of a NestedSlicer or a MaskedSlicer, with the plan that its levels have made."""

    _fe_plan: Plan = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class SubclassContext(MergeContext):
    """For a merger that a subclass makes.

    Attributes:
        _fe_keyed: The slicer, with its levels.
        _fe_built_in: The outputs for which it has made the built-in merger, which applies `finish` itself.
    """

    _fe_keyed: KeyedSlicer = field(repr=False, compare=False)
    _fe_built_in: set[KeyPath] = field(repr=False, compare=False)


def note_built_in(context: MergeContext) -> None:
    """Record that a built-in merger has this output, so that `finish` is not applied twice."""
    if isinstance(context, SubclassContext):
        context._fe_built_in.add((context.key, *context.path))


def subclass_merger(keyed: KeyedSlicer, hook: Callable[[MergeContext], Merger], context: MergeContext) -> Merger:
    """The merger of one key, through a subclass's hook. If that never calls `super()`, `finish` gets its result."""
    if isinstance(context, SubclassContext) and context._fe_keyed.slicer is keyed.slicer:
        note_built_in(context)  # A plain hook is calling the streaming one, which applies `finish`.
    given = {own.name: getattr(context, own.name) for own in fields(MergeContext)}
    own = SubclassContext(**given, _fe_keyed=keyed, _fe_built_in=set())

    def finished(steps: KeyPath, result: Tensor, place: Place) -> Tensor:
        path = (own.key, *steps)
        for finish in () if result is None or path in own._fe_built_in else keyed.finishes(path):
            result = _finish(finish, keyed, place.put(as_tensor(result)), replace(own, path=steps))
        return result

    return KeyMerger(keyed.slicer, hook, own, keyed.declared.check_paths, finished)


def _finish(finish: Callable[[Tensor], Tensor], keyed: KeyedSlicer, result: Tensor, context: MergeContext) -> Tensor:
    """Apply `finish`. The checks on it need to know the cells, so they run only on a result laid out like the input."""
    try:
        plan: Any = context.plan
        shape, axes, block = input_shape(plan), plan.piece(0).axes, context.block
    except (SlicingError, AttributeError):
        return finish(result)
    if not axes or len(shape_of(result)) != len(shape):
        return finish(result)
    scales = {axis: shape_of(result)[axis] / max(1, block[axis].stop - block[axis].start) for axis in axes}
    lengths = {axis: round(shape[axis] * scale) for axis, scale in scales.items()}
    workspace = Workspace(result, context.gradients)

    def place_of(position: Any) -> str:
        cells = [block[axis].start + int(at / scales[axis]) for axis, at in zip(axes, position, strict=True)]
        return f"at {cells} on the axes {list(axes)}"

    finisher = Finisher(finish, keyed.slicer, workspace, lengths, context)
    result = finisher(workspace.take(result), place_of)
    finisher.flush()
    return result
