"""Finding the models that a function may call: in its closure, its globals, its arguments and its attributes."""

import functools
import os
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100  # Of one container.
_PLAIN = (str, bytes, int, float, complex, type(None), types.ModuleType, types.BuiltinFunctionType)


def reachable(start: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that `start` refers to, nearest first. It does not look inside those, and runs no code."""
    found, seen, waiting = [], {id(start)}, deque([start])
    while waiting:
        if is_wanted(item := waiting.popleft()):
            found.append(item)
        elif len(seen) < _MOST_OBJECTS:
            for other in _referents(item):
                if not isinstance(other, _PLAIN) and id(other) not in seen:
                    seen.add(id(other))
                    waiting.append(other)
    return found


def _referents(item: Any) -> Iterable[Any]:
    if isinstance(item, types.FunctionType):
        return _of_function(item)
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, dict | list | tuple | set | frozenset | deque):
        return list(islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS))
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_users(item) else ()
    if hasattr(type(item), "__array__"):  # Data, which may be a large graph.
        return ()
    return [*_attributes(item).values(), type(item)]


def _attributes(item: Any) -> Mapping[str, Any]:
    try:
        return vars(item)
    except TypeError:
        return {}


def _of_function(fn: types.FunctionType) -> Iterator[Any]:
    yield from (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    for cell in fn.__closure__ or ():
        if cell != types.CellType():  # An empty cell has no contents yet.
            yield cell.cell_contents
    if not _is_installed(fn.__code__.co_filename):  # A library's globals hold none of the caller's models.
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
    return not is_ours and any(not _is_installed(method.__code__.co_filename) for method in methods)


@functools.lru_cache(maxsize=1024)
def _is_installed(filename: str) -> bool:
    folders = [sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")]
    return filename.startswith((*folders, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen"))
