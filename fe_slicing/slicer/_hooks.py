"""Which of the four hooks a slicer cuts and merges through."""

from typing import Any

PLAIN, STREAMING, BATCHES = "plain", "streaming", "batches"


def _style(slicer: Any, hooks: dict[str, str]) -> str | None:
    """The style of the most derived of these hooks, so that no override is bypassed. Slicer's own do not count."""
    for owner in (slicer, *type(slicer).__mro__):
        names = vars(owner)
        if "_fe_defines_defaults" in names:
            break
        for hook, style in hooks.items():
            if hook in names:
                return style
    return None


def cut_style(slicer: Any, batches: bool = True) -> str | None:
    """How the slicer cuts, if it does. Without `batches`, an override of `slice_batches` is ignored."""
    if batches and _style(slicer, {"slice_batches": BATCHES}):
        return BATCHES
    return _style(slicer, {"_plan": STREAMING, "_slice_batch": PLAIN})


def merge_style(slicer: Any) -> str | None:
    return _style(slicer, {"_merger": STREAMING, "_unslice_batch": PLAIN})


def has_hook(slicer: Any, hook: str) -> bool:
    return _style(slicer, {hook: STREAMING}) is not None


def is_overridden(slicer: Any, *hooks: str) -> bool:
    """Whether a user wrote any of these hooks."""
    return any(not str(getattr(getattr(slicer, hook), "__module__", "")).startswith("fe_slicing.") for hook in hooks)
