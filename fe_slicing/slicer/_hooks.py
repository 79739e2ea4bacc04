"""Which level of hooks a slicer uses. The most derived definition decides, so no override is bypassed."""

from typing import Any

PLAIN, STREAMING, BATCHES = "plain", "streaming", "batches"


def _level(slicer: Any, hooks: dict[str, str]) -> str | None:
    for owner in (slicer, *type(slicer).__mro__):
        names = vars(owner)
        if "_fe_defines_defaults" in names:
            break
        for hook, level in hooks.items():
            if hook in names:
                return level
    return None


def cut_level(slicer: Any, batches: bool = True) -> str | None:
    """How the slicer cuts, if it does. Without `batches`, an override of `slice_batches` is passed over."""
    if batches and _level(slicer, {"slice_batches": BATCHES}):
        return BATCHES
    return _level(slicer, {"_plan": STREAMING, "_slice_batch": PLAIN})


def merge_level(slicer: Any) -> str | None:
    return _level(slicer, {"_merger": STREAMING, "_unslice_batch": PLAIN})


def can_plan(slicer: Any) -> bool:
    return _level(slicer, {"_plan": STREAMING}) is not None
