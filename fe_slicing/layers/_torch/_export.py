"""Getting a torch model's graph from `torch.export`, without changing the model or making any large tensor."""

import contextlib
import logging
import math
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fe_slicing import nest
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Layer, WrongShape

_exporting = threading.Lock()  # torch.export patches torch while it runs.
_TO_SLICERS = "Cut the input with a slicer instead, as in sliced(model, SlidingSlicer(...)), which runs any function."


class Exported(NamedTuple):
    """`leaves` are those of the model's output, with a node for each tensor. `known` has each placeholder's value."""

    nodes: list[Any]
    known: dict[Any, Any]
    structure: nest.Structure
    leaves: list[Any]


def stand_in(fn: Any, device: Any) -> Any:
    """A module, or a method of one, with new module objects around the same weights.

    Export puts fake weights in a module while it runs, and `forward` may set attributes. Neither must reach the user's
    model, which another thread may be calling. Weights that are not on `device` are copied there.
    """
    if isinstance(fn, types.MethodType) and isinstance(fn.__self__, torch.nn.Module):
        return types.MethodType(fn.__func__, _copied(fn.__self__, device, {}))
    return _copied(fn, device, {}) if isinstance(fn, torch.nn.Module) else fn


def _copied(module: Any, device: Any, copies: dict[Any, Any]) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        raise SlicingError(
            f"TorchScript cannot be exported. Pass the module from before it was scripted. {_TO_SLICERS}"
        )
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _copied(module.module, device, copies)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper.
        return _copied(module._orig_mod, device, copies)
    if module not in copies:
        new = copies[module] = object.__new__(type(module))
        vars(new).update(vars(module), _compiled_call_impl=None)
        vars(new)["_modules"] = {
            name: own if own is None else _copied(own, device, copies) for name, own in module._modules.items()
        }
        for kind in ("_parameters", "_buffers"):
            vars(new)[kind] = {name: _on(own, device) for name, own in vars(module)[kind].items()}
    return copies[module]


def _on(weight: Any, device: Any) -> Any:
    if torch.nn.parameter.is_lazy(weight):
        raise SlicingError("the model has lazy layers with no weights yet. Call it once on a small input first.")
    if weight is None or device is None or (moved := weight.to(device)) is weight:
        return weight
    return torch.nn.Parameter(moved, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else moved


class _Flat(torch.nn.Module):
    """A call with only tensors going in and out. Export need not know the containers around them."""

    def __init__(self, fn: Any, call: Callable[[Sequence[Any]], Any], note: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self._call, self._note = getattr(fn, "__self__", fn), call, note

    def forward(self, *tensors: Any) -> list[Any]:
        self._note(output := self._call(tensors))
        return [leaf for leaf in nest.leaves(output) if isinstance(leaf, torch.Tensor)]


def export(fn: Any, call: Callable[[Sequence[Any]], Any], inputs: Sequence[Layer], device: Any) -> Exported:
    """`call` runs `fn` on a tensor for each of the inputs."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = tuple(torch.empty(own.shape, dtype=getattr(torch, own.dtype), device=device) for own in inputs)
    outputs: list[Any] = []
    with _exporting, _quietly():
        try:
            program = torch.export.export(_Flat(fn, call, outputs.append), fakes, strict=False)
            if _writes_through_a_view(program):
                program = _without_writes(program)
        except SlicingError:
            raise
        except GuardOnDataDependentSymNode as error:
            raise SlicingError(
                f"the model branches on its input's values, so it has no one graph. {_TO_SLICERS}"
            ) from error
        except Exception as error:
            raise WrongShape(
                f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}."
            ) from error
    nodes, signature = list(program.graph.nodes), program.graph_signature
    weights, layers = {**program.state_dict, **program.constants}, iter(inputs)
    values = (next(layers) if own.target is None else weights[own.target] for own in signature.input_specs)
    known = dict(zip((node for node in nodes if node.op == "placeholder"), values, strict=True))
    known.update({node: getattr(program.graph_module, node.target) for node in nodes if node.op == "get_attr"})
    _refuse_what_cannot_be_planned(nodes, known, signature)
    made = (node for node, own in zip(nodes[-1].args[0], signature.output_specs, strict=True) if own.target is None)
    leaves = [next(made) if isinstance(leaf, torch.Tensor) else leaf for leaf in nest.leaves(outputs[-1])]
    return Exported([node for node in nodes if node.op == "call_function"], known, nest.Structure(outputs[-1]), leaves)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export logs each error, though failing shapes are expected here. It also warns about its own code."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(silent := lambda record: False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.` is deprecated")
            yield
    finally:
        logger.removeFilter(silent)


def is_in_place(node: Any) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _is_idle_dropout(node: Any) -> bool:
    return "dropout" in str(node.target) and len(node.args) == 3 and not (node.args[1] and node.args[2])


def _writes_through_a_view(program: Any) -> bool:
    """Whether an operation in place changes what an earlier node holds, and that node is read afterwards.

    Other operations in place, such as ReLU(inplace=True), can simply be taken for their plain forms.
    """
    places = {node: at for at, node in enumerate(program.graph.nodes)}
    shared: dict[int, int | None] = {}
    last_read: dict[int | None, float] = {}

    def memory_of(node: Any) -> int | None:
        if not isinstance(value := node.meta.get("val"), torch.Tensor):
            return None
        return shared.get(own := value.untyped_storage()._cdata, own)

    for node, at in places.items():
        if _is_idle_dropout(node):  # It gives back its own input, where export supposes a copy.
            shared[node.meta["val"].untyped_storage()._cdata] = memory_of(node.args[0])
        if is_in_place(node):
            written = node.kwargs.get("out", node.args[0])
            if not isinstance(written, torch.fx.Node) or last_read.get(memory_of(written), 0) > at:
                return True
        reads = [math.inf] if node.op == "placeholder" else map(places.__getitem__, node.users)
        last_read[memory_of(node)] = max([last_read.get(memory_of(node), 0), *reads])
    return False


def _without_writes(program: Any) -> Any:
    for node in filter(_is_idle_dropout, program.graph.nodes):
        node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    return program.run_decompositions({})


def _refuse_what_cannot_be_planned(nodes: Sequence[Any], known: dict[Any, Any], signature: Any) -> None:
    for name in {**signature.buffers_to_mutate, **getattr(signature, "parameters_to_mutate", {})}.values():
        raise SlicingError(
            f"the model changes {name.removeprefix('model.')} as it runs, which inference must not. Call model.eval() "
            f"first. {_TO_SLICERS}"
        )
    for node in nodes:
        values = [value for value in nest.leaves(node.meta.get("val")) if value is not None]
        lengths = (length for value in values for length in getattr(value, "shape", [value]))
        if any(isinstance(length, torch.SymInt | torch.SymFloat | torch.SymBool) for length in lengths):
            raise SlicingError(f"{name_of(node)} makes a number or a shape from the input's values. {_TO_SLICERS}")
        if "as_strided" in str(node.target):
            raise SlicingError(f"{name_of(node)} depends on how its input lies in memory. {_TO_SLICERS}")


def name_of(node: Any) -> str:
    """Such as "cumsum in head.0 (Scan)"."""
    operation = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    path = path.removeprefix("model").removeprefix(".")
    return f"{operation} in {path} ({str(kind).rpartition('.')[2]})" if path else operation
