"""Following a stream's axis through a graph, and refusing the layers that would need the whole stream."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._places import along
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Box, Layer, Operand
from fe_slicing.layers._reach import Window, Wrapped

TO_SLICERS = (
    "Run the model on a stream with slicers instead. If it has a limited receptive field, HaloSlicer.for_model gives "
    "its exact result; otherwise blend windows with a SlidingSlicer."
)
_SLACK = 0.01  # The graph is read at a huge length. Padding and crops change that by far less than this share.


class Course(NamedTuple):
    """The stream's axis in one layer, and how many cells of the stream make one cell there.

    A *head* has only the first few cells, as `x[..., :1]` does. It may only be joined to the front of another layer.
    """

    axis: int
    step: Fraction
    is_head: bool = False


def courses_of(layers: Sequence[Layer], inputs: Mapping[Layer, int], backend: Backend) -> dict[Layer, Course]:
    """The layers that follow the stream, in order. A join along the stream is changed so that it can run in parts."""
    found = {layer: Course(axis, Fraction(1)) for layer, axis in inputs.items()}
    length, from_heads = next(layer.shape[axis] for layer, axis in inputs.items()), set[Layer]()
    for layer in layers:
        endless = [own for own in layer.operands if own.layer in found and own.layer not in from_heads]
        if not endless:
            if any(own.layer in from_heads for own in layer.operands):
                from_heads.add(layer)
            continue
        if len(endless) == 1 and layer.joins == found[endless[0].layer].axis and endless[0] is layer.operands[-1]:
            _join_in_parts(layer, backend)
            endless = [layer.operands[-1]]
        elif any(own.layer in from_heads for own in layer.operands):
            raise _refusal(layer)
        found[layer] = _course(layer, endless, found, length)
        if found[layer].is_head:
            from_heads.add(layer)
    return found


def _course(layer: Layer, operands: Sequence[Operand], found: Mapping[Layer, Course], length: int) -> Course:
    courses, last_read = set(), Fraction(0)
    for x, links in operands:
        if (link := links.get(found[x].axis)) is None and layer.reduction:
            raise SlicingError(
                f"{layer.name} reduces along the stream, so its first cell depends on the stream's last. Blend windows "
                "instead, with sliced(model, SlidingSlicer(...)).stream."
            )
        if link is None or isinstance(link[1], Wrapped) or link[0] not in layer.free:
            raise _refusal(layer)
        courses.add(Course(link[0], found[x].step * link[1].step))
        last_read = max(last_read, link[1].cells(layer.box[link[0]][-1:]).stop * found[x].step)
    course = courses.pop()
    if not courses and last_read < _SLACK * _SLACK * length:
        return course._replace(is_head=True)
    if courses or abs(layer.shape[course.axis] * course.step / length - 1) > _SLACK:  # As x[..., -5:] would.
        raise _refusal(layer)
    return course


def _refusal(layer: Layer) -> SlicingError:
    return SlicingError(
        f"{layer.name} is not known to work on a part of the stream. {TO_SLICERS} A recurrent layer can run on its "
        "own, with sliced(..., carry=)."
    )


def _join_in_parts(layer: Layer, backend: Backend) -> None:
    """Treat a join that puts a few cells before the stream as padding by those cells."""
    *firsts, (x, links) = layer.operands
    axis: int = layer.joins  # type: ignore[assignment]
    before = layer.shape[axis] - x.shape[axis]

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        rows, parts = box[axis], [backend.cast(own, layer.dtype) for own in values]
        if rows.start >= before:
            return parts[-1]
        return backend.concat(parts, axis)[along(axis, slice(rows.start, rows.stop))]

    layer.operands = [*firsts, Operand(x, {**links, axis: (axis, Window(x.shape[axis], before=before))})]
    layer.run, layer.free = run, {*layer.free, axis}
