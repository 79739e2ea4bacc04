"""Inferer: `sliced` in MONAI's calling convention."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing.config._traceable import traceable
from fe_slicing.engine._sliced import Sliced, sliced
from fe_slicing.slicer._base import Slicer


@traceable()
class Inferer:
    """Takes the place of one of MONAI's inferers, in an evaluator or a bundle config. It does not need MONAI.

    `inferer(inputs, network, *args, **kwargs)` is `sliced(network, slicers, **options)(inputs, *args, **kwargs)`,
    except that a slicer with no keys cuts only `inputs`. As in MONAI, the other arguments go whole into every call.

    Args:
        slicers: One slicer, or several that run side by side.
        **options: Those of `sliced`. In a trainer, give `gradients=True`.

    Example:
        >>> inferer = fs.Inferer(fs.SlidingSlicer((..., 4), overlap=0.5), slices_per_call=2)
        >>> inferer(np.arange(6.0)[None, None], np.multiply, np.array([10]))
        array([[[ 0., 10., 20., 30., 40., 50.]]])
    """

    def __init__(self, slicers: Slicer | Sequence[Slicer], **options: Any) -> None:
        known = list(inspect.signature(sliced).parameters)[2:]
        if strangers := [name for name in options if name not in known]:
            raise TypeError(
                f"it has no option {strangers[0]!r}, and takes {known}. MONAI's sw_batch_size is slices_per_call, and "
                "its roi_size, overlap and mode are SlidingSlicer's window_size, overlap and unslice_mode."
            )
        self._fe_slicers, self._fe_options = slicers, options
        self._fe_last = self._fe_sliced(abs)  # A wrong option is refused now, and not after an epoch of training.

    def __call__(self, inputs: Any, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        last = self._fe_last
        if last._function.fn != network:  # Otherwise its checks and warnings would come again for every batch.
            last = self._fe_last = self._fe_sliced(network)
        return last(inputs, *args, **kwargs)

    def _fe_sliced(self, network: Callable[..., Any]) -> Sliced:
        if not callable(network):
            raise TypeError(
                f"An Inferer takes the inputs first and the network second, but got {type(network)} second."
            )
        made = sliced(network, self._fe_slicers, **self._fe_options)
        slicers = made._function.slicers
        if not any(0 in keyed.cuts for keyed in slicers):
            slicers = [keyed.cutting([0]) if keyed.can_cut else keyed for keyed in slicers]
            made._function = replace(made._function, slicers=slicers)
        return made

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fe_last": self._fe_sliced(abs)}  # A copy does not take the last network along.
