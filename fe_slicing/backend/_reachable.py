"""Finding the models that a function may call: in its closure, its globals, its arguments and its attributes."""

import functools
import gc
import os
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100  # The most items that are followed in one container.
_PLAIN = (str, bytes, int, float, complex, type(None), types.ModuleType, types.BuiltinFunctionType)


def reachable(start: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that are reachable from `start`, nearest first.

    The search runs none of the objects' code, and does not look inside a wanted object.
    """
    found, seen, waiting = [], {id(start)}, deque([start])
    while waiting:
        if is_wanted(item := waiting.popleft()):
            found.append(item)
        elif len(seen) < _MOST_OBJECTS:
            for other in _referents(item):
                if id(other) not in seen and (not isinstance(other, _PLAIN) or is_wanted(other)):
                    seen.add(id(other))
                    waiting.append(other)
    return found


def bound_values(fn: Any) -> list[Any]:
    """The objects that a function, a method or a partial carries with it. Globals are not included."""
    if isinstance(fn, types.MethodType):
        return [fn.__self__, fn.__func__]
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords]
    cells = [cell for cell in fn.__closure__ or () if cell != types.CellType()]  # An unset variable's cell is empty.
    return [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values(), *(cell.cell_contents for cell in cells)]


def _referents(item: Any) -> Iterable[Any]:
    if isinstance(item, types.FunctionType):
        return [*bound_values(item), *_named_globals(item)]
    if isinstance(item, types.MethodType | functools.partial):
        return bound_values(item)
    if isinstance(item, dict | list | tuple | set | frozenset | deque):
        return list(islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS))
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_users(item) else ()
    if hasattr(type(item), "__array__"):  # An array is data, and may refer to a large graph of objects.
        return ()
    try:
        return [*vars(item).values(), type(item)]
    except TypeError:  # It has no __dict__.
        return gc.get_referents(item) if hasattr(type(item), "__slots__") else [type(item)]


def _named_globals(fn: types.FunctionType) -> Iterator[Any]:
    if not is_installed(fn.__code__.co_filename):  # A library's globals hold none of the caller's models.
        names = _names_in(fn.__code__)
        for value in (fn.__globals__[name] for name in names if name in fn.__globals__):
            yield value
            if isinstance(value, types.ModuleType):
                yield from (vars(value)[name] for name in names if name in vars(value))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for own in code.co_consts if isinstance(own, types.CodeType) for name in _names_in(own))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@functools.lru_cache(maxsize=1024)
def _is_users(cls: type) -> bool:
    methods = [own for own in vars(cls).values() if isinstance(own, types.FunctionType)]
    is_ours = cls.__module__.startswith("fe_slicing.")
    return not is_ours and any(not is_installed(method.__code__.co_filename) for method in methods)


@functools.lru_cache(maxsize=1024)
def is_installed(filename: str) -> bool:
    """Whether a file is part of Python, of an installed library or of fe_slicing, and so is not the user's code."""
    folders = [sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")]
    return filename.startswith((*folders, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen"))
