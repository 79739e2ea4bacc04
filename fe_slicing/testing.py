"""A conformance kit for slicers."""

import contextlib
import copy
import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._functions import to_number, to_tensor
from fe_slicing.config._arguments import listed
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._cuttings import Knife
from fe_slicing.slicer._job import Job, layout_without_cutting
from fe_slicing.slicer._roles import for_one_key


def check_slicer(
    slicer: Slicer, example: Any, *, backends: str | Sequence[str] | None = None, round_trip: bool = True
) -> None:
    """Check that a slicer keeps the rules that the engine relies on.

    The rules are: "unchanged inputs"; "round trip", that merging the pieces gives the example back; "reuse",
    that a batch of another shape in between changes nothing; "hooks agree", for a class with both plain and
    streaming hooks; "pickling"; and "backends agree". A slicer that only merges gets three variants of the
    example as its pieces, and has no round trip.

    Args:
        slicer: The slicer. It is checked on copies of itself.
        example: One array that it can cut into several pieces. Give it distinct values and awkward lengths.
        backends: The frameworks that it supports, of "np", "torch", "tf" and "jax"; by default all installed.
        round_trip: Pass False for a slicer that loses or changes values on purpose.

    Raises:
        AssertionError: Naming the rule that is broken.

    Example:
        >>> class Lossy(fs.Slicer):
        ...     def _slice_batch(self, batch): return [batch[:2], batch[3:]]
        ...     def _unslice_batch(self, slices, key): return fs.concat(slices)
        >>> fs.check_slicer(Lossy(), np.arange(5.0), backends="np")
        Traceback (most recent call last):
        AssertionError: Lossy breaks the rule "round trip" with np: expected shape (5,), but got (4,).
    """
    if not isinstance(slicer, Slicer):
        raise TypeError(f"check_slicer takes a Slicer instance, but got {describe(slicer)}.")
    names = registry.installed() if backends is None else [registry.named(name).name for name in listed(backends)]
    example = to_number(example)
    if not names or not isinstance(example, np.ndarray):
        raise SlicingError("check_slicer needs one array as its example, and at least one backend.")
    results = [_Trial(slicer, example, name).check(round_trip) for name in names]
    for name, result in zip(names[1:], results[1:], strict=True):
        with _rule(slicer, "backends agree", f"{names[0]} and {name}"):
            _compare_all(result, results[0])


class _Broken(Exception):
    pass


@contextlib.contextmanager
def _rule(slicer: Slicer, rule: str, backend: str) -> Iterator[None]:
    start = f'{type(slicer).__name__} breaks the rule "{rule}" with {backend}'
    try:
        yield
    except _Broken as error:
        raise AssertionError(f"{start}: {error}.") from None
    except Exception as error:
        advice = " If it does not support that framework, say which it does with `backends`." * (
            rule == "backends agree"
        )
        raise AssertionError(f"{start}: it raised {error!r}.{advice}") from error


