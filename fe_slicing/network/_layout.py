"""Finding a key's channel axis, from the model that produced the key."""

from collections.abc import Sequence

from fe_slicing.backend._registry import trainer_of
from fe_slicing.layers._layerwise import Layerwise
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op


def channels_first(ops: Sequence[Op], key: str) -> bool | None:
    """Whether a key has its channels on axis 1 after these ops, or None if they have no torch or Keras model.

    A key that comes from no model, such as one of the batch, has the layout of the first model.
    """
    sources, layout = {key}, None
    for op in reversed(ops):
        is_source = not sources.isdisjoint(op.outputs)
        model = op.model if isinstance(op, ModelOp) else None
        model = model.model if isinstance(model, Layerwise) else model
        if trainer := trainer_of(model):
            layout = trainer.has_channels_first(model)
            if is_source:
                break
        if is_source:
            sources = sources - set(op.outputs) | set(op.inputs)
    return layout


def layouts_of(ops: Sequence[Op]) -> list[bool | None]:
    """`channels_first` for each op's first input."""
    return [channels_first(ops[:at], op.inputs[0]) if op.inputs else None for at, op in enumerate(ops)]
