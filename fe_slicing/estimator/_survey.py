"""Checking every mode, dataset and scheduled epoch before the first step."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing.config._filters import current, ever_scheduled, scheduled
from fe_slicing.config._schedules import EpochScheduler, RepeatScheduler, Scheduler
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.estimator._batch_axis import refuse_missing_batch_axis
from fe_slicing.estimator._sharing import Share
from fe_slicing.estimator._system import System
from fe_slicing.estimator._trace import Trace, in_running_order, without_ds_id
from fe_slicing.network._flow import Flow
from fe_slicing.network._network import stage_of
from fe_slicing.network._stage import Stage


@dataclass(frozen=True)
class Setting:
    """One checked combination of a mode, a dataset and scheduled items.

    `epoch` is the first epoch that has this combination, and `pieces` counts the pieces of its first batch.
    """

    mode: str
    epoch: int
    ds_id: str
    keys: tuple[str, ...]
    stage: Stage
    flow: Flow
    pieces: int


def stage_for(system: System, mode: str, epoch: int, ds_id: str, monitored: Collection[str]) -> Stage:
    """The Network's stage, set to merge only the keys that are logged or that a trace reads."""
    network = system.network
    asked = {*monitored, *(key for trace in current(system.traces, mode, epoch, ds_id) for key in trace.inputs)}
    written = {key for op in current([*network.ops, *network.pops], mode, epoch, ds_id) for key in op.outputs}
    return stage_of(network, mode, epoch, ds_id, None if "*" in asked else written & set(map(without_ds_id, asked)))


def _schedulers_in(value: Any) -> Iterator[Scheduler]:
    if isinstance(value, Scheduler):
        yield value
        for inner in value.get_all_values():
            yield from _schedulers_in(inner)
    elif isinstance(value, Mapping):
        for inner in value.values():
            yield from _schedulers_in(inner)


def distinct_epochs(system: System) -> list[int]:
    """The first epoch of each combination that the schedulers give, and perhaps a few more."""
    pipeline, network, last = system.pipeline, system.network, system.total_epochs
    parts = [pipeline.data, pipeline.batch_size, *pipeline.ops, *network.ops, *network.pops, *network.slicers]
    schedulers = [own for part in (*parts, *system.traces) for own in _schedulers_in(part)]
    starts = {1, *(epoch for own in schedulers if isinstance(own, EpochScheduler) for epoch in own.epoch_dict)}
    cycles = (own for own in schedulers if not isinstance(own, EpochScheduler))
    period = math.lcm(*(len(own.repeat_list) if isinstance(own, RepeatScheduler) else last for own in cycles))
    return sorted({epoch for start in starts for epoch in range(start, min(start + period, last + 1))})


def survey(
    system: System, modes: Sequence[str], epochs: Sequence[int], losses: Collection[str], monitored: Collection[str]
) -> list[Setting]:
    pipeline, network = system.pipeline, system.network
    parts = [*pipeline.ops, *network.ops, *network.pops, *network.slicers, *system.traces]
    found: dict[Any, Setting] = {}
    with system._unobserved():
        for epoch in epochs:
            for mode in modes:
                for ds_id, source in pipeline._sources(mode, epoch).items():
                    name = (
                        mode,
                        ds_id,
                        id(source),
                        repr(scheduled([pipeline.batch_size], epoch)),
                        *map(id, scheduled(parts, epoch)),
                    )
                    if name not in found:
                        found[name] = _checked(system, mode, epoch, ds_id, {*losses, *monitored})
    settings = list(found.values())
    _check_readers(system, settings, monitored)
    return settings


def build_models(system: System) -> None:
    """Run a batch through any model that has no weights yet. This is needed even when the survey is skipped."""
    pipeline = system.pipeline
    for epoch in distinct_epochs(system):
        for mode in ("train", "eval"):
            for ds_id in pipeline._sources(mode, epoch):
                if not (stage := stage_for(system, mode, epoch, ds_id, system._logged)).is_built:
                    with system._unobserved():
                        stage.rehearse(_first_batch(system, mode, epoch, ds_id))


