"""What a Network minimises, as plain data: the ops that lead to its losses, their settings, and the models' layers.

Two recipes are compared only in the entries that both have. So an entry that cannot be trusted is simply left out.
"""

import contextlib
import dis
import math
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from types import CodeType, FunctionType, MethodType
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._places import shape_of
from fe_slicing.config._traceable import arguments_of
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op
from fe_slicing.network._update_op import UpdateOp
from fe_slicing.sources._locations import is_users

Recipe = dict[str, Any]
_MOST_ITEMS, _DEPTH = 256, 5
_WIRING = ("inputs", "outputs", "mode", "ds_id")


def leading_to_updates(ops: Sequence[Op]) -> list[Op]:
    """The UpdateOps, and the ops whose outputs reach them. Other ops only measure, and may change between runs."""
    needed, found = set[str](), []
    for op in reversed(ops):
        if isinstance(op, UpdateOp) or needed.intersection(op.outputs):
            needed = needed.difference(op.outputs).union(op.inputs)
            found.append(op)
    return found[::-1]


def wiring(ops: Sequence[Op], models: Sequence[Any]) -> list[str]:
    """A line of text for each op. An input is named by the op that wrote it, so such keys may be renamed."""
    origins, lines = dict[str, str](), []
    for number, op in enumerate(ops, 1):
        reads = [origins.get(key, repr(key)) for key in op.inputs]
        model = [f"model {at}" for at, own in enumerate(models) if own is getattr(op, "model", None)]
        lines.append(f"{type(op).__name__}({', '.join([*model, *reads])})")
        origins.update({key: f"output {at} of op {number}" for at, key in enumerate(op.outputs)})
    return lines


def settings_of(op: Op) -> Recipe:
    """The op's settings, as a recipe.

    An UpdateOp has none, since how it merges and clips gradients may need to change with the size of the pieces.
    """
    if isinstance(op, UpdateOp):
        return {}
    if isinstance(op, ModelOp) and registry.trainer_of(op.model):
        tapped = {f"intermediate_layers[{at}]": path for at, path in enumerate(op.layer_paths)}
        return {"layers": " ".join(_layers(op.model)), "trainable": str(op.trainable and op.gradients), **tapped}
    found = dict(_entries("forward", type(op).forward, _DEPTH)) if not _is_ours(type(op).forward) else {}
    with contextlib.suppress(TypeError):  # A copy of an op may not have the arguments that made it.
        for name, value in arguments_of(op).items():
            if name in _WIRING:
                continue
            if _is_ours(type(op)) and isinstance(value, str | bool | Mapping | None):
                found[name] = str(
                    sorted((int(k), float(v)) for k, v in value.items()) if isinstance(value, Mapping) else value
                )
            else:
                found.update(_entries(name, value, _DEPTH))
    return found


def _is_ours(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith("fe_slicing.")


def _layers(model: Any) -> Iterator[str]:
    """The class names of the innermost layers, which torch.compile and DistributedDataParallel do not change."""
    is_torch = not hasattr(model, "trainable_variables")
    found = list(model.children()) if is_torch else getattr(model, "layers", None)
    parts = [part for part in found if registry.of_model(part)] if isinstance(found, list) else []
    if not parts:
        activation = getattr(getattr(model, "activation", None), "__name__", None)
        yield getattr(model, "original_name", type(model).__name__) + (f"({activation})" if activation else "")
    for part in parts:
        yield from _layers(part)


def _entries(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The numbers and code in a value. Strings and bools are left out, as they tend to set devices, files and logs."""
    if isinstance(value, bool | str | type) or not depth:
        return
    if isinstance(value, Real):
        yield path, [float(value)]
    elif registry.find(value) is not None:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # It may have no values yet, or be sparse.
            if math.prod(shape_of(value)) <= _MOST_ITEMS and not getattr(value, "requires_grad", False):
                yield path, snapshot(value).astype("float64", casting="same_kind").ravel().tolist()
    elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _entries(f"{path}[{name!r}]", item, depth - 1) if isinstance(name, str | int) else ()
    elif callable(value):
        yield from _of_callable(path, value, depth - 1)


def _of_callable(path: str, fn: Any, depth: int) -> Iterator[tuple[str, Any]]:
    parts: Mapping[str, Any] = {}
    if isinstance(fn, partial):
        parts = {"func": fn.func, "args": fn.args, **fn.keywords}
        kind = "a partial function"
    elif isinstance(fn, MethodType):
        parts, kind = {"func": fn.__func__}, "a method"
    elif isinstance(fn, FunctionType) and is_users(fn):
        parts, kind = _used_by(fn), "a function of your own"
        yield f"{path}'s code under {sys.implementation.cache_tag}", _checksum(fn.__code__)
    elif isinstance(name := getattr(fn, "__name__", None), str):
        kind = name
    else:
        kind = type(fn).__name__
        if "model_name" not in getattr(fn, "__dict__", {}):  # A model's state is in the checkpoint.
            parts = _held_by(fn)
        if isinstance(reduction := getattr(fn, "reduction", None), str):
            yield f"{path}.reduction", reduction
    yield f"{path}'s kind", kind
    for name, part in parts.items():
        yield from _entries(f"{path}.{name}", part, depth)


def _used_by(fn: FunctionType) -> dict[str, Any]:
    """The globals, closure variables and defaults that a function uses.

    A list or dict among the variables is left out, since it is usually a log or the settings of the whole program.
    """
    names = (step.argval for step in dis.get_instructions(fn) if step.opname == "LOAD_GLOBAL")
    found = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The closure's cell is empty.
            found[name] = cell.cell_contents
    found = {name: value for name, value in found.items() if not isinstance(value, list | dict)}
    return {**found, "defaults": fn.__defaults__, **(fn.__kwdefaults__ or {})}


def _held_by(item: Any) -> dict[str, Any]:
    found = {name: value for name, value in getattr(item, "__dict__", {}).items() if not name.startswith("_")}
    if hasattr(type(item), "named_buffers"):  # A torch loss keeps its class weights in buffers.
        found.update(item.named_buffers(recurse=False))
    methods = {name: getattr(type(item), name, None) for name in ("forward", "call", "__call__")}
    return {**found, **{name: method for name, method in methods.items() if is_users(method)}}


def _checksum(code: CodeType) -> str:
    """A checksum of the bytecode. It ignores comments, line numbers, strings and the names of local variables."""
    numbers = [own for own in code.co_consts if isinstance(own, int | float | tuple)]
    inner = [_checksum(own) for own in code.co_consts if isinstance(own, CodeType)]
    return f"{zlib.crc32(repr((code.co_code, code.co_names, numbers, inner)).encode()):08x}"


def is_alike(a: Any, b: Any) -> bool:
    """Whether two entries of a recipe match: strings exactly, and lists of numbers up to rounding."""
    if isinstance(a, str) or isinstance(b, str):
        return bool(a == b)
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-5) or (x != x and y != y) for x, y in pairs)
