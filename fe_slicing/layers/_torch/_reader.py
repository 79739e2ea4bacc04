"""Turning a torch model into layers."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place
from fe_slicing.backend._torch._arrays import BACKEND
from fe_slicing.engine._function import apply
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Reader, Spec
from fe_slicing.layers._inputs import Arguments
from fe_slicing.layers._torch import _convolving as convolving
from fe_slicing.layers._torch import _table as table
from fe_slicing.layers._torch._export import export, is_in_place, name_of, stand_in
from fe_slicing.layers._torch._operation import Operation, as_layer, plain_form

_SMALL_CONSTANT = 1 << 20  # In bytes. A larger one, such as a grid of positions, counts against the budget.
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
        self._parts = [part for module in modules for part in module.modules()]

    def call(self, tensors: Sequence[Tensor]) -> Any:
        return apply(self._model, self._arguments.with_arrays(tensors))

    def can_call(self, inputs: Sequence[Layer]) -> bool:
        return True

    def read(self, inputs: Sequence[Layer]) -> tuple[nest.Structure, list[Any]]:
        with TrainingMode(self._model, gradients=False, workers=1).watching():
            nodes, known, structure, leaves = export(self._model, self.call, inputs, self.place.device)
        for node in nodes:
            if node.users and node not in known:
                self._add(node, known)
        return structure, [as_layer(known[leaf]) if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]

    def _add(self, node: Any, known: dict[Any, Any]) -> None:
        """Find what a node stands for: a constant, or a layer."""
        value, given = node.meta["val"], [known[own] for own in node.all_input_nodes]
        size = sum(leaf.numel() * leaf.itemsize for leaf in nest.leaves(value) if isinstance(leaf, torch.Tensor))
        if not any(isinstance(own, Layer) for own in given):
            weights = (leaf.nbytes for leaf in nest.leaves(given) if isinstance(leaf, torch.Tensor))
            if size <= max(_SMALL_CONSTANT, sum(weights)):
                known[node] = _evaluated(node, known)
                return
        if plain_form(node) is not None:
            items = [None] if isinstance(value, torch.Tensor) else [own for own in node.users if own.users]
            made = {item or node: self._of_known_kind(node, known, item) for item in items}
            if all(made.values()):
                known.update(made)
                return
        known[node] = _whole(node, known, size)

    def _of_known_kind(self, node: Any, known: dict[Any, Any], item: Any) -> Layer | None:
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


def _evaluated(node: Any, values: dict[Any, Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if is_in_place(node):
        args = (args[0].clone(), *args[1:])
    return node.target(*args, **kwargs)


def _whole(node: Any, known: dict[Any, Any], size: int) -> Layer:
    """Any operation at all, as a layer that runs whole."""
    nodes = [own for own in node.all_input_nodes if isinstance(known[own], Layer)]
    constants = {own: known[own] for own in node.all_input_nodes if own not in nodes}

    def fn(*values: Any) -> Any:
        plain = (own.contiguous() if isinstance(own, torch.Tensor) else own for own in values)
        return _evaluated(node, {**constants, **dict(zip(nodes, plain, strict=True))})

    if is_array := isinstance(value := node.meta["val"], torch.Tensor):
        spec = Spec(name_of(node), tuple(value.shape), BACKEND.dtype(value))
    else:
        spec = Spec(name_of(node), (size,), "uint8")
    layer = kinds.unknown(spec, [known[own] for own in nodes], fn)
    layer.is_array = is_array
    return layer
