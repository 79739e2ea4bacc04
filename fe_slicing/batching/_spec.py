"""Specs: the kind, shape and dtype of a value, without its data."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing._containers import bare, is_standard
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._kinds import ragged_origin
from fe_slicing.backend._places import as_tensor, dtype_of, is_lazy, shape_of
from fe_slicing.config._arguments import integer
from fe_slicing.errors import SlicingError


class Spec:
    """What `spec_of` returns. Specs are immutable, and can be compared, hashed and pickled.

    The spec of a nest is a container of the same kind that holds the specs of its leaves. The container also has the
    attributes and methods of a Spec.

    Attributes:
        shape: A tuple, with None for a length that is unknown or ragged. For the value None, the shape is None.
        dtype: The framework's own dtype object. For a dataset and for the value None, the dtype is None.
        element_spec: For a dataset, the spec of its elements.

    Example:
        >>> spec = fs.spec_of(np.zeros(3, "float32")).batch(None)
        >>> spec, spec.unbatch().shape
        (Spec(dense np float32, shape=(None, 3)), (3,))
    """

    __slots__ = ()
    shape: Any
    dtype: Any

    def batch(self, size: int | None) -> "Spec":
        """The spec of `size` such values, batched. None stands for any size."""
        size = None if size is None else integer(size, "size", 0)
        return self._reshaped(lambda shape: (size, *shape))

    def unbatch(self) -> "Spec":
        """The spec of one element. Every leaf needs a first axis, and their lengths must agree."""
        leading_length(dict(self._shapes("")))
        return self._reshaped(lambda shape: shape[1:])

    def _reshaped(self, fn: Callable[[Any], Any]) -> "Spec":
        container = type(self).__mro__[1]
        return _nest_spec(container, {name: part._reshaped(fn) for name, part in nest.children(self).items()})

    def _shapes(self, root: str) -> list[tuple[str, Any]]:
        return [found for name, part in nest.children(self).items() for found in part._shapes(f"{root}[{name!r}]")]


def leading_length(shapes: Mapping[str, tuple[Any, ...]]) -> int | None:
    """The leaves' common length on the first axis, or None if no length is known. Unequal lengths are refused."""
    for path, shape in shapes.items():
        if not shape:
            raise SlicingError(
                f"Cannot unbatch {path or 'the value'}: it is a scalar, of rank 0. Give every leaf a batch axis."
            )
    known = {path: shape[0] for path, shape in shapes.items() if shape[0] is not None}
    if len(set(known.values())) > 1:
        lengths = ", ".join(f"{path} has {length}" for path, length in known.items())
        raise SlicingError(
            f"Cannot unbatch leaves whose leading lengths differ: {lengths}. Give each one row per element."
        )
    return next(iter(known.values()), None)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LeafSpec(Spec):
    kind: str
    framework: str | None
    shape: Any = None
    dtype: Any = None
    element_spec: Spec | None = None

    def _reshaped(self, fn: Callable[[Any], Any]) -> Spec:
        return self if self.shape is None else dataclasses.replace(self, shape=fn(self.shape))

    def _shapes(self, root: str) -> list[tuple[str, Any]]:
        return [] if self.shape is None else [(root, self.shape)]

    @property
    def sort(self) -> str:
        """Everything but the shape, in words."""
        if self.kind == "dataset":
            return f"dataset of {self.element_spec!r}"
        if self.kind == "none":
            return "None"
        return f"{self.kind} {self.framework} {dtype_of(self)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeafSpec) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.element_spec if self.kind == "dataset" else self.sort, self.shape

    def __repr__(self) -> str:
        return "Spec(None)" if self.kind == "none" else f"Spec({self.sort}, shape={self.shape})"


