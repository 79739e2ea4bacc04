"""Finding the wrapper of a value. The built-in ones are loaded when one of their arrays is first seen."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_tensor_like, shape_of
from fe_slicing.wrappers._base import Wrapper, applies, is_picture
from fe_slicing.wrappers._proxies import PROXIES

_BUILT_IN = {"monai": "_monai", "xarray": "_xarray", "PIL": "_pillow", "rasterio": "_rasterio"}
_registered: dict[type, Wrapper] = {}
_by_type: dict[type, Wrapper | None] = {}


def register_wrapper(wrapper: Wrapper) -> None:
    """Add a kind of wrapped array. It takes priority over the built-in ones, and replaces a wrapper of the same class.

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
    """The leaves of a nest, where a wrapped array counts as a leaf even if it is a container."""
    if wrapper_of(value) is not None or not nest.is_nest(value):
        return [value]
    try:
        return [part for child in nest.children(value).values() for part in parts_of(child)]
    except RecursionError:
        raise nest.too_deep() from None


def arrays_among(arguments: Mapping[Any, Any]) -> list[Any]:
    """The arguments that a slicer with no keys cuts. A PIL image is cut only if there is no other array."""

    def is_array(part: Any) -> bool:
        if is_tensor_like(part) or wrapper_of(part) is PROXIES:
            return bool(shape_of(part))
        return (wrapper := wrapper_of(part)) is not None and not is_picture(wrapper)

    arrays = [key for key, value in arguments.items() if any(map(is_array, parts_of(value)))]
    return arrays or [key for key, value in arguments.items() if any(map(is_picture, map(wrapper_of, parts_of(value))))]


def bare(by_name: bool, x: Any) -> Any:
    """Prepare a wrapped array for cutting: check it, and unwrap it if its wrapper applies."""
    wrapper: Any = wrapper_of(x)
    x = wrapper._fe_checked(x)
    return wrapper.unwrap(x) if applies(wrapper, by_name) else x


def map_parts(fn: Callable[[Any], Any], value: Any, is_chosen: Callable[[Any], Any] = wrapper_of) -> Any:
    """Apply `fn` to the chosen parts of a nest, by default the wrapped arrays.

    A nest with no chosen part is returned as it is, without being rebuilt.
    """
    parts = parts_of(value)
    if not any(map(is_chosen, parts)):
        return value
    if parts[0] is value:
        return fn(value)
    children = nest.children(value)
    return nest.rebuilder(value)({name: map_parts(fn, child, is_chosen) for name, child in children.items()})
