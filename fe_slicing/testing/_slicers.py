"""`check_slicer`, and its rules for cutting and merging."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._functions import to_number, to_tensor
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._rows import join
from fe_slicing.config._arguments import Key, listed
from fe_slicing.config._traceable import describe
from fe_slicing.engine._function import Function
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.geometry._plan import Plan, for_shape
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.merge._base import MergeContext, Merger, in_run, inside
from fe_slicing.slicer import _plain as plain
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.store._blocks import Blocks
from fe_slicing.testing._plans import Broken, check_pieces, check_weights

_READING = ReadOptions(gradients=False, skips=False, directory=None, seed=lambda: (0,))  # A random plan then repeats.


def check_slicer(
    slicer: Slicer,
    example: Any,
    *,
    backends: str | Sequence[str] | None = None,
    round_trip: bool = True,
    weights_by_size: bool = True,
    batch: Mapping[Key, Any] | None = None,
) -> None:
    """Check that a slicer keeps the rules that the engine relies on.

    The rules are: "unchanged inputs"; "round trip", that merging the pieces gives the example back; "reuse",
    that a batch of another shape in between changes nothing; "hooks agree", for a class with both plain and
    streaming hooks; "pickling"; "backends agree"; "groups" and "borrowing", that results may come several at once,
    in memory that is then reused; "nesting" and "blocks", that it merges alike inside a NestedSlicer and in `store`;
    and for a slicer with a plan, "pieces", that they lie where it says, and "weights". A slicer that only merges gets
    three variants of the example as its pieces, and has no round trip.

    Args:
        slicer: The slicer. It is checked on copies of itself.
        example: One array that it can cut into several pieces. Give it distinct values and awkward lengths.
        backends: The frameworks that it supports, of "np", "torch", "tf" and "jax"; by default all installed.
        round_trip: Pass False for a slicer that loses or changes values on purpose.
        weights_by_size: Pass False for a plan whose windows do not overlap, and yet are not to count by their sizes.
        batch: Any other keys that its plan reads.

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
    if slicer.takes_records:
        raise SlicingError(
            f"check_slicer cannot make up the records that {type(slicer).__name__} takes. Compare it with a model's "
            "result on a whole sample, by Sliced.verify."
        )
    names = registry.installed() if backends is None else [registry.named(name).name for name in listed(backends)]
    example = to_number(example)
    if not names or not isinstance(example, np.ndarray):
        raise SlicingError("check_slicer needs one array as its example, and at least one backend.")
    with _rule(slicer, "pickling", names[0]):
        used = copy.deepcopy(slicer)
    if plain.cut_style(slicer) == plain.STREAMING:
        _check_plan(used, example, batch or {}, names[0], weights_by_size)
    results = [_Trial(slicer, example, batch or {}, name).check(round_trip) for name in names]
    for name, result in zip(names[1:], results[1:], strict=True):
        with _rule(slicer, "backends agree", f"{names[0]} and {name}"):
            _compare_all(result, results[0])
    if "np" in names:
        _check_blocks(used, example, batch or {})


def _key_of(slicer: Slicer) -> Key:
    return next(iter(slicer.unslice_inputs or slicer.slice_inputs), 0)


def _batch_for(slicer: Slicer, array: Any, others: Data) -> dict[Key, Any]:
    return {_key_of(slicer): array, **dict.fromkeys(slicer.slice_inputs, array), **others}


def _check_plan(slicer: Slicer, example: np.ndarray, others: Data, backend: str, weights_by_size: bool) -> None:
    keyed, batch = for_one_key(slicer, _key_of(slicer)), _batch_for(slicer, to_tensor(example.copy(), backend), others)
    with _rule(slicer, "round trip" if backend == "np" else "backends agree", backend):
        plan = plain.open_reader(keyed, batch, _READING).plan
    for level, its_plan in keyed.with_plans(plan):
        if plain.cut_style(level.slicer) == plain.STREAMING:
            with _rule(level.slicer, "pieces", backend):
                check_pieces(level.slicer, its_plan, backend)
            with _rule(level.slicer, "weights", backend):
                check_weights(its_plan, weights_by_size)


