"""Deciding what is safe in a `tf.function`. Tracing runs Python code once, and freezes the values that it gave."""

import dis
import re
from collections.abc import Callable
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.errors import SlicingError

_LIBRARIES = ("tensorflow", "keras", "math")
_BUILT_INS = ("abs", "float", "int", "len", "list", "max", "min", "range", "sum", "tuple", "zip")


def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    graph = tf.function(step, autograph=False)

    def run(*args: Any) -> Any:
        try:
            return graph(*args)
        except tf.errors.InvalidArgumentError as error:  # One of our own checks, made inside the graph.
            if ours := re.search(r"\[<fe_slicing>(.*?)</fe_slicing>", error.message):
                raise SlicingError(ours[1]) from None
            raise

    return run


def can_trace(fn: Any) -> bool:
    """Whether `fn` is part of TensorFlow or Keras, or is a function that uses only those and its own arguments."""
    if isinstance(fn, tf.types.experimental.GenericFunction):  # The caller has asked for tracing.
        return True
    if (wrapped := getattr(fn, "__wrapped__", None)) is not None and not can_trace(wrapped):
        return False
    if not isinstance(fn, FunctionType):
        return _is_library(type(fn).__module__)
    if _is_library(fn.__globals__.get("__name__", "")):
        return True
    try:
        enclosed = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # A variable that has no value yet.
        return False
    defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    return (
        all(map(_is_library_module, enclosed))
        and all(isinstance(value, Number | str | None) for value in defaults)
        and _uses_only_libraries(fn.__code__, fn.__globals__)
    )


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and _is_library(value.__name__)


def _uses_only_libraries(code: CodeType, variables: dict[str, Any]) -> bool:
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR"):
            return False
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not (
            _is_library_module(variables[name]) if name in variables else name in _BUILT_INS
        ):
            return False
    return all(_uses_only_libraries(inner, variables) for inner in code.co_consts if isinstance(inner, CodeType))


class TracedCall:
    """A Keras model's call as a graph of its own, inside a step that runs eagerly.

    The first call is eager. It builds the model, and shows whether the model adds losses, which cannot leave a graph.
    """

    def __init__(self, model: Any, call: Callable[[list[Any]], Any]) -> None:
        self._model, self._call = model, call
        self._graph = compiled(partial(_with_attachments, call))
        self._adds_losses: bool | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        is_plain = all(isinstance(x, tf.Tensor) and keras_layers.mask_of(x) is None for x in nest.leaves(inputs))
        if self._adds_losses is not False or not is_plain:
            outputs = self._call(inputs)
            self._adds_losses = bool(keras_layers.added_losses(self._model))
            return outputs
        outputs, attachments = self._graph(inputs)
        for output, attached in zip(nest.leaves(outputs), attachments, strict=True):
            keras_layers.attach(output, attached)
        return outputs


def _with_attachments(call: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    outputs = call(inputs)
    return outputs, [keras_layers.attached_to(output) for output in nest.leaves(outputs)]
