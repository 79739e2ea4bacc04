"""Recording constructor arguments, for `repr`, `get_config` and `from_config`."""

import contextlib
import functools
import inspect
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fe_slicing.config._codec import decode, encode
from fe_slicing.config._migrations import changes_since_version_1
from fe_slicing.errors import SlicingError, blaming

CONFIG_VERSION = 2
_classes: dict[str, type] = {}

T = TypeVar("T", bound=type)


def traceable() -> Callable[[T], T]:
    """Make a class, and every subclass of it, record its constructor arguments, defaults included.

    Instances gain `get_config()`, which `from_config` rebuilds, and a `repr` that reads like the call.

    Example:
        >>> @fs.traceable()
        ... class Blur:
        ...     def __init__(self, radius, mode="edge"): ...
        >>> Blur(3)
        Blur(radius=3, mode='edge')
        >>> Blur(3).get_config()["arguments"]
        {'radius': 3, 'mode': 'edge'}
    """

    def decorate(cls: Any) -> Any:
        if not hasattr(cls, "_fe_traceable"):
            cls._fe_traceable = True
            _watch_subclasses(cls)
            if cls.__repr__ is object.__repr__:
                cls.__repr__ = _repr
            if not hasattr(cls, "get_config"):
                cls.get_config = get_config
        _register(cls)
        return cls

    return decorate


def _watch_subclasses(root: Any) -> None:
    own = vars(root).get("__init_subclass__")

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(root, cls).__init_subclass__)(**kwargs)
        _register(cls)

    root.__init_subclass__ = classmethod(init_subclass)


def _name(cls: type) -> str:
    # Built-ins go by their public name, so that stored configs outlive a move between modules.
    module = "fe_slicing" if cls.__module__.startswith("fe_slicing.") else cls.__module__
    return f"{module}.{cls.__qualname__}"


def _register(cls: Any) -> None:
    _classes[_name(cls)] = cls
    # The arguments are recorded in __new__ so that dataclasses work too. A dataclass gets its __init__ after the
    # class is made, and only if it has none yet, so its __init__ cannot be wrapped here.
    if not hasattr(cls.__new__, "_fe_records"):
        cls.__new__ = _recording(cls.__new__, cls.__init__)
    is_built_in = cls.__module__.startswith("fe_slicing.")
    if is_built_in and "__init__" in vars(cls) and not hasattr(cls.__init__, "__wrapped__"):
        cls.__init__ = _signing(cls.__init__)


def _recording(new: Callable[..., Any], init: Callable[..., None]) -> Any:
    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (args or kwargs) and new is object.__new__ and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        self = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
        record_call(self, *args, **kwargs)
        return self

    vars(__new__).update(_fe_records=True, __wrapped__=init)  # inspect.signature(cls) reads __new__ first.
    return staticmethod(__new__)


def record_call(item: Any, /, *args: Any, **kwargs: Any) -> None:
    """Record the constructor arguments that would rebuild `item`."""
    vars(item)["_fe_call"] = (_snapshot(args), _snapshot(kwargs))


