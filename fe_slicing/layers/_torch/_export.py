"""Getting a torch model's graph from `torch.export`, without making any large tensor."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from fe_slicing import nest
from fe_slicing.backend._reachable import reachable
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Layer, WrongShape
from fe_slicing.layers._torch._endless import LongPooling, NoSteps
from fe_slicing.layers._torch._rewriting import simplified
from fe_slicing.layers._torch._stand_in import TO_SLICERS

exporting = threading.Lock()  # torch.export patches torch while it runs.
_EXPORTS_WARNINGS = (
    "The tensor attributes? .* assigned during export",
    "Unable to find the path of the module",
    "`isinstance.treespec, LeafSpec.` is deprecated",
)


class Exported(NamedTuple):
    """`leaves` are those of the model's output, with a node for each tensor. `known` has each placeholder's value."""

    nodes: list[Any]
    known: dict[Any, Any]
    structure: nest.Structure
    leaves: list[Any]


class _DataIsDetach(TorchFunctionMode):
    """Export takes `x.data` for a constant that has no values. `x.detach()` is the same, and it can follow that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not torch.Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ != "__get__":
            raise SlicingError(f"the model assigns to a tensor's `data`, which export cannot follow. {TO_SLICERS}")
        return args[0].detach()


class _Flat(torch.nn.Module):
    """A call with only tensors going in and out. Export need not know the containers around them."""

    def __init__(self, fn: Any, call: Callable[[Sequence[Any]], Any], note: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self._call, self._note = getattr(fn, "__self__", fn), call, note

    def forward(self, *tensors: Any) -> list[Any]:
        with _DataIsDetach(), NoSteps(), LongPooling():
            self._note(output := self._call(tensors))
        return [leaf for leaf in nest.leaves(output) if isinstance(leaf, torch.Tensor)]


def export(fn: Any, call: Callable[[Sequence[Any]], Any], inputs: Sequence[Layer], device: Any) -> Exported:
    """`call` runs `fn` on a tensor for each of the inputs. Hold the lock `exporting` meanwhile."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = tuple(torch.empty(own.shape, dtype=getattr(torch, own.dtype), device=device) for own in inputs)
    outputs: list[Any] = []
    with _quietly():
        try:
            program = torch.export.export(_Flat(fn, call, outputs.append), fakes, strict=False)
            refuse_fakes(program.constants)
            program = simplified(program)
        except SlicingError:
            raise
        except GuardOnDataDependentSymNode as error:
            raise SlicingError(
                f"the model branches on its input's values, so it has no one graph. {TO_SLICERS}"
            ) from error
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            raise WrongShape(f"{type(error).__name__}: {first_line}.") from error
    nodes, signature = list(program.graph.nodes), program.graph_signature
    weights, layers = {**program.state_dict, **program.constants}, iter(inputs)
    values = (next(layers) if own.target is None else weights[own.target] for own in signature.input_specs)
    known = dict(zip((node for node in nodes if node.op == "placeholder"), values, strict=True))
    known.update({node: getattr(program.graph_module, node.target) for node in nodes if node.op == "get_attr"})
    _refuse_what_cannot_be_planned(nodes, signature)
    made = (node for node, own in zip(nodes[-1].args[0], signature.output_specs, strict=True) if own.target is None)
    leaves = [next(made) if isinstance(leaf, torch.Tensor) else leaf for leaf in nest.leaves(outputs[-1])]
    for leaf in (leaf for leaf in leaves if not isinstance(leaf, torch.fx.Node)):
        if reachable(leaf, lambda item: isinstance(item, torch.Tensor)):
            raise SlicingError(
                f"the model returns a {type(leaf).__name__}, which has tensors inside it. Pass a function that returns "
                "the tensors themselves, such as lambda x: vae.encode(x).latent_dist.mean."
            )
    return Exported([node for node in nodes if node.op == "call_function"], known, nest.Structure(outputs[-1]), leaves)


def refuse_fakes(values: Any) -> None:
    if any(isinstance(leaf, FakeTensor) for leaf in nest.leaves(values)):
        raise SlicingError(
            "the model keeps a tensor between calls, outside its modules' attributes, and the one from export has no "
            f"values. Clear that cache, and keep it in the module or not at all. {TO_SLICERS}"
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export logs each error, though failing shapes are expected here. It also warns about its own code."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(silent := lambda record: False)
    try:
        with warnings.catch_warnings():
            for start in _EXPORTS_WARNINGS:
                warnings.filterwarnings("ignore", start)
            yield
    finally:
        logger.removeFilter(silent)


def _refuse_what_cannot_be_planned(nodes: Sequence[Any], signature: Any) -> None:
    for name in {**signature.buffers_to_mutate, **getattr(signature, "parameters_to_mutate", {})}.values():
        raise SlicingError(
            f"the model changes {name.removeprefix('model.')} as it runs, which inference must not. Call model.eval() "
            f"first. {TO_SLICERS}"
        )
    for node in nodes:
        values = [value for value in nest.leaves(node.meta.get("val")) if value is not None]
        lengths = (length for value in values for length in getattr(value, "shape", [value]))
        if any(isinstance(length, torch.SymInt | torch.SymFloat | torch.SymBool) for length in lengths):
            raise SlicingError(f"{name_of(node)} makes a number or a shape from the input's values. {TO_SLICERS}")
        if "as_strided" in str(node.target):
            raise SlicingError(f"{name_of(node)} depends on how its input lies in memory. {TO_SLICERS}")


def operation_of(node: Any) -> str:
    """Such as "cumsum"."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def name_of(node: Any) -> str:
    """Such as "cumsum in head.0 (Scan)"."""
    operation = operation_of(node)
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    path = path.removeprefix("model").removeprefix(".")
    return f"{operation} in {path} ({str(kind).rpartition('.')[2]})" if path else operation
