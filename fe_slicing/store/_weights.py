"""Finding the weights that a function uses, wherever it keeps its models, and telling whether they have changed."""

import contextlib
import dis
import functools
import inspect
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._reachable import bound_values
from fe_slicing.backend._weights import may_have_weights, opened_model, values_of
from fe_slicing.sources._locations import is_dead_end, is_users, is_users_module
from fe_slicing.store._checksums import checksum

_MOST_OBJECTS = 200_000
_MOST_ITEMS = 10_000  # A longer list or dict holds data, not layers.
_LARGEST_STATE = 1 << 12  # Counters and running totals have fewer cells than this.
_PLAIN = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic)


class Weights:
    """The weights that can be reached from `roots`. Make it before the model's first call.

    Small tensors that the first call changes, such as counters, are the model's state and not its weights.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._small_before = Counter(_checksums(filter(_is_small, _Search(roots).weights())))

    def checksums(self) -> list[str]:
        """A checksum for each weight. Use it after the model's first call, in which a model may create its weights."""
        weights, before = _Search(self._roots).weights(), self._small_before
        small = Counter(_checksums(filter(_is_small, weights)))
        large = [weight for weight in weights if not _is_small(weight)]
        return sorted([*(small & before if before else small).elements(), *_checksums(large)])


def replaced_weights(then: Sequence[str], now: Sequence[str]) -> int:
    """How many tensors were replaced by others. Merely finding more tensors, or fewer, does not count."""
    return min((Counter(then) - Counter(now)).total(), (Counter(now) - Counter(then)).total())


def _is_small(weight: Any) -> bool:
    return math.prod(length or 1 for length in weight.shape) < _LARGEST_STATE


def _checksums(weights: Iterable[Any]) -> Iterator[str]:
    """float64 is hashed as float32, so that a model that was widened to float64 counts as the same model."""
    for weight in weights:
        try:
            values = values_of(weight)
        except (TypeError, RuntimeError):  # A packed or sharded tensor may have no form in NumPy.
            continue
        with np.errstate(all="ignore"):
            values = values.astype("float32") if values.dtype == "float64" else values
        yield f"{checksum(values):08x}"


class _Search:
    """Follows what a function can use: its closure and defaults, and the globals and attributes that it names.

    Library code is not inspected, so every attribute of a library's object is followed. Attributes are read statically,
    so that no property or other code of the objects runs.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._waiting = deque(roots if may_have_weights() else ())
        self._seen: dict[int, Any] = {}  # Each object is kept alive, so that its id cannot be reused.
        self._names = {"__call__", "__wrapped__"}
        self._holders: list[tuple[Any, set[str]]] = []  # The user's objects, with the names tried on each.

    def weights(self) -> list[Any]:
        found: dict[int, Any] = {}
        while (self._waiting or self._follow_names()) and len(self._seen) < _MOST_OBJECTS:
            item = self._waiting.popleft()
            if id(item) in self._seen or issubclass(type(item), _PLAIN):
                continue
            self._seen[id(item)] = item
            with contextlib.suppress(Exception):  # An object that cannot be looked into must not stop the job.
                weights, parts = opened_model(item) or ([], self._parts(item))
                found.update((id(weight), weight) for weight in weights)
                self._waiting.extend(parts)
        return list(found.values())

    def _follow_names(self) -> bool:
        """Queue the attributes of the user's objects that any code so far has named. Returns whether there were any."""
        for holder, tried in self._holders:
            self._waiting.extend(_attribute(holder, name) for name in sorted(self._names - tried))
            tried |= self._names
        return bool(self._waiting)

    def _parts(self, item: Any) -> list[Any]:
        kind = type(item)
        if kind is FunctionType:
            return self._parts_of_function(item)
        if issubclass(kind, MethodType | functools.partial):
            return bound_values(item)
        if issubclass(kind, property | staticmethod | classmethod):
            return [item.fget if issubclass(kind, property) else item.__func__]
        if issubclass(kind, dict | list | tuple):
            return [] if len(item) > _MOST_ITEMS else list(dict.values(item) if issubclass(kind, dict) else item)
        is_namespace = issubclass(kind, ModuleType | type)
        home = item.__name__ if kind is ModuleType else item.__module__ if issubclass(kind, type) else kind.__module__
        if is_users_module(home):
            self._holders.append((item, set()))
            return list(nest.children(item).values()) if not is_namespace and _is_pytree(item) else []
        if is_namespace or is_dead_end(item):
            return []
        if (wrapped := _attribute(item, "__wrapped__")) is not None:  # A compiled function also holds its caches.
            return [wrapped]
        return list(_attributes(item))

    def _parts_of_function(self, function: Any) -> list[Any]:
        parts = [*bound_values(function), vars(function).get("__wrapped__")]
        if is_users(function):
            for step in _instructions(function.__code__):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    parts.append(function.__globals__.get(step.argval))
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                    self._names.add(step.argval)
        return parts


def _is_pytree(item: Any) -> bool:
    """Whether to follow all of an object's fields. A library may use fields that the user's code never names."""
    return nest.is_nest(item) and not callable(item)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _attribute(item: Any, name: str) -> Any:
    found = inspect.getattr_static(item, name, None)
    if type(found) is not MemberDescriptorType:
        return found
    try:
        return found.__get__(item)
    except (AttributeError, TypeError):  # The slot is empty, or `item` is the class.
        return None


def _attributes(item: Any) -> Iterator[Any]:
    try:
        yield from list(object.__getattribute__(item, "__dict__").values())
    except AttributeError:
        yield from (_attribute(item, name) for name in getattr(type(item), "__slots__", ()))
