"""Estimator."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.config._arguments import integer, is_many
from fe_slicing.config._filters import current, ever_scheduled, is_on, scheduled
from fe_slicing.config._traceable import traceable
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._batch_axis import refuse_missing_batch_axis
from fe_slicing.estimator._divergence import Divergence
from fe_slicing.estimator._generators import drawing_apart
from fe_slicing.estimator._job import Job
from fe_slicing.estimator._limits import MOST_EPOCHS, MOST_LOG_STEPS, MOST_STEPS, bounded
from fe_slicing.estimator._metrics import Means
from fe_slicing.estimator._outcome import Updates, refuse_idle_network, refuse_nan_evaluations
from fe_slicing.estimator._pipeline import Pipeline
from fe_slicing.estimator._sharing import (
    Share,
    agree_on_outputs,
    agree_on_run,
    first_rows,
    in_step,
    means_over,
    refuse_differences,
    refuse_drift,
)
from fe_slicing.estimator._survey import build_models, distinct_epochs, stage_for, survey
from fe_slicing.estimator._system import Summary, System, loggable
from fe_slicing.estimator._trace import Data, Trace, in_running_order, without_ds_id
from fe_slicing.network._flow import Results
from fe_slicing.network._network import Network, checked_items, finish_models, loss_keys
from fe_slicing.network._ops import Names, names
from fe_slicing.network._ranks import rows_in
from fe_slicing.network._step import runs_eagerly


def _steps_per_epoch(value: Any, name: str) -> int | None:
    return None if value is None else bounded(value, name, 1, MOST_STEPS)


def _log_steps(value: Any) -> set[int]:
    steps = list(itertools.islice(value, MOST_LOG_STEPS + 1)) if is_many(value) else [] if value is None else [value]
    if len(steps) > MOST_LOG_STEPS:
        raise SlicingError(f"eval_log_steps names more steps than the limit of {MOST_LOG_STEPS:,}. Name fewer.")
    return {integer(step, "Each of eval_log_steps", -1) for step in steps}


@traceable()
class Estimator:
    """Runs a Network over a Pipeline, epoch after epoch, and evaluates after each.

    Before the first step, it checks the keys and the slicing of every mode, dataset and scheduled epoch.
    If a model is in DistributedDataParallel, the ranks share out the data, and only rank 0 logs and saves.

    Args:
        pipeline: The data.
        network: What to do with each batch.
        epochs: How many epochs to train.
        train_steps_per_epoch: Take this many batches from each dataset, instead of one pass.
        eval_steps_per_epoch: Likewise, for evaluation.
        traces: Traces, or schedulers of them.
        log_steps: Log every this many training steps. 0 logs only epochs, and None prints nothing.
        eval_log_steps: The evaluation batches, counted from 1, after which to print progress. [-1] prints none.
        monitor_names: Keys to log beside the losses.

    Example:
        >>> import torch
        >>> model = fs.build(lambda: torch.nn.Linear(1, 1), "sgd")
        >>> ops = [fs.ModelOp(model, "x", "p"), fs.MeanSquaredError(("p", "y"), "mse"), fs.UpdateOp(model, "mse")]
        >>> data = fs.NumpyDataset({"x": np.ones((8, 1)), "y": np.full((8, 1), 5.0)})
        >>> estimator = fs.Estimator(fs.Pipeline(data, data, batch_size=4), fs.Network(ops), 2, log_steps=None)
        >>> losses = estimator.fit("run").history["eval"]["mse"]
        >>> list(losses), losses[4] < losses[2]
        ([2, 4], True)
    """

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        epochs: int,
        train_steps_per_epoch: int | None = None,
        eval_steps_per_epoch: int | None = None,
        traces: Any = None,
        log_steps: int | None = 100,
        eval_log_steps: Sequence[int] = (),
        monitor_names: Names = None,
    ) -> None:
        if not isinstance(pipeline, Pipeline) or not isinstance(network, Network):
            raise TypeError(
                f"it takes a Pipeline and then a Network, but got {type(pipeline).__name__} and "
                f"{type(network).__name__}."
            )
        self.pipeline, self.network, self.traces = pipeline, network, checked_items(traces, Trace, "traces")
        self.system = System(pipeline, network, self.traces, bounded(epochs, "epochs", 1, MOST_EPOCHS))
        self._steps = {
            "train": _steps_per_epoch(train_steps_per_epoch, "train_steps_per_epoch"),
            "eval": _steps_per_epoch(eval_steps_per_epoch, "eval_steps_per_epoch"),
        }
        self._log_steps = None if log_steps is None else integer(log_steps, "log_steps", 0)
        self._eval_log_steps = _log_steps(eval_log_steps)
        self._updates: Updates | None = None
        self._monitor_names = names(monitor_names, "monitor_names")
        self._logged = self.system._logged = list(dict.fromkeys([*loss_keys(network), *self._monitor_names]))

    def fit(
        self, summary: str | None = None, warmup: bool = True, eager: bool = False, *, allow_changes: bool = False
    ) -> Summary | None:
        """Train from the first epoch, or from where `system.load_state` or a RestoreWizard left off.

        Args:
            summary: A name for the run.
            warmup: Check every mode, dataset and scheduled epoch before the first step.
            eager: Run TensorFlow's steps without `tf.function`, so that ops can be debugged. torch always does.
            allow_changes: Resume from a checkpoint even if the data, the loss or the layers have changed, or if a trace
                of your own had stopped the run.

        Returns:
            If `summary` names the run, an object with `history[mode][key][step]`. Otherwise None.

        Raises:
            SlicingError: If a check fails; or at the end, if no weight was updated or every evaluation gave NaN.
        """
        system = self.system
        if "train" not in self.pipeline.data:
            raise SlicingError(
                "Estimator.fit needs a Pipeline with train_data. To evaluate only, give test_data and call test."
            )
        if system._loaded is None:
            system._reset()
        system.summary.name, system._allows_changes = summary, bool(allow_changes)
        token = runs_eagerly.set(bool(eager))
        try:
            self._prepare(("train", "eval", "test"), distinct_epochs(system), bool(warmup))
            refuse_idle_network(system)
            for trace in self._traces_of(("train", "eval")):
                trace._before_fit()
            system._job = Job(system)
            traces = self._begin(("train", "eval"))
            self._run_epochs(updates := Updates(system))
            finish_models(self.network, system.epoch_idx)
        finally:
            runs_eagerly.reset(token)
        self._end(traces, "train")
        updates.refuse_none()
        refuse_nan_evaluations(system)
        for trace in traces:
            trace._after_fit()
        return system.summary if summary else None

    def _run_epochs(self, updates: Updates) -> None:
        system = self.system
        self._divergence, self._updates = Divergence(system), updates
        while not system._stops() and system._epochs_done < system.total_epochs:
            system.epoch_idx = system._epochs_done + 1
            self._run_mode("train")
            if not self._divergence.is_sound_after_epoch():
                break
            refuse_drift(system)
            if not system.stop_training:
                self._run_mode("eval")
            system._epochs_done = system.epoch_idx
            system._note_remade()
            updates.note_weights()
            for trace in sorted(scheduled(self.traces, system.epoch_idx), key=lambda trace: trace._runs_last):
                trace._after_epoch()

    def test(self, summary: str | None = None) -> Summary | None:
        """Run once over the test data.

        Returns a summary if this call or `fit` gave the run a name. It includes what `fit` logged.
        """
        system = self.system
        system.summary.name = summary or system.summary.name
        system.epoch_idx = system.epoch_idx or system.total_epochs
        if not self.pipeline._sources("test", system.epoch_idx):
            raise SlicingError("Estimator.test needs a Pipeline with test_data.")
        self._prepare(("test",), [system.epoch_idx])
        traces = self._begin(("test",))
        self._run_mode("test")
        self._end(traces, "test")
        return system.summary if system.summary.name else None

    def _prepare(self, modes: Sequence[str], epochs: Sequence[int], checks: bool = True) -> None:
        for trace in ever_scheduled(self.traces):
            trace._attach(self.system)
        settings = {f"{mode}_steps_per_epoch": steps for mode, steps in self._steps.items()}
        agree_on_run(self.system, settings, "train" in modes)
        if not checks:
            build_models(self.system)
            return
        monitored = self._monitor_names if "train" in modes else ()
        found = survey(self.system, modes, epochs, self._logged, monitored)
        self.system._survey = found if "train" in modes else self.system._survey or found

    def _traces_of(self, modes: Sequence[str]) -> list[Trace]:
        unique = {id(trace): trace for trace in ever_scheduled(self.traces)}.values()
        traces = [trace for trace in unique if any(is_on(trace, mode, None) for mode in modes)]
        return sorted(traces, key=lambda trace: trace._runs_last)

    def _begin(self, modes: Sequence[str]) -> list[Trace]:
        system, data, traces = self.system, Data(), self._traces_of(modes)
        system.mode = modes[0]
        for trace in traces:
            trace.on_begin(data)
        if "train" in modes:
            system._finish_loading()
        for trace in traces:
            trace._after_begin()
        self._log(data.read_logs(), "begin")
        return traces

    def _end(self, traces: Sequence[Trace], mode: str) -> None:
        self.system.mode, data = mode, Data()
        for trace in traces:
            trace.on_end(data)
        self._log(data.read_logs(), "end")

    def _run_mode(self, mode: str) -> None:
        system, started = self.system, time.perf_counter()
        if not (ds_ids := list(self.pipeline._sources(mode, system.epoch_idx))):
            return
        system.mode, means = mode, Means()
        traces = in_running_order(current(self.traces, mode, system.epoch_idx, None))
        data = Data()
        for trace in traces:
            trace.on_epoch_begin(data)
        self._log(data.read_logs(), mode)
        for system.ds_id in ds_ids:
            if not (mode == "train" and system._stops()):
                self._run_dataset(mode, [trace for trace in traces if is_on(trace, mode, system.ds_id)], means)
        means = means.pooled(system._ranks)
        system.ds_id, data = "", Data(means.results())
        for key in (key for key in list(data) if without_ds_id(key) in map(without_ds_id, self._logged)):
            data.write_with_log(key, data[key])
        for trace in traces:
            gathers = system._gathers
            trace.on_epoch_end(data)
            agree_on_outputs(system, trace, data, system._gathers > gathers)
        system._stops()
        # In training, the history at this step is for the losses of single batches. So the epoch's means are printed
        # but not recorded, as they would overwrite those losses.
        kept_apart = set(means.results()) if mode == "train" and self._log_steps else set()
        self._log({"epoch": system.epoch_idx, **data.read_logs()}, mode, kept_apart, time.perf_counter() - started)

    def _run_dataset(self, mode: str, traces: Sequence[Trace], means: Means) -> None:
        system, steps = self.system, self._steps.get(mode)
        system._is_idle = False
        where = (mode, system.epoch_idx, system.ds_id)
        stage = stage_for(system, *where, self._logged)
        read_at_end = [key for trace in traces if not trace._reads_every_batch for key in trace.inputs]
        averaged = set(map(without_ds_id, [*self._logged, *read_at_end]))
        share = Share(system.rank, system.world_size, bool(stage.updates) or mode == "train")
        total, is_sample = self.pipeline._length(*where, steps, share), self.pipeline._gives_samples(*where)
        # disable=None shows the bar on a terminal only.
        with progress_bar(total, "batch", self._prints, desc=f"{mode} {where[1]}", leave=False, disable=None) as show:
            for system.batch_idx, batch in enumerate(self._batches(where, steps, share), 1):
                if is_sample and system.batch_idx == 1 and not system._is_idle:
                    refuse_missing_batch_axis(self.network, [*stage.ops, *stage.pops, *traces], batch)
                system.global_step += mode == "train"
                rows = 0 if system._is_idle else 1 if is_sample else rows_in(batch)
                data, unmeasured = self._run_batch(stage, batch, traces, rows, share.is_joint)
                if mode == "train":
                    system._stops()
                    self._divergence.check(stage.updates, data)
                if self._updates is not None:
                    self._updates.note_step(stage.updates, data, unmeasured)
                _add_means(means, system.ds_id, data, averaged - unmeasured, rows)
                self._log_batch(data, total)
                show(system.batch_idx)
                if mode == "train" and system.stop_training:
                    break
        stage.flush()

    def _batches(self, where: tuple[str, int, str], steps: int | None, share: Share) -> Iterator[dict[str, Any]]:
        """This rank's batches. At a joint step in which only other ranks have rows, the batch has zero rows."""
        system, mode = self.system, where[0]
        batches = self.pipeline._batches(*where, mode == "train", steps, share=share)
        if share.size > 1:
            facts = self.pipeline._facts(*where)
            remedy = "Give every rank the whole dataset, split with one seed; or a DataLoader of its own."
            refuse_differences(
                system._ranks, {f"whether the {mode} data is indexed": bool(facts), **(facts or {})}, remedy
            )
            batches = batches if facts else in_step(batches, system._ranks, share.is_joint, system, f"The {mode} data")
        if share.size == 1 or not share.is_joint:
            yield from batches
            return
        last: dict[str, Any] | None = None
        for batch in batches:
            system._is_idle, last = batch is None, batch or last
            if last is None:
                last = next(self.pipeline._batches(*where, ahead=False, share=Share(0, share.size, False)), {})
            yield first_rows(last, 0) if batch is None else batch

    def _run_batch(
        self, stage: Any, batch: Mapping[str, Any], traces: Sequence[Trace], rows: int, is_joint: bool
    ) -> tuple[Data, set[str]]:
        """Run the Network and the traces on one batch. Returns the data, and the keys that have no value to average."""
        system, data = self.system, Data(batch)
        for trace in traces:
            trace.on_batch_begin(data)
        is_apart = system.world_size > 1 and system.mode == "train"
        with drawing_apart(system.rank, system.global_step) if is_apart else contextlib.nullcontext():
            has_work = stage.updates or not system._is_idle
            results = stage.run({} if system._is_idle else batch) if has_work else Results(batch)
        data.maps[-1] = dict(batch if system._is_idle else results)
        if is_joint and system.world_size > 1:
            values = ((key, loggable(results[key])) for key in self._logged if key in results and rows)
            own = {key: (n, results.masses.get(key, rows)) for key, n in values if isinstance(n, float)}
            data.maps[-1].update(means_over(system._ranks, own))
        for trace in traces:
            if not system._is_idle or all(key == "*" or key in data for key in trace.inputs):
                trace.on_batch_end(data)
        return data, set(results.means_of_nothing)

    def _log_batch(self, data: Data, total: int | None) -> None:
        system, every = self.system, self._log_steps
        if system.mode == "train" and every and (system.global_step == 1 or system.global_step % every == 0):
            self._log({**{key: data[key] for key in self._logged if key in data}, **data.read_logs()}, "train")
        elif system.mode == "eval" and system.batch_idx in self._eval_log_steps:
            self._print(f"eval: batch {system.batch_idx}" + (f" of {total}" if total else ""))

    def _log(
        self, values: Mapping[str, Any], label: str, unrecorded: Iterable[str] = (), seconds: float | None = None
    ) -> None:
        system, values = self.system, {key: loggable(value) for key, value in values.items()}
        for key in values.keys() - set(unrecorded):
            system.summary.history[system.mode or "train"][key][system.global_step] = values[key]
        if values:
            shown = "; ".join(
                f"{key}: {value:.6g}" if isinstance(value, float) else f"{key}: {value}"
                for key, value in values.items()
            )
            self._print(f"{label}: step {system.global_step}; {shown}" + (f" ({seconds:.1f} s)" if seconds else ""))

    @property
    def _prints(self) -> bool:
        return self._log_steps is not None and not self.system.rank

    def _print(self, line: str) -> None:
        if self._prints:
            from tqdm import tqdm

            tqdm.write(line)


def _add_means(means: Means, ds_id: str, data: Data, keys: Iterable[str], rows: int) -> None:
    for key in sorted(key for key in keys if key in data and rows):
        value = np.asarray(loggable(data[key]))
        if value.dtype.kind in "biufV":
            means.add(key, ds_id, value.astype("float64").mean() * rows, rows)
