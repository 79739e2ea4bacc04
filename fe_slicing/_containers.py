"""Taking one container apart, and making another of the same type with new entries.

The new container is made without its constructor where possible, since a constructor that scales or converts its
arguments would do so a second time.
"""

import contextlib
import dataclasses
import dis
import inspect
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError

Entries = dict[Any, Any]
Rebuild = Callable[[Entries], Any]
_ABSENT = object()


def is_standard(kind: type) -> bool:
    return issubclass(kind, Mapping | tuple | list) or dataclasses.is_dataclass(kind)


def as_pytree(value: Any) -> tuple[Entries, Rebuild] | None:
    """The entries of a torch or JAX pytree, and a function that rebuilds it; else None. It imports neither library."""
    torch, jax = sys.modules.get("torch.utils._pytree"), sys.modules.get("jax.tree_util")
    if torch is not None and (node := torch.SUPPORTED_NODES.get(type(value))) is not None:
        parts, context = node.flatten_fn(value)
        return dict(enumerate(parts)), lambda entries: node.unflatten_fn(list(entries.values()), context)
    if jax is not None and not jax.all_leaves([value]):
        parts, tree = jax.tree_flatten(value, is_leaf=lambda part: part is not value)
        return dict(enumerate(parts)), lambda entries: tree.unflatten(entries.values())
    return None


def children(container: Any) -> Entries:
    """The entries of one container, by name or position."""
    if isinstance(container, Mapping):
        return dict(container.items())
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    pytree = as_pytree(container)
    if not dataclasses.is_dataclass(container):
        return {} if pytree is None else pytree[0]
    fields = {f.name: getattr(container, f.name) for f in dataclasses.fields(container) if hasattr(container, f.name)}
    if pytree is None:
        return fields
    # A field that the pytree leaves out is a setting, unless it holds an array.
    dynamic = set(map(id, pytree[0].values()))
    return {name: value for name, value in fields.items() if id(value) in dynamic or _has_array(value)}


def _has_array(value: Any) -> bool:
    return any(map(_has_array, children(value).values())) if _is_walked(value) else hasattr(value, "shape")


def rebuilder(container: Any) -> Rebuild:
    """A function from entries to a container of this type. It keeps no reference to the old entries."""
    kind = type(container)
    if kind is dict or kind is OrderedDict:
        return kind
    if kind is tuple or kind is list:
        return lambda entries: kind(entries.values())
    if not is_standard(kind) and (pytree := as_pytree(container)) is not None:
        return pytree[1]
    return _Rebuilder(container)


def _attributes(item: Any) -> dict[str, Any]:
    owners = (owner for owner in type(item).__mro__ if "__slots__" in vars(owner) or owner is defaultdict)
    slots = (name for owner in owners for name, slot in vars(owner).items() if isinstance(slot, MemberDescriptorType))
    found = {name: _own(item, name) for name in slots}
    return {**_own(item, "__dict__", {}), **{name: value for name, value in found.items() if value is not _ABSENT}}


def _own(item: Any, name: str, default: Any = _ABSENT) -> Any:
    """Read an attribute without `__getattr__`, which in an attribute dict may raise KeyError or invent a value."""
    try:
        return object.__getattribute__(item, name)
    except AttributeError:
        return default


def bare(kind: Any, entries: Entries) -> Any:
    """An instance of `kind`, made without running the class's own code. A dict, list or tuple gets the entries."""
    base = next(owner for owner in kind.__mro__ if isinstance(vars(owner).get("__new__"), BuiltinFunctionType))
    if issubclass(kind, tuple):
        return base.__new__(kind, tuple(entries.values()))
    made = base.__new__(kind)
    if isinstance(made, list):
        list.extend(made, entries.values())
    elif isinstance(made, dict):
        store: Any = OrderedDict if isinstance(made, OrderedDict) else dict
        for name, value in entries.items():
            store.__setitem__(made, name, value)
    return made


