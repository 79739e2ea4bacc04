"""Turning a torch model into layers."""

import operator
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place
from fe_slicing.backend._reachable import reachable
from fe_slicing.backend._torch._arrays import BACKEND
from fe_slicing.engine._call import apply
from fe_slicing.errors import SlicingError
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Reader, Spec
from fe_slicing.layers._inputs import Arguments
from fe_slicing.layers._torch import _convolving as convolving
from fe_slicing.layers._torch import _table as table
from fe_slicing.layers._torch._export import export, exporting, name_of, operation_of, refuse_fakes
from fe_slicing.layers._torch._operation import Operation, as_layer, plain_form, spec_of
from fe_slicing.layers._torch._rewriting import written_by
from fe_slicing.layers._torch._stand_in import keeping_attributes, stand_in

_SMALL_CONSTANT = 1 << 20  # In bytes. A larger one, such as a grid of positions, counts against the budget.
_FILLS = ("zeros", "ones", "full", "new_zeros", "new_ones", "new_full")
_SPLITS = ("split", "split_with_sizes", "chunk", "unbind", "tensor_split")


class TorchReader(Reader):
    """`modules` are the torch modules that the model is, or calls."""

    backend = BACKEND

    def __init__(self, model: Any, modules: Sequence[Any], device: Any, arguments: Arguments) -> None:
        found = Place.for_model(modules[0], device) if modules else Place(device=device)
        if found.device is None and isinstance(first := arguments.arrays[0], torch.Tensor):
            found = Place(device=first.device)
        self.place = Place(BACKEND, BACKEND.resolved_device(found.device or "cpu"), found.floats)
        self._model, self._arguments = stand_in(model, device and self.place.device), arguments
        self._modules = reachable(self._model, lambda item: isinstance(item, torch.nn.Module))
        found_on = {weight.device for module in self._modules for weight in module.parameters()}
        if device is not None and found_on and self.place.device not in found_on:
            raise SlicingError(
                f"device={device!r} is for a module, or a method of one. This function calls a model that is "
                "elsewhere. Move that model to the device, and leave device out."
            )
        self._parts = [part for module in modules for part in module.modules()]

    def call(self, tensors: Sequence[Tensor]) -> Any:
        refuse_fakes(output := self._call(tensors))
        return output

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        return apply(self._model, self._arguments.with_arrays(tensors))

    def can_call(self, inputs: Sequence[Layer]) -> bool:
        """torch's own attention layer may hold a score for every pair of cells, which its graph does not show."""
        return not any(isinstance(part, torch.nn.MultiheadAttention) for part in self._parts)

    def read(self, inputs: Sequence[Layer]) -> tuple[nest.Structure, list[Any]]:
        training = TrainingMode(self._model, gradients=False, workers=1, can_train=False)
        with exporting, training.watching(), keeping_attributes(self._modules):
            nodes, known, structure, leaves = export(self._model, self._call, inputs, self.place.device)
        for node in nodes:
            if node.users and node not in known:
                known.update(self._made_by(node, ChainMap(_mere_examples(node, known), known)))
        return structure, [as_layer(known[leaf]) if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]

    def _made_by(self, node: Any, known: Mapping[Any, Any]) -> dict[Any, Any]:
        """What a node stands for, a constant or a layer; or what the nodes that pick its outputs stand for."""
        value, given = node.meta["val"], [known[own] for own in node.all_input_nodes]
        size = _bytes_in(value)
        if not any(isinstance(own, Layer) for own in given):
            if operation_of(node) in _FILLS and size > _SMALL_CONSTANT:
                cell = _evaluated(node, known, size=[1])
                return {
                    node: kinds.broadcast(spec_of(node, node.meta["val"]), kinds.constant(cell), torch.Tensor.expand)
                }
            if size <= max(_SMALL_CONSTANT, _bytes_in(given)) or operation_of(node).startswith("expand"):
                return {node: _evaluated(node, known)}
        if plain_form(node) is not None:
            items = [None] if isinstance(value, torch.Tensor) else [own for own in node.users if own.users]
            made = {item or node: self._of_known_kind(node, known, item) for item in items}
            if all(made.values()):
                return made
        return {node: _whole(node, known)}

    def _of_known_kind(self, node: Any, known: Mapping[Any, Any], item: Any) -> Layer | None:
        if item is not None and item.target is not operator.getitem:
            return None
        op = Operation(node, known, self, item)
        if not op.layers or not op.value.numel() or any(0 in own.shape or not own.is_array for own in op.layers):
            return None
        if op.name in _SPLITS and len(op.layers) == 1 and op.x is not None:
            lengths = [1 if op.name == "unbind" else own.shape[op["dim"]] for own in node.meta["val"]]
            start = sum(lengths[: op.item])
            return table.part(op, op["dim"], range(start, start + lengths[op.item]))
        is_pointwise = torch.Tag.pointwise in op.target.tags and torch.Tag.nondeterministic_seeded not in op.target.tags
        rule = table.RULES.get(op.name, table.cellwise if is_pointwise else None)
        return rule(op) if rule else None

    def usual_space(self, rank: int) -> range:
        ranks = [len(part.kernel_size) for part in self._parts if isinstance(part, torch.nn.modules.conv._ConvNd)]
        return range(max(0, rank - (max(ranks) if ranks else max(1, rank - 2))), rank)

    def strides(self) -> list[int]:
        found = (getattr(part, "stride", None) for part in self._parts if not getattr(part, "transposed", False))
        return [int(np.max(own)) for own in found if isinstance(own, int | tuple | list) and own]

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]], value: Any) -> Tensor:
        return convolving.pad(x, widths, value)

    def extreme(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        return (torch.amax if kind == "max" else torch.amin)(x, axes, keepdim=True)

    def total(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """torch is ten times slower at a sum whose result lies in another order in memory than its input."""
        order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
        return super().total(x.permute(order), list(map(order.index, axes))).permute(np.argsort(order).tolist())

    def multiply_add(self, x: Tensor, gain: Tensor, shift: Tensor, in_place: bool = False) -> Tensor:
        return torch.addcmul(shift, x, gain, out=x if in_place else torch.empty_like(x))

    def assign(self, target: np.ndarray, x: Tensor) -> None:
        torch.from_numpy(target).copy_(x)


def _bytes_in(value: Any) -> int:
    return sum(leaf.numel() * leaf.itemsize for leaf in nest.leaves(value) if isinstance(leaf, torch.Tensor))


def _mere_examples(node: Any, known: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """A constant in the place of a layer that only lends its shape or dtype, as x does in `weights.type_as(x)`."""
    if operation_of(node).startswith("new_"):
        example = node.args[0]
    elif operation_of(node).endswith("_as") and not isinstance(known[node.args[0]], Layer):
        example = node.args[1]
    else:
        return {}
    like = example.meta["val"]
    return {example: torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)}


def _evaluated(node: Any, values: Mapping[Any, Any], **changed: Any) -> Any:
    """The node's result. An operation in place works on a copy."""
    copies = {own: values[own].clone() for own in written_by(node)}
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda own: copies.get(own, values[own]))
    if changed:
        args = [changed.get(own.name, arg) for own, arg in zip(node.target._schema.arguments, args, strict=False)]
    return node.target(*args, **kwargs)


def _whole(node: Any, known: Mapping[Any, Any]) -> Layer:
    """Any operation at all, as a layer that runs whole."""
    nodes = [own for own in node.all_input_nodes if isinstance(known[own], Layer)]
    constants = {own: known[own] for own in node.all_input_nodes if own not in nodes}

    def fn(*values: Any) -> Any:
        plain = (own.contiguous() if isinstance(own, torch.Tensor) else own for own in values)
        return _evaluated(node, {**constants, **dict(zip(nodes, plain, strict=True))})

    size, is_array = _bytes_in(node.meta["val"]), isinstance(node.meta["val"], torch.Tensor)
    spec = spec_of(node, node.meta["val"]) if is_array else Spec(name_of(node), (size,), "uint8")
    # A block, such as one under autocast, holds a few of its own arrays at a time.
    blocks = (own.graph for own in constants.values() if isinstance(own, torch.fx.GraphModule))
    inside = max((_bytes_in(own.meta.get("val")) for graph in blocks for own in graph.nodes), default=0)
    layer = kinds.unknown(spec, [known[own] for own in nodes], fn, 1 + 3 * inside / max(1, size))
    layer.is_array = is_array
    return layer
