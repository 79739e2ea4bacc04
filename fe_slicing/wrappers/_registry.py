"""Finding the wrapper of a value. The built-in ones are loaded when one of their arrays is first seen."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_tensor_like, shape_of
from fe_slicing.wrappers._base import Wrapper, is_picture
from fe_slicing.wrappers._proxies import PROXIES

_BUILT_IN = {"monai": "_monai", "xarray": "_xarray", "PIL": "_pillow"}
_registered: dict[type, Wrapper] = {}
_by_type: dict[type, Wrapper | None] = {}


def register_wrapper(wrapper: Wrapper) -> None:
    """Add a kind of wrapped array. It is asked before the built-in ones, and replaces an added one of its class.

    Args:
        wrapper: An instance of a `Wrapper` subclass. That class has a full example.

    Example:
        >>> fs.register_wrapper(np)
        Traceback (most recent call last):
        TypeError: register_wrapper takes an instance of a Wrapper subclass, but got module.
    """
    if not isinstance(wrapper, Wrapper):
        came = f"the class. Call it: {wrapper.__name__}()" if isinstance(wrapper, type) else type(wrapper).__name__
        raise TypeError(f"register_wrapper takes an instance of a Wrapper subclass, but got {came}.")
    _registered[type(wrapper)] = wrapper
    _by_type.clear()


def _candidates(kind: type) -> Iterator[Wrapper]:
    yield from reversed(_registered.values())
    for base in kind.__mro__:
        if name := _BUILT_IN.get(str(base.__module__).partition(".")[0]):
            yield importlib.import_module(f"fe_slicing.wrappers.{name}").WRAPPER
    yield PROXIES


def wrapper_of(x: Any) -> Wrapper | None:
    try:
        return _by_type[type(x)]
    except KeyError:
        return _by_type.setdefault(type(x), next((own for own in _candidates(type(x)) if own.owns(x)), None))


def parts_of(value: Any) -> list[Any]:
    """The leaves of a nest, where a wrapped array is one even if it is a container."""
    if wrapper_of(value) is not None or not nest.is_nest(value):
        return [value]
    try:
        return [part for child in nest.children(value).values() for part in parts_of(child)]
    except RecursionError:
        raise nest.too_deep() from None


def arrays_among(arguments: Mapping[Any, Any]) -> list[Any]:
    """The arguments that a slicer with no keys cuts. A picture beside an array may be a style, to be passed whole."""

    def is_array(part: Any) -> bool:
        if is_tensor_like(part) or wrapper_of(part) is PROXIES:
            return bool(shape_of(part))
        return (wrapper := wrapper_of(part)) is not None and not is_picture(wrapper)

    arrays = [key for key, value in arguments.items() if any(map(is_array, parts_of(value)))]
    return arrays or [key for key, value in arguments.items() if any(map(is_picture, map(wrapper_of, parts_of(value))))]


def map_wrapped(fn: Callable[[Wrapper, Any], Any], value: Any) -> Any:
    """A nest with `fn` of each wrapped array in it. One that has none is returned as it is."""
    if (wrapper := wrapper_of(value)) is not None:
        return fn(wrapper, value)
    if not any(map(wrapper_of, parts_of(value))):
        return value
    return nest.rebuilder(value)({name: map_wrapped(fn, child) for name, child in nest.children(value).items()})