class _Rebuilder:
    """Rebuilds a container of a custom class around new entries.

    Each attribute of the original is one of four things:

    - a mirror, which is one of the entries, and is set to the new entry;
    - a store, which is a dict of all the entries, and is filled with the new entries;
    - derived from the entries by the constructor, and so computed again;
    - anything else, which is kept as it is.
    """

    def __init__(self, container: Any) -> None:
        self._kind, entries, attributes = type(container), children(container), _attributes(container)
        self._is_own_dict = _own(container, "__dict__") is container
        self._mirrors = [name for name, value in attributes.items() if name in entries and entries[name] is value]
        self._stores = {name: type(value) for name, value in attributes.items() if _holds(value, entries)}
        self._kept = {
            name: value
            for name, value in attributes.items()
            if name not in (*self._mirrors, *self._stores)
            and not isinstance(getattr(self._kind, str(name), None), cached_property)
        }
        self._is_opaque = isinstance(container, Mapping) and not (
            isinstance(container, dict) or self._stores or len(self._mirrors) == len(entries) > 0
        )
        self._derived: list[str] = []
        # Kept attributes that may have been computed from the old entries, and so may not fit the new entries.
        self._doubtful: list[str] = []
        # Attributes that were computed from the entries, and that the constructor cannot compute again.
        self._computed: list[str] = []
        # Attributes, such as caches, that are reset to the constructor's value when the entries' shapes change.
        self._renewed: list[str] = []
        self._alters_entries = False
        fields = getattr(self._kind, "__dataclass_fields__", ())
        extras = [n for n, v in self._kept.items() if v is not None and n not in fields and n != "default_factory"]
        if extras and not self._is_opaque:
            self._sort_out(extras, entries)

    def _sort_out(self, extras: list[str], entries: Entries) -> None:
        """Find which `extras` depend on the entries, by running the constructor on copies of the entries."""
        self._shapes, made, alike = _shapes(entries), None, []
        # The constructor may need other arguments, or may write to a read-only array.
        with contextlib.suppress(Exception):
            trial = self._constructed(_protected(entries))
            found, self._alters_entries = _attributes(trial), not _same(children(trial), entries)
            alike, made = [name for name in extras if name in found and _same(found[name], self._kept[name])], found
        self._derived = [] if self._alters_entries else alike
        self._kept = {name: value for name, value in self._kept.items() if name not in self._derived}
        left = [name for name in extras if name in self._kept and not isinstance(self._kept[name], str | bool)]
        arrays = [name for name in left if _has_array(self._kept[name])]
        arguments = inspect.signature(self._kind.__init__).parameters
        # An attribute that is named after an argument is a setting.
        own = [name for name in left if name.lstrip("_") not in arguments]
        if made is not None:
            # Blank in the trial, so they were set after construction.
            later = [name for name in own if _is_blank(made.get(name))]
            self._renewed = [name for name in later if self._is_cache(name, made.get(name))]
            if self._alters_entries:
                # The constructor transforms the entries a second time, so trust it only for attributes that came out
                # the same, such as a length.
                built = [name for name in own if name not in later]
                self._renewed += [name for name in built if name in alike and name not in arrays]
                # If the constructor takes only the entries, any attribute that differs was computed from them.
                if len(arguments) <= len(entries) + 1:
                    self._computed = [name for name in built if name not in alike]
            else:
                own = later
        self._doubtful = [name for name in left if name in (*own, *arrays) and name not in self._renewed]

    def _is_cache(self, name: str, at_first: Any) -> bool:
        """Whether an attribute that was set after the constructor holds something computed, rather than a setting."""
        has_setter = getattr(getattr(self._kind, name.lstrip("_"), None), "fset", None) is not None
        return (
            (name.startswith("_") and not has_setter)
            or not {"cache", "caches", "cached", "memo"}.isdisjoint(name.lower().split("_"))
            or (isinstance(at_first, dict) and _has_array(self._kept[name]))
            or _is_filled_on_demand(self._kind, name)
        )

    def _refuse_stale(self, entries: Entries) -> None:
        """Raise if a kept attribute was made for the old entries, as when it has a length that the new entries lack."""
        lost = _lost_lengths(self._shapes, _shapes(entries))
        stale = [name for name in self._doubtful if name in self._computed or _lengths_in(self._kept[name]) & lost]
        if stale and lost:
            raise SlicingError(
                f"A {self._kind.__name__} is cut or merged, but its attributes {stale} belong to the arrays that it "
                "had, and its constructor cannot make them again. If they depend on the arrays, make them properties. "
                "If not, make them fields or class attributes."
            )

    def _constructed(self, entries: Entries) -> Any:
        kind = self._kind
        if dataclasses.is_dataclass(kind):
            given = {**self._kept, **entries}
            return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.init and f.name in given})
        if issubclass(kind, Mapping):
            return kind(entries)  # type: ignore[call-arg]
        return kind(*entries.values()) if hasattr(kind, "_fields") else kind(list(entries.values()))

    def __call__(self, entries: Entries) -> Any:
        if self._is_opaque:  # Where this mapping keeps its entries is unknown, so its constructor must be used.
            return self._constructed(entries)
        is_stale = bool(self._doubtful or self._renewed) and self._shapes != _shapes(entries)
        anew = [*self._derived, *(self._renewed if is_stale else ())]
        if is_stale:
            self._refuse_stale(entries)
        given = _protected(entries) if anew and self._alters_entries else entries
        made, fresh = bare(self._kind, entries), _attributes(self._constructed(given)) if anew else {}
        if self._is_own_dict:
            object.__setattr__(made, "__dict__", made)
        for name, value in {
            **{name: value for name, value in self._kept.items() if name not in anew},
            **{name: fresh[name] for name in anew if name in fresh},
            **{name: entries[name] for name in self._mirrors if name in entries},
            **{name: store(entries) for name, store in self._stores.items()},
        }.items():
            object.__setattr__(made, name, value)
        return made