@cache
def _nest_class(container: type) -> type:
    def field(name: str) -> property:
        return property(lambda self: _build(container, {k: getattr(v, name) for k, v in nest.children(self).items()}))

    members: dict[str, Any] = {
        "__hash__": lambda self: hash(frozenset(nest.children(self).items())),
        "__reduce_ex__": lambda self, protocol: (_nest_spec, (container, nest.children(self))),
    }
    own_fields = getattr(container, "_fields", None) or getattr(container, "__dataclass_fields__", ())
    members.update({name: field(name) for name in ("shape", "dtype") if name not in own_fields})
    return type(container.__name__, (container, Spec), members)


def _build(cls: Any, entries: dict[Any, Any]) -> Any:
    made = bare(cls, entries)
    for name in entries if not isinstance(made, dict | list | tuple) else ():
        object.__setattr__(made, name, entries[name])
    return made


def _nest_spec(container: Any, entries: dict[Any, Spec]) -> Spec:
    plain: Any = dict if issubclass(container, Mapping) or not is_standard(container) else container
    return _build(_nest_class(plain), entries)


def _gathered(value: Any, spec_of_leaf: Callable[[Any], Any] = lambda spec: spec) -> Spec:
    """Turn a nest into one Spec, applying `spec_of_leaf` to each leaf.

    By default the leaves stay as they are, so they must already be specs or None.
    """
    if not nest.is_nest(value):
        return spec_of_leaf(value)
    return _nest_spec(type(value), {name: _gathered(part, spec_of_leaf) for name, part in nest.children(value).items()})


def spec_of(value: Any) -> Spec:
    """The spec of a dense, sparse or ragged tensor, a string, None, a dataset, or a nest of those.

    Example:
        >>> fs.spec_of({"pixels": np.zeros((8, 3), "uint8"), "note": None}).unbatch()
        {'pixels': Spec(dense np uint8, shape=(3,)), 'note': Spec(None)}
    """
    try:
        return _gathered(value, leaf_spec)
    except RecursionError:
        raise nest.too_deep() from None


def declared_spec(source: Any) -> Spec | None:
    """The spec of a dataset's elements, if it states one."""
    datasets = registry.datasets_of(source)
    return _gathered(datasets.declared_spec(source, _declared_leaf)) if datasets else None


def _declared_leaf(kind: str, framework: str | None, shape: Any, dtype: Any, element_spec: Any = None) -> LeafSpec:
    return LeafSpec(kind, framework, shape, dtype, _gathered(element_spec))


def leaf_spec(leaf: Any) -> LeafSpec:
    if leaf is None:
        return LeafSpec("none", None)
    if (kind := registry.kind_of(leaf)) is not None:
        return LeafSpec(kind.name, kind.framework, kind.shape(leaf), kind.as_tensor(leaf).dtype)
    if registry.find(leaf) is None and (datasets := registry.datasets_of(leaf)) is not None:
        return LeafSpec("dataset", None, (), None, declared_spec(leaf) or spec_of(next(datasets.iterate(leaf), None)))
    tensor = leaf if is_lazy(leaf) else as_tensor(leaf)
    shape, backend = shape_of(tensor), registry.find(tensor)
    framework = backend.name if backend else "np"
    if ragged_origin(leaf) is not None:
        return LeafSpec("ragged", framework, (None, *shape[1:]), tensor.dtype)
    if framework == "np" and tensor.dtype.kind in "OSU":
        return _object_spec(tensor, shape)
    return LeafSpec("dense", framework, shape, tensor.dtype)


def _object_spec(array: Any, shape: tuple[int, ...]) -> LeafSpec:
    """The spec of a NumPy array of strings or objects.

    Strings get the same dtype whatever their length. An array of datasets counts as a batch of datasets.
    """
    item = np.asarray(array).flat[0] if array.dtype.kind == "O" and 0 not in shape else None
    if item is not None and registry.datasets_of(item) is not None:
        return dataclasses.replace(leaf_spec(item), shape=shape)
    kind = "U" if isinstance(item, str) else "S" if isinstance(item, bytes) else array.dtype.kind
    return LeafSpec("dense", "np", shape, np.dtype(kind))