def _compare(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise _Broken(f"expected shape {expected.shape}, but got {actual.shape}")
    if expected.dtype.kind in "OSU":
        agrees = actual == expected
    else:
        tolerance = 1e-2 if min(actual.itemsize, expected.itemsize) == 2 and expected.dtype.kind not in "iu" else 1e-5
        agrees = np.isclose(actual.astype(complex), expected.astype(complex), tolerance, tolerance, equal_nan=True)
    if not np.all(agrees):
        cell = tuple(np.argwhere(~np.asarray(agrees))[0].tolist())
        raise _Broken(f"expected {expected[cell]} at {cell}, but got {actual[cell]}")


def _compare_all(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    if len(actual) != len(expected):
        raise _Broken(f"the number of pieces differs, by {abs(len(actual) - len(expected))}")
    for ours, theirs in zip(actual, expected, strict=True):
        _compare(ours, theirs)


class _Trial:
    """One slicer in one framework. A result is the pieces and then the merged value, all as NumPy."""

    def __init__(self, slicer: Slicer, example: np.ndarray, backend: str) -> None:
        self._slicer, self._example, self._backend = slicer, example, backend
        self._cuts, self._merges = hooks.cut_level(slicer) is not None, hooks.merge_level(slicer) is not None
        self._key = next(iter(slicer.unslice_inputs or slicer.slice_inputs), 0)
        self._rule = partial(_rule, slicer, backend=backend)

    def check(self, round_trip: bool) -> list[np.ndarray]:
        with self._rule("pickling"):
            used = copy.deepcopy(self._slicer)
        with self._rule("round trip" if self._backend == "np" else "backends agree"):
            result, changed = self._run(used, self._example)
            if registry.find(self._merged) not in (None, registry.named(self._backend)):
                raise _Broken(f"it returned a {type(self._merged).__name__}")
        with self._rule("unchanged inputs"):
            if changed:
                raise _Broken(f"it changed {changed} in place")
        with self._rule("round trip"):
            if round_trip and self._cuts and self._merges:
                _compare(self._run(used, self._example, marks=False)[0][-1], self._example)
        with self._rule("reuse"):
            self._check_reuse(used, result)
        with self._rule("hooks agree"):
            self._check_hooks(result)
        with self._rule("pickling"):
            _compare_all(self._run(pickle.loads(pickle.dumps(used)), self._example)[0], result)
        return result

    def _check_reuse(self, used: Slicer, result: list[np.ndarray]) -> None:
        for axis in range(self._example.ndim):
            other = np.concatenate([self._example, self._example], axis)
            try:
                expected = self._run(copy.deepcopy(self._slicer), other)[0]
            except (ValueError, TypeError):  # It may refuse a shape, so long as it does so from the start.
                continue
            _compare_all(self._run(used, other)[0], expected)
        _compare_all(self._run(used, self._example)[0], result)

    def _check_hooks(self, result: list[np.ndarray]) -> None:
        """The engine prefers the streaming hooks, and calls by hand go to the plain ones."""
        slicer = copy.deepcopy(self._slicer)
        if hooks.merge_level(slicer) == hooks.PLAIN or hooks.cut_level(slicer) not in (None, hooks.STREAMING):
            return  # Then the engine itself goes through the plain hooks.
        pieces = slicer._slice_batch(self._tensor(self._example)) if self._cuts else self._variants(self._example)
        found = [to_number(piece) for piece in pieces]
        if self._merges:
            found.append(to_number(slicer._unslice_batch(self._marked(found), self._key)))
        _compare_all(found, result)

    def _tensor(self, array: np.ndarray) -> Any:
        return to_tensor(array.copy(), self._backend)

    def _variants(self, array: np.ndarray) -> list[Any]:
        return [self._tensor(np.roll(array, shift)) for shift in range(3)]

    def _marked(self, pieces: Sequence[np.ndarray], marks: bool = True) -> list[Any]:
        """Results that differ from piece to piece, as a model's would, so that blending shows."""
        is_number = marks and pieces[0].dtype.kind in "iufc"
        return [self._tensor(np.asarray(p + p.dtype.type(n % 3)) if is_number else p) for n, p in enumerate(pieces)]

    def _run(self, slicer: Slicer, array: np.ndarray, marks: bool = True) -> tuple[list[np.ndarray], str | None]:
        """Cut and merge as the engine does. Also says what, if anything, was changed in place."""
        role, batch = for_one_key(slicer, self._key), self._tensor(array)
        if self._cuts:
            job = Job([role], {self._key: batch}, Knife(gradients=False, judges=False))
            layout, cuts = job.cuttings[0].layout, [(piece.tickets[0], piece.data[self._key]) for piece in job.pieces()]
        else:
            layout, cuts = layout_without_cutting(role, 3), list(enumerate(self._variants(array)))
        found = [to_number(piece).copy() for _, piece in cuts]
        changed = None if _same(batch, self._tensor(array)) else "the batch"
        self._merged = None
        if self._merges:
            values, merger = self._marked(found, marks), layout.merger(MergeContext(key=self._key, count=len(cuts)))
            for (ticket, _), value in zip(cuts, values, strict=True):
                merger.add(ticket, value)
            self._merged = merger.result()
            if hooks.merge_level(slicer) == hooks.PLAIN:  # The engine gave it copies, but a caller by hand would not.
                changed = changed or self._changed_by_hand(slicer, batch, found)
            found.append(to_number(self._merged))
        return found, changed

    def _changed_by_hand(self, slicer: Slicer, batch: Any, pieces: Sequence[np.ndarray]) -> str | None:
        slicer, values = copy.deepcopy(slicer), self._marked(pieces)
        if self._cuts:
            slicer.slice_batches((batch,))
        slicer._unslice_batch(list(values), self._key)
        return None if all(map(_same, values, self._marked(pieces))) else "the pieces"


def _same(a: Any, b: Any) -> bool:
    a, b = to_number(a), to_number(b)
    return bool(np.all((a == b) | ((a != a) & (b != b))))