def _is_filled_on_demand(kind: type, name: str) -> bool:
    """Whether a property, or a method without arguments, reads the attribute and later assigns it."""
    members = (getattr(member, "fget", member) for owner in kind.__mro__ for member in vars(owner).values())
    for method in filter(inspect.isfunction, members):
        uses = [step.opname for step in dis.get_instructions(method) if step.argval == name]
        if method.__code__.co_argcount == 1 and "STORE_ATTR" in uses and uses[0] != "STORE_ATTR":
            return True
    return False


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | set) and not value)


def _holds(value: Any, entries: Entries) -> bool:
    is_alike = type(value) in (dict, OrderedDict) and value.keys() == entries.keys()
    return is_alike and all(value[name] is entry for name, entry in entries.items())


def _shapes(value: Any) -> Any:
    return list(map(_shapes, children(value).values())) if _is_walked(value) else getattr(value, "shape", None)


def _lost_lengths(old: Any, new: Any) -> set[int]:
    """The lengths that have changed between two results of `_shapes`."""
    if isinstance(old, list):
        pairs = zip(old, new, strict=False) if isinstance(new, list) else ()
        return {length for pair in pairs for length in _lost_lengths(*pair)}
    if old is None or new is None or isinstance(new, list):
        return set()
    return {a for a, b in zip(old, new, strict=True) if a != b} if len(old) == len(new) else set(old)


def _lengths_in(value: Any) -> set[int]:
    """The numbers in an attribute that may be the length of an axis."""
    if _is_walked(value):
        return {len(parts := children(value))}.union(*map(_lengths_in, parts.values()))
    return {int(value)} if isinstance(value, int | np.integer) else set(getattr(value, "shape", ()))


def _is_walked(value: Any) -> bool:
    return is_standard(type(value)) and not hasattr(type(value), "shape")


def _protected(value: Any) -> Any:
    if _is_walked(value):
        return rebuilder(value)({name: _protected(child) for name, child in children(value).items()})
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value.clone() if hasattr(value, "clone") and hasattr(value, "shape") else value


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if _is_walked(a):
        a, b = children(a), children(b)
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    if not hasattr(a, "shape"):
        return bool(a == b)
    if a.shape != b.shape:
        return False
    agrees = (a == b) | ((a != a) & (b != b))
    return bool(agrees.all() if hasattr(agrees, "all") else np.all(agrees))
