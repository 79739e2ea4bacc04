"""Finding the backend of a tensor, a model or a name, without importing a framework that is not in use."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

from fe_slicing import nest
from fe_slicing.backend._base import Backend
from fe_slicing.backend._kinds import Datasets, Kind, Ragged
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._training import Trainer
from fe_slicing.errors import SlicingError, require

_MODULES = {"torch": "torch", "tf": "tensorflow", "jax": "jax"}
_PARTS = {
    "_training": ("torch", "tf"),
    "_loss_maths": ("torch", "tf"),
    "_taps": ("torch", "tf"),
    "_random": ("torch",),
    "_training_mode": ("torch",),
}
_registered: dict[str, Backend] = {}
_by_type: dict[type, Backend | None] = {}

T = TypeVar("T")


def register_backend(backend: Backend) -> None:
    """Add a framework. It takes priority over the built-in backends, and replaces a registered one of the same name.

    Args:
        backend: An instance of a `Backend` subclass. That class has a full example.

    Example:
        >>> fs.register_backend(np)
        Traceback (most recent call last):
        TypeError: register_backend takes an instance of a Backend subclass, but got module.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend takes an instance of a Backend subclass, but got {type(backend).__name__}.")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or name in ("", NUMPY.name, *_MODULES):
        raise SlicingError(f"{type(backend).__name__}.name is {name!r}. Give it a name of its own.")
    _registered[name] = backend
    _by_type.clear()


@cache
def _module(framework: str, part: str) -> Any:
    return importlib.import_module(f"fe_slicing.backend._{framework}.{part}")


def _built_in(framework: str) -> Backend:
    return _module(framework, "_arrays").BACKEND


def part_of(backend: Backend | None, part: str) -> Any:
    """The module called `part` in the backend's folder, or None if there is no such module."""
    return _module(_MODULES[backend.name], part) if backend and backend.name in _PARTS[part] else None


def trainer_for(backend: Backend | None) -> Trainer | None:
    return module.TRAINER if (module := part_of(backend, "_training")) else None


def loaded() -> Iterator[Backend]:
    """The backends whose frameworks the program has imported."""
    yield from reversed(list(_registered.values()))
    yield NUMPY
    yield from (_built_in(module) for module in _MODULES.values() if sys.modules.get(module))


def installed() -> list[str]:
    """The names of the built-in backends whose frameworks can be imported."""
    return [NUMPY.name, *(name for name, module in _MODULES.items() if importlib.util.find_spec(module))]


def named(name: str) -> Backend:
    if name == NUMPY.name:
        return NUMPY
    if name in _registered:
        return _registered[name]
    if name not in _MODULES:
        raise SlicingError(f"Unknown framework {name!r}. Choose from {[NUMPY.name, *_MODULES, *_registered]}.")
    require(_MODULES[name], _MODULES[name])
    return _built_in(_MODULES[name])


def find(x: Any) -> Backend | None:
    """The backend of a dense tensor in memory; None for anything else."""
    try:
        backend = _by_type[type(x)]
    except KeyError:
        backend = _by_type[type(x)] = next((backend for backend in loaded() if backend.owns(x)), None)
    return None if backend is not None and backend._has_layouts and not backend._is_dense(x) else backend


@lru_cache(maxsize=256)
def _kinds_module(cls: type) -> Any:
    """The `_sparse` module of the framework that a type comes from, or None."""
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("torch", "tensorflow") or base.__module__.startswith("scipy.sparse"):
            return _module("numpy" if package == "scipy" else package, "_sparse")
    return None


def kind_of(x: Any) -> Kind | None:
    """The kind of a sparse or ragged tensor; None for anything else."""
    cls: type = type(x)
    module = _kinds_module(cls)
    return None if module is None else module.kind_of(x)


def datasets_of(x: Any) -> Datasets | None:
    """The adapter that reads `x`, if `x` is a framework's dataset or loader."""
    cls: type = type(x)
    datasets = getattr(_kinds_module(cls), "DATASETS", None)
    return datasets if datasets is not None and datasets.owns(x) else None


def ragged_kind(backend: Backend) -> Ragged | None:
    cls: type = type(backend.full((), 0, "float32"))
    return getattr(_kinds_module(cls), "RAGGED", None)


def backend_of(x: Any) -> Backend:
    backend = find(x)
    if backend is None:
        if (kind := kind_of(x)) is not None:
            raise TypeError(
                f"Expected a dense array, but got a {kind.name} one. Only axis 0 of those can be cut and joined."
            )
        raise TypeError(
            f"Expected a NumPy, torch, TensorFlow or JAX array, but got {type(x).__name__}. "
            "Convert it, or add its framework with register_backend."
        )
    return backend


def common_backend(xs: Sequence[Any]) -> Backend:
    backends = {backend_of(x) for x in xs}
    if len(backends) > 1:
        raise mixed_frameworks(*backends)
    return backends.pop()


def mixed_frameworks(*backends: Backend) -> TypeError:
    names = " and ".join(sorted(backend.name for backend in backends))
    return TypeError(f"Cannot mix frameworks in one call, but got {names}. Convert them with to_tensor.")


def of_model(model: Any) -> Backend | None:
    """The backend of a torch module or a Keras model; None for any other callable."""
    for base in type(model).__mro__:
        module = {"torch": "torch", "keras": "tensorflow"}.get(base.__module__.partition(".")[0])
        if module and sys.modules.get(module) and _module(module, "_training").TRAINER.owns(model):
            return _built_in(module)
    return None


def trainer_of(model: Any) -> Trainer | None:
    return trainer_for(of_model(model))


def is_traced(x: Any) -> bool:
    return (backend := find(x)) is not None and backend.is_traced(x)


def is_under_tracing(data: Any) -> bool:
    return any(backend.is_tracing() for backend in loaded()) or any(map(is_traced, nest.leaves(data)))


def hides_values(x: Any) -> bool:
    return (backend := find(x)) is not None and backend._hides_values(x)


def can_be_checked(data: Any) -> bool:
    """Whether a check may read the values, and make extra calls of the model."""
    return not is_under_tracing(data) and not any(map(hides_values, nest.leaves(data)))


def refuse_under_tracing(what: str, data: Any) -> None:
    if is_under_tracing(data):
        raise SlicingError(f"{what} cannot work under tf.function or jit. Call it eagerly, and compile only the model.")


def is_out_of_memory(error: BaseException) -> bool:
    return any(backend.is_out_of_memory(error) for backend in loaded())


def never_rewritten(code: T) -> T:
    """Keep TensorFlow's AutoGraph from rewriting a function, or calls to a class's instances."""
    code.autograph_info__ = None  # type: ignore[attr-defined]
    return code
