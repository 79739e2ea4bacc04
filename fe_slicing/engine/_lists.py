"""Refusing a list with an entry for each sample. Lists are merged entry by entry, which would mix the samples up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.backend._registry import can_be_checked
from fe_slicing.engine._group import Group
from fe_slicing.engine._outputs import SplitError, joined
from fe_slicing.errors import SlicingError, settled


def refuse_lists_of_samples(owner: object, group: Group, joins: bool, name: str, output: Any, rerun: Any) -> None:
    """A list may have as many entries as the call had samples by chance. One more call, with fewer samples, tells.

    Args:
        owner: Remembers the outputs that have passed.
        group: The pieces of the call.
        joins: Whether they were joined.
        name: The output's name, for the error.
        output: What the call gave.
        rerun: Gives that output for another group. If it is None, the entries' shapes decide.
    """
    if not (lists := dict(_lists(output))) or (rows := _samples_in(group, joins)) is None:
        return
    suspects = {path: items for path, items in lists.items() if len(items) == rows}
    if not suspects or (topic := ("lists", name)) in settled(owner):
        return
    lengths = {}
    if rerun is not None and can_be_checked(dict(group.job.data)):
        try:
            with keeping_random_state():
                lengths = {path: len(items) for path, items in _lists(rerun(_with_other_rows(group, joins, rows)))}
        except SplitError:  # The entries kept their length, so they had the call's rows only by chance.
            lengths = dict.fromkeys(suspects, 0)
        except Exception:  # The model takes no other number of rows.
            pass
    if any(lengths[path] != rows if path in lengths else _are_records(items) for path, items in suspects.items()):
        raise SlicingError(
            f"{name} has a list with an entry for each of the call's {rows} samples. A list is merged entry by entry "
            "with those of the other calls, which would mix the samples up. Return one array, or "
            "np.fromiter(records, dtype=object), which is joined in order. Return separate outputs as a tuple."
        )
    settled(owner).add(topic)


def _lists(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    if nest.is_nest(value):
        if isinstance(value, list):
            yield path, value
        for step, child in nest.children(value).items():
            yield from _lists(child, (*path, step))


def _samples_in(group: Group, joins: bool) -> int | None:
    """How many samples the model got; or None if every call gets the same ones, since entries then do line up."""
    key = group.job.first_key
    whole = next(shape_of(leaf) for leaf in nest.leaves(group.job.data[key]) if leaf is not None)
    piece, pieces = group.shape(key), len(group) if joins else 1
    if joins and group.stacks:
        return pieces
    is_cut = len(piece) == len(whole) and piece[:1] != whole[:1]
    return piece[0] * pieces if piece and piece[0] and (is_cut or pieces > 1) else None


def _with_other_rows(group: Group, joins: bool, rows: int) -> Group:
    """A group that has fewer rows, or two if this has one."""
    piece = group.piece(0)
    if joins and (len(group) > 1 or group.stacks):
        return group.of([piece] * (1 if rows > 1 else 2))
    data: Mapping[Any, Any] = {
        key: nest.map_leaves(lambda leaf: leaf[:1], value) if rows > 1 else joined([value, value], False)
        for key, value in piece.data.items()
    }
    return group.of([piece._replace(data=data)])


def _are_records(items: Sequence[Any]) -> bool:
    """Whether the entries look like one record for each sample, and not like feature maps, which hold all samples."""
    if all(nest.is_nest(item) and not isinstance(item, list | tuple) for item in items):
        return True
    lengths = {shape_of(leaf)[:1] for item in items for leaf in nest.leaves(item)}
    return bool(lengths - {(), (len(items),)})
