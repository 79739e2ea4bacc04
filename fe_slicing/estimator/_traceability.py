"""Traceability: a record of how a run was set up."""

import json
import os
import platform
import sys
from importlib import metadata
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.config._codec import encode
from fe_slicing.config._traceable import describe
from fe_slicing.estimator._earlier import rename_earlier
from fe_slicing.estimator._limits import folder
from fe_slicing.estimator._report import page
from fe_slicing.estimator._survey import Setting
from fe_slicing.estimator._trace import Data, Trace


class Traceability(Trace):
    """Writes `traceability.json`, and the same as one self-contained page, `traceability.html`.

    They hold every op, slicer and trace with its arguments, the flow of keys and the piece count in each mode, package
    versions, and the last logged values. Both are written when a run begins and when it ends. Another run's files are
    kept, with `_earlier_<n>` added to their names.

    Args:
        save_path: The directory to write to.

    Example:
        >>> import os, tempfile
        >>> pipeline = fs.Pipeline(fs.NumpyDataset({"x": np.arange(4)}), batch_size=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fs.Estimator(pipeline, fs.Network([]), 1, traces=fs.Traceability(folder), log_steps=None).fit()
        ...     sorted(os.listdir(folder))
        ['traceability.html', 'traceability.json']
    """

    _runs_last = 1

    def __init__(self, save_path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._directory = folder(local_path(save_path), "save_path")

    def _after_begin(self) -> None:
        self._write()

    def on_end(self, data: Data) -> None:
        self._write()

    def _write(self) -> None:
        if self.system.rank:
            return
        record, ledger, stem = self._record(), self.system._ledger, self._directory / "traceability"
        texts = {".json": json.dumps(record, indent=1, allow_nan=False), ".html": page(record)}
        if any(ledger.is_foreign(stem.with_suffix(suffix)) for suffix in texts):
            rename_earlier(stem, list(texts))
        for suffix, text in texts.items():
            with ledger.writing(stem.with_suffix(suffix)) as partial:
                partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def _record(self) -> dict[str, Any]:
        system = self.system
        network, pipeline = system.network, system.pipeline
        parts = {
            "pipeline": [pipeline],
            "ops": network.ops,
            "slicers": network.slicers,
            "pops": network.pops,
            "traces": system.traces,
        }
        last = {
            mode: {key: {"step": max(steps), "value": steps[max(steps)]} for key, steps in keys.items() if steps}
            for mode, keys in system.summary.history.items()
        }
        return {
            "version": 1,
            "name": system.summary.name,
            "epochs": system.total_epochs,
            "steps": system.global_step,
            "parts": {name: [_part(item, item is not pipeline) for item in items] for name, items in parts.items()},
            "flows": [_flow(setting) for setting in system._survey],
            "results": encode(last, describe),
            "packages": _versions(),
        }


def _part(item: Any, with_config: bool) -> dict[str, Any]:
    """One part's entry. A Pipeline's config is left out, since it would copy small datasets into the record."""
    return {"call": repr(item), "config": item.get_config() if with_config else None}


def _flow(setting: Setting) -> dict[str, Any]:
    def row(action: str, by: Any, reads: Any, writes: Any) -> dict[str, Any]:
        return {
            "action": action,
            "by": by if isinstance(by, str) else type(by).__name__,
            "reads": list(reads),
            "writes": list(writes),
        }

    stage, flow = setting.stage, setting.flow
    cut = [(own, [key for key in own.cuts if key in setting.keys]) for own in stage.slicers]
    merged = [(own, [key for key, owner in flow.owners.items() if owner is own]) for own in stage.slicers]
    rows = [
        row("load", "Pipeline", (), setting.keys),
        *(row("cut", own.slicer, keys, keys) for own, keys in cut if keys),
        *(row("run", op, op.inputs, op.outputs) for op in stage.ops),
        *(row("merge", own.slicer, keys, keys) for own, keys in merged if keys),
        *(row("post-process", op, op.inputs, op.outputs) for op in stage.pops),
    ]
    return {
        "mode": setting.mode,
        "ds_id": setting.ds_id,
        "from_epoch": setting.epoch,
        "pieces": setting.pieces,
        "keys": rows,
    }


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    try:
        found["fe_slicing"] = metadata.version("fe_slicing")
    except metadata.PackageNotFoundError:
        found["fe_slicing"] = "not installed"
    for name in ("numpy", "torch", "tensorflow", "keras", "jax"):
        if (module := sys.modules.get(name)) is not None:
            found[name] = str(module.__version__)
    return found
