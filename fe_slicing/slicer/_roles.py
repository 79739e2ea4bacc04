"""Roles: which keys each slicer cuts and merges in one run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fe_slicing.config._arguments import Key
from fe_slicing.config._filters import is_on
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._parts import Block
from fe_slicing.slicer import _hooks as hooks

if TYPE_CHECKING:
    from fe_slicing.slicer._base import Slicer


@dataclass(frozen=True)
class Role:
    """`levels` holds the outer and the inner role of a NestedSlicer."""

    slicer: "Slicer"
    cuts: tuple[Key, ...]
    merges: tuple[Key, ...]
    levels: tuple["Role", ...] = ()
    block: Block | None = None  # Restricts it to one block of the output.

    @property
    def name(self) -> str:
        return type(self.slicer).__name__

    def cutting(self, keys: Iterable[Key]) -> "Role":
        """This role with `keys` to cut wherever it names none of its own."""
        cuts = self.cuts or tuple(keys)
        return replace(self, cuts=cuts, levels=tuple(level.cutting(cuts) for level in self.levels))

    def cutters(self) -> list["Role"]:
        """The levels that do the cutting, outermost first."""
        return [role for role in self.flattened() if not role.levels]

    def flattened(self) -> list["Role"]:
        return [self, *(role for level in self.levels for role in level.flattened())]


def role_of(slicer: "Slicer", mode: str | None = None, ds_id: str | None = None) -> Role:
    """The slicer's role, with any level that is off for this mode and dataset left out."""
    if isinstance(slicer, type):
        raise TypeError(f"Expected a Slicer, but got the class {slicer.__name__}. Call it: {slicer.__name__}(...).")
    if not hasattr(slicer, "_fe_levels"):
        raise TypeError(f"Expected a Slicer, but got {slicer!r}.")
    levels = tuple(role for level in slicer._fe_levels for role in roles_on([level], mode, ds_id))
    cuts, merges = tuple(slicer.slice_inputs), tuple(slicer.unslice_inputs)
    if len(levels) == 1:
        level = replace(levels[0].cutting(cuts), merges=merges)
        is_overridden = hooks.cut_level(slicer) != hooks.STREAMING or hooks.merge_level(slicer) != hooks.STREAMING
        return Role(slicer, level.cuts, merges, (level,)) if is_overridden else level
    return Role(slicer, cuts, merges, levels)


def for_one_key(slicer: "Slicer", key: Key) -> Role:
    """A role in which every level cuts and merges just `key`, whatever keys it was given."""
    return Role(slicer, (key,), (key,), tuple(for_one_key(level, key) for level in slicer._fe_levels))


def roles_on(slicers: Iterable["Slicer"], mode: str | None, ds_id: str | None) -> list[Role]:
    """The roles of the slicers that are on. A mode of None leaves them all on."""

    def applies(slicer: "Slicer") -> bool:
        return mode is None or (
            is_on(slicer, mode, ds_id) and (not slicer._fe_levels or any(map(applies, slicer._fe_levels)))
        )

    return [role_of(slicer, mode, ds_id) for slicer in slicers if applies(slicer)]


def check_roles(roles: Sequence[Role]) -> None:
    for verb, remedy, keys_of in (
        ("sliced", "To cut a key twice over, use NestedSlicer.", lambda role: role.cuts),
        (
            "unsliced",
            "Give each key one unslicer: `unslice` defaults to the `slice` keys.",
            lambda role: role.merges,
        ),
    ):
        owners: dict[Key, str] = {}
        for role in roles:
            for key in keys_of(role):  # type: ignore[no-untyped-call]
                if key in owners:
                    raise SlicingError(f"Key {key!r} is {verb} twice, by {owners[key]} and {role.name}. {remedy}")
                owners[key] = role.name
    merging = next((role for role in roles if role.merges), None)
    if merging is not None and not any(role.cuts for role in roles):
        raise SlicingError(
            f"{merging.name} unslices {list(merging.merges)}, but nothing is sliced. Add a slicer that cuts, "
            "or give both the same mode and ds_id."
        )
