"""Rewriting an exported graph, so that each node is one operation whose result depends only on its arguments."""

import math
from typing import Any

import torch


def is_in_place(node: Any) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def written_by(node: Any) -> list[Any]:
    """The arguments that an operation overwrites."""
    schema = node.target._schema.arguments if is_in_place(node) else ()
    given = {**dict(zip((argument.name for argument in schema), node.args, strict=False)), **node.kwargs}
    return [given[own.name] for own in schema if own.alias_info and own.alias_info.is_write and own.name in given]


def simplified(program: Any) -> Any:
    _open_blocks(program.graph_module, program.graph_signature)
    if not _writes_through_a_view(program.graph):
        return program
    for node in filter(_is_idle_dropout, program.graph.nodes):
        node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    return program.run_decompositions({})


def _open_blocks(module: Any, signature: Any) -> None:
    """A block under no_grad, or one that turns off an autocast that is not on, is one node. Open it up."""
    graph = module.graph
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        is_idle = name == "wrap_with_autocast" and not node.args[2] and not torch.is_autocast_enabled(node.args[0])
        if not is_idle and name != "wrap_with_set_grad_enabled":
            continue
        block, *operands = node.args[4 if is_idle else 1 :]
        inner = getattr(module, block.target).graph
        if any(own.op == "get_attr" for own in inner.nodes):  # It has blocks of its own, and runs whole.
            continue
        with graph.inserting_before(node):
            placeholders = (own for own in inner.nodes if own.op == "placeholder")
            results = graph.graph_copy(inner, dict(zip(placeholders, operands, strict=True)))
        with module._set_replace_hook(signature.get_replace_hook()):
            for item in list(node.users):
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
        graph.erase_node(node)


def _is_idle_dropout(node: Any) -> bool:
    return "dropout" in str(node.target) and len(node.args) == 3 and not (node.args[1] and node.args[2])


def _writes_through_a_view(graph: Any) -> bool:
    """Whether an operation in place changes what an earlier node holds, and that node is read afterwards.

    Other operations in place, such as ReLU(inplace=True), can simply be taken for their plain forms.
    """
    places = {node: at for at, node in enumerate(graph.nodes)}
    shared: dict[int, int | None] = {}
    last_read: dict[int | None, float] = {}

    def memory_of(node: Any) -> int | None:
        if not isinstance(value := node.meta.get("val"), torch.Tensor):
            return None
        return shared.get(address := value.untyped_storage()._cdata, address)

    for node, at in places.items():
        if _is_idle_dropout(node):  # It gives back its own input, where export supposes a copy.
            shared[node.meta["val"].untyped_storage()._cdata] = memory_of(node.args[0])
        for written in written_by(node):
            if written is not node.args[0] or not isinstance(written, torch.fx.Node):
                return True
            if last_read.get(memory_of(written), 0) > at:
                return True
        reads = [math.inf] if node.op == "placeholder" else map(places.__getitem__, node.users)
        last_read[memory_of(node)] = max([last_read.get(memory_of(node), 0), *reads])
    return False