def _first_batch(system: System, mode: str, epoch: int, ds_id: str) -> dict[str, Any]:
    """A batch to check with. A rank whose own loader is empty gets the batch of another rank."""
    batch = next(
        system.pipeline._batches(mode, epoch, ds_id, ahead=False, share=Share(0, system.world_size, False)), None
    )
    if all(has_one := system._ranks.gather(batch is not None)):
        return batch or {}
    if not any(has_one):
        raise SlicingError(f"The {mode} data is empty on every rank. Give it at least one sample, or leave it out.")
    lender = has_one.index(True)
    return dict(system._ranks.gather(batch if system.rank == lender else None)[lender] or {})


def _checked(system: System, mode: str, epoch: int, ds_id: str, monitored: Collection[str]) -> Setting:
    try:
        batch = _first_batch(system, mode, epoch, ds_id)
        stage = stage_for(system, mode, epoch, ds_id, monitored)
        traces = in_running_order(current(system.traces, mode, epoch, ds_id))
        setting = Setting(mode, epoch, ds_id, tuple(batch), stage, stage.flow(batch), stage.rehearse(batch))
        for trace in traces:
            if trace._reads_every_batch:
                _require(f"{type(trace).__name__} reads", trace.inputs, _known(setting, traces))
        if system.pipeline._gives_samples(mode, epoch, ds_id):
            refuse_missing_batch_axis(system.network, [*stage.ops, *stage.pops, *traces], batch)
    except Exception as error:
        error.add_note(f"fe_slicing: found before the first step, in mode {mode!r}, epoch {epoch}, ds_id {ds_id!r}.")
        if system.pipeline._gives_samples(mode, epoch, ds_id) and isinstance(error, SlicingError):
            error.add_note("fe_slicing: the Pipeline has no batch_size, so there is no batch axis. 1 would add one.")
        raise
    return setting


def _known(setting: Setting, traces: Sequence[Trace]) -> list[str]:
    keys = [*setting.flow.available, *(key for trace in traces for key in trace.outputs)]
    return [*keys, *(f"{key}|{setting.ds_id}" for key in keys if setting.ds_id)]


def _check_readers(system: System, settings: Sequence[Setting], monitored: Collection[str]) -> None:
    """Raise if a trace or `monitor_names` asks for a key that nothing writes.

    A key that a trace reads at the end of an epoch may come from any dataset. A logged key may come from any mode.
    """
    known = [(s, _known(s, current(system.traces, s.mode, s.epoch, s.ds_id))) for s in settings]
    _require("monitor_names has", monitored, [key for _, keys in known for key in keys] or monitored)
    for trace in ever_scheduled(system.traces):
        on = [(s, keys) for s, keys in known if any(trace is t for t in current(system.traces, s.mode, s.epoch, None))]
        groups = {s.mode for s, _ in on} if trace._needs_its_mode else {None} if on else set()
        for mode in groups:
            _require(
                f"{type(trace).__name__} reads",
                trace.inputs,
                [key for s, keys in on if mode in (None, s.mode) for key in keys],
            )
        if trace._needs_its_mode and not on and any(s.mode == "train" for s in settings):
            raise MissingKeyError(
                f"{type(trace).__name__} watches mode {sorted(trace.mode)}, for which the Pipeline has no data in "
                "the epochs when it is on. Add some, or correct its schedule."
            )


def _require(who: str, keys: Collection[str], known: Collection[str]) -> None:
    for key in keys:
        if key != "*" and key not in known:
            present = [name for name in dict.fromkeys(known) if "|" not in name]
            raise MissingKeyError(
                f"{who} the key {key!r}, but the keys present are {present}. Correct it, or its mode."
            )
