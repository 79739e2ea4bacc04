"""Nested containers: mappings, tuples, lists, dataclasses, and the registered pytrees of torch and JAX.

Tree libraries treat an unregistered dict subclass (what Hugging Face models return) as a leaf, and split a list of
strings into its items. In a batch, the dict must be a container and the list a leaf, so this module does its own walk.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from numbers import Number
from typing import Any

from fe_slicing._containers import as_pytree, is_standard
from fe_slicing._containers import children as children
from fe_slicing._containers import rebuilder as rebuilder
from fe_slicing.errors import SlicingError


@lru_cache(maxsize=256)
def _is_container_type(kind: type) -> bool | None:
    """Whether a class is a container. None if that depends on the pytree registries, which can change at any time."""
    if hasattr(kind, "shape") and not issubclass(kind, tuple):  # A SciPy DOK matrix is a dict.
        return False
    if is_standard(kind):
        return kind.__name__ != "SparseTensorValue"  # TensorFlow's is a named tuple.
    package = str(kind.__module__).partition(".")[0]
    return False if package in sys.stdlib_module_names or hasattr(kind, "__array__") else None


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, str | bytes | Number) or _is_plain_list(item) for item in value
    )


def is_nest(value: Any) -> bool:
    """Whether `value` is a container to walk into. A list of numbers or strings is a leaf, like an array."""
    kind: type = type(value)
    if not (is_container := _is_container_type(kind)):
        return is_container is None and as_pytree(value) is not None
    try:
        return not _is_plain_list(value)
    except RecursionError:
        raise too_deep() from None


def too_deep() -> SlicingError:
    return SlicingError(
        "a nest of dicts, lists and tuples is too deep to walk, or contains itself. Flatten it. If it is not to be "
        "cut, bind it to the function with functools.partial."
    )


class Structure:
    """The form of a nest without its leaves."""

    def __init__(self, value: Any) -> None:
        self.is_leaf = not is_nest(value)
        self._kind = type(value)
        try:
            self._parts = {} if self.is_leaf else {k: Structure(v) for k, v in children(value).items()}
        except RecursionError:
            raise too_deep() from None
        self._rebuild = None if self.is_leaf else rebuilder(value)

    def paths(self, root: str = "") -> list[str]:
        """Where each leaf is, written as Python would index it."""
        if self.is_leaf:
            return [root]
        return [path for name, part in self._parts.items() for path in part.paths(root + self._step(name))]

    def steps(self) -> list[tuple[Any, ...]]:
        """Where each leaf is, as the names and positions that lead to it."""
        return [()] if self.is_leaf else [(name, *rest) for name, part in self._parts.items() for rest in part.steps()]

    def leaves(self, value: Any, root: str = "") -> list[Any]:
        """The leaves of a nest that must have this form. Mapping entries are matched by name."""
        if self.is_leaf:
            if is_nest(value):
                raise self._mismatch(value, root)
            return [value]
        if type(value) is not self._kind or (entries := children(value)).keys() != self._parts.keys():
            raise self._mismatch(value, root)
        found: list[Any] = []
        for name, part in self._parts.items():
            entry = entries[name]
            if part.is_leaf and not is_nest(entry):
                found.append(entry)
            else:
                found += part.leaves(entry, root + self._step(name))
        return found

    def build(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)  # Shared by all parts, each of which takes its own leaves from it.
        if self._rebuild is None:
            return next(remaining)
        return self._rebuild({name: part.build(remaining) for name, part in self._parts.items()})

    def _step(self, name: Any) -> str:
        fields = getattr(self._kind, "_fields", None)
        return f".{fields[name]}" if fields else f"[{name!r}]"

    def _mismatch(self, value: Any, root: str) -> SlicingError:
        expected = "a single value" if self.is_leaf else f"a {self._kind.__name__} of {list(self._parts)}"
        came = f"a {type(value).__name__}" + (f" of {list(children(value))}" if is_nest(value) else "")
        return SlicingError(
            f"the structure differs at {root or 'the top level'}: expected {expected}, like the first one, "
            f"but got {came}. Give them all the same structure."
        )


def leaves(value: Any) -> list[Any]:
    if not is_nest(value):
        return [value]
    try:
        return [leaf for child in children(value).values() for leaf in leaves(child)]
    except RecursionError:
        raise too_deep() from None


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    if not is_nest(value):
        return fn(value)
    try:
        return rebuilder(value)({name: map_leaves(fn, child) for name, child in children(value).items()})
    except RecursionError:
        raise too_deep() from None


def map_columns(fn: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    """Call `fn` on the matching leaves of several nests, giving one nest."""
    structure = Structure(values[0])
    return structure.build(map(fn, zip(*map(structure.leaves, values), strict=True)))