def _signing(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a built-in's `__init__` so that its errors name the class, and the attributes that it sets are recorded."""

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        before = set(vars(self))
        with blaming(type(self).__name__):
            init(self, *args, **kwargs)
        vars(self)["_fe_configured"] = {*vars(self).get("_fe_configured", ()), *(vars(self).keys() - before)}

    return __init__


def with_state(*names: str) -> Callable[[T], T]:
    """Mark attributes as state, not configuration: a built-in's constructor sets them, but they change as it runs."""

    def mark(cls: Any) -> Any:
        cls._fe_state = names
        return cls

    return mark


def state_of(item: Any) -> set[str]:
    return set(getattr(item, "_fe_state", ()))


def configuration_of(item: Any) -> set[str]:
    """The attributes that our own constructors set, less those that `with_state` has marked."""
    return set(vars(item).get("_fe_configured", ())) - state_of(item)


def _snapshot(value: Any) -> Any:
    """Copy the containers, so that the record stays true if the caller changes them later."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_snapshot, value))
    return {name: _snapshot(item) for name, item in value.items()} if type(value) is dict else value


def _signature(cls: Any) -> inspect.Signature:
    if cls.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.Signature(list(inspect.signature(cls.__init__).parameters.values())[1:])


def arguments_of(self: Any) -> dict[str, Any]:
    args, kwargs = self._fe_call
    bound = _signature(type(self)).bind(*args, **kwargs)
    bound.apply_defaults()
    found: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        found.update(value if is_keywords else {name: value})
    return found


def defaults_of(self: Any) -> dict[str, Any]:
    parameters = _signature(type(self)).parameters.values()
    return {own.name: own.default for own in parameters if own.default is not own.empty}


def describe(value: Any) -> str:
    """One short line for a value of any size, free of memory addresses."""
    if hasattr(value, "_fe_call") and not isinstance(value, type):
        return repr(value)
    if value is ...:
        return "..."
    if type(value) in (list, tuple):
        items = ", ".join(map(describe, value[:50])) + (", ..." if len(value) > 50 else "")
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if type(value) is dict and len(value) <= 50:
        return "{" + ", ".join(f"{name!r}: {describe(item)}" for name, item in value.items()) + "}"
    if inspect.isroutine(value) or isinstance(value, type):
        return f"<function {getattr(value, '__qualname__', 'unnamed')}>"
    if hasattr(value, "shape") and hasattr(value, "dtype") and len(value.shape):
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    if callable(value) or " at 0x" in repr(value):
        return f"<{type(value).__name__} {getattr(value, 'model_name', '')}".rstrip() + ">"
    short = reprlib.Repr()
    short.maxstring = short.maxother = 300
    return short.repr(value)


def _repr(self: Any) -> str:
    parameters = _signature(type(self)).parameters
    starred = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
    arguments = arguments_of(self)
    by_position = list(parameters)[: list(parameters).index(starred)] if starred and arguments[starred] else []
    parts: list[str] = []
    for name, value in arguments.items():
        if name == starred:
            parts += map(describe, value)
        elif name in by_position or (name in parameters and parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY):
            parts.append(describe(value))
        else:
            parts.append(f"{name}={describe(value)}")
    return f"{type(self).__name__}({', '.join(parts)})"


def _body(self: Any) -> dict[str, Any]:
    def other(value: Any) -> Any:
        return {"$object": _body(value)} if hasattr(value, "_fe_call") else {"$described": describe(value)}

    arguments = {name: encode(value, other) for name, value in arguments_of(self).items()}
    return {"class": _name(type(self)), "arguments": arguments}


def get_config(self: Any) -> dict[str, Any]:
    """The class and its constructor arguments as JSON-ready data, for `from_config`."""
    return {"version": CONFIG_VERSION, **_body(self)}


def from_config(config: Mapping[str, Any]) -> Any:
    """Rebuild an object from its `get_config()`.

    Only traceable classes that the program has already defined are built. Nothing that the config names
    is imported or evaluated.

    Raises:
        SlicingError: For an unknown class or version, or an argument that was only described (a lambda).

    Example:
        >>> fs.from_config(fs.AxisSlicer(axis=2, slice="x").get_config())
        AxisSlicer(axis=2, slice='x', unslice=(), mode=None, ds_id=None)
    """
    if not isinstance(config, Mapping):
        raise TypeError(f"from_config takes the dict that get_config returns, not {type(config).__name__}.")
    if config.get("version") not in range(1, CONFIG_VERSION + 1):
        raise SlicingError(
            f"This config has version {config.get('version')!r}, and this fe_slicing reads versions 1 to "
            f"{CONFIG_VERSION}. Pass what get_config returned, or upgrade fe_slicing."
        )
    return _rebuild(config, config["version"])


def _rebuild(body: Any, version: int) -> Any:
    if not isinstance(body, Mapping) or not isinstance(body.get("arguments"), Mapping):
        raise SlicingError(f"A config needs a 'class' and a dict of 'arguments', but got {describe(body)}.")
    name = str(body.get("class"))
    package = sys.modules["fe_slicing"]
    if name.removeprefix("fe_slicing.") in package.__all__:
        getattr(package, name.removeprefix("fe_slicing."))  # Our own classes register when they are first used.
    cls = _classes.get(name)
    if cls is None:
        raise SlicingError(
            f"The class {body.get('class')!r} is not registered. Import the module that defines it first, "
            "and give it @traceable() if it has no traceable base."
        )
    arguments = {name: _rebuild_argument(cls, name, data, version) for name, data in body["arguments"].items()}
    changes = changes_since_version_1(cls, arguments) if version == 1 else {}
    # A subclass may not accept an added argument, or may pass it to its base class itself. So each argument that the
    # config lacks is tried, and is kept only if the constructor accepts it.
    arguments.update({name: value for name, value in changes.items() if name in arguments})
    for name in [name for name in changes if name not in arguments]:
        with contextlib.suppress(TypeError):
            _constructed(cls, {**arguments, name: changes[name]})
            arguments[name] = changes[name]
    return _constructed(cls, arguments)


def _constructed(cls: type, given: Mapping[str, Any]) -> Any:
    arguments = dict(given)
    bound = _signature(cls).bind_partial()
    for name, parameter in bound.signature.parameters.items():
        if name in arguments and parameter.kind is not parameter.VAR_KEYWORD:
            bound.arguments[name] = arguments.pop(name)
    return cls(*bound.args, **bound.kwargs, **arguments)


def _rebuild_argument(cls: type, name: str, data: Any, version: int) -> Any:
    def other(tag: str, body: Any) -> Any:
        if tag == "$object":
            return _rebuild(body, version)
        raise SlicingError(
            f"{cls.__name__}'s argument {name!r} cannot be rebuilt: the config only describes it, as {body}. "
            "Put the real value in its place in the config's 'arguments'."
        )

    return decode(data, other)
