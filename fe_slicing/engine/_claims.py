"""Which slicer cuts which argument of a plain call, and merges which of its outputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._job import require_keys
from fe_slicing.slicer._roles import Role, check_roles, role_of, roles_on
from fe_slicing.slicer._unslicers import SumUnslicer


def _has_array(value: Any) -> bool:
    return any(is_tensor_like(leaf) and shape_of(leaf) for leaf in nest.leaves(value))


def _cuts(role: Role) -> bool:
    return hooks.cut_level(role.slicer) is not None


class Claims:
    """A plain call counts as mode "infer", with no dataset id."""

    def __init__(self, slicers: Sequence[Slicer]) -> None:
        for slicer in slicers:
            role_of(slicer)
        self._roles = roles_on(slicers, "infer", "")
        if not any(map(_cuts, self._roles)):
            raise SlicingError(
                "sliced needs a slicer that cuts, such as SlidingSlicer or ConcatSlicer, and that is on in mode "
                f"'infer' with no ds_id, but got {list(slicers)}."
            )
        if any(role.cuts for role in self._roles):
            check_roles(self._roles)
        for cuts, kind in ((True, "slicers"), (False, "unslicers")):
            if (
                len(
                    rivals := [role.name for role in self._roles if role.slicer._fe_claims_rest and _cuts(role) == cuts]
                )
                > 1
            ):
                raise SlicingError(
                    f"The {kind} {' and '.join(rivals)} have no keys, and would claim the same ones. Give them keys"
                    + (", or use NestedSlicer to run one inside the other." if cuts else ".")
                )

    def roles(self, data: Mapping[Key, Any]) -> list[Role]:
        """The roles for one call. A slicer that names nothing to cut takes the positional arrays left over."""
        taken = {key for role in self._roles for key in role.cuts}
        free = [key for key, value in data.items() if isinstance(key, int) and key not in taken and _has_array(value)]
        roles = [role.cutting(free) if _cuts(role) else role for role in self._roles]
        for role in roles:
            require_keys(role, role.cuts, data)
            if _cuts(role) and not role.cuts and (not taken or role.slicer._fe_claims_rest):
                came = {key: type(value).__name__ + str(shape_of(value)) for key, value in data.items()}
                raise SlicingError(
                    f"{role.name} has no keys, so it cuts the positional arrays, but there is none to cut in {came}. "
                    "Pass an array (not a scalar or a list) by position, or name a keyword argument in `slice`. Of a "
                    "file, group, image or table, pass the array in it, such as image.dataobj or frame.to_numpy()."
                )
        check_roles(roles)
        return roles


def owners(roles: Sequence[Role], outputs: Iterable[Key]) -> dict[Key, Role]:
    """The role that merges each output. No output may be dropped."""
    outputs = list(outputs)
    found = {key: role for role in roles for key in role.merges if key in outputs}
    for role in roles:
        weight = role.slicer._fe_weight_key
        if weight is not None and weight in outputs and weight not in found:
            found[weight] = role_of(SumUnslicer(weight))
    takers = sorted((role for role in roles if role.slicer._fe_claims_rest), key=_cuts)
    strays = [(role.name, key) for role in roles for key in role.merges if key not in (*outputs, *role.cuts)]
    for key in (key for key in outputs if key not in found):
        if not takers:
            raise SlicingError(
                f"No slicer merges the output {key!r}; the outputs are {outputs} (a bare output is 0), and the "
                f"slicers unslice {[key for role in roles for key in role.merges]}. Add it to an `unslice`, or "
                "add an unslicer such as MeanUnslicer()."
            )
        if strays:
            raise SlicingError(
                f"{strays[0][0]} unslices {strays[0][1]!r}, but the outputs are {outputs} (a bare output is 0), and "
                f"{key!r} would be left to {takers[0].name}. Correct the key, or remove it."
            )
        found[key] = takers[0]
    for role in roles:
        role.slicer._check_keys(role.cuts, [*role.merges, *(key for key in outputs if found[key] is role)])
    return found
