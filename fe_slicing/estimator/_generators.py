"""Finding and reseeding the random generators that datasets and ops hold, as MONAI's transforms do."""

import contextlib
import copy
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._random import keeping_random_state, random_states, seed_frameworks, set_random_states
from fe_slicing.backend._registry import find, of_model
from fe_slicing.sources._locations import is_users

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 256  # A longer list or dict is assumed to hold samples, and is not searched.
_METHODS = ("__getitem__", "__iter__", "__call__", "forward")


def _is_torchs(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Generator", ()))


def generator_access(item: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get a generator's state and how to set it, or None for anything else."""
    if isinstance(item, np.random.Generator):
        return lambda: item.bit_generator.state, lambda state: setattr(item.bit_generator, "state", state)
    if isinstance(item, np.random.RandomState):
        return lambda: item.get_state(legacy=False), item.set_state
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate
    return (item.get_state, item.set_state) if _is_torchs(item) else None


def generators_in(roots: Mapping[Any, Any]) -> dict[str, Any]:
    """The generators that can be reached from the values of `roots`, by path, in breadth-first order."""
    found, seen, waiting = {}, dict[int, Any](), deque((str(name), root) for name, root in roots.items())
    while waiting and len(seen) < _MOST_OBJECTS:
        path, item = waiting.popleft()
        if item is None or isinstance(item, str | bytes | Number | np.ndarray | ModuleType | type) or id(item) in seen:
            continue
        seen[id(item)] = item  # Keep the object alive, so that its id is not reused.
        if generator_access(item) is not None:
            found[path] = item
        elif find(item) is None:
            waiting.extend((f"{path}.{name}", part) for name, part in _parts(item))
    return found


def _parts(item: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(item, list | tuple | dict) and len(item) <= _MOST_ITEMS:
        entries = item.items() if isinstance(item, dict) else enumerate(item)
        yield from ((name, part) for name, part in entries if isinstance(name, str | int))
    if isinstance(item, partial):
        yield from {"func": item.func, "args": item.args, "keywords": item.keywords}.items()
    elif isinstance(item, MethodType) or generator_access(getattr(item, "__self__", None) if callable(item) else None):
        yield "__self__", item.__self__
    elif isinstance(item, FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The closure's cell is empty.
                yield name, cell.cell_contents
        yield "__defaults__", item.__defaults__
        yield from ((name, item.__globals__.get(name)) for name in item.__code__.co_names if is_users(item))
    elif not (of_model(item) and hasattr(item, "model_name")):
        own = getattr(item, "__dict__", {})
        yield from ((name, part) for name, part in own.items() if name != "_fe_call")
        for kind in type(item).__mro__[:-1]:  # MONAI's transforms share one generator until they are given their own.
            for name, part in vars(kind).items():
                if name not in own and ((name in _METHODS and is_users(part)) or generator_access(part)):
                    yield f"{kind.__name__}.{name}", part
                elif isinstance(part, MemberDescriptorType) and "__slots__" in vars(kind):
                    with contextlib.suppress(AttributeError):  # The slot is empty.
                        yield name, part.__get__(item)


def reseeder(generators: Sequence[Any], all_alike: bool = False) -> Callable[[int], None]:
    """A function that seeds these generators, and the global ones, for one task.

    Generators that have the same state now get the same seed, so that an image and its label keep getting the same
    augmentation. With `all_alike`, the current states are ignored, so that every process draws the same numbers.
    """
    marks = [0 if all_alike else zlib.crc32(repr(_first_draw(own)).encode()) for own in generators]

    def reseed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        seed_frameworks(seed)
        for own, mark in zip(generators, marks, strict=True):
            mixed = int(np.random.SeedSequence([seed, mark]).generate_state(1)[0])
            if isinstance(own, np.random.Generator):
                own.bit_generator.state = type(own.bit_generator)(mixed).state
            elif isinstance(own, np.random.RandomState):
                own.set_state(np.random.RandomState(type(own._bit_generator)(mixed)).get_state(legacy=False))
            else:
                (own.manual_seed if _is_torchs(own) else own.seed)(mixed)

    return reseed


def with_own_draws(work: Callable[[Any], Any], seed: Sequence[int], generators: Sequence[Any]) -> Callable[[Any], Any]:
    """Wrap `work` so that each task is seeded as it would be in a worker. The global generators are restored after."""
    reseed, seeds = reseeder(generators), np.random.default_rng(seed)

    def seeded(task: Any) -> Any:
        with keeping_random_state():
            reseed(int(seeds.integers(2**32)))
            return work(task)

    return seeded


@contextlib.contextmanager
def drawing_apart(rank: int, step: int) -> Iterator[None]:
    """Seed the frameworks by rank for one training step, so that ranks with the same seed get different dropout.

    The generators are restored afterwards, since a sampler may rely on all ranks having the same random state.
    """
    before = random_states()
    mark = sum(zlib.crc32(snapshot(leaf).tobytes()) for leaf in nest.leaves(before))
    try:
        seed_frameworks(int(np.random.SeedSequence([mark, rank, step]).generate_state(1)[0]))
        yield
    finally:
        set_random_states(before)


def _first_draw(generator: Any) -> Any:
    return generator.get_state().tolist() if _is_torchs(generator) else copy.deepcopy(generator).random()
