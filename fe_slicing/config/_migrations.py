"""Loading configs of version 1, which had other defaults. Each step sets the arguments that keep its behaviour."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fe_slicing.config._arguments import is_many, listed

Arguments = Mapping[str, Any]


def _fill_from_pad_val(given: Arguments) -> dict[str, Any]:
    """In version 1, `fill` defaulted to `pad_val`, so a `pad_val` dict could name outputs as well as inputs."""
    pad_val, fill = given.get("pad_val", 0), given.get("fill")
    if fill is not None and not isinstance(fill, Mapping):
        fills = {...: fill}
    else:
        fills = {key: own for key, own in (fill or {}).items() if own is not None}
    if not isinstance(pad_val, Mapping):
        return {} if pad_val == 0 or ... in fills else {"fill": {...: pad_val, **fills} if fills else pad_val}
    cuts = listed(given.get("slice"))
    of_inputs = {key: own for key, own in pad_val.items() if (key in cuts if cuts else isinstance(key, int))}
    return {"pad_val": of_inputs, "fill": fill if ... in fills else {**pad_val, **fills}}


def _averaged(mode: Any) -> Any:
    """In version 1, a key without a mode was averaged, and a weight of 0 counted as a very small weight."""
    if isinstance(mode, Mapping):
        return {...: "avg", **{key: _averaged(own) for key, own in mode.items()}}
    if is_many(mode) and not (weights := np.asarray(mode, "float64")).all():
        return np.maximum(weights / weights.max(), 1e-10 ** min(3, weights.ndim))
    return mode


def _sliding(given: Arguments) -> dict[str, Any]:
    pad_mode = given.get("pad_mode", "cover")
    pad_mode = "spread_end" if pad_mode == "spread" else pad_mode
    modes = {"pad_mode": pad_mode, "unslice_mode": _averaged(given.get("unslice_mode", "avg"))}
    return {**modes, **_fill_from_pad_val(given)}


def _halo(given: Arguments) -> dict[str, Any]:
    """In version 1, a halo on an axis that is not cut had no effect."""
    halo, size = given.get("halo"), given.get("tile_size")
    if not all(is_many(own) and len(listed(own)) == 2 for own in (halo, size)):
        return _fill_from_pad_val(given)
    pairs = zip(listed(halo), listed(size), strict=True)
    return {
        "halo": tuple(0 if n in (-1, ...) and own is not ... else own for own, n in pairs),
        **_fill_from_pad_val(given),
    }


def _defaults(**old: Any) -> Callable[[Arguments], dict[str, Any]]:
    return lambda given: {name: value for name, value in old.items() if name not in given}


_STEPS: dict[str, Callable[[Arguments], dict[str, Any]]] = {
    "SlidingSlicer": _sliding,
    "HaloSlicer": _halo,
    "FlipSlicer": _defaults(unslice_mode="avg"),
    "BoxUnslicer": _defaults(masks=None),
    # Version 1 configs already hold the arguments below, unless they come from a subclass that takes **kwargs.
    "PointUnslicer": _defaults(format="xy"),
    "UpdateOp": _defaults(merge_grad=1),
    "EarlyStopping": _defaults(compare="min"),
    "BestModelSaver": _defaults(save_best_mode="min"),
}


def changes_since_version_1(cls: type, arguments: Arguments) -> dict[str, Any]:
    """The arguments to set, for a built-in class or a subclass of one."""
    built_ins = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("fe_slicing."))
    return next((_STEPS[name](arguments) for name in built_ins if name in _STEPS), {})
