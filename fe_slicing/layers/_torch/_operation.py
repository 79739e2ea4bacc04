"""One node of an exported graph, as the rules of `_table.py` see it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._torch._arrays import BACKEND
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Reader, Spec
from fe_slicing.layers._torch._export import name_of
from fe_slicing.layers._torch._rewriting import is_in_place

_MAY_RETURN_ITS_INPUT = ("conj", "positive", "real", "resolve")


class Operation:
    """A call of one of aten's operations. Index it by an argument's name for a layer, a constant tensor or a value.

    Args:
        node: The call.
        known: What each earlier node stands for.
        reader: The model's.
        item: If the call gives several tensors, the node that picks the one that is wanted.

    Attributes:
        name: aten's name for it, with no overload. An operation in place has the name of its plain form.
        value: A fake tensor like the output.
        layers: A layer for each tensor among the arguments. `fn` takes their values.
        x: The layer of the first argument, unless that is a constant or no tensor.
        item: The number of the wanted output; 0 if there is only one.
    """

    def __init__(self, node: Any, known: Mapping[Any, Any], reader: Reader, item: Any = None) -> None:
        self._node, self._known, self.reader, self._item = node, known, reader, item
        self.item, self.value = item.args[1] if item else 0, (item or node).meta["val"]
        self.spec = spec_of(node, self.value)
        self.target = plain_form(node)
        self.name = self.target.overloadpacket.__name__
        schema = node.target._schema.arguments
        self.names = [argument.name for argument in schema]
        self._given = {**dict(zip(self.names, node.args, strict=False)), **node.kwargs}
        self._defaults = {argument.name: argument.default_value for argument in schema}
        tensors: list[Any] = []
        torch.fx.node.map_arg(list(self._given.values()), tensors.append)
        self.layers = [as_layer(known[own]) for own in tensors]
        first = known.get(node.args[0]) if node.args and isinstance(node.args[0], torch.fx.Node) else None
        self.x = first if isinstance(first, Layer) else None
        self.fn = self.fn_with()

    def __getitem__(self, name: str) -> Any:
        return (
            torch.fx.node.map_arg(self._given[name], self._known.get) if name in self._given else self._defaults[name]
        )

    def get(self, name: str) -> Any:
        return self[name] if name in self.names else None

    def each(self, name: str, count: int) -> list[int]:
        """An argument that has an entry for each axis, or one for all."""
        return list(given) * (count // len(given)) if isinstance(given := self[name], list | tuple) else [given] * count

    def layer(self, name: str) -> Layer:
        return as_layer(self[name])

    def like(self, name: str) -> Tensor:
        """A fake tensor like that argument."""
        return self._given[name].meta["val"]

    def space(self, rank: int) -> dict[int, int]:
        """The first tensor's last axes, with their lengths."""
        return dict(list(enumerate(self.layers[0].shape))[-rank:])

    def reshaped_from(self) -> Layer | None:
        """If the first argument is only another shape of some layer, that layer."""
        node = self._node.args[0]
        is_reshaped = str(node.target).startswith(("aten.view.default", "aten.reshape.", "aten.flatten."))
        return source if is_reshaped and isinstance(source := self._known[node.args[0]], Layer) else None

    @property
    def device_of_x(self) -> Any:
        return self._node.args[0].meta["val"].device

    @property
    def is_fresh(self) -> bool:
        return self.target._schema.returns[0].alias_info is None and not self.name.startswith(_MAY_RETURN_ITS_INPUT)

    def fn_with(self, target: Any = None, **changed: Any) -> Callable[..., Tensor]:
        """The operation as a function of its tensors, with some of its other arguments changed."""
        given, target, item, dtype = {**self._given, **changed}, target or self.target, self._item, self.value.dtype
        count, names, values = len(self._node.args), list(given), list(given.values())
        must_cast = is_in_place(self._node)

        def fn(*tensors: Tensor) -> Tensor:
            rest = iter(tensors)
            filled = torch.fx.node.map_arg(values, lambda _: next(rest))
            result = target(*filled[:count], **dict(zip(names[count:], filled[count:], strict=True)))
            result = result if item is None else result[item.args[1]]
            return result.to(dtype) if must_cast else result

        return fn

    def in_place_form(self) -> Callable[..., Tensor] | None:
        target = getattr(getattr(torch.ops.aten, f"{self.name}_", None), self.target._overloadname, None)
        is_alike = target is not None and [own.name for own in target._schema.arguments] == self.names
        return self.fn_with(target) if is_alike else None

    def unknown(self, scratch: float = 1) -> Layer:
        return kinds.unknown(
            self.spec, self.layers, lambda *values: self.fn(*(x.contiguous() for x in values)), scratch
        )


def spec_of(node: Any, value: Tensor) -> Spec:
    return Spec(name_of(node), tuple(value.shape), BACKEND.dtype(value))


def as_layer(value: Any) -> Layer:
    return value if isinstance(value, Layer) else kinds.constant(value)


def plain_form(node: Any) -> Any:
    """The aten operation that gives the same values as this node's, and overwrites nothing. None if there is none."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return None
    if not is_in_place(node):
        return target
    name = target.overloadpacket.__name__.removesuffix("_")
    found = getattr(getattr(torch.ops.aten, name, None), target._overloadname, None)
    return None if found is None or found._schema.is_mutable else found