def _check_blocks(slicer: Slicer, example: np.ndarray, others: Data) -> None:
    """Have `store` merge the example's own pieces in one block, and in two along each axis."""
    keyed, batch = for_one_key(slicer, key := _key_of(slicer)), _batch_for(slicer, example, others)
    if not keyed.streams or keyed.levels or keyed.skips or example.dtype.kind in "OSU":
        return
    positions = [name for name in batch if isinstance(name, int)]

    def identity(*args: Any, **named: Any) -> dict[Key, Any]:
        return {key: named[key] if isinstance(key, str) else args[positions.index(key)]}

    try:
        blocks = Blocks(Function(identity, [keyed]), [keyed], batch, [key], None)
    except SlicingError:  # It makes no claim to fill blocks.
        return
    with _rule(slicer, "blocks", "np"):
        blocks.probe()
        whole, parts = np.zeros((2, *blocks.targets[key].shape), blocks.targets[key].dtype)
        for merged, count in ((whole, 1), (parts, 2)):
            everything = blocks.divided([-(-split.axis.count // count) for split in blocks.splits])
            results = [blocks.compute(owned, batch) for owned in everything]
            values = [result.values[key] for result in results]
            if any(tables := [result.tables.get(key, {}) for result in results]):
                values = list(map(np.take, blocks.lookups(key, tables), values))
            for owned, own in zip(everything, values, strict=True):
                merged[blocks.targets[key].region(owned)] = own
        _compare(parts, whole)


def _moved(piece: Piece) -> Piece:
    """As if the example were an outer piece that begins one cell into the whole input."""
    window, core = (
        tuple(slice(part.start + 1, part.stop + 1, part.step) for part in parts) for parts in (piece.window, piece.core)
    )
    return Piece(piece.index, piece.axes, window, tuple(start + 1 for start in piece.origin), core)


@contextlib.contextmanager
def _rule(slicer: Slicer, rule: str, backend: str) -> Iterator[None]:
    start = f'{type(slicer).__name__} breaks the rule "{rule}" with {backend}'
    try:
        yield
    except Broken as error:
        raise AssertionError(f"{start}: {error}.") from None
    except MissingKeyError as error:
        raise AssertionError(f"{start}: it raised {error!r}. Pass the keys that its plan reads as `batch`.") from error
    except Exception as error:
        advice = " If it does not support that framework, say which it does with `backends`." * (
            rule == "backends agree"
        )
        raise AssertionError(f"{start}: it raised {error!r}.{advice}") from error


def _compare(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise Broken(f"expected shape {expected.shape}, but got {actual.shape}")
    if expected.dtype.kind in "OSU":
        agrees = actual == expected
    else:
        tolerance = 1e-2 if min(actual.itemsize, expected.itemsize) == 2 and expected.dtype.kind not in "iu" else 1e-5
        agrees = np.isclose(actual.astype(complex), expected.astype(complex), tolerance, tolerance, equal_nan=True)
    if not np.all(agrees):
        cell = tuple(np.argwhere(~np.asarray(agrees))[0].tolist())
        raise Broken(f"expected {expected[cell]} at {cell}, but got {actual[cell]}")


def _compare_all(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    if len(actual) != len(expected):
        raise Broken(f"the number of pieces differs, by {abs(len(actual) - len(expected))}")
    for ours, theirs in zip(actual, expected, strict=True):
        _compare(ours, theirs)


class _Variants(Plan):
    """The pieces of a slicer that only merges: three that each lie over the whole example."""

    def __len__(self) -> int:
        return 3

    def window(self, index: int) -> tuple[slice, ...]:
        return ()


def _add(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        merger.add(index, value)


def _add_in_groups(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
    """Each run of equal shapes at once: stacked, and concatenated, in turns of three."""
    pairs = zip(indices, values, strict=True)
    for (turn, shape), run in itertools.groupby(pairs, lambda pair: (pair[0] // 3, shape_of(pair[1]))):
        own, alike = zip(*run, strict=True)
        rows = shape[0] if shape and turn % 2 else None
        if registry.find(alike[0]) is None:
            _add(merger, own, alike)
        else:
            merger.add_group(own, join(alike, 0, rows is None), rows)


def _add_and_overwrite(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
    """As a model does that reuses its output buffer."""
    for index, value in zip(indices, values, strict=True):
        merger.add(index, value)
        if isinstance(value, np.ndarray):
            value[...] = np.zeros((), value.dtype)


_Feed = Callable[[Merger, Sequence[int], Sequence[Any]], None]


class _Trial:
    """One slicer in one framework. A result is the pieces and then the merged value, all as NumPy."""

    def __init__(self, slicer: Slicer, example: np.ndarray, others: Data, backend: str) -> None:
        self._slicer, self._example, self._others, self._backend = slicer, example, others, backend
        self._cuts, self._merges = plain.cut_style(slicer) is not None, plain.merge_style(slicer) is not None
        self._key = _key_of(slicer)
        self._rule = partial(_rule, slicer, backend=backend)

    def check(self, round_trip: bool) -> list[np.ndarray]:
        with self._rule("pickling"):
            used = copy.deepcopy(self._slicer)
        with self._rule("round trip" if self._backend == "np" else "backends agree"):
            result, changed = self._run(used, self._example)
            if registry.find(self._merged) not in (None, registry.named(self._backend)):
                raise Broken(f"it returned a {type(self._merged).__name__}")
        with self._rule("unchanged inputs"):
            if changed:
                raise Broken(f"it changed {changed} in place")
        with self._rule("round trip"):
            if round_trip and self._cuts and self._merges:
                _compare(self._run(used, self._example, marks=False)[0][-1], self._example)
        if round_trip and self._cuts and self._merges:
            with self._rule("nesting"):
                self._check_nesting(used)
        for rule, feed in (("groups", _add_in_groups), ("borrowing", _add_and_overwrite)):
            with self._rule(rule):
                _compare_all(self._run(used, self._example, feed=feed)[0], result)
        with self._rule("reuse"):
            self._check_reuse(used, result)
        with self._rule("hooks agree"):
            self._check_hooks(result)
        with self._rule("pickling"):
            _compare_all(self._run(pickle.loads(pickle.dumps(used)), self._example)[0], result)
        return result

    def _check_nesting(self, used: Slicer) -> None:
        try:
            _compare(self._run(used, self._example, marks=False, is_nested=True)[0][-1], self._example)
        except Exception as error:
            raise Broken(
                f"its merger fails inside an outer piece ({str(error).rstrip('.')}). context.piece counts cells of the "
                "whole input: place results by context.plan.piece"
            ) from error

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
        if plain.merge_style(slicer) == plain.PLAIN or plain.cut_style(slicer) not in (None, plain.STREAMING):
            return  # Then the engine itself goes through the plain hooks.
        if not self._cuts and type(slicer)._unslice_batch is Slicer._unslice_batch:
            return  # It has one hook only, which may need to know where pieces lie.
        batch = self._tensor(self._example)
        with plain.cutting_from(slicer, _batch_for(slicer, batch, self._others), _READING):
            pieces = slicer._slice_batch(batch) if self._cuts else self._variants(self._example)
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

    def _run(
        self, slicer: Slicer, array: np.ndarray, marks: bool = True, is_nested: bool = False, feed: _Feed = _add
    ) -> tuple[list[np.ndarray], str | None]:
        """Cut and merge as the engine does. Also says what, if anything, was changed in place."""
        keyed, batch = for_one_key(slicer, self._key), self._tensor(array)
        plan: Plan | None = None
        if self._cuts:
            reader = plain.open_reader(keyed, _batch_for(slicer, batch, self._others), _READING)
            plan, cuts = reader.plan, [(index, data[self._key]) for index, data, _ in reader.pieces()]
        else:
            cuts = list(enumerate(self._variants(array)))
        found = [to_number(piece).copy() for _, piece in cuts]
        changed = None if _same(batch, self._tensor(array)) else "the batch"
        self._merged = None
        if self._merges:
            context = MergeContext(key=self._key, count=len(cuts))
            context = in_run(context, plan or for_shape(_Variants(), array.shape))
            context = inside(context, _moved) if is_nested else context
            merger = plain.make_merger(keyed, plan, context)
            feed(merger, [index for index, _ in cuts], self._marked(found, marks))
            self._merged = merger.result()
            if plain.merge_style(slicer) == plain.PLAIN:  # The engine gave it copies, but a caller by hand would not.
                changed = changed or self._changed_by_hand(slicer, batch, found)
            found.append(to_number(self._merged))
        return found, changed

    def _changed_by_hand(self, slicer: Slicer, batch: Any, pieces: Sequence[np.ndarray]) -> str | None:
        slicer, values = copy.deepcopy(slicer), self._marked(pieces)
        with plain.cutting_from(slicer, _batch_for(slicer, batch, self._others), _READING):
            if self._cuts:
                slicer.slice_batches((batch,))
            slicer._unslice_batch(list(values), self._key)
        return None if all(map(_same, values, self._marked(pieces))) else "the pieces"


def _same(a: Any, b: Any) -> bool:
    a, b = to_number(a), to_number(b)
    return bool(np.all((a == b) | ((a != a) & (b != b))))
