"""One call of a `Sliced`: arguments in, pieces to the function, outputs back in their own structure."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._bundles import Bundle, Joined, Joint
from fe_slicing.engine._claims import owners
from fe_slicing.engine._feed import Group
from fe_slicing.engine._joining import warn_of_records
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._job import Job
from fe_slicing.slicer._roles import Role


def as_data(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def apply(fn: Callable[..., Any], data: Mapping[Key, Any]) -> Any:
    if len(data) == 1 and 0 in data:
        return fn(data[0])
    args = [value for key, value in data.items() if isinstance(key, int)]
    return fn(*args, **{key: value for key, value in data.items() if isinstance(key, str)})


def entries(output: Any) -> dict[Key, Any]:
    """An output by key: the entries of a dict or tuple, or a bare output as 0."""
    return nest.children(output) if nest.is_nest(output) else {0: output}


def row_scale(role: Role, key: Key) -> Fraction:
    """The model's own output is merged by the innermost level, so that level's scale applies."""
    return role.cutters()[-1].slicer._row_scale(key)


def lender(place: Place, value: Any) -> Callable[[], Any]:
    """A source of an uncut argument for each call. Containers with no tensor in them go as they are."""
    structure = nest.Structure(value)
    leaves = nest.leaves(value)
    if not any(map(is_tensor_like, leaves)):
        return lambda: value
    lenders = [place.lender(leaf) for leaf in leaves]
    return lambda: structure.build([lend() for lend in lenders])


class Call:
    """Runs `fn` on one group after another. Warnings are issued once for `owner`."""

    def __init__(
        self, fn: Callable[..., Any], job: Job, place: Place, joins: bool, per_sample: Sequence[Key], owner: object
    ) -> None:
        self._owner = owner
        self._fn, self._job, self._place, self._joins, self._per_sample = fn, job, place, joins, per_sample
        for key in per_sample:
            if key not in job.data or key in job.cut_by:
                uncut = [name for name in job.data if name not in job.cut_by]
                raise SlicingError(f"per_sample names {key!r}, but the uncut arguments are {uncut}. Name only those.")
        self._uncut = {key: lender(place, value) for key, value in job.data.items() if key not in job.cut_by}
        self.owners: dict[Key, Role] = {}
        self._rebuild: Callable[[dict[Key, Any]], Any] | None = None

    def __call__(self, group: Group) -> dict[Key, Bundle]:
        found = entries(output := self._fn_on(group))
        if self._rebuild is None:
            self._first(output, found)
            warn_of_records(self._owner, group, self._joins, "The function's output", output)
        elif found.keys() != self.owners.keys():
            raise SlicingError(
                f"Expected the outputs {list(self.owners)}, like the first piece, but got {list(found)}. Return "
                "the same for every piece."
            )
        if not self._joins:
            return {key: [value] for key, value in found.items()}
        joint, bundles = group.joint(), dict[Key, Bundle]()
        for key, value in found.items():
            bundles[key] = bundle = Joined(value, joint.scaled(self._row_scales[key]))
            bundle.joint.check(value, f"{self.owners[key].name}: the output {key!r}")
        return bundles

    def _fn_on(self, group: Group) -> Any:
        return apply(self._fn, {key: self._argument(group, key) for key in self._job.data})

    def _argument(self, group: Group, key: Key) -> Any:
        if key not in self._uncut:
            return group.joined(key, self._place) if self._joins else group.copies(key, self._place)[0]
        value = self._uncut[key]()
        return _repeated(key, value, group.joint()) if self._joins and key in self._per_sample else value

    def _first(self, output: Any, found: Mapping[Key, Any]) -> None:
        if output is None:
            raise SlicingError("The function returned None, so there is nothing to merge. Have it return its result.")
        owner = owners(self._job.roles, found)
        self.owners.update({key: owner[key] for key in found})
        self._row_scales = {key: row_scale(role, key) for key, role in owner.items()}
        self._rebuild = nest.rebuilder(output) if nest.is_nest(output) else _bare

    def restructured(self, results: Mapping[Key, Any]) -> Any:
        return (self._rebuild or _bare)({key: results[key] for key in self.owners})


def _bare(results: Mapping[Key, Any]) -> Any:
    return results[0]


def _repeated(key: Key, value: Any, joint: Joint) -> Any:
    for leaf in nest.leaves(value):
        if joint.rows is not None and leaf is not None and shape_of(leaf)[:1] != (joint.rows,):
            raise SlicingError(
                f"per_sample names {key!r}, which should have one row for each of a piece's {joint.rows}, but has "
                f"shape {shape_of(leaf)}. Slice it along with the input, or take it out of per_sample."
            )
    return joint.join([value] * joint.pieces)
