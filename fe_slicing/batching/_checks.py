"""The arguments of the batching functions: their limits, and the shapes that a queue is told to expect."""

import threading
from collections.abc import Mapping
from numbers import Real
from typing import Any

from fe_slicing import nest
from fe_slicing.batching._spec import leaf_spec
from fe_slicing.config._arguments import integer, is_many
from fe_slicing.errors import SlicingError

MOST_ELEMENTS = 2**31 - 1
MOST_THREADS = 1024


def count(value: Any, name: str, least: int = 1, most: int = MOST_ELEMENTS) -> int:
    if (number := integer(value, name, least)) > most:
        raise SlicingError(f"{name} is {number:,}, and the limit is {most:,}. Give a smaller one.")
    return number


def seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, but got {timeout!r}.")
    if not timeout <= threading.TIMEOUT_MAX:
        raise SlicingError(
            f"timeout is {timeout!r}, and the limit is {threading.TIMEOUT_MAX:,.0f} seconds. For no limit, give None."
        )
    return 0.0 if timeout < 0 else float(timeout)


def parsed_shapes(shapes: Any) -> Any:
    """The argument `shapes` as nested dicts and tuples, whose leaves are lengths or None."""
    if isinstance(shapes, Mapping):
        return {name: parsed_shapes(part) for name, part in shapes.items()}
    if shapes is not None and not is_many(shapes):
        raise TypeError(f"shapes must be a shape such as (2, 3), or a nest of shapes, but has {shapes!r} for one.")
    return None if shapes is None else tuple(map(_length_or_shapes, shapes))


def _length_or_shapes(part: Any) -> Any:
    if part is None or is_many(part) or isinstance(part, Mapping):
        return parsed_shapes(part)
    return integer(part, "A length in shapes", 0)


def check_shapes(element: Any, shapes: Any, path: str = "") -> None:
    """Refuse an element whose leaves do not have the parsed `shapes`. None stands for any shape, or any length."""
    if shapes is None:
        return
    where = f"the element{path}"
    if nest.is_nest(element):
        children = nest.children(element)
        if isinstance(shapes, tuple) and len(shapes) == len(children):
            # As in TensorFlow, a list of shapes follows the sorted keys of a dict.
            shapes = dict(
                zip(sorted(children, key=str) if isinstance(element, Mapping) else children, shapes, strict=True)
            )
        if not isinstance(shapes, dict) or shapes.keys() != children.keys():
            raise SlicingError(
                f"Cannot queue {where}: it has the entries {list(children)}, but shapes has {shapes} there. Give a "
                "shape for each entry."
            )
        for name, child in children.items():
            check_shapes(child, shapes[name], f"{path}[{name!r}]")
        return
    if isinstance(shapes, tuple) and len(shapes) == 1 and isinstance(shapes[0], tuple):
        [shapes] = shapes  # TensorFlow takes a list even for one tensor.
    if not _fits(shape := leaf_spec(element).shape, shapes):
        raise SlicingError(
            f"Cannot queue {where}: it has shape {shape}, but shapes has {shapes} there. Correct one or the other. "
            "The shapes are those of one element, without a batch axis."
        )


def _fits(shape: Any, wanted: Any) -> bool:
    if shape is None or not isinstance(wanted, tuple) or len(shape) != len(wanted):
        return False
    return all(None in (have, want) or have == want for have, want in zip(shape, wanted, strict=True))
