"""`device` as a list. Pieces are read and merged on the first device, and the calls go to each device in turn."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import trainer_of
from fe_slicing.errors import SlicingError

NO_GRADIENTS = (
    "With a list of devices, the model's copies would take the gradients. Give one device; or to train on several, "
    "use DistributedDataParallel."
)


def parse_devices(device: Any) -> Any:
    """One device as it is, or a tuple of several."""
    if not isinstance(device, list | tuple):
        return device
    if not device or any(own is None or isinstance(own, list | tuple) for own in device):
        raise SlicingError(f"device must be one device or a list such as ['cuda:0', 'cuda:1'], but got {device!r}.")
    return tuple(device)


def one_device(device: Any, instead: str) -> Any:
    if isinstance(device, list | tuple):
        raise SlicingError(f"it takes one device, but got {device!r}. {instead}")
    return device


def places_for(devices: Sequence[Any], model: Place, data: Place) -> list[Place]:
    """The devices in the form of the pieces' framework. One that does not exist is refused."""
    backend, places, on_host = model.backend or data.backend, [], set()
    if backend is None:
        raise TypeError("A list of devices needs dense arrays, or a torch module or Keras model as the function.")
    for device in devices:
        try:
            places.append(Place(backend, backend.resolved_device(device)))
            on_host.add(backend.is_on_host(places[-1].put(backend.full((), 0, "float32"))))
        except Exception as error:
            error.add_note(f"fe_slicing: raised for {device!r}, which is in the list given as device.")
            raise
    if len(on_host) > 1:
        raise SlicingError(
            f"device={list(devices)!r} mixes the CPU with accelerators. Those round differently, and would wait for "
            "the CPU at every turn. Leave the CPU out."
        )
    return places


def copy_on(fn: Callable[..., Any], place: Place) -> Callable[..., Any]:
    """A model, or a method of one, with its weights on this device. Any other function is returned as it is."""
    if isinstance(fn, MethodType) and trainer_of(fn.__self__):
        return MethodType(fn.__func__, copy_on(fn.__self__, place))  # type: ignore[arg-type]
    return fn if (trainer := trainer_of(fn)) is None else trainer.copy_on(fn, place.device)


def sending(value: Any, place: Place) -> Callable[[], Any]:
    """Start to move a nest's tensors to another device. The thread that is to use them calls the result."""
    structure, arrivals = nest.Structure(value), list(map(place.sending, nest.leaves(value)))
    return lambda: structure.build([arrive() for arrive in arrivals])
